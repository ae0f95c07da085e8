"""Turns a program's stages into flat ones: typed, with their reductions hoisted and their indices checked."""

import itertools
from collections.abc import Mapping, Sequence

from tensor_ir.dtypes import computed_dtype, is_integer, with_conversions
from tensor_ir.expression import (
    ARG_REDUCTIONS,
    COMBINERS,
    POSITION,
    Axis,
    Call,
    Expr,
    IndexValue,
    Reduce,
    float_number,
    read_at,
    reads,
    substitute,
    transform,
    variables,
    walk,
)
from tensor_ir.flat_stage import FlatStage
from tensor_ir.gathers import is_out_of_range
from tensor_ir.index import Index
from tensor_ir.program import Program, Stage
from tilewright_runtime.sizes import most
from tilewright_runtime.tensors import INTEGER_RANGES, INTEGERS


def fault_stages(stages: Sequence[FlatStage]) -> list[FlatStage]:
    """Gives the stages that check every index from data. The last of them is 1 if any is out of range."""
    checks: list[FlatStage] = []
    for stage in stages:
        by_axes: dict[tuple[Axis, ...], dict[Expr, None]] = {}
        for node in stage.nodes:
            if isinstance(node, Call) and node.function == POSITION:
                used = variables(node)
                axes = tuple(axis for axis in stage.axes + stage.reduced if axis.name in used)
                by_axes.setdefault(axes, {})[is_out_of_range(node)] = None
        for axes, tests in by_axes.items():
            name, body = f"{stage.name}.fault{len(checks)}", _balanced("maximum", list(tests))
            checks.append(FlatStage(name, (), body, "max" if axes else None, axes))
    if len(checks) > 1:
        body = _balanced("maximum", [check.write for check in checks])
        checks.append(FlatStage(f"{stages[-1].name}.fault", (), body))
    return checks


def typed_body(program: Program, stage: Stage, dtypes: dict[str, str]) -> Expr:
    """Gives a stage's body with its conversions of dtype, and adds the stage's own dtype to `dtypes`."""

    # A recurrence is in integers if it would be with integer earlier elements, and has a source of them.
    dtypes[stage.name] = "int32"
    body = with_conversions(stage.body, dtypes, program.shapes, program.dtype)
    has_source = any(dtypes[r.tensor] in INTEGERS and r.tensor != stage.name for r in reads(body))
    has_source |= any(
        (isinstance(node, Call) and node.function in INTEGERS) or _is_arg_reduction(node)
        for node in walk(stage.body)
    )
    dtype = computed_dtype(body, dtypes, program.dtype) if has_source else program.dtype
    if dtype != dtypes[stage.name]:
        dtypes[stage.name] = dtype
        body = with_conversions(stage.body, dtypes, program.shapes, program.dtype)
    if dtype in INTEGERS and any(read.tensor == stage.name for read in reads(body)):
        body = Call(dtype, (body,))  # so that its dtype shows without knowing that of its reads
    return transform(body, lambda node: _written_out(node, stage.name))


def _written_out(node: Expr, stage: str) -> Expr:
    """Writes a reduction that reads `stage` as a balanced tree of its terms; leaves all else alone.

    A reduction over a stage's own elements cannot be hoisted into a stage before it.
    """
    if not isinstance(node, Reduce) or all(read.tensor != stage for read in reads(node)):
        return node
    places = itertools.product(
        *([(a.name, Index((), n)) for n in range(a.extent)] for a in node.axes)
    )
    terms = [substitute(node.body, dict(place)) for place in places]
    return _balanced(COMBINERS[node.kind], terms)


def _balanced(function: str, terms: list[Expr]) -> Expr:
    """Combines the terms two at a time, in a tree that is as shallow as can be."""
    while len(terms) > 1:
        pairs = [Call(function, pair) for pair in zip(terms[::2], terms[1::2], strict=False)]
        terms = [*pairs, *terms[2 * len(pairs) :]]
    return terms[0]


def _is_arg_reduction(expr: Expr) -> bool:
    return isinstance(expr, Reduce) and expr.kind in ARG_REDUCTIONS


class Hoister:
    """Turns one stage of a program into flat stages, with ids like `s0.sum0` for its reductions."""

    def __init__(self, base: str, dtypes: Mapping[str, str]) -> None:
        self._base, self._dtypes = base, dtypes
        self._stages: list[FlatStage] = []
        self._count = 0

    def flatten(self, name: str, axes: tuple[Axis, ...], body: Expr) -> list[FlatStage]:
        """Adds the stage `name` after the reductions inside it, and gives all the stages so far."""
        if isinstance(body, Reduce) and not _is_arg_reduction(body):
            inner = self._hoist(body.body, axes + body.axes)
            self._stages.append(FlatStage(name, axes, inner, body.kind, body.axes))
        else:
            inner = self._hoist(body, axes)
            self._stages.append(FlatStage(name, axes, inner))
        return self._stages

    def _hoist(self, expr: Expr, scope: tuple[Axis, ...]) -> Expr:
        """Gives `expr` with each reduction replaced by a read of a new stage over the axes that it
        uses.
        """
        if isinstance(expr, Call):
            return Call(expr.function, tuple([self._hoist(part, scope) for part in expr.arguments]))
        if not isinstance(expr, Reduce):
            return expr
        used = variables(expr)
        axes = tuple(axis for axis in scope if axis.name in used)
        name = f"{self._base}.{expr.kind}{self._count}"
        self._count += 1
        if _is_arg_reduction(expr):
            return self._first_place(name, axes, expr)
        self.flatten(name, axes, expr)
        return read_at(name, axes)

    def _first_place(self, name: str, axes: tuple[Axis, ...], reduction: Reduce) -> Expr:
        """Adds the two stages of an argmax or an argmin, and gives its value.

            argmax[k](e)   becomes   best = max over k of e
                                     min over k of where(e == best or e != e, k, the last k)

        Both read the same stages for any reductions inside `e`, so `e` has the same bits in both.
        """
        (along,) = reduction.axes
        term = self._hoist(reduction.body, (*axes, along))
        best = FlatStage(f"{name}.best", axes, term, ARG_REDUCTIONS[reduction.kind], (along,))
        is_found = Call("eq", (term, best.write))
        if not is_integer(reduction.body, self._dtypes):  # a NaN is the best, and equals nothing
            is_found = Call("or", (is_found, Call("ne", (term, term))))
        dtype = "int32" if most(along.extent) <= INTEGER_RANGES["int32"][1] else "int64"
        places = IndexValue(Index.of(along.name)), float_number(along.extent - 1)
        place = Call("where", (is_found, *(Call(dtype, (each,)) for each in places)))
        first = FlatStage(name, axes, place, "min", (along,))
        self._stages += [best, first]
        return Call("int64", (first.write,))
