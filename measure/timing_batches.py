"""Times a batch of candidates together, on a machine whose speed changes from moment to moment.

Timed one after another, equal kernels differ by 15% or more on a shared machine, and a search would
favour whatever it tried in a quiet moment. In alternating rounds they differ by about 4%.

A few earlier candidates, the baselines, run in every timing batch, so that figures from different
batches can be compared too. If the baselines take 1.2 times as long as usual, a candidate that
takes 60 us is reported as 50 us.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from measure.timing import Call, turn_s
from tensor_ir.disturbance import Disturbed

_ROUNDS = 4
_TURN_S = 0.0008  # the time for one call's samples in one round
_WAKING_S = 0.004  # threads that have slept are slow for a while
_SLOW = 1.8  # a candidate so many times slower than the batch's best gets fewer rounds
_LONG_S = 0.004  # a call this long fills the caches early on, so it needs no warming

_BASELINES = 3
_SKIPPED_ONE_IN = 6  # the first baselines are typical candidates, so the fastest sixth is skipped
_OVERTAKEN = 1.3  # a baseline so many times slower than a batch's best gives way to that one


@dataclass
class _Baseline:
    """A baseline is a candidate whose usual latency is known, and which is timed in every batch."""

    call: Call
    latency_s: float
    history: list[float] = field(default_factory=list)  # logarithms of latencies at the usual speed


class TimingBatches:
    """Collects the candidates of one timing batch after another, and keeps all batches on one scale."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Call | None, float]] = []
        self._baselines: list[_Baseline] = []

    def add(self, call: Call | None, quick_s: float) -> None:
        """Adds a candidate to the next batch. With no call, its quick figure stands."""
        self._waiting.append((call, quick_s))

    def add_baseline(self, call: Call, latency_s: float) -> None:
        """Puts the batches on the scale of another process, in which this call took so long."""
        self._baselines.append(_Baseline(call, latency_s, [math.log(latency_s)]))

    def run(self, is_disturbed: Callable[[], bool] = lambda: False) -> list[float]:
        """Times the candidates that were added, and gives their latencies at the machine's usual speed.

        `is_disturbed` is asked afterwards. Contention slows each kernel in its own way, so such a
        batch gives its figures as they are, marked, and leaves the baselines and their scale alone.
        """
        waiting, self._waiting = self._waiting, []
        count = len(waiting)
        calls = [call for call, _ in waiting]
        figures = [quick_s for _, quick_s in waiting]
        if any(calls):
            figures += [baseline.latency_s for baseline in self._baselines]
            calls += [baseline.call for baseline in self._baselines]
            figures = _in_rounds(calls, figures, count)
        if is_disturbed():
            return [Disturbed(figure) for figure in figures[:count]]
        if not any(calls):
            return figures
        slowdown = self._slowdown(figures[count:])
        figures = [figure / slowdown for figure in figures[:count]]
        self._choose_baselines([(c, s) for c, s in zip(calls, figures, strict=False) if c])
        return figures

    def _slowdown(self, figures: list[float]) -> float:
        """Gives how many times slower than usual the baselines just ran, and adds to their histories.

        A new baseline may have been chosen for a lucky figure, so it counts only if all are new.
        """
        pairs = list(zip(self._baselines, map(math.log, figures), strict=True))
        gaps = [now - statistics.mean(base.history) for base, now in pairs if base.history]
        gaps = gaps or [now - math.log(base.latency_s) for base, now in pairs]
        gap = statistics.median(gaps) if gaps else 0.0
        for baseline, now in pairs:
            baseline.history.append(now - gap)
            baseline.latency_s = math.exp(statistics.mean(baseline.history))
        return math.exp(gap)

    def _choose_baselines(self, timed: list[tuple[Call, float]]) -> None:
        """Fills up the baselines from a batch, or replaces the slowest if it has been left far behind.

        They should feel the same disturbances as the leaders, so they must stay about as fast.
        """
        timed.sort(key=lambda pair: pair[1])
        missing = _BASELINES - len(self._baselines)
        if missing > 0:
            typical = timed[len(timed) // _SKIPPED_ONE_IN :]
            self._baselines += [_Baseline(*pair) for pair in typical[:missing]]
            return
        slowest = max(self._baselines, key=lambda baseline: baseline.latency_s)
        fastest = _Baseline(*timed[0])
        if fastest.latency_s * _OVERTAKEN < slowest.latency_s:
            self._baselines = [base for base in self._baselines if base is not slowest] + [fastest]


def _in_rounds(calls: list[Call | None], quick_s: list[float], candidates: int) -> list[float]:
    """Times the calls in alternating rounds, and gives each one's fastest turn.

    A neighbour on the same core slows some turns by half, in bursts, and never speeds one up. With so
    few rounds, a median often lies among the slow ones.

    The first so many are candidates. The rest are baselines, which lose no rounds for lagging.
    """
    figures, samples = list(quick_s), [list[float]() for _ in calls]
    quickest = min((place for place, call in enumerate(calls) if call), key=figures.__getitem__)
    if (first := calls[quickest]) and figures[quickest] < _LONG_S:
        turn_s(first, _WAKING_S)
    for number in range(_ROUNDS):
        limit_s = _SLOW * min(figures)
        for place, call in enumerate(calls):
            is_lagging = place < candidates and figures[place] > limit_s
            if call and number < _rounds_for(figures[place], is_lagging):
                samples[place].append(turn_s(call, _TURN_S, warm=figures[place] <= _LONG_S))
                figures[place] = min(samples[place])
    return figures


def _rounds_for(latency_s: float, is_lagging: bool) -> int:
    """Gives the rounds that a call runs in: fewer if it is long, or far behind the batch's best."""
    if latency_s > _LONG_S:
        return 1 if is_lagging else 2
    if is_lagging:
        return 2
    return _ROUNDS - 1 if latency_s > _TURN_S else _ROUNDS
