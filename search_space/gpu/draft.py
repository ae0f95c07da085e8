"""Turns the drafts of a GPU sketch into a schedule's loops, and reads a plan back as drafts.

The loops of a nest always come in this order, and those with one trip are left out:

    blocks | steps of a recurrence | producers | rounds | accumulators | chunks of the reduction |
    late producers, packs | rounds in a chunk | repeats, warps and threads | width, or matrix
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from search_space.gpu.factors import WHOLE, Draft, Factors
from search_space.gpu.handover import following, taken_read
from search_space.sketch import Sketch
from tensor_ir.expression import Read
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.plan.fusion import Group
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.plan.gpu.tile import MATRIX_COLUMNS, MATRIX_ROWS, Tile
from tensor_ir.plan.nest import Nest
from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import (
    INLINE,
    ROOT,
    Loop,
    LoopKind,
    MemoryChoices,
    Pack,
    Place,
    PlaceKind,
    Schedule,
    StageSchedule,
)


class Attachment(NamedTuple):
    """Where a producer runs inside its consumer's kernel."""

    consumer: str
    kind: PlaceKind = PlaceKind.AT
    is_late: bool = False  # once for each chunk of the consumer's reduction, and not once before it


@dataclass(frozen=True)
class GpuSketch(Sketch[Draft]):
    """A sketch that also says which nests share a kernel."""

    attachments: Mapping[str, Attachment]  # by producer


class Written(NamedTuple):
    """One nest's schedule, with the depths at which its early and its late producers go."""

    schedule: StageSchedule
    early: int
    late: int


def write_nest(stage: FlatStage, draft: Draft, place: Place) -> Written:
    """Turns a draft's factors into loops, in the order that this module's docstring gives."""
    factors, extents = draft.factors, stage.extents
    spatial = [axis.name for axis in stage.axes]
    carriers = {dependence.carrier for dependence in stage.dependences}
    spans, loops = dict(extents), list[Loop]()

    def add(axis: str, step: int, kind: LoopKind = LoopKind.SERIAL) -> None:
        if step < spans[axis]:
            loops.append(Loop(axis, step, kind))
            spans[axis] = step

    shared = [a for a in spatial if factors[a].rounds != WHOLE and a not in stage.carried_axes]
    for axis in shared if place == ROOT else ():
        add(axis, factors[axis].group * factors[axis].rounds * factors[axis].tile, LoopKind.BLOCK)
    for axis in shared if place == ROOT else ():
        add(axis, factors[axis].rounds * factors[axis].tile, LoopKind.BLOCK)
    for axis in (axis for axis in spatial if axis in carriers):
        add(axis, factors[axis].tile)
    early = len(loops)
    for axis in spatial:
        add(axis, factors[axis].tile)
    accumulate_at = len(loops) if stage.reducer else 0
    reduced = [axis.name for axis in stage.reduced]
    for axis in (axis for axis in reduced if factors[axis].rounds != WHOLE):
        add(axis, factors[axis].rounds * factors[axis].tile)
    late = len(loops)
    for axis in reduced:
        add(axis, factors[axis].tile)

    for axis, f in factors.items():
        add(axis, f.repeats * f.threads * f.width, LoopKind.WARP)
    for axis in reduced + spatial:
        add(axis, factors[axis].threads * factors[axis].width, LoopKind.UNROLL)
    for axis, f in factors.items():
        add(axis, f.width, LoopKind.THREAD)
    for axis in (axis for axis in reduced + spatial if axis not in draft.matrix):
        add(axis, 1, LoopKind.UNROLL)
    loops += [Loop(axis, 1, LoopKind.MATRIX) for axis in draft.matrix]
    packs = tuple(_placed_pack(stage, pack, loops, early, late) for pack in draft.packs)
    memory = MemoryChoices(pad_rows=draft.pad_rows)
    return Written(
        StageSchedule(stage.name, place, tuple(loops), packs, accumulate_at, memory), early, late
    )


def _placed_pack(stage: FlatStage, pack: Pack, loops: list[Loop], early: int, depth: int) -> Pack:
    """Gives a pack its depth, lifted out of the loops that would only repeat the copy."""
    used = stage.reads[pack.read].variables()
    while depth > early and loops[depth - 1].axis not in used:
        depth -= 1
    can_fetch_ahead = depth > 0 and loops[depth - 1].kind is LoopKind.SERIAL
    return pack._replace(depth=depth, buffers=pack.buffers if can_fetch_ahead else 1)


def handed_to(sketch: GpuSketch, graph: Graph, group: Group) -> tuple[Read, Draft] | None:
    """Gives the read and the draft of the consumer that takes a nest's result from registers, if any."""
    if (attachment := sketch.attachments.get(group.stage.name)) is None:
        return None
    consumer = sketch.drafts[attachment.consumer]
    read = taken_read(graph.stage[attachment.consumer], consumer, group)
    return (read, consumer) if read else None


def write_placed(
    sketch: GpuSketch, graph: Graph, group: Group, draft: Draft, written: Mapping[str, Written]
) -> Written:
    """Writes a nest at its place. Its consumer, if it has one, must have been `written`."""
    if (attachment := sketch.attachments.get(group.stage.name)) is None:
        return write_nest(group.stage, draft, ROOT)
    if handed := handed_to(sketch, graph, group):
        draft = following(group, draft, *handed)
    consumer = written[attachment.consumer]
    depth = consumer.late if attachment.is_late or handed else consumer.early
    return write_nest(group.stage, draft, Place(attachment.kind, attachment.consumer, depth))


def to_schedule(sketch: GpuSketch, graph: Graph, rewrites: tuple[str, ...]) -> Schedule:
    """Writes a sketch as a schedule, which need not be legal."""
    stages = {name: StageSchedule(name, INLINE) for name in graph.stage}
    for reduction, name in sketch.epilogues:
        stages[name] = StageSchedule(name, Place(PlaceKind.EPILOGUE, reduction))
    written: dict[str, Written] = {}

    def write(name: str) -> None:
        if (attachment := sketch.attachments.get(name)) and attachment.consumer not in written:
            write(attachment.consumer)
        written[name] = write_placed(sketch, graph, groups[name], sketch.drafts[name], written)

    groups = {group.stage.name: group for group in sketch.groups(graph)}
    for name in sketch.drafts:
        write(name)
    stages |= {name: nest.schedule for name, nest in written.items()}
    return Schedule(rewrites, tuple(stages.values()), 1)


def from_plan(plan: GpuPlan) -> GpuSketch:
    """Gives the sketch nearest to a plan, whose schedule need not have come from one."""
    of = {stage.stage: stage for stage in plan.schedule.stages}
    nests = [n for launch in plan.bind + plan.run for n in launch.walk() if not n.is_pack]
    drafts = {nest.name: _draft_of(nest, of[nest.name], plan.tiles[nest.name]) for nest in nests}
    attachments = {}
    for name in drafts:
        kind, consumer, depth = of[name].place
        if kind is not PlaceKind.ROOT:
            early = write_nest(
                plan.graph.stage[consumer], drafts[consumer], of[consumer].place
            ).early
            attachments[name] = Attachment(consumer, kind, depth > early)
    places = {name: stage.place for name, stage in of.items()}
    return GpuSketch(
        frozenset(name for name, place in places.items() if place == INLINE),
        frozenset((p.stage, name) for name, p in places.items() if p.kind is PlaceKind.EPILOGUE),
        drafts,
        attachments,
    )


def _draft_of(nest: Nest, schedule: StageSchedule, tile: Tile) -> Draft:
    """Reads a nest's loops back as factors."""
    matrix_depth = tile.matrix.depth if tile.matrix else 0
    space, loops = nest.space, schedule.loops
    chunk_depth = max([space.tile_depth, *(depth for depth, _ in nest.children)])
    factors = dict.fromkeys(nest.extents, Factors())
    covered = dict(nest.extents)
    seen_in_blocks: set[str] = set()
    for depth, (axis, step, kind) in enumerate(loops):
        count, covered[axis] = ceil_div(covered[axis], step), step
        role = {LoopKind.WARP: "warps", LoopKind.THREAD: "threads"}.get(kind, "")
        if kind is LoopKind.UNROLL:
            role = "width" if step == 1 else "repeats"
        elif kind is LoopKind.BLOCK:
            role = "group" if axis in seen_in_blocks else ""
            seen_in_blocks.add(axis)
        elif kind is LoopKind.SERIAL:
            is_outermost = all(loop.axis != axis for loop in loops[:depth])
            is_chunk = space.loops[depth].reduces and is_outermost
            role = "" if is_chunk and (depth < chunk_depth or not nest.children) else "rounds"
            count = WHOLE if is_outermost else count
        if role:
            factors[axis] = factors[axis]._replace(**{role: count})
    matrix = tuple(loop.axis for loop in loops if loop.kind is LoopKind.MATRIX)
    for axis, size in zip(matrix, (MATRIX_ROWS, MATRIX_COLUMNS, matrix_depth), strict=False):
        factors[axis] = factors[axis]._replace(width=size)
    return Draft(_in_digit_order(factors, loops), schedule.packs, matrix, schedule.memory.pad_rows)


def _in_digit_order(factors: Mapping[str, Factors], loops: tuple[Loop, ...]) -> dict[str, Factors]:
    """Orders the axes as they make up a thread's number, with the fastest last."""
    digits = [loop.axis for loop in loops if loop.kind in (LoopKind.WARP, LoopKind.THREAD)]
    position = {axis: number for number, axis in enumerate(digits)}
    return dict(sorted(factors.items(), key=lambda item: position.get(item[0], -1)))
