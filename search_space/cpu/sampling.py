"""Draws one nest's draft: a register tile, and then the loops and packs around it.

Every chance that is multiplied by the temperature is zero for the rules' first choice.
"""

import math
import random
from dataclasses import replace

from search_space.cpu.context import NestContext
from search_space.cpu.draft import Draft, Item, PackMark, Tile
from search_space.filters import MAX_CHAIN
from tensor_ir.expression import Read
from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import Loop, LoopKind, MemoryChoices
from tensor_ir.targets.cpu import CACHE_LINE_BYTES
from tilewright_runtime.tensors import DTYPE_BYTES

_TILE_COUNTS = (2, 3, 4, 6, 7, 8, 12, 14, 16, 24, 32, 48, 64, 128, 256, 512, 1024, 4096)

_SHUFFLE_REDUCTION_CHANCE = 0.4
_WINDOW = 7  # a reducing axis this short, like a filter's, may be unrolled whole
_KEEP_WINDOW_LOOP_CHANCE = 0.6
_WINDOW_COPIES = (
    4  # times a tile's usual limit; a window's copies need no accumulators of their own
)

_PREFETCH_CHANCE, _ROLLING_CHANCE, _PAD_ROWS_CHANCE, _STREAM_CHANCE = 0.3, 0.7, 0.7, 0.45
_SHORTEST_PADDED_ROW = 48  # elements

# A nest with a reduction reuses data, so its order and its cache tiles matter more.
_SHUFFLE_CHANCE, _SHUFFLE_CHANCE_WITH_REDUCTION = 0.15, 0.6
_CACHE_TILE_CHANCE, _CACHE_TILE_CHANCE_WITH_REDUCTION = 0.2, 0.3
_CACHE_TILE_EXPONENTS = (1, 5)  # a cache tile is 2 to 32 register tiles long
_USUAL_ITERATIONS = 8  # of the parallel loops, for each thread
_ITERATION_EXPONENTS = (0, 6)  # when it is warm, 1 to 64 instead
_SHARE_AXES_CHANCE = 0.25  # that an axis leaves some of the parallel iterations to the next
_LEAST_WORTHWHILE_SPLIT = 1.5  # no loop is added to cut something into fewer parts than this
_SPLIT_REDUCTION_CHANCE = 0.5
_CHAIN_MARGIN = 8  # a sum that must be split is cut this much shorter than the limit

# How likely a reused operand is to be packed, by how the vector loop reads it.
_PACK_GATHERED, _PACK_CONSTANT, _PACK_CONTIGUOUS, _PACK_BROADCAST = 0.97, 0.85, 0.6, 0.15
_PACK_SCATTERED_BROADCAST = 0.7  # one that takes each step's elements from another cache line
_PACK_TO_TRANSPOSE_CHANCE = 0.3
_PACK_AT_ROOT_CHANCE = 0.25


def step_choices(size: int, unit: int) -> list[int]:
    """Lists the multiples of `unit` below `size` that cut it into even parts or are powers of two."""
    units = ceil_div(size, unit)
    even = {ceil_div(units, parts) for parts in _TILE_COUNTS}
    powers = {1 << n for n in range(units.bit_length())}
    return sorted(count * unit for count in even | powers if count < units)


def sample_draft(
    context: NestContext, threads: int, rng: random.Random, temperature: float
) -> Draft:
    """Draws a whole nest. `threads` is 1 for one that must not be parallel."""
    tile = context.sample_tile(rng, temperature)
    reducing = list(context.reduced)
    if reducing and rng.random() < _SHUFFLE_REDUCTION_CHANCE * temperature:
        rng.shuffle(reducing)
    reducing.sort(key=lambda axis: axis == tile.vector)
    tile = _with_unrolled_window(tile, reducing, context, rng, temperature)
    outer = _OuterLoops(context, tile, rng, temperature).drawn(threads)
    draft = Draft(tile, outer, tuple(reducing), memory=_memory_choices(context, rng, temperature))
    return with_sampled_packs(draft, context, rng, temperature)


def _with_unrolled_window(
    tile: Tile, reducing: list[str], context: NestContext, rng: random.Random, temperature: float
) -> Tile:
    """Unrolls the innermost reducing axes whole, for as long as they are short."""
    for axis in reversed(reducing):
        if axis == tile.vector or context.sizes[axis] > _WINDOW or axis not in context.unrollable:
            break
        if rng.random() < _KEEP_WINDOW_LOOP_CHANCE * temperature:
            break
        copies = math.prod(count for _, count in tile.unroll) * context.sizes[axis]
        if copies <= _WINDOW_COPIES * context.max_copies:
            tile = tile.with_copies(axis, context.sizes[axis])
    return tile


def _happens(chance: float, rng: random.Random, temperature: float) -> bool:
    """Draws an event. At temperature 0 it happens if it is more likely than not."""
    return (rng.random() if temperature else 0.5) < chance


def _memory_choices(context: NestContext, rng: random.Random, temperature: float) -> MemoryChoices:
    def happens(chance: float) -> bool:
        return _happens(chance, rng, temperature)

    has_long_rows = (
        len(context.spatial) > 1
        and context.sizes[context.group.written_axes[-1]] >= _SHORTEST_PADDED_ROW
    )
    prefetches = bool(context.prefetch_choices) and happens(_PREFETCH_CHANCE)
    return MemoryChoices(
        rolling=context.may_roll and happens(_ROLLING_CHANCE),
        pad_rows=has_long_rows and not context.is_read_flat and happens(_PAD_ROWS_CHANCE),
        prefetch_bytes=rng.choice(context.prefetch_choices) if prefetches else 0,
        stream=context.may_stream and not context.reduced and happens(_STREAM_CHANCE),
    )


class _OuterLoops:
    """Draws the loops outside a register tile: parallel ones, cache tiles, and those that walk the tiles."""

    def __init__(
        self, context: NestContext, tile: Tile, rng: random.Random, temperature: float
    ) -> None:
        self._context, self._tile, self._rng, self._temperature = context, tile, rng, temperature
        self._spans = dict(context.sizes)  # what is left to cover inside the loops so far
        self._loops: list[Item] = []

    def drawn(self, threads: int) -> tuple[Item, ...]:
        self._add_parallel_loops(threads)
        cuts = self._cache_tiles() + self._reduction_cuts()
        self._rng.shuffle(cuts)
        for axis, step in cuts:
            self._add(axis, step)
        for axis in self._axis_order():
            self._add(axis, self._tile.size(axis))
        return tuple(self._loops)

    def _strays(self, chance: float) -> bool:
        return self._rng.random() < chance * self._temperature

    def _axis_order(self) -> list[str]:
        """Draws an order of the spatial axes that still need a loop, outermost first."""
        context = self._context
        axes = [axis for axis in context.spatial if self._spans[axis] > self._tile.size(axis)]
        axes.sort(key=lambda axis: axis not in context.group.grains)
        if self._strays(_SHUFFLE_CHANCE_WITH_REDUCTION if context.reduced else _SHUFFLE_CHANCE):
            self._rng.shuffle(axes)
        if context.is_partly_covered:  # in a small tile, each step of a recurrence covers all of it
            carriers = [dependence.carrier for dependence in context.group.stage.dependences]
            axes.sort(key=lambda axis: axis not in carriers)
        return axes

    def _add(self, axis: str, wanted_step: float, kind: LoopKind = LoopKind.SERIAL) -> None:
        """Adds a loop with the usual step that is nearest to the wanted one, if there is any."""
        tile_size = self._tile.size(axis)
        unit = tile_size if wanted_step == tile_size else self._context.unit(axis, self._tile)
        if choices := step_choices(self._spans[axis], unit):
            self._spans[axis] = min(choices, key=lambda step: abs(math.log(step / wanted_step)))
            self._loops.append(Loop(axis, self._spans[axis], kind))

    def _add_parallel_loops(self, threads: int) -> None:
        """Cuts axes until there are enough iterations for the threads to share evenly."""
        wanted = 0.0  # by how many times the number of iterations should still grow
        if threads > 1 and self._temperature:
            wanted = threads * 2 ** self._rng.uniform(*_ITERATION_EXPONENTS)
        elif threads > 1:
            wanted = threads * _USUAL_ITERATIONS
        for axis in self._axis_order():
            if wanted > 1 and axis not in self._context.group.stage.carried_axes:
                size = self._spans[axis]
                parts = math.sqrt(wanted) if self._strays(_SHARE_AXES_CHANCE) else wanted
                self._add(axis, size / parts, LoopKind.PARALLEL)
                wanted /= size / self._spans[axis]
                if self._loops and wanted < _LEAST_WORTHWHILE_SPLIT:
                    break

    def _cache_tiles(self) -> list[tuple[str, float]]:
        """Draws some spatial axes, each with the step of a further loop."""
        chance = _CACHE_TILE_CHANCE_WITH_REDUCTION if self._context.reduced else _CACHE_TILE_CHANCE
        axes = [axis for axis in self._axis_order() if self._strays(chance)]
        return [
            (a, self._tile.size(a) * 2 ** self._rng.uniform(*_CACHE_TILE_EXPONENTS)) for a in axes
        ]

    def _reduction_cuts(self) -> list[tuple[str, float]]:
        """May split the longest reduced axis, for accuracy or so that a panel stays in L1 or L2."""
        context, spans, tile = self._context, self._spans, self._tile
        if not context.reduced:
            return []
        inner = context.group.stage.inner_axes
        longest = max(
            (axis for axis in context.reduced if axis not in inner), key=spans.__getitem__
        )
        other_terms = math.prod(spans[axis] for axis in context.reduced) / spans[longest]
        row_bytes = DTYPE_BYTES[context.graph.dtype] * max(map(tile.size, spans))
        l1_bytes, l2_bytes = context.target.l1_bytes, context.target.l2_bytes
        panel_bytes = self._rng.choice([l1_bytes / 2, l1_bytes * 2, l2_bytes / 4])
        step = panel_bytes / row_bytes / other_terms * tile.size(longest)
        if spans[longest] * other_terms / tile.size(longest) > MAX_CHAIN:
            return [(longest, max(1, MAX_CHAIN / _CHAIN_MARGIN / other_terms) * tile.size(longest))]
        if spans[longest] > _LEAST_WORTHWHILE_SPLIT * step and self._strays(
            _SPLIT_REDUCTION_CHANCE
        ):
            return [(longest, step)]
        return []


def with_sampled_packs(
    draft: Draft, context: NestContext, rng: random.Random, temperature: float
) -> Draft:
    """Draws a draft's packs anew: what the vector loop would gather, and sometimes what is merely reused."""
    tile, reads = draft.tile, context.group.stage.reads
    draft = draft.without(*map(PackMark, range(len(reads))))
    for number, read in enumerate(reads):
        first, last = draft.parallel_count, len(draft.outer)
        if not context.repays_packing(read):
            if (
                context.is_read_across(read, tile)
                and rng.random() < _PACK_TO_TRANSPOSE_CHANCE * temperature
            ):
                draft = draft.inserted(rng.randint(first, last), PackMark(number))
        elif _happens(_packing_chance(read, tile, context), rng, temperature):
            if (
                read.tensor in context.graph.constants
                or rng.random() < _PACK_AT_ROOT_CHANCE * temperature
            ):
                draft = replace(draft, root_packs=draft.root_packs | {number})
            else:
                position = rng.randint(first, max(first, last - 1)) if temperature else first
                draft = draft.inserted(position, PackMark(number))
    return draft


def _packing_chance(read: Read, tile: Tile, context: NestContext) -> float:
    slope = context.graph.slope(read, tile.vector) if tile.vector else 0
    if slope not in (0, 1):
        return _PACK_GATHERED
    if read.tensor in context.graph.constants:
        return _PACK_CONSTANT
    if slope:
        return _PACK_CONTIGUOUS
    line = CACHE_LINE_BYTES / DTYPE_BYTES[context.graph.dtypes[read.tensor]]  # elements
    slopes = (context.graph.slope(read, axis) for axis in context.reduced)
    is_scattered = all(abs(own) >= line for own in slopes if own)
    return _PACK_SCATTERED_BROADCAST if is_scattered else _PACK_BROADCAST
