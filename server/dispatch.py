"""Hands every request under /v1 to a child, so that the event loop only ever copies bytes.

A lookup first goes to a child of normal priority that spends a few milliseconds on it at most, which
is enough for a stored answer. All other work is done at a lower priority, in a lane for its kind.
"""

import asyncio
import hashlib
import re
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import Any

from fastapi import HTTPException
from starlette.datastructures import UploadFile
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from db.connection import Database
from server.children import Call, Reply, Template
from server.lane import Lane, Rules, TooLongError
from server.metrics import Metrics
from server.problems import problem
from server.settings import MAX_BODY_BYTES, MAX_BULK_CPU_S, MAX_CPU_S, MAX_UPLOAD_BYTES, Settings
from server.turns import ClientLeftError
from server.wire import Effort
from tensor_ir.errors import DatabaseError
from tensor_ir.targets.host_cpu import host_target

_BRIEF_BODY_BYTES = 8192  # a longer one cannot be parsed briefly
_BRIEF_CPU_S = 1.0  # for a brief attempt that is stuck where it cannot be interrupted
_UNSPOOLED_BYTES = 2**20  # a longer body waits in a temporary file
_CACHED_REPLIES, _CACHED_REPLY_BYTES = 2000, 24_000
_CORES_PER_PLACE, _MOST_PLACES = 4, 4
_EVENTS = re.compile(r"/v1/jobs/[^/]+/events")
# The paths that explain or export a schedule, which may need the cost model.
_NEEDS_MODEL = re.compile(r"/v1/schedules/[^/]+(/export/.*)?|/v1/explain")
_READS_STUDIES = ("/v1/studies", "/v1/studies/report")  # a GET of these needs no search
_SCOPE_FIELDS = (
    "type", "http_version", "method", "scheme", "path", "raw_path", "root_path", "query_string",
    "headers", "server", "token",
)  # fmt: skip


class Lanes:
    """The four lanes, one for each kind of request.

    - `exact` makes the brief attempt at a lookup's stored answer.
    - `records` reads and writes the database, and takes the lookups that are slow to parse.
    - `model` predicts, explains and exports schedules.
    - `studies` runs the searches over callers' own parameters.
    """

    def __init__(self, database: Database, settings: Settings) -> None:
        self._template = template = Template(database, settings)
        places = min(max(host_target().cores // _CORES_PER_PLACE, 1), _MOST_PLACES)
        # With PostgreSQL, a child spends much of a lookup waiting for the network.
        readers = places + (1 if database.path else 3)
        self.exact = Lane(template, Rules(readers, _BRIEF_CPU_S, niceness=0, most_waiting=2000))
        self.records = Lane(template, Rules(places + 1, slice_s=0.2, niceness=5))
        self.model = Lane(template, Rules(places, slice_s=1.0, niceness=5, needs_model=True))
        # One place, so that a study stays with the child that has its model trained.
        self.studies = Lane(template, Rules(1, slice_s=1.0, niceness=5, needs_model=True))

    def close(self) -> None:
        for lane in (self.exact, self.records, self.model, self.studies):
            lane.close()
        self._template.close()


class Dispatch:
    """The middleware that forwards requests to children. Streams of events stay in this process."""

    def __init__(self, app: ASGIApp, lanes: Lanes, metrics: Metrics) -> None:
        self._app, self._lanes, self._metrics = app, lanes, metrics
        # The replies to lookups that took full effort, with the most recently used last.
        self._cache: dict[object, Reply] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_started = False

        async def noting_start(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            if scope["path"].startswith("/v1/") and not _EVENTS.fullmatch(scope["path"]):
                return await self._forward(scope, receive, noting_start)
            return await self._app(scope, receive, noting_start)
        except ClientLeftError:
            return None
        except HTTPException as error:
            refusal = problem(error.status_code, error.detail, error.headers)
        except DatabaseError as error:
            refusal = problem(503, str(error))
        except asyncio.CancelledError:  # which Uvicorn would log as a failure of the application
            refusal = problem(503, "the server is stopping; try again")
        return None if has_started else await refusal(scope, receive, send)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Receives the whole body, has a child answer the request, and sends the reply on."""
        spool: Any = SpooledTemporaryFile(_UNSPOOLED_BYTES)  # noqa: SIM115 (closed below)
        body = UploadFile(spool, size=0)  # it uses a thread once it is a file
        try:
            await _receive_body(scope, receive, body)
            left = asyncio.ensure_future(receive())  # all that can still come is a disconnection
            try:
                fields = {name: scope.get(name) for name in _SCOPE_FIELDS}
                reply = await self._answer(Call(fields, body, _client_of(scope), left))
            finally:
                left.cancel()
        finally:
            with suppress(OSError):  # closing tries again to write what a full disk refused
                await body.close()
        scope["route_path"] = reply.head.route
        for grade, count in reply.head.grades:
            self._metrics.lookups.labels(grade).inc(count)
        await _send_reply(reply, send)

    async def _answer(self, call: Call) -> Reply:
        """Picks the lane for a request, and gives its reply."""
        method, path, lanes = call.scope["method"], call.scope["path"], self._lanes
        if method == "POST" and path in ("/v1/lookup", "/v1/lookups"):
            return await self._look_up(call, MAX_CPU_S if path == "/v1/lookup" else MAX_BULK_CPU_S)
        if path.startswith("/v1/studies") and not (method == "GET" and path in _READS_STUDIES):
            study_id = "".join(path.split("/")[3:4]) or None
            return await lanes.studies.answer(call, Effort.FULL, MAX_CPU_S, study_id)
        needs_model = method != "DELETE" and _NEEDS_MODEL.fullmatch(path)
        lane = lanes.model if needs_model else lanes.records
        return await lane.answer(call, Effort.FULL, MAX_CPU_S)

    async def _look_up(self, call: Call, limit_s: float) -> Reply:
        """Answers a lookup with the least effort that will do: brief, then stored, then full.

        The full answer to a short request is cached until the database changes.
        """
        reply, is_short = None, (call.body.size or 0) <= _BRIEF_BODY_BYTES
        if is_short:
            with suppress(TooLongError):
                reply = await self._lanes.exact.answer(call, Effort.BRIEF, _BRIEF_CPU_S)
        if reply is None or reply.head.is_slow_to_parse:
            reply = await self._lanes.records.answer(call, Effort.STORED, limit_s)
        if reply.head.status is not None:
            return reply
        if not (is_short and reply.head.cache_key):
            return await self._lanes.model.answer(call, Effort.FULL, limit_s)
        await call.body.seek(0)
        key = reply.head.cache_key, hashlib.sha256(await call.body.read()).digest()
        reply = self._cache.pop(key, None) or await self._lanes.model.answer(
            call, Effort.FULL, limit_s
        )
        if reply.head.status == 200 and reply.head.body_bytes < _CACHED_REPLY_BYTES:
            self._cache[key] = reply
        if len(self._cache) > _CACHED_REPLIES:
            del self._cache[next(iter(self._cache))]
        return reply


def _client_of(scope: Scope) -> str:
    """Names the client that a request counts against: its token's id, or else its address."""
    if token := scope.get("token"):
        return str(token.id)
    return str(scope["client"][0]) if scope.get("client") else ""


async def _receive_body(scope: Scope, receive: Receive, body: UploadFile) -> None:
    """Writes the request's body into `body`, and raises a 413 if it is over the limit."""
    limit = MAX_UPLOAD_BYTES if scope["path"] == "/v1/workloads" else MAX_BODY_BYTES
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientLeftError
        if (body.size or 0) + len(part := message.get("body", b"")) > limit:
            raise HTTPException(413, f"the body is larger than the limit of {limit:,} bytes")
        try:
            await body.write(part)
            if not message.get("more_body"):
                return await body.seek(0)  # which writes what is still buffered
        except OSError as error:
            raise HTTPException(503, f"cannot keep the body just now: {error.strerror}") from None


async def _send_reply(reply: Reply, send: Send) -> None:
    head, (*parts, last) = reply.head, reply.parts or [b""]
    await send({"type": "http.response.start", "status": head.status, "headers": head.headers})
    for part in parts:
        await send({"type": "http.response.body", "body": part, "more_body": True})
        await asyncio.sleep(0)
    await send({"type": "http.response.body", "body": last})
