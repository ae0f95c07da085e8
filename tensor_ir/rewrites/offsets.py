"""Splits an integer factor into a part that an instruction can take, and an offset such as a zero point."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from tensor_ir.expression import Call, Expr, variables
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.instructions.values import Span, span_of
from tensor_ir.rewrites.words import whole

_PLAIN_FUNCTIONS = frozenset(("add", "sub", "int32", "where", "and"))


class Split(NamedTuple):
    """A split is a factor written as `narrow + offset`. The offset is the same for all terms of a sum."""

    narrow: Expr
    offset: Expr | None = None


def only_shifts(stage: FlatStage) -> bool:
    """Says whether a stage does no more than copy, pad and add, so that a zero point may hide in it."""
    return all(node.function in _PLAIN_FUNCTIONS for node in stage.nodes if isinstance(node, Call))


def splits(graph: Graph, factor: Expr, reduced: Collection[str], room: Span) -> Iterator[Split]:
    """Yields the splits whose narrow part stays within `room`, the simplest first."""
    forms = [Split(factor), *filter(None, [_without_offset(factor, reduced)])]
    spans = [span_of(graph, form.narrow) for form in forms]
    yield from (form for form, span in zip(forms, spans, strict=True) if span.is_within(room))
    for (narrow, offset), span in zip(forms, spans, strict=True):
        if not span.is_within(room) and span.high - span.low <= room.high - room.low:
            shift = whole(span.low - room.low)
            yield Split(narrow - shift, shift if offset is None else offset + shift)


def _without_offset(factor: Expr, reduced: Collection[str]) -> Split | None:
    """Takes off what a factor adds or subtracts alike in all terms. Padding then holds the zero point."""

    def is_steady(expr: Expr) -> bool:
        return not any(name in reduced for name in variables(expr))

    match factor:
        case Call("sub", (value, zero)) if is_steady(zero):
            return Split(value, -zero)
        case Call("add", (value, offset)) | Call("add", (offset, value)) if is_steady(offset):
            return Split(value, offset)
        case Call("where", (inside, value, fill)) if fill == whole(0):
            if (split := _without_offset(value, reduced)) and split.offset is not None:
                is_negated = isinstance(split.offset, Call) and split.offset.function == "neg"
                zero = split.offset.arguments[0] if is_negated else -split.offset  # type: ignore[union-attr]
                return Split(Call("where", (inside, split.narrow, zero)), split.offset)
    return None
