"""The search, as ask and tell over any space. It never measures and never looks at a clock.

Candidates first evolve under the model as it comes. Once there are results, it learns from them too.
At the end, or when that stalls, the best one's neighbours are tried.
"""

import gc
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

from cost_model.features import Features
from cost_model.model import CostModel
from measure.breakdown import doing
from tensor_ir.rounding import ceil_div

C = TypeVar("C", bound=Hashable)

_STALLED_TRIALS = 130  # without a gain: evolution gives way to descent
_PLATEAU_TRIALS = 200  # without a gain: the search is over
_GAIN = 0.99
_PROMISING = 1.2  # a neighbour predicted to be slower than this is not worth a trial
_GENERATIONS = 4
_PARENTS = 12
_POOL = 600


@contextmanager
def collector_paused() -> Iterator[None]:
    """Scoring makes many small objects and no cycles; collecting meanwhile costs a third more."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Space(Protocol[C]):
    """`sample` and `mutate` give None for a draw that turned out illegal."""

    def seeds(self) -> list[C]: ...
    def sample(self, rng: random.Random) -> C | None: ...
    def mutate(self, candidate: C, rng: random.Random, /) -> C | None: ...
    def neighbours(self, candidate: C, rng: random.Random, /) -> Iterator[C]: ...
    def niche(self, candidate: C, /) -> Hashable: ...


class Model(Protocol):
    least_results: int  # before it is first trained
    regrowth: float  # it is trained again once there are this many times the results

    @property
    def is_trained(self) -> bool: ...
    def train(self, features: Sequence[Features], latencies_s: Sequence[float | None]) -> None: ...
    def predict_s(self, features: Sequence[Features]) -> list[float]: ...


class Search(Generic[C]):
    def __init__(
        self,
        space: Space[C],
        describe: Callable[[C], Features],
        seed: int = 0,
        model: Model | None = None,
        starts: Sequence[C] = (),
        pool_size: int = _POOL,
    ) -> None:
        """`starts` did well elsewhere. The best few of them are tried first, whatever the model says."""
        self._space, self._describe, self._starts = space, describe, list(starts)
        self._rng, self._model = random.Random(seed), model or CostModel(seed)
        self._pool_size = pool_size
        self._features: dict[C, Features] = {}
        self._pool: dict[C, float] = {}  # not yet asked for, with predicted seconds
        self._asked: set[C] = set()
        self._results: dict[C, float | None] = {}
        self._trained_on = 0
        self.stalled = 0  # trials since the last gain
        self._record_s = math.inf
        self.phase = "ranking"

    @property
    def has_plateaued(self) -> bool:
        return self.stalled >= _PLATEAU_TRIALS

    def suggest(self, candidates: Iterable[C]) -> None:
        """They join the rules' own choices as parents, and are tried only if the model likes them."""
        self._consider([*self._space.seeds(), *candidates])

    def ask(self, count: int, effort: int, finishing: bool = False) -> list[C]:
        """Up to `count` new candidates, from about `effort` considered; none if the space is spent.

        Several batches may be outstanding. `finishing` asks for the best one's neighbours, as when
        the budget is nearly used.
        """
        with collector_paused():
            self._retrain()
            first = self._take_starts(ceil_div(count, 3))
            return first + self._ask(count - len(first), effort, finishing)

    def _take_starts(self, count: int) -> list[C]:
        starts, self._starts = self._starts, []
        if starts:
            self.suggest(starts)
        return self._take([start for start in starts if start in self._pool], count, count)

    def _ask(self, count: int, effort: int, finishing: bool) -> list[C]:
        is_descending = finishing or self.stalled >= _STALLED_TRIALS
        if effort and is_descending and (best := self.fastest(1)):
            self.phase = "descent"
            fresh = (c for c in self._space.neighbours(best[0], self._rng) if c not in self._asked)
            nearby = list(dict.fromkeys(itertools.islice(fresh, effort)))
            self._consider(nearby)
            limit_s = _PROMISING * self.predict_s(best)[0]
            nearby = [candidate for candidate in nearby if self._pool[candidate] < limit_s]
            if chosen := self._take(nearby, count, count):
                return chosen
        self.phase = "evolution" if self._model.is_trained else "ranking"
        if effort:
            self._evolve(effort)
        if not self._model.is_trained:
            return self._take(self._pool, count, per_niche=max(1, count // 4))
        chosen = self._take(self._pool, count - count // 5, per_niche=max(2, count // 2))
        if len(chosen) == count:
            return chosen
        tried = Counter(map(self._space.niche, self._asked))
        unexplored = [
            candidate for candidate in self._pool if tried[self._space.niche(candidate)] < 2
        ]
        return chosen + self._take(unexplored, count - len(chosen), per_niche=1)

    def tell(self, candidate: C, latency_s: float | None) -> None:
        """None reports a failure, which the model learns from too."""
        self.skip(candidate)
        self._results[candidate] = latency_s
        if latency_s is not None and latency_s < _GAIN * self._record_s:
            self._record_s, self.stalled = latency_s, 0

    def skip(self, candidate: C) -> None:
        """Reports a candidate that has no result of its own, and must not be asked for again."""
        self._asked.add(candidate)
        self._pool.pop(candidate, None)
        self.stalled += 1

    def resume(self) -> None:
        """Call this after telling earlier results, so that they do not count as a plateau."""
        self.stalled = 0

    def fastest(self, count: int) -> list[C]:
        measured = {c: latency for c, latency in self._results.items() if latency is not None}
        return sorted(measured, key=measured.__getitem__)[:count]

    def finalists(self, count: int) -> list[C]:
        """In turn the fastest, who were also lucky, and those that the model ranks first among the fast."""
        self._retrain()
        fast = self.fastest(4 * count)
        expected = dict(zip(fast, self.predict_s(fast), strict=True))
        pairs = zip(fast, sorted(fast, key=expected.__getitem__), strict=True)
        return list(dict.fromkeys(itertools.chain.from_iterable(pairs)))[:count]

    def predict_s(self, candidates: Sequence[C]) -> list[float]:
        return self._model.predict_s([self.features_of(candidate) for candidate in candidates])

    def features_of(self, candidate: C) -> Features:
        if candidate not in self._features:
            self._features[candidate] = self._describe(candidate)
        return self._features[candidate]

    @doing("train")
    def _retrain(self) -> None:
        if len(self._results) >= max(
            self._model.least_results, self._model.regrowth * self._trained_on
        ):
            self._model.train(
                [self.features_of(c) for c in self._results], list(self._results.values())
            )
            self._trained_on = len(self._results)
            pool, self._pool = list(self._pool), {}
            self._consider(pool)

    def _consider(self, candidates: Iterable[C | None]) -> None:
        fresh = [
            c
            for c in dict.fromkeys(candidates)
            if c is not None and c not in self._asked and c not in self._pool
        ]
        self._pool.update(zip(fresh, self.predict_s(fresh), strict=True))

    def _evolve(self, effort: int) -> None:
        rng, space = self._rng, self._space
        drawn = effort // 5 if self._pool else effort // 2
        if not self._pool:
            self._consider(space.seeds())
        self._consider([space.sample(rng) for _ in range(drawn)])
        for _ in range(_GENERATIONS):
            parents = self.fastest(_PARENTS // 2) + self._leaders(self._pool, _PARENTS, per_niche=3)
            weights = [1 / (rank + 3) for rank in range(len(parents))]
            chosen = (
                rng.choices(parents, weights, k=(effort - drawn) // _GENERATIONS) if parents else []
            )
            self._consider([space.mutate(parent, rng) for parent in chosen])
        for candidate in sorted(self._pool, key=self._pool.__getitem__)[self._pool_size :]:
            del self._pool[candidate], self._features[candidate]

    def _leaders(self, candidates: Iterable[C], count: int, per_niche: int) -> list[C]:
        """The best by prediction, spread over niches and without near twins, as far as possible."""
        leaders: list[C] = []
        passed_over: list[C] = []
        taken: dict[Hashable, list[float]] = {}
        for candidate in sorted(candidates, key=self._pool.__getitem__):
            if len(leaders) == count:
                break
            estimate_s = self._features[candidate].estimate_s
            others = taken.setdefault(self._space.niche(candidate), [])
            if len(others) < per_niche and all(
                abs(other / estimate_s - 1) > 2e-3 for other in others
            ):
                others.append(estimate_s)
                leaders.append(candidate)
            else:
                passed_over.append(candidate)
            if (
                leaders
                and self._pool[candidate] > 2.5 * self._pool[leaders[0]]
                and len(leaders + passed_over) > count
            ):
                break
        return (leaders + passed_over)[:count]

    def _take(self, candidates: Iterable[C], count: int, per_niche: int) -> list[C]:
        chosen = self._leaders(candidates, count, per_niche)
        for candidate in chosen:
            self._asked.add(candidate)
            del self._pool[candidate]
        return chosen
