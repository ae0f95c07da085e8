"""Translates the ONNX operators that sum: products, windows, reductions, norms and attention.

Each public function checks one node against the specification, adds it to the network, and gives
its output.
"""

import math
import operator

from onnx import TensorProto

from model_graph.nodes import UnsupportedError, Value
from model_graph.onnx import windows
from model_graph.onnx.calls import Call
from model_graph.onnx.equations import parse_equation
from model_graph.onnx.failures import MalformedError
from tensor_ir.ops.formulas import Formula, square
from tensor_ir.ops.windows import Side

_DEFAULT_EPSILON = 1e-5  # of every norm in the specification


def convolution(is_transposed: bool, c: Call) -> Value:
    """Adds Conv or ConvTranspose, and a node for its bias if it has one."""
    weights = c.input(1)
    place = windows.of_transposed_convolution if is_transposed else windows.of_convolution
    sides, shape = place(c.attributes, c.x.shape, weights.shape)
    if is_transposed:
        y = c.net.convolve_transposed(c.x, weights, sides, c.get("group", 1), shape)
    else:
        y = c.net.convolve(c.x, weights, sides, c.get("group", 1), shape)
    bias = c.optional(2) and c.net.along_channels(c.per_channel(2, shape[1]), y)
    return c.net.scale_and_shift(y, None, bias)


def pool(reducer: str, c: Call) -> Value:
    """Adds MaxPool or AveragePool, unless the specification leaves some window's value open."""
    sides, shape = windows.of_pool(c.attributes, c.x.shape)
    counts_padding = c.attributes.flag("count_include_pad")
    if not counts_padding and any(map(windows.may_see_only_padding, sides, c.x.shape[2:])):
        raise UnsupportedError("its pads may leave a window with nothing of the input")
    is_dilated = any(side.dilation > 1 for side in sides)
    if counts_padding and is_dilated and any(map(Side.overhangs, sides, c.x.shape[2:], shape[2:])):
        # ONNX's own tests then count the places beyond the padding, and ONNX Runtime does not.
        raise UnsupportedError(
            "its ceil_mode, dilations and count_include_pad leave the divisor open"
        )
    return c.net.pool(reducer, c.x, sides, shape, counts_padding)


def global_pool(reducer: str, c: Call) -> Value:
    return c.net.reduce(reducer, c.x, range(2, len(c.x.shape)))


def gemm(c: Call) -> Value:
    """Adds `alpha * A @ B + beta * C`. From opset 29 on, the left factor may have any rank."""
    a, b = c.x, c.input(1)
    if not a.shape or len(b.shape) != 2:
        raise MalformedError("its factors are not matrices")
    left = [*map(str, range(len(a.shape) - 1)), "k"]
    result = [*left[:-1], "j"]
    if c.attributes.flag("transA"):
        left[-2:] = reversed(left[-2:])
    right = "jk" if c.attributes.flag("transB") else "kj"
    if a.shape[left.index("k")] != b.shape[right.index("k")]:
        raise MalformedError("its factors differ in the size that is summed over")
    y = c.net.einsum([left, right], result, a, b)
    alpha, beta, bias = c.get("alpha", 1), c.get("beta", 1), c.optional(2)
    if alpha != 1:
        y = c.net.map(lambda y: alpha * y, y)
    if bias is None or beta == 0:  # not even a NaN in the bias reaches the result then
        return y
    return c.net.map(operator.add if beta == 1 else lambda y, bias: y + beta * bias, y, bias)


def require_matching_depths(c: Call) -> None:
    a, b = c.x, c.input(1)
    if not (a.shape and b.shape) or a.shape[-1] != b.shape[-2:][0]:
        raise MalformedError("its factors differ in the size that is summed over")


def matmul(c: Call) -> Value:
    require_matching_depths(c)
    return c.net.matmul(c.x, c.input(1))


def einsum(c: Call) -> Value:
    terms, result, _ = parse_equation(c.get("equation"), [x.shape for x in c.inputs])
    return c.net.einsum(terms, result, *c.inputs)


def reduction(before: Formula | None, reducer: str, after: Formula | None, c: Call) -> Value:
    """Adds `after(reducer(before(x)))`, without a formula that is None."""
    axes, keeps = _reduced_axes(c), c.attributes.flag("keepdims", True)
    if c.integer_dtype and not (before or after or reducer == "mean"):
        return c.net.reduce(reducer, c.x, axes, keeps, c.integer_dtype)
    x = c.net.map(before, c.x) if before else c.x
    y = c.net.reduce(reducer, x, axes, keeps)
    return c.net.map(after, y) if after else y


def log_sum_exp(c: Call) -> Value:
    c.attributes.flag("keepdims", True)
    return c.net.reshape(c.net.log_sum_exp(c.x, _reduced_axes(c)), c.shapes[0])


def _reduced_axes(c: Call) -> list[int]:
    everything = [] if c.attributes.flag("noop_with_empty_axes") else range(len(c.x.shape))
    return c.dimensions("axes", c.numbers("axes", 1) or everything)


def place_of_extreme(reducer: str, c: Call) -> Value:
    """Adds ArgMax or ArgMin. The last such place is the first one of the flipped input."""
    axis, keeps = c.axis(0), c.attributes.flag("keepdims", True)
    if not c.attributes.flag("select_last_index"):
        return c.net.reduce(reducer, c.x, [axis], keeps, "int64")
    from_end = c.net.reduce(reducer, c.net.flip(c.x, axis), [axis], keeps, "int64")
    return c.net.map(lambda place: c.x.shape[axis] - 1 - place, from_end, dtype="int64")


def prefix_sum(c: Call) -> Value:
    """Adds CumSum. In reverse it is the same sum between two flips."""
    if len(axes := c.dimensions("axis", c.numbers("axis", 1) or [])) != 1:
        raise MalformedError("its axis is not one number")
    is_exclusive = c.attributes.flag("exclusive")
    if not c.attributes.flag("reverse"):
        return c.net.prefix_sum(c.x, axes[0], is_exclusive)
    sums = c.net.prefix_sum(c.net.flip(c.x, axes[0]), axes[0], is_exclusive)
    return c.net.flip(sums, axes[0])


def softmax(is_logarithm: bool, c: Call) -> Value:
    """Adds a softmax. Before opset 13 it runs over all dimensions from its axis on."""
    axes = [c.axis(-1)] if c.opset >= 13 else range(c.axis(1), len(c.x.shape))
    return c.net.softmax(c.x, axes, is_logarithm)


def response_norm(c: Call) -> Value:
    """Adds LRN, which scales each element by the squares in a window over its channels."""
    size = c.get("size")
    if size < 1 or len(c.x.shape) < 2:
        raise MalformedError("it needs channels, and a size from 1 up")
    others = [Side(1, 1, 1, 0, 0)] * (len(c.x.shape) - 2)
    sides = [Side(size, 1, 1, (size - 1) // 2, size // 2), *others]
    squares = c.net.pool("sum", c.net.map(square, c.x), sides, c.x.shape)
    bias, weight, beta = c.get("bias", 1.0), c.get("alpha", 1e-4) / size, c.get("beta", 0.75)
    return c.net.map(lambda x, total: x * (bias + weight * total) ** -beta, c.x, squares)


def row_norm(centres: bool, c: Call) -> Value:
    """Adds a layer norm if it `centres` its rows, and an RMS norm otherwise."""
    _require_precision(c, "stash_type")
    axes = range(c.axis(-1), len(c.x.shape))
    normalize = c.net.standardize if centres else c.net.rms_normalize
    normal = normalize(c.x, axes, c.get("epsilon", _DEFAULT_EPSILON))
    return c.net.scale_and_shift(normal, c.input(1), c.optional(2))


def instance_norm(c: Call) -> Value:
    if len(c.x.shape) < 3:
        raise MalformedError("its input needs a batch, channels and an image")
    normal = c.net.standardize(c.x, range(2, len(c.x.shape)), c.get("epsilon", _DEFAULT_EPSILON))
    scale, shift = (c.net.along_channels(c.per_channel(n, c.x.shape[1]), c.x) for n in (1, 2))
    return c.net.scale_and_shift(normal, scale, shift)


def group_norm(c: Call) -> Value:
    """Adds a group norm. Its scale and shift are for each channel, or before opset 21 each group."""
    _require_precision(c, "stash_type")
    groups, shape = c.get("num_groups"), c.x.shape
    if len(shape) < 2 or not isinstance(groups, int) or groups < 1 or shape[1] % groups:
        raise MalformedError("its input's channels are no multiple of its num_groups")
    scale, shift = (c.per_channel(n, shape[1] if c.opset >= 21 else groups) for n in (1, 2))
    return c.net.group_norm(c.x, groups, scale, shift, c.get("epsilon", _DEFAULT_EPSILON))


def batch_norm(c: Call) -> Value:
    """Adds a batch norm for inference.

    In training it would use the batch's own statistics. Each opset has its way to ask for that.
    """
    if len(c.shapes) > 1:
        raise UnsupportedError("it is in training mode, since it has the outputs of training")
    if c.opset < 7 and not c.get("is_test"):
        raise UnsupportedError("it is in training mode, since is_test is not set")
    c.attributes.choice("training_mode", 0)
    c.attributes.choice("spatial", 1)
    if not c.x.shape:
        raise MalformedError("its input needs a batch")
    channels = c.x.shape[1] if len(c.x.shape) > 1 else 1
    scale, shift, mean, variance = (c.per_channel(n, channels) for n in range(1, 5))
    return c.net.batch_norm(c.x, scale, shift, mean, variance, c.get("epsilon", _DEFAULT_EPSILON))


def attention(c: Call) -> Value:
    """Adds attention, without a cache, a cap on its scores or a sliding window."""
    if any(c.given[4:]):
        raise UnsupportedError("it has a cache")
    for name, unused in (("softcap", 0), ("left_window_size", -1), ("right_window_size", -1)):
        c.attributes.choice(name, unused)
    _require_precision(c, "softmax_precision")
    q = _by_heads(c, 0, "q_num_heads")
    k, v = (_by_heads(c, number, "kv_num_heads") for number in (1, 2))
    batch, heads, queries, width = q.shape
    if k.shape[:3] != v.shape[:3] or k.shape[::3] != (batch, width) or heads % k.shape[1]:
        raise MalformedError("its queries, keys and values do not agree in shape")
    if mask := c.optional(3):
        _check_mask(mask.shape, c.dtypes[3], (batch, heads, queries, k.shape[2]))
    if (scale := c.get("scale", 1 / math.sqrt(width))) <= 0:  # ONNX Runtime reads 0 as the default
        raise UnsupportedError(f"its scale is {scale}")
    y = c.net.attend(q, k, v, scale, mask, c.attributes.flag("is_causal"))
    if len(c.x.shape) == 3:
        return c.net.reshape(c.net.transpose(y, (0, 2, 1, 3)), (batch, queries, heads * v.shape[3]))
    return y


def _by_heads(c: Call, number: int, attribute: str) -> Value:
    """Gives an input of attention as [batch, heads, tokens, width]."""
    x, heads = c.input(number), c.get(attribute)
    if len(x.shape) != len(c.x.shape) or len(x.shape) not in (3, 4):
        raise MalformedError("its queries, keys and values must all have rank 3, or all rank 4")
    if len(x.shape) == 4 and heads in (None, x.shape[1]):
        return x
    if len(x.shape) == 4 or heads is None or heads < 1 or x.shape[2] % heads:
        raise MalformedError(f"its {attribute} does not fit its inputs")
    split = c.net.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))
    return c.net.transpose(split, (0, 2, 1, 3))


def _check_mask(shape: tuple[int, ...], dtype: str, scores: tuple[int, ...]) -> None:
    """Refuses a mask of this shape and dtype unless it suits scores of the shape `scores`."""
    if dtype != "bool" and "float" not in dtype:
        raise UnsupportedError(f"its mask is of {dtype}")
    if shape[-1:] != scores[-1:]:
        raise UnsupportedError("its mask is not as long as its keys")
    pairs = zip(shape[::-1], scores[::-1], strict=False)
    if len(shape) > len(scores) or any(size not in (1, whole) for size, whole in pairs):
        raise MalformedError("its mask does not broadcast to its scores")


def _require_precision(c: Call, attribute: str) -> None:
    """Accepts a precision that kernels reach: they compute in float32, or float64 if given that."""
    reached = [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16]
    if c.x.dtype == "float64":
        reached.append(TensorProto.DOUBLE)
    c.attributes.choice(attribute, *reached)
