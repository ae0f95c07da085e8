"""Access tokens. Only a hash is stored; the secret is random, so a fast hash is enough."""

import hashlib
import hmac
import re
import secrets
from typing import NamedTuple

import sqlalchemy as sa

from db.connection import Database
from db.tables import tokens
from search_space import limits
from search_space.errors import InputError, shown
from search_space.fields import choice

SCOPES = ("read", "tune", "admin")  # each includes those before it
_FORM = re.compile(r"tw_([0-9a-f]{12})_[\w-]{43}", re.ASCII)


class Token(NamedTuple):
    id: str
    name: str
    scope: str
    created_at: float
    revoked_at: float | None

    def allows(self, scope: str) -> bool:
        return SCOPES.index(self.scope) >= SCOPES.index(scope)


_LISTED = sa.select(*(tokens.c[field] for field in Token._fields))


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, name: str, scope: str) -> tuple[Token, str]:
        """Gives the secret too, this once."""
        if not (name.isprintable() and 0 < len(name) <= limits.NAME_CHARACTERS):
            raise InputError(f"a token's name must be one short line, not {shown(name)}")
        token_id = secrets.token_hex(6)
        secret = f"tw_{token_id}_{secrets.token_urlsafe(32)}"
        row = {"id": token_id, "name": name, "scope": choice("scope", scope, SCOPES, InputError)}
        with self._database.writing() as connection:
            stored = {"sha256": _hashed(secret), "created_at": self._database.now}
            connection.execute(sa.insert(tokens).values(**row, **stored))
            return Token(*connection.execute(_LISTED.filter_by(id=token_id)).one()), secret

    def all(self) -> list[Token]:
        with self._database.reading() as connection:
            return [
                Token(*row) for row in connection.execute(_LISTED.order_by(tokens.c.created_at))
            ]

    def revoke(self, token_id: str) -> bool:
        """False if there is no such token."""
        since = sa.func.coalesce(tokens.c.revoked_at, self._database.now)
        with self._database.writing() as connection:
            change = sa.update(tokens).filter_by(id=token_id).values(revoked_at=since)
            return connection.execute(change).rowcount == 1

    def identify(self, secret: str) -> Token | None:
        """None if it is unknown or revoked."""
        if not (parts := _FORM.fullmatch(secret)):
            return None
        query = _LISTED.add_columns(tokens.c.sha256).filter_by(id=parts[1], revoked_at=None)
        with self._database.reading() as connection:
            row = connection.execute(query).first()
        return (
            Token(*row[:-1]) if row and hmac.compare_digest(row.sha256, _hashed(secret)) else None
        )


def _hashed(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
