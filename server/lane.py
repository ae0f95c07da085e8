"""The children for one kind of request, and the rules by which requests share them.

Nobody knows beforehand how long a request will take. So each starts in one of the lane's places,
with a slice of CPU time. One that outlasts its slice moves to a place for long requests. If those
are all taken and others are waiting, it is stopped, and starts again when one is free. An ordinary
request therefore waits for a few slices at most, however slow the others are.
"""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

from fastapi import HTTPException

from server.children import AnsweringChild, Call, Reply, Template
from server.turns import ClientLeftError, Turns
from server.wire import Effort
from tensor_ir.errors import DatabaseError

_POLL_S = 0.05  # a request that ends sooner is not worth a child, even if its client has left
_LONG_NICENESS = 15
_WALL_PER_CPU_S = 5  # how much longer than its limit a request may take on a busy machine
_MOST_SUBJECTS = 1000


class Rules(NamedTuple):
    """The settings of one lane. `places` is how many short requests it works on at once."""

    places: int
    slice_s: float  # the CPU time after which a request counts as long
    niceness: int
    most_waiting: int = 200  # requests of one client
    needs_model: bool = False


class _Stopped(Exception):
    """The request has outlasted its slice, and must wait for a place among the long ones."""


class _Place:
    """The place that a request holds, which changes when it turns out to be long."""

    def __init__(self, turns: Turns) -> None:
        self.turns = turns


class Lane:
    """A pool of children for one kind of request, with places for short and for long requests."""

    def __init__(self, template: Template, rules: Rules) -> None:
        self._template, self._rules = template, rules
        self._short = Turns(rules.places, rules.most_waiting)
        # One client can never take the last of these.
        self._long = Turns(rules.places + 2, rules.most_waiting, rules.places + 1)
        self._idle: list[AnsweringChild] = []  # the last used last, as its caches are the warmest
        self._subjects: WeakValueDictionary[str, Turns] = WeakValueDictionary()
        self._last_child_of: dict[str, AnsweringChild] = {}

    async def fill(self) -> None:
        """Starts a child for each place. If that fails, the first request will say why."""
        with suppress(EOFError, OSError, DatabaseError):
            self._idle += [await self._fork() for _ in range(self._rules.places)]

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()

    async def answer(
        self, call: Call, effort: Effort, limit_s: float, subject: str | None = None
    ) -> Reply:
        """Waits for a place, and has a child answer the request in `limit_s` of CPU time.

        It raises ClientLeftError, or HTTPException for a refusal. Requests about one `subject`,
        such as a study, run one at a time, and if possible in the same child.
        """
        if subject is None:
            return await self._answer(call, effort, limit_s, None)
        turns = self._subjects.setdefault(subject, Turns(1, self._rules.most_waiting))
        await turns.take(call.client, call.body.size or 0, call.left)
        try:
            return await self._answer(call, effort, limit_s, subject)
        finally:
            turns.give_back(call.client)

    async def _answer(
        self, call: Call, effort: Effort, limit_s: float, subject: str | None
    ) -> Reply:
        """Runs the request, and starts it over if it was stopped, or once if its child died."""
        place, deaths = _Place(self._short), 0
        while True:
            await place.turns.take(call.client, call.body.size or 0, call.left)
            next_turns = place.turns
            try:
                return await self._attempt(call, effort, limit_s, subject, place)
            except _Stopped:
                next_turns = self._long
            except (EOFError, OSError):
                # All idle children may have been killed too, and only trying one would tell.
                self.close()
                if (deaths := deaths + 1) > 1:
                    raise HTTPException(503, "the process that works on this ended") from None
            finally:
                place.turns.give_back(call.client)
            place.turns = next_turns

    async def _attempt(
        self, call: Call, effort: Effort, limit_s: float, subject: str | None, place: _Place
    ) -> Reply:
        """Runs the request in one child, and keeps that unless it failed or was demoted."""
        child = self._idle_child(subject) or await self._fork()
        answering = asyncio.ensure_future(child.answer(call, effort))
        try:
            await asyncio.wait([answering], timeout=_POLL_S)
            if not answering.done():
                await self._supervise(child, answering, call, limit_s, place, subject is None)
            reply = answering.result()
        except BaseException:
            answering.cancel()
            child.kill()
            raise
        if child.is_demoted:  # a priority can never be raised again
            child.kill()
        else:
            self._keep(child, subject)
        return reply

    async def _supervise(
        self,
        child: AnsweringChild,
        answering: asyncio.Future[Reply],
        call: Call,
        limit_s: float,
        place: _Place,
        may_demote: bool,
    ) -> None:
        """Returns once the child has answered, and raises if it must be stopped before that."""
        first_cpu_s, started = child.cpu_s(), time.monotonic()
        while not answering.done():
            used_s = child.cpu_s() - first_cpu_s
            if call.left.done():
                raise ClientLeftError
            if used_s > limit_s:
                raise TooLongError(422, f"this takes over {limit_s:g} s; ask for less")
            if time.monotonic() - started > _WALL_PER_CPU_S * max(limit_s, 60):
                raise HTTPException(503, "the server or its database is too busy for this")
            if place.turns is self._short and used_s > self._rules.slice_s:
                if self._long.take_if_free(call.client):
                    self._short.give_back(call.client)
                    place.turns = self._long
                elif self._short.is_wanted:
                    raise _Stopped
            if place.turns is self._long and may_demote and not child.is_demoted:
                child.lower_priority(_LONG_NICENESS)
                child.is_demoted = True
            await asyncio.wait([answering], timeout=_POLL_S)

    async def _fork(self) -> AnsweringChild:
        return await self._template.fork(self._rules.needs_model, self._rules.niceness)

    def _idle_child(self, subject: str | None) -> AnsweringChild | None:
        """Takes an idle child, and prefers the one that last worked on this subject."""
        if subject is not None and (child := self._last_child_of.get(subject)) in self._idle:
            self._idle.remove(child)
            return child
        return self._idle.pop() if self._idle else None

    def _keep(self, child: AnsweringChild, subject: str | None) -> None:
        """Makes a child idle, and ends the one idle for longest if there are too many."""
        if subject is not None:
            if len(self._last_child_of) >= _MOST_SUBJECTS:
                self._last_child_of.clear()
            self._last_child_of[subject] = child
        self._idle.append(child)
        if len(self._idle) > self._rules.places + 1:
            self._idle.pop(0).kill()


class TooLongError(HTTPException):
    """The request has used all the CPU time that it may."""
