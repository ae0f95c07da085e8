"""Adds to the OpenAPI schema what FastAPI cannot tell from the routes."""

from typing import Any

from server.access import needed_scope
from tuner.messages import Problem

_CONTENT = {"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}}


def completed(schema: dict[str, Any]) -> dict[str, Any]:
    """Gives the schema, changed in place to state each route's errors, ETag and needed scope."""
    components = schema["components"]
    components["schemas"]["Problem"] = Problem.model_json_schema()
    for unused in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused, None)
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            responses = operation["responses"]
            responses.pop("422", None)
            responses["4XX"] = {"description": "Refused.", "content": _CONTENT}
            responses["503"] = {"description": "The database does not answer.", "content": _CONTENT}
            if method == "get" and path.startswith("/v1/") and not path.endswith("/events"):
                responses["304"] = {"description": "It has the ETag in If-None-Match."}
            if scope := needed_scope(method.upper(), path):
                operation["security"] = [{"token": [scope]}, {}]
    return schema
