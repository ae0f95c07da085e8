"""Translates the ATen operators that sum: products, windows, reductions, norms and attention."""

import math
import operator

from model_graph.nodes import Kind, UnsupportedError, Value
from tensor_ir.ops.contractions import SHIFTED_MEAN
from tensor_ir.ops.formulas import sqrt, square, where
from tensor_ir.ops.integers import equal
from tensor_ir.ops.windows import Side
from tilewright.pytorch.aten.calls import Call


def reduction(reducer: str, c: Call) -> Value:
    if c.integer_dtype and reducer == "sum" and c.dtype != "int64":
        raise UnsupportedError("its sum wraps around")
    return c.net.reduce(reducer, c.x, c.dimensions(), bool(c.given.get("keepdim")), c.integer_dtype)


def truth_of(reducer: str, c: Call) -> Value:
    """Adds `any` or `all`, as the greatest or the least of booleans."""
    if c.dtypes["self"] != "bool" or c.given.get("dim") == []:
        raise UnsupportedError("it reduces no booleans")
    return reduction(reducer, c)


def _reduced_size(c: Call) -> int:
    return math.prod(c.x.shape[dimension] for dimension in c.dimensions())


def vector_norm(c: Call) -> Value:
    c.require_wide_floats()
    order, dimensions, keeps = c.given["ord"], c.dimensions(), c.given["keepdim"]
    if order not in (1, 2):
        raise UnsupportedError(f"its order is {order}")
    if order == 1 or _reduced_size(c) == 1:  # PyTorch does not square a single element
        return c.net.reduce("sum", c.net.map(abs, c.x), dimensions, keeps)
    return c.net.map(sqrt, c.net.reduce("sum", c.net.map(square, c.x), dimensions, keeps))


def variance(c: Call) -> Value:
    c.require_wide_floats()
    correction = c.given["correction"]
    if (divisor := _reduced_size(c) - (1 if correction is None else correction)) <= 0:
        raise UnsupportedError("it has no degrees of freedom")
    mean = c.net.reduce(SHIFTED_MEAN, c.x, c.dimensions())
    squares = c.net.map(square, c.net.map(operator.sub, c.x, mean))
    total = c.net.reduce("sum", squares, c.dimensions(), c.given["keepdim"])
    return c.net.map(lambda total: total / divisor, total)


def safe_softmax(c: Call) -> Value:
    """Adds the softmax of attention, in which a row that is all hidden gives zeros."""
    axes = [c.axis()]
    shares, greatest = c.net.softmax(c.x, axes), c.net.reduce("max", c.x, axes)
    hidden = c.net.number(-math.inf)
    return c.net.map(lambda x, top, low: where(equal(top, low), 0, x), shares, greatest, hidden)


def place_of_extreme(reducer: str, c: Call) -> Value:
    """Adds argmax or argmin. Without a dimension, it counts through all elements."""
    if c.given["dim"] is None:
        return c.net.reduce(reducer, c.net.reshape(c.x, [c.x.size]), [0], dtype="int64")
    return c.net.reduce(reducer, c.x, [c.axis()], c.given["keepdim"], "int64")


def prefix_sum(c: Call) -> Value:
    if c.dtype not in ("float32", "int64"):
        raise UnsupportedError(f"it accumulates in {c.dtype}")
    return c.net.prefix_sum(c.x, c.axis())


def linear(x: Value, weights: Value, bias: Value | None, c: Call) -> Value:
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


def add_product(left: str, right: str, c: Call) -> Value:
    """Adds `beta * x + alpha * (left @ right)`. If `beta` is 0, not even a NaN in `x` counts."""
    alpha, beta = c.given["alpha"], c.given["beta"]
    if (alpha, beta) == (1, 1) and len(c.shape) == 2:
        return linear(c.given[left], c.given[right], c.x, c)
    c.require_wide_floats()
    if not alpha:
        raise UnsupportedError("it drops its product")
    product = c.net.map(lambda y: y * alpha, c.net.matmul(c.given[left], c.given[right]))
    return c.net.map(lambda y, x: y + x * beta, product, c.x) if beta else product


def matrix_by_vector(c: Call) -> Value:
    vector = c.given["vec"]
    return c.net.matmul(c.x, c.net.reshape(vector, [vector.size, 1]))


def convolution(c: Call) -> Value:
    weights, bias, groups = c.given["weight"], c.given["bias"], c.given["groups"]
    sides = c.sides(weights.shape[2:])
    if c.given["transposed"]:
        y = c.net.convolve_transposed(c.x, weights, sides, groups, c.shape)
    else:
        y = c.net.convolve(c.x, weights, sides, groups, c.shape)
    return c.net.scale_and_shift(y, None, bias and c.net.along_channels(bias, y))


def pool(reducer: str, rank: int, c: Call) -> Value:
    if c.given.get("divisor_override"):
        raise UnsupportedError("it has its own divisor")
    sides = c.sides(c.each("kernel_size", rank))
    return c.net.pool(reducer, c.x, sides, c.shape, bool(c.given.get("count_include_pad")))


def adaptive_mean(c: Call) -> Value:
    """Adds an adaptive average pool of images, if its windows are all alike."""
    sizes = list(zip(c.x.shape[-2:], c.shape[-2:], strict=True))
    if any(size % count for size, count in sizes):
        raise UnsupportedError("its windows differ in size")
    sides = [Side(size // count, size // count, 1, 0, 0) for size, count in sizes]
    return c.net.pool("mean", c.x, sides, c.shape)


def batch_norm(c: Call) -> Value:
    epsilon = c.given["eps" if "eps" in c.given else "epsilon"]
    if c.given.get("training"):  # as an instance norm is, on its images side by side
        if c.x.shape[0] != 1 or c.given["running_mean"]:
            raise UnsupportedError("it takes its statistics from a whole batch")
        c.require_wide_floats()
        terms = c.given["weight"], c.given["bias"]
        return c.net.group_norm(c.x, c.x.shape[1], *terms, epsilon, SHIFTED_MEAN)
    scale, shift = c.given["weight"] or c.net.number(1), c.given["bias"] or c.net.number(0)
    mean, variance = c.given["running_mean"], c.given["running_var"]
    return c.net.batch_norm(c.x, scale, shift, mean, variance, epsilon)


def layer_norm(c: Call) -> Value:
    """Adds a layer norm. PyTorch's own mean of equal values is exact, so a constant row must give zeros."""
    dimensions = range(-len(c.given["normalized_shape"]), 0)
    normal = c.net.standardize(c.x, dimensions, c.given["eps"], SHIFTED_MEAN)
    return c.net.scale_and_shift(normal, c.given["weight"], c.given["bias"])


def group_norm(c: Call) -> Value:
    scale, shift = c.given["weight"], c.given["bias"]
    return c.net.group_norm(c.x, c.given["group"], scale, shift, c.given["eps"], SHIFTED_MEAN)


def attention(c: Call) -> Value:
    mask, scale = c.given.get("attn_mask") or c.given.get("attn_bias"), c.given["scale"]
    scale = 1 / math.sqrt(c.x.shape[-1]) if scale is None else scale
    return c.net.attend(c.x, c.given["key"], c.given["value"], scale, mask, c.given["is_causal"])
