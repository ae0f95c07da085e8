"""Works out the elements of small constants, such as the arithmetic on shapes that exporters leave.

    sizes = Shape(x)                     [2, 3, 4], since the shape of x is known
    rows = Slice(sizes, [0], [1])        folds to [2]
    y = Reshape(x, Concat(rows, [-1]))   the Concat folds to [2, -1], so y has the shape (2, 12)

ONNX's reference evaluator does the arithmetic.
"""

import math
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from model_graph.onnx import limits
from model_graph.onnx.expansions import opset_for
from model_graph.onnx.inference import Tensors, form_of, with_plain_names
from model_graph.onnx.tensors import PastLimitError, Tensor, span

# The operators whose work is bounded by the sizes of their inputs and outputs. That of a pool, a
# convolution, a resize or an einsum also grows with its attributes, so those are never folded.
_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    Cast CastLike Ceil Celu Clip Cos Cosh DequantizeLinear Div Elu Equal Erf Exp Expm1 Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Log1p Max
    Mean Min Mish Mod Mul Neg Not Or Pow PRelu QuantizeLinear Reciprocal Relu Round Selu Sigmoid Sign
    Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh Where Xor
"""
_MOVING = """
    Concat ConstantOfShape Expand EyeLike Flatten Gather GatherElements GatherND Identity OneHot Pad
    Range Reshape ScatterElements ScatterND Slice Split Squeeze Tile Transpose Trilu Unsqueeze
"""
_REDUCING = """
    ArgMax ArgMin CumSum Gemm GlobalAveragePool GlobalMaxPool LogSoftmax MatMul ReduceL1 ReduceL2
    ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
    Softmax TopK
"""
FOLDED = frozenset((_ELEMENTWISE + _MOVING + _REDUCING).split())

_ONE_AXIS_SOFTMAX_OPSET = 13
_STAND_IN_ELEMENTS = 8  # a ConstantOfShape with more floats than this stands in for weights


class Folding:
    """Folds the nodes of one model. It counts its work against a limit, and does equal work once."""

    def __init__(self, opset: int) -> None:
        self._opset, self._elements = opset, 0
        self._cache: dict[Hashable, Tensors] = {}

    def fold(self, node: Any, inputs: Tensors, outputs: Tensors) -> Tensors:
        """Gives a node's outputs with their elements, or unchanged if the node cannot be folded.

        It can be if its inputs' elements are known, and its outputs are known to be small.
        """
        given, made = [x for x in inputs if x], [y for y in outputs if y]
        if (
            node.op_type not in FOLDED
            or any(x.elements is None for x in given)
            or len(made) < len(outputs)
            or not all(y.is_small and y.dtype != "object" for y in made)
        ):
            return outputs
        key = (form_of(node), tuple(x.key if x else None for x in inputs))
        if key not in self._cache:
            self._elements += sum(span(tensor.shape or ()) for tensor in given + made)
            if self._elements > limits.FOLDED_ELEMENTS:
                raise PastLimitError(
                    f"takes constant folding past the limit of {limits.FOLDED_ELEMENTS:,} elements"
                )
            is_wanted = _is_worth_folding(node.op_type, [x.elements for x in given], made[0])
            self._cache[key] = self._evaluate(node, given, made) if is_wanted else outputs
        return self._cache[key]

    def _evaluate(self, node: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Tensors:
        """Runs one node in ONNX's evaluator. If that fails, the outputs stay without elements."""
        try:
            results = evaluate(node, self._opset, inputs, [x.elements for x in inputs])
        except Exception:  # its operators raise all kinds, as for an index that is out of range
            return outputs
        return [y.holding(result) for y, result in zip(outputs, results, strict=True)]


def evaluate(
    node: Any, opset: int, inputs: Sequence[Tensor], arrays: Sequence[Any]
) -> list[NDArray[Any]]:
    """Runs one node in ONNX's evaluator, on an array for each input that the node names."""
    # This import takes a second, and many models need none of it.
    from onnx.reference import ReferenceEvaluator

    if node.op_type in ("Softmax", "LogSoftmax") and opset < _ONE_AXIS_SOFTMAX_OPSET:
        return [_old_softmax(node, inputs[0], arrays[0])]
    plain = with_plain_names(node)
    names = list(filter(None, plain.input))
    graph = helper.make_graph(
        [plain],
        "one node",
        [helper.make_value_info(name, x.type) for name, x in zip(names, inputs, strict=True)],
        [helper.make_empty_tensor_value_info(name) for name in plain.output if name],
    )
    feeds = dict(zip(names, arrays, strict=True))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        results = ReferenceEvaluator(graph, opsets={"": opset_for(node.op_type, opset)}).run(
            None, feeds
        )
    return [np.asarray(result) for result in results]


def _old_softmax(node: Any, tensor: Tensor, x: NDArray[Any]) -> NDArray[Any]:
    """Takes a softmax over all dimensions from its axis on. ONNX's evaluator would take only that one."""
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 1)
    rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
    along_rows = helper.make_node(node.op_type, ["x"], ["y"], axis=-1)
    matrix = Tensor.of_sizes(tensor.element_type, rows.shape)
    return evaluate(along_rows, _ONE_AXIS_SOFTMAX_OPSET, [matrix], [rows])[0].reshape(x.shape)


def _is_worth_folding(operator: str, inputs: Sequence[Any], output: Tensor) -> bool:
    """Rules out weights, and the cases in which a small output hides a large step towards it."""
    if operator == "ConstantOfShape":
        return "float" not in output.dtype or span(output.shape or ()) <= _STAND_IN_ELEMENTS
    return not has_hidden_work(operator, inputs, limits.KNOWN_ELEMENTS)


def has_hidden_work(operator: str, inputs: Sequence[Any], size: int) -> bool:
    """Says whether the evaluator may take a large step on the way to an output of this `size`.

    `inputs` has each input's array, or None if that is not known.
    """
    if operator == "Pad":  # a huge pad at one end could cancel against a huge crop at the other
        return len(inputs) < 2 or inputs[1] is None or bool((inputs[1] < 0).any())
    if operator == "Range":  # inference counts in the inputs' own type, which can wrap around
        if any(x is None for x in inputs):
            return True
        start, stop, step = (float(x.astype(float).sum()) for x in inputs)
        return not (step != 0 and (stop - start) / step <= size + 1)
    return False
