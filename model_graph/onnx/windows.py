"""Where the windows of convolutions and pools lie, and so how large their outputs are.

The sizes follow the text of the specification. ONNX's own shape inference departs from it: before
opset 22 it keeps a last window that starts in the padding, and it adds `output_padding` to a size
that `auto_pad` has fixed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from model_graph.nodes import UnsupportedError
from model_graph.onnx.attributes import Attributes
from model_graph.onnx.failures import MalformedError
from tensor_ir.ops.windows import Side
from tensor_ir.rounding import ceil_div
from tilewright_runtime.sizes import least

_SAME = ("SAME_UPPER", "SAME_LOWER")


class Geometry(NamedTuple):
    """A geometry is how a node's windows move, and the shape that this gives its output."""

    sides: list[Side]  # one for each dimension of the image
    shape: tuple[int, ...]  # of the output


def of_pool(attributes: Attributes, x: Sequence[int]) -> Geometry:
    """Gives the geometry of a pool whose input has the shape `x`."""
    window = attributes.sizes("kernel_shape", _image_rank(x), 1)
    sides, image = _slide(attributes, x[2:], window, attributes.flag("ceil_mode"))
    return Geometry(sides, (*x[:2], *image))


def of_convolution(attributes: Attributes, x: Sequence[int], weights: Sequence[int]) -> Geometry:
    """Gives the geometry of a convolution whose input and weights have these shapes."""
    window, groups = _window(attributes, x, weights), attributes.get("group", 1)
    if groups < 1 or x[1] != weights[1] * groups or weights[0] % groups:
        raise MalformedError("its channels, weights and group do not agree")
    sides, image = _slide(attributes, x[2:], window, rounds_up=False)
    return Geometry(sides, (x[0], weights[0], *image))


def of_transposed_convolution(
    attributes: Attributes, x: Sequence[int], weights: Sequence[int]
) -> Geometry:
    """Gives the geometry of a transposed convolution, whose padding crops its output."""
    window, groups = _window(attributes, x, weights), attributes.get("group", 1)
    if groups < 1 or x[1] != weights[0] or x[1] % groups:
        raise MalformedError("its channels, weights and group do not agree")
    mode, given = _stated_sides(attributes, window)
    extras = attributes.sizes("output_padding", len(window), 0)
    wanted = attributes.sizes("output_shape", len(window), 1)
    sides, image = [], []
    for side, size, extra, count in zip(given, x[2:], extras, wanted, strict=True):
        if extra >= max(side.stride, side.dilation):
            raise MalformedError("its output_padding must be less than its stride or dilation")
        covered = side.reach(size) + extra
        if "output_shape" in attributes:
            side = _padded(side, covered - count, mode)
        elif mode in _SAME:
            count = size * side.stride
            if covered < count:  # runtimes then give `covered`, and the specification `count`
                raise UnsupportedError(f"its auto_pad is {mode} with a window below its stride")
            side = _padded(side, covered - count, mode)
        else:
            count = covered - side.before - side.after
        if count < 1:
            raise MalformedError("its pads leave no output")
        sides.append(side)
        image.append(count)
    return Geometry(sides, (x[0], weights[1] * groups, *image))


def may_see_only_padding(side: Side, size: int) -> bool:
    """Says whether some window may miss the image, so that it has no maximum or mean."""
    steps_over_it = side.window > 1 and side.dilation > least(size) and side.before > 0
    return max(side.before, side.after) >= side.span or steps_over_it


def _image_rank(x: Sequence[int]) -> int:
    if len(x) < 3:
        raise MalformedError("its input needs a batch, channels and an image")
    return len(x) - 2


def _window(attributes: Attributes, x: Sequence[int], weights: Sequence[int]) -> list[int]:
    """Gives a convolution's window, which its weights fix."""
    window = list(weights[2:])
    if len(window) != _image_rank(x) or min(window) < 1:
        raise MalformedError("its weights do not fit its input")
    if attributes.get("kernel_shape", window) != window:
        raise MalformedError("its kernel_shape is not that of its weights")
    return window


def _stated_sides(attributes: Attributes, window: Sequence[int]) -> tuple[str, list[Side]]:
    """Gives the node's `auto_pad`, and the sides as the attributes give them."""
    rank = len(window)
    mode = attributes.choice("auto_pad", "NOTSET", "", "VALID", *_SAME) or "NOTSET"
    strides, dilations = (attributes.sizes(name, rank, 1) for name in ("strides", "dilations"))
    pads = attributes.sizes("pads", 2 * rank, 0)
    if mode != "NOTSET" and any(pads):
        raise MalformedError("it has both auto_pad and pads")
    return mode, list(map(Side, window, strides, dilations, pads[:rank], pads[rank:]))


def _slide(
    attributes: Attributes, image: Sequence[int], window: Sequence[int], rounds_up: bool
) -> tuple[list[Side], list[int]]:
    """Gives the sides with their padding, and how many windows lie along each."""
    mode, given = _stated_sides(attributes, window)
    sides, counts = [], []
    for side, size in zip(given, image, strict=True):
        if mode in _SAME:
            count = ceil_div(size, side.stride)
            side = _padded(side, side.reach(count) - size, mode)
        else:
            count = whole = side.count_in(size)
            if rounds_up and side.reach(whole) < side.before + size + side.after:
                count += 1  # for the places that the whole windows leave over
            if rounds_up and (count - 1) * side.stride >= side.before + size:
                count -= 1  # the last window would start in the padding
            if mode == "VALID" and count > whole:  # runtimes keep it, unlike the specification
                raise UnsupportedError("its ceil_mode adds a window that auto_pad VALID forbids")
        if count < 1:
            raise MalformedError("its window is larger than its padded input")
        sides.append(side)
        counts.append(count)
    return sides, counts


def _padded(side: Side, total: int, mode: str) -> Side:
    """Gives the side with `total` places of padding shared between its ends."""
    total = max(total, 0)
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return side._replace(before=before, after=total - before)
