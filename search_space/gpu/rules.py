"""The space of one workload on one GPU. Every schedule that it gives out fits the device."""

import functools
import math
import random
from collections.abc import Hashable, Iterator
from dataclasses import replace

from search_space.cpu.placing import possible_epilogues, sample_inlined
from search_space.gpu.draft import (
    Draft,
    Factors,
    Sketch,
    Written,
    from_plan,
    place_of,
    to_schedule,
    write_nest,
)
from search_space.gpu.moves import MOVES, WEIGHTS
from search_space.gpu.placing import sample_sites, whole_axes
from search_space.gpu.sampling import Setting, sample_draft
from search_space.lean import LeanSpace
from tensor_ir.errors import ScheduleError
from tensor_ir.graph import FlatStage, Graph, build_graph
from tensor_ir.plan.fusion import fuse
from tensor_ir.plan.gpu.matrices import has_matrix_product
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.plan.gpu.planner import GPU_RULES, plan_gpu
from tensor_ir.plan.placement import Placement
from tensor_ir.plan.planner import graph_for
from tensor_ir.program import Program
from tensor_ir.rewrites import GPU_SEARCHED, rewrite_choices
from tensor_ir.schedule import MAX_BUFFERS, LoopKind, Schedule
from tensor_ir.targets.gpu import WARP_THREADS, GpuTarget

_BLOCK_THREADS = (64, 128, 128, 256, 256, 256, 512)
_SEED_DRAWS = 12


class GpuSpace(LeanSpace):
    def __init__(self, program: Program, target: GpuTarget) -> None:
        choices = rewrite_choices(build_graph(program), GPU_SEARCHED)
        self.graphs = {rewrites: graph_for(program, rewrites) for rewrites in choices}
        self.target, self.graph = target, self.graphs[choices[0]]
        self.effort = max(1.0, len(self.graph.stages) / 3)
        self.rewrite_choices = choices
        self._planned = functools.lru_cache(maxsize=512)(self._plan)
        self._epilogues = functools.lru_cache(maxsize=256)(possible_epilogues)

    @property
    def may_use_tensor_cores(self) -> bool:
        """Whether any schedule may. Its results then need the reference's bound for tensor cores."""
        return self.target.has_tensor_cores and any(map(has_matrix_product, self.graphs.values()))

    def forget(self) -> None:
        self._planned.cache_clear()

    def _all_seeds(self) -> list[Schedule]:
        """A few draws for each choice of rewrites, and plain loops, which are always legal."""
        rng = random.Random(0)
        drawn = [
            self._sample(rewrites, rng, daring=0, fusing=number % 3 > 0)
            for rewrites in self.graphs
            for number in range(_SEED_DRAWS)
        ]
        return list(dict.fromkeys([*filter(None, drawn), self.plain()]))

    def plain(self) -> Schedule:
        """Every stage in a kernel of its own, with one warp along its last axis."""
        drafts = {}
        for stage in self.graph.stages:
            drafts[stage.name] = draft = Draft(dict.fromkeys(stage.extents, Factors()))
            if free := [a.name for a in stage.axes if a.name not in stage.carried_axes]:
                drafts[stage.name] = draft.with_factors(free[-1], threads=WARP_THREADS)
        sketch = Sketch(frozenset(), frozenset(), {}, drafts)
        return to_schedule(sketch, self.graph, next(iter(self.graphs)))

    def sample(self, rng: random.Random) -> Schedule | None:
        usual, *others = self.graphs
        rewrites = rng.choice(others) if others and rng.random() < 0.4 else usual
        return self._lean(
            self._sample(rewrites, rng, rng.choice([0, 1]), rng.choice([0, 0.7, 1, 1]))
        )

    def unfused(self, rng: random.Random) -> Schedule | None:
        """Every stage in a kernel of its own."""
        return self._drawn(Sketch(frozenset(), frozenset(), {}), next(iter(self.graphs)), rng)

    def mutate(self, schedule: Schedule, rng: random.Random) -> Schedule | None:
        sketch, settings = self._opened(schedule)
        weights = [math.sqrt(setting.group.stage.points) for setting in settings.values()]
        (name,), luck = rng.choices(list(settings), weights), rng.random()
        if luck < 0.15:  # draw it anew, and its guests with it
            kept = {
                other: draft
                for other, draft in sketch.drafts.items()
                if other != name and (other not in sketch.sites or sketch.sites[other].host != name)
            }
            return self._drawn(replace(sketch, drafts=kept), schedule.rewrites, rng)
        draft = sketch.drafts[name]
        for move in rng.choices(MOVES, WEIGHTS, k=1 + (luck > 0.65)):
            draft = rng.choice(list(move(draft, settings[name])) or [draft])
        return self._legal(sketch.with_draft(name, draft), schedule.rewrites)

    def neighbours(self, schedule: Schedule, rng: random.Random) -> Iterator[Schedule]:
        """Every schedule that is one move away, in random order."""
        sketch, settings = self._opened(schedule)
        changes = [
            sketch.with_draft(name, draft)
            for name, setting in settings.items()
            for move in MOVES
            for draft in move(sketch.drafts[name], setting)
        ]
        for name, site in sketch.sites.items():
            moved = site._replace(is_late=not site.is_late)
            changes.append(replace(sketch, sites={**sketch.sites, name: moved}))
        rng.shuffle(changes)
        for change in changes:
            neighbour = self._legal(change, schedule.rewrites)
            if neighbour and neighbour != schedule:
                yield neighbour

    def adapted(self, source: GpuPlan) -> Iterator[Schedule]:
        """What another shape's or device's schedule becomes here: the same factors, where they fit."""
        sketch = from_plan(source)
        for rewrites, graph in self.graphs.items():
            if graph.stage.keys() != source.graph.stage.keys():
                continue
            for most_buffers in (MAX_BUFFERS, 2, 1):  # fewer, where shared memory is smaller
                drafts = {
                    n: _within(d, graph.stage[n], most_buffers) for n, d in sketch.drafts.items()
                }
                if schedule := self._legal(replace(sketch, drafts=drafts), rewrites):
                    yield schedule
                    break

    def niche(self, schedule: Schedule) -> Hashable:
        """The same for schedules that differ only in sizes."""
        stages = (
            (
                stage.place.kind,
                any(loop.kind is LoopKind.MATRIX for loop in stage.loops),
                tuple((pack.read, pack.along, pack.buffers > 1) for pack in stage.packs),
            )
            for stage in schedule.stages
        )
        return schedule.rewrites, *stages

    def plan(self, schedule: Schedule) -> GpuPlan:
        return self._planned(schedule)

    def _plan(self, schedule: Schedule) -> GpuPlan:
        return plan_gpu(self.graphs[schedule.rewrites], schedule, self.target)

    def _opened(self, schedule: Schedule) -> tuple[Sketch, dict[str, Setting]]:
        plan = self.plan(schedule)
        sketch = from_plan(plan)
        settings = {
            group.stage.name: Setting(
                plan.graph, group, sketch.inlined,
                plan.tiles[group.stage.name].space.spans[0], self.target,
            )
            for group in fuse(plan.graph, sketch.inlined, sketch.epilogues)
        }  # fmt: skip
        return sketch, settings

    def _sample(
        self, rewrites: tuple[str, ...], rng: random.Random, daring: float, fusing: float
    ) -> Schedule | None:
        graph = self.graphs[rewrites]
        inlined = sample_inlined(graph, rng, daring)
        if rng.random() < 0.6:  # a GPU masks a border for almost nothing
            inlined |= _padded_copies(graph)
        try:
            epilogues = self._epilogues(graph, inlined)
            sites = sample_sites(graph, fuse(graph, inlined, epilogues), rng, fusing)
        except ScheduleError:  # too much was inlined
            return None
        return self._drawn(Sketch(inlined, epilogues, sites), rewrites, rng)

    def _drawn(
        self, sketch: Sketch, rewrites: tuple[str, ...], rng: random.Random
    ) -> Schedule | None:
        """Draws the drafts that are missing. Hosts go first, as they decide their guests' sizes."""
        graph = self.graphs[rewrites]
        groups, placement = (
            fuse(graph, sketch.inlined, sketch.epilogues),
            Placement(graph, GPU_RULES),
        )
        written: dict[str, Written] = {}
        try:
            for group in reversed(groups):
                stage, place = group.stage, place_of(sketch, group.stage.name, written)
                if stage.name not in sketch.drafts:
                    bare = write_nest(stage, Draft(dict.fromkeys(stage.extents, Factors())), place)
                    sizes = placement.place(group, bare.schedule).space.spans[0]
                    setting = Setting(graph, group, sketch.inlined, sizes, self.target)
                    whole = whole_axes(group, groups, sketch.sites)
                    draft = sample_draft(
                        setting, _block_threads(sketch, stage.name, rng), whole, rng
                    )
                    is_padded = stage.name in sketch.sites and len(setting.spatial) > 1
                    if is_padded and group.write.tensor not in graph.output_names:
                        draft = replace(draft, pad_rows=rng.random() < 0.7)
                    sketch = sketch.with_draft(stage.name, draft)
                written[stage.name] = write_nest(stage, sketch.drafts[stage.name], place)
                placement.place(group, written[stage.name].schedule)
        except ScheduleError:
            return None
        return self._legal(sketch, rewrites)

    def _legal(self, sketch: Sketch, rewrites: tuple[str, ...]) -> Schedule | None:
        schedule = to_schedule(sketch, self.graphs[rewrites], rewrites)
        return schedule if self.holds(schedule) else None


def _within(draft: Draft, stage: FlatStage, most_buffers: int) -> Draft:
    """A stage lacks every axis of extent 1, so two shapes can differ in their axes."""
    kept = {axis: factors for axis, factors in draft.factors.items() if axis in stage.extents}
    packs = tuple(
        pack._replace(buffers=min(pack.buffers, most_buffers))
        for pack in draft.packs
        if pack.read < len(stage.reads)
    )
    added = {axis: Factors() for axis in stage.extents if axis not in kept}
    matrix = draft.matrix if kept.keys() >= set(draft.matrix) else ()
    return replace(draft, factors=added | kept, packs=packs, matrix=matrix)


def _padded_copies(graph: Graph) -> set[str]:
    copies = (stage for stage in graph.stages if stage.reads == [stage.body] and not stage.reducer)
    return {
        stage.name
        for stage in copies
        if stage.reads[0].border and not stage.dependences and stage.name not in graph.output_names
    }


def _block_threads(sketch: Sketch, stage: str, rng: random.Random) -> int:
    """A guest takes as many threads as its kernel has anyway."""
    if stage not in sketch.sites:
        return rng.choice(_BLOCK_THREADS)
    while stage in sketch.sites:
        stage = sketch.sites[stage].host
    threads = math.prod(f.warps * f.threads for f in sketch.drafts[stage].factors.values())
    threads *= WARP_THREADS if sketch.drafts[stage].matrix else 1
    return max(WARP_THREADS, 1 << (threads.bit_length() - 1))
