"""ONNX's operators, in terms of a network's. Each function gives its node's outputs.

Those that work element by element or only move elements are here, and the rest in `layers`.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

from model_graph.builder import ACTIVATIONS
from model_graph.nodes import UnsupportedError, Value
from model_graph.onnx import layers
from model_graph.onnx.calls import Call
from model_graph.onnx.failures import MalformedError
from tensor_ir.expression import UNARY_FUNCTIONS

_MAPS = {
    **{name.title(): f"{name}({{0}})" for name in UNARY_FUNCTIONS if name != "rsqrt"},
    "Add": "{0} + {1}", "Sub": "{0} - {1}", "Mul": "{0} * {1}", "Div": "{0} / {1}", "Neg": "-{0}",
    "Ceil": "-floor(-{0})", "Reciprocal": "1 / {0}", "Softsign": "{0} / (1 + abs({0}))",
    "Where": "where({0} != 0, {1}, {2})",
    "Softplus": ACTIVATIONS["softplus"], "HardSwish": ACTIVATIONS["hard_swish"], "Mish": ACTIVATIONS["mish"],
}  # fmt: skip
_LEAKY = "where({0} < 0, {0} * {1}, {0})"
_SCALED_MAPS = {  # a template, and the attributes that fill it with their defaults
    "LeakyRelu": (_LEAKY, {"alpha": 0.01}),
    "Elu": ("where({0} < 0, {1} * (exp({0}) - 1), {0})", {"alpha": 1.0}),
    "HardSigmoid": ("minimum(relu({1} * {0} + {2}), 1)", {"alpha": 0.2, "beta": 0.5}),
    "Swish": ("{0} * sigmoid({1} * {0})", {"alpha": 1.0}),
}  # fmt: skip
_REDUCTIONS = {  # what comes before, the reducer, and what comes after
    "Sum": ("", "sum", ""), "Mean": ("", "mean", ""), "Max": ("", "max", ""), "Min": ("", "min", ""),
    "L1": ("abs({0})", "sum", ""), "L2": ("{0} ** 2", "sum", "sqrt({0})"),
    "SumSquare": ("{0} ** 2", "sum", ""), "LogSum": ("", "sum", "log({0})"),
}  # fmt: skip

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


def translate(operator: str, c: Call) -> list[Value]:
    """Adds a node to the network, and gives its leading outputs.

    Raises UnsupportedError unless every attribute has been honoured.
    """
    c.attributes.pass_over(["consumed_inputs", *_PASSED_OVER.get(operator, ())])
    made = OPERATORS[operator](c)
    c.attributes.refuse_unread()
    return made if isinstance(made, list) else [made]


def _map(template: str, c: Call) -> Value:
    if "axis" in c.attributes:
        raise UnsupportedError("its axis broadcasts as opsets before 7 did")
    return c.net.map(template, *c.inputs)


def _scaled_map(template: str, defaults: dict[str, float], c: Call) -> Value:
    return c.net.map(template, c.x, *(c.net.number(c.get(*item)) for item in defaults.items()))


def _selu(c: Call) -> Value:
    alpha, gamma = (1.67326319, 1.05070102) if c.opset >= 6 else (1.6732, 1.0507)
    template = "{2} * where({0} < 0, {1} * (exp({0}) - 1), {0})"
    return _scaled_map(template, {"alpha": alpha, "gamma": gamma}, c)


def _prelu(c: Call) -> Value:
    if c.opset < 7:
        raise UnsupportedError("it broadcasts as opsets before 7 did")
    return _map(_LEAKY, c)


def _gelu(c: Call) -> Value:
    is_tanh = c.attributes.choice("approximate", "none", "tanh") == "tanh"
    return c.net.map(ACTIVATIONS["gelu_tanh" if is_tanh else "gelu"], c.x)


def _folded(template: str, c: Call) -> Value:
    return reduce(partial(c.net.map, template), c.inputs[1:], c.x) if c.inputs[1:] else _reshape(c)


def _power(c: Call) -> Value:
    exponent = c.input(1).literal
    is_constant = exponent is not None and math.isfinite(exponent)
    if not is_constant or "float" not in c.x.dtype or c.x.shape != c.shapes[0]:
        raise UnsupportedError("it is no power of floats by one constant")
    return c.net.map(f"{{0}} ** {exponent!r}", c.x)


def _clip(c: Call) -> Value:
    x = c.x
    for position, name, function in ((1, "min", "maximum"), (2, "max", "minimum")):
        if bound := c.net.number(c.get(name)) if name in c.attributes else c.optional(position):
            if bound.size != 1 or math.isnan(bound.literal or 0):
                raise MalformedError(f"its {name} is not one number")
            x = c.net.map(f"{function}({{0}}, {{1}})", x, bound)
    return _reshape(c) if x is c.x else x


def _reshape(c: Call) -> Value:
    if math.prod(c.shapes[0]) != c.x.size:
        raise MalformedError("its output has another number of elements than its input")
    return c.net.reshape(c.x, c.shapes[0])


def _dropout(c: Call) -> Value:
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
    **{name: partial(_map, template) for name, template in _MAPS.items()},
    **{name: partial(_scaled_map, *form) for name, form in _SCALED_MAPS.items()},
    **{f"Reduce{name}": partial(layers.reduction, *form) for name, form in _REDUCTIONS.items()},
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    "Sum": partial(_folded, "{0} + {1}"),
    "Max": partial(_folded, "maximum({0}, {1})"),
    "Min": partial(_folded, "minimum({0}, {1})"),
    "Selu": _selu,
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
