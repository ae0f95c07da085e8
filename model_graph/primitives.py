"""The operators that become one node of a network each. Shapes follow NumPy's rules."""

import math
import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from model_graph.nodes import (
    VIEWS,
    At,
    Element,
    Kind,
    Node,
    Scope,
    UnsupportedError,
    Value,
)
from tensor_ir import limits
from tensor_ir.index import Index
from tensor_ir.rounding import ceil_div
from tilewright_runtime.tensors import DTYPE_BYTES, INTEGERS

# A longer run of reshapes is cut short, since the last one alone says the same.
_MAX_RESHAPES = 8
# A mean that sums the differences from a row's first element. It costs a subtraction for each term,
# and is exact for equal values, whose plain sum would round.
SHIFTED_MEAN = "shifted mean"


class Side(NamedTuple):
    """How a window moves along one dimension of an image."""

    window: int
    stride: int
    dilation: int
    before: int
    after: int

    def source(self, place: Index, tap: Index) -> Index:
        return place * self.stride + tap * self.dilation - self.before


def broadcast(at: At, whole: Sequence[int], shape: Sequence[int]) -> list[Index]:
    """From a place in the `whole` to that in a shape which is stretched to it."""
    places = zip(at[::-1], whole[::-1], shape[::-1], strict=False)
    return [index if size == full else Index() for index, full, size in places][::-1]


def _joint_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    padded = ((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes)
    return tuple(_joint_size(*sizes) for sizes in zip(*padded, strict=True))


def _joint_size(*sizes: int) -> int:
    if len(set(sizes) - {1}) > 1:
        raise UnsupportedError("its shapes do not broadcast")
    return max(sizes)


def _shortened(x: Value) -> Value:
    """`x` itself or, if it ends too long a run of reshapes, what that run starts from."""
    source, count = x, 0
    while source.producer and source.producer.kind is Kind.RESHAPE:
        source, count = source.producer.operands[0], count + 1
    return source if count >= _MAX_RESHAPES else x


class Primitives:
    """Set `origin` before adding an operator's nodes."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.outputs: list[Value] = []
        self.origin: Hashable = None

    def opaque(self, operands: Sequence[Value], output: Value) -> None:
        output.producer = Node(Kind.OPAQUE, tuple(operands), output, lambda *_: "", 0, self.origin)
        self.nodes.append(output.producer)

    def _add(
        self,
        kind: Kind,
        operands: Sequence[Value],
        shape: Sequence[int],
        element: Element,
        work: int,
    ) -> Value:
        """`work` is the operations for each element."""
        for operand in operands:
            if operand.dtype not in DTYPE_BYTES and operand.literal is None:
                raise UnsupportedError(f"it works on {operand.dtype}")
        if not (math.prod(shape) and all(operand.size for operand in operands)):
            raise UnsupportedError("a tensor is empty")
        if (rank := max(len(shape), *(len(o.shape) for o in operands))) > limits.RANK:
            raise UnsupportedError(f"a tensor has rank {rank}; the limit is {limits.RANK}")
        floats = [
            o for o in operands if "float" in o.dtype and (o.literal is None or len(operands) == 1)
        ]
        floats = floats or [operand for operand in operands if "float" in operand.dtype]
        if not floats and (kind not in VIEWS or operands[0].dtype not in INTEGERS):
            raise UnsupportedError(f"it works on {operands[0].dtype}")
        dtype = max(floats or operands, key=lambda operand: DTYPE_BYTES[operand.dtype]).dtype
        output = Value("", tuple(shape), dtype, all(operand.is_constant for operand in operands))
        output.producer = Node(
            kind, tuple(operands), output, element, work * output.size, self.origin
        )
        self.nodes.append(output.producer)
        return output

    def number(self, value: float) -> Value:
        return Value("", (), "float32", True, float(value))

    def map(self, template: str, *operands: Value) -> Value:
        """`template` is an expression, with `{0}` for the first operand."""
        uses = [operands[int(number)] for number in re.findall(r"\{(\d+)\}", template)]

        def element(scope: Scope, at: At) -> str:
            return template.format(
                *(scope.read(o, broadcast(at, shape, o.shape)) for o in operands)
            )

        shape = _joint_shape([operand.shape for operand in operands])
        return self._add(
            Kind.MAP, uses, shape, element, max(1, len(re.findall(r" [-+*/] |\w\(", template)))
        )

    def reduce(
        self, reducer: str, x: Value, dimensions: Sequence[int], keeps: bool = True
    ) -> Value:
        """`reducer` is one of the language's reductions, or SHIFTED_MEAN."""
        gone = sorted({dimension % len(x.shape) for dimension in dimensions})
        kept = [d for d in range(len(x.shape)) if keeps or d not in gone]
        if not gone:
            return self.reshape(x, x.shape)

        def element(scope: Scope, at: At) -> str:
            declared, axes = scope.bind([x.shape[d] for d in gone])
            places = dict(zip(kept, at, strict=True)) | dict(zip(gone, axes, strict=True))
            place = [places[d] for d in range(len(x.shape))]
            term = scope.read(x, place)
            if reducer != SHIFTED_MEAN:
                return f"{reducer}[{declared}]({term})"
            first = scope.read(x, [Index() if d in gone else i for d, i in enumerate(place)])
            return f"({first} + mean[{declared}]({term} - {first}))"

        shape = [1 if d in gone else x.shape[d] for d in kept]
        output = self._add(Kind.REDUCE, [x], shape, element, math.prod(x.shape[d] for d in gone))
        self.nodes[-1].reduced = tuple(gone)
        return output

    def einsum(
        self, subscripts: Sequence[Sequence[Hashable]], result: Sequence[Hashable], *operands: Value
    ) -> Value:
        """A dimension of size 1 is broadcast."""
        sizes: dict[Hashable, int] = {}
        for letters, operand in zip(subscripts, operands, strict=True):
            for letter, size in zip(letters, operand.shape, strict=True):
                sizes[letter] = _joint_size(size, sizes.get(letter, 1))
        summed = [letter for letter in sizes if letter not in result]

        def element(scope: Scope, at: At) -> str:
            declared, axes = scope.bind([sizes[letter] for letter in summed])
            places = dict(zip([*result, *summed], [*at, *axes], strict=True))
            product = " * ".join(
                scope.read(
                    operand,
                    broadcast(
                        [places[x] for x in letters], [sizes[x] for x in letters], operand.shape
                    ),
                )
                for letters, operand in zip(subscripts, operands, strict=True)
            )
            return f"sum[{declared}]({product})" if summed else product

        work = len(operands) * math.prod(sizes[letter] for letter in summed)
        return self._add(
            Kind.PRODUCT, operands, [sizes[letter] for letter in result], element, work
        )

    def matmul(self, a: Value, b: Value) -> Value:
        def batch(rank: int) -> list[Hashable]:
            return list(range(2 - rank, 0))

        rows, columns = ["i"] * (len(a.shape) > 1), ["j"] * (len(b.shape) > 1)
        left, right = [*batch(len(a.shape)), *rows, "k"], [*batch(len(b.shape)), "k", *columns]
        return self.einsum(
            [left, right], [*batch(max(len(a.shape), len(b.shape))), *rows, *columns], a, b
        )

    def convolve(
        self, x: Value, weights: Value, sides: Sequence[Side], groups: int, shape: Sequence[int]
    ) -> Value:
        """Channels come first. `shape` is the output's."""
        filters, per_group = weights.shape[:2]

        def element(scope: Scope, at: At) -> str:
            declared, (channel, *taps) = scope.bind(weights.shape[1:])
            first = at[1] // (filters // groups) * per_group if groups > 1 else Index()
            pixel = _windowed(
                scope, x, [at[0], first + channel], sides, at[2:], taps, shape[2:], "0"
            )
            return f"sum[{declared}]({pixel} * {scope.read(weights, [at[1], channel, *taps])})"

        return self._add(Kind.PRODUCT, [x, weights], shape, element, 2 * weights.size // filters)

    def convolve_transposed(
        self, x: Value, weights: Value, sides: Sequence[Side], groups: int, shape: Sequence[int]
    ) -> Value:
        """Multiplies every pixel by every tap, and adds up the products that meet in an output.

        An output sees only every `stride`-th tap, so the sum runs over those and not over zeros.
        Only finished products are padded: a padded factor would turn an infinity into NaN at outputs
        that do not depend on it. Windows that tile the output exactly need no padding at all.
        """
        if any(side.dilation > 1 and side.stride > 1 for side in sides):
            raise UnsupportedError("it has both a stride and a dilation")
        channels, filters = weights.shape[0] // groups, weights.shape[1]
        tap_counts = [ceil_div(side.window, side.stride) for side in sides]
        tiles_exactly = all(
            side.window == side.stride and 0 <= side.before <= size * side.stride - extent
            for side, size, extent in zip(sides, x.shape[2:], shape[2:], strict=True)
        )

        def product(scope: Scope, image: Index, output: Index, pixel: At, taps: At) -> str:
            declared, (channel,) = scope.bind([channels])
            channel += output // filters * channels if groups > 1 else 0
            weight = scope.read(weights, [channel, scope.simplified(output % filters), *taps])
            return f"sum[{declared}]({scope.read(x, [image, channel, *pixel])} * {weight})"

        def sources(at: At, steps: At) -> tuple[list[Index], list[Index]]:
            """The pixel and the tap that reach an output, `steps` strides into the window."""
            moved = [(s, p + s.before, n) for s, p, n in zip(sides, at[2:], steps, strict=True)]
            return (
                [place // side.stride - step * side.dilation for side, place, step in moved],
                [step * side.stride + place % side.stride for side, place, step in moved],
            )

        def products(order: Sequence[int]) -> Value:
            """A stage of the node's own. `order` arranges image, output channel, taps and pixel."""

            def element(scope: Scope, at: At) -> str:
                image, output, *rest = (at[order.index(n)] for n in range(len(order)))
                return product(scope, image, output, rest[len(sides) :], rest[: len(sides)])

            sizes = [*shape[:2], *weights.shape[2:], *x.shape[2:]]
            own = Value("", tuple(sizes[n] for n in order), result.dtype)
            own.producer = Node(Kind.PRODUCT, (x, weights), own, element, 0, None, is_unstored=True)
            return own

        def element(scope: Scope, at: At) -> str:
            if tiles_exactly:
                return product(scope, at[0], at[1], *sources(at, [Index()] * len(sides)))
            taps, pixels = range(2, 2 + len(sides)), range(2 + len(sides), 2 + 2 * len(sides))
            order = [0, *pixels, *taps, 1] if scope.is_turned(result) else [0, 1, *taps, *pixels]
            declared, steps = scope.bind(tap_counts)
            pixel, tap = sources(at, steps)
            place = [at[0], at[1], *tap, *pixel]
            return f"sum[{declared}]({scope.read(products(order), [place[n] for n in order], '0')})"

        work = 2 * channels * math.prod(tap_counts)
        result = self._add(Kind.PRODUCT, [x, weights], shape, element, work)
        return result

    def pool(
        self,
        reducer: str,
        x: Value,
        sides: Sequence[Side],
        shape: Sequence[int],
        counts_padding: bool = True,
    ) -> Value:
        """Over the last dimensions. A mean never counts places beyond the padding."""
        lead = len(x.shape) - len(sides)

        def element(scope: Scope, at: At) -> str:
            declared, taps = scope.bind([side.window for side in sides])
            fill = "-inf" if reducer == "max" else "0"
            pixel = _windowed(scope, x, at[:lead], sides, at[lead:], taps, shape[lead:], fill)
            tests = []
            for side, place, tap, size, count in zip(
                sides, at[lead:], taps, x.shape[lead:], shape[lead:], strict=True
            ):
                low, high = (-side.before, size + side.after) if counts_padding else (0, size)
                if (
                    -side.before < low
                    or side.source(Index((), count - 1), Index((), side.window - 1)).offset >= high
                ):
                    tests.append(
                        f"{low} <= {side.source(place, tap)} and {side.source(place, tap)} < {high}"
                    )
            if reducer != "mean" or not tests:
                return f"{reducer}[{declared}]({pixel})"
            return f"sum[{declared}]({pixel}) / sum[{declared}](where({' and '.join(tests)}, 1, 0))"

        return self._add(Kind.WINDOW, [x], shape, element, math.prod(side.window for side in sides))

    def pad(self, x: Value, before: Sequence[int], shape: Sequence[int], fill: float) -> Value:
        def element(scope: Scope, at: At) -> str:
            return scope.read(
                x, [index - n for index, n in zip(at, before, strict=True)], repr(fill)
            )

        return self._add(Kind.WINDOW, [x], shape, element, 1)

    def mask_later(self, scores: Value, lead: int = 0) -> Value:
        """A query sees the keys up to `lead` places after its own."""

        def element(scope: Scope, at: At) -> str:
            return f"where({at[-1]} <= {at[-2] + lead}, {scope.read(scores, at)}, -inf)"

        return self._add(Kind.MAP, [scores], scores.shape, element, 1)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        order = [dimension % len(x.shape) for dimension in order]

        def element(scope: Scope, at: At) -> str:
            return scope.read(x, [at[order.index(dimension)] for dimension in range(len(order))])

        return self._add(Kind.VIEW, [x], [x.shape[dimension] for dimension in order], element, 0)

    def slice(self, x: Value, ranges: Sequence[range]) -> Value:
        def element(scope: Scope, at: At) -> str:
            return scope.read(
                x, [index * r.step + r.start for index, r in zip(at, ranges, strict=True)]
            )

        return self._add(Kind.VIEW, [x], list(map(len, ranges)), element, 0)

    def repeat(self, x: Value, shape: Sequence[int]) -> Value:
        """Each element a whole number of times in a row, which includes broadcasting."""

        def element(scope: Scope, at: At) -> str:
            own = zip(at[::-1], shape[::-1], x.shape[::-1], strict=False)
            return scope.read(
                x, [scope.simplified(index // (new // old)) for index, new, old in own][::-1]
            )

        return self._add(Kind.VIEW, [x], shape, element, 0)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        x = _shortened(x)

        def element(scope: Scope, at: At) -> str:
            flat, places = Index(), []
            for index, size in zip(at, shape, strict=True):
                flat = flat * size + index
            for size in reversed(x.shape):
                places.append(scope.simplified(flat % size))
                flat = scope.simplified(flat // size)
            return scope.read(x, places[::-1])

        return self._add(Kind.RESHAPE, [x], shape, element, 0)


def _windowed(
    scope: Scope,
    x: Value,
    lead: At,
    sides: Sequence[Side],
    at: At,
    taps: At,
    counts: Sequence[int],
    fill: str,
) -> str:
    places = [side.source(place, tap) for side, place, tap in zip(sides, at, taps, strict=True)]
    is_padded = any(
        side.before or side.source(Index((), count - 1), Index((), side.window - 1)).offset >= size
        for side, count, size in zip(sides, counts, x.shape[len(lead) :], strict=True)
    )
    return scope.read(x, [*lead, *places], fill if is_padded else None)
