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
from model_graph.primitives import Side

_SAME = ("SAME_UPPER", "SAME_LOWER")


class Windows(NamedTuple):
    sides: list[Side]  # one for each dimension of the image
    shape: tuple[int, ...]  # of the output


def of_pool(attributes: Attributes, x: Sequence[int]) -> Windows:
    window = attributes.sizes("kernel_shape", _image_rank(x), 1)
    sides, image = _slide(attributes, x[2:], window, attributes.flag("ceil_mode"))
    return Windows(sides, (*x[:2], *image))


def of_convolution(attributes: Attributes, x: Sequence[int], weights: Sequence[int]) -> Windows:
    window, groups = _window(attributes, x, weights), attributes.get("group", 1)
    if groups < 1 or x[1] != weights[1] * groups or weights[0] % groups:
        raise MalformedError("its channels, weights and group do not agree")
    sides, image = _slide(attributes, x[2:], window, rounds_up=False)
    return Windows(sides, (x[0], weights[0], *image))


def of_transposed_convolution(
    attributes: Attributes, x: Sequence[int], weights: Sequence[int]
) -> Windows:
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
        covered = (size - 1) * side.stride + _span(side) + extra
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
    return Windows(sides, (x[0], weights[1] * groups, *image))


def may_see_only_padding(side: Side, size: int) -> bool:
    """Whether some window may miss the image, so that it has no maximum or mean."""
    steps_over_it = side.window > 1 and side.dilation > size and side.before > 0
    return max(side.before, side.after) >= _span(side) or steps_over_it


def overhangs(side: Side, size: int, count: int) -> bool:
    """Whether the last of `count` windows ends beyond the padding, as `ceil_mode` allows."""
    return (count - 1) * side.stride + _span(side) > side.before + size + side.after


def _image_rank(x: Sequence[int]) -> int:
    if len(x) < 3:
        raise MalformedError("its input needs a batch, channels and an image")
    return len(x) - 2


def _window(attributes: Attributes, x: Sequence[int], weights: Sequence[int]) -> list[int]:
    window = list(weights[2:])
    if len(window) != _image_rank(x) or min(window) < 1:
        raise MalformedError("its weights do not fit its input")
    if attributes.get("kernel_shape", window) != window:
        raise MalformedError("its kernel_shape is not that of its weights")
    return window


def _stated_sides(attributes: Attributes, window: Sequence[int]) -> tuple[str, list[Side]]:
    """The way of padding, and the sides as the attributes give them."""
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
    """The sides with their padding, and how many windows lie along each."""
    mode, given = _stated_sides(attributes, window)
    sides, counts = [], []
    for side, size in zip(given, image, strict=True):
        if mode in _SAME:
            count = (size + side.stride - 1) // side.stride
            side = _padded(side, (count - 1) * side.stride + _span(side) - size, mode)
        else:
            steps, rest = divmod(side.before + size + side.after - _span(side), side.stride)
            count = steps + 1 + (rounds_up and rest > 0)
            if rounds_up and (count - 1) * side.stride >= side.before + size:
                count -= 1  # the last window would start in the padding
            if mode == "VALID" and count > steps + 1:  # runtimes keep it, unlike the specification
                raise UnsupportedError("its ceil_mode adds a window that auto_pad VALID forbids")
        if count < 1:
            raise MalformedError("its window is larger than its padded input")
        sides.append(side)
        counts.append(count)
    return sides, counts


def _span(side: Side) -> int:
    """The distance that one window covers."""
    return (side.window - 1) * side.dilation + 1


def _padded(side: Side, total: int, mode: str) -> Side:
    """The side with `total` places of padding shared between its ends."""
    total = max(total, 0)
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return side._replace(before=before, after=total - before)
