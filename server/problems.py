"""Every error leaves the server as `application/problem+json` (RFC 9457)."""

import json
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from db.jobs import QueueFullError
from search_space.errors import DatabaseError, FrozenError, InputError
from server.settings import MAX_BODY_BYTES, MAX_UPLOAD_BYTES


def problem(
    status: int, detail: str, headers: Mapping[str, str] | None = None, **extra: object
) -> Response:
    body = {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "detail": detail,
    }
    return Response(json.dumps(body | extra), status, headers, "application/problem+json")


def report_problems(app: FastAPI) -> None:
    app.add_middleware(_BodyLimit)

    @app.exception_handler(InputError)
    def bad_input(_: Request, error: InputError) -> Response:
        is_passing = isinstance(error, DatabaseError)
        return problem(
            409 if isinstance(error, FrozenError) else 503 if is_passing else 422, str(error)
        )

    @app.exception_handler(QueueFullError)
    def queue_full(_: Request, error: QueueFullError) -> Response:
        return problem(429, str(error), {"Retry-After": "30"})

    @app.exception_handler(RequestValidationError)
    def bad_body(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            return problem(
                400,
                f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][-1]}",
            )
        if tuple(first["loc"]) == ("body",):
            return problem(
                422, "the body must be a JSON object, sent as Content-Type: application/json"
            )
        return problem(422, f"{'.'.join(map(str, first['loc'][1:]))[:200]}: {first['msg']}")

    @app.exception_handler(HTTPException)
    def refused(_: Request, error: HTTPException) -> Response:
        return problem(error.status_code, error.detail, dict(error.headers or {}))

    @app.exception_handler(Exception)
    def unexpected(_: Request, error: Exception) -> Response:
        return problem(
            500, f"an unexpected {type(error).__name__}; the server's log has the details"
        )


class _BodyLimit:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received, limit = (
            0,
            MAX_UPLOAD_BYTES if scope.get("path") == "/v1/workloads" else MAX_BODY_BYTES,
        )

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise HTTPException(413, f"the body is larger than the limit of {limit:,} bytes")
            return message

        await self._app(scope, counted, send)
