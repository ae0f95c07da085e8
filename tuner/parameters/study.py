"""Searches a caller's parameters by ask and tell: it proposes, and the caller measures."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from cost_model.ranking import MOST_OPTIMISM, RankingModel
from db.studies import StudyTrial
from tensor_ir.errors import InputError, shown
from tuner.parameters.best import BestConfig
from tuner.parameters.space import ParameterSpace, Point
from tuner.search import Search

_EFFORT, _POOL = 200, 1000  # candidates newly considered for each pick, and kept in mind
_STARTS = 3  # this many of each other device's best configurations are tried first
_LOCAL_EVERY = 3  # one pick in this many is a neighbour of the best


class Exploration(NamedTuple):
    """An exploration says how far a search strays from its best; `benchmarks.replay` compares some."""

    most_optimism: float = MOST_OPTIMISM
    local_trials: int = 15  # after so many without a gain, no neighbour of the best is favoured


_USUAL_EXPLORATION = Exploration()


class ParameterSearch:
    """The search of one study on one device. It stores nothing itself."""

    def __init__(
        self,
        space: ParameterSpace,
        seed: int,
        earlier: Iterable[StudyTrial] = (),
        device: str = "",
        exploration: Exploration = _USUAL_EXPLORATION,
    ) -> None:
        """Earlier trials on `device` count as results. Other devices' best are only tried first."""
        self._space, self._device, self._exploration = space, device, exploration
        known = [(point, trial) for trial in earlier if (point := space.point(trial.config))]
        self._results = {point: trial.latency_s for point, trial in known if trial.device == device}
        foreign: dict[str, list[Point]] = {}
        for point, trial in sorted(known, key=lambda pair: pair[1].latency_s or math.inf):
            if trial.device != device and trial.latency_s:
                foreign.setdefault(trial.device, []).append(point)
        self._starts = [point for best in foreign.values() for point in best[:_STARTS]]
        model = RankingModel(space.coordinates(), seed, exploration.most_optimism)
        self._search = Search(space, space.features, seed, model, pool_size=_POOL)
        self._picks, self._effort = 0, 2 * _POOL
        self._awaited: set[Point] = set()
        for point, latency_s in self._results.items():
            self._search.tell(point, latency_s)
        self._search.resume()

    @property
    def trials(self) -> int:
        return len(self._results)

    @property
    def best(self) -> BestConfig | None:
        ran = {point: latency for point, latency in self._results.items() if latency is not None}
        point = min(ran, key=ran.__getitem__, default=None)
        return None if point is None else BestConfig(self._space.config(point), ran[point])

    def ask(self, count: int) -> list[dict[str, Any]]:
        """Gives up to `count` new configurations, starting with the best of other devices."""
        points: list[Point] = []
        while self._starts and len(points) < count:
            point = self._starts.pop(0)
            if point not in self._results and point not in self._awaited and point not in points:
                self._search.skip(point)
                points.append(point)
        while len(points) < count and (chosen := self._next()):
            points.append(chosen)
        self._awaited.update(points)
        return [self._space.config(point) for point in points]

    def _next(self) -> Point | None:
        """Picks one point. While the search gains, some are neighbours of the best."""
        self._picks += 1
        is_local = (
            self._picks % _LOCAL_EVERY == 0
            and self.trials > RankingModel.least_results
            and self._search.stalled < self._exploration.local_trials
        )
        effort, self._effort = self._effort, _EFFORT
        asked = self._search.ask(1, effort, is_local)
        self._awaited.update(asked)
        return asked[0] if asked else None

    def understood(self, config: object, latency_s: object) -> tuple[dict[str, Any], float | None]:
        """Gives a configuration and its latency as they would be stored, or raises InputError."""
        return self._space.config(self._point(config)), _seconds(latency_s, config)

    def tell(self, config: object, latency_s: float | None) -> None:
        """Takes in a latency, or None for a failure. A configuration keeps its first result."""
        self._awaited.discard(point := self._point(config))
        if point not in self._results:
            self._results[point] = latency_s
            self._search.tell(point, latency_s)

    def release(self, configs: Iterable[object]) -> None:
        """Puts configurations that were asked for at the front of what is given out next."""
        points = [self._point(config) for config in configs]
        self._awaited.difference_update(points)
        self._starts[:0] = points

    def await_results(self, configs: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Takes in what another process has asked for, and gives those that are still to be told."""
        points = [p for p in map(self._space.point, configs) if p and p not in self._results]
        for point in set(points) - self._awaited:
            self._search.skip(point)
        self._awaited.update(points)
        return [self._space.config(point) for point in points]

    def catch_up(self, stored: Iterable[StudyTrial]) -> None:
        """Takes in the stored trials of this device, which another process may have added to."""
        for trial in stored:
            if trial.device == self._device and self._space.point(trial.config):
                self.tell(trial.config, trial.latency_s)

    def _point(self, config: object) -> Point:
        point = self._space.point(config) if isinstance(config, Mapping) else None
        if point is None:
            raise InputError(f"{shown(config, 200)} is not a configuration of this space")
        return point


def _seconds(latency_s: object, config: object) -> float | None:
    """Checks a caller's latency, and gives it as a float, or None for a failure.

    Triton's benchmarks report a failure as infinity, so that and NaN count as one.
    """
    latency_s = latency_s.item() if hasattr(latency_s, "item") else latency_s
    if latency_s is None:
        return None
    if isinstance(latency_s, bool) or not isinstance(latency_s, numbers.Real) or latency_s <= 0:
        raise InputError(
            f"the latency of {shown(config, 200)} must be seconds above 0, or None for a failure, "
            f"not {shown(latency_s)}"
        )
    return float(latency_s) if math.isfinite(latency_s) else None
