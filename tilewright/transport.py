"""Speaks HTTP for the client, with retries, problems as exceptions, pages and event streams."""

import json
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import httpx

from measure.addresses import is_loopback
from tensor_ir.errors import InputError, ServerError, shown

_BAD_INPUT, _TEMPORARY = (400, 413, 422), (502, 503, 504)
_PAUSE_S, _QUICK_PATIENCE_S = 0.5, 1.0


class Transport:
    """The HTTP connection to one server."""

    def __init__(self, url: str, token: str | None, timeout_s: float, patience_s: float) -> None:
        try:
            address = httpx.URL(url if "://" in url else f"http://{url}")
        except (httpx.InvalidURL, TypeError):
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise InputError(f"a server's address is like http://127.0.0.1:8000, not {shown(url)}")
        token = (token or os.environ.get("TILEWRIGHT_TOKEN") or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InputError("the token has characters that no token has")
        self.url = str(address.copy_with(userinfo=b"")).rstrip("/")  # for messages, so no password
        self._patience_s, self._has_answered = patience_s, False
        try:
            self._http = httpx.Client(
                base_url=address,
                headers={"Authorization": f"Bearer {token}"} if token else {},
                timeout=httpx.Timeout(timeout_s, connect=10),
                # A proxy has a loopback of its own. With a transport given, httpx uses no proxy,
                # and still trusts the certificates that SSL_CERT_FILE and SSL_CERT_DIR name.
                transport=_direct(address) if is_loopback(address.host) else None,
            )
        except OSError as error:
            raise InputError(
                f"cannot load the certificates of SSL_CERT_FILE or SSL_CERT_DIR: {error.strerror}"
            ) from None

    def close(self) -> None:
        self._http.close()

    def send(self, method: str, path: str, body: object = None, **options: Any) -> httpx.Response:
        """Sends a request and gives its response, or raises the error that the server reported.

        It retries while the server is unreachable or unavailable, which is safe on every route. A
        server that has answered before is given `patience_s` to restart, and any other only a
        moment.
        """
        if body is not None:
            options["content"] = json.dumps(body)
            options["headers"] = {"Content-Type": "application/json", **options.get("headers", {})}
        if method == "POST":  # so that the server knows a repeat whose first reply was lost
            options["headers"] = {"Idempotency-Key": uuid.uuid4().hex, **options.get("headers", {})}
        options["params"] = {k: v for k, v in options.get("params", {}).items() if v is not None}
        is_streamed, failing_since = options.pop("stream", False), None
        while True:
            try:
                response = self._http.send(
                    self._http.build_request(method, path, **options), stream=is_streamed
                )
                if response.is_success:
                    self._has_answered = True
                    return response
                failure = self._failure(response)
                if response.status_code not in _TEMPORARY:
                    raise failure
            except httpx.TransportError as error:
                failure = ServerError(
                    f"cannot reach the server at {self.url}: {error or 'it does not answer'}"
                )
            failing_since = failing_since or time.monotonic()
            patience_s = (
                self._patience_s if self._has_answered else min(self._patience_s, _QUICK_PATIENCE_S)
            )
            if time.monotonic() >= failing_since + patience_s:
                raise failure
            time.sleep(_PAUSE_S)

    def json(self, method: str, path: str, body: object = None, **options: Any) -> Any:
        """Sends a request, and gives the JSON of its response."""
        try:
            return self.send(method, path, body, **options).json()
        except json.JSONDecodeError:
            raise ServerError(f"{self.url} does not answer like a Tilewright server") from None

    def items(self, path: str, **filters: object) -> Iterator[dict[str, Any]]:
        """Yields the items of a list, and fetches each page when it is needed."""
        cursor = None
        while True:
            page = self.json("GET", path, params={"cursor": cursor, "limit": 200, **filters})
            yield from page["items"]
            if not (cursor := page["next_cursor"]):
                return

    def events(self, path: str, after: int) -> Iterator[dict[str, Any]]:
        """Yields the events after number `after` from one connection, until that ends or breaks."""
        response = self.send("GET", path, headers={"Last-Event-ID": str(after)}, stream=True)
        fields: dict[str, str] = {}
        try:
            for line in response.iter_lines():
                if line:
                    name, _, fields[name] = line.partition(": ")
                elif "data" in fields:
                    yield {
                        "id": int(fields["id"]),
                        "event": fields["event"],
                        **json.loads(fields.pop("data")),
                    }
        except httpx.TransportError:
            return
        finally:
            response.close()

    def _failure(self, response: httpx.Response) -> Exception:
        status = response.status_code
        try:
            problem = json.loads(response.read())
        except ValueError:
            problem = None
        if not isinstance(problem, Mapping) or "detail" not in problem:
            return ServerError(f"{self.url} answered {status} {response.reason_phrase}", status)
        return error_for(status, problem["detail"])


def _direct(address: httpx.URL) -> httpx.HTTPTransport:
    return httpx.HTTPTransport(trust_env=address.scheme == "https")


def error_for(status: int, detail: str) -> InputError | ServerError:
    """Gives the exception for an HTTP status: InputError if the request itself was bad."""
    return InputError(detail) if status in _BAD_INPUT else ServerError(detail, status)
