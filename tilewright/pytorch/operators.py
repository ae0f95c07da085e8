"""ATen's operators, in terms of a network's. Each function gives its node's first output."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from model_graph.builder import ACTIVATIONS, Network
from model_graph.nodes import Kind, UnsupportedError, Value
from model_graph.primitives import SHIFTED_MEAN, Side
from tensor_ir.expression import UNARY_FUNCTIONS

HALVES = ("float16", "bfloat16")


class Call(NamedTuple):
    net: Network
    given: dict[str, Any]  # by the names in its schema, with values for tensors
    shape: tuple[int, ...]  # of its first output
    device_type: str

    @property
    def x(self) -> Value:
        first: Value = next(iter(self.given.values()))
        return first

    def operand(self, name: str) -> Value:
        value = self.given[name]
        return value if isinstance(value, Value) else self.net.number(value)

    def narrowed(self, name: str) -> float:
        """A number argument, rounded to the dtype of the first operand if that has 16 bits."""
        dtype = getattr(torch, self.x.dtype) if self.x.dtype in HALVES else torch.float64
        return float(torch.tensor(self.given[name], dtype=dtype, device="cpu"))

    def each(self, name: str, rank: int) -> list[int]:
        values = self.given.get(name) or 1 - name.endswith("padding")
        listed = list(values) if isinstance(values, Sequence) else [values]
        return listed * (rank // len(listed))

    def sides(self, window: Sequence[int]) -> list[Side]:
        rank = len(window)
        strides = self.each("stride", rank) if self.given["stride"] else window
        pads = self.each("padding", rank)
        return list(map(Side, window, strides, self.each("dilation", rank), pads, pads))


def _map(template: str, *others: str) -> Callable[[Call], Value]:
    return lambda c: c.net.map(template, c.x, *map(c.operand, others))


def _arithmetic(template: str, c: Call) -> Value:
    if c.given.get("alpha", 1) != 1 or c.given.get("rounding_mode"):
        raise UnsupportedError("it scales or rounds")
    return c.net.map(template, c.x, c.operand("other"))


def _sum(template: str, c: Call) -> Value:
    """On a CPU, PyTorch narrows a number before it adds it, though not before it multiplies."""
    if c.device_type == "cpu" and not isinstance(c.given["other"], Value):
        c = c._replace(given=c.given | {"other": c.narrowed("other")})
    return _arithmetic(template, c)


def _clamp(low: str, high: str, c: Call) -> Value:
    x = c.x
    for name, function in ((low, "maximum"), (high, "minimum")):
        if c.given.get(name) is not None:
            x = c.net.map(f"{function}({{0}}, {{1}})", x, c.operand(name))
    return x


def _power(c: Call) -> Value:
    if not isinstance(c.x, Value) or isinstance(c.given["exponent"], Value):
        raise UnsupportedError("its exponent is a tensor")
    if not math.isfinite(exponent := c.narrowed("exponent")):
        raise UnsupportedError("its exponent is not finite")
    # PyTorch takes these two as roots, which differ from powers at -inf and at -0.
    roots = {0.5: "sqrt({0})", -0.5: "rsqrt({0})"}
    if exponent in roots and c.x.dtype == "float16":
        raise UnsupportedError("in float16 it is a root on some devices and a power on others")
    return c.net.map(roots.get(exponent, f"{{0}} ** {exponent!r}"), c.x)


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
    """PyTorch flattens the rows first and unflattens them after, which would hide the neighbours."""
    whole = x
    while (
        (node := whole.producer)
        and node.kind is Kind.RESHAPE
        and node.operands[0].shape[-1:] == x.shape[-1:]
    ):
        whole = node.operands[0]
    is_row_bias = bias is None or len(bias.shape) <= 1
    return c.net.scale_and_shift(
        c.net.matmul(whole if is_row_bias and len(whole.shape) > 1 else x, weights), None, bias
    )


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
    """PyTorch's own mean of equal values is exact, so a constant row must give zeros."""
    dimensions = range(-len(c.given["normalized_shape"]), 0)
    normal = c.net.normalize(c.x, dimensions, c.given["eps"], centre=SHIFTED_MEAN)
    return c.net.scale_and_shift(normal, c.given["weight"], c.given["bias"])


def _attention(c: Call) -> Value:
    mask, scale = c.given.get("attn_mask") or c.given.get("attn_bias"), c.given["scale"]
    scale = 1 / math.sqrt(c.x.shape[-1]) if scale is None else scale
    return c.net.attend(c.x, c.given["key"], c.given["value"], scale, mask, c.given["is_causal"])


def _swap(c: Call) -> Value:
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
    before = [*c.given["pad"][::2], *[0] * len(c.shape)][: len(c.shape)][::-1]
    return c.net.pad(c.x, before, c.shape, float(c.given["value"]))


_RESHAPES = ("view", "_unsafe_view", "clone", "squeeze", "unsqueeze", "alias", "detach")
_ATTENTIONS = (
    "flash_attention_for_cpu",
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
)
OPERATORS: dict[str, Callable[[Call], Value]] = {
    **{name: _map(f"{name}({{0}})") for name in UNARY_FUNCTIONS},
    **{name: _map(ACTIVATIONS[name]) for name in ("silu", "mish")},
    **{f"_scaled_dot_product_{name}": _attention for name in _ATTENTIONS},
    **dict.fromkeys(_RESHAPES, _reshape),
    "neg": _map("-{0}"),
    "reciprocal": _map("1 / {0}"),
    "hardswish": _map(ACTIVATIONS["hard_swish"]),
    "hardsigmoid": _map("minimum(relu({0} + 3), 6) / 6"),
    "leaky_relu": _map("where({0} < 0, {0} * {1}, {0})", "negative_slope"),
    "maximum": _map("maximum({0}, {1})", "other"),
    "minimum": _map("minimum({0}, {1})", "other"),
    "masked_fill": _map("where({1} != 0, {2}, {0})", "mask", "value"),
    "where": _map("where({0} != 0, {1}, {2})", "self", "other"),
    "gelu": lambda c: c.net.map(
        ACTIVATIONS["gelu_tanh" if c.given["approximate"] == "tanh" else "gelu"], c.x
    ),
    "add": partial(_sum, "{0} + {1}"),
    "sub": partial(_sum, "{0} - {1}"),
    "rsub": partial(_sum, "{1} - {0}"),
    "mul": partial(_arithmetic, "{0} * {1}"),
    "div": partial(_arithmetic, "{0} / {1}"),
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
