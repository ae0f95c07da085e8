"""Translates the ONNX operators that only move or pick elements. All but TopK take every dtype."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import numpy_helper

from model_graph.arithmetic import EXACT_WHOLE_NUMBERS, exact
from model_graph.derivations import derived, update_numbers
from model_graph.movement import replaced
from model_graph.nodes import UnsupportedError, Value
from model_graph.onnx.calls import Call
from model_graph.onnx.failures import MalformedError
from model_graph.onnx.ranged import slice_runs
from model_graph.slices import Run, whole_runs
from tensor_ir.ops.formulas import less, where
from tilewright_runtime.sizes import is_ranged, least, most
from tilewright_runtime.sizing import Condition


def reshape(c: Call) -> Value:
    return c.unchanged()


def dropout(c: Call) -> Value:
    """Passes the input on, as dropout does in inference."""
    if any(c.numbers("training_mode", 2) or ()):
        raise UnsupportedError("it is in training mode")
    if c.opset < 7 and not c.get("is_test"):
        raise UnsupportedError("it is in training mode, since is_test is not set")
    return c.unchanged()


def transpose(c: Call) -> Value:
    rank = len(c.x.shape)
    order = c.get("perm", range(rank)[::-1])
    if sorted(order) != list(range(rank)):
        raise MalformedError("its perm must name each dimension once")
    return c.net.transpose(c.x, order)


def expand(c: Call) -> Value:
    pairs = zip(c.x.shape[::-1], c.shapes[0][::-1], strict=False)
    if len(c.x.shape) > len(c.shapes[0]) or any(old not in (1, new) for old, new in pairs):
        raise MalformedError("its input does not broadcast to its output")
    return c.net.repeat(c.x, c.shapes[0])


def strided_slice(c: Call) -> Value:
    return c.net.slice(c.x, slice_runs(c.x.shape, c.numbers, c.net.conditions.append))


def split(c: Call) -> list[Value]:
    runs, axis, parts = whole_runs(c.x.shape), c.axis(0), []
    sizes = [shape[axis] if len(shape) == len(runs) else -1 for shape in c.shapes]
    if min(map(least, sizes)) < 0 or sum(sizes) != c.x.shape[axis]:
        raise MalformedError("its parts do not add up to its input")
    for start, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
        runs[axis] = Run(start, size)
        parts.append(c.net.slice(c.x, runs))
    return parts


def count_up(c: Call) -> Value:
    """Adds a Range that starts or ends at a run-time size. Any other is a constant."""
    if not is_ranged(ends := [(c.numbers("ends", place) or [0])[0] for place in range(3)]):
        raise UnsupportedError("there is no program for it")
    start, step = (end if is_ranged([end]) else int(end) for end in ends[::2])
    return c.net.counted(c.shapes[0], c.output_dtype, lambda at: at[0] * step + start)


def filled(c: Call) -> Value:
    """Adds a ConstantOfShape whose shape has a run-time size. Any other is a constant."""
    stored = c.get("value")
    fill = np.zeros(1, np.float32) if stored is None else numpy_helper.to_array(stored)
    one = c.net.table(fill.astype(c.integer_dtype or fill.dtype).reshape(()))
    return c.net.repeat(one, c.shapes[0])


def pad(c: Call) -> Value:
    mode = c.attributes.choice("mode", "constant", "edge", "reflect", "wrap")
    named, pads = c.numbers("axes", 3), c.numbers("pads", 1) or []
    axes = c.distinct_dimensions("axes", range(len(c.x.shape)) if named is None else named)
    if len(pads) != 2 * len(axes):
        raise MalformedError("its pads must be two numbers for each axis")
    before, shape = [0] * len(c.x.shape), list(c.x.shape)
    for axis, first, last in zip(axes, pads, pads[len(axes) :], strict=False):
        if min(first, 0) + min(last, 0) < -shape[axis]:
            raise MalformedError("its pads take away more than its input has")
        before[axis] = first
        shape[axis] += first + last
    if mode == "constant" or not any(pads):
        fill = _fill(c)
        # Even a reshape to the same shape would tie an image to the layout with its channels first.
        return c.net.pad(c.x, before, shape, fill, c.integer_dtype) if any(pads) else c.x
    if min(pads) < 0:
        raise UnsupportedError(f"it crops with the mode {mode}")
    c.attributes.pass_over(["value"])
    return c.net.pad_with_copies(c.x, before, shape, mode)


def _fill(c: Call) -> float:
    fill = c.numbers("value", 2) or [0.0]
    if len(fill) > 1 or not isinstance(fill[0], int | float) or math.isnan(fill[0]):
        raise UnsupportedError("its value is not one number")
    if c.integer_dtype and abs(fill[0]) > EXACT_WHOLE_NUMBERS:
        raise UnsupportedError(f"its value is an integer past {EXACT_WHOLE_NUMBERS:,}")
    return float(fill[0])


def concatenate(c: Call) -> Value:
    parts, rank = [part for part in c.given if part], len(c.shapes[0])
    if not -rank <= (axis := c.get("axis", 1)) < rank:
        raise MalformedError(f"its axis lies outside its inputs' rank of {rank}")
    axis %= rank
    others = replaced(c.shapes[0], axis, [])
    if any(len(x.shape) != rank or replaced(x.shape, axis, []) != others for x in parts):
        raise MalformedError("its inputs differ in shape off its axis")
    return c.net.concatenate(parts, axis)


def tile(c: Call) -> Value:
    repeats = c.numbers("repeats", 1) or []
    if len(repeats) != len(c.x.shape) or len(c.given) != 2:
        raise MalformedError("it needs one number of repeats for each dimension")
    return c.net.tile(c.x, [size * count for size, count in zip(c.x.shape, repeats, strict=True)])


def triangle(c: Call) -> Value:
    diagonals = c.numbers("k", 1) or [0]
    if len(c.x.shape) < 2 or len(diagonals) != 1:
        raise MalformedError("it needs matrices and one diagonal")
    rows, columns = c.x.shape[-2:]
    diagonal = diagonals[0]
    if not is_ranged([diagonal]):  # any further one gives the same
        diagonal = min(max(diagonal, -most(rows)), most(columns))
    return c.net.triangle(c.x, diagonal, c.attributes.flag("upper", True))


def depth_to_space(c: Call) -> Value:
    """Spreads the channels of each pixel over a block of pixels."""
    block = _block(c)
    batch, channels, height, width = c.x.shape
    if channels % block**2:
        raise MalformedError("its channels are no multiple of its block's area")
    depth = channels // block**2
    if c.attributes.choice("mode", "DCR", "CRD") == "DCR":
        return _regrouped(c, (batch, block, block, depth, height, width), (0, 3, 4, 1, 5, 2))
    return _regrouped(c, (batch, depth, block, block, height, width), (0, 1, 4, 2, 5, 3))


def space_to_depth(c: Call) -> Value:
    """Collects each block of pixels in the channels of one pixel."""
    block = _block(c)
    batch, channels, height, width = c.x.shape
    if height % block or width % block:
        raise MalformedError("its image is no multiple of its block")
    is_by_block = c.attributes.choice("mode", "DCR", "CRD") == "DCR"
    order = (0, 3, 5, 1, 2, 4) if is_by_block else (0, 1, 3, 5, 2, 4)
    return _regrouped(c, (batch, channels, height // block, block, width // block, block), order)


def _block(c: Call) -> int:
    if (block := int(c.get("blocksize"))) < 1 or len(c.x.shape) != 4:
        raise MalformedError("it needs images, and a blocksize from 1 up")
    return block


def _regrouped(c: Call, split: tuple[int, ...], order: tuple[int, ...]) -> Value:
    return c.net.reshape(c.net.transpose(c.net.reshape(c.x, split), order), c.shapes[0])


def gather(c: Call) -> Value:
    axis = c.axis(0)
    places, size = c.known[1], c.x.shape[axis]
    is_sized = places is not None and is_ranged([size, *places.flat])
    if is_sized and places.size == 1:  # such as the last token
        runs, place = whole_runs(c.x.shape), places.item()
        runs[axis] = Run(place + size if place < 0 else place, 1)
        c.net.conditions += (
            Condition(lesser, greater, "an index would lie outside its tensor")
            for lesser, greater in ((0, runs[axis].start), (runs[axis].start + 1, size))
        )
        return c.net.reshape(c.net.slice(c.x, runs), c.shapes[0])
    if places is None or is_sized:
        return c.net.gather(c.x, c.input(1), axis)
    return c.net.take(c.x, _inside(places, c.x.shape[axis]), axis)


def gather_elements(c: Call) -> Value:
    axis, indices = c.axis(0), c.input(1)
    others = zip(replaced(indices.shape, axis, []), replaced(c.x.shape, axis, []), strict=False)
    if len(indices.shape) != len(c.x.shape) or any(count > size for count, size in others):
        raise MalformedError("its indices must have its input's rank, and fit into it off its axis")
    if c.input(1).is_constant and c.known[1] is not None and not is_ranged([c.x.shape[axis]]):
        _inside(c.known[1], c.x.shape[axis])
    return c.net.gather_elements(c.x, indices, axis)


def gather_points(c: Call) -> Value:
    """Adds GatherND. Known points become places in the dimensions that they index, taken as one."""
    batch_rank, points, shape = c.get("batch_dims", 0), c.input(1), c.x.shape
    if not 0 <= batch_rank < len(points.shape) or points.shape[:batch_rank] != shape[:batch_rank]:
        raise MalformedError("its input and its indices do not share batch_dims dimensions")
    if (end := batch_rank + points.shape[-1]) > len(shape):
        raise MalformedError("its indices have more coordinates than its input has dimensions")
    if c.known[1] is None or is_ranged([*shape[:end], *c.known[1].flat]):
        return c.net.gather_points(c.x, points, batch_rank)
    coordinates = np.moveaxis(_inside(c.known[1], shape[batch_rank:end]), -1, 0)
    batch = np.indices(points.shape[:-1])[:batch_rank]
    places = np.asarray(np.ravel_multi_index((*batch, *coordinates), shape[:end]), np.int64)
    return c.net.take(c.net.reshape(c.x, [math.prod(shape[:end]), *shape[end:]]), places, 0)


def scatter_points(c: Call) -> Value:
    """Adds ScatterND, which is how an exporter writes an assignment to a slice."""
    *points, rank = c.input(1).shape or [0]
    if not 0 < rank <= len(c.x.shape) or c.input(2).shape != (*points, *c.x.shape[rank:]):
        raise MalformedError("its indices and its updates do not fit its input")
    return _scattered(c, rank, None)


def scatter_elements(c: Call) -> Value:
    if c.input(1).shape != c.input(2).shape or len(c.input(1).shape) != len(c.x.shape):
        raise MalformedError("its indices and its updates must have one shape, of its input's rank")
    return _scattered(c, len(c.x.shape), c.axis(0))


def _scattered(c: Call, rank: int, axis: int | None) -> Value:
    """Writes a scatter into the first `rank` dimensions as a gather, from a table of its inverse."""
    c.attributes.choice("reduction", "none")
    if not c.input(1).is_constant:
        raise UnsupportedError("its indices are not known in advance")
    net, places, rest, updates = c.net, c.x.shape[:rank], c.x.shape[rank:], c.input(2)
    numbers = derived(places, partial(update_numbers, places, axis), c.input(1), dtype="int64")
    # The -1 of a place that keeps its element reads the last update, which is then not chosen.
    new = net.gather(net.reshape(updates, [updates.size // math.prod(rest), *rest]), numbers, 0)
    spread = net.reshape(numbers, [*places, *[1] * len(rest)])
    return exact(
        net, c.output_dtype, lambda n, old, new: where(less(n, 0), old, new), spread, c.x, new
    )


def top(c: Call) -> list[Value]:
    """Adds TopK. Its results are sorted even if the node does not ask for that."""
    axis, counts = c.axis(-1), c.numbers("k", 1) or []
    if len(counts) != 1 or not 0 < counts[0] <= c.x.shape[axis]:
        raise MalformedError("its k is not one number that lies within its axis")
    c.attributes.flag("sorted")
    places = c.net.top_places(c.x, counts[0], axis, c.attributes.flag("largest", True))
    return [c.net.gather_elements(c.x, places, axis), places]


def _inside(places: NDArray[Any], sizes: int | Sequence[int]) -> NDArray[np.int64]:
    """Counts known indices from the front, and refuses any that lies outside its dimension."""
    places, ends = places.astype(np.int64), np.asarray(sizes)
    if ((places < -ends) | (places >= ends)).any():
        raise MalformedError("one of its indices lies outside its input")
    return np.asarray(places % ends)
