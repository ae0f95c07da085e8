"""The nodes that quantize a value, dequantize one, or multiply quantized ones."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from model_graph.builder import Network
from model_graph.nodes import GroupScope, Kind, Node, Quantization, Value
from tensor_ir.expression import Expr, Reduce
from tensor_ir.ops import quantization
from tensor_ir.ops.formulas import function, maximum, minimum, where
from tensor_ir.ops.integers import equal
from tensor_ir.ops.operands import At, Operand
from tilewright_runtime.tensors import INTEGER_RANGES

_LEVELS = INTEGER_RANGES["uint8"][1]  # the steps between the least and the greatest uint8


def by_scale(x: Expr, scale: Expr) -> Expr:
    """Divides a number by its scale. A pass knows a quantizer by this formula."""
    return x / scale


def spread(
    net: Network, each: Value, like: Sequence[int], axis: int | None, block: int = 0
) -> Value:
    """Shapes the scales or zero points along an axis so that they broadcast to the shape `like`."""
    if axis is None:
        return net.reshape(each, ()) if each.shape else each
    if not block:
        return net.reshape(each, [each.size, *[1] * (len(like) - axis - 1)])
    repeated = net.repeat(each, [n * block if d == axis else n for d, n in enumerate(each.shape)])
    return net.slice(repeated, [range(size) for size in like])


def quantize(net: Network, x: Value, scale: Value, zero: Value | None, dtype: str) -> Value:
    """Adds `round(x / scale) + zero`, saturated to `dtype`. Both broadcast to `x`."""
    scaled = net.map(by_scale, x, scale, dtype="float32")
    return _rounded(net, scaled, zero, dtype)


def _rounded(net: Network, scaled: Value, zero: Value | None, dtype: str) -> Value:
    zeros = [zero] if zero else []
    return net.map(lambda x, *z: quantization.rounded(x, dtype, *z), scaled, *zeros, dtype=dtype)


def dequantize(net: Network, form: Quantization, dtype: str) -> Value:
    """Adds `(q - zero) * scale`.

    Where it can, it is a view. Each reader then works it out by itself, and only the integers are stored.
    """
    q, terms = form.integers, list(filter(None, (form.scale, form.zero)))
    each = [spread(net, term, q.shape, form.axis, form.block) for term in terms]
    real = net.map(
        lambda x, scale, *zero: (x - zero[0] if zero else x) * scale, q, *each, dtype=dtype
    )
    real.quantization = form
    assert real.producer
    if dtype == "float32" and all(term.is_constant for term in terms):
        real.producer.kind, real.producer.definition = Kind.VIEW, None
    return real


class Dynamic(NamedTuple):
    """A value that was quantized to uint8 on each run, with the scale and the zero point that it got."""

    integers: Value
    scale: Value
    zero: Value


def quantize_dynamically(
    net: Network, x: Value, dimensions: Sequence[int], may_multiply: bool = False
) -> Dynamic:
    """Quantizes so that zero and the extremes along `dimensions` fit, as DynamicQuantizeLinear does.

    If it `may_multiply`, it does so by the scale's reciprocal, which is quicker but rounds otherwise.
    """
    least = net.map(lambda low: minimum(low, 0), net.reduce("min", x, dimensions), dtype="float32")
    width = net.map(
        lambda high, low: maximum(high, 0) - low, net.reduce("max", x, dimensions), least
    )
    scale = net.map(lambda w: where(equal(w, 0), 1, w) / _LEVELS, width)
    zero = net.map(lambda low, s: function("uint8")(-low / s), least, scale, dtype="uint8")
    if not may_multiply:
        return Dynamic(quantize(net, x, scale, zero, "uint8"), scale, zero)
    scaled = net.map(operator.mul, x, net.map(lambda s: 1 / s, scale))
    return Dynamic(_rounded(net, scaled, zero, "uint8"), scale, zero)


def bounded(net: Network, form: Quantization) -> Value:
    """Gives a value's integers. If they are known to be small, it states that for the kernel's use."""
    q = form.integers
    return net.map(quantization.small, q, dtype=q.dtype) if form.is_small else q


class BlockWeights(NamedTuple):
    """The weights of a dense layer, with a scale and a zero point for each block of each output's row."""

    integers: Value  # uint8, of [outputs, blocks, the bytes of a block]
    scales: Value  # of [outputs, blocks]
    zeros: Value | None  # like the scales; without them, the middle of the integers' range
    is_packed: bool = True  # whether a byte of the integers holds two
    has_packed_zeros: bool = False


def block_product(
    net: Network, x: Value, weights: BlockWeights, x_dtype: str | None = None
) -> Value:
    """Multiplies the rows of `x` by weights in blocks. With an `x_dtype`, its own blocks are quantized."""
    outputs, blocks, block = weights.integers.shape
    block *= quantization.NIBBLES_PER_BYTE if weights.is_packed else 1
    middle = quantization.MIDDLE_NIBBLE if weights.is_packed else (_LEVELS + 1) // 2

    def in_blocks(scope: GroupScope, at: At) -> Expr:
        *row, number, place = at
        fill = 0 if blocks * block != x.shape[-1] else None
        return scope.operand(x).read([*row, number * block + place], fill)

    rows = (
        _quantized_blocks(x, [*x.shape[:-1], blocks, block], in_blocks, x_dtype)
        if x_dtype
        else None
    )

    def element(scope: GroupScope, at: At) -> Expr:
        *row, column = at
        (outer, (number,)), (inner, (place,)) = scope.bind([blocks]), scope.bind([block])
        own = _unpacked(scope.operand(weights.integers), weights.is_packed).read(
            [column, number, place]
        )
        zero: Expr | int = middle
        if weights.zeros:
            zero = _unpacked(scope.operand(weights.zeros), weights.has_packed_zeros).read(
                [column, number]
            )
        scale, factor = scope.operand(weights.scales).read([column, number]), [*row, number, place]
        if rows is None:
            return Reduce(
                "sum", outer, Reduce("sum", inner, in_blocks(scope, factor) * (own - zero)) * scale
            )
        integers, scales = map(scope.operand, rows)
        total = Reduce("sum", inner, integers.read(factor) * (own - zero))
        return Reduce("sum", outer, total * (scale * scales.read(factor[:-1])))

    operands = [x, x, *filter(None, weights[:3])]
    return net.product(operands, (*x.shape[:-1], outputs), element, 2 * x.shape[-1], x.dtype)


def _unpacked(operand: Operand, is_packed: bool) -> Operand:
    return quantization.unpacked(operand) if is_packed else operand


def _quantized_blocks(
    x: Value, shape: Sequence[int], element: Callable[[GroupScope, At], Expr], dtype: str
) -> tuple[Value, Value]:
    """Gives the integers and the scales of blocks. They are stages of their reader's own kernel."""
    levels = INTEGER_RANGES[dtype][1]

    def stage(
        own_shape: Sequence[int], own_dtype: str, body: Callable[[GroupScope, At], Expr]
    ) -> Value:
        value = Value("", tuple(own_shape), own_dtype)
        value.producer = Node(Kind.PRODUCT, (x,), value, body, 0, None, is_unstored=True)
        return value

    def scale_at(scope: GroupScope, at: At) -> Expr:
        axes, place = scope.bind(shape[-1:])
        return Reduce("max", axes, abs(element(scope, [*at, *place]))) * (1 / levels)

    def integer_at(scope: GroupScope, at: At) -> Expr:
        return function(dtype)(element(scope, at) / scope.operand(scales).read(at[:-1]))

    scales = stage(shape[:-1], "float32", scale_at)
    return stage(shape, dtype, integer_at), scales
