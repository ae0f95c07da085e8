"""A legal schedule worked out in full: loops with their bounds, and statements with their addresses.

All expressions here are in terms of coordinates. Coordinate `d` is the trip of the planned loop at depth
`d`, and coordinate `STRIP + d` is the first of the trips that this loop runs together, in vector lanes or
unrolled. An element has one subscript, its offset in its buffer.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tensor_ir import limits
from tensor_ir.loops.affine import Affine, Atom
from tensor_ir.loops.reductions import Reduction
from tensor_ir.loops.values import Element, Value

if TYPE_CHECKING:
    from tensor_ir.loops.statements import Statement
    from tensor_ir.plan.nest import Plan

STRIP = 2 * limits.SCHEDULED_DEPTH


@dataclass(frozen=True)
class Guard:
    """A guard holds if all its parts do, or with `is_any`, if one does. An affine part must be at least 0."""

    parts: tuple[Affine | Guard, ...] = ()
    is_any: bool = False

    def __and__(self, other: Guard) -> Guard:
        if NEVER in (self, other):
            return NEVER
        parts = (part for own in (self, other) for part in ((own,) if own.is_any else own.parts))
        return Guard(tuple(dict.fromkeys(parts)))

    def __invert__(self) -> Guard:
        opposites = (~part if isinstance(part, Guard) else -part - 1 for part in self.parts)
        return Guard(tuple(opposites), not self.is_any)

    @property
    def counters(self) -> frozenset[int]:
        return frozenset().union(*(part.counters for part in self.parts))


ALWAYS, NEVER = Guard(), Guard(is_any=True)


class Bounds(NamedTuple):
    """Bounds are the first and the last trip of a loop, which runs only if its guard holds."""

    first: Affine
    last: Affine
    guard: Guard = ALWAYS

    @property
    def counters(self) -> frozenset[int]:
        return self.first.counters | self.last.counters | self.guard.counters


@dataclass(frozen=True, eq=False)
class Assignment:
    """An assignment is a statement in its place. Those that the planner adds have no `statement`."""

    target: Element
    value: Value
    guard: Guard = ALWAYS
    accumulated: Reduction | None = None  # if the loop around it keeps its total in registers
    statement: Statement | None = None
    counters: Mapping[Atom, Affine] | None = None  # the statement's, by the coordinates


@dataclass(frozen=True, eq=False)
class Scan:
    """A scan is a planned loop."""

    depth: int
    label: str
    bounds: Bounds
    body: tuple[Step, ...]
    unroll: int = 1  # the copies that are jammed
    widths: tuple[int, ...] = ()  # of its vectors, in lanes; each takes what the one before leaves
    # For a parallel scan: the range of itself and of each scan inside it that is shared out along with it.
    shared: tuple[Bounds, ...] = ()
    note: str = ""


class Operand(NamedTuple):
    """An operand is where one of a kernel's inputs starts, once the tile's corner is filled in."""

    buffer: str
    offset: Affine


@dataclass(frozen=True, eq=False)
class KernelCall:
    """A kernel call sums one tile of a product into a buffer, which `adding` then adds to the target.

    The three coordinates from `depth` on are the tile's rows, its columns and its terms.
    """

    depth: int
    guard: Guard
    box: tuple[Bounds, Bounds, Bounds]
    kernel: Plan
    operands: tuple[Operand, ...]
    dims: tuple[int, ...]  # which side of the box each of the kernel's dims is
    # A scan over the columns of one row. For it, the third coordinate is where column 0 would lie in SUMS.
    adding: Scan
    statement: Statement


Step: TypeAlias = Assignment | Scan | KernelCall

# The buffers of the kernel calls. Each thread has its own.
SUMS, KERNEL_SCRATCH, KERNEL_SIZES = "sums#", "kernel scratch#", "kernel sizes#"


class Buffer(NamedTuple):
    """A buffer is memory in the scratch. If it `is_private`, each thread has one."""

    dtype: str
    size: int
    is_private: bool = False
