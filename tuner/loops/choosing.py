"""Chooses schedules for a loop nest without measuring: by climbing the estimate, and from other shapes.

One call of a large nest may take a second, so a run has few trials. Most of the searching is done here.
"""

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from cost_model.features import Features
from cost_model.loops.estimate import Estimator
from cost_model.prior import ANALYTICAL, Prior
from db.results import Results
from search_space.loops.space import LoopSpace
from tensor_ir.loops.program import LoopNest
from tensor_ir.loops.sites import instance_count
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import Target
from tensor_ir.task import Task
from tuner.answer import Answer
from tuner.collector import collector_paused
from tuner.nearest import named_source
from tuner.spaces import schedule_search, space_for
from tuner.training.refreshing import prior_for

_LOOKUP_EFFORT = 160
_KERNEL_EFFORT, _KERNEL_CANDIDATES = 100, 4
_CLIMBERS = 4  # the best schedules of so many structures are improved side by side
_DRAWN_ONE_IN = 8
_DEPENDENCES_AT_FULL_EFFORT = 30  # and statements; with more, each change takes longer
_RIVALS, _RIVAL_SLOWDOWN = 3, 1.8
_NEIGHBOURS = 3
_TRUST = 1.25  # a neighbour's winner was measured, so it wins unless estimated this much slower
_LEAST_CLIMBED_INSTANCES = 2**14  # a smaller nest takes microseconds whatever its schedule


class Chooser:
    """A chooser holds a task's space and its estimator."""

    def __init__(self, task: Task, results: Results | None, is_exact: bool = False) -> None:
        self._task, self._results = task, results
        self._nest, target = cast(LoopNest, task.workload.program), cast(Target, task.target)
        self._estimator = Estimator(self._nest, target)
        self.space = LoopSpace(self._nest, target, self._kernel, is_exact)

    def features(self, schedule: Schedule) -> Features:
        assert schedule.loops
        return self._estimator.features(schedule.loops)

    def estimate_s(self, schedule: Schedule) -> float:
        assert schedule.loops
        return self._estimator.seconds(schedule.loops)

    @collector_paused()
    def climbed(
        self, effort: int, seed: int = 0, starts: Sequence[Schedule] = ()
    ) -> list[Schedule]:
        """Tries about `effort` changes, and gives the best schedule of each structure, the best first."""
        space, rng, statements = self.space, random.Random(seed), self._nest.body.statements
        if sum(map(instance_count, statements)) < _LEAST_CLIMBED_INSTANCES:
            effort = 0
        best: dict[object, tuple[float, Schedule]] = {}

        def consider(schedule: Schedule | None) -> None:
            if schedule:
                key, own = space.structure(schedule), (self.estimate_s(schedule), schedule)
                best[key] = own if key not in best or own[0] < best[key][0] else best[key]

        def ranked() -> list[Schedule]:
            return [schedule for _, schedule in sorted(best.values(), key=lambda pair: pair[0])]

        for start in (*space.seeds(), *starts):
            consider(start)
        share = math.sqrt(
            _DEPENDENCES_AT_FULL_EFFORT / (len(self._nest.dependences()) + len(statements))
        )
        for step in range(int(effort * min(1, share))):
            leaders = ranked()[:_CLIMBERS]
            parent = leaders[min(rng.randrange(len(leaders)), rng.randrange(len(leaders)))]
            consider(space.mutate(parent, rng) if step % _DRAWN_ONE_IN else space.sample(rng))
        return ranked()

    def plain_rivals(self, best: Schedule) -> list[Schedule]:
        """Gives the best few seeds of other structures. A climb also finds the estimate's mistakes."""
        limit_s, found = _RIVAL_SLOWDOWN * self.estimate_s(best), {self.space.structure(best): best}
        for seed in sorted(self.space.seeds(), key=self.estimate_s):
            if self.estimate_s(seed) < limit_s:
                found.setdefault(self.space.structure(seed), seed)
        return list(found.values())[1 : 1 + _RIVALS]

    def neighbours(self) -> dict[Schedule, Task]:
        """Gives the winners of this function at other sizes that are legal here, each with its task."""
        found = {}
        for winner in (self._results.family(self._task) if self._results else [])[:_NEIGHBOURS]:
            if (
                (source := winner.task())
                and winner.schedule.loops
                and not winner.schedule.loops.numba
            ):
                schedule = replace(winner.schedule, threads=self._task.target.threads)
                if self.space.holds(schedule):
                    found[schedule] = source
        return found

    def _kernel(self, program: Program) -> Schedule:
        prior = prior_for(self._results, self.space.target)
        return _kernel_schedule(program, replace(self.space.target, threads=1), prior)


@functools.lru_cache(maxsize=64)
def _kernel_schedule(program: Program, target: Target, prior: Prior) -> Schedule:
    """Predicts the best kernel for a product. Its sums are read at once, so they must stay in the cache."""
    space = space_for(program, target)
    ranked = schedule_search(space, prior).ask(_KERNEL_CANDIDATES, _KERNEL_EFFORT) + space.seeds()
    return min(ranked, key=lambda schedule: any(stage.memory.stream for stage in schedule.stages))


def predicted_answer(task: Task, results: Results | None) -> Answer:
    """Gives a neighbour's winner, or else the best schedule by the estimate."""
    chooser = Chooser(task, results)
    origin = {
        "model": ANALYTICAL.name,
        "model_id": ANALYTICAL.id,
        "has_trials_from_hardware": False,
    }
    neighbours = chooser.neighbours()
    best = next(
        filter(chooser.space.holds, chooser.climbed(_LOOKUP_EFFORT)), chooser.space.as_written()
    )
    for schedule, source in neighbours.items():
        if chooser.estimate_s(schedule) <= _TRUST * chooser.estimate_s(best) or (
            schedule.loops and schedule.loops.is_exact
        ):
            return Answer(
                task, schedule, "nearest", origin=origin | {"adapted_from": named_source(source)}
            )
    return Answer(task, best, "predicted", origin=origin)
