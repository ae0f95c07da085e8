"""Times a batch of candidates together, on a machine whose speed changes from moment to moment.

Timed one after another, equal kernels differ by 15% or more on a shared machine, and a search would
favour whatever it tried in a quiet moment. In alternating rounds they differ by about 4%. A few
anchors run in every heat, so that figures from different heats can be compared too.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from measure.timing import Call, turn_s
from tensor_ir.disturbance import Disturbed

_ROUNDS, _TURN_S = 4, 0.0008
_WAKING_S = 0.004  # threads that have slept are slow for a while
_SLOW = 1.8  # times the best: such a candidate gets fewer rounds
_LONG_S = 0.004  # a call this long fills the caches early on, so it needs no warming
_ANCHORS, _OVERTAKEN = 3, 1.3


@dataclass
class _Anchor:
    call: Call
    latency_s: float
    history: list[float] = field(default_factory=list)  # logarithms, at the usual speed


class TimingBatches:
    def __init__(self) -> None:
        self._entered: list[tuple[Call | None, float]] = []
        self._anchors: list[_Anchor] = []

    def enter(self, call: Call | None, quick_s: float) -> None:
        """With no call, the quick figure stands."""
        self._entered.append((call, quick_s))

    def anchor(self, call: Call, latency_s: float) -> None:
        """Puts the heats on the scale of another process's, in which this call took so long."""
        self._anchors.append(_Anchor(call, latency_s, [math.log(latency_s)]))

    def run(self, is_disturbed: Callable[[], bool] = lambda: False) -> list[float]:
        """The latency of each that was entered since the last heat, at the machine's usual speed.

        `is_disturbed` is asked afterwards. Contention slows each kernel in its own way, so such a
        heat gives its figures as they are, marked, and leaves the anchors and their scale alone.
        """
        entered, self._entered = self._entered, []
        calls = [call for call, _ in entered]
        figures = [quick_s for _, quick_s in entered]
        if any(calls):
            figures += [anchor.latency_s for anchor in self._anchors]
            calls += [anchor.call for anchor in self._anchors]
            figures = _in_rounds(calls, figures, len(entered))
        if is_disturbed():
            return [Disturbed(figure) for figure in figures[: len(entered)]]
        if not any(calls):
            return figures
        slowdown = self._slowdown(figures[len(entered) :])
        figures = [figure / slowdown for figure in figures[: len(entered)]]
        self._choose_anchors([(c, s) for c, s in zip(calls, figures, strict=False) if c])
        return figures

    def _slowdown(self, figures: list[float]) -> float:
        """An anchor may have been chosen for a lucky figure, so that one counts only if no other does."""
        pairs = list(zip(self._anchors, map(math.log, figures), strict=True))
        gaps = [now - statistics.mean(anchor.history) for anchor, now in pairs if anchor.history]
        gaps = gaps or [now - math.log(anchor.latency_s) for anchor, now in pairs]
        gap = statistics.median(gaps) if gaps else 0.0
        for anchor, now in pairs:
            anchor.history.append(now - gap)
            anchor.latency_s = math.exp(statistics.mean(anchor.history))
        return math.exp(gap)

    def _choose_anchors(self, timed: list[tuple[Call, float]]) -> None:
        """They should feel the same disturbances as the leaders. One is replaced at a time."""
        timed.sort(key=lambda pair: pair[1])
        if len(self._anchors) < _ANCHORS:
            typical = timed[len(timed) // 6 :]
            self._anchors += [_Anchor(*pair) for pair in typical[: _ANCHORS - len(self._anchors)]]
            return
        slowest = max(self._anchors, key=lambda anchor: anchor.latency_s)
        if timed[0][1] * _OVERTAKEN < slowest.latency_s:
            self._anchors = [a for a in self._anchors if a is not slowest] + [_Anchor(*timed[0])]


def _in_rounds(calls: list[Call | None], quick_s: list[float], candidates: int) -> list[float]:
    """After the first so many come the anchors, which run in every round."""
    figures, samples = list(quick_s), [list[float]() for _ in calls]
    quickest = min((place for place, call in enumerate(calls) if call), key=figures.__getitem__)
    if (first := calls[quickest]) and figures[quickest] < _LONG_S:
        turn_s(first, _WAKING_S)
    for number in range(_ROUNDS):
        limit_s = _SLOW * min(figures)
        for place, call in enumerate(calls):
            is_long = figures[place] > _LONG_S
            rounds = 2 if is_long else _ROUNDS - (figures[place] > _TURN_S)
            if place < candidates and figures[place] > limit_s:
                rounds = 1 if is_long else 2
            if call and number < rounds:
                samples[place].append(turn_s(call, _TURN_S, warm=not is_long))
                figures[place] = statistics.median_low(samples[place])
    return figures
