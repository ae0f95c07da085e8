"""Turns program text into stages, accepting only the nodes of the language."""

import ast
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensor_ir import limits
from tensor_ir.dependence import dependences
from tensor_ir.errors import alternatives
from tensor_ir.expression import (
    ARG_REDUCTIONS,
    BINARY_FUNCTIONS,
    CASTS,
    REDUCTIONS,
    UNARY_FUNCTIONS,
    Call,
    Const,
    DataIndex,
    Expr,
    Gather,
    IndexTest,
    IndexValue,
    Read,
    Reduce,
    count_of,
    extents_of,
    reads,
)
from tensor_ir.index import Index
from tensor_ir.language.expansion import Expansion, Size
from tensor_ir.language.folding import folded_call, is_finite_constant
from tensor_ir.language.indices import (
    Shapes,
    as_index,
    bind_axes,
    parse_index,
    reach,
    subscripts,
    tensor_elements,
)
from tensor_ir.language.source import TYPED, Line, TextLimits, split_lines
from tensor_ir.program import Stage
from tilewright_runtime.sizes import capacities, is_ranged, least, most
from tilewright_runtime.sizing import Condition

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_COMPARISONS = {
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "lt", ast.GtE: "le", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip
_NAMED_NUMBERS = {"inf": math.inf, "pi": math.pi}
_REDUCTIONS = (*REDUCTIONS, *ARG_REDUCTIONS)
_ARITIES = dict.fromkeys(UNARY_FUNCTIONS, 1) | dict.fromkeys(BINARY_FUNCTIONS, 2)
_ARITIES |= {"where": 3, "pad": 2, "clamp": 1, "cast": 2}


class Listing(NamedTuple):
    """A listing is a program's checked stages, with the line of text that spells each."""

    lines: tuple[str, ...]
    stages: list[Stage]
    conditions: Sequence[Condition] = ()  # on the dims, under which all reads stay in their tensors


def parse_program(
    program: object,
    input_shapes: Shapes,
    dims: Mapping[str, int] | None = None,
    bounds: TextLimits = TYPED,
) -> Listing:
    """Parses a string or a list of lines. Raises WorkloadError, which points at the fault."""
    shapes, expansion = dict(input_shapes), Expansion(bounds.operations)
    lines, stages = split_lines(program, bounds.characters, dims or {}), []
    conditions: list[Condition] = []
    for line in lines:
        stage = _parse_stage(line, line.assignment(bounds.nesting), shapes, expansion, conditions)
        shapes[stage.name] = stage.shape
        stages.append(stage)
    return Listing(tuple(line.text for line in lines), stages, conditions)


def _parse_stage(
    line: Line,
    assignment: ast.Assign,
    shapes: Shapes,
    expansion: Expansion,
    conditions: list[Condition],
) -> Stage:
    """Parses `name[axes] = body`. `shapes` has the inputs and the earlier stages."""
    left, right = assignment.targets[0], assignment.value
    name = left.value if isinstance(left, ast.Subscript) else left
    if not isinstance(name, ast.Name):
        raise line.error(left, "the left side is a name with its axes, like C[i,j]")
    if name.id in shapes or name.id in line.dims:
        raise line.error(name, f"{name.id} is already defined; give this stage a new name")
    rank = len(subscripts(left)) if isinstance(left, ast.Subscript) else 0
    _check_tensors(line, name.id, rank, right, shapes)
    axes = bind_axes(line, left, right, shapes, {}) if isinstance(left, ast.Subscript) else ()
    if len(axes) > limits.RANK:
        raise line.error(left, f"{name.id} has rank {len(axes)}; the limit is {limits.RANK}")
    stage = Stage(name.id, axes, Const(0))
    if not (isinstance(right, ast.Call) and isinstance(right.func, ast.Subscript)):
        expansion.add(line, left, stages=1)  # a stage that is one reduction is counted as that
    return replace(
        stage,
        body=_Scope(line, stage, shapes, extents_of(axes), expansion, conditions).value(right),
    )


def _check_tensors(line: Line, stage: str, rank: int, body: ast.expr, shapes: Shapes) -> None:
    """Finds unknown tensors and wrong ranks first, as they would surface as unknown extents."""
    for node in tensor_elements(body):
        if not isinstance(node.value, ast.Name):
            raise line.error(node, "only a tensor can be indexed; write A[i,j], not A[i][j]")
        name, count = node.value.id, len(subscripts(node))
        if name == stage:
            if count != rank:
                raise line.error(node, f"{name} takes {rank} indices, not {count}")
            continue
        if name not in shapes:
            raise line.error(
                node,
                f"{name} is neither an input nor an earlier stage; {alternatives(name, shapes)}",
            )
        if count != len(shapes[name]):
            shape = list(shapes[name])
            raise line.error(
                node, f"{name} has shape {shape}, so it takes {len(shape)} indices, not {count}"
            )


@dataclass(frozen=True)
class _Scope:
    """Parses expressions at a place where `axes` are bound."""

    line: Line
    stage: Stage  # the one being parsed, which `shapes` does not have
    shapes: Shapes
    axes: Mapping[str, int]
    expansion: Expansion
    conditions: list[Condition]  # the program's so far

    def value(self, node: ast.expr) -> Expr:
        """Parses an expression that stands for a number."""
        index = as_index(self.line, node, self.axes)
        self.expansion.add(self.line, node, index.size if index and index.terms else 1)
        if index is not None:
            return IndexValue(index) if index.terms else Const(float(index.offset))
        match node:
            case ast.Constant(int() | float() as number) if not isinstance(number, bool):
                if abs(number) > sys.float_info.max:
                    raise self.line.error(node, "this number is too large; write inf for infinity")
                return Const(float(number))
            case ast.Name(name):
                return self._name(node, name)
            case ast.Subscript():
                return self._element(node)
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.value(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return self._apply(node, "neg", self.value(operand))
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                function, first, second = (
                    _OPERATORS[type(operator)],
                    self.value(left),
                    self.value(right),
                )
                if function == "pow" and not is_finite_constant(second):
                    raise self.line.error(
                        right, "the exponent must be a finite constant; write exp(b * log(a))"
                    )
                return self._apply(node, function, first, second)
            case ast.BinOp(op=ast.FloorDiv() | ast.Mod()):
                raise self.line.error(
                    node, "// and % take an index and a constant; on values write floor(a / b)"
                )
            case ast.Call(func=ast.Subscript() as binder):
                return self._reduction(node, binder)
            case ast.Call(func=ast.Name(name)):
                return self._call(node, name)
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp(op=ast.Not()) | ast.IfExp():
                raise self.line.error(node, "a condition belongs in where(condition, a, b)")
        raise self.line.error(
            node,
            "not part of the language: use tensors, numbers, + - * / **, functions, reductions",
        )

    def _name(self, node: ast.expr, name: str) -> Expr:
        """Parses a bare name that is no axis: a scalar tensor, `inf` or `pi`."""
        if self.shapes.get(name) == ():
            return Read(name, ())
        if name in _NAMED_NUMBERS:
            return Const(_NAMED_NUMBERS[name])
        if name in self.shapes:
            shape = list(self.shapes[name])
            raise self.line.error(node, f"{name} has shape {shape}; index it, like {name}[i]")
        known = [*self.axes, *self.shapes, *self.line.dims, *_NAMED_NUMBERS]
        raise self.line.error(node, f"unknown name {name}; {alternatives(name, known)}")

    def _element(self, node: ast.Subscript) -> Expr:
        """Parses `A[i,j]`, or the gather `A[ids[i],j]`."""
        read = self._read(node, bordered=False)
        taken = []
        for dimension, part in enumerate(subscripts(node)):
            if self._is_data(part):
                before = self.expansion.size
                value = self.value(part)
                # The stage that checks the index's range holds two more copies of it.
                self.expansion.add(self.line, part, 2 * self.expansion.since(before).operations, 1)
                taken.append(DataIndex(dimension, self.shapes[read.tensor][dimension], value))
        return Gather(read, tuple(taken)).as_call() if taken else read

    def _is_data(self, index: ast.expr) -> bool:
        """Says whether an index depends on a tensor's values."""
        if as_index(self.line, index, self.axes) is not None:
            return False
        return any(
            isinstance(node, ast.Subscript)
            or (isinstance(node, ast.Name) and self.shapes.get(node.id) == ())
            for node in ast.walk(index)
        )

    def _read(self, node: ast.expr, bordered: bool) -> Read:
        """Parses `A[i,j]`. Unless it is `bordered` by pad or clamp, it must stay inside its tensor.

        An index that depends on a tensor's values is given as 0.
        """
        if not (isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name)):
            raise self.line.error(node, "pad and clamp take one read, like pad(A[i-1], 0)")
        name = node.value.id
        indices = []
        for part, extent in zip(
            subscripts(node), self.shapes.get(name, self.stage.shape), strict=True
        ):
            if self._is_data(part):
                if bordered or name == self.stage.name:
                    raise self.line.error(
                        part,
                        "an index cannot depend on a tensor's values under pad or clamp, "
                        "or in a stage's read of itself",
                    )
                indices.append(Index())
                continue
            index = parse_index(self.line, part, self.axes)
            self.expansion.add(self.line, part, max(index.size, 1))
            if not bordered and not index.within(extent, self.axes):
                low, high = reach(self.line, part, index, self.axes, self.expansion)
                if least(low) < 0 <= most(low):
                    self.conditions.append(Condition(0, low, f"{name} is read before its start"))
                if least(high - extent) < 0 <= most(high - extent):
                    self.conditions.append(Condition(high + 1, extent, f"{name} is too short"))
                if most(low) < 0 or least(high - extent) >= 0:
                    raise self.line.error(
                        part,
                        f"this index runs from {low} to {high}, but {name} has 0 to {extent - 1} "
                        f"here; state a smaller extent, or use pad({name}[...], 0) or clamp(...)",
                    )
            indices.append(index)
        read = Read(name, tuple(indices))
        extents = dict(zip(self.axes, capacities(self.axes.values()), strict=True))
        for dependence in dependences(self.stage.name, self.stage.axes, [read], extents):
            if dependence.carrier is None:
                raise self.line.error(
                    node,
                    f"{name} may only read its own earlier elements, like pad({name}[t-1], 0); "
                    f"this is at distance {dependence}",
                )
        return read

    def _reduction(self, node: ast.Call, binder: ast.Subscript) -> Expr:
        """Parses `sum[k](...)`, of which `binder` is the part `sum[k]`."""
        kind = getattr(binder.value, "id", "this")
        if kind not in _REDUCTIONS:
            raise self.line.error(
                node, f"{kind} is no reduction; {alternatives(kind, _REDUCTIONS)}"
            )
        if len(node.args) != 1 or node.keywords or not subscripts(binder):
            raise self.line.error(node, f"{kind} takes axes and one expression: {kind}[k](A[k])")
        axes = bind_axes(self.line, binder, node.args[0], self.shapes, self.axes)
        if empty := [axis.name for axis in axes if least(axis.extent) < 1]:
            raise self.line.error(binder, f"{empty[0]} may have no elements; start its range at 1")
        inner = replace(self, axes={**self.axes, **extents_of(axes)})
        self.expansion.add(self.line, node, stages=1)
        before = self.expansion.size
        body = inner.value(node.args[0])
        is_recurrent = any(read.tensor == self.stage.name for read in reads(body))
        if kind in ARG_REDUCTIONS:
            if len(axes) > 1 or is_recurrent:
                raise self.line.error(node, f"{kind} takes one axis, and cannot read its own stage")
            self.expansion.add(self.line, node, stages=1)  # it becomes two reductions
        elif is_recurrent:
            self._count_written_out(node, count_of(axes), self.expansion.since(before))
        return Reduce(kind, axes, body)

    def _count_written_out(self, node: ast.Call, count: int, term: Size) -> None:
        """Counts the other terms of a reduction that reads its own stage, and what joins them."""
        terms = count * math.prod(list(self.axes.values())[len(self.stage.axes) :])
        if is_ranged([terms]):
            raise self.line.error(node, "a reduction that reads its own stage needs a fixed extent")
        if terms > limits.RECURRENT_TERMS:
            raise self.line.error(
                node,
                f"this reduces {terms} of its own stage's elements; the limit is {limits.RECURRENT_TERMS}",
            )
        others = count - 1
        self.expansion.add(self.line, node, others * (term.operations + 1), others * term.stages)

    def _call(self, node: ast.Call, name: str) -> Expr:
        """Parses a function, or one of the forms that look like one: cast, where, clamp and pad."""
        if name in _REDUCTIONS:
            pairwise = f", or {name}imum(a, b) for two values" if name in ("max", "min") else ""
            raise self.line.error(node, f"{name} needs its axes: {name}[k](...){pairwise}")
        if name not in _ARITIES:
            raise self.line.error(node, f"unknown function {name}; {alternatives(name, _ARITIES)}")
        if len(node.args) != _ARITIES[name] or node.keywords:
            raise self.line.error(node, f"{name} takes {_ARITIES[name]} positional argument(s)")
        first, *rest = node.args
        if name == "cast":
            if (dtype := getattr(rest[0], "id", "this")) not in CASTS:
                raise self.line.error(rest[0], f"{dtype} is no dtype; {alternatives(dtype, CASTS)}")
            return Call(dtype, (self.value(first),))
        if name == "where":
            return Call(name, (self._condition(first), *map(self.value, rest)))
        if name == "clamp":
            read = self._read(first, bordered=True)
            if read.tensor == self.stage.name:
                raise self.line.error(
                    node, "at the border this would read the element itself; use pad"
                )
            return replace(read, border="clamp")
        if name == "pad":
            fill = self.value(rest[0])
            if not isinstance(fill, Const):
                raise self.line.error(rest[0], "pad fills with a constant, such as 0 or -inf")
            return replace(self._read(first, bordered=True), border="pad", fill=fill.value)
        return self._apply(node, name, *map(self.value, node.args))

    def _condition(self, node: ast.expr) -> Expr:
        """Parses the first argument of `where`: comparisons, joined by `and`, `or` and `not`."""
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return Call("not", (self._condition(operand),))
            case ast.BoolOp(operator, values):
                joint = "and" if isinstance(operator, ast.And) else "or"
                parts = [self._condition(value) for value in values]
            case ast.Compare(left, operators, rights) if set(map(type, operators)) <= set(
                _COMPARISONS
            ):
                joint = "and"
                parts = self._comparisons([left, *rights], operators)
            case _:
                raise self.line.error(node, "expected a comparison, like j <= i or X[i] > 0")
        result = parts[0]
        for part in parts[1:]:
            result = Call(joint, (result, part))
        return result

    def _comparisons(self, operands: list[ast.expr], operators: list[ast.cmpop]) -> list[Expr]:
        """Gives the links of `a < x < b`. An operand in the middle is parsed once, for both of them."""
        values = {}
        for operand in operands:
            before = self.expansion.size
            values[operand] = self.value(operand)
            is_in_middle = operand is not operands[0] and operand is not operands[-1]
            if is_in_middle:
                self.expansion.repeat_operand(self.line, operand, self.expansion.since(before))
        links: list[Expr] = []
        for left, operator, right in zip(operands, operators, operands[1:], strict=False):
            sides = (right, left) if isinstance(operator, ast.Gt | ast.GtE) else (left, right)
            comparison = _COMPARISONS[type(operator)]
            first, second = (as_index(self.line, side, self.axes) for side in sides)
            if first is not None and second is not None:
                links.append(IndexTest(comparison, first - second))
            else:
                links.append(Call(comparison, (values[sides[0]], values[sides[1]])))
            self.expansion.add(self.line, right, operations=1)
        return links

    def _apply(self, node: ast.expr, function: str, *arguments: Expr) -> Expr:
        """Gives the call with constants folded, and refuses a constant that comes out as NaN."""
        result = folded_call(function, arguments)
        if isinstance(result, Const) and math.isnan(result.value):
            raise self.line.error(node, "this constant is not a number")
        return result
