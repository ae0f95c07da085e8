"""Evaluates a program in float64, a chunk at a time, with an error bound for every element."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from measure.reference.bounded import EXACT, Arithmetic, Bounded, Sums
from measure.reference.functions import EXTREMES, FIRST_PLACES, FUNCTIONS, factors
from measure.reference.grids import (
    Array,
    Grid,
    Selection,
    gather_on,
    halves,
    index_on,
    points,
    read_on,
    whole,
)
from measure.reference.recurrence import linear_step, solve_linear, stepped_axes
from tensor_ir.expression import (
    NIBBLE,
    Call,
    Const,
    Expr,
    Gather,
    IndexTest,
    IndexValue,
    Read,
    Reduce,
    reads,
    variables,
    walk,
)
from tensor_ir.graph import build_graph
from tensor_ir.instructions.values import HALVES
from tensor_ir.program import Program, Stage
from tensor_ir.rewrites import WINOGRAD, rewrite_choices
from tilewright_runtime.tensors import INTEGERS

# A linear recurrence `a * earlier + b` is evaluated at this value to find `a`. It is so large that
# adding `b` hardly disturbs the product.
_PROBE = 2.0**40
_DOUBTFUL_INDEX = 0.25  # an integer with a smaller error cannot be another one in a kernel
_CHUNK_POINTS = 1 << 16  # small enough that temporaries stay in cache
_REDUCTION_POINTS = 1 << 21  # large enough for BLAS


class Held(NamedTuple):
    """The values of a tensor that have been computed, and their `positions` along each dimension."""

    values: Bounded
    positions: tuple[Selection, ...]


def evaluate(
    program: Program,
    inputs: Mapping[str, Array],
    grids: Mapping[str, Grid] | None = None,
    integral: bool = False,
    tensor_cores: bool = False,
) -> dict[str, Held]:
    """Computes a program's outputs, at the positions in `grids` or else whole.

    `integral` promises that the inputs are whole numbers. With `tensor_cores`, the bounds allow
    sums of products to truncate as they accumulate.
    """
    calls = {
        node.function for s in program.stages for node in walk(s.body) if isinstance(node, Call)
    }
    has_integers = not set(INTEGERS).isdisjoint(
        [*calls, *(tensor.dtype for tensor in program.inputs)]
    )
    choices = rewrite_choices(build_graph(program), WINOGRAD)
    arithmetic = Arithmetic(
        program.dtype,
        worst_case_sums=integral,
        has_integers=has_integers,
        tf32=program.numerics.tf32,
        winograd=len(choices) > 1,
        nibbles=NIBBLE in calls and program.numerics.rewrites,
        tensor_cores=tensor_cores,
        weights_dtype=_rounded_weights(program) if tensor_cores else None,
    )
    evaluator = _Evaluator(program, arithmetic)
    for name, array in inputs.items():
        evaluator.held[name] = Held(
            Bounded(array, EXACT, integral or array.dtype.name in INTEGERS),
            tuple(map(range, array.shape)),
        )
    last_reader = {read.tensor: stage for stage in program.stages for read in reads(stage.body)}
    outputs = [tensor.name for tensor in program.outputs]
    with np.errstate(all="ignore"):
        for stage in program.stages:
            evaluator.compute(stage, grids[stage.name] if grids else whole(stage.axes))
            for name, reader in last_reader.items():
                if reader is stage and name not in outputs:
                    del evaluator.held[name]
    return {name: evaluator.held[name] for name in outputs}


def _rounded_weights(program: Program) -> str | None:
    """Gives the half precision to which tensor cores may round the weights of the program's softmax."""
    dtypes = {tensor.dtype for tensor in program.outputs}
    if len(dtypes) > 1 or dtypes.isdisjoint(HALVES):
        return None
    choices = rewrite_choices(build_graph(program), ["running_softmax"])
    return dtypes.pop() if len(choices) > 1 else None


class _Evaluator:
    """Computes stages one after another. `held` has the tensors that later stages may read."""

    def __init__(self, program: Program, arithmetic: Arithmetic) -> None:
        self._shapes, self._arithmetic = program.shapes, arithmetic
        self.held: dict[str, Held] = {}

    def compute(self, stage: Stage, grid: Grid) -> None:
        """Computes a stage on a grid, in the way that suits it, and adds it to `held`."""
        if step := linear_step(stage):
            values = self._scanned(stage, grid, *step)
        elif axes := stepped_axes(stage):
            values = self._stepped(stage, grid, axes)
        else:
            values = self._in_chunks(stage, grid)
        self.held[stage.name] = Held(values, tuple(grid.values()))

    def _scanned(self, stage: Stage, grid: Grid, dimension: int, distance: int) -> Bounded:
        """Computes a linear recurrence in a few passes over the whole grid.

        Its errors obey such a recurrence too, driven by each step's own rounding.
        """

        def given(earlier: Array | float, integral: bool = False) -> Bounded:
            """Evaluates the body once everywhere, as if the stage already held `earlier`."""
            earlier = np.broadcast_to(earlier, [len(selection) for selection in grid.values()])
            self.held[stage.name] = Held(Bounded(earlier, EXACT, integral), tuple(grid.values()))
            return self._in_chunks(stage, grid)

        terms = given(0.0).value
        factors = (given(_PROBE).value - terms) / _PROBE
        value = solve_linear(factors, terms, dimension, distance)
        step = given(value, integral=bool((value == np.rint(value)).all()))
        if step.integral and np.array_equal(step.value, value):
            return step
        error = solve_linear(
            np.abs(factors), np.broadcast_to(step.error, value.shape), dimension, distance
        )
        return Bounded(value, np.where(np.isfinite(value + error), error, np.inf))

    def _stepped(self, stage: Stage, grid: Grid, axes: list[str]) -> Bounded:
        """Computes any other recurrence, a position at a time along `axes` and at once along the rest."""
        shape = [len(selection) for selection in grid.values()]
        values = Bounded(np.zeros(shape), np.zeros(shape))
        self.held[stage.name] = Held(values, tuple(grid.values()))
        for place in itertools.product(*(range(len(grid[axis])) for axis in axes)):
            cuts = dict.fromkeys(grid, slice(None))
            for axis, position in zip(axes, place, strict=True):
                cuts[axis] = slice(position, position + 1)
            step = self._value(stage.body, {axis: grid[axis][cut] for axis, cut in cuts.items()})
            at = tuple(cuts.values())
            values.value[at], values.error[at] = step.value, step.error
        return values

    def _in_chunks(self, stage: Stage, grid: Grid) -> Bounded:
        """Evaluates a stage's body on a grid, which it halves until each part is small enough."""
        shape = [len(selection) for selection in grid.values()]
        value, error = np.empty(shape), np.zeros(shape)
        reduces = any(isinstance(node, Reduce) for node in walk(stage.body))
        limit = _REDUCTION_POINTS // 4 if reduces else _CHUNK_POINTS
        exact = integral = True
        pending: list[Grid] = [dict(zip(grid, map(range, shape), strict=True))]
        while pending:
            part = pending.pop()
            if points(part, part) > limit:
                longest = max(part, key=lambda axis: len(part[axis]))
                outermost = next(axis for axis in part if len(part[axis]) > 1)
                pending += halves(part, longest if reduces else outermost)
                continue
            cuts = tuple(slice(places[0], places[-1] + 1) for places in part.values())
            result = self._value(
                stage.body, {a: grid[a][cut] for a, cut in zip(grid, cuts, strict=True)}
            )
            value[cuts] = result.value
            integral = integral and result.integral
            if result.error is not EXACT:
                error[cuts], exact = result.error, False
        return Bounded(value, EXACT if exact else error, integral)

    def _value(self, expr: Expr, grid: Grid) -> Bounded:
        """Evaluates an expression at every point of a grid."""
        match expr:
            case Const(number):
                return self._arithmetic.number(np.array(number))
            case IndexValue(index):
                return self._arithmetic.number(index_on(index, grid).astype(np.float64))
            case IndexTest(comparison, index):
                return Bounded(FUNCTIONS[comparison](index_on(index, grid), 0))
            case Read():
                return self._read(expr, grid)
            case Call() if gather := Gather.of(expr):
                return self._gather(gather, grid)
            case Call(function, arguments):
                return self._arithmetic.apply(function, [self._value(a, grid) for a in arguments])
        inner = {**grid, **whole(expr.axes)}
        if expr.kind in EXTREMES:
            return self._extreme(expr, inner, len(grid))
        if expr.kind in FIRST_PLACES:
            return self._first_place(expr, grid)
        count = points(inner, list(inner)[len(grid) :])
        sums = self._sums(expr, inner, len(grid))
        total = self._arithmetic.finished(sums, count, is_of_products=len(factors(expr.body)) > 1)
        if expr.kind == "mean":
            return self._arithmetic.apply("div", [total, self._value(Const(float(count)), grid)])
        return total

    def _read(self, read: Read, grid: Grid) -> Bounded:
        """Reads a held tensor's values and errors at every point of a grid."""
        (data, error, integral), positions = self.held[read.tensor]
        shape, fill = self._shapes[read.tensor], self._arithmetic.number(np.array(read.fill))
        value = np.asarray(read_on(data, positions, shape, read, grid, read.fill), np.float64)
        if fill.error is not EXACT:
            error = np.broadcast_to(error, data.shape)
        if error is not EXACT:
            error = read_on(error, positions, shape, read, grid, 2 * float(fill.error))
        return Bounded(value, error, integral and fill.integral)

    def _gather(self, gather: Gather, grid: Grid) -> Bounded:
        """Reads an input at indices from data. Where rounding may decide one, the value is unbounded."""
        table = self.held[gather.table.tensor].values
        indices = [self._value(index.value, grid) for index in gather.indices]
        found = gather_on(table.value, gather, [index.value for index in indices], grid)
        doubt = sum((index.error for index in indices), EXACT)
        if doubt.max() < _DOUBTFUL_INDEX:
            return Bounded(found.astype(np.float64), EXACT, table.integral)
        return Bounded(found.astype(np.float64), np.where(doubt < _DOUBTFUL_INDEX, 0, np.inf))

    def _first_place(self, reduction: Reduce, grid: Grid) -> Bounded:
        """Takes an argmax or an argmin. It is unbounded where rounding may let another element win."""
        inner = {**grid, **whole(reduction.axes)}
        varying = [axis for axis in variables(reduction.body) if len(grid.get(axis, ())) > 1]
        if varying and points(inner, variables(reduction.body)) > _REDUCTION_POINTS:
            pieces = halves(grid, varying[0])
            first, second = (self._first_place(reduction, piece) for piece in pieces)
            value, error = (
                _joined(pair, pieces, varying[0], len(grid))
                for pair in zip(first[:2], second[:2], strict=True)
            )
            return Bounded(value, error, first.integral and second.integral)
        terms = self._value(reduction.body, inner)
        values, errors, _ = np.broadcast_arrays(terms.value, terms.error, np.ones([1] * len(inner)))
        place = FIRST_PLACES[reduction.kind](values, axis=-1, keepdims=True)
        best = Bounded(np.take_along_axis(values, place, -1), np.take_along_axis(errors, place, -1))
        rivals = self._arithmetic.apply("eq", [Bounded(values, errors), best]).error > 0
        np.put_along_axis(rivals, place, False, -1)
        found, is_doubtful = place[..., 0].astype(np.float64), rivals.any(-1)
        if is_doubtful.any():
            return Bounded(found, np.where(is_doubtful, np.inf, 0))
        return Bounded(found, EXACT, True)

    def _sums(self, reduction: Reduce, grid: Grid, kept: int) -> Sums:
        """Sums a reduction's body over all but the first `kept` axes of the grid, by halves if it
        is large.
        """
        parts = factors(reduction.body)
        axis = _axis_to_halve(parts, grid)
        if axis is None:
            terms = [self._value(part, grid) for part in parts]
            spanned = np.broadcast_shapes((1,) * len(grid), *(term.value.shape for term in terms))
            reduced = zip(list(grid)[kept:], spanned[kept:], strict=True)
            repeats = points(grid, [name for name, size in reduced if size == 1])
            return self._arithmetic.sums(terms, len(grid), kept, repeats)
        pieces = halves(grid, axis)
        first, second = (self._sums(reduction, piece, kept) for piece in pieces)
        integral = first.integral and second.integral
        if list(grid).index(axis) >= kept:
            return Sums(
                first.value + second.value,
                first.error + second.error,
                first.magnitude + second.magnitude,
                integral,
            )
        value, error, magnitude = (
            _joined(pair, pieces, axis, kept) for pair in zip(first[:3], second[:3], strict=True)
        )
        return Sums(value, error, magnitude, integral)

    def _extreme(self, reduction: Reduce, grid: Grid, kept: int) -> Bounded:
        """Takes a maximum or a minimum over all but the first `kept` axes, by halves if it is large."""
        function = EXTREMES[reduction.kind]
        axis = _axis_to_halve([reduction.body], grid)
        if axis is None:
            value, error, integral = self._value(reduction.body, grid)
            over = tuple(range(kept, len(grid)))
            ones = np.ones([1] * len(grid))
            error = error if error is EXACT else (error * ones).max(over)
            return Bounded(function.reduce(value * ones, over), error, integral)
        pieces = halves(grid, axis)
        first, second = (self._extreme(reduction, piece, kept) for piece in pieces)
        if list(grid).index(axis) >= kept:
            return self._arithmetic.apply(function.__name__, [first, second])
        value, error = (
            _joined(pair, pieces, axis, kept) for pair in zip(first[:2], second[:2], strict=True)
        )
        return Bounded(value, error, first.integral and second.integral)


def _axis_to_halve(parts: list[Expr], grid: Grid) -> str | None:
    """Gives the longest axis of the largest part, or None if that part can be held at once."""
    largest = max(
        ([a for a in variables(part) if a in grid] for part in parts),
        key=lambda axes: points(grid, axes),
    )
    if points(grid, largest) <= _REDUCTION_POINTS:
        return None
    return max(largest, key=lambda axis: len(grid[axis]))


def _joined(pair: tuple[Array, ...], pieces: tuple[Grid, Grid], axis: str, kept: int) -> Array:
    """Joins the results for the two halves of a grid, which was cut along an axis that is kept."""
    if all(array is EXACT for array in pair):
        return EXACT
    dimension = list(pieces[0]).index(axis)
    shapes = [[n if d != dimension else 1 for d, n in enumerate(array.shape)] for array in pair]
    shape = list(np.broadcast_shapes((1,) * kept, *map(tuple, shapes)))
    spread = []
    for array, piece in zip(pair, pieces, strict=True):
        shape[dimension] = len(piece[axis])
        spread.append(np.broadcast_to(array, shape))
    return np.concatenate(spread, dimension)
