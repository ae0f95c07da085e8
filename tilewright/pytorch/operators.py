"""The table of ATen's operators, each with the function that adds its node to a network.

Each function gives the operator's first output. Activations come from the table in
`tensor_ir.ops.activations`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from model_graph.builder import Network
from model_graph.nodes import Kind, UnsupportedError, Value
from tensor_ir.ops import formulas
from tensor_ir.ops.activations import ACTIVATIONS, Activation
from tensor_ir.ops.contractions import SHIFTED_MEAN
from tensor_ir.ops.formulas import Formula, function, maximum, minimum, rsqrt, select, sqrt
from tensor_ir.ops.windows import Side

HALVES = ("float16", "bfloat16")


class Call(NamedTuple):
    """A call is one ATen node, with all that its translation is given."""

    net: Network
    given: dict[str, Any]  # by the names in its schema, with values for tensors
    shape: tuple[int, ...]  # of its first output
    device_type: str

    @property
    def x(self) -> Value:
        """Gives the first argument."""
        first: Value = next(iter(self.given.values()))
        return first

    def operand(self, name: str) -> Value:
        """Gives an argument that may be a tensor or a number as a value."""
        value = self.given[name]
        return value if isinstance(value, Value) else self.net.number(value)

    def narrowed(self, name: str) -> float:
        """Gives a number argument, rounded to the dtype of the first operand if that has 16 bits."""
        dtype = getattr(torch, self.x.dtype) if self.x.dtype in HALVES else torch.float64
        return float(torch.tensor(self.given[name], dtype=dtype, device="cpu"))

    def each(self, name: str, rank: int) -> list[int]:
        """Gives an argument of a window, such as its stride, as one number for each dimension."""
        default = 0 if name == "padding" else 1
        values = self.given.get(name) or default
        listed = list(values) if isinstance(values, Sequence) else [values]
        return listed * (rank // len(listed))

    def sides(self, window: Sequence[int]) -> list[Side]:
        """Gives how a window moves. Without a stride, as a pool may be, it moves by its own size."""
        rank = len(window)
        strides = self.each("stride", rank) if self.given["stride"] else window
        pads = self.each("padding", rank)
        return list(map(Side, window, strides, self.each("dilation", rank), pads, pads))


def _map(formula: Formula, *others: str) -> Callable[[Call], Value]:
    """Gives the translation that applies a formula to the first argument and to the `others`."""
    return lambda c: c.net.map(formula, c.x, *map(c.operand, others))


def _activation(activation: Activation, c: Call) -> Value:
    """Adds an activation, unless the operator has an argument that the table's entry does not list."""
    for name in list(c.given)[1:]:
        if name not in activation.aten_parameters:
            raise UnsupportedError(f"its argument {name} has no program")
    return c.net.activate(activation, c.x, [c.given[name] for name in activation.aten_parameters])


def _gelu(c: Call) -> Value:
    is_tanh = c.given["approximate"] == "tanh"
    return c.net.activate(ACTIVATIONS["gelu_tanh" if is_tanh else "gelu"], c.x)


def _arithmetic(formula: Formula, c: Call) -> Value:
    if c.given.get("alpha", 1) != 1 or c.given.get("rounding_mode"):
        raise UnsupportedError("it scales or rounds")
    return c.net.map(formula, c.x, c.operand("other"))


def _sum(formula: Formula, c: Call) -> Value:
    """Adds an addition or a subtraction.

    On a CPU, PyTorch narrows a number before it adds it, though not before it multiplies.
    """
    if c.device_type == "cpu" and not isinstance(c.given["other"], Value):
        c = c._replace(given=c.given | {"other": c.narrowed("other")})
    return _arithmetic(formula, c)


def _clamp(low: str, high: str, c: Call) -> Value:
    """Adds a node for each of the arguments `low` and `high` that is given."""
    x = c.x
    for name, formula in ((low, maximum), (high, minimum)):
        if c.given.get(name) is not None:
            x = c.net.map(formula, x, c.operand(name))
    return x


def _power(c: Call) -> Value:
    if not isinstance(c.x, Value) or isinstance(c.given["exponent"], Value):
        raise UnsupportedError("its exponent is a tensor")
    if not math.isfinite(exponent := c.narrowed("exponent")):
        raise UnsupportedError("its exponent is not finite")
    # PyTorch takes these two as roots, which differ from powers at -inf and at -0.
    roots = {0.5: sqrt, -0.5: rsqrt}
    if exponent in roots and c.x.dtype == "float16":
        raise UnsupportedError("in float16 it is a root on some devices and a power on others")
    return c.net.map(roots.get(exponent, lambda x: x**exponent), c.x)


def _reshape(c: Call) -> Value:
    if "dtype" in c.given:
        raise UnsupportedError("it reads the bits as another dtype")
    return c.net.reshape(c.x, c.shape)


def _reduce(reducer: str, c: Call) -> Value:
    if not c.x.shape or "other" in c.given:
        raise UnsupportedError("it has nothing to reduce")
    dimensions = c.given.get("dim") or range(len(c.x.shape))
    return c.net.reduce(reducer, c.x, dimensions, bool(c.given.get("keepdim")))


def _linear(x: Value, weights: Value, bias: Value | None, c: Call) -> Value:
    """Adds `x @ weights + bias`, on `x` as it was before its rows were flattened.

    PyTorch flattens them first and unflattens them after, which would keep the product from sharing
    a kernel with its neighbours.
    """
    whole = x
    while (
        (node := whole.producer)
        and node.kind is Kind.RESHAPE
        and node.operands[0].shape[-1:] == x.shape[-1:]
    ):
        whole = node.operands[0]
    is_row_bias = bias is None or len(bias.shape) <= 1
    rows = whole if is_row_bias and len(whole.shape) > 1 else x
    return c.net.scale_and_shift(c.net.matmul(rows, weights), None, bias)


def _addmm(c: Call) -> Value:
    if (c.given["alpha"], c.given["beta"]) != (1, 1):
        raise UnsupportedError("it scales")
    return _linear(c.given["mat1"], c.given["mat2"], c.x, c)


def _convolution(c: Call) -> Value:
    weights, bias = c.given["weight"], c.given["bias"]
    build = c.net.convolve_transposed if c.given["transposed"] else c.net.convolve
    y = build(c.x, weights, c.sides(weights.shape[2:]), c.given["groups"], c.shape)
    return c.net.scale_and_shift(y, None, bias and c.net.along_channels(bias, y))


def _pool(reducer: str, rank: int, c: Call) -> Value:
    if c.given.get("divisor_override"):
        raise UnsupportedError("it has its own divisor")
    sides = c.sides(c.each("kernel_size", rank))
    return c.net.pool(reducer, c.x, sides, c.shape, bool(c.given.get("count_include_pad")))


def _batch_norm(c: Call) -> Value:
    if c.given.get("training"):
        raise UnsupportedError("it takes its statistics from its input")
    scale, shift = c.given["weight"] or c.net.number(1), c.given["bias"] or c.net.number(0)
    return c.net.batch_norm(
        c.x, scale, shift, c.given["running_mean"], c.given["running_var"], c.given["eps"]
    )


def _layer_norm(c: Call) -> Value:
    """Adds a layer norm. PyTorch's own mean of equal values is exact, so a constant row must give zeros."""
    dimensions = range(-len(c.given["normalized_shape"]), 0)
    normal = c.net.standardize(c.x, dimensions, c.given["eps"], SHIFTED_MEAN)
    return c.net.scale_and_shift(normal, c.given["weight"], c.given["bias"])


def _attention(c: Call) -> Value:
    mask, scale = c.given.get("attn_mask") or c.given.get("attn_bias"), c.given["scale"]
    scale = 1 / math.sqrt(c.x.shape[-1]) if scale is None else scale
    return c.net.attend(c.x, c.given["key"], c.given["value"], scale, mask, c.given["is_causal"])


def _swap(c: Call) -> Value:
    """Adds a transpose of two dimensions, which are the first two for `t`."""
    order = list(range(len(c.x.shape)))
    if len(order) > 1:
        first, second = c.given.get("dim0", 0), c.given.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    return c.net.transpose(c.x, order)


def _slice(c: Call) -> Value:
    ranges, dimension = list(map(range, c.x.shape)), c.given["dim"]
    ranges[dimension] = ranges[dimension][c.given["start"] : c.given["end"] : c.given["step"]]
    return _reshape(c) if c.shape == c.x.shape else c.net.slice(c.x, ranges)


def _pad(c: Call) -> Value:
    """Adds a padding. PyTorch lists both ends of the last dimension, then of the one before it."""
    listed = c.given["pad"][::2][::-1]
    before = [0] * (len(c.shape) - len(listed)) + list(listed)
    return c.net.pad(c.x, before, c.shape, float(c.given["value"]))


# These have the same name in ATen as in the language.
_FUNCTIONS = ("exp", "log", "sqrt", "rsqrt", "erf", "abs", "floor", "sin", "cos")
_RESHAPES = ("view", "_unsafe_view", "clone", "squeeze", "unsqueeze", "alias", "detach")
_ATTENTIONS = (
    "flash_attention_for_cpu",
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
)
OPERATORS: dict[str, Callable[[Call], Value]] = {
    **{name: _map(function(name)) for name in _FUNCTIONS},
    **{entry.aten: partial(_activation, entry) for entry in ACTIVATIONS.values() if entry.aten},
    **{f"_scaled_dot_product_{name}": _attention for name in _ATTENTIONS},
    **dict.fromkeys(_RESHAPES, _reshape),
    "neg": _map(operator.neg),
    "reciprocal": _map(formulas.reciprocal),
    "maximum": _map(maximum, "other"),
    "minimum": _map(minimum, "other"),
    "masked_fill": _map(lambda x, mask, value: select(mask, value, x), "mask", "value"),
    "where": _map(select, "self", "other"),
    "gelu": _gelu,
    "add": partial(_sum, operator.add),
    "sub": partial(_sum, operator.sub),
    "rsub": partial(_sum, lambda x, other: other - x),
    "mul": partial(_arithmetic, operator.mul),
    "div": partial(_arithmetic, operator.truediv),
    "pow": _power,
    "clamp": partial(_clamp, "min", "max"),
    "hardtanh": partial(_clamp, "min_val", "max_val"),
    "sum": partial(_reduce, "sum"),
    "mean": partial(_reduce, "mean"),
    "amax": partial(_reduce, "max"),
    "amin": partial(_reduce, "min"),
    "mm": lambda c: _linear(c.x, c.given["mat2"], None, c),
    "addmm": _addmm,
    "bmm": lambda c: c.net.matmul(c.x, c.given["mat2"]),
    "convolution": _convolution,
    "max_pool2d_with_indices": partial(_pool, "max", 2),
    "max_pool3d_with_indices": partial(_pool, "max", 3),
    "avg_pool2d": partial(_pool, "mean", 2),
    "avg_pool3d": partial(_pool, "mean", 3),
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "cudnn_batch_norm": lambda c: _batch_norm(
        c._replace(given=c.given | {"eps": c.given["epsilon"]})
    ),
    "native_layer_norm": _layer_norm,
    "_softmax": lambda c: c.net.softmax(c.x, [c.given["dim"]]),
    "_log_softmax": lambda c: c.net.softmax(c.x, [c.given["dim"]], is_logarithm=True),
    "t": _swap,
    "transpose": _swap,
    "permute": lambda c: c.net.transpose(c.x, c.given["dims"]),
    "expand": lambda c: (
        _reshape(c) if math.prod(c.shape) == c.x.size else c.net.repeat(c.x, c.shape)
    ),
    "slice": _slice,
    "constant_pad_nd": _pad,
}
