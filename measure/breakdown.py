"""Accounts for where the wall time of a tuning run goes.

Any layer may mark a block with `doing("compile")`. That has no effect unless a run is `recording`.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

Activity = Literal[
    "start-up", "waiting", "reference", "search", "train", "compile", "check", "time", "workers",
    "finals", "other",
]  # fmt: skip


class Breakdown:
    """A breakdown adds up the seconds of each activity. A moment counts for the innermost one only."""

    def __init__(self, started: float) -> None:
        self.seconds: dict[str, float] = {}
        self._activity: Activity = "start-up"
        self._since = started

    def switch(self, activity: Activity) -> Activity:
        """Begins an activity, and gives the one that has just ended."""
        now, ended = time.monotonic(), self._activity
        self.seconds[ended] = self.seconds.get(ended, 0) + now - self._since
        self._activity, self._since = activity, now
        return ended


_current: ContextVar[Breakdown | None] = ContextVar("breakdown", default=None)


@contextmanager
def recording(started: float) -> Iterator[dict[str, float]]:
    """Records a block, and yields the seconds of each activity, which are complete once it ends.

    The time from `started` until the block begins counts as start-up.
    """
    token = _current.set(breakdown := Breakdown(started))
    try:
        with doing("other"):
            yield breakdown.seconds
    finally:
        _current.reset(token)


@contextmanager
def doing(activity: Activity) -> Iterator[None]:
    """Counts the time of a block, or of a function that it decorates, for this activity."""
    breakdown = _current.get()
    outer = breakdown.switch(activity) if breakdown else activity
    try:
        yield
    finally:
        if breakdown:
            breakdown.switch(outer)


def added(breakdowns: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Adds breakdowns up, with the longest activity first and the seconds rounded to milliseconds."""
    total = Counter[str]()
    for breakdown in breakdowns:
        total.update(breakdown)
    return {name: round(seconds, 3) for name, seconds in total.most_common() if seconds >= 1e-3}
