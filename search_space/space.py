"""The space of one workload on one target. Every schedule that it gives out is legal."""

import functools
import random
import statistics
from collections.abc import Hashable, Iterator

from search_space.cpu.rules import GraphSpace
from search_space.lean import LeanSpace
from tensor_ir.graph import build_graph
from tensor_ir.plan.nest import Plan
from tensor_ir.program import Program
from tensor_ir.rewrites import rewrite_choices
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import Target


@functools.lru_cache(maxsize=16)
def _rewrite_choices(program: Program) -> tuple[tuple[str, ...], ...]:
    """Finding them applies every rewrite, and one lookup makes several spaces of its program."""
    return tuple(rewrite_choices(build_graph(program)))


class ScheduleSpace(LeanSpace):
    """The union of the spaces of each choice of rewrites."""

    def __init__(self, program: Program, target: Target) -> None:
        choices = list(_rewrite_choices(program))
        self.parts = {rewrites: GraphSpace(program, rewrites, target) for rewrites in choices}
        self.target, self.graph = target, self.parts[choices[0]].graph
        self.rewrite_choices = choices
        self.effort = statistics.mean(part.effort for part in self.parts.values())

    def sample(self, rng: random.Random) -> Schedule | None:
        return self._lean(rng.choice(list(self.parts.values())).sample(rng))

    def mutate(self, schedule: Schedule, rng: random.Random) -> Schedule | None:
        return self._lean(self.parts[schedule.rewrites].mutate(schedule, rng))

    def neighbours(self, schedule: Schedule, rng: random.Random) -> Iterator[Schedule]:
        return filter(self._lean, self.parts[schedule.rewrites].neighbours(schedule, rng))

    def adapted(self, source: Plan) -> Iterator[Schedule]:
        """What another shape's or processor's schedule becomes here."""
        found = (schedule for part in self.parts.values() for schedule in part.adapted(source))
        return filter(self._lean, found)

    def forget(self) -> None:
        for part in self.parts.values():
            part.forget()

    def _all_seeds(self) -> list[Schedule]:
        return [seed for part in self.parts.values() for seed in part.seeds()]

    def plan(self, schedule: Schedule) -> Plan:
        return self.parts[schedule.rewrites].plan(schedule)

    def niche(self, schedule: Schedule) -> Hashable:
        """The same for schedules that differ only in sizes and loop order."""
        stages = (
            (
                s.place.kind,
                s.loops[-1:],
                tuple((p.read, p.depth > 0) for p in s.packs),
                s.memory.stream,
            )
            for s in schedule.stages
        )
        prefetches = any(stage.memory.prefetch_bytes for stage in schedule.stages)
        return schedule.rewrites, schedule.threads, prefetches, *stages
