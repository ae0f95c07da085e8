"""The loop IR is a small language with structured control flow, single assignment and explicit vectors.

    module    := buffers, bind: statement*, run: statement*
    statement := Let | Load | Store | Prefetch | Fence | For | If | Parallel | Fork | Call
                 and for LLVM: Invoke | Launch
                 and on a GPU: Grid | Exit | Intrinsic | Phase
    value     := Var | Literal

Loops carry their accumulators as values, so a printer can keep them in registers without help from an
optimiser. In the notation of `codegen.pseudocode`, this sums 32 numbers into 8 lanes:

    v5 = for v0 in range(4) with v1 = 0.0:
      v2: int64 = mul(v0, 8)
      v3: float32x8 = in0[v2]
      v4: float32x8 = add(v1, v3)
      yield v4
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

_BITS = {
    "bool": 1, "int8": 8, "int16": 16, "int32": 32, "int64": 64,
    "float16": 16, "float32": 32, "float64": 64,
}  # fmt: skip
_FLOATS = frozenset(scalar for scalar in _BITS if scalar.startswith("float"))


class Type(NamedTuple):
    """A type is a scalar, or a vector of several lanes of that scalar."""

    scalar: str  # a key of _BITS; only a CPU computes in int16, and nothing in int8 or float16
    lanes: int = 1

    @property
    def is_float(self) -> bool:
        return self.scalar in _FLOATS

    @property
    def bits(self) -> int:
        """The width of one lane."""
        return _BITS[self.scalar]

    def __str__(self) -> str:
        return self.scalar if self.lanes == 1 else f"{self.scalar}x{self.lanes}"


INDEX = Type("int64")
LIBRARY = "libm."


@dataclass(eq=False, slots=True)
class Var:
    """A variable is assigned once. Two are equal only if they are the same object."""

    name: str
    type: Type
    depth: int  # how deeply the block that defines it is nested


class Literal(NamedTuple):
    """A literal is a constant scalar or vector."""

    type: Type
    value: float | tuple[int, ...]  # one number for all lanes, or one for each


Value: TypeAlias = Var | Literal


class BufferRef(NamedTuple):
    """A buffer reference says where a buffer lies in the memory that a kernel is given.

    A kernel's argument is a table of pointers, and the buffer starts at `table[slot] + offset_bytes +
    thread * thread_bytes`.
    """

    name: str
    dtype: str
    slot: int
    offset_bytes: int = 0
    thread_bytes: int = 0
    shared_bytes: int = 0  # if it lies in a GPU block's shared memory, and so in no slot: its size
    # A routine finds the two offsets under this symbol, so that its code holds for any of them.
    symbol: str = ""


class Address(NamedTuple):
    """An address is the element `buffer[base + offset]`, where `offset` is a constant.

    A vector's lanes are consecutive from there, unless `spread` gives each lane's distance in elements.
    """

    buffer: BufferRef
    base: Value
    offset: int = 0
    spread: Value | None = None


class Let(NamedTuple):
    """A `Let` computes `result = op(arguments)` and has no other effect. These are the operations:

    any number   add sub mul lt le eq ne select convert bitcast
    floats       div fma neg abs copysign floor round sqrt, and the C library's sin and cos
    integers     div mod (both of non-negative values) min max shl shr and or
    booleans     and or not any
    vectors      splat, and shuffle, which takes `picks` from its arguments' lanes laid end to end;
                 opaque gives its argument, and stops the compiler searching for a shorter shuffle
    on a CPU     the dot products of `codegen.intrinsics`, where the processor has them, and join;
                 LIBRARY and a name, such as "libm.tan", calls that function of the C library on scalars
    on a GPU     also exp log tanh erf rsqrt pow, max and min of floats, xor, and join, which makes
                 a vector of scalars. There, vectors are only loaded, stored, joined and picked from.
                 to_int32 rounds and saturates. to_bfloat16, quick_exp2 and quick_reciprocal are
                 those of `cuda/prelude.cuh`.
    """

    result: Var
    op: str
    arguments: tuple[Value, ...]
    picks: tuple[int, ...] = ()


class Load(NamedTuple):
    """A load reads a scalar or a vector from memory.

    Lanes that `mask` turns off touch no memory. Their value is unspecified on a CPU, and 0 on a GPU.
    """

    result: Var
    address: Address
    mask: Value | None


class Store(NamedTuple):
    """A store writes a scalar or a vector to memory, except for the lanes that `mask` turns off."""

    address: Address
    value: Value
    mask: Value | None
    stream: bool = False  # past the caches, where the address allows it


class Prefetch(NamedTuple):
    """A prefetch hints that an address will soon be used. The address may lie outside the buffer."""

    address: Address
    for_write: bool
    is_distant: bool = False  # it is not needed for a while, so it should stay out of L1

    @property
    def locality(self) -> int:
        """The hint as GCC and LLVM number it: 3 asks for every level of the cache, and 2 for L2."""
        return 2 if self.is_distant else 3


class Fence(NamedTuple):
    """A fence stops the compiler moving loads across it, so unrolled steps do not compete for registers."""


@dataclass(slots=True)
class Block:
    """A block is a list of statements, with the values that it yields to the loop or branch around it."""

    statements: list[Statement]
    yields: tuple[Value, ...] = ()


class For(NamedTuple):
    """A serial loop runs `body` `trips` times, which must be at least once.

    The `carried` variables start as `initial`, and then take what the body yields on each trip.
    `results` are what it yields on the last.
    """

    counter: Var
    trips: Value
    carried: tuple[Var, ...]
    initial: tuple[Value, ...]
    body: Block
    results: tuple[Var, ...]


class If(NamedTuple):
    """A branch runs one of two blocks, and `results` are what that block yields."""

    condition: Value
    then: Block
    otherwise: Block
    results: tuple[Var, ...]


class Parallel(NamedTuple):
    """A parallel loop shares the `iterations` of its body among at most `threads` threads.

    It stands at the top level of a module, and its body uses no value from outside. If the number of
    iterations depends on run-time sizes, a block of its own yields it, and it may be 0.
    """

    counter: Var
    iterations: int | Block
    threads: int
    body: Block


class Fork(NamedTuple):
    """A fork is a parallel loop that may stand anywhere in serial code. It may have no `tasks`.

    Its body uses no value from outside.
    """

    counter: Var
    tasks: Value
    threads: int
    body: Block


class Call(NamedTuple):
    """A call runs the serial `run` block of another module, with these addresses as its table."""

    body: Block
    table: tuple[Address, ...]


class Invoke(NamedTuple):
    """An invocation runs a routine on the current thread, with these values as its parameters."""

    symbol: str
    arguments: tuple[Value, ...]


class Launch(NamedTuple):
    """A launch runs a routine that may have a parallel loop. It stands at the top level of a module."""

    symbol: str


class Grid(NamedTuple):
    """A grid is one GPU launch. It runs `body` on every `thread` of every `block`.

    The body uses no value from outside. `buffers` are those that it uses, and `written` names those
    that it may write.
    """

    block: Var
    thread: Var
    blocks: int
    threads: int
    shared_bytes: int
    body: Block
    buffers: tuple[BufferRef, ...] = ()
    written: frozenset[str] = frozenset()
    dims: frozenset[str] = frozenset()  # the buffers that are one run-time size, and come by value
    trips: tuple[
        int, ...
    ] = ()  # numbers or run-time sizes, whose product is the blocks of one call
    is_narrow: bool = False  # whether 32 bits hold every index, and no data is int64
    may_fill_registers: bool = False  # even if only one block then fits on a multiprocessor


class Exit(NamedTuple):
    """An exit ends a GPU block if `condition` holds. That must be the same in all of the block's threads."""

    condition: Value


class Intrinsic(NamedTuple):
    """An intrinsic calls a function of `cuda/prelude.cuh`, with `constants` as its template arguments."""

    results: tuple[Var, ...]
    name: str
    constants: tuple[int, ...] = ()
    arguments: tuple[Value | Address, ...] = ()


class Phase(NamedTuple):
    """A phase names the buffers that a GPU block uses next. `cuda.barriers` makes it a barrier or drops
    it.
    """

    reads: frozenset[str]
    writes: frozenset[str]


Statement: TypeAlias = (
    Let | Load | Store | Prefetch | Fence | For | If | Parallel | Fork | Call | Invoke | Launch
    | Grid | Exit | Intrinsic | Phase
)  # fmt: skip


class Routine(NamedTuple):
    """A routine is a function that sees the module's table. One that is launched has no `parameters`."""

    symbol: str
    parameters: tuple[Var, ...] | None
    body: Block


@dataclass(frozen=True)
class Module:
    """A module is the code of one plan. `bind` runs once for each set of constants, and `run` on each
    call.

    Both take a table with a slot for each input, each output, each dim, the packed constants and the
    scratch. A dim's slot points to an int64.
    """

    buffers: tuple[BufferRef, ...]
    bind: Block
    run: Block
    # Each has a block that yields 1 if it fits the call's sizes. The first that does replaces `run`.
    pieces: tuple[tuple[Block, Block], ...] = ()
    routines: tuple[Routine, ...] = ()
