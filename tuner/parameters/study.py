"""Ask and tell over a caller's parameters."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from cost_model.ranking import RankingModel
from db.studies import StudyTrial
from tensor_ir.errors import InputError, shown
from tuner.parameters.best import BestConfig
from tuner.parameters.space import ParameterSpace, Point
from tuner.search import Search

_EFFORT, _POOL = 200, 1000  # candidates newly considered for each pick, and kept in mind
_STARTS = 3  # of each other device's best


class ParameterSearch:
    def __init__(
        self, space: ParameterSpace, seed: int, earlier: Iterable[StudyTrial] = (), device: str = ""
    ) -> None:
        """Earlier trials on `device` count as results. Other devices' best are only tried first."""
        self._space, self._device = space, device
        known = [(point, trial) for trial in earlier if (point := space.point(trial.config))]
        self._results = {point: trial.latency_s for point, trial in known if trial.device == device}
        foreign: dict[str, list[Point]] = {}
        for point, trial in sorted(known, key=lambda pair: pair[1].latency_s or math.inf):
            if trial.device != device and trial.latency_s:
                foreign.setdefault(trial.device, []).append(point)
        self._starts = [point for best in foreign.values() for point in best[:_STARTS]]
        model = RankingModel(space.coordinates(), seed)
        self._search = Search(space, space.features, seed, model, pool_size=_POOL)
        self._turn, self._effort = 0, 2 * _POOL
        self._open: set[Point] = set()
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
        points: list[Point] = []
        while self._starts and len(points) < count:
            point = self._starts.pop(0)
            if point not in self._results and point not in self._open and point not in points:
                self._search.skip(point)
                points.append(point)
        while len(points) < count and (chosen := self._next()):
            points.append(chosen)
        self._open.update(points)
        return [self._space.config(point) for point in points]

    def _next(self) -> Point | None:
        """Every third pick changes just one parameter of the best so far."""
        self._turn += 1
        is_local = self._turn % 3 == 0 and self.trials > RankingModel.least_results
        effort, self._effort = self._effort, _EFFORT
        asked = self._search.ask(1, effort, is_local)
        self._open.update(asked)
        return asked[0] if asked else None

    def understood(self, config: object, latency_s: object) -> tuple[dict[str, Any], float | None]:
        """Both as they would be stored. It raises InputError for a bad one."""
        return self._space.config(self._point(config)), _seconds(latency_s, config)

    def tell(self, config: object, latency_s: float | None) -> None:
        """A configuration keeps its first result."""
        self._open.discard(point := self._point(config))
        if point not in self._results:
            self._results[point] = latency_s
            self._search.tell(point, latency_s)

    def catch_up(self, stored: Iterable[StudyTrial]) -> None:
        for trial in stored:
            if trial.device == self._device and self._space.point(trial.config):
                self.tell(trial.config, trial.latency_s)

    def _point(self, config: object) -> Point:
        point = self._space.point(config) if isinstance(config, Mapping) else None
        if point is None:
            raise InputError(f"{shown(config, 200)} is not a configuration of this space")
        return point


def _seconds(latency_s: object, config: object) -> float | None:
    """Triton's benchmarks report a failure as infinity, so that and NaN count as one."""
    latency_s = latency_s.item() if hasattr(latency_s, "item") else latency_s
    if latency_s is None:
        return None
    if isinstance(latency_s, bool) or not isinstance(latency_s, numbers.Real) or latency_s <= 0:
        raise InputError(
            f"the latency of {shown(config, 200)} must be seconds above 0, or None for a failure, "
            f"not {shown(latency_s)}"
        )
    return float(latency_s) if math.isfinite(latency_s) else None
