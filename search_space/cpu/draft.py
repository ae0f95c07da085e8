"""The editable form of a CPU schedule, and its conversion to and from the record.

In a draft, packs and producers are marks in the list of loops:

    outer = (Loop("a0", 64, parallel), PackMark(1), Loop("a0", 6), ProducerMark("s0"), Loop("a1", 16))

So they keep their place while loops around them come and go. Depths are only counted, and steps only
made consistent, when the record is written.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from search_space.sketch import Sketch
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import (
    INLINE,
    PLAIN_MEMORY,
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
from tilewright_runtime.caching import cached_property


@dataclass(frozen=True)
class Tile:
    """The register tile: `lanes` elements along `vector`, repeated along the unrolled axes."""

    vector: str | None = None
    lanes: int = 1
    unroll: tuple[tuple[str, int], ...] = ()  # axis and copies

    def copies(self, axis: str) -> int:
        for unrolled, copies in self.unroll:
            if unrolled == axis:
                return copies
        return 1

    def size(self, axis: str) -> int:
        """Gives how many elements of an axis the tile covers."""
        return self.copies(axis) * (self.lanes if axis == self.vector else 1)

    def with_copies(self, axis: str, copies: int) -> Tile:
        unroll = [item for item in self.unroll if item[0] != axis]
        if copies > 1:
            unroll.append((axis, copies))
        return Tile(self.vector, self.lanes, tuple(sorted(unroll)))


@dataclass(frozen=True)
class PackMark:
    """Marks where one of the stage's reads, given by its number, is packed."""

    read: int


@dataclass(frozen=True)
class ProducerMark:
    """Marks where another stage's nest runs inside this one."""

    stage: str
    kind: PlaceKind = field(default=PlaceKind.AT, compare=False)


Item: TypeAlias = Loop | PackMark | ProducerMark


@dataclass(frozen=True)
class Draft:
    """The loops of one nest, with its register tile, its packs and its memory choices."""

    tile: Tile = Tile()
    outer: tuple[Item, ...] = ()  # everything outside the register tile
    reducing: tuple[str, ...] = ()  # the order of the reducing loops inside it
    root_packs: frozenset[int] = frozenset()  # outside even the parallel loops
    memory: MemoryChoices = PLAIN_MEMORY

    @cached_property
    def producers(self) -> list[ProducerMark]:
        return [item for item in self.outer if isinstance(item, ProducerMark)]

    @property
    def parallel_count(self) -> int:
        return sum(isinstance(item, Loop) and item.kind is LoopKind.PARALLEL for item in self.outer)

    def without(self, *items: Item) -> Draft:
        """Removes marks or loops. Removing a pack also removes it from the root."""
        packs = self.root_packs - {item.read for item in items if isinstance(item, PackMark)}
        return replace(self, outer=tuple(i for i in self.outer if i not in items), root_packs=packs)

    def inserted(self, position: int, *items: Item) -> Draft:
        outer = self.outer[:position] + items + self.outer[position:]
        return Draft(self.tile, outer, self.reducing, self.root_packs, self.memory)


@dataclass(frozen=True)
class CpuSketch(Sketch[Draft]):
    """A sketch with its number of threads. Where a producer runs is marked in its consumer's draft."""

    threads: int

    def with_draft(self, stage: str, draft: Draft) -> CpuSketch:
        # A search calls this so often that `dataclasses.replace` would show in its profile.
        return CpuSketch(self.inlined, self.epilogues, {**self.drafts, stage: draft}, self.threads)

    @cached_property
    def consumer_of(self) -> dict[str, str]:
        """For each stage that runs inside another nest, the stage of that nest."""
        return {mark.stage: name for name, draft in self.drafts.items() for mark in draft.producers}

    def threads_for(self, stage: str) -> int:
        """Gives how many threads a stage's own loops may use. A placed one runs on its consumer's."""
        return 1 if stage in self.consumer_of else self.threads


def to_schedule(sketch: CpuSketch, graph: Graph, rewrites: tuple[str, ...]) -> Schedule:
    """Writes a sketch as a schedule, after making its loops consistent. That need not be legal."""
    consumer_of = sketch.consumer_of
    places = dict.fromkeys(sketch.inlined, INLINE)
    places |= {name: Place(PlaceKind.EPILOGUE, reduction) for reduction, name in sketch.epilogues}
    built: dict[str, StageSchedule] = {}
    for name, draft in sketch.drafts.items():
        stage = graph.stage[name]
        draft = _with_packed_words(draft, stage, graph, sketch.inlined)
        tile = _fitted(draft.tile, stage)
        outer = _tidied(draft.outer, tile, stage, sketch.threads > 1 and name not in consumer_of)
        loops: list[Loop] = []
        packs = [Pack(read, 0) for read in draft.root_packs]
        for item in outer:
            if isinstance(item, Loop):
                loops.append(item)
            elif isinstance(item, ProducerMark):
                places[item.stage] = Place(item.kind, name, len(loops))
            else:
                packs.append(Pack(item.read, _pack_depth(stage, item.read, loops, draft, outer)))
        inner = _inner_loops(draft, tile, stage, loops)
        accumulate_at = len(loops) if stage.reducer else 0
        built[name] = StageSchedule(
            name, ROOT, (*loops, *inner), tuple(sorted(packs)), accumulate_at, draft.memory
        )
    results = dict(sketch.epilogues)
    stages = tuple(
        _placed(
            built.get(name) or StageSchedule(name),
            places.get(name, ROOT),
            results.get(name, name) in graph.output_names,
        )
        for name in graph.stage
    )
    is_parallel = any(s.loops and s.loops[0].kind is LoopKind.PARALLEL for s in stages)
    return Schedule(rewrites, stages, sketch.threads if is_parallel else 1)


def _with_packed_words(
    draft: Draft, stage: FlatStage, graph: Graph, inlined: frozenset[str]
) -> Draft:
    """Packs the inlined words of constants in bind. They would otherwise be made anew on each call."""
    if not graph.is_for_cpus:
        return draft
    computed = (
        (n, r.tensor) for n, r in enumerate(stage.reads) if r.tensor in inlined & graph.constants
    )
    words = {number for number, name in computed if graph.stage[name].makes_words}
    return replace(draft.without(*map(PackMark, words)), root_packs=draft.root_packs | words)


def _placed(schedule: StageSchedule, place: Place, is_output: bool) -> StageSchedule:
    """Drops the memory choices that mean nothing at this place."""
    memory, is_local = schedule.memory, place.kind is PlaceKind.AT
    memory = MemoryChoices(
        memory.rolling and is_local,
        memory.pad_rows and not is_output,
        memory.prefetch_bytes,
        memory.stream and not is_local,
        memory.narrow_panels,
    )
    loops, packs = schedule.loops, schedule.packs
    return StageSchedule(schedule.stage, place, loops, packs, schedule.accumulate_at, memory)


def from_schedule(schedule: Schedule, stages: Mapping[str, FlatStage]) -> CpuSketch:
    """Gives the sketch nearest to a schedule, which need not have come from one."""
    by_kind = {kind: [s for s in schedule.stages if s.place.kind is kind] for kind in PlaceKind}
    drafts = {
        stage.stage: _draft_of(
            stage, stages[stage.stage], by_kind[PlaceKind.AT] + by_kind[PlaceKind.WITH]
        )
        for stage in schedule.stages
        if stage.place.kind not in (PlaceKind.INLINE, PlaceKind.EPILOGUE)
    }
    inlined = frozenset(stage.stage for stage in by_kind[PlaceKind.INLINE])
    epilogues = frozenset((stage.place.stage, stage.stage) for stage in by_kind[PlaceKind.EPILOGUE])
    return CpuSketch(inlined, epilogues, drafts, schedule.threads)


def _draft_of(schedule: StageSchedule, stage: FlatStage, placed: list[StageSchedule]) -> Draft:
    """Reads one stage's loops as a draft. `placed` are all the stages that run inside some nest."""
    spans, tile, outside = dict(stage.extents), Tile(), []
    for loop in schedule.loops:
        if loop.kind is LoopKind.VECTOR:
            tile = replace(tile, vector=loop.axis, lanes=1 << (spans[loop.axis] - 1).bit_length())
        elif loop.kind is LoopKind.UNROLL:
            tile = tile.with_copies(loop.axis, ceil_div(spans[loop.axis], loop.step))
        else:
            outside.append(loop)
        spans[loop.axis] = min(spans[loop.axis], loop.step)
    depth = schedule.accumulate_at if stage.reducer else len(outside)
    outer: list[Item] = []
    for level in range(depth + 1):
        outer += [
            ProducerMark(s.stage, s.place.kind)
            for s in placed
            if s.place[1:] == (stage.name, level)
        ]
        outer += [PackMark(pack.read) for pack in schedule.packs if pack.depth == level > 0]
        outer += outside[level : min(level + 1, depth)]
    reduced = [axis.name for axis in stage.reduced]
    order = dict.fromkeys(loop.axis for loop in schedule.loops[depth:] if loop.axis in reduced)
    root_packs = frozenset(pack.read for pack in schedule.packs if pack.depth == 0)
    return Draft(tile, tuple(outer), tuple(order), root_packs, schedule.memory)


def _fitted(tile: Tile, stage: FlatStage) -> Tile:
    """Drops the copies of a tile that would lie wholly outside the stage, and unrolls its fields."""
    for axis, count in stage.fields.items():
        tile = tile.with_copies(axis, count)
    for axis, copies in tile.unroll:
        most = math.ceil(stage.extents[axis] / (tile.lanes if axis == tile.vector else 1))
        tile = tile.with_copies(axis, most) if copies > most else tile
    return tile


def _tidied(
    items: tuple[Item, ...], tile: Tile, stage: FlatStage, may_be_parallel: bool
) -> list[Item]:
    """Makes each step a multiple of the next, ends every axis at the tile, and drops idle loops."""
    spatial = [axis.name for axis in stage.axes]
    present = {item.axis for item in items if isinstance(item, Loop)}
    inner_step: dict[str, int] = {}
    kept: list[Item] = []
    for item in reversed([*items, *(Loop(axis, 1) for axis in spatial if axis not in present)]):
        if isinstance(item, Loop):
            axis, unit = item.axis, inner_step.get(item.axis) or tile.size(item.axis)
            is_last = axis in spatial and axis not in inner_step
            step = unit if is_last else max(1, round(item.step / unit)) * unit
            if step == inner_step.get(axis):  # the outer of two equal loops does the walking
                kept = [k for k in kept if not (isinstance(k, Loop) and k[:2] == (axis, step))]
            inner_step[axis] = step
            if step >= stage.extents[axis]:
                continue
            item = Loop(axis, step, item.kind)
        kept.append(item)
    return _parallel_first(kept[::-1], spatial if may_be_parallel else [])


def _parallel_first(items: list[Item], parallel_axes: list[str]) -> list[Item]:
    """Moves parallel loops to the front. Only the outermost loop on one of `parallel_axes` stays parallel."""
    parallel: list[Item] = []
    serial: list[Item] = []
    seen: set[str] = set()
    for item in items:
        if not isinstance(item, Loop):
            serial.append(item)
            continue
        leads = item.axis in parallel_axes and item.axis not in seen
        if item.kind is LoopKind.PARALLEL and leads:
            parallel.append(item)
        else:
            serial.append(Loop(item.axis, item.step))
        seen.add(item.axis)
    return parallel + serial


def _pack_depth(
    stage: FlatStage, read: int, loops: list[Loop], draft: Draft, outer: list[Item]
) -> int:
    """Lifts a pack out of loops that it does not depend on, which would only repeat the copy."""
    used, depth = stage.reads[read].variables(), len(loops)
    floor = sum(loop.kind is LoopKind.PARALLEL for loop in loops)
    if draft.producers:  # it may read one of them, so it stays below those that stand before it
        before = list(itertools.takewhile(lambda item: item != PackMark(read), outer))
        for position, item in enumerate(before):
            if isinstance(item, ProducerMark):
                floor = max(floor, sum(isinstance(other, Loop) for other in before[:position]))
    while depth > floor and loops[depth - 1].axis not in used:
        depth -= 1
    return depth


def _inner_loops(draft: Draft, tile: Tile, stage: FlatStage, outer: list[Loop]) -> list[Loop]:
    """Gives the loops inside the accumulators: the reduction, and then the register tile."""
    spans = stage.extents | {loop.axis: loop.step for loop in outer}
    reduced = list(dict.fromkeys([*draft.reducing, *(axis.name for axis in stage.reduced)]))
    reduced.sort(key=lambda axis: (axis in stage.inner_axes, axis in stage.fields))
    loops = [Loop(axis, tile.size(axis)) for axis in reduced if spans[axis] > tile.size(axis)]
    # The axis with the most copies goes outermost: what is shared across it then takes the fewest
    # registers. Reducing axes go outside all of those, as steps that follow one another.
    spatial = sorted(
        (axis.name for axis in stage.axes), key=lambda a: (-tile.copies(a), a == tile.vector)
    )
    for axis in sorted(reduced, key=lambda axis: axis == tile.vector) + spatial:
        if tile.copies(axis) > 1:
            loops.append(Loop(axis, tile.lanes if axis == tile.vector else 1, LoopKind.UNROLL))
    return loops + ([Loop(tile.vector, 1, LoopKind.VECTOR)] if tile.vector else [])
