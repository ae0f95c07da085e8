"""The CPU's side of the space: how a whole sketch is drawn, completed and recorded."""

import functools
import math
import random
from collections.abc import Hashable, Iterator
from dataclasses import replace

from search_space.cpu.adapting import adapted_sketches
from search_space.cpu.context import NestContext
from search_space.cpu.draft import CpuSketch, Draft, ProducerMark, from_schedule, to_schedule
from search_space.cpu.grafting import Donor, grafted_sketches
from search_space.cpu.mutators import MOVES, MUTATORS, thread_counts
from search_space.cpu.placing import (
    openings,
    placement_changes,
    sample_buffer_bytes,
    tiled_for_cache,
    with_producer,
)
from search_space.cpu.ranges import fitted_to_range
from search_space.cpu.sampling import sample_draft
from search_space.rules import Draw, NestRules
from search_space.sketch import Epilogues
from tensor_ir.errors import ScheduleError
from tensor_ir.graph import Graph
from tensor_ir.plan.fusion import Group
from tensor_ir.plan.nest import Nest, Plan
from tensor_ir.program import Program
from tensor_ir.rewrites import CPU_SEARCHED, cpu_rewrite_choices
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import Target
from tilewright_runtime.caching import Memo

_SMALL_FLOPS = 2e7  # below this, starting the threads may cost more than they save
_ALL_THREADS_CHANCE = 0.8  # otherwise any count is drawn, which may again be all
_COOLER_CHANCE = 0.5  # of a draw that strays less in each nest, the more nests there are
_FUSING_CHANCES = (0, 0.7, 1, 1)
_CACHED_CONTEXTS, _CACHED_PARENTS = 1024, 32
_NIBBLES_PREFETCH_BYTES = 2048
_INSTRUCTION_FOR_BYTES = {"x86_64": "vpdpbusd", "aarch64": "sdot"}
# A recurrence that is placed in another nest costs one more plan of the whole graph, and may hold
# the next one in turn. So a draw places only this many, and leaves the others at the root.
_MOST_PLACED_RECURRENCES = 8


class CpuRules(NestRules[Target, Plan, CpuSketch, NestContext]):
    """Builds each nest around a register tile, and sizes fused nests for the L2 cache."""

    searched_rewrites = CPU_SEARCHED
    mutators, moves = MUTATORS, MOVES
    stages_per_effort = 2
    drop_epilogue_chance = 0.05

    def __init__(self, program: Program, rewrites: tuple[str, ...], target: Target) -> None:
        super().__init__(program, rewrites, target)
        self._context = functools.lru_cache(maxsize=_CACHED_CONTEXTS)(
            functools.partial(_new_context, self.graph, target)
        )
        self._parents = Memo[tuple[CpuSketch, dict[str, NestContext]]](_CACHED_PARENTS)

    @classmethod
    def rewrite_choices(cls, graph: Graph, target: Target) -> list[tuple[str, ...]]:
        """Adds the target's instructions. One without any for bytes gets a twin, which keeps them narrow."""
        for_bytes = _INSTRUCTION_FOR_BYTES[target.architecture]
        return cpu_rewrite_choices(graph, dict.fromkeys([*target.instructions, for_bytes]))

    def forget(self) -> None:
        super().forget()
        self._context.cache_clear()

    def seed_draws(self) -> list[Draw]:
        """Seeds are fused and unfused, on all threads and, for a small program, also on one."""
        counts = [self.target.threads]
        if self.target.threads > 1 and self.graph.flops < _SMALL_FLOPS:
            counts.append(1)
        return [Draw(0, fusing, threads) for threads in counts for fusing in (1, 0)]

    def random_draw(self, rng: random.Random, effort: float) -> Draw:
        threads = self.target.threads
        if rng.random() >= _ALL_THREADS_CHANCE:
            threads = rng.choice(thread_counts(self.target))
        temperature = 1 / math.sqrt(effort) if rng.random() < _COOLER_CHANCE else 1
        return Draw(temperature, rng.choice(_FUSING_CHANCES), threads)

    def sample(
        self, inlined: frozenset[str], epilogues: Epilogues, draw: Draw, rng: random.Random
    ) -> CpuSketch:
        """Draws the nests at the root first, since they decide how much their producers cover."""
        sketch = self._placed(CpuSketch(inlined, epilogues, {}, draw.threads), draw, rng)
        groups = {group.stage.name: group for group in sketch.groups(self.graph)}
        for consumer in dict.fromkeys(sketch.consumer_of.values()):
            if consumer not in sketch.consumer_of:
                wanted_bytes = sample_buffer_bytes(self.target.l2_bytes, rng, draw.temperature)
                sketch = tiled_for_cache(sketch, groups[consumer], wanted_bytes, self._plan_sketch)
        undrawn = [name for name in sketch.consumer_of if not self.graph.stage[name].dependences]
        return self._redrawn(sketch, undrawn, rng, draw.temperature)

    def completed(self, sketch: CpuSketch, rng: random.Random, temperature: float) -> CpuSketch:
        nests = sketch.nests(self.graph)
        gone = [ProducerMark(name) for name in sketch.drafts if name not in nests]
        drafts = {name: sketch.drafts.get(name, Draft()).without(*gone) for name in nests}
        missing = [name for name in nests if name not in sketch.drafts]
        return self._redrawn(replace(sketch, drafts=drafts), missing, rng, temperature)

    def plain(self) -> CpuSketch:
        drafts = dict.fromkeys(self.graph.stage, Draft())
        return CpuSketch(frozenset(), frozenset(), drafts, self.target.threads)

    def to_schedule(self, sketch: CpuSketch) -> Schedule:
        fitted = (
            fitted_to_range(sketch, self.graph)
            if self.graph.dims
            else self._with_panel_widths(sketch)
        )
        schedule = to_schedule(fitted, self.graph, self.rewrites)
        return self._without_idle_rolling(schedule)

    def opened(self, plan: Plan) -> tuple[CpuSketch, dict[str, NestContext]]:
        return self._parents.get(plan, lambda: self._opened_anew(plan))

    def _opened_anew(self, plan: Plan) -> tuple[CpuSketch, dict[str, NestContext]]:
        sketch, nests = from_schedule(plan.schedule, self.graph.stage), _nests_of(plan)
        contexts = {}
        for group in sketch.groups(self.graph):
            covered = nests[group.stage.name].space.spans[0]
            contexts[group.stage.name] = self._context(group, tuple(covered.items()))
        return sketch, contexts

    def graph_moves(self, sketch: CpuSketch) -> Iterator[CpuSketch]:
        yield from (replace(sketch, threads=threads) for threads in thread_counts(self.target))
        yield from placement_changes(sketch, self.graph)

    def adapted(self, source: Plan) -> Iterator[CpuSketch]:
        return adapted_sketches(source, self.graph, self.target)

    def grafted(self, donor: Donor) -> Iterator[CpuSketch]:
        return grafted_sketches(donor, self.graph, self.target)

    def structure(self, schedule: Schedule) -> Hashable:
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
        return schedule.threads, prefetches, *stages

    def _plan_sketch(self, sketch: CpuSketch) -> Plan:
        return self.plan(to_schedule(sketch, self.graph, self.rewrites))

    def _placed(self, sketch: CpuSketch, draw: Draw, rng: random.Random) -> CpuSketch:
        """Draws each nest's place, consumers first. A placed nest gets its loops later, with its size."""
        groups, recurrences_left = sketch.groups(self.graph), _MOST_PLACED_RECURRENCES
        for group in reversed(groups):
            name, is_recurrence = group.stage.name, bool(group.stage.dependences)
            may_join = rng.random() < draw.fusing and (recurrences_left or not is_recurrence)
            opening = next(openings(sketch, self.graph, groups, group), None) if may_join else None
            if opening is None:
                context = self._context(group, tuple(group.stage.extents.items()))
                draft = sample_draft(context, draw.threads, rng, draw.temperature)
            else:
                sketch, draft = with_producer(sketch, opening, rng, draw.temperature), Draft()
                if is_recurrence:  # it may get producers of its own, so it needs its loops now
                    recurrences_left -= 1
                    draft = self._early_draft(sketch, name, rng, draw.temperature)
            sketch = sketch.with_draft(name, draft)
        return sketch

    def _early_draft(
        self, sketch: CpuSketch, stage: str, rng: random.Random, temperature: float
    ) -> Draft:
        """Draws a placed nest's loops while the nests before it have none yet."""
        plain = {group.stage.name: Draft() for group in sketch.groups(self.graph)}
        whole = replace(sketch, drafts=plain | dict(sketch.drafts))
        try:
            plan = self.plan(self.to_schedule(self._redrawn(whole, [stage], rng, temperature)))
        except ScheduleError:
            return Draft()
        return from_schedule(plan.schedule, self.graph.stage).drafts[stage]

    def _redrawn(
        self, sketch: CpuSketch, stages: list[str], rng: random.Random, temperature: float
    ) -> CpuSketch:
        """Draws new drafts for some stages. The sketch is planned first, to learn what they cover."""
        if stages:
            _, contexts = self.opened(self._plan_sketch(sketch))
            for name in stages:
                draft = sample_draft(contexts[name], sketch.threads_for(name), rng, temperature)
                sketch = sketch.with_draft(name, draft)
        return sketch

    def _with_panel_widths(self, sketch: CpuSketch) -> CpuSketch:
        """Makes panels narrow if they come from beyond L2, where that is as fast as wide ones or faster."""
        graph, cached_bytes = self.graph, self.target.l2_bytes * sketch.threads
        for name, draft in sketch.drafts.items():
            packed = (graph.stage[name].reads[number].tensor for number in draft.root_packs)
            is_far = any(
                t in graph.constants and graph.size_bytes(t) > cached_bytes for t in packed
            )
            memory = draft.memory._replace(narrow_panels=is_far)
            if (
                is_far and graph.stage[name].fields
            ):  # a word is loaded for each field, and must stay in L1
                ahead = draft.memory.prefetch_bytes or _NIBBLES_PREFETCH_BYTES
                memory = memory._replace(narrow_panels=False, prefetch_bytes=ahead)
            if memory != draft.memory:
                sketch = sketch.with_draft(name, replace(draft, memory=memory))
        return sketch

    def _without_idle_rolling(self, schedule: Schedule) -> Schedule:
        """Clears `rolling` where it has no effect, so that the same code has only one schedule."""
        rolling = [stage.stage for stage in schedule.stages if stage.memory.rolling]
        if not rolling:
            return schedule
        nests = _nests_of(self.plan(schedule))
        idle = {name for name in rolling if nests[name].fresh_share == 1}
        stages = (
            replace(s, memory=s.memory._replace(rolling=False)) if s.stage in idle else s
            for s in schedule.stages
        )
        return replace(schedule, stages=tuple(stages)) if idle else schedule


def _new_context(
    graph: Graph, target: Target, group: Group, sizes: tuple[tuple[str, int], ...]
) -> NestContext:
    return NestContext(graph, group, dict(sizes), target)


def _nests_of(plan: Plan) -> dict[str, Nest]:
    return {nest.name: nest for launch in plan.bind + plan.run for nest in launch.walk()}
