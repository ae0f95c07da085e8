"""Stores access tokens.

Only a hash of each secret is stored. A secret cannot be guessed, so a fast hash is enough.
"""

import base64
import hashlib
import hmac
import re
import secrets
from typing import NamedTuple

import sqlalchemy as sa

from db.connection import Database
from db.damage import Row, require, select_whole
from db.rows import insert_new
from db.tables import properties, tokens
from tensor_ir import limits
from tensor_ir.errors import InputError, shown
from tensor_ir.fields import choice

SCOPES = ("read", "tune", "admin")  # each includes those before it
_FORM = re.compile(r"tw_([0-9a-f]{12})_[\w-]{43}", re.ASCII)


class Token(NamedTuple):
    """What is known about an access token, apart from its secret."""

    id: str
    name: str
    scope: str
    created_at: float
    revoked_at: float | None

    def allows(self, scope: str) -> bool:
        return SCOPES.index(self.scope) >= SCOPES.index(scope)


class Receipt(NamedTuple):
    """What makes a repeated request recognisable: its Idempotency-Key, and who sent it."""

    key: str
    sender_secret: str = ""


def read_token(row: Row) -> Token:
    require(row.scope in SCOPES, "its scope is unknown")
    return Token(row.id, row.name, row.scope, row.created_at, row.revoked_at)


class Tokens:
    """Creates, lists, revokes and recognises tokens."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, name: str, scope: str, receipt: Receipt | None = None) -> tuple[Token, str]:
        """Makes a token, and gives it with its secret.

        Only a repeat with the same `receipt` ever gets that secret again.
        """
        if not (name.isprintable() and 0 < len(name) <= limits.NAME_CHARACTERS):
            raise InputError(f"a token's name must be one short line, not {shown(name)}")
        row = {"name": name, "scope": choice("scope", scope, SCOPES, InputError)}
        with self._database.writing() as connection:
            bits = _derived(connection, receipt) if receipt else secrets.token_bytes(64)
            token_id = bits[:6].hex()
            secret = f"tw_{token_id}_{base64.urlsafe_b64encode(bits[32:]).decode().rstrip('=')}"
            if not (earlier := _token(connection, token_id)):
                connection.execute(sa.delete(tokens).filter_by(id=token_id))  # if it is damaged
                stored = {"sha256": _hashed(secret), "created_at": self._database.now}
                connection.execute(sa.insert(tokens).values(id=token_id, **row, **stored))
            (token,) = earlier or _token(connection, token_id)
        if (token.name, token.scope) != (name, scope):
            raise InputError("this Idempotency-Key was used for another request; send a new one")
        return token, secret

    def all(self) -> list[Token]:
        query = sa.select(tokens).order_by(tokens.c.created_at)
        with self._database.reading() as connection:
            return select_whole(connection, query, read_token, "token")

    def revoke(self, token_id: str) -> bool:
        """Revokes a token, and tells whether there is one with this id."""
        since = sa.func.coalesce(tokens.c.revoked_at, self._database.now)
        with self._database.writing() as connection:
            change = sa.update(tokens).filter_by(id=token_id).values(revoked_at=since)
            return connection.execute(change).rowcount == 1

    def identify(self, secret: str) -> Token | None:
        """Gives the token that has this secret, or None if it is unknown or revoked."""
        if not (parts := _FORM.fullmatch(secret)):
            return None
        query = sa.select(tokens).filter_by(id=parts[1], revoked_at=None)
        with self._database.reading() as connection:
            found = select_whole(connection, query, lambda r: (read_token(r), r.sha256), "token")
        for token, sha256 in found:
            if hmac.compare_digest(sha256.encode(), _hashed(secret).encode()):
                return token
        return None


def _token(connection: sa.Connection, token_id: str) -> list[Token]:
    return select_whole(connection, sa.select(tokens).filter_by(id=token_id), read_token, "token")


def _derived(connection: sa.Connection, receipt: Receipt) -> bytes:
    """Gives the same 64 bytes for the same receipt, so that no secret needs to be stored.

    The database's own random salt keeps them from being guessed where the key is as weak as "1".
    """
    insert_new(connection, properties, [{"name": "token salt", "value": secrets.randbits(63)}])
    salt = connection.scalar(sa.select(properties.c.value).filter_by(name="token salt"))
    return hmac.digest(f"{salt} {receipt.sender_secret}".encode(), receipt.key.encode(), "sha512")


def _hashed(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
