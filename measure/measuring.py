"""What a tuning run needs from whatever measures for it: this machine, or a fleet."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, Self, TypeAlias

from measure.lock import KeepWaiting
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.task import Task
from tensor_ir.trial import Comparison, Roofline, Trial
from tilewright_runtime.sizes import Point

Stop: TypeAlias = tuple[Point, Sequence[Schedule]]  # of a sweep: sizes, and what is to run at them
Latencies: TypeAlias = dict[Schedule, float | str]  # seconds, or else what a schedule did wrong


class Measuring(ABC):
    """A measurer compiles, checks and times the schedules of one program at a time.

    Use it in a `with` block, and hold a `turn` around each call. A deadline is a `time.monotonic()`
    value. Work that it cuts short yields no result at all.
    """

    patience = 1  # a search goes on without a gain for so many times the usual number of trials

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def await_reference(self) -> None:  # noqa: B027 (a fleet's workers each wait for their own)
        """Waits until candidates can be checked."""

    @property
    def width(self) -> int:
        """The number of workers that it is as quick as."""
        return 1

    @property
    def outstanding(self) -> int:
        """The number of schedules that it was given, and whose trials it has yet to yield."""
        return 0

    @property
    @abstractmethod
    def head_start(self) -> int:
        """The number of schedules that `begin` can take."""

    def turn(
        self, timeout_s: float | None = None, keep_waiting: KeepWaiting = lambda _: True
    ) -> AbstractContextManager[bool]:
        """Waits for the hardware and holds it for a block.

        It yields False if the timeout, or `keep_waiting`, ended the wait first.
        """
        return nullcontext(True)

    @abstractmethod
    def load(self, program: Program) -> None:
        """Forgets all earlier trials, and turns to this program. It needs no turn."""

    @abstractmethod
    def remember(self, trials: Iterable[Trial]) -> None:
        """Takes in earlier trials. Their code is not measured again, and new figures get their scale."""

    @abstractmethod
    def start(self) -> None:
        """Lets the reference be computed while the caller works on."""

    @abstractmethod
    def begin(self, schedules: Sequence[Schedule]) -> None:
        """Starts on schedules that the next `timing_batches` will be given, and returns at once."""

    @abstractmethod
    def timing_batches(
        self, schedules: Sequence[Schedule], deadline: float, enough: float = math.inf
    ) -> Iterator[list[Trial]]:
        """Measures schedules, and yields their trials in groups that were timed together.

        With no schedules, it finishes those that are outstanding. Past the time `enough`, it starts
        no more trials if there is a result at all.
        """

    def measure(
        self, schedules: Sequence[Schedule], deadline: float, enough: float = math.inf
    ) -> Iterator[Trial]:
        """Yields the trials of `timing_batches` one by one, and leaves none outstanding."""
        for trials in self.timing_batches(schedules, deadline, enough):
            yield from trials
        if self.outstanding:
            yield from self.measure([], deadline, enough)

    @abstractmethod
    def race(
        self, schedules: Sequence[Schedule], seconds: float, deadline: float
    ) -> dict[Schedule, list[float]]:
        """Gives fresh latencies from alternating rounds, for those schedules that still pass the check."""

    @abstractmethod
    def sweep(self, stops: Sequence[Stop], seconds: float, deadline: float) -> list[Latencies]:
        """Checks schedules at points of the program's ranges, and races them for so long at each.

        It gives a result for each stop that the deadline allows, in their order.
        """

    @abstractmethod
    def roofline(self, deadline: float) -> Roofline | None:
        """Measures the hardware's peak arithmetic and bandwidth, or gives None if it cannot."""

    def beside_numpy(
        self, schedule: Schedule, seconds: float, deadline: float
    ) -> Comparison | None:
        """Times a schedule that has just raced beside NumPy, or gives None if it cannot."""
        return None

    @abstractmethod
    def stop(self) -> None:
        """Drops all work under way. A later call starts anew."""


class Site(Protocol):
    """A site is where jobs find their workers: this machine, or a fleet."""

    is_one_machine: bool  # then two jobs at once would disturb each other

    def workers(self) -> dict[str, BaseTarget]:
        """Gives each worker's hardware, by the worker's name."""

    def measurer(self, task: Task, hardware: BaseTarget) -> Measuring:
        """Makes a measurer that uses the workers with this hardware."""
