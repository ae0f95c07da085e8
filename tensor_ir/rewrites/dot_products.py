"""Makes a sum of narrow products use one of a CPU's instructions for dot products.

    Y[i,j] = sum over k:64 of (X[i,k] - z) * W[k,j]   becomes, with X of uint8 and W of int8,

    Y.words0[i,k:16] = word(X[i,4k], ..., X[i,4k+3])     Y.words1[k:16,j] = likewise of W
    Y.dots[i,j] = sum over k:16 of vpdpbusd(Y.words0[i,k], Y.words1[k,j])
    Y.total1[j] = sum over k:64 of W[k,j]
    Y[i,j] = Y.dots[i,j] + -z * Y.total1[j]

To the rest of the compiler the result is a plain product of 32-bit elements, with a shorter sum. Integer
results are the same for every input. Stages of constants, like the last two of W, are made in bind.
"""

import itertools
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tensor_ir.errors import VariableSizeError
from tensor_ir.expression import (
    DISPLACED,
    NIBBLES,
    Axis,
    Call,
    Expr,
    Read,
    reads,
    substitute,
    variables,
)
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph, unused_id
from tensor_ir.index import Index
from tensor_ir.instructions import values
from tensor_ir.instructions.matching import can_accumulate, factors_of, takes
from tensor_ir.instructions.table import NIBBLE_BITS, NIBBLES_PER_WORD, Instruction
from tensor_ir.rewrites.offsets import Split, only_shifts, splits
from tensor_ir.rewrites.words import (
    Grouping,
    Words,
    has_call,
    is_constant,
    is_packed_constant,
    opened,
    whole,
)
from tilewright_runtime.sizes import is_ranged

_LEAST_FILL = 0.6  # the share of an instruction's products that must be of real elements


class _Operand(NamedTuple):
    """One operand of the instruction, with the factor that it comes from."""

    factor: Expr
    split: Split
    is_constant: bool
    is_nibbles: bool  # then a word holds eight of its elements


def dot_products(instruction: Instruction, graph: Graph, chosen: Set[str]) -> Graph:
    """Rewrites each chosen sum that the instruction can compute exactly as it is written."""

    def replacement(stage: FlatStage) -> list[FlatStage] | None:
        with suppress(VariableSizeError):
            return _with_dots(graph, stage, instruction)
        return None

    changed = graph.with_replaced_stages(chosen, replacement)
    return graph if changed.stages == graph.stages else changed.with_stages(changed.stage)


def _with_dots(graph: Graph, stage: FlatStage, instruction: Instruction) -> list[FlatStage] | None:
    """Gives the stages that replace a sum, or None if the instruction does not suit it."""
    is_suited = factors_of(stage) and can_accumulate(graph, stage, instruction)
    if not is_suited or stage.region or stage.name in graph.constants:
        return None
    if has_call(stage.body, DISPLACED) or f"{stage.name}.words0" in graph.stage:
        return None
    factors = [
        opened(graph, factor, lambda s: s.name in graph.constants or only_shifts(s))
        for factor in factors_of(stage)
    ]
    operands = min(_operands(graph, stage, instruction, factors), key=_run_time_work, default=None)
    if operands is None:
        return None
    has_nibbles = any(operand.is_nibbles for operand in operands)
    size = NIBBLES_PER_WORD if has_nibbles else instruction.depth
    if (grouping := _grouping(graph, stage, operands, size)) is None:
        return None
    *words, dots = _dots(graph, stage, instruction, operands, grouping)
    return [*words, *_corrected(graph, stage, dots, operands)]


def _operands(
    graph: Graph, stage: FlatStage, instruction: Instruction, factors: Sequence[Expr]
) -> Iterator[tuple[_Operand, ...]]:
    """Yields each way to make the instruction's two operands of the factors."""
    reduced = {axis.name for axis in stage.reduced}

    def forms(factor: Expr, dtype: str) -> Iterator[_Operand]:
        is_fixed, found = is_constant(graph, factor), [Split(factor)]
        is_nibbles = instruction.accumulator == "int32" and is_packed_constant(graph, factor)
        if is_nibbles:
            found = list(splits(graph, factor, reduced, values.NIBBLES))
            found = found if instruction.depth == instruction.per_word else []
        elif instruction.accumulator == "int32":
            found = list(splits(graph, factor, reduced, values.Span.of_dtype(dtype)))
        return (_Operand(factor, split, is_fixed, is_nibbles) for split in found)

    for ordered in itertools.permutations(factors):
        for pair in itertools.product(*map(forms, ordered, instruction.operands)):
            if takes(graph, instruction, [operand.split.narrow for operand in pair]):
                yield pair


def _run_time_work(operands: Sequence[_Operand]) -> tuple[int, int]:
    """Counts the totals that offsets need on each call, and then all offsets."""
    pairs = zip(operands, reversed(operands), strict=True)
    summed = [other for own, other in pairs if own.split.offset is not None]
    return sum(not other.is_constant for other in summed), len(summed)


def _grouping(
    graph: Graph, stage: FlatStage, operands: Sequence[_Operand], size: int
) -> Grouping | None:
    """Chooses the reduced axis that fills groups best, and among those one that runs along memory."""
    narrow = [operand.split.narrow for operand in operands]
    changing = [r for o in operands if not o.is_constant for r in reads(o.split.narrow)]

    def merit(grouping: Grouping) -> tuple[float, bool, int]:
        axis = grouping.axis
        is_contiguous = any(graph.slope(read, axis.name) == 1 for read in changing)
        return axis.extent / (grouping.groups.extent * size), is_contiguous, axis.extent

    shared = (a for a in stage.reduced if all(a.name in variables(part) for part in narrow))
    best = max(
        (Grouping(a, size) for a in shared if not is_ranged([a.extent])), key=merit, default=None
    )
    return best if best and merit(best)[0] >= _LEAST_FILL else None


def _dots(
    graph: Graph,
    stage: FlatStage,
    instruction: Instruction,
    operands: Sequence[_Operand],
    grouping: Grouping,
) -> list[FlatStage]:
    """Gives the stages of words, and then the sum of the instruction over them."""
    along, per_word = grouping.axis.name, instruction.per_word
    # A word of nibbles feeds the instruction several times, once for each value of this axis.
    field = Axis(unused_id(f"{along}.field", stage.extents), grouping.size // instruction.depth)
    stages, arguments = list[FlatStage](), list[Expr]()
    has_slid = instruction.accumulator != "int32"  # a NaN past the end would outlive a zero
    for operand in operands:
        may_slide = not (has_slid or operand.is_constant)
        words = Words(graph, stage, operand.split.narrow, grouping, may_slide)
        has_slid |= words.slides
        for first in range(0, instruction.depth, per_word):
            name = f"{stage.name}.words{len(stages)}"
            if operand.is_nibbles:
                order = [
                    n % field.extent * per_word + n // field.extent for n in range(grouping.size)
                ]
                own, read = words.stage(name, order)
                arguments.append(_unpacked(read, field, per_word))
            else:
                own, read = words.stage(name, range(first, first + per_word), field.extent)
                place = Index.of(along, field.extent) + Index.of(field.name)
                arguments.append(substitute(read, {along: place}) if field.extent > 1 else read)
            stages.append(own)
    others = (axis for axis in stage.reduced if axis.name != along)
    reduced = (*others, grouping.groups, *([field] if field.extent > 1 else []))
    dots = replace(
        stage, body=Call(instruction.name, tuple(arguments)), reduced=reduced
    ).simplified()
    kept = tuple(axis for axis in reduced if axis.extent != 1)
    return [*stages, replace(dots, reduced=kept, reducer=stage.reducer if kept else None)]


def _unpacked(word: Read, field: Axis, per_word: int) -> Expr:
    """Gives the word of `per_word` elements that one field of a word of nibbles stands for."""
    part_bits = NIBBLE_BITS * NIBBLES_PER_WORD // per_word
    mask = sum(int(values.NIBBLES.high) << part_bits * part for part in range(per_word))
    return Call(NIBBLES, (word, whole(Index.of(field.name)), whole(mask)))


def _corrected(
    graph: Graph, stage: FlatStage, dots: FlatStage, operands: Sequence[_Operand]
) -> list[FlatStage]:
    """Puts the offsets back: the sum of `(a + p) * (b + q)` is `sum(a*b) + p*sum(b) + q*sum(a + p)`."""
    first, second = sorted(operands, key=lambda operand: operand.is_constant)
    terms = [(first.split.offset, second.split.narrow), (second.split.offset, first.factor)]
    if all(offset is None for offset, _ in terms):
        return [dots]
    stages = [replace(dots, name=unused_id(f"{stage.name}.dots", graph.stage))]
    body: Expr = stages[0].write
    for number, (offset, term) in enumerate(terms):
        if offset is not None:
            axes = tuple(axis for axis in stage.axes if axis.name in variables(term))
            name = unused_id(f"{stage.name}.total{number}", graph.stage)
            stages.append(FlatStage(name, axes, term, "sum", stage.reduced))
            body += offset * stages[-1].write
    return [*stages, FlatStage(stage.name, stage.axes, body)]
