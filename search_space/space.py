"""The space of one workload on one target. Every schedule that it gives out is legal."""

import functools
import random
import statistics
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping

from search_space.filters import Filter, first_rejecting, relative_filters
from search_space.graph_space import GraphSpace
from search_space.rules import AnyRules
from tensor_ir.errors import ScheduleError
from tensor_ir.graph import build_graph
from tensor_ir.plan.nest import BasePlan
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tilewright_runtime.caching import cached_property


@functools.lru_cache(maxsize=16)
def _rewrite_choices(
    program: Program, target: BaseTarget, rules: type[AnyRules]
) -> tuple[tuple[str, ...], ...]:
    """Caches the choices: finding them applies every rewrite, and one lookup makes several spaces."""
    return tuple(rules.rewrite_choices(build_graph(program), target))


class ScheduleSpace:
    """The union of one `GraphSpace` for each list of rewrites that is worth searching.

    A mutation stays within its list. `sample` and `mutate` give None for a candidate that was rejected,
    and `rejections` counts those by the name of the filter.
    """

    def __init__(self, program: Program, target: BaseTarget, rules: type[AnyRules]) -> None:
        self.target = target
        self.rejections = Counter[str]()
        self.rewrite_choices = list(_rewrite_choices(program, target, rules))
        self.parts = {
            rewrites: GraphSpace(rules(program, rewrites, target), self.rejections)
            for rewrites in self.rewrite_choices
        }
        self.usual = self.parts[self.rewrite_choices[0]]  # under only the rewrites that always pay
        self.graph = self.usual.graph
        # How much work a candidate is to plan, relative to a single nest.
        self.effort = self.usual.effort
        if rules.usual_graph_share is None:  # the other graphs are drawn just as often
            self.effort = statistics.mean(part.effort for part in self.parts.values())

    def seeds(self) -> list[Schedule]:
        """Gives the rules' own choices, which a search starts from. There is at least one."""
        return list(self._kept_seeds)

    def sample(self, rng: random.Random) -> Schedule | None:
        """Draws a list of rewrites, and a schedule under it."""
        parts, usual_share = list(self.parts.values()), self.usual.rules.usual_graph_share
        if usual_share is not None:
            parts = parts[1:] if len(parts) > 1 and rng.random() >= usual_share else parts[:1]
        return self._kept(rng.choice(parts).sample(rng))

    def mutate(self, schedule: Schedule, rng: random.Random) -> Schedule | None:
        """Draws a schedule that is related to the given one."""
        return self._kept(self.parts[schedule.rewrites].mutate(schedule, rng))

    def neighbours(self, schedule: Schedule, rng: random.Random) -> Iterator[Schedule]:
        """Gives every schedule that is one move away, in random order."""
        return filter(self._kept, self.parts[schedule.rewrites].neighbours(schedule, rng))

    def adapted(self, source: BasePlan) -> Iterator[Schedule]:
        """Gives what a plan for another shape, or for other hardware of this kind, becomes here."""
        found = (schedule for part in self.parts.values() for schedule in part.adapted(source))
        return filter(self._kept, found)

    def grafted(self, rewrites: tuple[str, ...], donor: object) -> Iterator[Schedule]:
        """Gives what the schedule of another program becomes under one list of rewrites."""
        return filter(self._kept, self.parts[rewrites].grafted(donor))

    def plan(self, schedule: Schedule) -> BasePlan:
        """Plans a schedule of this space. Recent plans are cached."""
        return self.parts[schedule.rewrites].plan(schedule)

    def holds(self, schedule: Schedule) -> bool:
        """Says whether a stored schedule can be planned and changed here."""
        try:
            return schedule.rewrites in self.parts and bool(self.plan(schedule))
        except ScheduleError:
            return False

    def structure(self, schedule: Schedule) -> Hashable:
        """Gives a value that is equal for similar schedules, so that a search can spread its trials."""
        return schedule.rewrites, self.usual.rules.structure(schedule)

    def forget(self) -> None:
        """Empties the caches, which hold tens of megabytes after a search."""
        for part in self.parts.values():
            part.rules.forget()

    @cached_property
    def _all_seeds(self) -> list[Schedule]:
        return [seed for part in self.parts.values() for seed in part.seeds()]

    @cached_property
    def _kept_seeds(self) -> list[Schedule]:
        return list(filter(self._kept, self._all_seeds))

    @cached_property
    def _relative_filters(self) -> Mapping[str, Filter]:
        return relative_filters(map(self.plan, self._all_seeds))

    def _kept(self, schedule: Schedule | None) -> Schedule | None:
        """Applies the filters that compare a candidate with the seeds of all parts."""
        if schedule and (rejecting := first_rejecting(self._relative_filters, self.plan(schedule))):
            self.rejections[rejecting] += 1
            return None
        return schedule
