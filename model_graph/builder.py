"""`Network`, which readers add a model's operators to, and the layers that take several nodes."""

import operator
import sys
from collections.abc import Sequence
from typing import NamedTuple

from model_graph.movement import Movement
from model_graph.nodes import Value
from model_graph.primitives import Primitives
from tensor_ir.ops import rows
from tensor_ir.ops.activations import Activation
from tensor_ir.ops.formulas import Formula, function, mask_scores
from tensor_ir.ops.windows import Side

_LOWEST_FLOAT32 = -3.4028234663852886e38


class _Rows(NamedTuple):
    """Takes each step of an operator as a node. Rows run along `dimensions`."""

    network: Primitives
    dimensions: Sequence[int]

    def map(self, formula: Formula, *operands: Value) -> Value:
        return self.network.map(formula, *operands)

    def reduce(self, reducer: str, x: Value) -> Value:
        return self.network.reduce(reducer, x, self.dimensions)

    def named(self, name: str, x: Value) -> Value:
        return x


class Network(Movement):
    """A network is a model's nodes, each after those that it reads.

    Each method adds the nodes of one layer and gives its result.
    """

    def along_channels(self, x: Value, like: Value) -> Value:
        """Reshapes one number for each channel so that it broadcasts over the image `like`."""
        return self.reshape(x, [x.size, *[1] * (len(like.shape) - 2)])

    def composed_transpose(self, x: Value, order: Sequence[int]) -> Value:
        """Adds a transpose. If `x` is one too, the two become one, or none if they cancel."""
        if x not in self._transposes:
            return self.transpose(x, order)
        source, first = self._transposes[x]
        both = [first[dimension] for dimension in order]
        if both == sorted(both):
            return self.reshape(source, source.shape)
        return self.transpose(source, both)

    def without_zero_padding(self, x: Value, sides: Sequence[Side]) -> tuple[Value, Sequence[Side]]:
        """Gives an image and sides for a convolution that mean the same, but need no `pad` node.

        Conv(Pad(x, 1), pads=0)   becomes   Conv(x, pads=1)
        """
        if x not in self._paddings:
            return x, sides
        source, before, fill = self._paddings[x]
        after = [new - old - n for new, old, n in zip(x.shape, source.shape, before, strict=True)]
        if fill != 0 or min(*before, *after) < 0 or x.shape[:2] != source.shape[:2]:
            return x, sides
        return source, [
            side._replace(before=side.before + first, after=side.after + last)
            for side, first, last in zip(sides, before[2:], after[2:], strict=True)
        ]

    def as_float32(self, x: Value) -> Value:
        """Converts integers, so that arithmetic on them cannot wrap around."""
        # A node takes its dtype from its float operands, so this one needs such an operand.
        return self.map(lambda x, one: function("float32")(x) * one, x, self.number(1))

    def activate(self, activation: Activation, x: Value, parameters: Sequence[float] = ()) -> Value:
        """Adds an activation, with a number for each of its parameters."""
        return self.map(activation.formula, x, *map(self.number, parameters))

    def softmax(self, x: Value, dimensions: Sequence[int], is_logarithm: bool = False) -> Value:
        define = rows.log_softmax if is_logarithm else rows.softmax
        return define(_Rows(self, dimensions), x)

    def standardize(
        self, x: Value, dimensions: Sequence[int], epsilon: float, mean_reducer: str = "mean"
    ) -> Value:
        return rows.standardize(_Rows(self, dimensions), x, epsilon, mean_reducer)

    def rms_normalize(self, x: Value, dimensions: Sequence[int], epsilon: float) -> Value:
        return rows.rms_normalize(_Rows(self, dimensions), x, epsilon)

    def scale_and_shift(self, x: Value, scale: Value | None, shift: Value | None) -> Value:
        return rows.scale_and_shift(self, x, scale, shift)

    def batch_norm(
        self, x: Value, scale: Value, shift: Value, mean: Value, variance: Value, epsilon: float
    ) -> Value:
        """Adds batch norm for inference. All but `x` have one number for each channel."""
        factor, offset = rows.batch_norm_terms(self, scale, shift, mean, variance, epsilon)
        return self.scale_and_shift(
            x, self.along_channels(factor, x), self.along_channels(offset, x)
        )

    def attend(
        self, q: Value, k: Value, v: Value, scale: float, mask: Value | None, is_causal: bool
    ) -> Value:
        """Adds attention, on tensors that end in heads, tokens and width.

        Keys and values may have fewer heads than the queries. A mask of floats is added to the
        scores, and any other hides those where it is zero.
        """
        if len(q.shape) > 2 and k.shape[-3] < q.shape[-3]:
            k, v = (self.repeat(x, (*x.shape[:-3], q.shape[-3], *x.shape[-2:])) for x in (k, v))
        keys = self.transpose(k, [*range(len(k.shape) - 2), -1, -2])
        scores = self.map(lambda product: product * scale, self.matmul(q, keys))
        lowest = None
        if mask:
            scores = self.map(operator.add if "float" in mask.dtype else mask_scores, scores, mask)
            lowest = -sys.float_info.max if scores.dtype == "float64" else _LOWEST_FLOAT32
        if is_causal:
            scores = self.mask_later(scores)
        return rows.attention(_Rows(self, [-1]), scores, lambda e: self.matmul(e, v), lowest)
