"""The rules that make a product of dequantized values a product of their integers."""

import math
import operator
from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np

from model_graph import quantized, rounding
from model_graph.builder import Network
from model_graph.definitions import Convolution, Elementwise
from model_graph.derivations import derived
from model_graph.nodes import Kind, Node, Quantization, Value
from model_graph.passes.sweep import Sweep
from tensor_ir.ops.contractions import Contraction
from tensor_ir.ops.quantization import NIBBLES_PER_BYTE, fits_int32
from tensor_ir.rounding import ceil_div, round_up

_NEAR_STEPS = 8  # between an integer product and a quantizer that is taken to be its own


def multiply_integers(sweep: Sweep, node: Node) -> Value | None:
    """Takes the scales out of a product, so that it sums integers and its weights stay narrow.

        Conv(Dequantize(x), Dequantize(w))   becomes   ConvInteger(x, w) * (x's scale * w's scale)

    A matrix product needs only its weights to be quantized.
    """
    how, net = node.definition, sweep.network
    if not isinstance(how, Contraction | Convolution) or len(node.operands) != 2:
        return None
    forms = [operand.quantization for operand in node.operands]
    if isinstance(how, Convolution):
        return _convolution(net, node, how, forms)
    if (weights := forms[1]) and weights.nibbles is not None and not forms[0]:
        return _of_nibbles(net, node, how, weights)
    if all(forms) or (weights and weights.integers.is_constant and not forms[0]):
        return _contraction(net, node, how, forms)
    return None


def _zeros(net: Network, forms: Sequence[Quantization | None]) -> list[Value | None]:
    return [
        form and form.zero and quantized.spread(net, form.zero, form.integers.shape, form.axis)
        for form in forms
    ]


def _convolution(
    net: Network, node: Node, how: Convolution, forms: Sequence[Quantization | None]
) -> Value | None:
    (image, filters), shape = forms, node.output.shape
    if not (image and filters) or how.is_transposed or image.axis is not None:
        return None
    x, w = image.integers, filters.integers
    if filters.axis or filters.block or not fits_int32(w.size // w.shape[0], x.dtype, w.dtype):
        return None
    total = net.convolve(
        x, quantized.bounded(net, filters), how.sides, how.groups, shape, _zeros(net, forms)
    )
    channel = None if filters.axis is None else 1
    return _scaled(net, node, total, [(image.scale, None), (filters.scale, channel)])


def _contraction(
    net: Network, node: Node, how: Contraction, forms: Sequence[Quantization | None]
) -> Value | None:
    scales: list[tuple[Value, int | None]] = []
    for form, letters in zip(forms, how.terms, strict=True):
        letter: Hashable = None if form is None or form.axis is None else letters[form.axis]
        if form and (form.block or (form.axis is not None and letter not in how.result)):
            return None
        if form:
            scales.append((form.scale, None if form.axis is None else how.result.index(letter)))
    factors = [
        quantized.bounded(net, f) if f else x for f, x in zip(forms, node.operands, strict=True)
    ]
    terms = math.prod(how.shape_of(how.summed))
    if all(forms) and not fits_int32(terms, *(factor.dtype for factor in factors)):
        return None
    total = net.einsum(how.terms, how.result, *factors, zero_points=_zeros(net, forms))
    return _scaled(net, node, total, scales)


def _scaled(
    net: Network, node: Node, total: Value, scales: Sequence[tuple[Value, int | None]]
) -> Value:
    """Multiplies a product by its operands' scales, each of which lies along an axis of it or none."""
    first, *others = (quantized.spread(net, each, total.shape, axis) for each, axis in scales)
    joint = net.map(operator.mul, first, *others, dtype="float32") if others else first
    return net.map(operator.mul, total, joint, dtype=node.output.dtype)


def dense_order(how: Contraction, x: Value) -> tuple[int, ...] | None:
    """Gives the dimensions of the outputs and of the sum, if a product is of the rows of `x` by a matrix."""
    (*rows, summed), letters = how.terms[0] or [None], list(how.terms[1])
    if len(letters) != 2 or how.summed != [summed] or list(how.result[:-1]) != rows:
        return None
    if set(letters) != {summed, how.result[-1]} or list(x.shape) != how.shape_of(how.terms[0]):
        return None
    return letters.index(how.result[-1]), letters.index(summed)


def _of_nibbles(net: Network, node: Node, how: Contraction, form: Quantization) -> Value | None:
    """Packs 4-bit weights two to a byte, unless their scales change within a block of a row."""
    x, w, least = node.operands[0], form.integers, form.nibbles or 0
    order = dense_order(how, x)
    if (
        order is None
        or form.axis not in (None, order[bool(form.block)])
        or form.block % NIBBLES_PER_BYTE
    ):
        return None
    outputs, depth = (w.shape[dimension] for dimension in order)
    block = form.block or round_up(depth, NIBBLES_PER_BYTE)
    shape = [outputs, ceil_div(depth, block)]

    def for_each_block(each: Value, shift: int, dtype: str) -> Value:
        return derived(
            shape, partial(rounding.for_each_block, order, shape, shift), each, dtype=dtype
        )

    pack = partial(rounding.packed_nibbles, order, block, least)
    integers = derived([*shape, block // NIBBLES_PER_BYTE], pack, w, dtype="uint8")
    zeros = form.zero and for_each_block(form.zero, least, form.zero.dtype)
    if not (zeros or least):
        zeros = net.table(np.zeros(shape, np.uint8))
    weights = quantized.BlockWeights(
        integers, for_each_block(form.scale, 0, form.scale.dtype), zeros
    )
    return quantized.block_product(net, x, weights)


def multiply_by_reciprocal(sweep: Sweep, node: Node) -> Value | None:
    """Makes the quantizer after an integer product multiply, since that is rounded otherwise anyway.

    Quantize(ConvInteger(x, w) * s)   multiplies by   1 / its scale
    """
    match node.definition:
        case Elementwise(quantized.by_scale, [x, scale]) if scale.is_constant:
            if _follows_integer_product(x, _NEAR_STEPS):
                net = sweep.network
                return net.map(
                    operator.mul,
                    x,
                    net.map(lambda s: 1 / s, scale, dtype="float32"),
                    dtype="float32",
                )
    return None


def _follows_integer_product(value: Value, steps: int) -> bool:
    node = value.producer
    if node is None or value.is_constant or not steps:
        return False
    if node.kind is Kind.PRODUCT:
        return value.dtype == "int32"
    is_map = node.kind is Kind.MAP or value.quantization is not None
    return is_map and any(_follows_integer_product(x, steps - 1) for x in set(node.operands))
