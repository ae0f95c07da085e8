"""Translates ONNX's operators on quantized tensors. `expansions` has reduced the others to these."""

import math
from dataclasses import replace

from model_graph import quantized
from model_graph.nodes import Quantization, UnsupportedError, Value
from model_graph.onnx import layers, windows
from model_graph.onnx.calls import Call
from model_graph.onnx.failures import MalformedError
from tensor_ir.ops.quantization import SMALL_WEIGHT, fits_int32
from tensor_ir.rounding import ceil_div

_QUANTIZED = ("uint8", "int8", "uint16", "int16")
# A 4-bit constant is read as this dtype, and this is the least that it can hold.
_NIBBLES = {"uint4": ("uint8", 0), "int4": ("int8", -8)}
# MatMulNBits may round its input to this dtype at each of its accuracy levels.
_ACCURACY_LEVELS = {0: None, 1: None, 2: "int16", 3: "int16", 4: "int8"}


def _term(c: Call, number: int) -> Value:
    """Gives an input as one that kernels read. As a number, it would make each layer another workload."""
    value = c.input(number)
    dtype = _NIBBLES.get(value.dtype, (value.dtype,))[0]
    is_stored = value.is_constant and value.producer is None
    return replace(value, literal=None, dtype=dtype) if is_stored else value


def _zero_point(c: Call, number: int) -> Value | None:
    """Gives a zero point, or None if it is left out or all zeros."""
    if c.optional(number) is None:
        return None
    known = c.elements(number)
    return _term(c, number) if known is None or known.astype(float).any() else None


def _is_small(c: Call, number: int) -> bool:
    known = c.elements(number) if c.dtypes[number] == "int8" else None
    return known is not None and bool(-SMALL_WEIGHT <= known.min() <= known.max() <= SMALL_WEIGHT)


def form_of(c: Call) -> Quantization:
    """Gives the first input with the scales and zero points that the next two hold for it."""
    x, scale, zero, block = _term(c, 0), _term(c, 1), _zero_point(c, 2), c.get("block_size", 0)
    c.attributes.pass_over(["axis", "output_dtype"])
    if zero and zero.size != scale.size:
        raise MalformedError("its zero points and its scales differ in number")
    axis = None if scale.size == 1 else c.axis(1)
    if axis is not None:
        each: tuple[int, ...] = (x.shape[axis],)
        if block > 0:
            each = tuple(ceil_div(n, block) if d == axis else n for d, n in enumerate(x.shape))
        if block < 0 or each != scale.shape or (zero and zero.shape != each):
            raise MalformedError("its scales do not fit its input, its axis and its block_size")
    least = _NIBBLES[c.dtypes[0]][1] if c.dtypes[0] in _NIBBLES else None
    is_small = least is None and _is_small(c, 0)
    return Quantization(x, scale, zero, axis, 0 if axis is None else block, is_small, least)


def quantize(c: Call) -> Value:
    """Adds QuantizeLinear, for integers of 8 and 16 bits."""
    c.attributes.pass_over(["saturate"])  # it is for 8-bit floats
    c.attributes.choice("precision", 0, 1)
    if c.output_dtype not in _QUANTIZED:
        raise UnsupportedError(f"it gives {c.output_dtype}")
    form = form_of(c)
    scale, zero = (
        each and quantized.spread(c.net, each, c.x.shape, form.axis, form.block)
        for each in (form.scale, form.zero)
    )
    assert scale
    return quantized.quantize(c.net, c.x, scale, zero, c.output_dtype)


def dequantize(c: Call) -> Value:
    if c.dtypes[0] not in (*_QUANTIZED, "int32"):
        raise UnsupportedError(f"it works on {c.dtypes[0]}")
    return quantized.dequantize(c.net, form_of(c), c.output_dtype)


def constant_form(c: Call) -> Quantization | None:
    """Gives what a constant is dequantized from, if a product could take those integers."""
    return form_of(c) if c.dtypes[0] in ("uint8", "int8", *_NIBBLES) else None


def quantize_dynamically(c: Call) -> list[Value]:
    found = quantized.quantize_dynamically(c.net, c.x, range(len(c.x.shape)))
    return [found.integers, *(c.net.reshape(each, ()) for each in found[1:])]


def _factors(c: Call) -> list[Value]:
    """Gives the first two inputs, with what is known of the second's magnitude."""
    weights = Quantization(c.input(1), c.input(1), is_small=_is_small(c, 1))
    return [c.x, quantized.bounded(c.net, weights)]


def integer_matmul(c: Call) -> Value:
    """Adds MatMulInteger. A list of zero points has one for each row of A, or for each column of B."""
    layers.require_matching_depths(c)
    rows, columns = _zero_point(c, 2), _zero_point(c, 3)
    if rows and len(rows.shape) == 1:
        rows = c.net.reshape(rows, (rows.size, 1) if rows.size > 1 else ())
    if columns and columns.size == 1:
        columns = c.net.reshape(columns, ())
    x, weights = _factors(c)
    return c.net.matmul(x, weights, [rows, columns])


def integer_convolution(c: Call) -> Value:
    """Adds ConvInteger. Its filters may each have their own zero point."""
    x, weights = _factors(c)
    sides, shape = windows.of_convolution(c.attributes, x.shape, weights.shape)
    image, filters = _zero_point(c, 2), _zero_point(c, 3)
    if (image and image.size != 1) or (filters and filters.size not in (1, weights.shape[0])):
        raise MalformedError(
            "it needs one zero point for its input, and one for each filter or for all"
        )
    zeros = [
        image and c.net.reshape(image, ()),
        filters and quantized.spread(c.net, filters, weights.shape, 0),
    ]
    return c.net.convolve(x, weights, sides, c.get("group", 1), shape, zeros)


def block_matmul(c: Call) -> Value:
    """Adds ONNX Runtime's MatMulNBits, with weights of 4 or 8 bits."""
    net, bits = c.net, c.attributes.choice("bits", 4, 8)
    outputs, depth, block = (c.get(name, 0) for name in ("N", "K", "block_size"))
    x_dtype = _ACCURACY_LEVELS[c.attributes.choice("accuracy_level", *_ACCURACY_LEVELS)]
    if c.optional(4):
        raise UnsupportedError("it has g_idx")
    if not isinstance(block, int) or block < 2 or block % 2 or c.x.shape[-1:] != (depth,):
        raise MalformedError("its K or its block_size does not fit its input")
    blocks = ceil_div(depth, block)

    def shaped(number: int, *sizes: int) -> Value:
        if c.input(number).size != outputs * math.prod(sizes):
            raise MalformedError(f"input {number} does not fit its K, N, bits and block_size")
        return net.reshape(_term(c, number), (outputs, *sizes))

    has_packed_zeros = bits == 4 and bool(c.optional(3)) and c.dtypes[3] == "uint8"
    zeros = c.optional(3) and shaped(3, ceil_div(blocks, 2) if has_packed_zeros else blocks)
    if c.dtypes[1] != "uint8" or "float" not in c.dtypes[0]:
        raise MalformedError("its input must be of floats, and its weights of uint8")
    weights = quantized.BlockWeights(
        shaped(1, blocks, block * bits // 8), shaped(2, blocks), zeros, bits == 4, has_packed_zeros
    )
    if x_dtype and not (
        fits_int32(block, x_dtype, "uint8") and (not zeros or zeros.dtype == "uint8")
    ):
        x_dtype = None
    y = quantized.block_product(net, c.x, weights, x_dtype)
    return net.scale_and_shift(y, None, c.optional(5) and c.per_channel(5, outputs))
