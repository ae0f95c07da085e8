"""The main loop of a child: it takes one request at a time from the server, and answers it."""

import asyncio
import importlib
import json
import logging
import os
import signal
import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import Message

from server.api import create_api
from server.lookups import Lookups, NotStoredError
from server.problems import problem, status_for
from server.service import Service
from server.wire import Effort, ReplyHead, RequestHead, packed, read_head
from tensor_ir.errors import InputError
from tuner.messages import LookupRequest, LookupsRequest

logger = logging.getLogger("tilewright")

# Parsing a usual workload takes 1 to 3 ms, and another lookup may have to wait for this long.
BRIEF_PARSING_S = 0.007
_CLOCK_READING_S = 0.001


class _TooSlow(BaseException):
    """Parsing has used up its time. This is no Exception, so that no parser catches it."""


@contextmanager
def _briefly() -> Iterator[None]:
    """Interrupts pure computation that has used too much CPU time, however busy the machine is."""
    end, is_active = time.thread_time() + BRIEF_PARSING_S, True

    def check(*_: object) -> None:
        if is_active:
            if time.thread_time() > end:
                raise _TooSlow
            signal.setitimer(signal.ITIMER_REAL, _CLOCK_READING_S)

    signal.signal(signal.SIGALRM, check)
    signal.setitimer(signal.ITIMER_REAL, BRIEF_PARSING_S)
    try:
        yield
    finally:
        is_active = False
        signal.setitimer(signal.ITIMER_REAL, 0)


class Answering:
    """Answers requests. The template builds it once, and every child inherits it."""

    def __init__(self, service: Service) -> None:
        self._service, self._api = service, create_api(service)
        self._stored = {
            Effort.BRIEF: Lookups(service, only_stored=True, parsing=_briefly),
            Effort.STORED: Lookups(service, only_stored=True, parsing=nullcontext),
        }
        service.work  # noqa: B018 (so that the template imports it for all children)
        # A brief attempt at parsing may be interrupted, and isl does not survive that in its import.
        importlib.import_module("tensor_ir.loops.workload")

    def serve(self, channel: socket.socket) -> None:
        """Answers the requests on `channel`. It ends with EOFError when the server closes that."""
        channel.sendall(packed(os.getpid()))
        with channel.makefile("rb") as requests, asyncio.Runner() as runner:
            while True:
                request: RequestHead = read_head(requests)
                if len(body := requests.read(request.body_bytes)) < request.body_bytes:
                    raise EOFError
                self._service.grades.clear()
                if request.effort is Effort.FULL:
                    head, content = runner.run(self._routed(request.scope, body))
                else:
                    head, content = self._if_stored(request, body)
                grades = tuple(Counter(self._service.grades).items())
                channel.sendall(
                    packed(head._replace(body_bytes=len(content), grades=grades)) + content
                )
                del body, content  # an idle child must not hold an upload

    async def _routed(self, scope: dict[str, Any], body: bytes) -> tuple[ReplyHead, bytes]:
        """Runs the request through the FastAPI application, and collects the response."""
        sent: list[Message] = []

        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        async def send(message: Message) -> None:
            sent.append(message)

        try:
            await self._api(scope, receive, send)
        except Exception:  # its 500 has been sent
            logger.exception("%s %r failed.", scope["method"], scope["path"])
        start, *parts = sent
        route = getattr(scope.get("route"), "path", "other")
        head = ReplyHead(start["status"], tuple(start["headers"]), route=route)
        return head, b"".join(part.get("body", b"") for part in parts)

    def _if_stored(self, request: RequestHead, body: bytes) -> tuple[ReplyHead, bytes]:
        """Answers a lookup that needs no model. All else, bad bodies too, is left to its route."""
        scope, lookups = request.scope, self._stored[request.effort]
        media_type = Headers(scope=scope).get("content-type", "").partition(";")[0]
        if media_type != "application/json":
            return ReplyHead(), b""
        response: Response
        try:
            if scope["path"] == "/v1/lookup":
                response = lookups.one(
                    LookupRequest.model_validate(json.loads(body)), scope["token"]
                )
            else:
                response = lookups.many(
                    LookupsRequest.model_validate(json.loads(body)), scope["token"]
                )
        except _TooSlow:
            return ReplyHead(is_slow_to_parse=True), b""
        except NotStoredError as miss:
            return ReplyHead(cache_key=miss.cache_key), b""
        except InputError as error:
            response = problem(status_for(error), str(error))
        except Exception:  # the route meets it again, and knows how to report it
            return ReplyHead(), b""
        head = ReplyHead(response.status_code, tuple(response.raw_headers), route=scope["path"])
        return head, bytes(response.body)
