"""Decides who may ask what, by the Host and Origin headers and by tokens."""

import time
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from db.tokens import Token, Tokens
from measure.addresses import is_loopback
from server.problems import problem
from server.settings import MAX_HEAD_BYTES, Settings
from tensor_ir.errors import DatabaseError, shown

_TRUST_S = 1.0  # how long a token counts as valid without asking the database again
_READING_POSTS = ("/v1/lookup", "/v1/lookups", "/v1/explain", "/v1/workloads")


def needed_scope(method: str, path: str) -> str | None:
    """Gives the scope that a request needs.

    It is None for what anyone may have: the dashboard's files, the schema and the health check.
    """
    if not path.startswith(("/v1/", "/metrics")):
        return None
    if method == "DELETE" or path.startswith("/v1/tokens"):
        return "admin"
    is_export = path.startswith("/v1/schedules/") and "/export/" in path
    return "read" if method in ("GET", "HEAD") or path in _READING_POSTS or is_export else "tune"


def require_scope(token: Token | None, scope: str) -> None:
    """Raises a 403 if the token lacks the scope. It is None only where no tokens are required."""
    if token and not token.allows(scope):
        raise HTTPException(403, f"this needs the scope {scope}, and the token has {token.scope}")


def token_of(request: Request) -> Token | None:
    """Gives the token that the request came with, or None where no tokens are required."""
    token: Token | None = request.scope.get("token")
    return token


class Gate:
    """The middleware that refuses a request whose head is too large or that is not allowed."""

    def __init__(self, app: ASGIApp, settings: Settings, tokens: Tokens) -> None:
        self._app, self._settings, self._tokens = app, settings, tokens
        self._trusted: dict[str, tuple[Token, float]] = {}
        self._good_host: str | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            try:
                _check_size(scope)
                self._check_site(headers.get("host", ""), headers.get("origin"))
                if self._settings.requires_tokens and (
                    needed := needed_scope(scope["method"], scope["path"])
                ):
                    scope["token"] = await self._identify(headers.get("authorization", ""))
                    require_scope(scope["token"], needed)
            except HTTPException as error:
                app = problem(error.status_code, error.detail, error.headers)
            except DatabaseError as error:
                app = problem(503, f"the token cannot be checked just now ({type(error).__name__})")
        await app(scope, receive, send)

    def _check_site(self, host: str, origin: str | None) -> None:
        """Refuses requests that a page from another site has made a browser send.

        Such a page can call loopback directly, which shows in the Origin, or under the page's own
        name, which shows in the Host.
        """
        allowed = self._settings.allowed_hosts
        if host != self._good_host and not self._settings.requires_tokens:
            if not (is_loopback(name := _host_name(f"//{host}")) or name in allowed):
                raise HTTPException(
                    403, f"the Host {shown(host)} is not this server's; see --allow-host"
                )
            self._good_host = host
        if (
            origin is not None
            and origin.partition("://")[2] != host
            and _host_name(origin) not in allowed
        ):
            raise HTTPException(403, f"pages from {shown(origin)} may not use this server")

    async def _identify(self, authorization: str) -> Token:
        """Gives the token for an Authorization header, or raises a 401."""
        kind, _, secret = authorization.partition(" ")
        token, until = self._trusted.get(secret, (None, 0.0))
        if kind.lower() == "bearer" and time.monotonic() > until:
            self._trusted.pop(secret, None)
            if token := await run_in_threadpool(self._tokens.identify, secret.strip()):
                self._trusted[secret] = token, time.monotonic() + _TRUST_S
        if token is None or kind.lower() != "bearer":
            cause = (
                "the token is unknown or revoked" if secret else "send Authorization: Bearer TOKEN"
            )
            detail = f"{cause}; `tilewright token create` makes one"
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        return token


def _check_size(scope: Scope) -> None:
    """Limits the URL and the headers, which are all that the event loop itself parses."""
    size = len(scope["path"]) + len(scope["query_string"])
    if size + sum(len(name) + len(value) for name, value in scope["headers"]) > MAX_HEAD_BYTES:
        raise HTTPException(
            431, f"the URL and the headers are larger than the limit of {MAX_HEAD_BYTES:,} bytes"
        )


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
