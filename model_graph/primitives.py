"""The operators that become one node of a network each.

A method here works out a node's shape, dtype, kind and work. Its elements come from the operator's
definition in `tensor_ir.ops`. Shapes follow NumPy's rules, and images have their channels first.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from model_graph.definitions import (
    Convolution,
    Definition,
    Elementwise,
    Padding,
    Slicing,
    Transposition,
)
from model_graph.factors import Factors, ZeroPoints
from model_graph.nodes import VIEWS, Element, GroupScope, Kind, Node, UnsupportedError, Value
from model_graph.slices import Run, run_of
from tensor_ir import limits
from tensor_ir.expression import Expr, IndexValue, call
from tensor_ir.index import Index
from tensor_ir.ops import contractions, views, windows
from tensor_ir.ops.contractions import Contraction
from tensor_ir.ops.formulas import Formula, casts_of, mask_later_keys, operand_uses, operation_count
from tensor_ir.ops.operands import At, Operand, broadcast
from tensor_ir.ops.windows import Side, TransposedConvolution, Windows
from tilewright_runtime.sizes import is_ranged
from tilewright_runtime.sizing import Condition
from tilewright_runtime.tensors import DTYPE_BYTES, INTEGER_RANGES, INTEGERS

# A longer run of reshapes is cut short, since the last one alone says the same.
_MAX_RESHAPES = 8
_COMMON_DTYPES = ("float32", "float64", "float16", "bfloat16", "int8", "int32")


class Primitives:
    """Primitives holds a network's nodes. Each method adds one, and gives its output.

    Set `origin` before adding an operator's nodes. A method raises UnsupportedError if no kernel
    could compute the node. Unless the network `is_for_cpus`, it has only the floats, int8 and int32.
    """

    def __init__(self, is_for_cpus: bool = False) -> None:
        self._is_for_cpus = is_for_cpus
        self.nodes: list[Node] = []
        self.outputs: list[Value] = []
        self.origin: Hashable = None
        # For each origin whose precision was lowered, the dimension of its weights along the outputs.
        self.lowered: dict[Hashable, int] = {}
        self.conditions: list[Condition] = []  # under which its nodes mean what the model's do

    def needed_nodes(self) -> list[Node]:
        """Gives the nodes that the outputs depend on, in their order."""
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.output in needed:
                nodes.append(node)
                needed.update(node.operands)
        return nodes[::-1]

    def opaque(self, operands: Sequence[Value], output: Value) -> None:
        """Adds an unsupported operator, which only orders the kernels around it."""
        output.producer = Node(Kind.OPAQUE, tuple(operands), output, None, 0, self.origin)
        self.nodes.append(output.producer)

    def _add(
        self,
        kind: Kind,
        operands: Sequence[Value],
        shape: Sequence[int],
        element: Element,
        work: int,
        dtype: str | None = None,
        definition: Definition | None = None,
    ) -> Value:
        """Adds a node that takes `work` operations for each element of its output.

        Without a `dtype` it has that of its float operands, and is refused if it computes on none.
        """
        self._require_dtypes(x.dtype for x in operands if x.literal is None)
        self._require_dtypes([dtype] if dtype else [])
        _check_sizes(operands, shape)
        is_constant = all(operand.is_constant for operand in operands) and not is_ranged(shape)
        output = Value("", tuple(shape), dtype or _result_dtype(kind, operands), is_constant)
        output.producer = Node(
            kind, tuple(operands), output, element, work * output.size, self.origin, definition
        )
        self.nodes.append(output.producer)
        return output

    def _require_dtypes(self, dtypes: Iterable[str]) -> None:
        for dtype in dtypes:
            if dtype not in (DTYPE_BYTES if self._is_for_cpus else _COMMON_DTYPES):
                raise UnsupportedError(f"it works on {dtype}")

    def number(self, value: float) -> Value:
        """Gives a scalar, which is written into each program that reads it. It adds no node."""
        return Value("", (), "float32", True, float(value))

    def table(self, elements: NDArray[Any]) -> Value:
        """Gives a constant that is no part of the model, for kernels to read. It adds no node."""
        return Value("", elements.shape, str(elements.dtype), True, table=elements)

    def counted(self, shape: Sequence[int], dtype: str, place: Callable[[At], Index]) -> Value:
        """Gives the whole numbers that `place` gives for each element, which may hold run-time sizes.

        As a view of nothing, it is written into each kernel that reads it.
        """
        self._require_dtypes([dtype])
        value = self._add(
            Kind.VIEW,
            [self.number(0)],
            shape,
            lambda _, at: call(dtype, IndexValue(place(at))),
            0,
            dtype,
        )
        value.is_constant = False
        return value

    def size(self, size: int, dtype: str) -> Value:
        """Gives a run-time size as a scalar."""
        return self.counted((), dtype, lambda _: Index.of_size(size))

    def map(self, formula: Formula, *operands: Value, dtype: str | None = None) -> Value:
        """Applies a formula element by element, with broadcasting."""
        self._require_dtypes(casts_of(formula, len(operands)))
        uses = [operands[number] for number in operand_uses(formula, len(operands))]
        shape = joint_shape([operand.shape for operand in operands])

        def element(scope: GroupScope, at: At) -> Expr:
            return formula(
                *(scope.operand(x).read(broadcast(at, shape, x.shape)) for x in operands)
            )

        work = operation_count(formula, len(operands))
        return self._add(
            Kind.MAP, uses, shape, element, work, dtype, Elementwise(formula, operands)
        )

    def reduce(
        self,
        reducer: str,
        x: Value,
        dimensions: Sequence[int],
        keeps: bool = True,
        dtype: str | None = None,
    ) -> Value:
        """Reduces `dimensions` with one of the language's reductions, or with SHIFTED_MEAN.

        With `keeps` they stay in the result, with size 1.
        """
        gone = sorted({dimension % len(x.shape) for dimension in dimensions})
        kept = [d for d in range(len(x.shape)) if keeps or d not in gone]
        if not gone:
            return self.reshape(x, x.shape)

        def element(scope: GroupScope, at: At) -> Expr:
            others = [index for d, index in zip(kept, at, strict=True) if d not in gone]
            return contractions.reduction(scope, reducer, scope.operand(x), gone, others)

        shape = [1 if d in gone else x.shape[d] for d in kept]
        work = math.prod(x.shape[d] for d in gone)
        output = self._add(Kind.REDUCE, [x], shape, element, work, dtype)
        self.nodes[-1].reduced = tuple(gone)
        return output

    def einsum(
        self,
        terms: Sequence[Sequence[Hashable]],
        result: Sequence[Hashable],
        *operands: Value,
        zero_points: ZeroPoints = (),
    ) -> Value:
        """Adds an einsum. `terms` has each operand's letters, and a size of 1 is broadcast."""
        factors = Factors.of(operands, zero_points)
        sizes: dict[Hashable, int] = {}
        for letters, operand in zip(terms, operands, strict=True):
            for letter, size in zip(letters, operand.shape, strict=True):
                sizes[letter] = _joint_size(size, sizes.get(letter, 1))
        contraction = Contraction(terms, result, sizes)

        def element(scope: GroupScope, at: At) -> Expr:
            return contractions.einsum(scope, contraction, factors.operands(scope), at)

        work = len(operands) * math.prod(contraction.shape_of(contraction.summed))
        shape = contraction.shape_of(result)
        return self._add(
            Kind.PRODUCT, factors.read, shape, element, work, factors.dtype, contraction
        )

    def product(
        self,
        operands: Sequence[Value],
        shape: Sequence[int],
        element: Element,
        work: int,
        dtype: str,
    ) -> Value:
        """Adds a product of a form that no pass looks for."""
        return self._add(Kind.PRODUCT, operands, shape, element, work, dtype)

    def matmul(self, a: Value, b: Value, zero_points: ZeroPoints = ()) -> Value:
        """Adds NumPy's `a @ b`, where a factor may be a vector and batches are broadcast."""

        def batch(rank: int) -> list[Hashable]:
            return list(range(2 - rank, 0))  # counted from the back, so that they line up

        rows = ["i"] if len(a.shape) > 1 else []
        columns = ["j"] if len(b.shape) > 1 else []
        left, right = [*batch(len(a.shape)), *rows, "k"], [*batch(len(b.shape)), "k", *columns]
        result = [*batch(max(len(a.shape), len(b.shape))), *rows, *columns]
        return self.einsum([left, right], result, a, b, zero_points=zero_points)

    def convolve(
        self,
        x: Value,
        weights: Value,
        sides: Sequence[Side],
        groups: int,
        shape: Sequence[int],
        zero_points: ZeroPoints = (),
    ) -> Value:
        """Adds a convolution whose output has this `shape`."""
        factors = Factors.of([x, weights], zero_points)

        def element(scope: GroupScope, at: At) -> Expr:
            image, filters = factors.operands(scope)
            return windows.convolution(scope, image, filters, _windows(sides, x, shape), groups, at)

        work = 2 * weights.size // weights.shape[0]
        definition = Convolution(sides, groups)
        return self._add(
            Kind.PRODUCT, factors.read, shape, element, work, factors.dtype, definition
        )

    def convolve_transposed(
        self, x: Value, weights: Value, sides: Sequence[Side], groups: int, shape: Sequence[int]
    ) -> Value:
        """Adds a transposed convolution whose output has this `shape`."""
        if any(side.dilation > 1 and side.stride > 1 for side in sides):
            raise UnsupportedError("it has both a stride and a dilation")
        operator = TransposedConvolution(sides, groups)
        tiles_exactly = operator.tiles_exactly(x.shape[2:], shape[2:])

        def product(scope: GroupScope, at: At) -> Expr:
            return operator.product(scope, scope.operand(x), scope.operand(weights), at)

        def products(scope: GroupScope) -> Operand:
            """Gives all products. They are a stage of the node's own, which grouping never sees."""
            order = operator.stored_order(scope.is_channels_last(result))
            sizes = (*shape[:2], *weights.shape[2:], *x.shape[2:])

            def element(scope: GroupScope, at: At) -> Expr:
                return product(scope, [at[order.index(n)] for n in range(len(order))])

            own = Value("", tuple(sizes[n] for n in order), result.dtype)
            own.producer = Node(Kind.PRODUCT, (x, weights), own, element, 0, None, is_unstored=True)
            return scope.operand(own).unpermuted(order)

        def element(scope: GroupScope, at: At) -> Expr:
            if tiles_exactly:
                return product(scope, operator.source(at, [Index()] * len(sides)))
            return operator.gather(scope, products(scope), at)

        work = 2 * (weights.shape[0] // groups) * math.prod(operator.steps)
        definition = Convolution(sides, groups, is_transposed=True)
        result = self._add(Kind.PRODUCT, [x, weights], shape, element, work, definition=definition)
        return result

    def pool(
        self,
        reducer: str,
        x: Value,
        sides: Sequence[Side],
        shape: Sequence[int],
        counts_padding: bool = True,
    ) -> Value:
        """Reduces each window over the last dimensions of `x`. The output has this `shape`."""
        # With `ceil_mode`, a huge window is one way to pool a whole image.
        sides = list(map(Side.clipped, sides, x.shape[-len(sides) :]))

        dtype = x.dtype if reducer == "max" and x.dtype in ("int8", "uint8") else None
        lowest = INTEGER_RANGES[dtype][0] if dtype else -math.inf

        def element(scope: GroupScope, at: At) -> Expr:
            placed = _windows(sides, x, shape)
            return windows.pool(
                scope, reducer, scope.operand(x), placed, at, counts_padding, lowest
            )

        taps = math.prod(side.window for side in sides)
        return self._add(Kind.WINDOW, [x], shape, element, taps, dtype)

    def pad(
        self,
        x: Value,
        before: Sequence[int],
        shape: Sequence[int],
        fill: float,
        dtype: str | None = None,
    ) -> Value:
        """Puts `x` at the place `before` in a tensor of `fill`. A negative place crops it."""

        def element(scope: GroupScope, at: At) -> Expr:
            return views.pad(scope.operand(x), before, fill, at)

        return self._add(Kind.WINDOW, [x], shape, element, 1, dtype, Padding(before, fill))

    def mask_later(self, scores: Value) -> Value:
        """Hides from each query the keys that come after its own place."""

        def element(scope: GroupScope, at: At) -> Expr:
            return mask_later_keys(scope.operand(scores).read(at), query=at[-2], key=at[-1])

        return self._add(Kind.MAP, [scores], scores.shape, element, 1)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        order = [dimension % len(x.shape) for dimension in order]

        def element(scope: GroupScope, at: At) -> Expr:
            return views.transpose(scope.operand(x), order, at)

        shape = [x.shape[dimension] for dimension in order]
        return self._add(Kind.VIEW, [x], shape, element, 0, definition=Transposition(order))

    def slice(self, x: Value, ranges: Sequence[range | Run]) -> Value:
        runs = list(map(run_of, ranges))

        def element(scope: GroupScope, at: At) -> Expr:
            return views.strided_slice(scope.operand(x), runs, at)

        shape = [run.length for run in runs]
        part = self._add(Kind.VIEW, [x], shape, element, 0, definition=Slicing(runs))
        part.is_constant &= not is_ranged(run.start for run in runs)
        return part

    def repeat(self, x: Value, shape: Sequence[int]) -> Value:
        """Repeats each element a whole number of times in a row, which includes broadcasting."""

        def element(scope: GroupScope, at: At) -> Expr:
            return views.repeat(scope, scope.operand(x), shape, at)

        return self._add(Kind.VIEW, [x], shape, element, 0)

    def reshape(self, x: Value, shape: Sequence[int], kind: Kind = Kind.RESHAPE) -> Value:
        """Gives the same memory in another shape or, if the `kind` is VIEW, only the same elements."""
        x = _shortened(x)

        def element(scope: GroupScope, at: At) -> Expr:
            return views.reshape(scope, scope.operand(x), shape, at)

        return self._add(kind, [x], shape, element, 0)

    def reinterpret(self, x: Value, dtype: str) -> Value:
        """Gives the same memory under another dtype, in which each element is the same number."""

        def element(scope: GroupScope, at: At) -> Expr:
            return scope.operand(x).read(at)

        output = Value(x.name, x.shape, dtype, x.is_constant)
        output.producer = Node(Kind.RESHAPE, (x,), output, element, 0, self.origin)
        self.nodes.append(output.producer)
        return output


def _check_sizes(operands: Sequence[Value], shape: Sequence[int]) -> None:
    """Refuses a node with an empty tensor, or a rank that no workload can have."""
    if not (math.prod(shape) and all(operand.size for operand in operands)):
        raise UnsupportedError("a tensor is empty")
    if (rank := max(len(shape), *(len(o.shape) for o in operands))) > limits.RANK:
        raise UnsupportedError(f"a tensor has rank {rank}; the limit is {limits.RANK}")


def _result_dtype(kind: Kind, operands: Sequence[Value]) -> str:
    """Gives the widest dtype of the float operands. Literals count only if there are no others.

    A node without a float operand is refused, unless it is a view of integers.
    """
    floats = [operand for operand in operands if "float" in operand.dtype]
    if not floats and (kind not in VIEWS or operands[0].dtype not in INTEGERS):
        raise UnsupportedError(f"it works on {operands[0].dtype}")
    deciding = [operand for operand in floats if operand.literal is None] or floats or operands
    return max(deciding, key=lambda operand: DTYPE_BYTES[operand.dtype]).dtype


def joint_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Gives the shape that all of these broadcast to."""
    rank = max(map(len, shapes))
    padded = ((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes)
    return tuple(_joint_size(*sizes) for sizes in zip(*padded, strict=True))


def _joint_size(*sizes: int) -> int:
    if len(set(sizes) - {1}) > 1:
        raise UnsupportedError(
            "its shapes do not broadcast" + (f": {sizes}" if is_ranged(sizes) else "")
        )
    return next((size for size in sizes if size != 1), 1)


def _shortened(x: Value) -> Value:
    """Gives `x` itself or, if it ends too long a run of reshapes, what that run starts from."""
    source, count = x, 0
    while source.producer and source.producer.kind is Kind.RESHAPE:
        source, count = source.producer.operands[0], count + 1
    return source if count >= _MAX_RESHAPES and source.dtype == x.dtype else x


def _windows(sides: Sequence[Side], x: Value, shape: Sequence[int]) -> Windows:
    """Gives the windows that lead from the last dimensions of `x` to those of the output's `shape`."""
    lead = len(x.shape) - len(sides)
    sizes, counts = x.shape[lead:], shape[lead:]
    return Windows(sides, counts, is_padded=any(map(Side.leaves, sides, sizes, counts)))
