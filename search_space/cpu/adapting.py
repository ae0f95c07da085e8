"""Carries a CPU schedule over to another shape of its program, or to another processor."""

from collections.abc import Iterator
from dataclasses import replace

from search_space.cpu.draft import CpuSketch, Draft, Item, PackMark, Tile, from_schedule
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.plan.nest import Plan
from tensor_ir.schedule import Loop, LoopKind
from tensor_ir.targets.cpu import Target


def adapted_sketches(source: Plan, graph: Graph, target: Target) -> Iterator[CpuSketch]:
    """Gives two sketches: one with the same steps, and one with as many iterations for each thread."""
    sketch = from_schedule(source.schedule, source.graph)
    threads = target.threads if source.schedule.threads > 1 else 1
    for keeps_tasks in (False, True):
        drafts = {}
        for name, draft in sketch.drafts.items():
            draft = _within(draft, graph.stage[name], source.target, target, graph.lane_dtype)
            if keeps_tasks:
                sharing = source.schedule.threads / threads
                draft = _rescaled(draft, source.graph.stage[name], graph.stage[name], sharing)
            drafts[name] = draft
        yield replace(sketch, drafts=drafts, threads=threads)


def _within(draft: Draft, stage: FlatStage, old: Target, new: Target, dtype: str) -> Draft:
    """Drops what the stage lacks, as it lacks every axis of extent 1, and fits the registers."""
    axes, tile = stage.extents, draft.tile
    fitted = Tile(unroll=tuple(item for item in tile.unroll if item[0] in axes))
    if tile.vector and tile.vector in axes:
        lanes = max(2, tile.lanes * new.lanes(dtype) // old.lanes(dtype))
        fitted = replace(fitted, vector=tile.vector, lanes=min(lanes, new.lanes(dtype)))
    if fitted.unroll and not stage.cases and new.vector_registers < old.vector_registers:
        axis, copies = max(fitted.unroll, key=lambda item: item[1])
        fitted = fitted.with_copies(
            axis, max(1, copies * new.vector_registers // old.vector_registers)
        )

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


def _rescaled(draft: Draft, old: FlatStage, new: FlatStage, sharing: float) -> Draft:
    """Scales the parallel steps with their axes. `sharing` is the old count of threads over the new."""
    outer: list[Item] = []
    inner: list[Loop] = []
    for item in draft.outer:
        if isinstance(item, Loop) and item.kind is LoopKind.PARALLEL:
            growth, sharing = new.extents[item.axis] / old.extents[item.axis] * sharing, 1
            # This loop may have been the one to walk the register tiles.
            inner.append(Loop(item.axis, item.step))
            item = item._replace(step=max(1, round(item.step * growth)))
        outer.append(item)
    walked = {
        item.axis for item in outer if isinstance(item, Loop) and item.kind is LoopKind.SERIAL
    }
    return replace(draft, outer=(*outer, *(loop for loop in inner if loop.axis not in walked)))
