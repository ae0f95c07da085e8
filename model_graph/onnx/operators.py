"""The table of ONNX's operators, each with the function that adds its node to a network.

Those that work element by element or only move elements are here, and the rest in `layers`.
Activations come from the table in `tensor_ir.ops.activations`.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from model_graph.nodes import UnsupportedError, Value
from model_graph.onnx import layers
from model_graph.onnx.calls import Call
from model_graph.onnx.failures import MalformedError
from tensor_ir.ops import formulas
from tensor_ir.ops.activations import ACTIVATIONS, Activation
from tensor_ir.ops.formulas import Formula, function, log, maximum, minimum, sqrt, square

_MAPS: dict[str, Formula] = {
    **{name: function(name.lower()) for name in ("Exp", "Log", "Sqrt", "Erf", "Abs", "Floor", "Sin", "Cos")},
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.truediv,
    "Neg": operator.neg, "Ceil": formulas.ceil, "Reciprocal": formulas.reciprocal, "Where": formulas.select,
}  # fmt: skip
# For ReduceSum and the others: the formula before the reducer, the reducer, and the formula after it.
_REDUCTIONS: dict[str, tuple[Formula | None, str, Formula | None]] = {
    "Sum": (None, "sum", None), "Mean": (None, "mean", None),
    "Max": (None, "max", None), "Min": (None, "min", None),
    "L1": (abs, "sum", None), "L2": (square, "sum", sqrt),
    "SumSquare": (square, "sum", None), "LogSum": (None, "sum", log),
}  # fmt: skip
_SELU_BEFORE_OPSET_6 = replace(ACTIVATIONS["selu"], parameters={"alpha": 1.6732, "gamma": 1.0507})

# The attributes that a translation honours without looking at them, by the reason for that.
_PASSED_OVER = {
    # They only set the shapes of the outputs, which the translation is given.
    "Flatten": ("axis",), "Reshape": ("allowzero",), "Squeeze": ("axes",), "Unsqueeze": ("axes",),
    "Split": ("num_outputs", "split"),
    # They matter only in training, or for an output that must be unused.
    "BatchNormalization": ("momentum",), "Dropout": ("ratio", "seed"), "MaxPool": ("storage_order",),
    "Attention": ("qk_matmul_output_mode",),
    # Only a cast to the input's own type is taken.
    "Cast": ("round_mode", "saturate", "to"),
    # Before opset 7 this allowed the broadcasting that later ones always do. Its `axis` is refused.
    **dict.fromkeys(("Add", "Div", "Gemm", "Mul", "Pow", "Sub"), ("broadcast",)),
}  # fmt: skip


def translate(op_type: str, c: Call) -> list[Value]:
    """Adds a node to the network, and gives its leading outputs.

    Raises UnsupportedError unless every attribute has been honoured.
    """
    c.attributes.pass_over(["consumed_inputs", *_PASSED_OVER.get(op_type, ())])
    made = OPERATORS[op_type](c)
    c.attributes.refuse_unread()
    return made if isinstance(made, list) else [made]


def _map(formula: Formula, c: Call) -> Value:
    if "axis" in c.attributes:
        raise UnsupportedError("its axis broadcasts as opsets before 7 did")
    return c.net.map(formula, *c.inputs)


def _activation(activation: Activation, c: Call) -> Value:
    given = [c.get(name, default) for name, default in activation.parameters.items()]
    return c.net.activate(activation, c.x, given)


def _selu(c: Call) -> Value:
    return _activation(ACTIVATIONS["selu"] if c.opset >= 6 else _SELU_BEFORE_OPSET_6, c)


def _prelu(c: Call) -> Value:
    """Adds a leaky ReLU whose slope is a tensor."""
    if c.opset < 7:
        raise UnsupportedError("it broadcasts as opsets before 7 did")
    return _map(ACTIVATIONS["leaky_relu"].formula, c)


def _gelu(c: Call) -> Value:
    is_tanh = c.attributes.choice("approximate", "none", "tanh") == "tanh"
    return _activation(ACTIVATIONS["gelu_tanh" if is_tanh else "gelu"], c)


def _pairwise(formula: Formula, c: Call) -> Value:
    """Combines any number of inputs from left to right, with a node for each pair."""
    if len(c.inputs) == 1:
        return _reshape(c)
    return reduce(partial(c.net.map, formula), c.inputs[1:], c.x)


def _power(c: Call) -> Value:
    exponent = c.input(1).literal
    keeps_floats = "float" in c.x.dtype and c.x.shape == c.shapes[0]
    if exponent is None or not math.isfinite(exponent) or not keeps_floats:
        raise UnsupportedError("it is no power of floats by one constant")
    return c.net.map(lambda x: x**exponent, c.x)


def _clip(c: Call) -> Value:
    """Adds a node for each bound that is given, as an attribute or in later opsets as an input."""
    x = c.x
    for position, name, formula in ((1, "min", maximum), (2, "max", minimum)):
        bound = c.net.number(c.get(name)) if name in c.attributes else c.optional(position)
        if bound:
            if bound.size != 1 or math.isnan(bound.literal or 0):
                raise MalformedError(f"its {name} is not one number")
            x = c.net.map(formula, x, bound)
    return _reshape(c) if x is c.x else x


def _reshape(c: Call) -> Value:
    """Gives the input the shape that has been inferred for the output."""
    if math.prod(c.shapes[0]) != c.x.size:
        raise MalformedError("its output has another number of elements than its input")
    return c.net.reshape(c.x, c.shapes[0])


def _dropout(c: Call) -> Value:
    """Passes the input on, as dropout does in inference."""
    if any(c.numbers("training_mode", 2) or ()):
        raise UnsupportedError("it is in training mode")
    if c.opset < 7 and not c.get("is_test"):
        raise UnsupportedError("it is in training mode, since is_test is not set")
    return _reshape(c)


def _transpose(c: Call) -> Value:
    rank = len(c.x.shape)
    order = c.get("perm", range(rank)[::-1])
    if sorted(order) != list(range(rank)):
        raise MalformedError("its perm must name each dimension once")
    return c.net.transpose(c.x, order)


def _expand(c: Call) -> Value:
    pairs = zip(c.x.shape[::-1], c.shapes[0][::-1], strict=False)
    if len(c.x.shape) > len(c.shapes[0]) or any(old not in (1, new) for old, new in pairs):
        raise MalformedError("its input does not broadcast to its output")
    return c.net.repeat(c.x, c.shapes[0])


def _slice(c: Call) -> Value:
    starts, ends = c.numbers("starts", 1) or [], c.numbers("ends", 2) or []
    axes = c.distinct_dimensions("axes", c.numbers("axes", 3) or range(len(starts)))
    steps = c.numbers("steps", 4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise MalformedError(
            "its starts, ends, axes and steps must be equally many, with no step 0"
        )
    ranges = list(map(range, c.x.shape))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards from before the first element, ONNX takes that element and Python none.
        ranges[axis] = ranges[axis][max(start, -c.x.shape[axis]) : end : step]
    return c.net.slice(c.x, ranges)


def _split(c: Call) -> list[Value]:
    ranges, axis, parts = list(map(range, c.x.shape)), c.axis(0), []
    sizes = [shape[axis] if len(shape) == len(ranges) else -1 for shape in c.shapes]
    if min(sizes) < 0 or sum(sizes) != c.x.shape[axis]:
        raise MalformedError("its parts do not add up to its input")
    ranges[axis] = range(0)
    for size in sizes:
        ranges[axis] = range(ranges[axis].stop, ranges[axis].stop + size)
        parts.append(c.net.slice(c.x, list(ranges)))
    return parts


def _pad(c: Call) -> Value:
    c.attributes.choice("mode", "constant")
    named, pads = c.numbers("axes", 3), c.numbers("pads", 1) or []
    axes = c.distinct_dimensions("axes", range(len(c.x.shape)) if named is None else named)
    if len(pads) != 2 * len(axes):
        raise MalformedError("its pads must be two numbers for each axis")
    fill = c.numbers("value", 2) or [0.0]
    if len(fill) > 1 or not isinstance(fill[0], int | float) or math.isnan(fill[0]):
        raise UnsupportedError("its value is not one number")
    before, shape = [0] * len(c.x.shape), list(c.x.shape)
    for axis, first, last in zip(axes, pads, pads[len(axes) :], strict=False):
        if min(first, 0) + min(last, 0) < -shape[axis]:
            raise MalformedError("its pads take away more than its input has")
        before[axis] = first
        shape[axis] += first + last
    return c.net.pad(c.x, before, shape, float(fill[0]))


OPERATORS: dict[str, Callable[[Call], Value | list[Value]]] = {
    **{name: partial(_map, formula) for name, formula in _MAPS.items()},
    **{entry.onnx: partial(_activation, entry) for entry in ACTIVATIONS.values() if entry.onnx},
    **{f"Reduce{name}": partial(layers.reduction, *form) for name, form in _REDUCTIONS.items()},
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    "Sum": partial(_pairwise, operator.add),
    "Max": partial(_pairwise, maximum),
    "Min": partial(_pairwise, minimum),
    "Selu": _selu,  # in place of the table's, since its defaults depend on the opset
    "PRelu": _prelu,
    "Gelu": _gelu,
    "Pow": _power,
    "Clip": _clip,
    "Cast": _reshape,  # the importer takes only a cast to the input's own type
    "Dropout": _dropout,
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
    "Transpose": _transpose,
    "Expand": _expand,
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
}
