"""A queue in front of a few places, in which no client can keep another out."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from fastapi import HTTPException


class ClientLeftError(Exception):
    """Nobody waits for the answer any more."""


class _Waiter(NamedTuple):
    body_bytes: int
    granted: asyncio.Future[None]


# Clients behind one address, with no tokens, look like one. So a client's own requests are not
# simply served in order: the smallest and the newest get past a backlog, and the oldest moves on.
_CHOICES: tuple[Callable[[list[_Waiter]], _Waiter], ...] = (
    lambda waiters: min(waiters, key=attrgetter("body_bytes")),
    lambda waiters: waiters[-1],
    lambda waiters: waiters[0],
)


class Turns:
    """Hands out a fixed number of places, and serves the waiting clients in rotation.

    One client may hold `places_each` of the places, and have `most_waiting` requests waiting.
    """

    def __init__(self, places: int, most_waiting: int, places_each: int | None = None) -> None:
        self._places, self._places_each = places, places_each or places
        self._most_waiting = most_waiting  # requests of one client
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, list[_Waiter]] = {}  # the client that is next comes first
        self._choices = itertools.cycle(_CHOICES)

    @property
    def is_wanted(self) -> bool:
        return bool(self._waiting)

    def take_if_free(self, client: str) -> bool:
        is_free = self._held.total() < self._places and self._held[client] < self._places_each
        if is_free:
            self._held[client] += 1
        return is_free

    async def take(self, client: str, body_bytes: int, left: asyncio.Future[Any]) -> None:
        """Waits for a place, or raises a 429 if too many of the client's requests are waiting.

        If `left` is done first, it raises ClientLeftError and holds no place.
        """
        if self.take_if_free(client):
            return
        if len(self._waiting.get(client, ())) >= self._most_waiting:
            detail = f"{self._most_waiting} of your requests are waiting; try again shortly"
            raise HTTPException(429, detail, {"Retry-After": "5"})
        waiter = _Waiter(body_bytes, asyncio.get_running_loop().create_future())
        self._waiting.setdefault(client, []).append(waiter)
        try:
            await asyncio.wait([waiter.granted, left], return_when=asyncio.FIRST_COMPLETED)
            if left.done():
                raise ClientLeftError
        except BaseException:
            if waiter.granted.done():
                self.give_back(client)
            else:
                self._remove(client, waiter)
            raise

    def give_back(self, client: str) -> None:
        """Frees one of the client's places, and grants it to the next waiter that may have it."""
        self._held -= Counter([client])
        if client in self._waiting:  # it has just had a turn, so it goes to the back
            self._waiting[client] = self._waiting.pop(client)
        for candidate, waiters in self._waiting.items():
            if self.take_if_free(candidate):
                waiter = next(self._choices)(waiters)
                self._remove(candidate, waiter)
                waiter.granted.set_result(None)
                return

    def _remove(self, client: str, waiter: _Waiter) -> None:
        self._waiting[client].remove(waiter)
        if not self._waiting[client]:
            del self._waiting[client]
