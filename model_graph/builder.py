"""`Network`, which readers add a model's operators to, and the layers that take several nodes."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from model_graph.definitions import BatchNorm, Softmax
from model_graph.nodes import Value
from model_graph.primitives import Primitives
from model_graph.ranking import Ranking
from tensor_ir.ops import rows
from tensor_ir.ops.activations import Activation
from tensor_ir.ops.formulas import Formula, mask_scores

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


class Network(Ranking):
    """A network is a model's nodes, each after those that it reads.

    Each method adds the nodes of one layer and gives its result.
    """

    def along_channels(self, x: Value, like: Value) -> Value:
        """Reshapes one number for each channel so that it broadcasts over the image `like`."""
        return self.reshape(x, [x.size, *[1] * (len(like.shape) - 2)])

    def activate(self, activation: Activation, x: Value, parameters: Sequence[float] = ()) -> Value:
        """Adds an activation, with a number for each of its parameters."""
        return self.map(activation.formula, x, *map(self.number, parameters))

    def softmax(self, x: Value, dimensions: Sequence[int], is_logarithm: bool = False) -> Value:
        if is_logarithm:
            return rows.log_softmax(_Rows(self, dimensions), x)
        weights = rows.softmax(_Rows(self, dimensions), x)
        self.nodes[-1].definition = Softmax(x, [n % len(x.shape) for n in dimensions])
        return weights

    def log_sum_exp(self, x: Value, dimensions: Sequence[int]) -> Value:
        """Adds `log(sum(exp(x)))`, whose `dimensions` have size 1."""
        return rows.log_sum_exp(_Rows(self, dimensions), x)

    def weigh_quietly(self, scores: Value, product: Callable[[Value], Value]) -> Value:
        """Adds the `product` of a softmax along the last dimension, in which NaN counts as zero."""
        return rows.quiet_attention(_Rows(self, [-1]), scores, product)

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
        y = self.scale_and_shift(x, self.along_channels(factor, x), self.along_channels(offset, x))
        self.nodes[-1].definition = BatchNorm(x, (scale, shift, mean, variance), epsilon)
        return y

    def group_norm(
        self,
        x: Value,
        groups: int,
        scale: Value | None,
        shift: Value | None,
        epsilon: float,
        mean_reducer: str = "mean",
    ) -> Value:
        """Adds a group norm. The scale and the shift have a number for each channel or each group."""
        batch, channels, *image = x.shape
        grouped = self.reshape(x, (batch, groups, channels // groups, math.prod(image)))
        normal = self.standardize(grouped, [2, 3], epsilon, mean_reducer)
        scale, shift = (
            v and self.reshape(v, (groups, v.size // groups, 1)) for v in (scale, shift)
        )
        return self.reshape(self.scale_and_shift(normal, scale, shift), x.shape)

    def attend(
        self, q: Value, k: Value, v: Value, scale: float, mask: Value | None, is_causal: bool
    ) -> Value:
        """Adds attention, on tensors that end in heads, tokens and width.

        Keys and values may have fewer heads than the queries. A mask of floats is added to the
        scores, and any other hides those where it is zero.
        """
        if len(q.shape) > 2 and k.shape[-3] != q.shape[-3] != 1:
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
