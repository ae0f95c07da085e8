"""Translates the ATen operators that only move elements, and the resizes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from model_graph import arithmetic
from model_graph.movement import replaced
from model_graph.nodes import UnsupportedError, Value
from model_graph.primitives import joint_shape
from model_graph.slices import sliced, whole_runs
from tensor_ir.ops.formulas import less, where
from tilewright.pytorch.aten.calls import Call, held
from tilewright.pytorch.tensors import Layout, as_array
from tilewright_runtime.sizes import Size, is_ranged, most


def reshape(c: Call) -> Value:
    if "dtype" in c.given:
        raise UnsupportedError("it reads the bits as another dtype")
    return c.net.reshape(c.x, c.shape)


def swap(c: Call) -> Value:
    """Adds a transpose of two dimensions, which are the first two for `t`."""
    order = list(range(len(c.x.shape)))
    if len(order) > 1:
        first, second = c.given.get("dim0", 0), c.given.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    return c.net.transpose(c.x, order)


def expand(c: Call) -> Value:
    return reshape(c) if math.prod(c.shape) == c.x.size else c.net.repeat(c.x, c.shape)


def tile(c: Call) -> Value:
    """Adds `repeat`, which may give more dimensions in front."""
    leading = [1] * (len(c.shape) - len(c.x.shape))
    return c.net.tile(c.net.reshape(c.x, [*leading, *c.x.shape]), c.shape)


def part(c: Call, places: slice) -> Value:
    """Gives these places along the dimension `dim` of the first argument."""
    return _along(c, c.x, c.axis(), places)


def _along(c: Call, x: Value, axis: int, places: slice) -> Value:
    runs = whole_runs(x.shape)
    runs[axis] = sliced(x.shape[axis], places, c.net.conditions.append)
    is_whole = runs[axis].length == x.shape[axis]
    return c.net.reshape(x, x.shape) if is_whole else c.net.slice(x, runs)


def strided_slice(c: Call) -> Value:
    return part(c, slice(c.given["start"], c.given["end"], c.given["step"]))


def select(c: Call) -> Value:
    place, size = c.given["index"], c.x.shape[c.axis()]
    if is_ranged([place, size]):
        place = place + size if place < 0 else place
        return part(c, slice(place, place + 1))
    return c.net.take(c.x, np.array(place % size, np.int64), c.axis())


def _require_sizes(*numbers: int) -> None:
    if not is_ranged(numbers):
        raise UnsupportedError("it makes a tensor that is then updated in place")


def count_up(c: Call) -> Value:
    """Adds an `arange` that starts or ends at a run-time size. Any other is a constant."""
    start, step = c.given.get("start", 0), c.given.get("step", 1)
    _require_sizes(start, *c.shape)
    if isinstance(start, float) or type(step) is not int:
        raise UnsupportedError("it counts in fractions, or in steps that vary")
    for end in (start, start + step * c.shape[0]):
        c.require_exact(end, c.dtype)
    return c.net.counted(c.shape, c.dtype, lambda at: at[0] * step + start)


def filled(fill: float | None, c: Call) -> Value:
    """Adds `full`, `ones` or `zeros` with a run-time size. Any other is a constant."""
    if isinstance(fill := c.given.get("fill_value", c.given.get("s", fill)), Size):
        return c.net.repeat(c.size(fill, c.dtype), c.shape)
    _require_sizes(*c.shape)
    one = torch.full((), fill, dtype=getattr(torch, c.dtype), device="cpu")
    table = as_array(one, Layout.of(one), arithmetic.kernel_dtype(c.dtype))
    return c.net.repeat(c.net.table(table), c.shape)


def unbind(c: Call) -> list[Value]:
    places = range(c.x.shape[c.axis()])
    return [c.net.take(c.x, np.array(place, np.int64), c.axis()) for place in places]


def split(c: Call) -> list[Value]:
    """Adds a split into parts of the listed sizes, or of one size with a shorter last part."""
    if "split_sizes" in c.given:
        bounds = list(itertools.accumulate(c.given["split_sizes"], initial=0))
    else:
        size = c.x.shape[c.axis()]
        bounds = [*range(0, size, c.given["split_size"]), size]
    return [part(c, slice(*ends)) for ends in itertools.pairwise(bounds)]


def concatenate(c: Call) -> Value:
    parts = [each for each in c.given["tensors"] if each.size]
    return c.net.concatenate(parts, c.given["dim"] % len(c.shape))


def stack(c: Call) -> Value:
    axis = c.given["dim"] % len(c.shape)
    parts = [c.net.reshape(each, replaced(c.shape, axis, [1])) for each in c.given["tensors"]]
    return c.net.concatenate(parts, axis)


def flip(c: Call) -> Value:
    x = c.x
    for dimension in c.given["dims"]:
        x = c.net.flip(x, dimension % len(x.shape))
    return x


def roll(c: Call) -> Value:
    """Adds a roll, as two slices that change places. Without dimensions, it rolls all elements."""
    x = c.x if c.given["dims"] else c.net.reshape(c.x, [c.x.size])
    for shift, dimension in zip(c.given["shifts"], c.given["dims"] or [0], strict=True):
        axis = dimension % len(x.shape)
        if cut := -shift % x.shape[axis]:
            ends = slice(cut, None), slice(cut)
            x = c.net.concatenate([_along(c, x, axis, places) for places in ends], axis)
    return c.net.reshape(x, c.shape)


def _regrouped(c: Call, shape: Sequence[int], order: Sequence[int]) -> Value:
    """Splits the first argument into `shape`, and joins those dimensions again in another order."""
    return c.net.reshape(c.net.transpose(c.net.reshape(c.x, shape), order), c.shape)


def pixel_shuffle(c: Call) -> Value:
    block, (height, width) = c.given["upscale_factor"], c.x.shape[-2:]
    return _regrouped(c, (math.prod(c.shape[:-2]), block, block, height, width), (0, 3, 1, 4, 2))


def pixel_unshuffle(c: Call) -> Value:
    block, (height, width) = c.given["downscale_factor"], c.shape[-2:]
    return _regrouped(c, (math.prod(c.x.shape[:-2]), height, block, width, block), (0, 2, 4, 1, 3))


def channel_shuffle(c: Call) -> Value:
    groups, (batch, channels, *image) = c.given["groups"], c.shape
    return _regrouped(c, (batch, groups, channels // groups, math.prod(image)), (0, 2, 1, 3))


def _leading_pads(c: Call, name: str) -> list[int]:
    """Gives the padding before each dimension. PyTorch lists both ends of each, from the last on."""
    listed = c.given[name][::2][::-1]
    return [0] * (len(c.shape) - len(listed)) + list(listed)


def pad(c: Call) -> Value:
    if not any(c.given["pad"]):
        return reshape(c)
    fill = float(held(c.given["value"], c.dtype))
    return c.net.pad(c.x, _leading_pads(c, "pad"), c.shape, fill, c.integer_dtype)


def pad_with_copies(mode: str, c: Call) -> Value:
    if min(c.given["padding"]) < 0:
        raise UnsupportedError("it crops")
    return c.net.pad_with_copies(c.x, _leading_pads(c, "padding"), c.shape, mode)


def _refusing_negatives(c: Call, indices: Value, size: int) -> Value:
    """Moves negative indices out of range. They are errors here, where a gather counts from the end."""
    beyond = most(size)
    return arithmetic.exact(c.net, "int64", lambda i: where(less(i, 0), beyond, i), indices)


def rows(name: str, c: Call) -> Value:
    """Adds `embedding` or `index_select`, whose indices are the argument `name`."""
    axis, indices = c.axis() if "dim" in c.given else 0, c.given[name]
    if indices.table is not None and not is_ranged([c.x.shape[axis]]):
        return c.net.take(c.x, indices.table.astype(np.int64), axis)
    return c.net.gather(c.x, _refusing_negatives(c, indices, c.x.shape[axis]), axis)


def gather(c: Call) -> Value:
    indices = _refusing_negatives(c, c.given["index"], c.x.shape[c.axis()])
    return c.net.gather_elements(c.x, indices, c.axis())


def index(c: Call) -> Value:
    """Adds indexing by tensors of integers, as in `x[:, rows, columns]`, if those stand together."""
    axes = [axis for axis, given in enumerate(c.given["indices"]) if given]
    first, indices = axes[0], list(filter(None, c.given["indices"]))
    if axes[-1] - first >= len(axes):
        raise UnsupportedError("a slice stands between its indices")
    sizes = c.x.shape[first : first + len(axes)]
    if all(each.table is not None for each in indices) and not is_ranged(sizes):
        tables = tuple(each.table for each in indices)
        places = np.asarray(np.ravel_multi_index(tables, sizes, "wrap"), np.int64)
        joined = (*c.x.shape[:first], math.prod(sizes), *c.x.shape[first + len(axes) :])
        return c.net.take(c.net.reshape(c.x, joined), places, first)
    if len(indices) == 1:
        return c.net.gather(c.x, indices[0], first)
    if first or any(each.dtype != "int64" for each in indices):
        raise UnsupportedError("it takes several indices from data, and not as leading int64s")
    shape = joint_shape([each.shape for each in indices])
    columns = [c.net.reshape(c.net.repeat(each, shape), (*shape, 1)) for each in indices]
    return c.net.gather_points(c.x, c.net.concatenate(columns, len(shape)), 0)


def resize_nearest(c: Call) -> Value:
    """Adds a resize, one dimension at a time. The operator itself says which places it reads."""
    x, scales = c.x, _scales(c)
    for number, count in enumerate(c.shape[2:]):
        axis, ones = 2 + number, (1,) * len(scales)
        places = torch.from_numpy(c.net.places(x.shape[axis])).float()
        line = places.reshape(1, 1, *replaced(ones, number, [-1]))
        own = [scale if n == number else None for n, scale in enumerate(scales)]
        taken = c.target(line, replaced(ones, number, [count]), *own)
        x = c.net.take(x, taken.flatten().long().numpy(), axis)
    return x


def resize_linear(c: Call) -> Value:
    """Adds a linear resize, one dimension at a time. As in PyTorch, places are found in float32."""
    if c.dtype != "float32":
        raise UnsupportedError(f"it interpolates {c.dtype}")
    x = c.x
    for axis, scale in enumerate(_scales(c), 2):
        size, count = x.shape[axis], c.shape[axis]
        outputs = c.net.places(count).astype(np.float32)
        if c.given["align_corners"]:
            centres = outputs * np.float32((size - 1) / max(count - 1, 1))
        else:
            step = np.float32(1 / scale if scale else size / count)
            centres = np.maximum((outputs + 0.5) * step - 0.5, 0)
        if count != size:
            below = np.minimum(centres.astype(np.int64), size - 1)
            above, share = np.minimum(below + 1, size - 1), np.clip(centres - below, 0, 1)
            taps = np.stack([below, above], 1), np.stack([1 - share, share], 1)
            x = c.net.interpolate(x, *taps, axis)
    return x


def _scales(c: Call) -> Sequence[float | None]:
    return [scale for name, scale in c.given.items() if name.startswith("scales")]
