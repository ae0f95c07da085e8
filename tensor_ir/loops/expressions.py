"""Reads the expressions of a normal form, and proves that every subscript is within its array."""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

from tensor_ir import limits
from tensor_ir.loops import functions
from tensor_ir.loops.affine import Affine, Extreme, Quotient, constant
from tensor_ir.loops.polyhedra import Set
from tensor_ir.loops.scope import Scalar, Scope, View
from tensor_ir.loops.source import CASTS, excerpt
from tensor_ir.loops.statements import NotAffineError, OutOfBoundsError
from tensor_ir.loops.values import (
    Element,
    Index,
    Number,
    Value,
    applied,
    converted,
    fixed_number,
    walk,
    where,
    whole,
)

# An expression gives a number, an array, a dtype's name, or a list for a tuple of those.
Meaning: TypeAlias = "Value | View | str | list[Meaning]"

_MOST_QUOTIENT_CASES = 3  # `(i + 1) % n` is read as its cases, and `i // 2` as it is
_MOST_NODES = 4000  # of one value, in which a power or an extreme repeats its operands


class Expressions:
    """Gives the meaning of expressions at the scope's present place."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.is_conditional = False  # whether the statement has a part that data may skip

    @property
    def _is_guarded(self) -> bool:
        return self.is_conditional or self._scope.predicate is not None

    def meaning(self, node: ast.expr) -> Meaning:
        scope = self._scope
        if isinstance(node, ast.Name) and node.id in scope.bindings:
            binding = scope.bindings[node.id]
            return scope.value_of(binding) if isinstance(binding, Scalar) else binding
        match node:
            case ast.Name() | ast.Attribute() if ast.unparse(node) in CASTS:
                return CASTS[ast.unparse(node)]
            case ast.Name(name):
                raise scope.refusal(f"{name} has no one value here, as after a loop or a branch")
            case ast.Constant(int() | float() as number):
                return functions.number(number)
            case ast.Tuple(items):
                return [self.meaning(item) for item in items]
            case ast.Attribute(owner, "shape" | "size" | "ndim" | "dtype" as attribute):
                return _attribute(self.view(owner), attribute)
            case ast.Subscript():
                return self._subscripted(node)
            case ast.Call(ast.Name("len"), [owner], []) if "len" not in scope.bindings:
                return whole(self.view(owner).shape[0])
        value = self._computed(node)
        if next(itertools.islice(walk(value), _MOST_NODES, None), None):
            raise scope.refusal(f"an expression has more than {_MOST_NODES:,} operations")
        return value

    def _computed(self, node: ast.expr) -> Value:
        match node:
            case ast.BinOp(left, operator, right):
                return functions.binary(operator, self.value(left), self.value(right))
            case ast.UnaryOp(operator, operand):
                return functions.unary(operator, self.value(operand))
            case ast.Compare() | ast.BoolOp():
                return self._logical(node)
            case ast.IfExp(test, if_true, if_false):
                if isinstance(truth := self.truth(test), bool):
                    return self.value(if_true if truth else if_false)
                self.is_conditional = True
                return where(truth, self.value(if_true), self.value(if_false))
            case ast.Call(function, operands, []) if (
                ast.unparse(function) not in self._scope.bindings
            ):
                return functions.called(ast.unparse(function), [*map(self.value, operands)])
        raise self._scope.refusal(f"`{excerpt(node)}` is not supported")

    def value(self, node: ast.expr) -> Value:
        return self.as_value(self.meaning(node), node)

    def as_value(self, meaning: Meaning, node: ast.AST) -> Value:
        if isinstance(meaning, View | str | list):
            raise self._scope.refusal(f"`{excerpt(node)}` is not a single number")
        return meaning

    def view(self, node: ast.expr) -> View:
        if not isinstance(meaning := self.meaning(node), View):
            raise self._scope.refusal(f"`{excerpt(node)}` is not an array")
        return meaning

    def affine(self, node: ast.expr, role: str) -> Affine:
        """Gives a bound or a subscript, which `role` names in a refusal."""
        if isinstance(value := self.value(node), Index):
            return value.affine
        raise self._scope.refusal(
            f"the {role} `{excerpt(node)}` is not affine: it depends on data, or multiplies counters"
        )

    # Conditions.

    def truth(self, node: ast.expr) -> Value | bool:
        """Gives a condition. One on the counters alone is decided, which may split the statement."""
        if (points := self._points_where(node)) is not None:
            return self._scope.decide(points)
        if not isinstance(node, ast.BoolOp):
            value = self.value(node)
            return bool(value.value) if isinstance(value, Number) else converted(value, "bool")
        is_or = isinstance(node.op, ast.Or)
        result: Value | bool = not is_or
        for operand in node.values:
            truth = self.truth(operand)
            if truth is is_or:
                return is_or
            if not isinstance(truth, bool):
                function, self.is_conditional = "or" if is_or else "and", True
                result = (
                    truth
                    if isinstance(result, bool)
                    else applied(function, result, truth, dtype="bool")
                )
        return result

    def _points_where(self, node: ast.expr) -> Set | None:
        """Gives the counters for which a condition holds, or None if it depends on more than those."""
        subscripts = (part for part in ast.walk(node) if isinstance(part, ast.Subscript))
        if any(isinstance(subscript.value, ast.Name) for subscript in subscripts):
            return None  # and its elements are not looked at, since other tests may guard them
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return (
                    None if (inner := self._points_where(operand)) is None else inner.complement()
                )
            case ast.BoolOp(operator, operands):
                parts, is_or = [*map(self._points_where, operands)], isinstance(operator, ast.Or)
            case ast.Compare(left, operators, others):
                values = [self.value(operand) for operand in (left, *others)]
                parts, is_or = [*map(self._compared, operators, values, values[1:])], False
            case _:
                return self._compared(ast.NotEq(), self.value(node), whole(0))
        result = parts[0]
        for part in parts[1:]:
            if result is None or part is None:
                return None
            result = result.union(part) if is_or else result.intersect(part)
        return result

    def _compared(self, operator: ast.cmpop, left: Value, right: Value) -> Set | None:
        if not (isinstance(left, Index) and isinstance(right, Index)):
            return None
        gap, at_least_zero = right.affine - left.affine, self._scope.at_least_zero
        if isinstance(operator, ast.Eq | ast.NotEq):
            equal = at_least_zero(gap, -gap)
            return equal if isinstance(operator, ast.Eq) else equal.complement()
        orders = {ast.Lt: gap - 1, ast.LtE: gap, ast.Gt: -gap - 1, ast.GtE: -gap}
        return at_least_zero(orders[type(operator)]) if type(operator) in orders else None

    def _logical(self, node: ast.Compare | ast.BoolOp) -> Value:
        """Gives a comparison, an `and` or an `or` as a value."""
        if isinstance(node, ast.BoolOp):
            self.is_conditional = True
            *firsts, result = map(self.value, node.values)
            for value in reversed(firsts):
                arms = (value, result) if isinstance(node.op, ast.Or) else (result, value)
                result = where(converted(value, "bool"), *arms)
            return result
        names = {
            ast.Lt: "lt",
            ast.LtE: "le",
            ast.Eq: "eq",
            ast.NotEq: "ne",
            ast.Gt: "lt",
            ast.GtE: "le",
        }
        values = [self.value(operand) for operand in (node.left, *node.comparators)]
        tests = []
        for operator, pair in zip(node.ops, itertools.pairwise(values), strict=True):
            if type(operator) not in names:
                raise self._scope.refusal(f"`{excerpt(node)}` is not supported")
            ordered = pair[::-1] if isinstance(operator, ast.Gt | ast.GtE) else pair
            tests.append(applied(names[type(operator)], *ordered))
        while len(tests) > 1:
            tests.append(applied("and", tests.pop(), tests.pop(), dtype="bool"))
        return tests[0]

    # Subscripts.

    def _subscripted(self, node: ast.Subscript) -> Meaning:
        owner = self.meaning(node.value)
        if isinstance(owner, list):
            place = fixed_number(self.value(node.slice))
            if place is None or not -len(owner) <= place < len(owner):
                raise self._scope.refusal(f"`{excerpt(node)}` is not one of {len(owner)} items")
            return owner[place]
        if not isinstance(owner, View):
            raise self._scope.refusal(f"`{excerpt(node.value)}` is not an array")
        items = list(node.slice.elts) if isinstance(node.slice, ast.Tuple) else [node.slice]
        if len(items) > len(owner.shape):
            raise OutOfBoundsError(
                f"`{excerpt(node)}` has {len(items)} indices for {len(owner.shape)} dimension(s)",
                self._scope.line,
            )
        while items and isinstance(items[-1], ast.Slice) and ast.unparse(items[-1]) == ":":
            items.pop()
        given = (self.affine(item, "index") for item in items)
        inside = (
            self._inside(index, size, node) for index, size in zip(given, owner.shape, strict=False)
        )
        return element_or_view(owner, tuple(inside))

    def _inside(self, index: Affine, size: int, node: ast.expr) -> Affine:
        """Gives a subscript from 0 up to the size. As in Python, a negative one counts from the end."""
        scope, index = self._scope, self._simplified(index)
        least, greatest = scope.range_of(index)
        if least < -size or greatest >= size:
            reached = greatest if greatest >= size else least
            reason = f"`{excerpt(node)}` reaches index {reached} on an axis of size {size}"
            raise (NotAffineError if self._is_guarded else OutOfBoundsError)(reason, scope.line)
        return index if least >= 0 or scope.decide(scope.at_least_zero(index)) else index + size

    def _simplified(self, index: Affine) -> Affine:
        """Takes out extremes and wrap-arounds, by splitting the statement into their cases."""
        scope = self._scope
        for atom in index.atoms():
            if isinstance(atom, Extreme):
                sign = 1 if atom.function == "max" else -1
                for chosen in atom.operands:
                    leads = ((chosen - other) * sign for other in atom.operands)
                    if scope.decide(scope.at_least_zero(*leads)):
                        return self._simplified(index.replaced({atom: chosen}))
            elif isinstance(atom, Quotient):
                least, greatest = scope.range_of(Affine.of(atom))
                if greatest - least < _MOST_QUOTIENT_CASES:
                    scope.decide(scope.at_least_zero(constant(least) - Affine.of(atom)))
                    return self._simplified(index.replaced({atom: constant(least)}))
        return index

    def shape(self, node: ast.expr) -> tuple[int, ...]:
        """Gives the shape of a new array."""
        meaning = self.meaning(node)
        items = meaning if isinstance(meaning, list) else [meaning]
        sizes = [fixed_number(self.as_value(item, node)) for item in items]
        shape = tuple(size for size in sizes if size is not None and size > 0)
        if (
            not 0 < len(shape) == len(sizes) <= limits.RANK
            or math.prod(shape) > limits.TENSOR_BYTES
        ):
            raise self._scope.refusal(
                f"the shape `{excerpt(node)}` is not fixed, or is empty or huge"
            )
        return shape


def element_or_view(owner: View, subscripts: Sequence[Affine]) -> Element | View:
    """Gives what more subscripts select from a view."""
    view = View(owner.array, (*owner.subscripts, *subscripts))
    return view if view.shape else Element(view.array.name, view.subscripts, view.array.dtype)


def _attribute(view: View, name: str) -> Meaning:
    if name == "shape":
        return [whole(size) for size in view.shape]
    if name == "dtype":
        return view.array.dtype
    return whole(math.prod(view.shape) if name == "size" else len(view.shape))
