"""The children that answer requests, as the server's own process sees them.

They are forked from one template process, which has imported everything. A new child is then ready
in milliseconds, so work that nobody waits for can be stopped by killing it, whatever it is doing.
"""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from starlette.datastructures import UploadFile

from db.connection import Database
from server.settings import Settings
from server.wire import Effort, ReplyHead, RequestHead, packed, receive_head

# With -P a user's own db.py or server.py in the working folder cannot shadow our packages.
_START = "import sys; sys.path.append(sys.argv[1]); from server.template import serve; serve()"
_PACKAGES = str(Path(__file__).resolve().parent.parent)
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
PART_BYTES = 2**17  # this much of a body is copied before other requests get the event loop
_MOST_NICENESS = 19


class Call(NamedTuple):
    """A request that has arrived whole."""

    scope: dict[str, Any]
    body: UploadFile
    client: str  # its token, or else its address; clients take turns
    left: asyncio.Future[Any]  # done once the client has disconnected


class Reply(NamedTuple):
    """A child's answer, with its body in parts of at most `PART_BYTES`."""

    head: ReplyHead
    parts: list[bytes]


class AnsweringChild:
    """The server's handle on one child: its process, and the socket that leads to it."""

    def __init__(self, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter):
        self._process, self._reader, self._writer = psutil.Process(pid), reader, writer
        self.is_demoted = False

    async def answer(self, call: Call, effort: Effort) -> Reply:
        """Sends the request and awaits the reply. A dead child raises EOFError or OSError."""
        if self._writer.is_closing() or self._reader.at_eof():
            raise EOFError
        await call.body.seek(0)
        head = packed(RequestHead(effort, call.scope, call.body.size or 0))
        self._writer.write(head + await call.body.read(PART_BYTES))
        while part := await call.body.read(PART_BYTES):
            await self._writer.drain()
            self._writer.write(part)
            await asyncio.sleep(0)
        reply = Reply(await receive_head(self._reader), [])
        for remaining in range(reply.head.body_bytes, 0, -PART_BYTES):
            reply.parts.append(await self._reader.readexactly(min(remaining, PART_BYTES)))
        return reply

    def cpu_s(self) -> float:
        """Gives the CPU time that the child has used, or 0 if it has gone."""
        with suppress(psutil.Error):
            times = self._process.cpu_times()
            return float(times.user + times.system)
        return 0.0

    def lower_priority(self, niceness: int) -> None:
        """Sets the child's niceness to this much above the server's own."""
        with suppress(psutil.Error):
            self._process.nice(min(os.nice(0) + niceness, _MOST_NICENESS))

    def kill(self) -> None:
        with suppress(psutil.Error):
            self._process.kill()
        self._writer.transport.abort()


class Template:
    """The process that children are forked from. It starts when it is first needed."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._setup = packed((database.current_location, database.name, settings))
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    async def fork(self, needs_model: bool, niceness: int) -> AnsweringChild:
        """Gives a new child.

        It raises EOFError or OSError if the template has died, and DatabaseError if the template
        cannot open the database.
        """
        order = bytes([needs_model, niceness])
        with suppress(EOFError, ConnectionError):  # a template that is dying still takes an order
            return await self._fork(order)
        return await self._fork(order)

    async def _fork(self, order: bytes) -> AnsweringChild:
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=PART_BYTES)
        try:
            with theirs:
                self._order(order, theirs)
            if isinstance(greeting := await receive_head(reader), Exception):
                raise greeting
            try:
                return AnsweringChild(greeting, reader, writer)
            except psutil.Error:
                raise EOFError from None
        except BaseException:
            writer.close()
            raise

    def close(self) -> None:
        """Ends the template with all of its children, which share its process group."""
        if self._running:
            (process, orders), self._running = self._running, None
            with process, orders, suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def _order(self, order: bytes, channel: socket.socket) -> None:
        """Sends the template an order with the new child's socket, restarting it if it has died."""
        try:
            socket.send_fds(self._orders(), [order], [channel.fileno()])
        except ConnectionError:
            self.close()
            socket.send_fds(self._orders(), [order], [channel.fileno()])

    def _orders(self) -> socket.socket:
        """Gives the socket that the template takes orders on, and starts it if need be."""
        if not self._running:
            ours, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _START, _PACKAGES, str(theirs.fileno())],
                    stdin=subprocess.PIPE,  # its closing tells the children that we died
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | _ONE_THREAD,
                    process_group=0,  # Ctrl-C is for the server to handle
                    bufsize=0,
                )
            assert process.stdin
            process.stdin.write(self._setup)
            ours.setblocking(False)
            self._running = process, ours
        return self._running[1]
