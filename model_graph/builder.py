"""Builds a network. The layers that all frameworks have are composed of primitives here."""

import sys
from collections.abc import Sequence

from model_graph.nodes import Value
from model_graph.primitives import Primitives

_LOWEST_FLOAT32 = -3.4028234663852886e38

ACTIVATIONS = {
    "relu": "relu({0})",
    "gelu": "0.5 * {0} * (1 + erf({0} / sqrt(2)))",
    "gelu_tanh": "0.5 * {0} * (1 + tanh(0.7978845608028654 * ({0} + 0.044715 * {0} ** 3)))",
    "silu": "{0} * sigmoid({0})",
    "hard_swish": "{0} * minimum(relu({0} + 3), 6) / 6",
    "softplus": "relu({0}) + log(1 + exp(-abs({0})))",
    "mish": "{0} * tanh(relu({0}) + log(1 + exp(-abs({0}))))",
}


class Network(Primitives):
    def along_channels(self, x: Value, like: Value) -> Value:
        return self.reshape(x, [x.size, *[1] * (len(like.shape) - 2)])

    def as_float32(self, x: Value) -> Value:
        """Converts integers, so that arithmetic on them cannot wrap around."""
        # A node takes its dtype from its float operands, so this one needs such an operand.
        return self.map("cast({0}, float32) * {1}", x, self.number(1))

    def softmax(self, x: Value, dimensions: Sequence[int], is_logarithm: bool = False) -> Value:
        top = self.reduce("max", x, dimensions)
        weights = self.map("exp({0} - {1})", x, top)
        total = self.reduce("sum", weights, dimensions)
        return (
            self.map("{0} - {1} - log({2})", x, top, total)
            if is_logarithm
            else self.map("{0} / {1}", weights, total)
        )

    def normalize(
        self, x: Value, dimensions: Sequence[int], epsilon: float, centre: str | None = "mean"
    ) -> Value:
        """Scales rows to a mean square of 1, after subtracting their `centre`, which is a reducer."""
        operands = [x, self.reduce(centre, x, dimensions)] if centre else [x]
        centred = "({0} - {1})" if centre else "{0}"
        power = self.reduce("mean", self.map(f"{centred} ** 2", *operands), dimensions)
        return self.map(f"{centred} * rsqrt({{{len(operands)}}} + {epsilon!r})", *operands, power)

    def scale_and_shift(self, x: Value, scale: Value | None, shift: Value | None) -> Value:
        x = self.map("{0} * {1}", x, scale) if scale else x
        return self.map("{0} + {1}", x, shift) if shift else x

    def batch_norm(
        self, x: Value, scale: Value, shift: Value, mean: Value, variance: Value, epsilon: float
    ) -> Value:
        """The two factors depend only on constants, so a kernel works them out once."""
        factor = self.map(f"{{0}} * rsqrt({{1}} + {epsilon!r})", scale, variance)
        offset = self.map("{0} - {1} * {2}", shift, mean, factor)
        return self.scale_and_shift(
            x, self.along_channels(factor, x), self.along_channels(offset, x)
        )

    def attend(
        self, q: Value, k: Value, v: Value, scale: float, mask: Value | None, is_causal: bool
    ) -> Value:
        """Heads come before tokens. Keys and values may have fewer."""
        if len(q.shape) > 2 and k.shape[-3] < q.shape[-3]:
            k, v = (self.repeat(x, (*x.shape[:-3], q.shape[-3], *x.shape[-2:])) for x in (k, v))
        keys = self.transpose(k, [*range(len(k.shape) - 2), -1, -2])
        scores = self.map(f"{{0}} * {scale!r}", self.matmul(q, keys))
        if mask:
            scores = self.map(
                "{0} + {1}" if "float" in mask.dtype else "where({1} != 0, {0}, -inf)", scores, mask
            )
        scores = self.mask_later(scores) if is_causal else scores
        top = self.reduce("max", scores, [-1])
        # A query that may see no key gives zeros. Any other total is at least 1.
        lowest = -sys.float_info.max if scores.dtype == "float64" else _LOWEST_FLOAT32
        top = self.map(f"maximum({{0}}, {lowest!r})", top) if mask else top
        weights = self.map("exp({0} - {1})", scores, top)
        total = self.reduce("sum", weights, [-1])
        total = self.map("maximum({0}, 1e-30)", total) if mask else total
        return self.map("{0} / {1}", self.matmul(weights, v), total)
