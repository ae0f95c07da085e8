"""Reads a function's normal form into statements with affine domains, for given shapes and dtypes.

The reader walks the function once, as if running it on all counters at a time.

- A condition on the counters splits the domain, and the statement is read for each part.
- A condition on data becomes a value. Both arms are then computed, and `where` picks the results.
- A short loop over a window is written out.
- A loop that swaps two arrays is unrolled twice, so that each name means one array in each statement.

Stored schedules name statements by their order, so a released function must keep its statements.
"""

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tensor_ir import limits
from tensor_ir.loops import functions
from tensor_ir.loops.affine import Affine, constant
from tensor_ir.loops.assignments import Assignments
from tensor_ir.loops.expressions import Expressions, Meaning
from tensor_ir.loops.names import assigned_names, exposed_names, stored_into
from tensor_ir.loops.polyhedra import Set, Solver
from tensor_ir.loops.scope import Binding, CasesError, Scalar, Scope, View
from tensor_ir.loops.source import RANGES, excerpt
from tensor_ir.loops.statements import Array, Body, NotAffineError, Results, SourceLoop
from tensor_ir.loops.temporaries import tidied
from tensor_ir.loops.values import (
    Element,
    Index,
    Value,
    applied,
    common_dtype,
    converted,
    fixed_number,
    where,
)
from tilewright_runtime.tensors import Tensor

_MOST_WINDOW_TRIPS, _MOST_WINDOW_COPIES, _LEAST_TRIPS_AROUND_WINDOW = 5, 27, 256
_MOST_RAW_STATEMENTS = 8 * limits.LOOP_STATEMENTS  # before those that nothing needs are dropped


def read_body(
    function: ast.FunctionDef, tensors: Sequence[Tensor], fixed: Mapping[str, int]
) -> Body:
    """Reads a function whose arguments are these tensors and fixed numbers, or raises NotAffineError."""
    solver = Solver()
    with solver.bounded(NotAffineError):
        return tidied(_Reader(solver).body(function, tensors, fixed))


class _Reader:
    """Reads the control flow, and leaves the rest to `Expressions` and `Assignments`."""

    def __init__(self, solver: Solver) -> None:
        self._scope = Scope(solver, solver.set(limits.LOOP_DEPTH))
        self._expressions = Expressions(self._scope)
        self._assignments = Assignments(self._scope, self._expressions)
        self._results, self._steps = Results(), 0
        self._copies = 1  # of the present statement, from the loops that are being written out
        self._last_in_loop: ast.stmt | None = None

    def body(
        self, function: ast.FunctionDef, tensors: Sequence[Tensor], fixed: Mapping[str, int]
    ) -> Body:
        scope = self._scope
        scope.line = function.lineno
        for tensor in tensors:
            array = Array(tensor.name, tensor.shape, tensor.dtype, tensor.name, is_local=False)
            scope.arrays[array.name] = array
            if array.shape:
                scope.bindings[array.name] = View(array)
            else:
                self._assignments.set_scalar(array.name, Element(array.name, (), array.dtype))
        for name, number in fixed.items():
            self._assignments.set_scalar(name, functions.number(number))
        *others, last = function.body
        self._block(others if isinstance(last, ast.Return) else function.body)
        if isinstance(last, ast.Return):
            scope.line = last.lineno
            self._return(last.value)
        return Body(scope.arrays, tuple(scope.statements), self._results, scope.solver)

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for place, node in enumerate(statements):
            if (
                isinstance(node, ast.If)
                and isinstance(node.body[-1], ast.Continue)
                and self._is_last(statements)
            ):
                rest = [*node.orelse, *statements[place + 1 :]]
                self._statement(ast.copy_location(ast.If(node.test, node.body[:-1], rest), node))
                return
            self._statement(node)

    def _is_last(self, statements: Sequence[ast.stmt]) -> bool:
        """Tells whether a loop's trip ends with these statements, so that `continue` skips only them."""
        return statements[-1] is self._last_in_loop

    def _statement(self, node: ast.stmt) -> None:
        """Reads a statement, or each of its cases."""
        scope = self._scope
        scope.line, self._steps = node.lineno, self._steps + 1
        if self._steps > limits.READING_STEPS or len(scope.statements) > _MOST_RAW_STATEMENTS:
            raise scope.refusal("the function has too many statements, or too many cases of them")
        undo, self._expressions.is_conditional = scope.checkpoint(), False
        try:
            self._one_case(node)
        except CasesError as cases:
            undo()
            self._both_cases(cases.condition, partial(self._statement, node))
        except NotAffineError as error:
            raise (error if error.line else scope.refusal(error.reason)) from None

    def _one_case(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets, value):
                self._assignments.assign(targets, value)
            case ast.AugAssign(target, operator, value):
                self._assignments.update(target, operator, value)
            case ast.For(ast.Name(name), ast.Call(function, bounds, []), body, []) if (
                ast.unparse(function) in RANGES
                and 1 <= len(bounds) <= 3
                and "range" not in self._scope.bindings
            ):
                self._for(name, bounds, body)
            case ast.If(test, body, orelse):
                if isinstance(truth := self._expressions.truth(test), bool):
                    self._block(body if truth else orelse)
                else:
                    self._if_on_data(truth, body, orelse)
            case ast.Assert(test) if self._expressions.truth(test) is not True:
                raise self._scope.refusal("it may raise an error of its own")
            case ast.Assert() | ast.Pass():
                pass
            case _:
                raise self._scope.refusal(f"`{excerpt(node)}` is not supported here")

    # Branches.

    def _both_cases(self, condition: Set, read: Callable[[], None]) -> None:
        """Reads something where a condition holds and where it does not, and then joins the variables."""
        scope = self._scope
        domain, before, ends = scope.domain, scope.bindings, []
        for part in (domain.intersect(condition), domain.subtract(condition)):
            scope.domain, scope.bindings = part.coalesce(), dict(before)
            read()
            ends.append((scope.domain, scope.bindings))
        (_, first), (_, second) = ends
        joined: dict[str, Binding] = {}
        for name, binding in (first | second).items():
            other = first.get(name, binding)
            if (
                isinstance(binding, Scalar)
                and isinstance(other, Scalar)
                and binding.home == other.home
            ):
                joined[name] = wider = Scalar(
                    binding.home, common_dtype(binding.dtype, other.dtype)
                )
                for scope.domain, own in ends:
                    if isinstance(scalar := own.get(name), Scalar) and scalar != wider:
                        scope.assign(wider, converted(scalar.element, wider.dtype))
            elif first.get(name) == second.get(name):
                joined[name] = binding
        scope.domain, scope.bindings = domain, joined

    def _if_on_data(self, truth: Value, body: list[ast.stmt], orelse: list[ast.stmt]) -> None:
        """Reads both arms. Each assigns variables of its own, and afterwards the condition picks."""
        scope, assignments = self._scope, self._assignments
        before, outer, line, homes = scope.bindings, scope.predicate, scope.line, dict(scope.homes)
        condition, ends = assignments.hold(truth, "condition"), []
        for arm in (body, orelse):
            taken = scope.value_of(condition)
            taken = taken if arm is body else applied("not", taken, dtype="bool")
            taken = applied("and", scope.value_of(outer), taken, dtype="bool") if outer else taken
            scope.bindings, scope.predicate = dict(before), assignments.hold(taken, "condition")
            for name in assigned_names(arm):
                old, home = before.get(name), scope.fresh_name(name)
                if isinstance(old, View):
                    raise scope.refusal(f"which array {name} means depends on data")
                if old:
                    assignments.set_scalar(name, scope.value_of(old), home)
                else:
                    scope.homes[name] = home
            self._block(arm)
            ends.append(scope.bindings)
            scope.homes = dict(homes)
        scope.bindings, scope.predicate, scope.line = dict(before), outer, line
        for name in assigned_names([*body, *orelse]):
            values = [
                scope.value_of(own) for end in ends if isinstance(own := end.get(name), Scalar)
            ]
            if len(values) == 2:
                assignments.set_scalar(name, where(scope.value_of(condition), *values))
            elif values and name not in before:
                assignments.set_scalar(name, values[0])
            else:
                scope.bindings.pop(name, None)

    # Loops.

    def _for(self, name: str, bounds: list[ast.expr], body: list[ast.stmt]) -> None:
        scope, given = self._scope, [self._expressions.affine(bound, "bound") for bound in bounds]
        start, stop = given[:2] if len(given) > 1 else (constant(0), given[0])
        step = fixed_number(Index(given[2])) if len(given) > 2 else 1
        if not step:
            raise scope.refusal("a loop's step must be a constant that is not 0")
        if len(scope.loops) == limits.LOOP_DEPTH:
            raise scope.refusal(f"its loops are more than {limits.LOOP_DEPTH} deep")
        trips = fixed_number(Index(-((start - stop) // step)))
        if trips is not None and self._is_window(trips, body):
            self._copies *= trips
            try:
                for trip in range(trips):
                    self._trip(name, start + trip * step, body)
            finally:
                self._copies //= trips
            return
        counter = Affine.of(len(scope.loops))
        sign, undo, line = (1 if step > 0 else -1), scope.checkpoint(), scope.line
        if abs(step) == 1:  # the counter is then the variable itself, or its negative
            inside = scope.at_least_zero(counter - start * sign, stop * sign - counter - 1)
            has_ended = self._loop(name, [counter * sign], inside, body)
        else:
            inside = scope.at_least_zero(counter, (stop - start - counter * step) * sign - 1)
            has_ended = self._loop(name, [start + counter * step], inside, body)
        if has_ended:
            return
        undo()
        scope.line = line
        if trips is not None:
            pairs = scope.at_least_zero(counter, constant(trips // 2 - 1) - counter)
            first = start + counter * (2 * step)
            has_ended = self._loop(name, [first, first + step], pairs, body)
        if trips is None or not has_ended:
            raise NotAffineError("a name means another array on each trip of this loop", line)
        if trips % 2:
            self._trip(name, start + (trips - 1) * step, body)

    def _is_window(self, trips: int, body: list[ast.stmt]) -> bool:
        """Tells whether a loop is a short one inside long ones that only works on scalars, as over a window.

        Written out, such loops become one expression.
        """
        scope, nodes = self._scope, [node for statement in body for node in ast.walk(statement)]
        is_short = 0 < trips <= _MOST_WINDOW_TRIPS and self._copies * trips <= _MOST_WINDOW_COPIES
        if not is_short or any(
            isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(node, ast.Subscript)
            for node in nodes
        ):
            return False
        ranges = (scope.range_of(Affine.of(counter)) for counter in range(len(scope.loops)))
        return math.prod(most - least + 1 for least, most in ranges) >= _LEAST_TRIPS_AROUND_WINDOW

    def _loop(self, name: str, values: list[Affine], inside: Set, body: list[ast.stmt]) -> bool:
        """Reads a loop whose body runs once for each of the variable's `values`.

        It tells whether every array's name means the same at the end of a trip as at its start.
        """
        scope = self._scope
        if scope.domain.is_disjoint(inside):
            return True
        assigned, exposed, line = assigned_names(body), exposed_names(body), scope.line
        if isinstance(counter := scope.bindings.pop(name, None), Scalar):
            scope.homes[name] = counter.home
        while True:
            undo, domain, loops, before = (
                scope.checkpoint(),
                scope.domain,
                scope.loops,
                dict(scope.bindings),
            )
            self._forget_what_changes(assigned, stored_into(body))
            scope.domain = domain.intersect(inside).coalesce()
            scope.loops += (SourceLoop(scope.next_position(), name),)
            for value in values:
                self._trip(name, value, body)
            if not (widened := self._end_trip(before, assigned)):
                break
            undo()
            scope.line = line
            for variable, (old, dtype) in widened.items():
                self._assignments.set_scalar(variable, converted(scope.value_of(old), dtype))
        scope.domain, scope.loops = domain, loops
        scope.forget()
        changed = [n for n in assigned if scope.bindings.get(n) != before.get(n)]
        for variable in (
            name,
            *(n for n in changed if not isinstance(scope.bindings.get(n), Scalar)),
        ):
            scope.bindings.pop(variable, None)
        return not any(variable in exposed and variable in before for variable in changed)

    def _trip(self, name: str, value: Affine, body: list[ast.stmt]) -> None:
        outer, self._last_in_loop = self._last_in_loop, body[-1]
        self._assignments.set_scalar(name, Index(value))
        try:
            self._block(body)
        finally:
            self._last_in_loop = outer

    def _forget_what_changes(self, assigned: list[str], stored: set[str]) -> None:
        """Forgets the definitions that a loop's earlier trips may have made untrue."""
        scope = self._scope
        scalars = [
            b.element.array for n in assigned if isinstance(b := scope.bindings.get(n), Scalar)
        ]
        views = {name: view for name, view in scope.bindings.items() if isinstance(view, View)}
        arrays = [view.array.name for name, view in views.items() if name in stored]
        if stored & set(assigned):  # such a name may come to mean any array
            arrays = [array.name for array in scope.arrays.values() if array.shape]
        scope.forget(of=scalars, reading=[*scalars, *arrays])

    def _end_trip(
        self, before: Mapping[str, Binding], assigned: list[str]
    ) -> dict[str, tuple[Scalar, str]]:
        """Converts scalars back to their dtypes at the start, and gives those that must start wider."""
        scope, widened = self._scope, {}
        for name in assigned:
            old, new = before.get(name), scope.bindings.get(name)
            if isinstance(old, Scalar) and isinstance(new, Scalar) and old != new:
                if (dtype := common_dtype(old.dtype, new.dtype)) != old.dtype:
                    widened[name] = old, dtype
                self._assignments.set_scalar(name, converted(new.element, old.dtype), old.home)
        return widened

    # Results.

    def _return(self, node: ast.expr | None) -> None:
        if node is None or ast.unparse(node) == "None":
            return
        meaning = self._assignments.evaluated(node, "result")
        items = meaning if isinstance(meaning, list) else [meaning]
        names = tuple(self._result(item, node) for item in items)
        self._results = Results(names, isinstance(meaning, list))

    def _result(self, meaning: Meaning, node: ast.expr) -> str:
        """Gives the name of the array that holds one result."""
        scope = self._scope
        if isinstance(meaning, View) and not meaning.subscripts:
            name = meaning.array.name
        else:
            name = self._assignments.hold(
                self._expressions.as_value(meaning, node), "result"
            ).element.array
        scope.arrays[name] = replace(scope.arrays[name], is_local=False)
        return name
