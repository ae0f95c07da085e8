"""Times calls on a machine whose speed drifts.

A sample is one reading of a call's latency. A turn is a short run of samples of one call, and gives
their median. In a round, each of several calls has one turn.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from measure.contention import Laps
from tensor_ir.disturbance import Disturbed

Call = Callable[[], object]

_SAMPLE_S = 100e-6  # shorter calls are timed several at a time
_LEAST_CALL_S = 1e-7  # a call is taken to last at least so long
_UNWARMED_S = 0.05  # a call this long is not worth running twice
_RACE_TURN_S = 0.004  # the length of one call's turn in a race, without pauses
_RACE_ROUNDS = 8  # turns are shorter if that is needed to fit so many rounds in


@dataclass(frozen=True)
class Resetting:
    """A call that changes its own inputs, with what puts them back. That is not timed."""

    run: Call
    reset: Callable[[], None]

    def __call__(self) -> object:
        self.reset()
        return self.run()


def seconds_for(call: Call, repeats: int = 1) -> float:
    """Gives the mean time of so many calls in a row."""
    if isinstance(call, Resetting):
        total_s = 0.0
        for _ in range(repeats):
            call.reset()
            total_s += seconds_for(call.run)
        return total_s / repeats
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _repeats(latency_s: float) -> int:
    return math.ceil(_SAMPLE_S / max(latency_s, _LEAST_CALL_S))


def turn_s(call: Call, seconds: float, warm: bool = True) -> float:
    """Gives the median latency of a call over about so many seconds.

    With `warm`, the first call does not count, since another kernel has just had the caches.
    """
    return statistics.median(_samples_s(call, seconds, warm))


def _samples_s(call: Call, seconds: float, warm: bool = True) -> list[float]:
    """Takes samples for about so many seconds, and always at least one."""
    samples = [seconds_for(call)]
    if warm and samples[0] < _UNWARMED_S:
        samples = [seconds_for(call)]
    end = time.perf_counter() + seconds - samples[0]
    while time.perf_counter() < end:
        samples.append(seconds_for(call, _repeats(min(samples))))
    return samples


def race(calls: Sequence[Call], seconds: float, pause_s: float = 0) -> list[list[float]]:
    """Gives each call's latency in each of several rounds. They take turns, so drift hits all alike.

    It sleeps for `pause_s` before each turn. A turn in which other work competed for the processor
    is marked as disturbed.
    """
    end = time.perf_counter() + seconds
    each_s = min(_RACE_TURN_S + 2 * pause_s, seconds / (_RACE_ROUNDS * len(calls)))
    turns_s: list[float] = []
    laps = Laps()
    while not turns_s or time.perf_counter() < end:
        for call in calls:
            if pause_s:
                time.sleep(pause_s)
            samples = _samples_s(call, each_s)
            laps.end_lap(len(samples))
            turns_s.append(statistics.median(samples))
    judged = zip(turns_s, laps.disturbed(), strict=True)
    turns_s = [Disturbed(figure) if is_spoiled else figure for figure, is_spoiled in judged]
    return [turns_s[place :: len(calls)] for place in range(len(calls))]
