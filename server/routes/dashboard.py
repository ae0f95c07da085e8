"""Serves the dashboard's files. The dashboard gets all of its data from the REST routes."""

from importlib import resources
from pathlib import PurePath

from fastapi import FastAPI, Request, Response

from server.replies import found, tagged

_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


def add_routes(app: FastAPI) -> None:
    folder = resources.files("server") / "dashboard"
    files = {file.name: file.read_bytes() for file in folder.iterdir()}

    @app.get("/dashboard/{name}", include_in_schema=False)
    async def get_file(name: str, request: Request) -> Response:
        content = found(files.get(name), "file")
        headers = {"Content-Security-Policy": _POLICY}
        return tagged(request, Response(content, 200, headers, _TYPES[PurePath(name).suffix]))

    @app.get("/", include_in_schema=False)
    async def get_page(request: Request) -> Response:
        return await get_file("index.html", request)
