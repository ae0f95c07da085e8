"""Draws the loops and packs around a register tile."""

import math
import random
from dataclasses import replace

from search_space.cpu.draft import Draft, Item, PackMark, Tile
from search_space.cpu.tiles import NestContext
from search_space.filters import MAX_CHAIN
from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import Loop, LoopKind, MemoryChoices
from tilewright_runtime.tensors import DTYPE_BYTES

_TILE_COUNTS = (2, 3, 4, 6, 7, 8, 12, 14, 16, 24, 32, 48, 64, 128, 256, 512, 1024, 4096)
_WINDOW = 7  # a reducing axis this short may be unrolled whole


def step_choices(size: int, unit: int) -> list[int]:
    """Multiples of `unit` below `size`: those that cut it into even parts, and powers of two."""
    units = ceil_div(size, unit)
    counts = {ceil_div(units, parts) for parts in _TILE_COUNTS} | {
        1 << n for n in range(units.bit_length())
    }
    return sorted(count * unit for count in counts if count < units)


def sample_draft(
    context: NestContext, threads: int, rng: random.Random, temperature: float
) -> Draft:
    """`threads` is 1 for a nest that must not be parallel."""
    tile = context.sample_tile(rng, temperature)
    reducing = list(context.reduced)
    if reducing and rng.random() < 0.4 * temperature:
        rng.shuffle(reducing)
    if tile.vector in reducing:
        reducing.sort(key=lambda axis: axis == tile.vector)
    for axis in reversed(reducing):
        if (
            axis == tile.vector
            or context.sizes[axis] > _WINDOW
            or rng.random() < 0.6 * min(temperature, 1)
        ):
            break
        copies = math.prod(count for _, count in tile.unroll) * context.sizes[axis]
        if copies <= 4 * context.max_copies:
            tile = tile.with_copies(axis, context.sizes[axis])
    draft = Draft(
        tile,
        tuple(_outer_loops(context, tile, threads, rng, temperature)),
        tuple(reducing),
        memory=_memory_choices(context, rng, temperature),
    )
    return with_sampled_packs(draft, context, rng, temperature)


def _memory_choices(context: NestContext, rng: random.Random, temperature: float) -> MemoryChoices:
    def chance(likelihood: float) -> bool:
        return (rng.random() if temperature else 0.5) < likelihood

    row = context.group.write.indices[-1:]
    has_long_rows = len(context.spatial) > 1 and context.sizes[str(row[0])] >= 48
    prefetches = bool(context.prefetch_choices) and chance(0.3)
    return MemoryChoices(
        rolling=context.may_roll and chance(0.7),
        pad_rows=has_long_rows and not context.is_read_flat and chance(0.7),
        prefetch_bytes=rng.choice(context.prefetch_choices) if prefetches else 0,
        stream=context.may_stream and not context.reduced and chance(0.45),
    )


def _outer_loops(
    context: NestContext, tile: Tile, threads: int, rng: random.Random, temperature: float
) -> list[Item]:
    spans = dict(context.sizes)
    loops: list[Item] = []

    def order() -> list[str]:
        axes = [axis for axis in context.spatial if spans[axis] > tile.size(axis)]
        axes.sort(key=lambda axis: axis not in context.group.grains)
        if rng.random() < (0.6 if context.reduced else 0.15) * temperature:
            rng.shuffle(axes)
        if context.is_partly_covered:  # in a small tile, each step of a recurrence covers all of it
            carriers = [dependence.carrier for dependence in context.group.stage.dependences]
            axes.sort(key=lambda axis: axis not in carriers)
        return axes

    def add(axis: str, wanted: float, kind: LoopKind = LoopKind.SERIAL) -> None:
        unit = tile.size(axis) if wanted == tile.size(axis) else context.unit(axis, tile)
        if choices := step_choices(spans[axis], unit):
            spans[axis] = min(choices, key=lambda step: abs(math.log(step / wanted)))
            loops.append(Loop(axis, spans[axis], kind))

    tasks = threads * (2 ** rng.uniform(0, 6) if temperature else 8) if threads > 1 else 0
    for axis in order():
        if tasks > 1 and axis not in context.group.stage.carried_axes:
            size = spans[axis]
            share = math.sqrt(tasks) if rng.random() < 0.25 * temperature else tasks
            add(axis, size / share, LoopKind.PARALLEL)
            tasks /= size / spans[axis]
            tasks = tasks if tasks >= 1.5 or len(loops) == 0 else 1

    # Cache tiles. A reduction is split so that a panel as wide as the tile stays in L1 or L2.
    blocked = [
        axis for axis in order() if rng.random() < (0.3 if context.reduced else 0.2) * temperature
    ]
    cuts = [(axis, tile.size(axis) * 2 ** rng.uniform(1, 5)) for axis in blocked]
    if context.reduced:
        longest = max(context.reduced, key=spans.__getitem__)
        others = math.prod(spans[axis] for axis in context.reduced) / spans[longest]
        row_bytes = DTYPE_BYTES[context.graph.dtype] * max(map(tile.size, spans))
        cache_bytes = rng.choice(
            [context.target.l1_bytes / 2, context.target.l1_bytes * 2, context.target.l2_bytes / 4]
        )
        depth = cache_bytes / row_bytes / others * tile.size(longest)
        if spans[longest] * others / tile.size(longest) > MAX_CHAIN:
            cuts.append((longest, max(1, MAX_CHAIN / 8 / others) * tile.size(longest)))
        elif spans[longest] > 1.5 * depth and rng.random() < 0.5 * temperature:
            cuts.append((longest, depth))
    rng.shuffle(cuts)
    for axis, wanted in cuts:
        add(axis, wanted)
    for axis in order():
        add(axis, tile.size(axis))
    return loops


def with_sampled_packs(
    draft: Draft, context: NestContext, rng: random.Random, temperature: float
) -> Draft:
    """Packs what the vector loop would gather, and sometimes what is merely reused."""
    tile, reads = draft.tile, context.group.stage.reads
    draft = draft.without(*map(PackMark, range(len(reads))))
    for number, read in enumerate(reads):
        if not context.repays_packing(read):
            if context.is_staged(read, tile) and rng.random() < 0.3 * temperature:
                draft = draft.inserted(
                    rng.randint(draft.parallel_count, len(draft.outer)), PackMark(number)
                )
            continue
        slope = context.graph.slope(read, tile.vector) if tile.vector else 0
        is_constant = read.tensor in context.graph.constants
        likelihood = (
            0.97 if slope not in (0, 1) else 0.85 if is_constant else 0.6 if slope else 0.15
        )
        if (rng.random() if temperature else 0.5) > likelihood:
            continue
        if is_constant or rng.random() < 0.25 * temperature:
            draft = replace(draft, root_packs=draft.root_packs | {number})
        else:
            first, last = draft.parallel_count, len(draft.outer)
            draft = draft.inserted(
                rng.randint(first, max(first, last - 1)) if temperature else first, PackMark(number)
            )
    return draft
