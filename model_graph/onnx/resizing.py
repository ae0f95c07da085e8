"""Translates Resize, one dimension at a time.

Where each output lies in the input is known in advance. So a resize is a table of the places that
each output reads and, unless it takes the nearest one, a table of their weights.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from model_graph.nodes import UnsupportedError, Value
from model_graph.onnx.calls import Call
from model_graph.onnx.failures import MalformedError

Numbers: TypeAlias = NDArray[Any]

_TRANSFORMATIONS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
)  # fmt: skip
_ROUNDINGS: dict[str, Callable[[Numbers], Numbers]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_RADII = {"linear": 1, "cubic": 2}  # how far from an output its pixels may lie


class _Side(NamedTuple):
    """A side is one dimension that is resized."""

    size: int
    outputs: int
    length: float  # its size times its scale, which `outputs` is rounded from


class _Method(NamedTuple):
    """A method is what a node's attributes say about how to resize."""

    mode: str
    transformation: str
    rounding: str
    cubic_coefficient: float
    excludes_outside: bool
    antialiases: bool


class Step(NamedTuple):
    """A step resizes one dimension. With weights, both tables have a row of taps for each output."""

    axis: int
    places: Numbers
    weights: Numbers | None = None

    def applied(self, x: Numbers) -> Numbers:
        """Resizes an array, as is done in advance for a constant such as a position embedding."""
        if self.weights is None:
            return x.take(self.places, self.axis)
        rows = np.moveaxis(x, self.axis, -1)
        taps = zip(self.places.T, self.weights.T, strict=True)
        total = sum(rows[..., places] * weights for places, weights in taps)
        return np.moveaxis(np.asarray(total), -1, self.axis)


def resize(c: Call) -> Value:
    x = c.x
    for step in steps_of(c):
        if step.weights is None:
            x = c.net.take(x, step.places, step.axis)
            continue
        x = c.net.interpolate(x, step.places, step.weights, step.axis)
    return c.unchanged() if x is c.x else x


def steps_of(c: Call) -> list[Step]:
    """Gives the steps that a Resize takes, in their order."""
    c.attributes.pass_over(["extrapolation_value"])  # it matters only for a crop, which is refused
    if c.opset < 11:
        raise UnsupportedError(f"its form in opset {c.opset} has no program")
    c.attributes.choice("keep_aspect_ratio_policy", "stretch")
    method = _Method(
        c.attributes.choice("mode", "nearest", *_RADII),
        c.attributes.choice("coordinate_transformation_mode", *_TRANSFORMATIONS),
        c.attributes.choice("nearest_mode", *_ROUNDINGS),
        c.get("cubic_coeff_a", -0.75),
        c.attributes.flag("exclude_outside"),
        c.attributes.flag("antialias"),
    )
    if method.mode != "nearest" and c.integer_dtype:
        raise UnsupportedError("it interpolates integers")
    steps = []
    # Sides that shrink come first, so that no step is larger than both the input and the output.
    for axis, side in sorted(enumerate(_sides(c)), key=lambda pair: pair[1].length > pair[1].size):
        if side.length == side.size:
            continue
        centres = _centres(method.transformation, side, c.net.places(side.outputs))
        if method.mode == "nearest":
            nearest = _ROUNDINGS[method.rounding](centres).astype(np.int64)
            steps.append(Step(axis, nearest.clip(0, side.size - 1)))
        else:
            steps.append(Step(axis, *_taps(c, method, side, centres)))
    return steps


def _sides(c: Call) -> list[_Side]:
    """Gives a side for each dimension, from the node's scales or else its sizes."""
    sizes, counts = c.x.shape, c.shapes[0]
    axes = c.distinct_dimensions("axes", c.get("axes", range(len(sizes))))
    scales = c.numbers("scales", 2)
    if len(counts) != len(sizes) or (scales and len(scales) != len(axes)):
        raise MalformedError("it needs one scale or size for each of its axes")
    lengths: list[float] = list(counts)
    for axis, scale in zip(axes, scales or (), strict=False):
        lengths[axis] = sizes[axis] * scale
        if not abs(lengths[axis] - counts[axis]) < 1:
            raise MalformedError("its scales do not give its output's shape")
    return list(map(_Side, sizes, counts, lengths))


def _centres(transformation: str, side: _Side, outputs: Numbers) -> Numbers:
    """Gives the place in the input that each output lies at.

    It divides last, so that a place which is exactly on or between pixels is not rounded off them.
    """
    size, count, length = side
    if transformation == "asymmetric":
        return outputs * float(size) / length
    if transformation == "align_corners":
        return outputs * float(size - 1) / max(count - 1, 1)
    if transformation == "pytorch_half_pixel" and count == 1:
        return np.zeros(1)
    offset = size / 2 * (1 - count / length) if transformation == "half_pixel_symmetric" else 0
    return (outputs + 0.5) * size / length - 0.5 + offset


def _taps(c: Call, method: _Method, side: _Side, centres: Numbers) -> tuple[Numbers, Numbers]:
    """Gives the pixels that each output reads, and their weights. Each has a row for each output."""
    # Against aliasing, the filter is stretched as much as the image shrinks.
    stretch = max(side.size / side.length, 1) if method.antialiases else 1
    reach = math.ceil(_RADII[method.mode] * stretch)
    taps = c.net.places(side.outputs * 2 * reach).reshape(side.outputs, -1) % (2 * reach)
    pixels = np.floor(centres).astype(np.int64)[:, None] + taps - (reach - 1)
    weights = _filter(method, np.abs(pixels - centres[:, None]) / stretch)
    if method.excludes_outside:
        weights *= (pixels >= 0) & (pixels < side.size)
    totals = weights.sum(axis=1, keepdims=True)
    if not totals.all():
        raise UnsupportedError("it gives no weight to any pixel of some output")
    return pixels.clip(0, side.size - 1), weights / totals


def _filter(method: _Method, distance: Numbers) -> Numbers:
    """Gives the weight of a pixel at each distance: a triangle, or Keys's cubic."""
    if method.mode == "linear":
        return np.asarray(np.maximum(1 - distance, 0))
    a = method.cubic_coefficient
    near = np.polyval([a + 2, -(a + 3), 0, 1], distance)
    far = np.polyval([a, -5 * a, 8 * a, -4 * a], distance)
    return np.select([distance <= 1, distance < 2], [near, far])
