"""The builder, through which lowering makes loop IR.

LLVM's optimiser is never run on the IR, so the builder does three simple things as it goes. It folds
constant indices, it makes equal operations and loads only once, and it puts integer arithmetic in the
outermost block that has its operands:

    asked for                     built
    for i:                        for i:
      for j:                        row = i * 8
        x = A[i * 8 + j + 0]        for j:
        y = A[i * 8 + j]              x = A[row + j]
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from codegen.ir import (
    INDEX,
    Address,
    Block,
    Call,
    Exit,
    Fence,
    For,
    Fork,
    If,
    Intrinsic,
    Invoke,
    Let,
    Literal,
    Load,
    Parallel,
    Phase,
    Prefetch,
    Store,
    Type,
    Value,
    Var,
)

_COMPARISONS = ("lt", "le", "eq", "ne")
_FOLDED: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max,
    "div": operator.floordiv, "mod": operator.mod,
    "lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne,
}  # fmt: skip
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}  # the right operand that changes nothing
_VALUES = (Var, Literal)
TRUE = Literal(Type("bool"), True)


def index(value: int) -> Literal:
    return Literal(INDEX, value)


def lane_mask(lanes: int, active: int) -> Literal | None:
    """Gives the mask of the first `active` lanes, or None if that is all of them."""
    if active >= lanes:
        return None
    return Literal(Type("bool", lanes), (1,) * active + (0,) * (lanes - active))


class Hardware(NamedTuple):
    """Says which optional instructions a processor has. Lowering does without those that it lacks."""

    has_fma: bool = True  # whether `fma` rounds only once
    converts_float16: bool = True
    rounds_to_bfloat16: bool = False
    rounds_to_int32: bool = False  # from float32, saturating and with NaN as 0
    features: frozenset[str] = frozenset()  # of a CPU


_USUAL_HARDWARE = Hardware()


class Builder:
    """A builder appends statements to the innermost open block, and gives back the values that they
    define.

    The body of a loop or a branch is passed as a function. The builder calls it with a new block open,
    and it returns the values that the block yields. Lowering calls its builder `b` throughout.
    """

    def __init__(self, hardware: Hardware = _USUAL_HARDWARE) -> None:
        self.hardware = hardware
        self._blocks = [Block([])]  # those that are open, outermost first
        self._known: list[dict[Hashable, Var]] = [{}]  # the operations in each open block
        self._numbers = itertools.count()
        self._loaded: dict[str, dict[Hashable, Var]] = {}  # by buffer, while still valid

    def finish(self) -> Block:
        """Gives the outermost block, with all that was built."""
        return self._blocks[0]

    def parameter(self) -> Var:
        """Gives a variable for an integer that the outermost block is called with."""
        return self._var(INDEX, 0)

    def op(self, op: str, *operands: Value | float) -> Value:
        """Gives the result of one of the operations that `ir.Let` lists.

        Python numbers take the type of the other operands, and scalars are broadcast to vectors.
        """
        values = [operand for operand in operands if isinstance(operand, _VALUES)]
        kind = values[1 if op == "select" else 0].type
        for value in values:
            if value.type.lanes > kind.lanes:
                kind = Type(kind.scalar, value.type.lanes)
        arguments = tuple([
            Literal(kind, operand) if not isinstance(operand, _VALUES)
            else operand if operand.type.lanes == kind.lanes else self.splat(operand, kind.lanes)
            for operand in operands
        ])  # fmt: skip
        if op == "select" and isinstance(known := getattr(arguments[0], "value", None), bool):
            return arguments[1] if known else arguments[2]
        result = Type("bool", kind.lanes) if op in _COMPARISONS else kind
        if kind == INDEX and op in _FOLDED:
            left, right = arguments
            if isinstance(left, Literal) and isinstance(right, Literal):
                return Literal(result, _FOLDED[op](left.value, right.value))
            if isinstance(right, Literal) and right.value == _NEUTRAL.get(op):
                return left
            if op == "add" and left == index(0):
                return right
        return self._let(result, op, arguments)

    def all_of(self, conditions: Sequence[Value | None]) -> Value | None:
        """Gives the conjunction of the conditions. None stands for true, in them and in the result."""
        result = None
        for condition in conditions:
            if condition is not None and condition != TRUE:
                result = condition if result is None else self.op("and", result, condition)
        return result

    def any_lane(self, mask: Value) -> Value:
        return self._let(Type("bool"), "any", (mask,)) if mask.type.lanes > 1 else mask

    def splat(self, value: Value, lanes: int) -> Value:
        """Broadcasts a scalar to a vector. A value that already has so many lanes stays as it is."""
        if value.type.lanes == lanes:
            return value
        kind = Type(value.type.scalar, lanes)
        return (
            Literal(kind, value.value)
            if isinstance(value, Literal)
            else self._let(kind, "splat", (value,))
        )

    def convert(self, value: Value, scalar: str, op: str = "convert") -> Value:
        if value.type.scalar == scalar:
            return value
        return self._let(Type(scalar, value.type.lanes), op, (value,))

    def bitcast(self, value: Value, scalar: str) -> Value:
        return self.convert(value, scalar, "bitcast")

    def reinterpret(self, value: Value, scalar: str) -> Value:
        """Gives the same bits as lanes of another width."""
        lanes = value.type.lanes * value.type.bits // Type(scalar).bits
        return self._let(Type(scalar, lanes), "bitcast", (value,))

    def shuffle(self, vectors: Sequence[Value], picks: Sequence[int]) -> Value:
        """Gives the lanes `picks` of one vector, or of two of one type. A pick of -1 gives any value."""
        return self._let(
            Type(vectors[0].type.scalar, len(picks)), "shuffle", tuple(vectors), tuple(picks)
        )

    def load(self, address: Address, lanes: int, mask: Value | None = None) -> Value:
        """Loads a value, or reuses an equal load if no store to the buffer, mark or block lies between."""
        loaded = self._loaded.setdefault(address.buffer.name, {})
        key = (address, lanes, mask)
        if key not in loaded:
            loaded[key] = self._var(Type(address.buffer.dtype, lanes), len(self._blocks) - 1)
            self._blocks[-1].statements.append(Load(loaded[key], address, mask))
        return loaded[key]

    def store(
        self, address: Address, value: Value, mask: Value | None = None, stream: bool = False
    ) -> None:
        self._loaded.pop(address.buffer.name, None)
        self._blocks[-1].statements.append(Store(address, value, mask, stream))

    def prefetch(self, address: Address, for_write: bool = False, is_distant: bool = False) -> None:
        self._blocks[-1].statements.append(Prefetch(address, for_write, is_distant))

    def join(self, scalars: Sequence[Value]) -> Value:
        return self._let(Type(scalars[0].type.scalar, len(scalars)), "join", tuple(scalars))

    def fence(self) -> None:
        self.mark(Fence())

    def mark(self, statement: Fence | Call | Invoke | Phase | Exit) -> None:
        """Appends a statement after which no earlier load is reused."""
        self._loaded.clear()
        self._blocks[-1].statements.append(statement)

    def intrinsic(
        self,
        name: str,
        *arguments: Value | Address,
        constants: Sequence[int] = (),
        results: Sequence[Type] = (),
    ) -> Sequence[Value]:
        """Calls a function of the CUDA prelude, and gives a value for each type in `results`."""
        made = tuple(self._var(kind, len(self._blocks) - 1) for kind in results)
        self._blocks[-1].statements.append(Intrinsic(made, name, tuple(constants), arguments))
        return made

    def loop(
        self,
        trips: Value,
        initial: Sequence[Value],
        body: Callable[[Value, Sequence[Value]], Sequence[Value]],
    ) -> Sequence[Value]:
        """Emits a loop around `body(counter, carried)`, and gives what its last trip yields.

        `trips` must be at least 1. If it is the constant 1, only the body is emitted.
        """
        if trips == index(1):
            return body(index(0), initial)
        depth = len(self._blocks)
        counter = self._var(INDEX, depth)
        carried = tuple(self._var(value.type, depth) for value in initial)
        block = self._nested(lambda: body(counter, carried))
        results = tuple(self._var(value.type, depth - 1) for value in initial)
        self._blocks[-1].statements.append(
            For(counter, trips, carried, tuple(initial), block, results)
        )
        return results

    def branch(
        self,
        condition: Value | None,
        then: Callable[[], Sequence[Value]],
        otherwise: Callable[[], Sequence[Value]] = tuple,
    ) -> Sequence[Value]:
        """Emits a branch, and gives what its arms yield. None stands for a condition that is true.

        If the condition is a constant, only the arm that it chooses is emitted.
        """
        if condition is None:
            return then()
        if isinstance(condition, Literal):
            return then() if condition.value else otherwise()
        first, second = self._nested(then), self._nested(otherwise)
        results = tuple(self._var(value.type, len(self._blocks) - 1) for value in first.yields)
        self._blocks[-1].statements.append(If(condition, first, second, results))
        return results

    def parallel(
        self, iterations: int | Block, threads: int, body: Callable[[Value], Sequence[Value]]
    ) -> None:
        """Emits a parallel loop around `body(counter)`."""
        counter = self._var(INDEX, 0)
        block = self._closed(lambda: body(counter))
        self._blocks[-1].statements.append(Parallel(counter, iterations, threads, block))

    def fork(self, count: Value, threads: int, body: Callable[[Value], Sequence[Value]]) -> None:
        """Emits a parallel loop around `body(counter)` inside serial code, whose values stay usable."""
        counter, known = self._var(INDEX, 0), self._known
        block = self._closed(lambda: body(counter))
        self._known = known
        self._blocks[-1].statements.append(Fork(counter, count, threads, block))

    def function(self, body: Callable[[], Value]) -> Block:
        """Builds a block that uses no value from outside, and yields the integer that `body` gives."""
        return self._closed(lambda: [body()])

    def kernel(self, body: Callable[[Value, Value], Sequence[Value]]) -> tuple[Var, Var, Block]:
        """Builds `body(block, thread)` for a `Grid`, and gives those two variables and the body."""
        block, thread = self._var(INDEX, 0), self._var(INDEX, 0)
        return block, thread, self._closed(lambda: body(block, thread))

    def _closed(self, body: Callable[[], Sequence[Value]]) -> Block:
        """Builds a block that is to be a function of its own, so that no value crosses into it or past it."""
        outer = self._blocks
        self._blocks, self._known = [Block([])], [{}]
        block = self._nested(body)
        block = Block(self._blocks[0].statements + block.statements, block.yields)
        self._blocks, self._known = outer, [{}]
        return block

    def _nested(self, body: Callable[[], Sequence[Value]]) -> Block:
        """Builds a block inside the current one."""
        self._loaded.clear()
        self._blocks.append(Block([]))
        self._known.append({})
        self._blocks[-1].yields = tuple(body())
        self._loaded.clear()
        self._known.pop()
        return self._blocks.pop()

    def _let(
        self, kind: Type, op: str, arguments: tuple[Value, ...], picks: tuple[int, ...] = ()
    ) -> Var:
        """Gives the variable that holds an operation, and emits the operation if it is new."""
        # An outer block is still open and its loop not yet appended, so appending there hoists.
        # Floats stay where they are: hoisted, they would take the accumulators' registers.
        depth = len(self._blocks) - 1
        if not kind.is_float:
            depth = max(
                [value.depth for value in arguments if isinstance(value, Var)], default=depth
            )
        key = (kind, op, arguments, picks)
        result = self._known[depth].get(key)
        if result is None:
            result = self._known[depth][key] = self._var(kind, depth)
            self._blocks[depth].statements.append(Let(result, op, arguments, picks))
        return result

    def _var(self, kind: Type, depth: int) -> Var:
        return Var(f"v{next(self._numbers)}", kind, depth)
