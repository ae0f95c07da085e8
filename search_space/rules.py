"""What a backend supplies to the space: how the nests of one graph are drawn, changed and recorded."""

import functools
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from search_space.mutators import ContextT, Move, Mutator, SketchT
from search_space.sketch import Epilogues
from tensor_ir.graph import Graph
from tensor_ir.plan.nest import BasePlan
from tensor_ir.plan.planner import graph_for
from tensor_ir.program import Program
from tensor_ir.rewrites import rewrite_choices
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.kinds import KINDS

TargetT = TypeVar("TargetT", bound=BaseTarget)
PlanT = TypeVar("PlanT", bound=BasePlan)

_CACHED_PLANS = 512


class Draw(NamedTuple):
    """The settings under which one whole schedule is drawn."""

    temperature: float  # at 0 the rules take their first choice; towards 1 they stray further
    fusing: float  # the chance that a producer runs inside a consumer's nest, where it can
    threads: int = 1
    number: int = (
        0  # seeds the random generator of a seed, for rules that draw even at temperature 0
    )


class NestRules(ABC, Generic[TargetT, PlanT, SketchT, ContextT]):
    """The rules of one backend, for one program under one list of rewrites.

    A method that draws may raise ScheduleError, and none has to give a legal sketch. The space plans
    every candidate, and counts those that fail.
    """

    searched_rewrites: ClassVar[Sequence[str]]  # those that may or may not pay
    mutators: ClassVar[Mapping[Mutator, float]]  # with their weights
    moves: ClassVar[Mapping[Move, float]]
    waived_filters: ClassVar[Collection[str]] = ()  # by name

    stages_per_effort: ClassVar[float]  # so many stages take as long to plan as a lone nest
    # The share of draws with no searched rewrite; None makes all lists of rewrites equally likely.
    usual_graph_share: ClassVar[float | None] = None
    inline_padding_chance: ClassVar[float] = 0  # beyond what the usual rule for inlining gives
    drop_epilogue_chance: ClassVar[float] = 0  # at temperature 1
    seeds_plain_loops: ClassVar[bool] = False  # otherwise they are only the last resort

    def __init__(self, program: Program, rewrites: tuple[str, ...], target: TargetT) -> None:
        self.graph, self.rewrites, self.target = graph_for(program, rewrites), rewrites, target
        # No cache refers to its owner, so that a space is freed without the cycle collector.
        self._plans = functools.lru_cache(maxsize=_CACHED_PLANS)(
            functools.partial(_planned, self.graph, target)
        )
        self.plan: Callable[[Schedule], PlanT] = self._plans

    @classmethod
    def rewrite_choices(cls, graph: Graph, target: TargetT) -> list[tuple[str, ...]]:
        """Gives the lists of rewrites to search under. The first has only those that always pay."""
        return rewrite_choices(graph, cls.searched_rewrites)

    def forget(self) -> None:
        """Empties the caches."""
        self._plans.cache_clear()

    @abstractmethod
    def seed_draws(self) -> list[Draw]:
        """Gives the settings of the schedules that a search starts from."""

    @abstractmethod
    def random_draw(self, rng: random.Random, effort: float) -> Draw:
        """Draws the settings of a random schedule. `effort` grows with the size of the graph."""

    @abstractmethod
    def sample(
        self, inlined: frozenset[str], epilogues: Epilogues, draw: Draw, rng: random.Random
    ) -> SketchT:
        """Draws the place and the draft of every nest that these fusion choices leave."""

    @abstractmethod
    def completed(self, sketch: SketchT, rng: random.Random, temperature: float) -> SketchT:
        """Draws the drafts that a sketch lacks, and drops those of stages that no longer have a nest."""

    @abstractmethod
    def plain(self) -> SketchT:
        """Gives every stage a nest of its own with the simplest loops, which is always legal."""

    @abstractmethod
    def to_schedule(self, sketch: SketchT) -> Schedule:
        """Records a complete sketch."""

    @abstractmethod
    def opened(self, plan: PlanT) -> tuple[SketchT, dict[str, ContextT]]:
        """Gives the sketch of a planned schedule, and what the rules know about each of its nests."""

    @abstractmethod
    def graph_moves(self, sketch: SketchT) -> Iterator[SketchT]:
        """Lists the neighbours of a sketch that differ in more than one nest's draft."""

    @abstractmethod
    def adapted(self, source: PlanT) -> Iterator[SketchT]:
        """Carries over a plan whose graph has the same stages, with other sizes or on other hardware."""

    def grafted(self, donor: Any) -> Iterator[SketchT]:
        """Carries over a schedule of another program, if the backend has a form for that."""
        return iter(())

    @abstractmethod
    def structure(self, schedule: Schedule) -> Hashable:
        """Gives a value that is equal for schedules which differ only in sizes and loop order."""


AnyRules = NestRules[Any, Any, Any, Any]


def _planned(graph: Graph, target: BaseTarget, schedule: Schedule) -> Any:
    return KINDS[target.kind].plan(graph, schedule, target)
