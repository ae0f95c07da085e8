"""The named ops for convolutions and pooling."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tensor_ir.errors import WorkloadError, shown
from tensor_ir.expression import Axis, Expr
from tensor_ir.fields import choice, flag, whole_number
from tensor_ir.language.dims import size_or_range
from tensor_ir.ops import windows
from tensor_ir.ops.named.builder import NamedScope, ProgramBuilder, place_of
from tensor_ir.ops.operands import Operand, channels_last
from tensor_ir.ops.windows import Side, TransposedConvolution, Windows
from tilewright_runtime.sizes import least

T = TypeVar("T")

# For each dimension of an image: the name of the output's axis, and that of the window's.
_AXES = {"d": ("z", "t"), "h": ("y", "r"), "w": ("x", "s")}


class Layer:
    """A layer is a windowed op under construction: its checked geometry, its image X and its program.

    `dimensions` names the image's sizes, such as "hw", and `given` has the op's parameters.
    """

    def __init__(self, dimensions: str, given: Mapping[str, Any]) -> None:
        rank, layout = len(dimensions), given["layout"]
        first, last = f"nc{dimensions}", f"n{dimensions}c"
        layout = choice(
            "layout", layout.lower() if isinstance(layout, str) else layout, [first, last]
        )
        self.is_channels_last = layout == last
        self.batch, self.channels = size_or_range("n", given["n"]), whole_number("c", given["c"])
        strides = _repeated("stride", given["stride"], rank, rank, 1)
        dilations = _repeated("dilation", given.get("dilation", 1), rank, rank, 1)
        pads = _repeated("pad", given["pad"], rank, 2 * rank, 0)  # all befores, then all afters
        self.pixel_names = [_AXES[name][0] for name in dimensions]
        self.tap_names = [_AXES[name][1] for name in dimensions]
        self.sizes, self.window = list[int](), list[int]()
        for name, tap in zip(dimensions, self.tap_names, strict=True):
            self.sizes.append(size_or_range(name, given[name]))
            self.window.append(whole_number(tap, given[tap]))
        self.sides = list(map(Side, self.window, strides, dilations, pads[:rank], pads[rank:]))
        self.program, self._given = ProgramBuilder(), given
        shape = self.batch, self.channels, *self.sizes
        stored = self.program.input("X", self.laid_out(shape))
        self.x = Operand(shape, lambda at, fill=None: stored.read(self.laid_out(at), fill))

    def laid_out(self, items: Sequence[T]) -> Sequence[T]:
        """Puts an image's sizes, axes or indices into the order of the op's layout."""
        return channels_last(items) if self.is_channels_last else items

    def windows(self) -> Windows:
        """Gives all whole windows. Raises WorkloadError if not even one fits."""
        counts = list(map(Side.count_in, self.sides, self.sizes))
        for n, side in enumerate(self.sides):
            if least(counts[n]) < 1:
                raise WorkloadError(
                    f"the filter covers {side.span} along {self.pixel_names[n]}, but the padded "
                    f"image has only {least(side.before + self.sizes[n] + side.after)}; "
                    f"use a smaller {self.tap_names[n]} or more pad"
                )
        return Windows(self.sides, counts, any(side.before or side.after for side in self.sides))

    def filters(self) -> tuple[list[int], int]:
        """Gives the shape of a convolution's weights, and its number of groups."""
        filters, groups = (whole_number(name, self._given[name]) for name in ("k", "groups"))
        if self.channels % groups or filters % groups:
            raise WorkloadError(f"groups={groups} must divide c={self.channels} and k={filters}")
        return [filters, self.channels // groups, *self.window], groups

    def output_axes(self, channel: Axis, counts: Sequence[int]) -> list[Axis]:
        """Gives the axes of Y, with the channels first."""
        return [Axis("n", self.batch), channel, *map(Axis, self.pixel_names, counts)]

    def finish(self, axes: Sequence[Axis], value: Expr) -> ProgramBuilder:
        """Ends a convolution with its bias and its activation."""
        if flag("bias", self._given["bias"]):
            bias = self.program.input("bias", [axes[1].extent], is_constant=True)
            value += bias.read(place_of([axes[1]]))
        self.program.activated(self.laid_out(axes), value, self._given["activation"])
        return self.program


# An op's signature is its list of parameters, and `locals()` hands them on by name.


def conv1d(
    c: object, w: object, k: object, s: object,
    n: object = 1, groups: object = 1, stride: object = 1, dilation: object = 1, pad: object = 0,
    layout: object = "ncw", bias: object = False, activation: object = None,
) -> ProgramBuilder:  # fmt: skip
    """Builds a convolution of `c` channels of length `w` with `k` filters of length `s`."""
    return _convolution("w", locals())


def conv2d(
    c: object, h: object, w: object, k: object, r: object, s: object,
    n: object = 1, groups: object = 1, stride: object = 1, dilation: object = 1, pad: object = 0,
    layout: object = "nchw", bias: object = False, activation: object = None,
) -> ProgramBuilder:  # fmt: skip
    """Builds a convolution of `c` channels of `h` by `w` with `k` filters of `r` by `s`."""
    return _convolution("hw", locals())


def conv3d(
    c: object, d: object, h: object, w: object, k: object, t: object, r: object, s: object,
    n: object = 1, groups: object = 1, stride: object = 1, dilation: object = 1, pad: object = 0,
    layout: object = "ncdhw", bias: object = False, activation: object = None,
) -> ProgramBuilder:  # fmt: skip
    """Builds a convolution of `c` channels of size `d, h, w` with `k` filters of size `t, r, s`."""
    return _convolution("dhw", locals())


def depthwise_conv2d(
    c: object, h: object, w: object, r: object, s: object,
    n: object = 1, multiplier: object = 1, stride: object = 1, dilation: object = 1, pad: object = 0,
    layout: object = "nchw", bias: object = False, activation: object = None,
) -> ProgramBuilder:  # fmt: skip
    """Builds a convolution in which each channel is a group, with `multiplier` filters of its own."""
    given = locals()
    filters = whole_number("c", c) * whole_number("multiplier", multiplier)
    return _convolution("hw", given | {"groups": c, "k": filters})


def conv_transpose2d(
    c: object, h: object, w: object, k: object, r: object, s: object,
    n: object = 1, stride: object = 1, pad: object = 0, output_pad: object = 0,
    layout: object = "nchw", bias: object = False, activation: object = None,
) -> ProgramBuilder:  # fmt: skip
    """Builds a transposed convolution. `pad` crops its output, and `output_pad` extends it."""
    layer, filters = Layer("hw", locals()), whole_number("k", k)
    extras, counts = _repeated("output_pad", output_pad, 2, 2, 0), []
    for side, size, extra, name in zip(
        layer.sides, layer.sizes, extras, layer.pixel_names, strict=True
    ):
        counts.append(side.reach(size) + extra - side.before - side.after)
        if least(counts[-1]) < 1:
            raise WorkloadError(f"pad leaves no output along {name}; use less")
    weights = layer.program.input("W", [layer.channels, filters, *layer.window], is_constant=True)
    axes = layer.output_axes(Axis("f", filters), counts)
    operator = TransposedConvolution(layer.sides)
    build = _only_product if operator.tiles_exactly(layer.sizes, counts) else _gathered_products
    return layer.finish(axes, build(layer, operator, weights, axes))


def max_pool2d(
    c: object, h: object, w: object, r: object, s: object,
    n: object = 1, stride: object = None, dilation: object = 1, pad: object = 0, layout: object = "nchw",
) -> ProgramBuilder:  # fmt: skip
    """Builds the maximum of each window of `r` by `s`. The stride is the window by default."""
    return _pooling("max", locals())


def avg_pool2d(
    c: object, h: object, w: object, r: object, s: object,
    n: object = 1, stride: object = None, pad: object = 0, layout: object = "nchw",
) -> ProgramBuilder:  # fmt: skip
    """Builds the mean of each window of `r` by `s`, in which the padding counts as zeros."""
    return _pooling("mean", locals())


def _convolution(dimensions: str, given: Mapping[str, Any]) -> ProgramBuilder:
    layer = Layer(dimensions, given)
    shape, groups = layer.filters()
    weights = layer.program.input("W", shape, is_constant=True)
    placed, scope = layer.windows(), NamedScope(["c", *layer.tap_names])
    axes = layer.output_axes(Axis("f", shape[0]), placed.counts)
    value = windows.convolution(scope, layer.x, weights, placed, groups, place_of(axes))
    return layer.finish(axes, value)


def _gathered_products(
    layer: Layer, operator: TransposedConvolution, weights: Operand, axes: Sequence[Axis]
) -> Expr:
    """Adds a transposed convolution's stage P, and builds an output as a sum of its elements."""
    taps, pixel = (
        map(Axis, layer.tap_names, layer.window),
        map(Axis, layer.pixel_names, layer.sizes),
    )
    own_axes, order = [*axes[:2], *taps, *pixel], operator.stored_order(layer.is_channels_last)
    product = operator.product(NamedScope(["c"]), layer.x, weights, place_of(own_axes))
    stored = layer.program.stage("P", [own_axes[n] for n in order], product)
    return operator.gather(NamedScope(layer.tap_names), stored.unpermuted(order), place_of(axes))


def _only_product(
    layer: Layer, operator: TransposedConvolution, weights: Operand, axes: Sequence[Axis]
) -> Expr:
    """Builds an output of a transposed convolution whose windows tile it exactly.

    Unlike a model's layer, this pads both factors and sums over one step along each side. Neither
    changes the value, but both are part of the op's key.
    """

    def padded(operand: Operand) -> Operand:
        return operand._replace(read=lambda at, fill=None: operand.read(at, 0))

    step_axes, steps = NamedScope(layer.tap_names).bind(operator.steps)
    source = operator.source(place_of(axes), steps)
    product = operator.product(NamedScope(["c"]), padded(layer.x), padded(weights), source)
    return replace(product, axes=product.axes + step_axes)


def _pooling(reducer: str, given: dict[str, Any]) -> ProgramBuilder:
    if given["stride"] is None:
        given = given | {"stride": [whole_number(tap, given[tap]) for tap in "rs"]}
    layer = Layer("hw", given)
    placed, scope = layer.windows(), NamedScope(layer.tap_names)
    axes = layer.output_axes(Axis("c", layer.channels), placed.counts)
    value = windows.pool(scope, reducer, layer.x, placed, place_of(axes), counts_padding=True)
    layer.program.stage("Y", layer.laid_out(axes), value)
    return layer.program


def _repeated(what: str, value: object, rank: int, count: int, least: int) -> list[int]:
    """Checks a parameter that has 1, `rank` or `count` numbers, and repeats them to make `count`."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, rank, count):
        *fewer, most = sorted({1, rank, count})
        allowed = f"{', '.join(map(str, fewer))} or {most}" if fewer else "1"
        raise WorkloadError(f"{what} takes {allowed} values, not {shown(value)}")
    return [whole_number(what, item, least) for item in values] * (count // len(values))
