"""The search: it proposes candidates of any space (`ask`) and learns from their latencies (`tell`).

It never measures, and no choice of it depends on a clock. It has three phases:

1. Ranking: a pool of candidates evolves under the cost model as it was given.
2. Evolution: once there are enough results, the model learns from them too.
3. Descent: at the end, or when evolution stalls, the best candidate's neighbours are tried.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from cost_model.features import Features
from cost_model.model import CostModel
from measure.breakdown import doing
from tensor_ir.rounding import ceil_div
from tuner.collector import collector_paused

C = TypeVar("C", bound=Hashable)

_GAIN = 0.99  # a latency is a gain if it is under this share of the last gain's
_STALLED_TRIALS = 130  # after so many without a gain, evolution gives way to descent
_PLATEAU_TRIALS = 200  # after so many without a gain, the search is over
_PROMISING = 1.2  # a neighbour is tried only if predicted to take under so many times the best

# Evolving the pool.
_POOL_SIZE = 600
_GENERATIONS = 4  # of mutations, for each batch
_RANDOM_ONE_IN = 5  # one in so many considered candidates is drawn at random, not mutated
_RANDOM_ONE_IN_AT_START = 2  # while the pool is empty
_MEASURED_PARENTS = 6
_POOL_PARENTS = 12
_PARENTS_PER_STRUCTURE = 3
_RANK_OFFSET = 3  # a parent's weight is 1 / (its rank + this)

# Choosing a batch from the pool.
_STARTS_ONE_IN = 3  # one in so many of the first batch did well elsewhere
_RANKING_STRUCTURES = 4  # a batch is spread over about so many structures at least
_EVOLUTION_STRUCTURES = 2  # and over so many once the model has learned from this run
_EXPLORING_ONE_IN = 5  # from then on, one in so many of a batch is of an unexplored structure
_EXPLORED_TRIALS = 2  # a structure is explored once so many of its candidates were asked for
_TWIN_GAP = 2e-3  # candidates of one structure whose estimates are this close are near twins
_MAX_SLOWDOWN_FOR_VARIETY = 2.5  # as predicted, relative to the first choice

_FAST_PER_FINALIST = 4  # the model picks finalists among so many times as many of the fastest


class Space(Protocol[C]):
    """A space is the set of candidates that a search may try.

    Its seeds are the candidates that its own rules choose. `sample` and `mutate` give None for a draw
    that turned out illegal. Candidates of one structure differ only in details such as sizes, and
    the search spreads its trials over structures.
    """

    def seeds(self) -> list[C]: ...
    def sample(self, rng: random.Random) -> C | None: ...
    def mutate(self, candidate: C, rng: random.Random, /) -> C | None: ...
    def neighbours(self, candidate: C, rng: random.Random, /) -> Iterator[C]: ...
    def structure(self, candidate: C, /) -> Hashable: ...


class Model(Protocol):
    """A model predicts latencies from features, and can learn from the results of a search."""

    least_results: int  # it is first trained once there are so many
    regrowth: float  # it is trained again once there are this many times the results

    @property
    def is_trained(self) -> bool: ...
    def train(self, features: Sequence[Features], latencies_s: Sequence[float | None]) -> None: ...
    def predict_s(self, features: Sequence[Features]) -> list[float]: ...


class Search(Generic[C]):
    """A search keeps a pool of untried candidates, ranked by a model, and never gives one out twice."""

    def __init__(
        self,
        space: Space[C],
        describe: Callable[[C], Features],
        seed: int = 0,
        model: Model | None = None,
        starts: Sequence[C] = (),
        pool_size: int = _POOL_SIZE,
        patience: int = 1,
    ) -> None:
        """`describe` gives a candidate's features.

        `starts` are candidates that did well elsewhere. The best few of them are tried first, even
        if the model prefers others. `patience` multiplies the trials without a gain that end a phase.
        """
        self._space, self._describe, self._starts = space, describe, list(starts)
        self._rng, self._model = random.Random(seed), model or CostModel(seed)
        self._pool_size, self._patience = pool_size, patience
        self._features: dict[C, Features] = {}
        self._pool: dict[C, float] = {}  # not yet asked for, with predicted seconds
        self._asked: set[C] = set()
        self._results: dict[C, float | None] = {}
        self._trained_on = 0  # the number of results at the last training
        self.stalled = 0  # trials since the last gain
        self._record_s = math.inf  # the latency of the last gain
        self.phase = "ranking"

    @property
    def has_plateaued(self) -> bool:
        return self.stalled >= self._patience * _PLATEAU_TRIALS

    def suggest(self, candidates: Iterable[C]) -> None:
        """Adds these candidates and the seeds to the pool, to be tried if the model likes them."""
        self._consider([*self._space.seeds(), *candidates])

    def ask(self, count: int, effort: int, finishing: bool = False) -> list[C]:
        """Gives up to `count` new candidates, after considering about `effort` more.

        It gives none if the space is spent. Several batches may be outstanding. `finishing` asks for
        the best one's neighbours, as when the budget is nearly used.
        """
        with collector_paused():
            self._retrain()
            first = self._take_starts(ceil_div(count, _STARTS_ONE_IN))
            return first + self._ask(count - len(first), effort, finishing)

    def _take_starts(self, count: int) -> list[C]:
        """Gives the best few starts the first time that it is called. The others stay in the pool."""
        starts, self._starts = self._starts, []
        if starts:
            self.suggest(starts)
        return self._take([start for start in starts if start in self._pool], count, count)

    def _ask(self, count: int, effort: int, finishing: bool) -> list[C]:
        """Descends if that is due and a neighbour is promising, and otherwise evolves the pool."""
        is_descending = finishing or self.stalled >= self._patience * _STALLED_TRIALS
        if effort and is_descending and (best := self.fastest(1)):
            self.phase = "descent"
            if chosen := self._take(self._promising_neighbours(best[0], effort), count, count):
                return chosen
        self.phase = "evolution" if self._model.is_trained else "ranking"
        if effort:
            self._evolve(effort)
        if not self._model.is_trained:
            return self._take(self._pool, count, max(1, count // _RANKING_STRUCTURES))
        per_structure = max(2, count // _EVOLUTION_STRUCTURES)
        chosen = self._take(self._pool, count - count // _EXPLORING_ONE_IN, per_structure)
        if len(chosen) == count:
            return chosen
        return chosen + self._take(self._unexplored(), count - len(chosen), per_structure=1)

    def _promising_neighbours(self, best: C, effort: int) -> list[C]:
        """Adds untried neighbours to the pool, and gives those that are predicted to be about as fast."""
        fresh = (c for c in self._space.neighbours(best, self._rng) if c not in self._asked)
        nearby = list(dict.fromkeys(itertools.islice(fresh, effort)))
        self._consider(nearby)
        limit_s = _PROMISING * self.predict_s([best])[0]
        return [candidate for candidate in nearby if self._pool[candidate] < limit_s]

    def _unexplored(self) -> list[C]:
        """Gives the candidates in the pool whose structure has hardly been tried."""
        tried = Counter(map(self._space.structure, self._asked))
        return [c for c in self._pool if tried[self._space.structure(c)] < _EXPLORED_TRIALS]

    def tell(self, candidate: C, latency_s: float | None) -> None:
        """Reports a candidate's latency, or None for a failure, which the model learns from too."""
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
        """Restarts the count of trials without a gain, so that earlier results make no plateau."""
        self.stalled = 0

    def fastest(self, count: int) -> list[C]:
        """Gives the measured candidates with the least latencies, the fastest first."""
        measured = {c: latency for c, latency in self._results.items() if latency is not None}
        return sorted(measured, key=measured.__getitem__)[:count]

    def expected_gain(self) -> float:
        """Gives how many times as fast as the best so far the model expects its favourite to be."""
        favourite_s = min(self._pool.values(), default=math.inf)
        return min(self.predict_s(self.fastest(1)), default=math.inf) / favourite_s

    def finalists(self, count: int) -> list[C]:
        """Gives the candidates that are worth timing again.

        The fastest timings are also the luckiest, so it takes in turn the next fastest candidate and
        the next that the model ranks first among the fast ones.
        """
        self._retrain()
        fast = self.fastest(_FAST_PER_FINALIST * count)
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
        """Trains the model if enough results are new, and then ranks the pool again."""
        due_at = max(self._model.least_results, self._model.regrowth * self._trained_on)
        if len(self._results) >= due_at:
            self._model.train(
                [self.features_of(c) for c in self._results], list(self._results.values())
            )
            self._trained_on = len(self._results)
            pool, self._pool = list(self._pool), {}
            self._consider(pool)

    def _consider(self, candidates: Iterable[C | None]) -> None:
        """Adds the candidates that are new to the pool, each with its predicted latency."""
        fresh = [
            c
            for c in dict.fromkeys(candidates)
            if c is not None and c not in self._asked and c not in self._pool
        ]
        self._pool.update(zip(fresh, self.predict_s(fresh), strict=True))

    def _evolve(self, effort: int) -> None:
        """Considers about `effort` random draws and mutations, and then trims the pool to its size."""
        rng, space = self._rng, self._space
        drawn = effort // (_RANDOM_ONE_IN if self._pool else _RANDOM_ONE_IN_AT_START)
        if not self._pool:
            self._consider(space.seeds())
        self._consider([space.sample(rng) for _ in range(drawn)])
        for _ in range(_GENERATIONS):
            parents = self.fastest(_MEASURED_PARENTS)
            parents += self._leaders(self._pool, _POOL_PARENTS, _PARENTS_PER_STRUCTURE)
            weights = [1 / (rank + _RANK_OFFSET) for rank in range(len(parents))]
            mutations = (effort - drawn) // _GENERATIONS
            chosen = rng.choices(parents, weights, k=mutations) if parents else []
            self._consider([space.mutate(parent, rng) for parent in chosen])
        for candidate in sorted(self._pool, key=self._pool.__getitem__)[self._pool_size :]:
            del self._pool[candidate], self._features[candidate]

    def _leaders(self, candidates: Iterable[C], count: int, per_structure: int) -> list[C]:
        """Gives the best candidates by prediction, with at most so many of each structure.

        It passes over near twins too. If the candidates run out or get too slow, those that it
        passed over fill the list.
        """
        leaders: list[C] = []
        passed_over: list[C] = []
        taken: dict[Hashable, list[float]] = {}  # the leaders' analytical estimates, by structure
        for candidate in sorted(candidates, key=self._pool.__getitem__):
            if len(leaders) == count:
                break
            estimate_s = self._features[candidate].estimate_s
            others = taken.setdefault(self._space.structure(candidate), [])
            if len(others) < per_structure and all(
                abs(other / estimate_s - 1) > _TWIN_GAP for other in others
            ):
                others.append(estimate_s)
                leaders.append(candidate)
            else:
                passed_over.append(candidate)
            if (
                leaders
                and self._pool[candidate] > _MAX_SLOWDOWN_FOR_VARIETY * self._pool[leaders[0]]
                and len(leaders) + len(passed_over) > count
            ):
                break
        return (leaders + passed_over)[:count]

    def _take(self, candidates: Iterable[C], count: int, per_structure: int) -> list[C]:
        """Takes the leaders among these candidates out of the pool, and marks them as asked for."""
        chosen = self._leaders(candidates, count, per_structure)
        for candidate in chosen:
            self._asked.add(candidate)
            del self._pool[candidate]
        return chosen
