"""Small changes to one nest's draft. Each move lists all of its variants."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from search_space.cpu.draft import Draft, PackMark
from search_space.cpu.sampling import step_choices
from search_space.cpu.tiles import NestContext
from tensor_ir.schedule import Loop, LoopKind


def _loops(draft: Draft) -> list[tuple[int, Loop]]:
    return [(position, item) for position, item in enumerate(draft.outer) if isinstance(item, Loop)]


def _is_innermost(draft: Draft, position: int, axis: str) -> bool:
    return all(loop.axis != axis for at, loop in _loops(draft) if at > position)


def _replaced(draft: Draft, position: int, *items: Loop) -> Draft:
    return replace(draft, outer=draft.outer[:position] + items + draft.outer[position + 1 :])


def resize_tile(draft: Draft, context: NestContext) -> Iterator[Draft]:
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
        widest = context.target.lanes(context.graph.dtype)
        tiles += [
            replace(tile, lanes=n) for n in (tile.lanes // 2, tile.lanes * 2) if 4 <= n <= widest
        ]
    for changed in tiles:
        held = [n for axis, n in changed.unroll if axis in context.spatial or axis == tile.vector]
        if math.prod(held) <= context.max_copies:
            yield replace(draft, tile=changed)


def other_tile(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """One of the best tiles along the same vector axis."""
    for ranking in context.ranked_tiles:
        if ranking[0][1].vector == draft.tile.vector:
            yield from (replace(draft, tile=tile) for _, tile in ranking[:8])


def unroll_reduction(draft: Draft, context: NestContext) -> Iterator[Draft]:
    for axis in context.reduced:
        others = math.prod(n for unrolled, n in draft.tile.unroll if unrolled != axis)
        for copies in sorted({1, 2, 4, 8, context.sizes[axis]}):
            if (
                axis != draft.tile.vector
                and copies <= 16
                and others * copies <= 8 * context.max_copies
            ):
                yield replace(draft, tile=draft.tile.with_copies(axis, copies))


def reorder_reduction(draft: Draft, context: NestContext) -> Iterator[Draft]:
    order = list(dict.fromkeys([*draft.reducing, *context.reduced]))
    for axis in order[:-1]:
        yield replace(draft, reducing=(*(other for other in order if other != axis), axis))


def resize_step(draft: Draft, context: NestContext) -> Iterator[Draft]:
    for position, loop in _loops(draft):
        choices = step_choices(context.sizes[loop.axis], context.unit(loop.axis, draft.tile))
        smaller = [step for step in choices if step < loop.step]
        larger = [step for step in choices if step > loop.step]
        is_last = loop.axis not in context.reduced and _is_innermost(draft, position, loop.axis)
        for step in smaller[-3:] + larger[:3]:
            resized = _replaced(draft, position, loop._replace(step=step))
            if not is_last:
                yield resized
            elif step > loop.step:  # a new innermost loop then walks the tiles
                yield resized.inserted(len(draft.outer), Loop(loop.axis, loop.step))


def add_level(draft: Draft, context: NestContext) -> Iterator[Draft]:
    for axis in context.spatial + context.reduced:
        own = [(position, loop) for position, loop in _loops(draft) if loop.axis == axis]
        above = own[:-1] if axis in context.spatial else own
        span = above[-1][1].step if above else context.sizes[axis]
        first = max(draft.parallel_count, above[-1][0] + 1 if above else 0)
        last = own[-1][0] if len(own) > len(above) else len(draft.outer)
        choices = step_choices(span, draft.tile.size(axis))[axis in context.spatial :]
        for step in choices[:: -max(1, len(choices) // 4)]:
            for position in sorted({first, (first + last) // 2}) if first <= last else ():
                yield draft.inserted(position, Loop(axis, step))


def remove_level(draft: Draft, context: NestContext) -> Iterator[Draft]:
    for position, loop in _loops(draft):
        if loop.axis in context.reduced or not _is_innermost(draft, position, loop.axis):
            yield _replaced(draft, position)


def reorder(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Swaps neighbours, which also moves packs and placed stages by one loop."""
    for position, (first, second) in enumerate(itertools.pairwise(draft.outer)):
        if isinstance(first, Loop) and isinstance(second, Loop):
            if first.axis == second.axis:
                continue
            first, second = first._replace(kind=second.kind), second._replace(kind=first.kind)
        outer = (*draft.outer[:position], second, first, *draft.outer[position + 2 :])
        yield replace(draft, outer=outer)


def move_producers(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """All placed stages at once, since a producer cannot go deeper than its readers."""
    marks = draft.producers
    bare = draft.without(*marks)
    for position in range(bare.parallel_count, len(bare.outer) + 1) if marks else ():
        yield bare.inserted(position, *marks)


def toggle_parallel(draft: Draft, context: NestContext) -> Iterator[Draft]:
    for position, loop in _loops(draft):
        if loop.axis in context.spatial:
            kind = LoopKind.SERIAL if loop.kind is LoopKind.PARALLEL else LoopKind.PARALLEL
            yield _replaced(draft, position, loop._replace(kind=kind))


def move_pack(draft: Draft, context: NestContext) -> Iterator[Draft]:
    for number, read in enumerate(context.group.stage.reads):
        bare = draft.without(PackMark(number))
        yield bare
        if context.repays_packing(read) or context.is_staged(read, draft.tile):
            yield replace(bare, root_packs=bare.root_packs | {number})
            if read.tensor not in context.graph.constants:
                for position in range(bare.parallel_count, len(bare.outer) + 1):
                    yield bare.inserted(position, PackMark(number))


def change_memory(draft: Draft, context: NestContext) -> Iterator[Draft]:
    memory = draft.memory
    changes = [memory._replace(prefetch_bytes=ahead) for ahead in (0, *context.prefetch_choices)]
    if context.may_stream:
        changes.append(memory._replace(stream=not memory.stream))
    if context.group.write.tensor not in context.graph.output_names:
        changes.append(memory._replace(pad_rows=not memory.pad_rows))
    if context.may_roll:
        changes.append(memory._replace(rolling=not memory.rolling))
    yield from (replace(draft, memory=change) for change in changes if change != memory)
