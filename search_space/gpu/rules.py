"""The GPU's side of the space: how a whole sketch is drawn, completed and recorded."""

import math
import random
from collections.abc import Hashable, Iterator
from dataclasses import replace

from search_space.gpu.context import NestContext
from search_space.gpu.draft import (
    GpuSketch,
    Written,
    from_plan,
    handed_to,
    to_schedule,
    write_placed,
)
from search_space.gpu.factors import Draft, Factors
from search_space.gpu.mutators import MOVES, MUTATORS
from search_space.gpu.placing import late_results, may_take_over, sample_attachments, whole_axes
from search_space.gpu.sampling import sample_draft
from search_space.gpu.tensor_cores import sample_giving
from search_space.rules import Draw, NestRules
from search_space.sketch import Epilogues
from tensor_ir.errors import ScheduleError
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import build_graph
from tensor_ir.plan.fusion import fuse
from tensor_ir.plan.gpu.matrices import has_matrix_product
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.plan.gpu.planner import GPU_RULES
from tensor_ir.plan.placement import Placement
from tensor_ir.plan.planner import graph_for
from tensor_ir.program import Program
from tensor_ir.rewrites import GPU_SEARCHED, rewrite_choices
from tensor_ir.schedule import MAX_BUFFERS, LoopKind, Schedule
from tensor_ir.targets.gpu import WARP_THREADS, GpuTarget

_BLOCK_THREADS = (64, 128, 128, 256, 256, 256, 512)  # a repeated entry is likelier
_FUSING_CHANCES = (0, 0.7, 1, 1)
_SEEDS_FUSING = (0, 1, 1) * 4  # twelve seeds, of which two in three are fused
_PAD_ROWS_CHANCE = 0.7  # for a producer's buffer in shared memory, against bank conflicts


def may_use_tensor_cores(program: Program, target: GpuTarget) -> bool:
    """Says whether any schedule in the space may. All are then checked with the tensor cores' bound."""
    choices = rewrite_choices(build_graph(program), GpuRules.searched_rewrites)
    graphs = (graph_for(program, rewrites) for rewrites in choices)
    return target.has_tensor_cores and any(map(has_matrix_product, graphs))


class GpuRules(NestRules[GpuTarget, GpuPlan, GpuSketch, NestContext]):
    """Cuts each nest's axes among blocks, warps and threads. Only fusion depends on the temperature."""

    searched_rewrites = GPU_SEARCHED
    mutators, moves = MUTATORS, MOVES
    # A draft cannot split a sum into passes, so a long product would be left with no schedule at all.
    waived_filters = ("inaccurate_sum",)
    stages_per_effort = 3
    usual_graph_share = 0.6
    inline_padding_chance = 0.6  # a GPU masks a border for almost nothing
    seeds_plain_loops = True  # for a recurrence they are a better start than most draws

    def seed_draws(self) -> list[Draw]:
        return [Draw(0, fusing, number=number) for number, fusing in enumerate(_SEEDS_FUSING)]

    def random_draw(self, rng: random.Random, effort: float) -> Draw:
        return Draw(rng.choice([0, 1]), rng.choice(_FUSING_CHANCES))

    def sample(
        self, inlined: frozenset[str], epilogues: Epilogues, draw: Draw, rng: random.Random
    ) -> GpuSketch:
        groups = fuse(self.graph, inlined, epilogues)
        attachments = sample_attachments(self.graph, groups, rng, draw.fusing)
        return self.completed(GpuSketch(inlined, epilogues, {}, attachments), rng, draw.temperature)

    def completed(self, sketch: GpuSketch, rng: random.Random, temperature: float) -> GpuSketch:
        """Draws consumers first, since they decide how much their producers cover."""
        groups, placement = sketch.groups(self.graph), Placement(self.graph, GPU_RULES)
        written: dict[str, Written] = {}
        for group in reversed(groups):
            stage = group.stage
            if stage.name not in sketch.drafts:
                uncut = write_placed(sketch, self.graph, group, _uncut(stage), written).schedule
                covered = placement.place(group, uncut).space.spans[0]
                context = NestContext(self.graph, group, sketch.inlined, covered, self.target)
                sketch = sketch.with_draft(stage.name, self._drawn(sketch, context, rng))
            draft = sketch.drafts[stage.name]
            written[stage.name] = write_placed(sketch, self.graph, group, draft, written)
            placement.place(group, written[stage.name].schedule)
        return sketch

    def _drawn(self, sketch: GpuSketch, context: NestContext, rng: random.Random) -> Draft:
        """Draws the draft of a nest whose consumer, if it has one, is drawn already."""
        group, groups = context.group, sketch.groups(self.graph)
        name, attachments = group.stage.name, sketch.attachments
        if context.matrix_dtype and handed_to(sketch, self.graph, group):
            return sample_giving(context, rng)
        threads, whole = _block_threads(sketch, name, rng), whole_axes(group, groups, attachments)
        may_take = may_take_over(context, groups, attachments)
        draft = sample_draft(context, threads, whole, may_take, rng)
        if not draft.matrix:  # what is in shared memory only just in time cannot be fetched ahead
            late = late_results(name, groups, attachments)
            packs = (
                pack for pack in draft.packs if group.stage.reads[pack.read].tensor not in late
            )
            draft = replace(draft, packs=tuple(packs))
        has_rows = name in attachments and len(context.spatial) > 1
        if has_rows and group.write.tensor not in self.graph.output_names:
            draft = replace(draft, pad_rows=rng.random() < _PAD_ROWS_CHANCE)
        return draft

    def plain(self) -> GpuSketch:
        """Gives every stage a kernel of its own, with one warp along its last free axis."""
        drafts = {}
        for stage in self.graph.stages:
            drafts[stage.name] = draft = _uncut(stage)
            if free := [a.name for a in stage.axes if a.name not in stage.carried_axes]:
                drafts[stage.name] = draft.with_factors(free[-1], threads=WARP_THREADS)
        return GpuSketch(frozenset(), frozenset(), drafts, {})

    def to_schedule(self, sketch: GpuSketch) -> Schedule:
        return to_schedule(sketch, self.graph, self.rewrites)

    def opened(self, plan: GpuPlan) -> tuple[GpuSketch, dict[str, NestContext]]:
        sketch, contexts = from_plan(plan), {}
        for group in sketch.groups(self.graph):
            covered = plan.tiles[group.stage.name].space.spans[0]
            contexts[group.stage.name] = NestContext(
                self.graph, group, sketch.inlined, covered, self.target
            )
        return sketch, contexts

    def graph_moves(self, sketch: GpuSketch) -> Iterator[GpuSketch]:
        for name, attachment in sketch.attachments.items():
            moved = attachment._replace(is_late=not attachment.is_late)
            yield replace(sketch, attachments={**sketch.attachments, name: moved})

    def adapted(self, source: GpuPlan) -> Iterator[GpuSketch]:
        """Keeps the same factors, with fewer buffers for each pack if shared memory needs that."""
        sketch = from_plan(source)
        for most_buffers in (MAX_BUFFERS, 2, 1):
            drafts = {
                name: _fitted(draft, self.graph.stage[name], most_buffers)
                for name, draft in sketch.drafts.items()
            }
            fitted = replace(sketch, drafts=drafts)
            try:
                self.plan(self.to_schedule(fitted))
            except ScheduleError:
                continue
            yield fitted
            return

    def structure(self, schedule: Schedule) -> Hashable:
        return tuple(
            (
                stage.place.kind,
                any(loop.kind is LoopKind.MATRIX for loop in stage.loops),
                tuple((pack.read, pack.along, pack.buffers > 1) for pack in stage.packs),
            )
            for stage in schedule.stages
        )


def _uncut(stage: FlatStage) -> Draft:
    return Draft(dict.fromkeys(stage.extents, Factors()))


def _fitted(draft: Draft, stage: FlatStage, most_buffers: int) -> Draft:
    """Fits another shape's draft to a stage. Axes of extent 1 are left out, so the two may differ."""
    kept = {axis: factors for axis, factors in draft.factors.items() if axis in stage.extents}
    packs = tuple(
        pack._replace(buffers=min(pack.buffers, most_buffers))
        for pack in draft.packs
        if pack.read < len(stage.reads)
    )
    added = {axis: Factors() for axis in stage.extents if axis not in kept}
    matrix = draft.matrix if kept.keys() >= set(draft.matrix) else ()
    return replace(draft, factors=added | kept, packs=packs, matrix=matrix)


def _block_threads(sketch: GpuSketch, stage: str, rng: random.Random) -> int:
    """Draws how many threads a nest should aim at. A producer takes those that its kernel has anyway."""
    if stage not in sketch.attachments:
        return rng.choice(_BLOCK_THREADS)
    while stage in sketch.attachments:
        stage = sketch.attachments[stage].consumer
    threads = math.prod(f.warps * f.threads for f in sketch.drafts[stage].factors.values())
    threads *= WARP_THREADS if sketch.drafts[stage].matrix else 1
    return max(WARP_THREADS, 1 << (threads.bit_length() - 1))
