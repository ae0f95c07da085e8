"""Carries a CPU schedule over to another shape of its program, or to another processor."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from search_space.cpu.draft import CpuSketch, Draft, Item, PackMark, Tile, from_schedule
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.plan.nest import Plan
from tensor_ir.schedule import Loop, LoopKind
from tensor_ir.targets.cpu import Target


def adapted_sketches(source: Plan, graph: Graph, target: Target) -> Iterator[CpuSketch]:
    """Gives the `fitted_sketches` of a plan whose graph has the same stages."""
    sizes = {name: stage.extents for name, stage in source.graph.stage.items()}
    sketch = from_schedule(source.schedule, source.graph.stage)
    return fitted_sketches(sketch, sizes, source.target, graph.lane_dtype, graph, target)


def fitted_sketches(
    sketch: CpuSketch,
    old_sizes: Mapping[str, Mapping[str, int]],
    old_target: Target,
    old_dtype: str,
    graph: Graph,
    target: Target,
) -> Iterator[CpuSketch]:
    """Gives two sketches: one with the same steps, and one with as many iterations for each thread.

    `old_sizes` has the extents that each draft was made for.
    """
    threads = target.threads if sketch.threads > 1 else 1
    old, new = _Vectors.of(old_target, old_dtype), _Vectors.of(target, graph.lane_dtype)
    drafts = {n: _within(draft, graph.stage[n], old, new) for n, draft in sketch.drafts.items()}
    yield replace(sketch, drafts=drafts, threads=threads)
    sharing = sketch.threads / threads
    drafts = {
        n: _rescaled(draft, old_sizes[n], graph.stage[n], sharing) for n, draft in drafts.items()
    }
    yield replace(sketch, drafts=drafts, threads=threads)


class _Vectors(NamedTuple):
    lanes: int
    registers: int

    @staticmethod
    def of(target: Target, dtype: str) -> "_Vectors":
        return _Vectors(target.lanes(dtype), target.vector_registers)


def _within(draft: Draft, stage: FlatStage, old: _Vectors, new: _Vectors) -> Draft:
    """Drops what the stage lacks, as it lacks every axis of extent 1, and fits the registers."""
    axes, tile = stage.extents, draft.tile
    fitted = Tile(unroll=tuple(item for item in tile.unroll if item[0] in axes))
    if tile.vector and tile.vector in axes:
        lanes = max(2, tile.lanes * new.lanes // old.lanes)
        fitted = replace(fitted, vector=tile.vector, lanes=min(lanes, new.lanes))
    if fitted.unroll and not stage.cases and new.registers < old.registers:
        axis, copies = max(fitted.unroll, key=lambda item: item[1])
        fitted = fitted.with_copies(axis, max(1, copies * new.registers // old.registers))

    def applies(item: Item) -> bool:
        if isinstance(item, PackMark):
            return item.read < len(stage.reads)
        return not isinstance(item, Loop) or item.axis in axes

    return replace(
        draft,
        tile=fitted,
        outer=tuple(filter(applies, draft.outer)),
        reducing=tuple(axis for axis in draft.reducing if axis in axes),
        root_packs=frozenset(read for read in draft.root_packs if read < len(stage.reads)),
    )


def _rescaled(draft: Draft, old: Mapping[str, int], new: FlatStage, sharing: float) -> Draft:
    """Scales the parallel steps with their axes. `sharing` is the old count of threads over the new."""
    outer: list[Item] = []
    inner: list[Loop] = []
    for item in draft.outer:
        if isinstance(item, Loop) and item.kind is LoopKind.PARALLEL:
            growth, sharing = new.extents[item.axis] / old[item.axis] * sharing, 1
            # This loop may have been the one to walk the register tiles.
            inner.append(Loop(item.axis, item.step))
            item = item._replace(step=max(1, round(item.step * growth)))
        outer.append(item)
    walked = {
        item.axis for item in outer if isinstance(item, Loop) and item.kind is LoopKind.SERIAL
    }
    return replace(draft, outer=(*outer, *(loop for loop in inner if loop.axis not in walked)))
