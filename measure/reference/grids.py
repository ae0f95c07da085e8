"""Defines grids of index values, and reads a tensor at every point of one.

A grid has some positions for each axis, and its points are all their combinations. Values on a grid
are an array with one dimension for each axis, which has size 1 where they do not vary.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tensor_ir.expression import Axis, Gather, Read
from tensor_ir.index import Index
from tensor_ir.language.indices import index_values

Array: TypeAlias = NDArray[Any]
Selection: TypeAlias = range | NDArray[np.int64]  # ascending positions along one axis
Grid: TypeAlias = Mapping[str, Selection]

_WIDEST_WINDOW = 4  # times a tensor's extent; a read that ranges further is not padded out
_LARGEST_INTERMEDIATE = 2**24  # elements, within one call of einsum


def whole(axes: Iterable[Axis]) -> dict[str, Selection]:
    """Gives the grid of every position along these axes."""
    return {axis.name: range(axis.extent) for axis in axes}


def as_array(selection: Selection) -> NDArray[np.int64]:
    return np.arange(selection.start, selection.stop) if isinstance(selection, range) else selection


def points(grid: Grid, axes: Iterable[str]) -> int:
    """Counts the combinations of positions along those of `axes` that the grid has."""
    return math.prod(len(grid[axis]) for axis in axes if axis in grid)


def halves(grid: Grid, axis: str) -> tuple[Grid, Grid]:
    middle = len(grid[axis]) // 2
    return {**grid, axis: grid[axis][:middle]}, {**grid, axis: grid[axis][middle:]}


def index_on(index: Index, grid: Grid) -> NDArray[np.int64]:
    """Evaluates an index at every point of a grid."""
    used = index.variables()
    opened = {
        axis: as_array(grid[axis]).reshape([-1 if other == axis else 1 for other in grid])
        for axis in used
    }
    return index_values(index, opened) if used else np.full([1] * len(grid), index.offset)


def read_on(
    data: Array,
    held: Sequence[Selection],
    shape: Sequence[int],
    read: Read,
    grid: Grid,
    fill: float,
) -> Array:
    """Evaluates a read at every point of a grid.

    `data` has the elements at the positions `held` of a tensor of this `shape`. Outside that shape,
    a padded read gives `fill` and any other the nearest element.
    """
    if not data.size:  # as a cache is before its first token
        return np.full([1] * len(grid), fill, np.float64)
    if (window := _window(data, held, shape, read, grid, fill)) is not None:
        return window
    places, inside = [], np.ones([1] * len(grid), bool)
    for index, selection, extent in zip(read.indices, held, shape, strict=True):
        wanted = index_on(index, grid)
        nearest = np.clip(wanted, 0, extent - 1)
        if read.border == "pad":
            inside = inside & (wanted == nearest)
        is_range = isinstance(selection, range)
        places.append(nearest - selection[0] if is_range else np.searchsorted(selection, nearest))
    found = np.asarray(data[tuple(places)])
    return np.where(inside, _wide(found), fill) if read.border == "pad" else found


def gather_on(data: Array, gather: Gather, values: Sequence[Array], grid: Grid) -> Array:
    """Evaluates a gather from a whole table, given the `values` of its indices from data on a grid.

    As in a kernel, an index that is out of range reads the nearest element.
    """
    places = [index_on(index, grid) for index in gather.table.indices]
    for (dimension, extent, _), value in zip(gather.indices, values, strict=True):
        whole_value = np.clip(np.nan_to_num(value), -extent, extent).astype(np.int64)
        places[dimension] = np.minimum(whole_value, extent - 1) % extent
    return np.asarray(data[tuple(places)])


def _wide(data: Array) -> Array:
    """Gives the data in a floating dtype, which can hold a fill."""
    return data if data.dtype in (np.float32, np.float64) else data.astype(np.float64)


def _window(
    data: Array,
    held: Sequence[Selection],
    shape: Sequence[int],
    read: Read,
    grid: Grid,
    fill: float,
) -> Array | None:
    """Gives a read as a strided view if it is affine over unbroken ranges, and otherwise None."""
    used = read.variables()
    if not all(isinstance(selection, range) for selection in (*held, *(grid[a] for a in used))):
        return None
    if not all(index.is_affine for index in read.indices):
        return None
    sizes = {axis: len(grid[axis]) for axis in used}
    cuts: list[Any] = []
    firsts: list[Any] = []
    margins = []
    for index, selection, extent in zip(read.indices, held, shape, strict=True):
        moved = index + sum(c * int(grid[str(axis)][0]) for axis, c in index.terms)
        low, high = moved.bounds(sizes)
        if high < 0 or low >= extent or high - low > _WIDEST_WINDOW * extent:
            return None
        start = int(selection[0])
        cuts.append(slice(max(low, 0) - start, min(high + 1, extent) - start))
        margins.append((max(0, -low), max(0, high + 1 - extent)))
        firsts.append(slice(moved.offset - low, None))
    block = data[(*cuts, ...)]
    if any(before or after for before, after in margins):
        if read.border == "pad":
            block = np.pad(_wide(block), margins, constant_values=fill)
        else:
            block = np.pad(block, margins, "edge")
    strides = [
        sum(
            (index.slope(axis) or 0) * step
            for index, step in zip(read.indices, block.strides, strict=True)
        )
        for axis in grid
    ]
    view_shape = [sizes.get(axis, 1) for axis in grid]
    return as_strided(block[(*firsts, ...)], view_shape, strides, writeable=False)


def contract(operands: Sequence[Array], rank: int, kept: int) -> Array:
    """Sums the operands' product over all dimensions after the first `kept`, through BLAS if it can."""
    arguments: list[Any] = []
    for operand in operands:
        varying = [d for d, size in enumerate(operand.shape) if size > 1]
        arguments += [operand.reshape([operand.shape[d] for d in varying]), varying]
    shape = np.broadcast_shapes((1,) * rank, *(operand.shape for operand in operands))[:kept]
    result = [d for d, size in enumerate(shape) if size > 1]
    optimize = ("greedy", _LARGEST_INTERMEDIATE) if len(operands) > 1 else False
    return np.asarray(np.einsum(*arguments, result, optimize=optimize)).reshape(shape)
