"""The named ops for quantized layers: integer products, with scales and zero points around them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensor_ir.errors import WorkloadError, shown
from tensor_ir.expression import Axis, Expr, Reduce
from tensor_ir.fields import choice, flag, whole_number
from tensor_ir.index import Index
from tensor_ir.language.dims import size_or_range
from tensor_ir.ops import quantization, windows
from tensor_ir.ops.named.builder import NamedScope, ProgramBuilder, place_of
from tensor_ir.ops.named.images import Layer
from tensor_ir.ops.operands import At, Operand
from tensor_ir.ops.quantization import MIDDLE_NIBBLE, NIBBLES_PER_BYTE, centred

_BYTES = ("uint8", "int8")
_NIBBLES = "int4"


def quantized_dense(
    m: object, n: object, k: object,
    x_dtype: object = "uint8", w_dtype: object = "int8", y_dtype: object = "float32",
    scales: object = "channel", zero_points: object = False, activation: object = None,
    reduce_range: object = False,
) -> ProgramBuilder:  # fmt: skip
    """Builds a dense layer with quantized weights, which have a row for each output."""
    rows, columns, depth = size_or_range("m", m), whole_number("n", n), whole_number("k", k)
    program, block = ProgramBuilder(), depth
    is_by_blocks = scales not in ("tensor", "channel")
    if is_by_blocks and (
        isinstance(scales, str) or depth % (block := whole_number("scales", scales))
    ):
        raise WorkloadError(
            f"scales must be tensor, channel or the length of a block that divides k={depth}, "
            f"not {shown(scales)}"
        )
    x = program.input("X", [rows, depth])
    own = _Quantized(program, locals(), [*_BYTES, "int16", "float32"], [*_BYTES, _NIBBLES])
    axes, blocks, places = (
        (Axis("i", rows), Axis("j", columns)),
        Axis("b", depth // block),
        Axis("k", block),
    )
    i, j, b, along = (Index.of(axis.name) for axis in (*axes, blocks, places))
    weights, x = own.weights([columns, depth], [j, b], blocks.extent), own.activations(x)
    if block < depth:
        along += b * block
    total = Reduce("sum", (places,), x.read([i, along]) * weights.read([j, along]))
    if block < depth:
        total = Reduce("sum", (blocks,), total * own.weight_scale([j, b]))
        return own.finish(axes, total, j)
    return own.finish(axes, total, j, own.weight_scale([j]))


def quantized_conv2d(
    c: object, h: object, w: object, k: object, r: object, s: object,
    n: object = 1, groups: object = 1, stride: object = 1, dilation: object = 1, pad: object = 0,
    layout: object = "nchw",
    x_dtype: object = "uint8", w_dtype: object = "int8", y_dtype: object = "float32",
    scales: object = "channel", zero_points: object = False, activation: object = None,
    reduce_range: object = False,
) -> ProgramBuilder:  # fmt: skip
    """Builds a convolution of quantized images and filters. With `groups` equal to `c` it is depthwise."""
    given = locals()
    layer = Layer("hw", given)
    choice("scales", scales, ["tensor", "channel"])
    own = _Quantized(layer.program, given, _BYTES, _BYTES)
    shape, count = layer.filters()
    weights, image = own.weights(shape, [Index.of("f")]), own.activations(layer.x)
    placed, scope = layer.windows(), NamedScope(["c", *layer.tap_names])
    axes = layer.output_axes(Axis("f", shape[0]), placed.counts)
    total = windows.convolution(scope, image, weights, placed, count, at := place_of(axes))
    return own.finish(layer.laid_out(axes), total, at[1], own.weight_scale([at[1]]))


class _Quantized:
    """Declares the weights, scales and zero points of a layer whose input X is declared already."""

    def __init__(
        self,
        program: ProgramBuilder,
        given: Mapping[str, Any],
        x_dtypes: Sequence[str],
        w_dtypes: Sequence[str],
    ) -> None:
        self._program, self._given = program, given
        self._x_dtype = program.dtypes["X"] = choice("x_dtype", given["x_dtype"], x_dtypes)
        self._w_dtype = choice("w_dtype", given["w_dtype"], w_dtypes)
        self._y_dtype = choice("y_dtype", given["y_dtype"], [*_BYTES, "float32"])
        self._x_scale: Operand | None = None

    def _constant(self, name: str, shape: Sequence[int], dtype: str = "float32") -> Operand:
        self._program.dtypes[name] = dtype
        return self._program.input(name, shape, is_constant=True)

    def weights(self, shape: Sequence[int], block: At, blocks: int = 1) -> Operand:
        """Gives the weights less their zero points. They are only ever read within this `block`."""
        is_packed, dtype = self._w_dtype == _NIBBLES, self._w_dtype.replace(_NIBBLES, "uint8")
        if is_packed and shape[-1] % NIBBLES_PER_BYTE:
            raise WorkloadError(f"a byte holds two int4 weights, so k cannot be {shown(shape[-1])}")
        terms = math.prod(shape[1:]) // blocks
        if self._x_dtype != "float32" and not quantization.fits_int32(terms, self._x_dtype, dtype):
            raise WorkloadError(
                f"a sum of {terms:,} products of {self._x_dtype} and {self._w_dtype} could overflow int32; "
                "a dense layer can have scales for shorter blocks"
            )
        stored = self._constant("W", [*shape[:-1], shape[-1] // (1 + is_packed)], dtype)
        weights = quantization.unpacked(stored) if is_packed else stored
        if flag("reduce_range", self._given["reduce_range"]):
            if self._w_dtype != "int8":
                raise WorkloadError(f"reduce_range is for int8 weights, not {self._w_dtype}")
            weights = stored._replace(read=lambda at, _=None: quantization.small(stored.read(at)))
        each = [] if self._given["scales"] == "tensor" else [shape[0], blocks][: 1 + (blocks > 1)]
        self._channels, self._w_scale = shape[0], self._constant("w_scale", each)
        if flag("zero_points", self._given["zero_points"]):
            zero = self._constant("w_zero", each, dtype)
            return centred(
                weights, Operand(weights.shape, lambda *_: zero.read(block[: len(each)]))
            )
        if is_packed:
            return weights._replace(read=lambda at, _=None: weights.read(at) - MIDDLE_NIBBLE)
        return weights

    def weight_scale(self, at: At) -> Expr:
        return self._w_scale.read(at[: len(self._w_scale.shape)])

    def activations(self, x: Operand) -> Operand:
        """Gives X less its zero point, which only uint8 has."""
        if self._x_dtype != "float32":
            self._x_scale = self._constant("x_scale", [])
        if self._x_dtype != "uint8":
            return x
        zero = self._constant("x_zero", [], "uint8")
        return centred(x, Operand(x.shape, lambda *_: zero.read([])))

    def finish(
        self, axes: Sequence[Axis], value: Expr, channel: Index, scale: Expr | None = None
    ) -> ProgramBuilder:
        """Ends the layer with its scales, the bias, the activation and the output's quantization."""
        program, dtype = self._program, self._y_dtype
        if self._x_scale:
            scale = self._x_scale.read([]) if scale is None else scale * self._x_scale.read([])
        value = value if scale is None else value * scale
        value += self._constant("bias", [self._channels]).read([channel])
        program.activated(axes, value, self._given["activation"])
        if dtype != "float32":
            inverse = 1 / self._constant("y_scale", []).read([])
            zero = self._constant("y_zero", [], dtype).read([]) if dtype == "uint8" else None
            real = program.stages.pop().body
            program.stage("Y", axes, quantization.rounded(real * inverse, dtype, zero))
        program.outputs = {"Y": dtype}
        return program
