"""Counts what a program expands to while it is parsed, so that too large a one is refused early.

Two forms are longer written out than they are typed:

    0 < f(x) < 2                 becomes   0 < f(x) and f(x) < 2
    H[t] = sum[j:3](H[t-1-j])    becomes   H[t-1] + H[t-2] + H[t-3]

Nested, they multiply. The parser reads such a part once, and counts it once for each copy.
"""

import ast
from dataclasses import dataclass
from typing import NamedTuple

from tensor_ir import limits
from tensor_ir.language.source import Line


class Size(NamedTuple):
    """A size is how much a program, or a part of one, holds once it is written out."""

    operations: int
    stages: int  # each reduction inside an expression becomes one


@dataclass
class Expansion:
    """An Expansion keeps the running totals of one program. Each method raises WorkloadError past a limit."""

    most_operations: int
    _operations: int = 0
    _stages: int = 0
    _repeated_operations: int = 0
    _listed_values: int = 0

    @property
    def size(self) -> Size:
        return Size(self._operations, self._stages)

    def since(self, earlier: Size) -> Size:
        """Gives the size of what has been parsed since the totals were `earlier`."""
        return Size(self._operations - earlier.operations, self._stages - earlier.stages)

    def add(self, line: Line, node: ast.AST, operations: int = 0, stages: int = 0) -> None:
        """Counts what `node` adds to the program. An error points at that node."""
        self._operations += operations
        self._stages += stages
        if self._operations > self.most_operations:
            raise line.error(
                node,
                f"written out, the program has more than the limit of {self.most_operations:,} "
                f"operations; split it into several workloads",
            )
        if self._stages > limits.STAGES:
            raise line.error(
                node,
                f"up to here the program has {self._stages} stages and reductions; "
                f"the limit is {limits.STAGES}",
            )

    def repeat_operand(self, line: Line, node: ast.AST, operand: Size) -> None:
        """Counts the second copy of the middle operand of a chained comparison."""
        self._repeated_operations += operand.operations
        if self._repeated_operations > limits.REPEATED_OPERATIONS:
            raise line.error(
                node,
                f"a < x < b writes x twice, and this program repeats more than the limit of "
                f"{limits.REPEATED_OPERATIONS:,} operations; give x a stage of its own",
            )
        self.add(line, node, *operand)

    def list_values(self, line: Line, node: ast.AST, count: int) -> None:
        """Counts the values that are computed to find the exact range of an index."""
        self._listed_values += count
        if self._listed_values > limits.LISTED_INDEX_VALUES:
            raise line.error(
                node,
                f"showing that the reads up to here stay inside their tensors takes more than the "
                f"limit of {limits.LISTED_INDEX_VALUES:,} steps; use clamp(...), or write "
                f"x % n for x - x // n * n",
            )
