"""The operators that pick, join or accumulate elements along one dimension."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model_graph.definitions import Concatenation, Slicing, Transposition
from model_graph.nodes import (
    Element,
    GroupScope,
    Kind,
    UnsupportedError,
    Value,
    is_computed_constant,
)
from model_graph.primitives import Primitives
from model_graph.slices import Run, whole_runs
from tensor_ir.expression import Expr
from tensor_ir.ops import contractions, indexing, sampling, views
from tensor_ir.ops.formulas import keep_triangle
from tensor_ir.ops.operands import At, Operand
from tensor_ir.rounding import ceil_div
from tilewright_runtime.sizes import is_ranged, most

# Each element of a concatenation tries every part, so more parts than this are joined in rounds.
_MAX_PARTS = 8
_LEAST_BLOCK = 8  # parts are joined in blocks only if those fill a vector
# A prefix sum adds up its whole row for each element, so a longer row is summed in blocks.
_MAX_SUMMED_ROW, _SUMMED_BLOCK = 512, 64
# The most places that a network's own tables may list. An image's side needs a few thousand.
_MAX_LISTED_PLACES = 2**23


class Movement(Primitives):
    """Movement adds these operators to a network. They work on every dtype."""

    def __init__(self, is_for_cpus: bool = False) -> None:
        super().__init__(is_for_cpus)
        self._listed_places = 0

    def places(self, count: int) -> NDArray[np.int64]:
        """Gives the numbers below `count`, to build a table from, and counts them against a limit."""
        if self._listed_places + count > _MAX_LISTED_PLACES:
            raise UnsupportedError(
                f"it takes the model's tables of places past the limit of {_MAX_LISTED_PLACES:,}"
            )
        self._listed_places += count
        return np.arange(count, dtype=np.int64)

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return self.reshape(parts[0], parts[0].shape)
        if len(parts) > _MAX_PARTS:
            starts = range(0, len(parts), _MAX_PARTS)
            parts = [self.concatenate(parts[n : n + _MAX_PARTS], axis) for n in starts]
            return self.concatenate(parts, axis)
        sizes = [part.shape[axis] for part in parts]
        shape, block = (
            replaced(parts[0].shape, axis, [sum(sizes)]),
            1 if is_ranged(sizes) else math.gcd(*sizes),
        )
        is_in_blocks = block >= _LEAST_BLOCK and shape[axis] <= block * _MAX_PARTS

        def element(scope: GroupScope, at: At) -> Expr:
            if is_in_blocks:
                operands = list(map(scope.operand, parts))
                return views.concatenate_blocks(scope, operands, axis, block, at)
            return views.concatenate([_overrun(scope, part) for part in parts], axis, at)

        return self._add(
            Kind.WINDOW, parts, shape, element, 1, parts[0].dtype, Concatenation(is_in_blocks)
        )

    def flip(self, x: Value, axis: int) -> Value:
        runs = whole_runs(x.shape)
        runs[axis] = Run(x.shape[axis] - 1, x.shape[axis], -1)
        return self.slice(x, runs)

    def tile(self, x: Value, shape: Sequence[int]) -> Value:
        """Fills `shape` with copies of `x`."""

        def element(scope: GroupScope, at: At) -> Expr:
            return views.tile(scope, scope.operand(x), at)

        return self._add(Kind.VIEW, [x], shape, element, 0, x.dtype)

    def triangle(self, x: Value, diagonal: int, is_upper: bool) -> Value:
        """Keeps a diagonal of each matrix and what lies above or below it. The rest becomes zero."""

        def element(scope: GroupScope, at: At) -> Expr:
            return keep_triangle(scope.operand(x).read(at), at[-2] + diagonal, at[-1], is_upper)

        kept = self._add(Kind.MAP, [x], x.shape, element, 1, x.dtype)
        kept.is_constant &= not is_ranged([diagonal])
        return kept

    def take(self, x: Value, places: NDArray[np.int64], axis: int) -> Value:
        """Adds NumPy's `take`, for places that are known and lie from 0 up inside `x`.

        It is a view if they are evenly spaced or repeat each element equally often.
        """
        shape, size = replaced(x.shape, axis, places.shape), x.shape[axis]
        if not is_ranged([size]) and places.size % size == 0:
            copies = places.size // size
            if np.array_equal(places.ravel(), np.arange(places.size) // copies):
                if copies == 1:
                    return self.reshape(x, shape)
                if places.ndim == 1:
                    return self.repeat(x, shape)
        if (steps := _even_steps(places)) is None:
            return self.gather(x, self.table(places), axis)
        start = int(places.flat[0])

        def element(scope: GroupScope, at: At) -> Expr:
            return views.strided_take(scope.operand(x), axis, start, steps, at)

        return self._add(Kind.VIEW, [x], shape, element, 0, x.dtype)

    def pad_with_copies(
        self, x: Value, before: Sequence[int], shape: Sequence[int], mode: Any
    ) -> Value:
        """Pads `x` to `shape` with its own elements, in NumPy's mode "edge", "reflect" or "wrap"."""
        for axis, (size, count) in enumerate(zip(x.shape, shape, strict=True)):
            if count != size:
                ends = (before[axis], count - size - before[axis])
                x = self.take(x, np.pad(self.places(count)[:size], ends, mode), axis)
        return x

    def gather(self, x: Value, indices: Value, axis: int) -> Value:
        """Adds NumPy's `take`. An index that lies outside `x` is an error when the kernel runs."""

        def element(scope: GroupScope, at: At) -> Expr:
            return indexing.gather(scope, scope.stored(x), scope.operand(indices), axis, at)

        return self._add_gather([x, indices], replaced(x.shape, axis, indices.shape), element)

    def gather_elements(self, x: Value, indices: Value, axis: int) -> Value:
        """Adds NumPy's `take_along_axis`."""

        def element(scope: GroupScope, at: At) -> Expr:
            return sampling.gather_elements(
                scope, scope.stored(x), scope.operand(indices), axis, at
            )

        return self._add_gather([x, indices], indices.shape, element)

    def gather_points(self, x: Value, points: Value, batch_rank: int) -> Value:
        """Indexes the dimensions of `x` that follow its batch by the last dimension of `points`."""

        def element(scope: GroupScope, at: At) -> Expr:
            return sampling.gather_points(
                scope, scope.stored(x), scope.operand(points), batch_rank, at
            )

        *leading, coordinates = points.shape
        shape = [*leading, *x.shape[batch_rank + coordinates :]]
        return self._add_gather([x, *[points] * coordinates], shape, element)

    def interpolate(
        self, x: Value, places: NDArray[Any], weights: NDArray[Any], axis: int
    ) -> Value:
        """Gives weighted sums along `axis`. Both arrays have a row of taps for each sum."""
        dtype = "float64" if x.dtype == "float64" else "float32"
        tables = [self.table(places), self.table(weights.astype(dtype))]

        def element(scope: GroupScope, at: At) -> Expr:
            own_places, own_weights = map(scope.operand, tables)
            return sampling.interpolation(scope, scope.stored(x), own_places, own_weights, axis, at)

        count, taps = places.shape
        return self._add_gather([x, *tables], replaced(x.shape, axis, [count]), element, 2 * taps)

    def blend_rows(self, x: Value, places: Value, weights: Value) -> Value:
        """Gives weighted sums of the rows of each matrix. The others are [matrices, sums, taps]."""

        def element(scope: GroupScope, at: At) -> Expr:
            own_places, own_weights = scope.operand(places), scope.operand(weights)
            return sampling.row_blend(scope, scope.stored(x), own_places, own_weights, at)

        *leading, taps = places.shape
        return self._add_gather([x, places, weights], [*leading, x.shape[2]], element, 2 * taps)

    def _add_gather(
        self, operands: Sequence[Value], shape: Sequence[int], element: Element, work: int = 1
    ) -> Value:
        """Adds a node that indexes its first operand by data. As a window, it finds that stored."""
        if not self._is_for_cpus:
            raise UnsupportedError("it takes indices from a tensor, as only a compiled model does")
        if is_computed_constant(operands[0]):
            raise UnsupportedError("its table is a constant that cannot be computed in advance")
        return self._add(Kind.WINDOW, operands, shape, element, work, operands[0].dtype)

    def prefix_sum(self, x: Value, axis: int, is_exclusive: bool = False) -> Value:
        """Adds to each element those before it. An exclusive sum leaves the element itself out."""
        if most(x.shape[axis]) > _MAX_SUMMED_ROW:
            return self._prefix_sum_in_blocks(x, axis, is_exclusive)

        def element(scope: GroupScope, at: At) -> Expr:
            lead = -1 if is_exclusive else 0
            return contractions.prefix_sum(scope, scope.operand(x), axis, lead, at)

        return self._add(Kind.WINDOW, [x], x.shape, element, x.shape[axis], x.dtype)

    def _prefix_sum_in_blocks(self, x: Value, axis: int, is_exclusive: bool) -> Value:
        """Sums within each block, and adds the totals of the blocks before it."""
        count = ceil_div(x.shape[axis], _SUMMED_BLOCK)
        whole = replaced(x.shape, axis, [count * _SUMMED_BLOCK])
        padded = x if whole == x.shape else self.pad(x, [0] * len(whole), whole, 0, x.dtype)
        blocks = self.reshape(padded, replaced(whole, axis, [count, _SUMMED_BLOCK]))
        totals = self.reduce("sum", blocks, [axis + 1], dtype=x.dtype)
        sums = self.map(
            operator.add,
            self.prefix_sum(blocks, axis + 1, is_exclusive),
            self.prefix_sum(totals, axis, is_exclusive=True),
            dtype=x.dtype,
        )
        return self.slice(self.reshape(sums, whole), whole_runs(x.shape))


def replaced(shape: Sequence[int], axis: int, sizes: Sequence[int]) -> tuple[int, ...]:
    """Gives a shape with `sizes` in place of one of its dimensions."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _overrun(scope: GroupScope, x: Value) -> Operand:
    """Gives an operand for a reader that discards whatever it reads outside of `x`.

    A slice then needs no stage, since only the ends of its source must be guarded by the fill.
    """
    definition = x.definition
    if not (
        x.producer and x.producer.is_unstored and isinstance(definition, Slicing | Transposition)
    ):
        return scope.operand(x)
    source = _overrun(scope, x.source)

    def read(at: At, fill: float | None = None) -> Expr:
        filled = Operand(source.shape, lambda at, _=None: source.read(at, fill))
        if isinstance(definition, Slicing):
            return views.strided_slice(filled, definition.ranges, at)
        return views.transpose(filled, definition.order, at)

    return Operand(x.shape, read)


def _even_steps(places: NDArray[Any]) -> list[int] | None:
    """Gives how much the places grow along each of their dimensions, or None if that varies."""
    steps = []
    for dimension in range(places.ndim):
        differences = np.unique(np.diff(places, axis=dimension))
        if len(differences) > 1:
            return None
        steps.append(int(differences.sum()))
    return steps
