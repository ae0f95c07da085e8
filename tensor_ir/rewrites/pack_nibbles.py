"""Keeps 4-bit weights packed, eight to a word, so that a sum unpacks them inside its register tile.

    Y[j] = sum over k:64 of X[k] * (nibble(W[j,k//2], k%2) - 8)   becomes

    Y.nibbles[j,k:8] = word(the eight weights from 8k on)
    Y[j] = sum over k:8, k.field:8 of X[8k + k.field] * signed_nibble(Y.nibbles[j,k], k.field)

Each lane of a vector can then hold a word of another row, and one shift serves all of them.
"""

from collections.abc import Set
from dataclasses import replace

from tensor_ir.dtypes import is_integer
from tensor_ir.expression import (
    DISPLACED,
    NIBBLE,
    SIGNED_NIBBLE,
    Axis,
    Call,
    Expr,
    Read,
    substitute,
    transform,
    variables,
    walk,
)
from tensor_ir.graph import FlatStage, Graph, unused_id
from tensor_ir.index import Index
from tensor_ir.instructions.table import NIBBLES_PER_WORD
from tensor_ir.instructions.values import NIBBLES, Span, span_of
from tensor_ir.rewrites.words import Grouping, Words, has_call, is_packed_constant, opened, whole
from tilewright_runtime.sizes import is_ranged

_SIGNED_NIBBLES = Span(-8, 7)


def pack_nibbles(graph: Graph, chosen: Set[str]) -> Graph:
    """Rewrites each chosen sum whose terms unpack constants along an axis of whole words."""
    if not any(has_call(stage.body, NIBBLE) for stage in graph.stages):
        return graph
    changed = graph.with_replaced_stages(chosen, lambda stage: _with_words(graph, stage))
    return graph if changed.stages == graph.stages else changed.with_stages(changed.stage)


def _with_words(graph: Graph, stage: FlatStage) -> list[FlatStage] | None:
    name = f"{stage.name}.nibbles"
    if stage.reducer != "sum" or stage.inner_axes or stage.name in graph.constants:
        return None
    if name in graph.stage or f"{stage.name.removesuffix('.dots')}.words0" in graph.stage:
        return None

    def is_unpacking(producer: FlatStage) -> bool:
        body = opened(graph, producer.body, lambda other: other.name in graph.constants)
        return is_packed_constant(graph, body)

    body = opened(graph, stage.body, is_unpacking)
    axes = [
        a for a in stage.reduced if not is_ranged([a.extent]) and a.extent % NIBBLES_PER_WORD == 0
    ]
    found = ((node, axis) for axis in reversed(axes) for node in walk(body))
    weight, axis = next((pair for pair in found if _is_weight(graph, *pair)), (None, None))
    if weight is None or axis is None:
        return None
    grouping = Grouping(axis, NIBBLES_PER_WORD)
    words, read = Words(graph, stage, weight, grouping).stage(name, range(NIBBLES_PER_WORD))
    field, hole = (
        Axis(unused_id(f"{axis.name}.field", stage.extents), grouping.size),
        Read(name, ()),
    )
    function = NIBBLE if span_of(graph, weight).is_within(NIBBLES) else SIGNED_NIBBLE
    unpacked = Call(function, (read, whole(Index.of(field.name))))
    body = transform(body, lambda node: hole if node == weight else node)
    body = substitute(body, {axis.name: Index.of(axis.name, grouping.size) + Index.of(field.name)})
    body = transform(body, lambda node: unpacked if node == hole else node)
    reduced = (*(other for other in stage.reduced if other != axis), grouping.groups, field)
    packed = replace(stage, body=body, reduced=reduced).simplified()
    return [words, replace(packed, reduced=tuple(a for a in reduced if a.extent != 1))]


def _is_weight(graph: Graph, node: Expr, axis: Axis) -> bool:
    """Says whether an expression is a 4-bit constant, with or without a sign, that moves along an axis."""
    if not (is_integer(node, graph.dtypes) and is_packed_constant(graph, node)):
        return False
    fits = any(map(span_of(graph, node).is_within, (NIBBLES, _SIGNED_NIBBLES)))
    return fits and axis.name in variables(node) and not has_call(node, DISPLACED)
