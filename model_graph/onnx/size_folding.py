"""Works out the small tensors that hold run-time sizes, such as the shape that a Reshape is given."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model_graph.onnx.attributes import Attributes
from model_graph.onnx.folding import evaluate
from model_graph.onnx.tensors import Tensor
from tensor_ir.errors import VariableSizeError
from tilewright_runtime.sizes import least, most


def _are_equal(left: int, right: int) -> bool:
    return left == right or not (left < right or left > right)


def _truncated(left: int, right: int) -> int:
    return left // right if (left >= 0) == (right > 0) else -(-left // right)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Neg": operator.neg,
    "Div": _truncated, "Mod": operator.mod, "Abs": lambda x: x if x >= 0 else -x,
    "Equal": _are_equal, "Less": operator.lt, "LessOrEqual": operator.le,
    "Greater": operator.gt, "GreaterOrEqual": operator.ge,
    "Max": lambda *x: functools.reduce(lambda a, b: a if least(a - b) >= 0 or a > b else b, x),
    "Min": lambda *x: functools.reduce(lambda a, b: a if most(a - b) <= 0 or a < b else b, x),
}  # fmt: skip
# These only move elements. Each has the positions of the inputs whose elements it moves.
_MOVING = {
    **dict.fromkeys(
        ("Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"),
        slice(1),
    ),
    **dict.fromkeys(("Tile", "Transpose", "Unsqueeze"), slice(1)),
    "Concat": slice(None),
    "Where": slice(1, 3),
}
_WIDE_ENOUGH = ("int64", "int32", "float32", "float64")  # for a size to be cast to and stay itself


def folded(
    node: Any, opset: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> list[Tensor]:
    """Gives a node's small outputs with their elements, or unchanged if those depend on a choice.

    The elements of all inputs are known, and some of them are run-time sizes.
    """
    arrays = [np.asarray(x.known).astype(object) for x in inputs]
    is_whole = all("int" in x.dtype for x in inputs)
    try:
        if node.op_type in _MOVING:
            results = _moved(node, opset, inputs, arrays)
        elif node.op_type == "Cast" and outputs[0].dtype in _WIDE_ENOUGH:
            results = arrays
        elif node.op_type == "ReduceProd" and is_whole and math.prod(outputs[0].shape or ()) == 1:
            results = [np.full(outputs[0].shape or (), math.prod(arrays[0].flat), object)]
        elif node.op_type in _ARITHMETIC and is_whole and not Attributes(node).get("fmod", 0):
            results = [np.frompyfunc(_ARITHMETIC[node.op_type], len(arrays), 1)(*arrays)]
        else:
            return list(outputs)
    except (VariableSizeError, ArithmeticError, ValueError, IndexError):
        return list(outputs)
    return [y.holding_sizes(np.asarray(r, object)) for y, r in zip(outputs, results, strict=True)]


def _moved(
    node: Any, opset: int, inputs: Sequence[Tensor], arrays: Sequence[NDArray[Any]]
) -> list[NDArray[Any]]:
    """Has ONNX's evaluator move the elements' numbers, and then looks the elements up."""
    moved, table, given = range(len(inputs))[_MOVING[node.op_type]], list[object](), []
    for place, (x, array) in enumerate(zip(inputs, arrays, strict=True)):
        if place in moved:
            array = np.arange(len(table), len(table) + array.size).reshape(array.shape)
            table += arrays[place].flat
        given.append(array.astype(x.array_dtype))
    elements = np.array(table, object)
    return [elements[y.astype(np.int64)] for y in evaluate(node, opset, inputs, given)]
