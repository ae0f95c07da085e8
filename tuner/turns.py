"""Waiting for a turn at the hardware. The wait is explained, can be given up, and is not charged."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from measure.breakdown import doing
from measure.measuring import Measuring

logger = logging.getLogger("tilewright")

_USUAL_WAIT_S = 4.0  # another job's batch is over sooner, so only a longer wait is worth a warning


class Turns:
    """Takes the turns of one run, or of all the runs of a batch, and adds up the time spent waiting."""

    def __init__(self, announce: Callable[[str | None], object] | None = None) -> None:
        """`announce` is told what is being waited for, and None when the wait is over.

        Without it, a long wait is logged.
        """
        self._announce = announce
        self._awaited: str | None = None
        self._logged: set[str] = set()
        # The seconds of finished waits, and when the present one began. Other threads read it.
        self._account: tuple[float, float | None] = 0.0, None

    @property
    def waited_s(self) -> float:
        """The time spent waiting so far, with a wait that is still going on."""
        finished_s, since = self._account
        return finished_s + (0 if since is None else time.monotonic() - since)

    def now(self) -> float:
        """Reads the clock that budgets go by: `time.monotonic()`, less all the waiting so far."""
        return time.monotonic() - self.waited_s

    @contextmanager
    def take(
        self, measurer: Measuring, must_stop: Callable[[], bool], timeout_s: float | None = None
    ) -> Iterator[bool]:
        """Waits for the hardware and holds it for the block.

        It yields False if the timeout, or `must_stop`, ended the wait first.
        """
        asked = time.monotonic()

        def keep_waiting(awaited: str) -> bool:
            self._announce_change(awaited)
            is_long = time.monotonic() > asked + _USUAL_WAIT_S
            if is_long and not self._announce and awaited not in self._logged:
                self._logged.add(awaited)
                logger.warning("Waiting for %s.", awaited)
            return not must_stop()

        with ExitStack() as stack:
            self._account = self.waited_s, asked
            try:
                with doing("waiting"):
                    is_ours = stack.enter_context(measurer.turn(timeout_s, keep_waiting))
            finally:
                self._account = self.waited_s, None
            self._announce_change(None)
            yield is_ours

    def _announce_change(self, awaited: str | None) -> None:
        if self._announce and awaited != self._awaited:
            self._awaited = awaited
            self._announce(awaited)
