"""ONNX's operators, in terms of a network's. Each function gives its node's outputs."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from search_space.expression import UNARY_FUNCTIONS
from search_space.network.builder import ACTIVATIONS, Network
from search_space.network.nodes import UnsupportedError, Value
from search_space.network.primitives import Side


class Call(NamedTuple):
    """One node, with all that is known about it."""

    net: Network
    opset: int
    given: Sequence[Value | None]
    known: Sequence[Any]  # each input's array, or None
    attributes: dict[str, Any]
    shapes: Sequence[tuple[int, ...]]  # of its outputs

    @property
    def x(self) -> Value:
        return self.input(0)

    @property
    def inputs(self) -> list[Value]:
        return list(filter(None, self.given))

    def optional(self, number: int) -> Value | None:
        return self.given[number] if number < len(self.given) else None

    def input(self, number: int) -> Value:
        if (value := self.optional(number)) is None:
            raise UnsupportedError(f"input {number} is missing")
        return value

    def get(self, name: str, default: Any = None, position: int | None = None) -> Any:
        """An attribute, which later opsets may have made the input at `position`."""
        if position is None or self.optional(position) is None:
            return self.attributes.get(name, default)
        if self.known[position] is None:
            raise UnsupportedError(f"its {name} is not known in advance")
        return self.known[position].tolist()

    def require(self, **usual: Any) -> None:
        for name, value in usual.items():
            if self.attributes.get(name, value) != value:
                raise UnsupportedError(f"its {name} is {self.attributes[name]}")


_MAPS = {
    **{name.title(): f"{name}({{0}})" for name in UNARY_FUNCTIONS if name != "rsqrt"},
    "Add": "{0} + {1}", "Sub": "{0} - {1}", "Mul": "{0} * {1}", "Div": "{0} / {1}", "Neg": "-{0}",
    "Ceil": "-floor(-{0})", "Reciprocal": "1 / {0}", "Softsign": "{0} / (1 + abs({0}))",
    "PRelu": "where({0} < 0, {0} * {1}, {0})", "Where": "where({0} != 0, {1}, {2})",
    "Softplus": ACTIVATIONS["softplus"], "HardSwish": ACTIVATIONS["hard_swish"], "Mish": ACTIVATIONS["mish"],
}  # fmt: skip
_SCALED_MAPS = {
    "LeakyRelu": ("where({0} < 0, {0} * {1}, {0})", {"alpha": 0.01}),
    "Elu": ("where({0} < 0, {1} * (exp({0}) - 1), {0})", {"alpha": 1.0}),
    "Selu": ("{2} * where({0} < 0, {1} * (exp({0}) - 1), {0})", {"alpha": 1.67326319, "gamma": 1.05070102}),
    "HardSigmoid": ("minimum(relu({1} * {0} + {2}), 1)", {"alpha": 0.2, "beta": 0.5}),
    "Swish": ("{0} * sigmoid({1} * {0})", {"alpha": 1.0}),
}  # fmt: skip
_REDUCTIONS = {  # what comes before, the reducer, and what comes after
    "Sum": ("", "sum", ""), "Mean": ("", "mean", ""), "Max": ("", "max", ""), "Min": ("", "min", ""),
    "L1": ("abs({0})", "sum", ""), "L2": ("{0} ** 2", "sum", "sqrt({0})"),
    "SumSquare": ("{0} ** 2", "sum", ""), "LogSum": ("", "sum", "log({0})"),
}  # fmt: skip


def _map(template: str, c: Call) -> Value:
    if "axis" in c.attributes or (template == _MAPS["PRelu"] and c.opset < 7):
        raise UnsupportedError("it broadcasts as opsets before 7 did")
    return c.net.map(template, *c.inputs)


def _scaled_map(template: str, defaults: dict[str, float], c: Call) -> Value:
    return c.net.map(template, c.x, *(c.net.number(c.get(*item)) for item in defaults.items()))


def _folded(template: str, c: Call) -> Value:
    return reduce(partial(c.net.map, template), c.inputs[1:], c.x) if c.inputs[1:] else _reshape(c)


def _power(c: Call) -> Value:
    if (
        (exponent := c.input(1).literal) is None
        or "float" not in c.x.dtype
        or c.x.shape != c.shapes[0]
    ):
        raise UnsupportedError("it is no power of floats by one constant")
    return c.net.map(f"{{0}} ** {exponent!r}", c.x)


def _clip(c: Call) -> Value:
    x = c.x
    for position, name, function in ((1, "min", "maximum"), (2, "max", "minimum")):
        if bound := c.net.number(c.get(name)) if name in c.attributes else c.optional(position):
            x = c.net.map(f"{function}({{0}}, {{1}})", x, bound)
    return _reshape(c) if x is c.x else x


def _reshape(c: Call) -> Value:
    return c.net.reshape(c.x, c.shapes[0])


def _dropout(c: Call) -> Value:
    if c.get("training_mode", False, 2):
        raise UnsupportedError("it is in training mode")
    return _reshape(c)


def _reduce(before: str, reducer: str, after: str, c: Call) -> Value:
    axes = c.get("axes", None, 1) or (
        [] if c.get("noop_with_empty_axes") else range(len(c.x.shape))
    )
    x = c.net.reduce(
        reducer, c.net.map(before, c.x) if before else c.x, axes, bool(c.get("keepdims", 1))
    )
    return c.net.map(after, x) if after else x


def _sides(
    c: Call, window: Sequence[int], small: Sequence[int], large: Sequence[int]
) -> list[Side]:
    rank, mode, sides = len(window), c.get("auto_pad", b"NOTSET"), []
    strides, dilations = c.get("strides", [1] * rank), c.get("dilations", [1] * rank)
    pads, extra = c.get("pads", [0] * 2 * rank), c.get("output_padding", [0] * rank)
    for d in range(rank):
        before, after = pads[d], pads[rank + d]
        if mode.startswith(b"SAME") or "output_shape" in c.attributes:
            covered = (small[d] - 1) * strides[d] + (window[d] - 1) * dilations[d] + 1 + extra[d]
            total = max(0, covered - large[d])
            before = total // 2 if mode == b"SAME_UPPER" else total - total // 2
            after = total - before
        sides.append(Side(window[d], strides[d], dilations[d], before, after))
    return sides


def _convolution(is_transposed: bool, c: Call) -> Value:
    weights, bias, images = c.input(1), c.optional(2), (c.shapes[0][2:], c.x.shape[2:])
    sides = _sides(c, weights.shape[2:], *(images[::-1] if is_transposed else images))
    build = c.net.convolve_transposed if is_transposed else c.net.convolve
    y = build(c.x, weights, sides, c.get("group", 1), c.shapes[0])
    return c.net.scale_and_shift(y, None, bias and c.net.along_channels(bias, y))


def _pool(reducer: str, c: Call) -> Value:
    sides = _sides(c, c.get("kernel_shape"), c.shapes[0][2:], c.x.shape[2:])
    return c.net.pool(reducer, c.x, sides, c.shapes[0], bool(c.get("count_include_pad")))


def _response_norm(c: Call) -> Value:
    size, others = c.get("size"), [Side(1, 1, 1, 0, 0)] * (len(c.x.shape) - 2)
    sides = [Side(size, 1, 1, (size - 1) // 2, size // 2), *others]
    squares = c.net.pool("sum", c.net.map("{0} ** 2", c.x), sides, c.x.shape)
    base = f"{c.get('bias', 1.0)!r} + {c.get('alpha', 1e-4) / size!r} * {{1}}"
    return c.net.map(f"{{0}} * ({base}) ** {-c.get('beta', 0.75)!r}", c.x, squares)


def _gemm(c: Call) -> Value:
    subscripts = "ki" if c.get("transA") else "ik", "jk" if c.get("transB") else "kj"
    y, bias = c.net.einsum(subscripts, "ij", c.x, c.input(1)), c.optional(2)
    alpha, beta = (
        "" if c.get(name, 1) == 1 else f"{c.get(name)!r} * " for name in ("alpha", "beta")
    )
    y = c.net.map(f"{alpha}{{0}}", y) if alpha else y
    return c.net.map(f"{{0}} + {beta}{{1}}", y, bias) if bias else y


def _einsum(c: Call) -> Value:
    left, arrow, result = c.get("equation").decode().replace(" ", "").partition("->")
    if not arrow:
        result = "..." * ("..." in left) + "".join(
            sorted(x for x in left if x.isalpha() and left.count(x) == 1)
        )

    def letters(term: str, rank: int) -> list[Any]:
        first, dots, last = term.partition("...")
        return [*first, *range(len(first + last) - rank if dots else 0, 0), *last]

    terms = [letters(term, len(x.shape)) for term, x in zip(left.split(","), c.inputs, strict=True)]
    return c.net.einsum(terms, letters(result, len(c.shapes[0])), *c.inputs)


def _softmax(is_logarithm: bool, c: Call) -> Value:
    rank = len(c.x.shape)
    axes = [c.get("axis", -1)] if c.opset >= 13 else range(c.get("axis", 1) % rank, rank)
    return c.net.softmax(c.x, axes, is_logarithm)


def _row_norm(centres: bool, c: Call) -> Value:
    axes = range(c.get("axis", -1) % len(c.x.shape), len(c.x.shape))
    normal = c.net.normalize(c.x, axes, c.get("epsilon", 1e-5), centres)
    return c.net.scale_and_shift(normal, c.optional(1), c.optional(2))


def _instance_norm(c: Call) -> Value:
    normal = c.net.normalize(c.x, range(2, len(c.x.shape)), c.get("epsilon", 1e-5))
    return c.net.scale_and_shift(normal, *(c.net.along_channels(c.input(n), c.x) for n in (1, 2)))


def _batch_norm(c: Call) -> Value:
    c.require(training_mode=0, spatial=1)
    return c.net.batch_norm(
        c.x, c.input(1), c.input(2), c.input(3), c.input(4), c.get("epsilon", 1e-5)
    )


def _attention(c: Call) -> Value:
    q, k, v, mask = c.x, c.input(1), c.input(2), c.optional(3)
    plain = ("scale", "is_causal", "q_num_heads", "kv_num_heads")
    if any(c.given[4:]) or any(value for name, value in c.attributes.items() if name not in plain):
        raise UnsupportedError("it has a cache, a cap or a window")
    if mask and mask.shape[-1] != k.shape[-2]:
        raise UnsupportedError("its mask is shorter than its keys")

    def by_heads(x: Value, heads: int) -> Value:
        return c.net.transpose(
            c.net.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3)
        )

    if len(q.shape) == 3:
        q, k, v = (
            by_heads(q, c.get("q_num_heads")),
            *(by_heads(x, c.get("kv_num_heads")) for x in (k, v)),
        )
    y = c.net.attend(
        q, k, v, c.get("scale", 1 / math.sqrt(q.shape[-1])), mask, bool(c.get("is_causal"))
    )
    return (
        c.net.reshape(c.net.transpose(y, (0, 2, 1, 3)), c.shapes[0]) if len(c.x.shape) == 3 else y
    )


def _slice(c: Call) -> Value:
    ranges, starts = list(map(range, c.x.shape)), c.get("starts", None, 1)
    axes, steps = c.get("axes", range(len(starts)), 3), c.get("steps", [1] * len(starts), 4)
    for axis, start, end, step in zip(axes, starts, c.get("ends", None, 2), steps, strict=True):
        ranges[axis] = ranges[axis][start:end:step]
    return c.net.slice(c.x, ranges)


def _split(c: Call) -> list[Value]:
    ranges, axis, parts = list(map(range, c.x.shape)), c.get("axis", 0), []
    ranges[axis] = range(0)
    for shape in c.shapes:
        ranges[axis] = range(ranges[axis].stop, ranges[axis].stop + shape[axis])
        parts.append(c.net.slice(c.x, list(ranges)))
    return parts


def _pad(c: Call) -> Value:
    c.require(mode=b"constant")
    if c.optional(3):
        raise UnsupportedError("it names its axes")
    fill = c.get("value", 0.0, 2)
    before = c.get("pads", None, 1)[: len(c.x.shape)]
    return c.net.pad(c.x, before, c.shapes[0], float(fill[0] if isinstance(fill, list) else fill))


OPERATORS: dict[str, Callable[[Call], Value | list[Value]]] = {
    **{name: partial(_map, template) for name, template in _MAPS.items()},
    **{name: partial(_scaled_map, *form) for name, form in _SCALED_MAPS.items()},
    **{f"Reduce{name}": partial(_reduce, *form) for name, form in _REDUCTIONS.items()},
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    "Sum": partial(_folded, "{0} + {1}"),
    "Max": partial(_folded, "maximum({0}, {1})"),
    "Min": partial(_folded, "minimum({0}, {1})"),
    "Gelu": lambda c: c.net.map(
        ACTIVATIONS["gelu_tanh" if c.get("approximate") == b"tanh" else "gelu"], c.x
    ),
    "Pow": _power,
    "Clip": _clip,
    "Dropout": _dropout,
    "Conv": partial(_convolution, False),
    "ConvTranspose": partial(_convolution, True),
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "mean"),
    "GlobalMaxPool": lambda c: c.net.reduce("max", c.x, range(2, len(c.x.shape))),
    "GlobalAveragePool": lambda c: c.net.reduce("mean", c.x, range(2, len(c.x.shape))),
    "LRN": _response_norm,
    "MatMul": lambda c: c.net.matmul(c.x, c.input(1)),
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Softmax": partial(_softmax, False),
    "LogSoftmax": partial(_softmax, True),
    "LayerNormalization": partial(_row_norm, True),
    "RMSNormalization": partial(_row_norm, False),
    "InstanceNormalization": _instance_norm,
    "BatchNormalization": _batch_norm,
    "Attention": _attention,
    "Transpose": lambda c: c.net.transpose(c.x, c.get("perm", range(len(c.x.shape))[::-1])),
    "Expand": lambda c: c.net.repeat(c.x, c.shapes[0]),
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
}
