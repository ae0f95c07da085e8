"""ONNX operators in NumPy, in place of those that ONNX's reference evaluator does slowly or wrongly.

Its pools, transposed convolution, GridSample and Erf loop over elements in Python. Its batch norm
trains in opsets 9 to 13, its softmax ignores that opsets before 13 flatten the input, and its backward
slice loses a start that lies before the input. These versions are written from the specification
and share no code with the reader, which they are there to check.

Each takes the node's inputs by position, and its attributes and `opset` by keyword.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, special

Array: TypeAlias = NDArray[Any]

_SOFTMAX_ALONG_ONE_AXIS = 13  # the first opset in which it is so


class _Window(NamedTuple):
    """A window's geometry along one spatial dimension."""

    taps: int
    stride: int
    dilation: int
    before: int  # the padding, as is `after`
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def positions(self, size: int, ceil_mode: int = 0) -> int:
        """Counts the places that the window takes on an input of this size."""
        slack = self.before + size + self.after - self.span
        if not ceil_mode:
            return slack // self.stride + 1
        count = math.ceil(slack / self.stride) + 1
        starts_past_input = (count - 1) * self.stride >= self.before + size
        return count - 1 if starts_past_input else count

    def under(self, tap: int, count: int) -> slice:
        """Gives the elements of the padded input that one tap meets at `count` places."""
        first = tap * self.dilation
        return slice(first, first + count * self.stride, self.stride)

    def padded_by(self, total: int, auto_pad: str) -> "_Window":
        """Shares padding between the two ends. A window that falls short of an end gets none."""
        total = max(total, 0)
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before)


def _given_windows(
    kernel: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    **_: Any,
) -> list[_Window]:
    """Gives a window for each spatial dimension, with the padding that the node spells out."""
    rank = len(kernel)
    ones, pads = [1] * rank, pads or [0] * (2 * rank)
    return list(map(_Window, kernel, strides or ones, dilations or ones, pads[:rank], pads[rank:]))


def _windows(
    x: Array, kernel: Sequence[int], auto_pad: str = "NOTSET", **attributes: Any
) -> list[_Window]:
    """Gives the windows of a convolution or a pool, with automatic padding worked out."""
    windows = _given_windows(kernel, **attributes)
    if auto_pad.startswith("SAME"):
        for number, (window, size) in enumerate(zip(windows, x.shape[2:], strict=True)):
            reach = (math.ceil(size / window.stride) - 1) * window.stride + window.span
            windows[number] = window.padded_by(reach - size, auto_pad)
    return windows


def _taps(
    x: Array,
    windows: Sequence[_Window],
    fill: float,
    ceil_mode: int = 0,
    overhang: float | None = None,
) -> Iterator[Array]:
    """Yields, for each tap of the window, the element that it meets at each place of the output.

    The padding holds `fill`. So does what `ceil_mode` reaches past it, unless `overhang` is given.
    """
    counts = [w.positions(size, ceil_mode) for w, size in zip(windows, x.shape[2:], strict=True)]
    x = _padded(x, [(w.before, w.after) for w in windows], fill)
    # A pool's window may be far larger than its input. Taps that meet none of it are left out.
    taps = [
        min(w.taps, math.ceil(n / w.dilation)) for w, n in zip(windows, x.shape[2:], strict=True)
    ]
    ends = [
        (count - 1) * w.stride + (tap_count - 1) * w.dilation + 1
        for w, count, tap_count in zip(windows, counts, taps, strict=True)
    ]
    beyond = [(0, max(end - size, 0)) for end, size in zip(ends, x.shape[2:], strict=True)]
    x = _padded(x, beyond, fill if overhang is None else overhang)
    for tap in np.ndindex(*taps):
        yield x[:, :, *map(_Window.under, windows, tap, counts)]


def _padded(x: Array, pads: Sequence[tuple[int, int]], fill: float) -> Array:
    """Pads the spatial dimensions of an image."""
    return np.pad(x, [(0, 0), (0, 0), *pads], constant_values=fill) if np.any(pads) else x


def _per_channel(values: Array, image: Array) -> Array:
    return values.reshape(-1, *[1] * (image.ndim - 2))


def _conv(x: Array, w: Array, bias: Array | None = None, *, group: int = 1, **rest: Any) -> Array:
    taps = list(_taps(x, _windows(x, w.shape[2:], **rest), 0))
    filters = w.reshape(group, len(w) // group, -1)
    y = np.empty((len(x), len(w), *taps[0].shape[2:]), x.dtype)
    for number, image in enumerate(y):  # one at a time, since the patches are large
        patches = np.stack([tap[number] for tap in taps], axis=1)
        image[...] = (filters @ patches.reshape(group, filters.shape[-1], -1)).reshape(image.shape)
    if bias is not None:
        y += _per_channel(bias, y)
    return y


def _conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **rest: Any,
) -> Array:
    """Adds each tap's product into an output without padding, and then crops the padding off."""
    windows, sizes = _given_windows(w.shape[2:], **rest), x.shape[2:]
    extras = output_padding or [0] * len(sizes)
    whole = [
        (n - 1) * v.stride + v.span + e for v, n, e in zip(windows, sizes, extras, strict=True)
    ]
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = [n * v.stride for v, n in zip(windows, sizes, strict=True)]
    if output_shape:
        wanted = output_shape[-len(sizes) :]
        totals = np.subtract(whole, wanted).tolist()
        windows = [v.padded_by(total, auto_pad) for v, total in zip(windows, totals, strict=True)]
        whole = list(map(max, whole, wanted))

    y = np.zeros((len(x), group * w.shape[1], *whole), x.dtype)
    pixels = x.reshape(len(x), group, len(w) // group, -1)
    for tap in np.ndindex(*w.shape[2:]):
        filters = w[:, :, *tap].reshape(group, len(w) // group, -1).transpose(0, 2, 1)
        product = np.ascontiguousarray(filters) @ pixels
        y[:, :, *map(_Window.under, windows, tap, sizes)] += product.reshape(len(x), -1, *sizes)
    y = y[:, :, *(slice(v.before, n - v.after) for v, n in zip(windows, whole, strict=True))]
    return y if bias is None else y + _per_channel(bias, y)


def _max_pool(x: Array, *, kernel_shape: Sequence[int], ceil_mode: int = 0, **rest: Any) -> Array:
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return functools.reduce(
        np.maximum, _taps(x, _windows(x, kernel_shape, **rest), lowest, ceil_mode)
    )


def _average_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **rest: Any,
) -> Any:
    windows = _windows(x, kernel_shape, **rest)
    counted = _taps(np.ones_like(x[:1, :1]), windows, count_include_pad, ceil_mode, overhang=0)
    return sum(_taps(x, windows, 0, ceil_mode)) / sum(counted)


def _lp_pool(
    x: Array, *, kernel_shape: Sequence[int], ceil_mode: int = 0, p: float = 2, **rest: Any
) -> Any:
    return sum(_taps(np.abs(x) ** p, _windows(x, kernel_shape, **rest), 0, ceil_mode)) ** (1 / p)


def _batch_norm(x: Array, *parameters: Array, epsilon: float = 1e-5, **_: Any) -> Any:
    scale, shift, mean, variance = (_per_channel(one, x) for one in parameters)
    return (x - mean) * (scale / np.sqrt(variance + epsilon)) + shift


def _softmax(function: Callable[..., Any], x: Array, *, opset: int, axis: int | None = None) -> Any:
    if opset >= _SOFTMAX_ALONG_ONE_AXIS:
        return function(x, axis=-1 if axis is None else axis)
    rows = math.prod(x.shape[: 1 if axis is None else axis])
    return function(x.reshape(rows, -1), axis=1).reshape(x.shape)


def _slice(
    x: Array, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None, **_: Any
) -> Array:
    """Slices by bounds that are inputs, or attributes before opset 10."""
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    places = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        places[axis] = slice(max(int(start), -x.shape[axis]), int(end), int(step))
    return x[tuple(places)]


def _grid_sample(
    x: Array,
    grid: Array,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
    **_: Any,
) -> Array:
    """Samples linearly or at the nearest pixel, with zeros or the border's pixels outside the image."""
    if "cubic" in mode:
        raise ValueError("it is cubic")
    sizes, shares = np.array(x.shape[2:], grid.dtype), grid[..., ::-1] + 1
    pixels = shares / 2 * (sizes - 1) if align_corners else (shares * sizes - 1) / 2
    pixels = np.moveaxis(np.rint(pixels) if mode == "nearest" else pixels, -1, 1)
    outside = {"zeros": "grid-constant", "border": "nearest"}[padding_mode]
    sample = functools.partial(ndimage.map_coordinates, order=1, mode=outside)
    return np.array(
        [[sample(channel, own) for channel in image] for image, own in zip(x, pixels, strict=True)]
    )


# Each gives its operator's first output, which has the dtype of its first input.
OPERATORS: dict[str, Callable[..., Any]] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Erf": lambda x, **_: special.erf(x),
    "GridSample": _grid_sample,
    "LogSoftmax": functools.partial(_softmax, special.log_softmax),
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "Sigmoid": lambda x, **_: 1 / (1 + np.exp(-x)),
    "Slice": _slice,
    "Softmax": functools.partial(_softmax, special.softmax),
    "Softplus": lambda x, **_: np.logaddexp(x, 0),
}
