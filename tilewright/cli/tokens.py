"""What `token` does: in the database itself, or on a server with an admin's token."""

import sys
from typing import Any

from db.connection import Database
from db.tokens import Tokens
from tensor_ir.errors import InputError, shown
from tilewright.cli import reports
from tilewright.cli.request import refuse_both
from tilewright.client import Client
from tilewright.storage import database_location, existing_database


def create(name: str, scope: str, db: str | None, server: str | None, as_json: bool) -> None:
    refuse_both(server, db=db)
    if server is not None:
        with Client(server) as client:
            made = client.request("POST", "/v1/tokens", {"name": name, "scope": scope})
    else:
        with Database(database_location(db)) as database:
            token, secret = Tokens(database).create(name, scope)
        made = token._asdict() | {"token": secret}
    print(
        f"Made token {made['id']} with the scope {scope}. It is shown only this once.",
        file=sys.stderr,
    )
    print(reports.as_json(made) if as_json else made["token"])


def list_all(db: str | None, server: str | None, as_json: bool) -> None:
    refuse_both(server, db=db)
    tokens: list[dict[str, Any]]
    if server is not None:
        with Client(server) as client:
            tokens = client.request("GET", "/v1/tokens")["items"]
    else:
        with existing_database(db) as database:
            tokens = [token._asdict() for token in Tokens(database).all()] if database else []
    rows = [
        [
            t["id"],
            t["scope"],
            reports.moment(t["created_at"]),
            reports.moment(t["revoked_at"]),
            t["name"],
        ]
        for t in tokens
    ]
    print(
        reports.as_json(tokens)
        if as_json
        else reports.columns([["id", "scope", "made", "revoked", "name"], *rows])
    )


def revoke(token_id: str, db: str | None, server: str | None) -> None:
    refuse_both(server, db=db)
    if server is not None:
        with Client(server) as client:
            client.revoke_token(token_id)
    else:
        with existing_database(db) as database:
            if not (database and Tokens(database).revoke(token_id)):
                raise InputError(
                    f"there is no token with the id {shown(token_id, 16)}; see `token list`"
                )
    print(f"Revoked {token_id}.", file=sys.stderr)
