"""Ops that slide a window over an image: convolutions and pooling."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensor_ir.errors import WorkloadError, shown
from tensor_ir.fields import choice, flag, whole_number
from tensor_ir.ops.activations import activated
from tensor_ir.rounding import ceil_div

# For each image dimension: the output's axis, and the window's.
_AXES = {"d": ("z", "t"), "h": ("y", "r"), "w": ("x", "s")}


class _Side(NamedTuple):
    axis: str
    tap: str
    size: int
    window: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def source(self) -> str:
        return f"{self.stride}*{self.axis} + {self.dilation}*{self.tap} - {self.before}"

    @property
    def positions(self) -> int:
        covered, padded = (
            self.dilation * (self.window - 1) + 1,
            self.before + self.size + self.after,
        )
        if covered > padded:
            raise WorkloadError(
                f"the filter covers {covered} along {self.axis}, but the padded image has only "
                f"{padded}; use a smaller {self.tap} or more pad"
            )
        return (padded - covered) // self.stride + 1


class _Image:
    """The geometry of a windowed op, from that op's parameters."""

    def __init__(self, dimensions: str, given: Mapping[str, Any]) -> None:
        rank, layout = len(dimensions), given["layout"]
        layouts = f"nc{dimensions}", f"n{dimensions}c"
        self._channels_last = (
            choice("layout", layout.lower() if isinstance(layout, str) else layout, layouts)
            == layouts[1]
        )
        self.batch, self.channels = whole_number("n", given["n"]), whole_number("c", given["c"])
        strides = _repeated("stride", given["stride"], rank, rank, 1)
        dilations = _repeated("dilation", given.get("dilation", 1), rank, rank, 1)
        pads = _repeated("pad", given["pad"], rank, 2 * rank, 0)  # all befores, then all afters
        self.sides = []
        for n, name in enumerate(dimensions):
            axis, tap = _AXES[name]
            sizes = whole_number(name, given[name]), whole_number(tap, given[tap])
            self.sides.append(
                _Side(axis, tap, *sizes, strides[n], dilations[n], pads[n], pads[rank + n])
            )
        self.taps = ",".join(side.tap for side in self.sides)
        self.shape = self._ordered(self.batch, self.channels, [side.size for side in self.sides])

    def _ordered(self, batch: Any, channel: Any, sides: list[Any]) -> list[Any]:
        return [batch, *sides, channel] if self._channels_last else [batch, channel, *sides]

    def subscript(self, channel: str, sides: list[str]) -> str:
        return ",".join(self._ordered("n", channel, sides))

    def by_tap(self, taps: list[str], sides: list[str]) -> str:
        """The subscript of a tensor that has one image of filter `f` for each tap."""
        return ",".join(
            ["n", *sides, *taps, "f"] if self._channels_last else ["n", "f", *taps, *sides]
        )

    def element(self, channel: str, fill: str) -> str:
        read = f"X[{self.subscript(channel, [side.source for side in self.sides])}]"
        return f"pad({read}, {fill})" if any(s.before or s.after for s in self.sides) else read

    def layer(
        self,
        value: str,
        extents: list[int],
        weights: list[int],
        filters: int,
        given: Mapping[str, Any],
    ) -> dict[str, Any]:
        inputs = {"X": self.shape, "W": weights}
        if flag("bias", given["bias"]):
            value, inputs["bias"] = f"{value} + bias[f]", [filters]
        stated = [f"{side.axis}:{extent}" for side, extent in zip(self.sides, extents, strict=True)]
        axes = self.subscript("f", [side.axis for side in self.sides])
        program = activated(self.subscript("f", stated), axes, value, given["activation"])
        return {"program": program, "inputs": inputs, "constants": list(inputs)[1:]}


# An op's signature is its list of parameters, and `locals()` hands them on by name.


def conv1d(
    c: object, w: object, k: object, s: object,
    n: object = 1, groups: object = 1, stride: object = 1, dilation: object = 1, pad: object = 0,
    layout: object = "ncw", bias: object = False, activation: object = None,
) -> dict[str, Any]:  # fmt: skip
    return _convolution("w", locals())


def conv2d(
    c: object, h: object, w: object, k: object, r: object, s: object,
    n: object = 1, groups: object = 1, stride: object = 1, dilation: object = 1, pad: object = 0,
    layout: object = "nchw", bias: object = False, activation: object = None,
) -> dict[str, Any]:  # fmt: skip
    return _convolution("hw", locals())


def conv3d(
    c: object, d: object, h: object, w: object, k: object, t: object, r: object, s: object,
    n: object = 1, groups: object = 1, stride: object = 1, dilation: object = 1, pad: object = 0,
    layout: object = "ncdhw", bias: object = False, activation: object = None,
) -> dict[str, Any]:  # fmt: skip
    return _convolution("dhw", locals())


def depthwise_conv2d(
    c: object, h: object, w: object, r: object, s: object,
    n: object = 1, multiplier: object = 1, stride: object = 1, dilation: object = 1, pad: object = 0,
    layout: object = "nchw", bias: object = False, activation: object = None,
) -> dict[str, Any]:  # fmt: skip
    return _convolution(
        "hw",
        locals()
        | {"groups": c, "k": whole_number("c", c) * whole_number("multiplier", multiplier)},
    )


def conv_transpose2d(
    c: object, h: object, w: object, k: object, r: object, s: object,
    n: object = 1, stride: object = 1, pad: object = 0, output_pad: object = 0,
    layout: object = "nchw", bias: object = False, activation: object = None,
) -> dict[str, Any]:  # fmt: skip
    """A transposed convolution: every pixel times every tap, then the products that meet added up.

    Only finished products are padded with zeros. A padded factor would turn an infinity into NaN at
    outputs that do not depend on it. Windows that tile the output exactly need only one stage.
    """
    given = locals()
    image, filters = _Image("hw", given), whole_number("k", k)
    extents, sources, taps, binders = [], [], [], []
    for side, extra in zip(image.sides, _repeated("output_pad", output_pad, 2, 2, 0), strict=True):
        extents.append(
            (side.size - 1) * side.stride + side.window + extra - side.before - side.after
        )
        if extents[-1] < 1:
            raise WorkloadError(f"pad leaves no output along {side.axis}; use less")
        sources.append(f"({side.axis} + {side.before}) // {side.stride} - {side.tap}")
        taps.append(f"{side.stride}*{side.tap} + ({side.axis} + {side.before}) % {side.stride}")
        binders.append(f"{side.tap}:{ceil_div(side.window, side.stride)}")
    weights = [image.channels, filters, *(side.window for side in image.sides)]
    if all(
        side.window == side.stride and side.before + extent <= side.size * side.stride
        for side, extent in zip(image.sides, extents, strict=True)
    ):
        term = f"pad(X[{image.subscript('c', sources)}], 0) * pad(W[c,f,{','.join(taps)}], 0)"
        return image.layer(f"sum[c,{','.join(binders)}]({term})", extents, weights, filters, given)
    pixel = [side.axis for side in image.sides]
    products = (
        f"P[{image.by_tap([side.tap for side in image.sides], pixel)}] = "
        f"sum[c](X[{image.subscript('c', pixel)}] * W[c,f,{image.taps}])"
    )
    value = f"sum[{','.join(binders)}](pad(P[{image.by_tap(taps, sources)}], 0))"
    layer = image.layer(value, extents, weights, filters, given)
    return layer | {"program": [products, *layer["program"]]}


def max_pool2d(
    c: object, h: object, w: object, r: object, s: object,
    n: object = 1, stride: object = None, dilation: object = 1, pad: object = 0, layout: object = "nchw",
) -> dict[str, Any]:  # fmt: skip
    return _pooling("max", "-inf", locals())


def avg_pool2d(
    c: object, h: object, w: object, r: object, s: object,
    n: object = 1, stride: object = None, pad: object = 0, layout: object = "nchw",
) -> dict[str, Any]:  # fmt: skip
    return _pooling("mean", "0", locals())


def _convolution(dimensions: str, given: Mapping[str, Any]) -> dict[str, Any]:
    image = _Image(dimensions, given)
    filters, groups = whole_number("k", given["k"]), whole_number("groups", given["groups"])
    if image.channels % groups or filters % groups:
        raise WorkloadError(f"groups={groups} must divide c={image.channels} and k={filters}")
    per_group = image.channels // groups
    channel = f"f // {filters // groups} * {per_group} + c" if groups > 1 else "c"
    value = f"sum[c,{image.taps}]({image.element(channel, '0')} * W[f,c,{image.taps}])"
    weights = [filters, per_group, *(side.window for side in image.sides)]
    return image.layer(value, [side.positions for side in image.sides], weights, filters, given)


def _pooling(kind: str, fill: str, given: dict[str, Any]) -> dict[str, Any]:
    if given["stride"] is None:
        given = given | {"stride": [whole_number(tap, given[tap]) for tap in "rs"]}
    image = _Image("hw", given)
    binder = image.subscript("c", [f"{side.axis}:{side.positions}" for side in image.sides])
    window = ",".join(f"{side.tap}:{side.window}" for side in image.sides)
    return {
        "program": [f"Y[{binder}] = {kind}[{window}]({image.element('c', fill)})"],
        "inputs": {"X": image.shape},
    }


def _repeated(what: str, value: object, rank: int, count: int, least: int) -> list[int]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, rank, count):
        *fewer, most = sorted({1, rank, count})
        allowed = f"{', '.join(map(str, fewer))} or {most}" if fewer else "1"
        raise WorkloadError(f"{what} takes {allowed} values, not {shown(value)}")
    return [whole_number(what, item, least) for item in values] * (count // len(values))
