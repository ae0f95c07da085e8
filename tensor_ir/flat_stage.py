"""A flat stage, which is one stage of a graph, and what can be read off its body."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tensor_ir.dependence import Dependence, dependences
from tensor_ir.expression import (
    DISPLACED,
    INNER_SUM,
    NIBBLE,
    NIBBLES,
    SIGNED_NIBBLE,
    WORD,
    Axis,
    Call,
    Expr,
    IndexTest,
    Read,
    capacities_of,
    extents_of,
    indices_of,
    map_indices,
    map_reads,
    read_at,
    reads,
    variables,
)
from tensor_ir.instructions.table import CPU_INSTRUCTIONS, NIBBLES_PER_WORD, Instruction
from tensor_ir.updates import Interval
from tilewright_runtime.caching import cached_property
from tilewright_runtime.sizes import is_ranged, most

_MOST_CASES = 8  # along one axis that chooses between expressions; see `FlatStage.cases`


@dataclass(frozen=True)
class FlatStage:
    """A stage whose body holds no reduction: `name[axes] = reducer over reduced of body`."""

    name: str
    axes: tuple[Axis, ...]
    body: Expr
    reducer: str | None = None  # "sum", "max", "min", or one of `tensor_ir.softmax`
    reduced: tuple[Axis, ...] = ()
    is_partial: bool = False  # one part of a reduction that threads share
    stored_as: str | None = (
        None  # a dtype that is narrower than its arithmetic, yet holds it exactly
    )
    region: tuple[
        Interval, ...
    ] = ()  # of an update: all that it may change; see `tensor_ir.updates`
    inner_axes: tuple[
        str, ...
    ] = ()  # the last reduced ones, if the body's INNER_SUM runs over them

    @cached_property
    def term(self) -> Expr:
        """What is computed for each point: the argument of the inner sum, or else the body."""
        sums = (n for n in self.nodes if isinstance(n, Call) and n.function == INNER_SUM)
        return next(sums).arguments[0] if self.inner_axes else self.body

    @cached_property
    def makes_words(self) -> bool:
        """Whether its elements are words for an instruction, or of packed nibbles."""
        return isinstance(self.body, Call) and self.body.function == WORD

    @cached_property
    def fields(self) -> dict[str, int]:
        """The extents of the reduced axes that count a word's nibbles. Unrolled, each shift is a constant."""
        calls = (node for node in self.nodes if isinstance(node, Call))
        numbers = (c.arguments[1] for c in calls if c.function in (NIBBLE, NIBBLES, SIGNED_NIBBLE))
        used = {name for number in numbers for name in variables(number)}
        last = {axis.name: self.extents[axis.name] for axis in self.reduced[-1:]}
        return {name: n for name, n in last.items() if name in used and n <= NIBBLES_PER_WORD}

    @cached_property
    def instruction(self) -> Instruction | None:
        """The CPU's instruction that computes its terms, if a rewrite has chosen one."""
        return CPU_INSTRUCTIONS.get(self.term.function) if isinstance(self.term, Call) else None

    @property
    def further_operations(self) -> int:
        """The multiplications and additions that its instruction does for one point, besides one of each."""
        return 2 * (self.instruction.depth - 1) if self.instruction else 0

    @cached_property
    def extents(self) -> dict[str, int]:
        """The extent of each axis, the reduced ones last. For a run-time size it is the capacity."""
        return capacities_of(self.axes + self.reduced)

    @cached_property
    def lengths(self) -> dict[str, int]:
        """The same with the run-time sizes themselves, for whatever must hold in every call."""
        return extents_of(self.axes + self.reduced)

    @cached_property
    def is_ranged(self) -> bool:
        """Whether any of its extents or indices depends on a run-time size."""
        indices = (index for node in self.nodes for index in indices_of(node))
        return is_ranged(self.lengths.values()) or any(index.sizes() for index in indices)

    @cached_property
    def reads(self) -> list[Read]:
        """The body's distinct reads, left to right. A pack names a read by its position here."""
        return reads(self.body)

    @cached_property
    def tables(self) -> frozenset[Expr]:
        """The reads that a gather displaces. They cannot be packed."""
        calls = (node for node in self.nodes if isinstance(node, Call))
        return frozenset(call.arguments[0] for call in calls if call.function == DISPLACED)

    @cached_property
    def write(self) -> Read:
        """The element that the stage computes, written as a read of it."""
        return read_at(self.name, self.axes)

    @cached_property
    def dependences(self) -> list[Dependence]:
        """The stage's dependences on its own earlier elements. Only a recurrence has any."""
        return dependences(self.name, self.axes, self.reads, self.extents)

    @cached_property
    def carried_axes(self) -> frozenset[str]:
        """The axes along which an element may depend on one at another position."""
        gaps = (item for dependence in self.dependences for item in dependence.distances.items())
        return frozenset(axis for axis, distance in gaps if distance != (0, 0))

    @cached_property
    def nodes(self) -> list[Expr]:
        """The nodes of the body. An object that is used in several places is listed once."""
        found, pending = {}, [self.body]
        while pending:
            if id(node := pending.pop()) not in found:
                found[id(node)] = node
                if isinstance(node, Call):
                    pending += node.arguments
        return list(found.values())

    @cached_property
    def depth(self) -> int:
        """The number of functions that lie inside one another in the body, at the deepest."""
        depth, level = -1, [self.body]
        while level:
            parts = (part for node in level if isinstance(node, Call) for part in node.arguments)
            depth, level = depth + 1, list({id(part): part for part in parts}.values())
        return depth

    @cached_property
    def index_growth(self) -> tuple[int, int]:
        """The most uses of axes in one index, and the most `//`, `%` and clamps in one.

        They bound how much longer an index gets when this stage is inlined.
        """
        uses = wrapped = 0
        for node in self.nodes:
            clamps = 1 if isinstance(node, Read) and node.border == "clamp" else 0
            for index in indices_of(node):
                count = len(index.variables())
                uses = max(uses, count)
                wrapped = max(wrapped, index.size - count + clamps)
        return uses, wrapped

    @cached_property
    def cases(self) -> dict[str, int]:
        """The extents of the short axes that only choose between expressions.

        Such an axis appears only in tests like `where(a == 2, ...)`, as in Winograd's transforms.
        When it is unrolled the tests vanish, and the expressions share their common parts.
        """
        if self.reducer or self.dependences:
            return {}
        tested: set[str] = set()
        used_otherwise: set[str] = set()
        for node in self.nodes:
            is_equality = isinstance(node, IndexTest) and node.comparison == "eq"
            for index in indices_of(node):
                found = tested if is_equality and len(index.terms) == 1 else used_otherwise
                found.update(index.variables())
        choosing = {a for a in tested - used_otherwise if not is_ranged([self.lengths[a]])}
        cases = {
            a.name: a.extent for a in self.axes if a.name in choosing and a.extent <= _MOST_CASES
        }
        return cases if math.prod(cases.values()) <= _MOST_CASES**2 else {}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.extents[axis.name] for axis in self.axes)

    @property
    def points(self) -> int:
        """The number of times that the body is evaluated."""
        written = {
            axis: min(most(stop - start), self.extents[axis]) for axis, start, stop in self.region
        }
        return max(math.prod((self.extents | written).values()), 1)

    @cached_property
    def is_simplified(self) -> bool:
        indices = (index for node in self.nodes for index in indices_of(node))
        return all(index.simplified(self.lengths) == index for index in indices)

    def with_reads(self, change: Callable[[Read], Expr]) -> FlatStage:
        """Gives the stage with each read changed and its indices simplified; itself if none changes."""
        if self.is_simplified and all(change(read) == read for read in self.reads):
            return self
        return replace(self, body=map_reads(self.body, change)).simplified()

    def simplified(self) -> FlatStage:
        """Gives the stage without the parts of indices that do nothing over its extents."""
        body = map_indices(self.body, lambda index: index.simplified(self.lengths))
        return replace(self, body=body)
