"""Every error leaves the server as `application/problem+json` (RFC 9457)."""

import json
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from db.jobs import QueueFullError
from tensor_ir.errors import DatabaseError, FrozenError, InputError


def problem(
    status: int, detail: str, headers: Mapping[str, str] | None = None, **extra: object
) -> Response:
    """Gives an error's response. Any `extra` fields are added to its body."""
    body = {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "detail": detail,
    }
    return Response(json.dumps(body | extra), status, headers, "application/problem+json")


def status_for(error: InputError) -> int:
    """Gives the HTTP status: 409 for a frozen bundle, 503 for a database's failure, else 422."""
    if isinstance(error, FrozenError):
        return 409
    return 503 if isinstance(error, DatabaseError) else 422


def report_problems(app: FastAPI) -> None:
    """Installs the handlers that turn the routes' exceptions into problem responses."""

    @app.exception_handler(InputError)
    def bad_input(_: Request, error: InputError) -> Response:
        return problem(status_for(error), str(error))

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
