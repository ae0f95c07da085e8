"""Lowers the precision of a network's products with constant weights, where the user asks for that.

| precision | the weights | the other factor |
|---|---|---|
| `bfloat16` | bfloat16 | bfloat16 |
| `int8` | int8, with a scale for each output | uint8, scaled on each run for each row or image |
| `int4` | 4 bits, with a scale for each block of 32 | 16 bits, scaled on each run for each block |

All else stays as it is: norms, attention's own products, and whatever passes between layers.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from model_graph import quantized, rounding
from model_graph.builder import Network
from model_graph.definitions import Convolution, Transposition
from model_graph.derivations import derived
from model_graph.model import stored_value
from model_graph.nodes import Node, Value
from model_graph.passes.integer_products import dense_order
from model_graph.passes.sweep import Sweep
from tensor_ir.ops.contractions import Contraction
from tensor_ir.ops.formulas import function
from tensor_ir.ops.quantization import fits_int32
from tensor_ir.rounding import ceil_div

BLOCK = 32  # of the 4-bit weights that share a scale
_LEAST_TERMS = 32  # a shorter sum, as of a depthwise convolution, loses accuracy and gains no speed
_SOURCE_DTYPES = ("float32", "float16", "bfloat16")


class _Weights(NamedTuple):
    """A product's weights as they are stored, and the order of dimensions that puts the outputs first."""

    stored: Value
    order: tuple[int, ...]
    outputs_axis: int  # of the product's own operand

    @property
    def shape(self) -> list[int]:
        return [self.stored.shape[dimension] for dimension in self.order]


class Lowering:
    """A lowering is the rule for one sweep. It converts a value only once, for all products that read it."""

    def __init__(self, precision: str) -> None:
        self._lower = {"bfloat16": self._bfloat16, "int8": self._int8, "int4": self._int4}[
            precision
        ]
        self._rounded: dict[Value, Value] = {}
        self._quantized: dict[Value, quantized.Dynamic] = {}

    def __call__(self, sweep: Sweep, node: Node) -> Value | None:
        weights = _weights_of(node)
        if weights is None or weights.stored.size // weights.shape[0] < _LEAST_TERMS:
            return None
        if lowered := self._lower(sweep.network, node, weights):
            sweep.network.lowered[node.origin] = weights.outputs_axis
        return lowered

    def _bfloat16(self, net: Network, node: Node, weights: _Weights) -> Value | None:
        x, stored = node.operands[0], weights.stored
        if stored.dtype != "float32":
            return None
        narrow = derived(stored.shape, rounding.in_bfloat16, stored, dtype="bfloat16")
        rounded = self._rounded.get(x) or net.map(function("bfloat16"), x, dtype="bfloat16")
        product = _like(net, node, rounded, net.transpose(narrow, weights.order))
        product.dtype, self._rounded[x] = node.output.dtype, rounded
        return product

    def _int8(self, net: Network, node: Node, weights: _Weights) -> Value | None:
        x, (stored, order, _), shape = node.operands[0], weights, weights.shape
        is_image = isinstance(node.definition, Convolution)
        if not fits_int32(stored.size // shape[0], "uint8", "int8"):
            return None
        along = range(1, len(x.shape)) if is_image else [-1]
        own = self._quantized.get(x) if not is_image else None
        own = own or quantized.quantize_dynamically(net, x, along, may_multiply=True)
        integers = derived(shape, partial(rounding.in_int8, order), stored, dtype="int8")
        scales = derived(shape[:1], partial(rounding.channel_scales, order), stored)
        total = _like(net, node, own.integers, integers, [own.zero, None])
        scales = net.along_channels(scales, total) if is_image else scales
        result = net.map(
            lambda t, s, w: t * s * w, total, own.scale, scales, dtype=node.output.dtype
        )
        self._quantized |= {} if is_image else {x: own}
        return result

    def _int4(self, net: Network, node: Node, weights: _Weights) -> Value | None:
        if isinstance(node.definition, Convolution):
            return None
        (stored, order, _), (outputs, depth) = weights, weights.shape
        shape = [outputs, ceil_div(depth, BLOCK)]
        pack = partial(rounding.in_nibbles, order, BLOCK)
        integers = derived([*shape, BLOCK // 2], pack, stored, dtype="uint8")
        scales = derived(shape, partial(rounding.block_scales, order, BLOCK), stored)
        blocks = quantized.BlockWeights(integers, scales, None)
        return quantized.block_product(net, node.operands[0], blocks, "int16")


def _weights_of(node: Node) -> _Weights | None:
    """Finds the weights of a dense layer or a convolution of floats."""
    how = node.definition
    if not isinstance(how, Contraction | Convolution) or len(node.operands) != 2:
        return None
    x, w = node.operands
    if x.is_constant or not w.is_constant or not {x.dtype, w.dtype} <= set(_SOURCE_DTYPES):
        return None
    order = dense_order(how, x) if isinstance(how, Contraction) else tuple(range(len(w.shape)))
    if order is None or (isinstance(how, Convolution) and how.is_transposed):
        return None
    outputs_axis = order[0]
    while isinstance(turn := w.definition, Transposition):
        w, order = w.source, tuple(turn.order[dimension] for dimension in order)
    return _Weights(w, order, outputs_axis) if stored_value(w).producer is None else None


def _like(
    net: Network, node: Node, x: Value, weights: Value, zero_points: Sequence[Value | None] = ()
) -> Value:
    """Adds the node's product of other operands. The `weights` have their outputs first."""
    how = node.definition
    if isinstance(how, Convolution):
        return net.convolve(x, weights, how.sides, how.groups, node.output.shape, zero_points)
    assert isinstance(how, Contraction)
    terms = [how.terms[0], [how.result[-1], how.terms[0][-1]]]
    return net.einsum(terms, how.result, x, weights, zero_points=zero_points)
