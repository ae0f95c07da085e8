"""Works out shapes in a model whose sizes are ranges.

    sizes = Shape(x)                  [1, tokens, 384], an array of objects
    rows = Gather(sizes, 1)           tokens
    places = Range(0, rows, 1)        has the shape (tokens,), and its elements are computed in each run

ONNX's own inference carries a run-time size from an input to an output. The rules here are for the
operators that compute with one.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from model_graph.movement import replaced
from model_graph.nodes import UnsupportedError
from model_graph.onnx.attributes import Attributes
from model_graph.onnx.failures import MalformedError
from model_graph.onnx.tensors import Tensor
from model_graph.primitives import joint_shape
from model_graph.slices import Assume, Run, sliced, whole_runs
from tilewright_runtime.sizes import exact_quotient, is_ranged, most

_Shape = tuple[int, ...]


class RangedNode(NamedTuple):
    """A node of which some input has a run-time size in its shape or among its elements."""

    node: Any
    inputs: Sequence[Tensor | None]
    assume: Assume

    @property
    def shape(self) -> _Shape:
        return self.shapes[0]

    @property
    def shapes(self) -> list[_Shape]:
        return [x.shape or () for x in self.inputs if x]

    def get(self, name: str, default: Any = None) -> Any:
        return Attributes(self.node).get(name, default)

    def numbers(self, name: str, position: int) -> list[Any] | None:
        """Does what `Call.numbers` does."""
        if position >= len(self.inputs) or (x := self.inputs[position]) is None:
            return self.get(name)  # type: ignore[no-any-return]
        if x.known is None:
            raise UnsupportedError(f"its {name} is not known in advance")
        return list(x.known.ravel().tolist())


def slice_runs(shape: _Shape, numbers: Callable[[str, int], Any], assume: Assume) -> list[Run]:
    """Gives the places that a Slice takes along each dimension. `numbers` is as in `Call`."""
    starts, ends = numbers("starts", 1) or [], numbers("ends", 2) or []
    axes, steps = numbers("axes", 3) or range(len(starts)), numbers("steps", 4) or [1] * len(starts)
    if not all(-len(shape) <= axis < len(shape) for axis in axes):
        raise MalformedError(f"its axes lies outside its input's rank of {len(shape)}")
    if len({axis % len(shape) for axis in axes}) < len(axes):
        raise MalformedError("its axes names a dimension twice")
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise MalformedError(
            "its starts, ends, axes and steps must be equally many, with no step 0"
        )
    runs = whole_runs(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards from before the first element, ONNX takes that element and Python none.
        first = 0 if most(start + shape[axis]) <= 0 else start
        runs[axis] = sliced(shape[axis], slice(first, end, step), assume)
    return runs


def _reshaped(n: RangedNode) -> list[_Shape]:
    wanted, keeps_zero = n.numbers("shape", 1) or [], n.get("allowzero", 0)
    sizes = [n.shape[d] if size == 0 and not keeps_zero else size for d, size in enumerate(wanted)]
    if -1 in sizes:
        rest = exact_quotient(math.prod(n.shape), -math.prod(sizes))
        if rest is None:
            raise UnsupportedError("its input's elements do not fill its shape at every size")
        sizes[sizes.index(-1)] = rest
    return [tuple(sizes)]


def _flattened(n: RangedNode) -> list[_Shape]:
    axis = n.get("axis", 1)
    return [(math.prod(n.shape[:axis]), math.prod(n.shape[axis:]))]


def _concatenated(n: RangedNode) -> list[_Shape]:
    shapes = [shape for shape in n.shapes if 0 not in shape] or n.shapes
    axis = n.get("axis", 1) % len(shapes[0])
    return [replaced(shapes[0], axis, [sum(shape[axis] for shape in shapes)])]


def _split(n: RangedNode) -> list[_Shape]:
    axis, count = n.get("axis", 0) % len(n.shape), len(n.node.output)
    longest = -(-n.shape[axis] // count)
    sizes = n.numbers("split", 1) or [
        *[longest] * (count - 1),
        n.shape[axis] - longest * (count - 1),
    ]
    return [replaced(n.shape, axis, [size]) for size in sizes]


def _padded(n: RangedNode) -> list[_Shape]:
    pads, shape = n.numbers("pads", 1) or [], list(n.shape)
    axes = n.numbers("axes", 3) or range(len(shape))
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        shape[axis] += before + after
    return [tuple(shape)]


def _counted(n: RangedNode) -> list[_Shape]:
    start, stop, step = ((n.numbers("ends", place) or [None])[0] for place in range(3))
    if not all(is_ranged([end]) or end == int(end) for end in (start, stop)) or step != int(step):
        raise UnsupportedError("it counts in fractions up to a size that varies")
    start, stop = (end if is_ranged([end]) else int(end) for end in (start, stop))
    return [(-((start - stop) // int(step)),)]


def _resized(n: RangedNode) -> list[_Shape]:
    axes, shape = n.get("axes") or range(len(n.shape)), list(n.shape)
    is_old = len(n.inputs) == 2  # it had no region of interest then
    sizes, scales = n.numbers("sizes", 3), n.numbers("scales", 1 if is_old else 2)
    if n.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedError("it keeps the aspect ratio of a size that varies")
    for axis, number in zip(axes, sizes or scales or (), strict=True):
        if sizes or number != 1:
            shape[axis] = number if sizes else math.floor(np.float32(number) * int(shape[axis]))
    return [tuple(shape)]


SHAPE_RULES: dict[str, Callable[[RangedNode], list[_Shape]]] = {
    "Reshape": _reshaped,
    "Flatten": _flattened,
    "Concat": _concatenated,
    "Split": _split,
    "Pad": _padded,
    "Range": _counted,
    "Resize": _resized,
    "Expand": lambda n: [joint_shape([n.shape, n.numbers("shape", 1) or []])],
    "ConstantOfShape": lambda n: [tuple(n.numbers("shape", 0) or [])],
    "Tile": lambda n: [tuple(map(operator.mul, n.shape, n.numbers("repeats", 1) or []))],
    "Slice": lambda n: [tuple(run.length for run in slice_runs(n.shape, n.numbers, n.assume))],
}
