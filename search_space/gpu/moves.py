"""The moves on one GPU nest. Each lists all the variants of a draft that differ in one respect.

A move takes part in the search once it is entered in `mutators.MOVES`.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from search_space.gpu.context import NestContext
from search_space.gpu.factors import WHOLE, Draft, Factors
from tensor_ir.schedule import Pack

_PADS = (0, 1, 4, 8, 16)
_BUFFERS = (1, 2, 3, 4)


def _slots(draft: Draft, context: NestContext) -> Iterator[tuple[str, str, int]]:
    """Lists each factor that may change, with its axis, role and value."""
    for axis, factors in draft.factors.items():
        for role, count in zip(Factors._fields, factors, strict=True):
            is_fixed = count == WHOLE or (role == "width" and axis in draft.matrix)
            is_idle = (role == "threads" and draft.matrix) or (
                role == "group" and not context.sides
            )
            if context.sizes[axis] > 1 and not (is_fixed or is_idle):
                yield axis, role, count


def resize(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Doubles or halves one factor, or changes it by one."""
    for axis, role, count in _slots(draft, context):
        counts = {count * 2, count // 2}
        if role in ("repeats", "rounds", "warps") and count > 1:  # odd counts suit odd sizes
            counts |= {count - 1, count + 1}
        for changed in sorted(counts - {0}):
            if changed < count or draft.factors[axis].tile < context.sizes[axis]:
                yield draft.with_factors(axis, **{role: changed})


def trade(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Moves a factor of two to another role on its axis, or to another axis in its role."""
    for giver, taker in itertools.permutations(_slots(draft, context), 2):
        is_related = giver[0] == taker[0] or giver[1] == taker[1]
        if is_related and giver[2] % 2 == 0 and "group" not in (giver[1], taker[1]):
            halved = draft.with_factors(giver[0], **{giver[1]: giver[2] // 2})
            yield halved.with_factors(taker[0], **{taker[1]: taker[2] * 2})


def change_buffers(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Changes how many copies of each panel take turns, and so how far ahead they are fetched."""
    for buffers in _BUFFERS if draft.packs else ():
        yield replace(draft, packs=tuple(pack._replace(buffers=buffers) for pack in draft.packs))


def change_pack(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Adds or drops one operand's pack, or changes its padding, its swizzle or its fastest axis."""
    packs = {pack.read: pack for pack in draft.packs}
    for number, read in enumerate(context.group.stage.reads):
        others = [pack for pack in draft.packs if pack.read != number]
        axes = [axis for axis in read.variables() if context.sizes[axis] > 1]
        variants: list[list[Pack]] = []
        if pack := packs.get(number):
            variants = [[], [pack._replace(pad=0, swizzle=True)]]
            variants += [[pack._replace(pad=pad, swizzle=False)] for pad in _PADS]
            variants += [[pack._replace(along=axis)] for axis in axes]
        elif axes and (context.reduced or context.contiguous(number) not in context.spatial[-1:]):
            variants = [[Pack(number, 0, pad=0 if context.reduced else 1)]]
        yield from (replace(draft, packs=tuple(sorted(others + variant))) for variant in variants)


def reorder_threads(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Lays neighbouring threads along another axis."""
    for axis, factors in list(draft.factors.items())[:-1]:
        if factors.threads * factors.warps > 1:
            others = {other: f for other, f in draft.factors.items() if other != axis}
            yield replace(draft, factors=others | {axis: factors})


def pad_rows(draft: Draft, context: NestContext) -> Iterator[Draft]:
    """Pads the rows of the nest's own buffer, or stops padding them."""
    if len(context.spatial) > 1 and context.group.write.tensor not in context.graph.output_names:
        yield replace(draft, pad_rows=not draft.pad_rows)
