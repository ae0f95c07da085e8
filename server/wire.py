"""The messages between the server's own process and the children that answer its requests.

Each message is a length, a pickled head and then a body of raw bytes. A head is always small, and a
body is only ever copied, so the event loop does no work that depends on what a caller sent.
"""

import asyncio
import pickle
import struct
from enum import Enum
from typing import Any, BinaryIO, NamedTuple

_LENGTH = struct.Struct("<I")


class Effort(Enum):
    """How much a child is asked to do for a request."""

    BRIEF = "brief"  # a lookup's stored answer, if its workload can be parsed in milliseconds
    STORED = "stored"  # a lookup's stored answer, however long parsing takes
    FULL = "full"  # whatever the route does


class RequestHead(NamedTuple):
    """What a child is told of a request, ahead of its body."""

    effort: Effort
    scope: dict[str, Any]  # of ASGI, with the caller's token
    body_bytes: int


class ReplyHead(NamedTuple):
    """What the server is told of a reply, ahead of its body."""

    status: int | None = None  # None if the request needs more effort
    headers: tuple[tuple[bytes, bytes], ...] = ()
    body_bytes: int = 0
    route: str = "other"  # these two are for the metrics
    grades: tuple[tuple[str, int], ...] = ()  # how many lookups got each kind of match, or a miss
    is_slow_to_parse: bool = False
    cache_key: str | None = None  # under which the full answer may be kept


def packed(head: object) -> bytes:
    """Gives a head as it is sent: its length, and then its pickle."""
    data = pickle.dumps(head)
    return _LENGTH.pack(len(data)) + data


def read_head(stream: BinaryIO) -> Any:
    """Reads one head from a blocking stream. It raises EOFError once the other side has gone."""
    if len(prefix := stream.read(_LENGTH.size)) < _LENGTH.size:
        raise EOFError
    return pickle.loads(stream.read(*_LENGTH.unpack(prefix)))


async def receive_head(stream: asyncio.StreamReader) -> Any:
    """Awaits one head on the event loop. It raises EOFError once the other side has gone."""
    prefix = await stream.readexactly(_LENGTH.size)
    return pickle.loads(await stream.readexactly(*_LENGTH.unpack(prefix)))
