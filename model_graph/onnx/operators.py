"""The table of ONNX's operators, each with the function that adds its node to a network.

The functions are in `elementwise`, in `moves` for those that only move elements, in `layers` for those
that sum, and in `quantized`, `resizing`, `grid_sampling` and `recurrent`.
"""

import operator
from collections.abc import Callable
from functools import partial

from model_graph.nodes import Value
from model_graph.onnx import (
    elementwise,
    grid_sampling,
    layers,
    moves,
    quantized,
    recurrent,
    resizing,
)
from model_graph.onnx.calls import Call
from model_graph.onnx.graphs import CONTRIBUTED, is_standard
from tensor_ir.ops import formulas
from tensor_ir.ops.activations import ACTIVATIONS
from tensor_ir.ops.formulas import (
    Formula,
    function,
    less,
    log,
    maximum,
    minimum,
    relu,
    sqrt,
    square,
)
from tensor_ir.ops.integers import at_most, differs, equal

_OF_FLOATS: dict[str, Formula] = {
    **{name: function(name.lower()) for name in ("Exp", "Log", "Sqrt", "Erf", "Floor", "Sin", "Cos")},
    "Ceil": formulas.ceil, "Reciprocal": formulas.reciprocal, "Round": formulas.round_to_even,
}  # fmt: skip
_ARITHMETIC: dict[str, Formula] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Neg": operator.neg, "Abs": abs,
}  # fmt: skip
_EXACT: dict[str, Formula] = {
    "Where": formulas.select, "Sign": formulas.sign, "Relu": relu,
    "And": minimum, "Or": maximum, "Not": lambda x: 1 - x,
}  # fmt: skip
_TESTS: dict[str, Formula] = {
    "Equal": equal, "Xor": differs, "IsNaN": lambda x: differs(x, x),
    "Less": less, "Greater": lambda a, b: less(b, a),
    "LessOrEqual": at_most, "GreaterOrEqual": lambda a, b: at_most(b, a),
}  # fmt: skip
# For ReduceSum and the others: the formula before the reducer, the reducer, and the formula after it.
_REDUCTIONS: dict[str, tuple[Formula | None, str, Formula | None]] = {
    "Sum": (None, "sum", None), "Mean": (None, "mean", None),
    "Max": (None, "max", None), "Min": (None, "min", None),
    "L1": (abs, "sum", None), "L2": (square, "sum", sqrt),
    "SumSquare": (square, "sum", None), "LogSum": (None, "sum", log),
}  # fmt: skip

# The attributes that a translation honours without looking at them, by the reason for that.
_PASSED_OVER = {
    # They only set the shapes of the outputs, which the translation is given.
    "Flatten": ("axis",), "Reshape": ("allowzero",), "Squeeze": ("axes",), "Unsqueeze": ("axes",),
    "Split": ("num_outputs", "split"),
    # They matter only in training, or for an output that must be unused.
    "BatchNormalization": ("momentum",), "Dropout": ("ratio", "seed"), "MaxPool": ("storage_order",),
    "Attention": ("qk_matmul_output_mode",),
    # They set the output's type, or matter only for 8-bit floats, which are refused.
    **dict.fromkeys(("Cast", "CastLike"), ("round_mode", "saturate", "to")),
    # Before opset 7 this allowed the broadcasting that later ones always do. Its `axis` is refused.
    **dict.fromkeys(("Add", "Div", "Gemm", "Mul", "Pow", "Sub"), ("broadcast",)),
}  # fmt: skip


def has_translation(domain: str, op_type: str) -> bool:
    if domain == CONTRIBUTED:
        return op_type in _CONTRIBUTED_OPERATORS
    return is_standard(domain) and op_type in OPERATORS


def translate(op_type: str, c: Call) -> list[Value]:
    """Adds a node to the network, and gives its leading outputs.

    Raises UnsupportedError unless every attribute has been honoured.
    """
    c.attributes.pass_over(["consumed_inputs", *_PASSED_OVER.get(op_type, ())])
    made = (OPERATORS.get(op_type) or _CONTRIBUTED_OPERATORS[op_type])(c)
    c.attributes.refuse_unread()
    return made if isinstance(made, list) else [made]


OPERATORS: dict[str, Callable[[Call], Value | list[Value]]] = {
    **{e.onnx: partial(elementwise.activation, e) for e in ACTIVATIONS.values() if e.onnx},
    **{name: partial(elementwise.of_floats, formula) for name, formula in _OF_FLOATS.items()},
    **{name: partial(elementwise.arithmetic, formula) for name, formula in _ARITHMETIC.items()},
    **{name: partial(elementwise.exact, formula) for name, formula in _EXACT.items()},
    **{name: partial(elementwise.test, condition) for name, condition in _TESTS.items()},
    **{f"Reduce{name}": partial(layers.reduction, *form) for name, form in _REDUCTIONS.items()},
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), moves.reshape),
    **dict.fromkeys(("Cast", "CastLike"), elementwise.cast),
    "Sum": partial(elementwise.pairwise, operator.add),
    "Max": partial(elementwise.pairwise, maximum),
    "Min": partial(elementwise.pairwise, minimum),
    "Mean": elementwise.mean,
    "Div": elementwise.divide,
    "Mod": elementwise.remainder,
    "IsInf": elementwise.is_infinite,
    "Selu": elementwise.selu,  # in place of the table's, since its defaults depend on the opset
    "PRelu": elementwise.prelu,
    "Gelu": elementwise.gelu,
    "Pow": elementwise.power,
    "Clip": elementwise.clip,
    "Dropout": moves.dropout,
    "Conv": partial(layers.convolution, False),
    "ConvTranspose": partial(layers.convolution, True),
    "MaxPool": partial(layers.pool, "max"),
    "AveragePool": partial(layers.pool, "mean"),
    "GlobalMaxPool": partial(layers.global_pool, "max"),
    "GlobalAveragePool": partial(layers.global_pool, "mean"),
    "LRN": layers.response_norm,
    "MatMul": layers.matmul,
    "Gemm": layers.gemm,
    "Einsum": layers.einsum,
    "Softmax": partial(layers.softmax, False),
    "LogSoftmax": partial(layers.softmax, True),
    "LayerNormalization": partial(layers.row_norm, True),
    "RMSNormalization": partial(layers.row_norm, False),
    "InstanceNormalization": layers.instance_norm,
    "BatchNormalization": layers.batch_norm,
    "Attention": layers.attention,
    "GroupNormalization": layers.group_norm,
    "LSTM": recurrent.lstm,
    "GRU": recurrent.gru,
    "RNN": recurrent.rnn,
    "ReduceLogSumExp": layers.log_sum_exp,
    "ArgMax": partial(layers.place_of_extreme, "argmax"),
    "ArgMin": partial(layers.place_of_extreme, "argmin"),
    "CumSum": layers.prefix_sum,
    "Transpose": moves.transpose,
    "Expand": moves.expand,
    "Slice": moves.strided_slice,
    "Split": moves.split,
    "Range": moves.count_up,
    "ConstantOfShape": moves.filled,
    "Pad": moves.pad,
    "Concat": moves.concatenate,
    "Tile": moves.tile,
    "Trilu": moves.triangle,
    "DepthToSpace": moves.depth_to_space,
    "SpaceToDepth": moves.space_to_depth,
    "Gather": moves.gather,
    "GatherElements": moves.gather_elements,
    "GatherND": moves.gather_points,
    "ScatterND": moves.scatter_points,
    "ScatterElements": moves.scatter_elements,
    "TopK": moves.top,
    "Resize": resizing.resize,
    "GridSample": grid_sampling.grid_sample,
    "QuantizeLinear": quantized.quantize,
    "DequantizeLinear": quantized.dequantize,
    "DynamicQuantizeLinear": quantized.quantize_dynamically,
    "MatMulInteger": quantized.integer_matmul,
    "ConvInteger": quantized.integer_convolution,
}
_CONTRIBUTED_OPERATORS = {"MatMulNBits": quantized.block_matmul}
