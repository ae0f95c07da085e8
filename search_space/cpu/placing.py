"""Where a producer runs among its consumer's loops on a CPU, and how that place may change."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from search_space.cpu.draft import CpuSketch, ProducerMark
from search_space.cpu.sampling import step_choices
from search_space.fusion import (
    has_long_cases,
    possible_consumers,
    possible_epilogues,
    reader_chains,
)
from tensor_ir.errors import ScheduleError
from tensor_ir.graph import Graph
from tensor_ir.plan.fusion import Group, can_inline
from tensor_ir.plan.nest import Plan, Storage
from tensor_ir.schedule import Loop

_DEEPER_CHANCE = 0.6  # at temperature 1, that a first producer goes deeper than the parallel loops
# A consumer's tiles are sized so that its producers' buffers fill half of L2. At temperature 1 that
# aim is multiplied by a power of two from this range.
_L2_SHARE_EXPONENTS = (-3, 1.5)
_WORTHWHILE_SHRINKING = (
    0.7  # a further loop must cut those buffers to this share, or it is left out
)


class Opening(NamedTuple):
    """A nest that a producer could run inside."""

    consumer: str
    deepest: int  # the last position in its draft that still encloses all the producer's readers
    mark: ProducerMark


def openings(
    sketch: CpuSketch, graph: Graph, groups: tuple[Group, ...], producer: Group
) -> Iterator[Opening]:
    """Gives the nests that a producer could run inside, the most promising first."""
    later = groups[groups.index(producer) + 1 :]
    chains = reader_chains(producer, later, sketch.consumer_of)
    for consumer, kind in possible_consumers(graph, producer, later, sketch.consumer_of):
        outer = sketch.drafts[consumer].outer
        inside = (chain[chain.index(consumer) - 1] for chain in chains if consumer in chain[1:])
        deepest = min([len(outer), *(outer.index(ProducerMark(stage)) for stage in inside)])
        yield Opening(consumer, deepest, ProducerMark(producer.stage.name, kind))


def with_producer(
    sketch: CpuSketch, opening: Opening, rng: random.Random, temperature: float
) -> CpuSketch:
    """Marks a producer in its consumer's draft, as a rule just inside the parallel loops."""
    consumer, deepest, mark = opening
    draft = sketch.drafts[consumer]
    position = min(draft.parallel_count, deepest)
    if draft.producers:
        position = min(deepest, draft.outer.index(draft.producers[0]))
    elif consumer in sketch.consumer_of:  # a recurrence, so go inside the loop over its steps
        position = min(1, deepest)
    elif rng.random() < _DEEPER_CHANCE * temperature:
        position = rng.randint(position, deepest)
    return sketch.with_draft(consumer, draft.inserted(position, mark))


def sample_buffer_bytes(l2_bytes: int, rng: random.Random, temperature: float) -> float:
    """Draws how large the buffers of one nest's producers should be together."""
    return float(l2_bytes * 2 ** (temperature * rng.uniform(*_L2_SHARE_EXPONENTS) - 1))


def tiled_for_cache(
    sketch: CpuSketch, group: Group, wanted_bytes: float, plan: Callable[[CpuSketch], Plan]
) -> CpuSketch:
    """Adds loops around a nest's producers, outer axes first, until their buffers are small enough.

    for y by 64:                      for y by 64:
      blur_x  # 64 rows       ->        for y by 8:
      for y, x: blur_y                    blur_x  # 8 rows
                                          for y, x: blur_y
    """
    consumer, axes = group.stage.name, [axis.name for axis in group.stage.axes]
    with suppress(ScheduleError):
        size_bytes, spans = _producer_buffers(plan(sketch), consumer)
        for axis in [a for a in axes if a in group.grains] or axes:
            draft = sketch.drafts[consumer]
            unit = math.lcm(draft.tile.size(axis), group.grains.get(axis, 1))
            steps = step_choices(spans[axis], unit)
            if size_bytes <= wanted_bytes or not steps:
                continue
            fitting = [step for step in steps if step <= spans[axis] * wanted_bytes / size_bytes]
            loop = Loop(axis, max(fitting, default=steps[0]))
            tiled = sketch.with_draft(
                consumer, draft.inserted(draft.outer.index(draft.producers[0]), loop)
            )
            tiled_bytes, tiled_spans = _producer_buffers(plan(tiled), consumer)
            if tiled_bytes < _WORTHWHILE_SHRINKING * size_bytes:
                sketch, size_bytes, spans = tiled, tiled_bytes, tiled_spans
    return sketch


def _producer_buffers(plan: Plan, consumer: str) -> tuple[int, Mapping[str, int]]:
    """Gives the bytes of a nest's producers' buffers, and the extents of the tile that they serve."""
    (nest,) = (launch for launch in plan.bind + plan.run if launch.name == consumer)
    producers = [(depth, child) for depth, child in nest.children if not child.is_pack]
    buffers = (plan.buffers[inner.write.tensor] for _, child in producers for inner in child.walk())
    size_bytes = sum(buffer.size_bytes for buffer in buffers if buffer.storage is Storage.LOCAL)
    first_depth, _ = producers[0]
    return size_bytes, nest.space.spans[first_depth]


def placement_changes(sketch: CpuSketch, graph: Graph) -> Iterator[CpuSketch]:
    """Lists the sketches that differ in one stage's place. A nest that needs new loops has no draft."""
    yield from _inlining_changes(sketch, graph)
    for pair in sorted(possible_epilogues(graph, sketch.inlined)):
        yield replace(sketch, epilogues=sketch.epilogues ^ {pair})
    groups = sketch.groups(graph)
    for group in groups:
        name = group.stage.name
        if consumer := sketch.consumer_of.get(name):
            lifted = sketch.with_draft(
                consumer, sketch.drafts[consumer].without(ProducerMark(name))
            )
            yield lifted.without_drafts(name)
            continue
        for consumer, deepest, mark in openings(sketch, graph, groups, group):
            # Only a recurrence keeps producers of its own once it is placed. Others hand theirs over.
            marks = [mark] if group.stage.dependences else [*sketch.drafts[name].producers, mark]
            emptied = sketch.with_draft(name, sketch.drafts[name].without(*marks))
            draft = sketch.drafts[consumer]
            for position in range(draft.parallel_count, deepest + 1):
                yield emptied.with_draft(consumer, draft.inserted(position, *marks))


def _inlining_changes(sketch: CpuSketch, graph: Graph) -> Iterator[CpuSketch]:
    for stage in graph.stages:
        is_packed_anyway = stage.makes_words and stage.name in graph.constants
        if not can_inline(graph, stage) or has_long_cases(stage) or is_packed_anyway:
            continue
        yield (toggled := replace(sketch, inlined=sketch.inlined ^ {stage.name}))
        if stage.name in sketch.inlined:
            for consumer, draft in sketch.drafts.items():
                if draft.producers:  # its readers may be among them, so it may join them
                    position = draft.outer.index(draft.producers[0])
                    yield toggled.with_draft(
                        consumer, draft.inserted(position, ProducerMark(stage.name))
                    )
