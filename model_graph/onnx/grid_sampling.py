"""Translates GridSample, which reads an image at points that another tensor gives.

Each point has a few *taps*: the pixels around it. Their places and weights are worked out once for
all channels.
"""

import operator
from typing import NamedTuple

import numpy as np

from model_graph import arithmetic
from model_graph.nodes import UnsupportedError, Value
from model_graph.onnx.calls import Call
from model_graph.onnx.failures import MalformedError
from tensor_ir.expression import Expr
from tensor_ir.ops.formulas import both, floor, less, maximum, minimum, round_to_even, where

# For the width and then the height: how far each of four taps lies beyond the first.
_LINEAR_STEPS = np.array([[0, 1, 0, 1], [0, 0, 1, 1]], np.float32)


class _Side(NamedTuple):
    """A side says how one coordinate of the grid leads to pixels. Its methods are formulas."""

    size: int
    aligns_corners: bool
    repeats_border: bool  # or else the image is zero outside

    def position(self, coordinate: Expr) -> Expr:
        """Turns a coordinate from -1 to 1 into pixels, and keeps it within one pixel of the image."""
        if self.aligns_corners:
            position = (coordinate + 1) / 2 * (self.size - 1)
        else:
            position = ((coordinate + 1) * self.size - 1) / 2
        margin = 0 if self.repeats_border else 1
        return minimum(maximum(position, -margin), self.size - 1 + margin)

    def weight(self, tap: Expr, position: Expr) -> Expr:
        """Gives a tap's weight, which falls with its distance and is zero outside the image."""
        is_inside = both(less(-1, tap), less(tap, self.size))
        return where(is_inside, 1 - abs(position - tap), 0.0)

    def pixel(self, tap: Expr) -> Expr:
        """Gives a pixel of the image for any tap, even NaN."""
        return where(less(0, tap), minimum(tap, self.size - 1), 0.0)


def grid_sample(c: Call) -> Value:
    """Adds a GridSample of 2-D images that is linear or nearest."""
    net, grid = c.net, c.input(1)
    if len(c.x.shape) != 4:
        raise UnsupportedError("its images are not 2-D")
    batch, channels, height, width = c.x.shape
    if len(grid.shape) != 4 or grid.shape[::3] != (batch, 2):
        raise MalformedError(
            "its grid must have its input's batch, and two coordinates for a point"
        )
    is_nearest = c.attributes.choice("mode", "linear", "bilinear", "nearest") == "nearest"
    repeats_border = c.attributes.choice("padding_mode", "zeros", "border") == "border"
    aligns_corners = c.attributes.flag("align_corners")
    if height * width > arithmetic.EXACT_WHOLE_NUMBERS:
        raise UnsupportedError(f"its images have over {arithmetic.EXACT_WHOLE_NUMBERS:,} pixels")

    points = net.reshape(grid, [batch, grid.shape[1] * grid.shape[2], 2])
    pixels, weights = [], []
    for number, size in enumerate((width, height)):
        side = _Side(size, aligns_corners, repeats_border)
        coordinate = net.slice(points, [*map(range, points.shape[:2]), range(number, number + 1)])
        position = net.map(side.position, coordinate)
        if is_nearest:
            tap = position = net.map(round_to_even, position)
        else:
            steps = net.table(_LINEAR_STEPS[number])
            tap = net.map(lambda position, step: floor(position) + step, position, steps)
        pixels.append(net.map(side.pixel, tap))
        weights.append(net.map(side.weight, tap, position))
    places = arithmetic.exact(net, "int32", lambda column, row: row * width + column, *pixels)

    image = net.transpose(net.reshape(c.x, [batch, channels, height * width]), [0, 2, 1])
    sampled = net.blend_rows(image, places, net.map(operator.mul, *weights))
    return net.transpose(net.reshape(sampled, [*grid.shape[:3], channels]), [0, 3, 1, 2])
