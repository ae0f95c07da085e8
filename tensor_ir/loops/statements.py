"""A function's body as the polyhedral model has it: arrays, and statements with their domains.

    for i in range(1, 9, 2):          s0: counters c0 and c1, with 0 <= c0 <= 3 and 0 <= c1 <= 2 c0
        for j in range(i):                x[2 c0 + 1] = x[2 c0 + 1] + A[2 c0 + 1, c1]
            x[i] += A[i, j]

Every counter steps by 1 and counts up. One execution of a statement is an instance of it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tensor_ir.errors import WorkloadError
from tensor_ir.loops.affine import Affine, constant
from tensor_ir.loops.polyhedra import Constraints, Map, Set, Solver
from tensor_ir.loops.reductions import Reduction, reduction_of
from tensor_ir.loops.values import Element, Value, elements
from tilewright_runtime.caching import cached_property
from tilewright_runtime.tensors import DTYPE_BYTES


class NotAffineError(WorkloadError):
    """A function has something that is no affine loop nest. `line` counts from the start of its source."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(f"line {line}: {reason}" if line else reason)
        self.reason, self.line = reason, line


class OutOfBoundsError(NotAffineError):
    """An index would leave its array, whatever the data."""


@dataclass(frozen=True)
class Array:
    """An array is row-major. A scalar is one with the shape ()."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    label: str  # what the source calls it
    is_local: bool = True  # whether it is neither an argument nor a result
    is_expanded: bool = False  # whether it stands for a temporary on many trips of a loop

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * DTYPE_BYTES[self.dtype]

    def offset(self, subscripts: tuple[Affine, ...]) -> Affine:
        """Gives how many elements lie before this one."""
        total = constant(0)
        for size, subscript in zip(self.shape, subscripts, strict=True):
            total = total * size + subscript
        return total


class SourceLoop(NamedTuple):
    """A loop of the source, as the statements inside it know it."""

    position: int  # loops and statements are numbered together, in the order of the source
    label: str  # the name of its variable


@dataclass(frozen=True, eq=False)
class Statement:
    """A statement does `target = value` for all counters that meet the constraints of its `domain`."""

    name: str
    line: int
    loops: tuple[SourceLoop, ...]
    position: int
    domain: Constraints
    target: Element
    value: Value
    solver: Solver

    @property
    def depth(self) -> int:
        return len(self.loops)

    @cached_property
    def reads(self) -> list[Element]:
        return elements(self.value)

    @cached_property
    def accesses(self) -> list[Element]:
        return list(dict.fromkeys([self.target, *self.reads]))

    @cached_property
    def reduction(self) -> Reduction | None:
        return reduction_of(self.target, self.value)

    @cached_property
    def points(self) -> Set:
        return self.solver.set(self.depth, self.domain)

    @cached_property
    def touches(self) -> dict[Element, Map]:
        """The map from the instances to the subscripts, for each access."""
        return {e: self.solver.map(self.depth, e.subscripts, self.domain) for e in self.accesses}

    @cached_property
    def ranges(self) -> list[tuple[int, int]]:
        """The least and the greatest value of each counter."""
        return [self.solver.range(self.points, Affine.of(c)) for c in range(self.depth)]

    @cached_property
    def extents(self) -> list[int]:
        return [greatest - least + 1 for least, greatest in self.ranges]

    def shared_depth(self, other: Statement) -> int:
        """Gives the number of loops that lie around both statements."""
        return sum(a == b for a, b in zip(self.loops, other.loops, strict=False))

    def __str__(self) -> str:
        return f"{self.name} (line {self.line})"


class Results(NamedTuple):
    """What a function returns: the names of arrays, and whether they are packed in a tuple."""

    arrays: tuple[str, ...] = ()
    is_tuple: bool = False


@dataclass(frozen=True, eq=False)
class Body:
    """A body is all that a function does. Its statements stand in the order of the source."""

    arrays: Mapping[str, Array]
    statements: tuple[Statement, ...]
    results: Results
    solver: Solver

    @cached_property
    def named(self) -> dict[str, Statement]:
        return {statement.name: statement for statement in self.statements}

    def offset(self, element: Element) -> Affine:
        """Gives how many elements of its array lie before one that a statement touches."""
        return self._offsets[element]

    @cached_property
    def _offsets(self) -> dict[Element, Affine]:
        touched = (element for statement in self.statements for element in statement.accesses)
        return {e: self.arrays[e.array].offset(e.subscripts) for e in touched}

    @cached_property
    def written(self) -> frozenset[str]:
        return frozenset(statement.target.array for statement in self.statements)
