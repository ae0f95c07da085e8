"""Keeps 4-bit weights packed, eight to a word, so that a sum unpacks them inside its register tile.

    Y[j] = sum over k:64 of X[k] * (nibble(W[j,k//2], k%2) - 8)   becomes

    Y.nibbles[j,k:8] = word(the eight weights from 8k on)
    Y[j] = sum over k:8, k.field:8 of X[8k + k.field] * signed_nibble(Y.nibbles[j,k], k.field)

Each lane of a vector can then hold a word of another row, and one shift serves all of them.

If rewrites may round, a product of floats saves the shifts as well. Each weight is masked where it lies,
and so is 16**n times too large, which a copy of X makes up for. The zero point and the scale are then
applied to the sum of a whole block.
"""

from collections.abc import Sequence, Set
from dataclasses import replace
from functools import reduce

from tensor_ir.dtypes import is_integer
from tensor_ir.expression import (
    DISPLACED,
    NIBBLE,
    NIBBLES,
    SIGNED_NIBBLE,
    Axis,
    Call,
    Const,
    Expr,
    Read,
    substitute,
    transform,
    variables,
    walk,
)
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph, unused_id
from tensor_ir.index import Index
from tensor_ir.instructions import values
from tensor_ir.instructions.table import NIBBLE_BITS, NIBBLES_PER_WORD
from tensor_ir.instructions.values import Span, span_of
from tensor_ir.rewrites.offsets import splits
from tensor_ir.rewrites.words import Grouping, Words, has_call, is_packed_constant, opened, whole
from tilewright_runtime.sizes import is_ranged

_SIGNED_NIBBLES = Span(-8, 7)
_TOP = NIBBLES_PER_WORD - 1  # this nibble has the word's sign, so it is shifted down after all
_LARGEST_FACTOR = 1 << NIBBLE_BITS * (
    _TOP - 1
)  # by which a weight that stays in place is too large


def pack_nibbles(graph: Graph, chosen: Set[str]) -> Graph:
    """Rewrites each chosen sum whose terms unpack constants along an axis of whole words."""
    if not any(has_call(stage.body, NIBBLE) for stage in graph.stages):
        return graph
    changed = graph.with_replaced_stages(chosen, lambda stage: _with_words(graph, stage))
    return graph if changed.stages == graph.stages else changed.with_stages(changed.stage)


def _with_words(graph: Graph, stage: FlatStage) -> list[FlatStage] | None:
    """Gives the stages that replace a sum, or None if it has no such weights."""
    is_new = not (stage.instruction or f"{stage.name}.nibbles" in graph.stage)
    if stage.reducer != "sum" or stage.region or stage.name in graph.constants or not is_new:
        return None

    def is_unpacking(producer: FlatStage) -> bool:
        body = opened(graph, producer.body, lambda other: other.name in graph.constants)
        return is_packed_constant(graph, body)

    stage = replace(stage, body=opened(graph, stage.body, is_unpacking))
    for axis in reversed(stage.reduced):
        if is_ranged([axis.extent]) or axis.extent % NIBBLES_PER_WORD:
            continue
        if weight := next((n for n in walk(stage.body) if _is_weight(graph, n, axis)), None):
            return _in_place(graph, stage, axis) or _shifted(graph, stage, axis, weight)
    return None


def _is_weight(graph: Graph, node: Expr, axis: Axis) -> bool:
    """Says whether an expression is a 4-bit constant, with or without a sign, that moves along an axis."""
    if not (is_integer(node, graph.dtypes) and is_packed_constant(graph, node)):
        return False
    fits = any(map(span_of(graph, node).is_within, (values.NIBBLES, _SIGNED_NIBBLES)))
    return fits and axis.name in variables(node) and not has_call(node, DISPLACED)


class _Packing:
    """Holds the words of a stage's weights, and the axis `field` that counts the nibbles of one."""

    def __init__(self, graph: Graph, stage: FlatStage, axis: Axis, weight: Expr) -> None:
        self._axis, self._grouping = axis, Grouping(axis, NIBBLES_PER_WORD)
        words = Words(graph, stage, weight, self._grouping)
        self.words, self.word = words.stage(f"{stage.name}.nibbles", range(NIBBLES_PER_WORD))
        self._field = Axis(unused_id(f"{axis.name}.field", stage.extents), NIBBLES_PER_WORD)
        self.field = Index.of(self._field.name)

    def by_fields(self, expr: Expr) -> Expr:
        """Restates an expression of the axis in terms of a word and a field."""
        return substitute(
            expr, {self._axis.name: Index.of(self._axis.name, NIBBLES_PER_WORD) + self.field}
        )

    def summing(self, stage: FlatStage, body: Expr) -> FlatStage:
        """Gives the stage as the sum of a body over words and their fields."""
        others = (axis for axis in stage.reduced if axis != self._axis)
        reduced = (*others, self._grouping.groups, self._field)
        packed = replace(stage, body=body, reduced=reduced).simplified()
        return replace(packed, reduced=tuple(axis for axis in reduced if axis.extent != 1))


def _shifted(graph: Graph, stage: FlatStage, axis: Axis, weight: Expr) -> list[FlatStage]:
    """Unpacks each weight to its own value, which changes no rounding."""
    packing, hole = _Packing(graph, stage, axis, weight), Read("", ())
    function = NIBBLE if span_of(graph, weight).is_within(values.NIBBLES) else SIGNED_NIBBLE
    unpacked = Call(function, (packing.word, whole(packing.field)))
    body = packing.by_fields(transform(stage.body, lambda node: hole if node == weight else node))
    body = transform(body, lambda node: unpacked if node == hole else node)
    return [packing.words, packing.summing(stage, body)]


def _in_place(graph: Graph, stage: FlatStage, axis: Axis) -> list[FlatStage] | None:
    """Masks each weight where it lies, if the terms are products of it, an input and a block's scales."""
    factors = _factors(stage.body)
    scales = [factor for factor in factors if axis.name not in variables(factor)]
    match sorted((f for f in factors if f not in scales), key=lambda f: has_call(f, NIBBLE)):
        case [x, Call(graph.dtype, (weight,))] if graph.may_round and is_packed_constant(
            graph, weight
        ):
            split = next(splits(graph, weight, [axis.name], values.NIBBLES), None)
        case _:
            return None
    if split is None or has_call(x, NIBBLE) or has_call(stage.body, DISPLACED):
        return None
    others = tuple(other for other in stage.reduced if other != axis)
    block = FlatStage(f"{stage.name}.block", stage.axes + others, x, "sum", (axis,))
    packing, places = _Packing(graph, stage, axis, split.narrow), variables(x)
    own = tuple(other for other in block.axes if other.name in places)
    weighted = x * _shrinking(graph, Index.of(axis.name) % NIBBLES_PER_WORD)
    shrunk = FlatStage(f"{stage.name}.shrunk", (*own, axis), weighted)
    term = packing.by_fields(shrunk.write) * Call(graph.dtype, (_masked(packing),))
    stages = [packing.words, shrunk, packing.summing(block, term)]
    body: Expr = block.write
    if split.offset is not None:
        stages.append(FlatStage(f"{stage.name}.total", own, x, "sum", (axis,)))
        body += Call(graph.dtype, (split.offset,)) * stages[-1].write
    reducer = stage.reducer if others else None
    return [
        *stages,
        replace(stage, body=_product([body, *scales]), reducer=reducer, reduced=others),
    ]


def _masked(packing: _Packing) -> Expr:
    """Gives a word with all but one field masked off."""
    place = whole(packing.field % _TOP * -1 + _TOP - 1)
    mask = Call(NIBBLES, (whole(values.NIBBLES.high * _LARGEST_FACTOR), place, whole(-1)))
    return Call(NIBBLES, (packing.word, whole(packing.field // _TOP * _TOP), mask))


def _shrinking(graph: Graph, field: Index) -> Expr:
    """Gives the power of two that makes up for the place of a field in its word."""
    factor = Call(NIBBLES, (whole(_LARGEST_FACTOR), whole(field % _TOP), whole(-1)))
    return Call(graph.dtype, (factor,)) * Const(1 / _LARGEST_FACTOR)


def _factors(expr: Expr) -> list[Expr]:
    if isinstance(expr, Call) and expr.function == "mul":
        return [factor for argument in expr.arguments for factor in _factors(argument)]
    return [expr]


def _product(factors: Sequence[Expr]) -> Expr:
    return reduce(lambda left, right: left * right, factors)
