"""The moves on one CPU nest. Each lists all the variants of a draft that differ in one respect.

A move takes part in the search once it is entered in `mutators.MOVES`.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from search_space.cpu.context import NestContext
from search_space.cpu.draft import Draft, PackMark
from search_space.cpu.sampling import step_choices
from search_space.cpu.tiles import FEWEST_LANES
from tensor_ir.schedule import Loop, LoopKind

_OTHER_TILES = 8  # from the top of the ranking
_REDUCTION_COPIES = (1, 2, 4, 8)  # besides the whole axis
_MOST_REDUCTION_COPIES = 16
_REDUCTION_CODE_GROWTH = (
    8  # times a tile's usual limit, since these copies share their accumulators
)
_NEARBY_STEPS = 3  # on each side of a loop's present step
_NEW_STEPS = 4  # about so many, spread over all that a new loop could have


def _loops(draft: Draft) -> list[tuple[int, Loop]]:
    return [(position, item) for position, item in enumerate(draft.outer) if isinstance(item, Loop)]


def _is_innermost(draft: Draft, position: int, axis: str) -> bool:
    return all(loop.axis != axis for at, loop in _loops(draft) if at > position)


def _replaced(draft: Draft, position: int, *items: Loop) -> Draft:
    return replace(draft, outer=draft.outer[:position] + items + draft.outer[position + 1 :])


def resize_tile(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Changes the copies along one axis of the register tile, its shape, or the width of its vectors."""
    tile = draft.tile
    tiles = []
    for axis in context.spatial + [a for a in context.reduced if a == tile.vector]:
        now = tile.copies(axis)
        tiles += [
            tile.with_copies(axis, n) for n in sorted({now - 1, now + 1, now * 2, now // 2} - {0})
        ]
    for more, fewer in itertools.permutations(context.spatial, 2):  # the same size, another shape
        if tile.copies(fewer) > 1:
            points, grown = tile.copies(more) * tile.copies(fewer), tile.copies(more) + 1
            tiles.append(tile.with_copies(more, grown).with_copies(fewer, max(1, points // grown)))
            tiles.append(tile.with_copies(more, points).with_copies(fewer, 1))
    if tile.vector:
        widest = context.target.lanes(context.graph.lane_dtype)
        tiles += [
            replace(tile, lanes=n)
            for n in (tile.lanes // 2, tile.lanes * 2)
            if FEWEST_LANES <= n <= widest
        ]
    for changed in tiles:
        held = [n for axis, n in changed.unroll if axis in context.spatial or axis == tile.vector]
        if math.prod(held) <= context.max_copies:
            yield replace(draft, tile=changed)


def other_tile(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Takes one of the best register tiles along the same vector axis."""
    for ranking in context.ranked_tiles:
        if ranking[0].tile.vector == draft.tile.vector:
            yield from (replace(draft, tile=tile) for _, tile in ranking[:_OTHER_TILES])


def unroll_reduction(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Unrolls a reducing axis a few times, or whole."""
    for axis in context.unrollable:
        others = math.prod(n for unrolled, n in draft.tile.unroll if unrolled != axis)
        most = min(_MOST_REDUCTION_COPIES, _REDUCTION_CODE_GROWTH * context.max_copies // others)
        for copies in sorted({*_REDUCTION_COPIES, context.sizes[axis]}):
            if axis != draft.tile.vector and copies <= most:
                yield replace(draft, tile=draft.tile.with_copies(axis, copies))


def reorder_reduction(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Makes another reducing axis the innermost."""
    order = list(dict.fromkeys([*draft.reducing, *context.reduced]))
    for axis in order[:-1]:
        yield replace(draft, reducing=(*(other for other in order if other != axis), axis))


def resize_step(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Gives one outer loop a slightly smaller or larger step."""
    for position, loop in _loops(draft):
        choices = step_choices(context.sizes[loop.axis], context.unit(loop.axis, draft.tile))
        smaller = [step for step in choices if step < loop.step]
        larger = [step for step in choices if step > loop.step]
        is_last = loop.axis not in context.reduced and _is_innermost(draft, position, loop.axis)
        for step in smaller[-_NEARBY_STEPS:] + larger[:_NEARBY_STEPS]:
            resized = _replaced(draft, position, loop._replace(step=step))
            if not is_last:
                yield resized
            elif step > loop.step:  # a new innermost loop then walks the tiles
                yield resized.inserted(len(draft.outer), Loop(loop.axis, loop.step))


def add_level(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Tiles one axis once more, with a new outer loop."""
    for axis in context.spatial + context.reduced:
        own = [(position, loop) for position, loop in _loops(draft) if loop.axis == axis]
        above = own[:-1] if axis in context.spatial else own
        span = above[-1][1].step if above else context.sizes[axis]
        first = max(draft.parallel_count, above[-1][0] + 1 if above else 0)
        last = own[-1][0] if len(own) > len(above) else len(draft.outer)
        choices = step_choices(span, draft.tile.size(axis))
        if axis in context.spatial:  # its innermost loop has the smallest step already
            choices = choices[1:]
        for step in choices[:: -max(1, len(choices) // _NEW_STEPS)]:
            for position in sorted({first, (first + last) // 2}) if first <= last else ():
                yield draft.inserted(position, Loop(axis, step))


def remove_level(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Removes an outer loop, unless it is the one that walks the register tiles."""
    for position, loop in _loops(draft):
        if loop.axis in context.reduced or not _is_innermost(draft, position, loop.axis):
            yield _replaced(draft, position)


def reorder(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Swaps two neighbours among the outer loops, which also moves packs and producers by one loop."""
    for position, (first, second) in enumerate(itertools.pairwise(draft.outer)):
        if isinstance(first, Loop) and isinstance(second, Loop):
            if first.axis == second.axis:
                continue
            first, second = first._replace(kind=second.kind), second._replace(kind=first.kind)
        outer = (*draft.outer[:position], second, first, *draft.outer[position + 2 :])
        yield replace(draft, outer=outer)


def move_producers(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Moves all producers to another loop at once, since none can go deeper than its readers."""
    marks = draft.producers
    bare = draft.without(*marks)
    for position in range(bare.parallel_count, len(bare.outer) + 1) if marks else ():
        yield bare.inserted(position, *marks)


def toggle_parallel(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Makes a spatial loop parallel, or serial again."""
    for position, loop in _loops(draft):
        if loop.axis in context.spatial:
            kind = LoopKind.SERIAL if loop.kind is LoopKind.PARALLEL else LoopKind.PARALLEL
            yield _replaced(draft, position, loop._replace(kind=kind))


def move_pack(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Drops one operand's pack, or puts it at any loop."""
    for number, read in enumerate(context.group.stage.reads):
        bare = draft.without(PackMark(number))
        yield bare
        if context.repays_packing(read) or context.is_read_across(read, draft.tile):
            yield replace(bare, root_packs=bare.root_packs | {number})
            if read.tensor not in context.graph.constants:
                for position in range(bare.parallel_count, len(bare.outer) + 1):
                    yield bare.inserted(position, PackMark(number))


def change_memory(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Changes one memory choice: prefetching, streaming stores, padded rows or a rolling buffer."""
    memory = draft.memory
    changes = [memory._replace(prefetch_bytes=ahead) for ahead in (0, *context.prefetch_choices)]
    if context.may_stream:
        changes.append(memory._replace(stream=not memory.stream))
    if context.group.write.tensor not in context.graph.output_names:
        changes.append(memory._replace(pad_rows=not memory.pad_rows))
    if context.may_roll:
        changes.append(memory._replace(rolling=not memory.rolling))
    yield from (replace(draft, memory=change) for change in changes if change != memory)
