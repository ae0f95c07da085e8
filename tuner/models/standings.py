"""What is known of one workload's candidates inside a model, and which of them are to run next.

A sample is a candidate's time in one layer and one contest, over the first kernel's time there. The
best of many samples is also the luckiest, so a candidate leads only once it has several.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence

from measure.building import Built
from tensor_ir.schedule import Schedule
from tilewright_runtime.caching import cached_property
from tuner.answer import Answer
from tuner.models.building import Compiled
from tuner.search import Search

CONFIRMING_SAMPLES = 3
_LEAST_GAIN = 0.985  # a challenger must take at most this share of the leader's time
_MOST_NEW = 6  # in one contest, so that the search learns as it goes
_LEAST_HEADROOM = 0.15  # the share of its time that a layer may lose, whatever its roofline says
_HEAD_START = 3  # a workload's promise halves with its first so many candidates


class Standings:
    """The candidates of a workload that the model has at some `places`, which number its layers."""

    def __init__(
        self,
        first: Compiled,
        places: Sequence[int],
        latency_s: float,
        least_s: float,
        new_search: Callable[[], Search[Schedule]],
    ) -> None:
        """`latency_s` is the first kernel's mean time in the model, and `least_s` is its roofline."""
        self.first, self.places, self._new_search = first, places, new_search
        self._latency_s, self._least_s = latency_s, least_s
        self._samples: dict[Schedule, list[float]] = {}
        self._kernels = {first.answer.schedule: first}
        self.is_vetoed = False  # its leader has lost a long contest, so the first kernel stays
        self.asked = 0  # the number of new candidates that it has been granted

    @cached_property
    def search(self) -> Search[Schedule]:
        """The search for its candidates, which a workload that is granted none never needs."""
        search = self._new_search()
        search.tell(self.first.answer.schedule, self._latency_s)
        return search

    def ratio(self, schedule: Schedule) -> float:
        """Gives a candidate's time over the first kernel's."""
        return statistics.median(self._samples.get(schedule, [1.0]))

    @property
    def leader(self) -> Compiled:
        """The fastest of the confirmed candidates, or the first kernel if none is clearly faster."""
        confirmed = [s for s, own in self._samples.items() if len(own) >= CONFIRMING_SAMPLES]
        best = min(confirmed, key=self.ratio, default=None)
        if best is None or self.is_vetoed or self.ratio(best) >= _LEAST_GAIN:
            return self.first
        return self._kernels[best]

    @property
    def saved_s(self) -> float:
        """The time that the leader takes off a run of the model."""
        return len(self.places) * self._latency_s * (1 - self.ratio(self.leader.answer.schedule))

    def rematches(self) -> list[Compiled]:
        """Gives the candidates that look faster than the leader, once for each sample that they lack."""
        limit = _LEAST_GAIN * self.ratio(self.leader.answer.schedule)
        hopeful = sorted((s for s in self._samples if self.ratio(s) < limit), key=self.ratio)
        lacking = (s for s in hopeful for _ in range(CONFIRMING_SAMPLES - len(self._samples[s])))
        return [self._kernels[schedule] for schedule in lacking][: len(self.places)]

    def promises(self) -> Iterator[float]:
        """Yields what each new candidate that fits in the next contest may take off the model's time."""
        if self.asked and self.search.has_plateaued:
            return
        latency_s = self._latency_s * self.ratio(self.leader.answer.schedule)
        headroom_s = len(self.places) * max(latency_s - self._least_s, _LEAST_HEADROOM * latency_s)
        for more in range(min(len(self.places) - len(self.rematches()), _MOST_NEW)):
            yield headroom_s / (_HEAD_START + self.asked + more)

    def enter(self, answer: Answer, built: Built | None) -> Compiled | None:
        """Takes in a new candidate, and gives it unless it failed to compile or its code is known."""
        if not (built and built.binary):
            self.search.tell(answer.schedule, None)
            return None
        if any(kernel.binary == built.binary for kernel in self._kernels.values()):
            self.search.skip(answer.schedule)
            return None
        self._kernels[answer.schedule] = Compiled(answer, built.binary)
        return self._kernels[answer.schedule]

    def add_sample(self, schedule: Schedule, ratio: float) -> None:
        if schedule == self.first.answer.schedule:
            return
        self._samples.setdefault(schedule, []).append(ratio)
        if len(self._samples[schedule]) <= CONFIRMING_SAMPLES:
            self.search.tell(schedule, self.ratio(schedule) * self._latency_s)
