"""Formulas: a stage's body as a straight list of steps, with producers inlined and repeats shared.

With `P[i] = X[i] + 1` inlined,

    Y[i] = P[i] * P[i]   becomes   0: X[i]   1: 1.0   2: add(0, 1)   3: mul(2, 2)
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from tensor_ir import limits
from tensor_ir.errors import ScheduleError
from tensor_ir.expression import (
    DISPLACED,
    INNER_SUM,
    WORD,
    Call,
    Const,
    Expr,
    IndexTest,
    Leaf,
    Read,
    Reduce,
    indices_of,
)
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.index import Index
from tilewright_runtime.caching import cached_property
from tilewright_runtime.sizes import least, most
from tilewright_runtime.tensors import INTEGERS

# Limits on what inlining may build. A stage's own body is bounded by the language, and always fits.
MAX_STEPS = 20_000
MAX_DEPTH = 300  # of functions inside one another, where each inlined stage counts as two more
MAX_WORK = 200_000  # nodes visited and index terms built, for one formula and for a whole plan
_MAX_INDEX_TERMS = 2048
_MAX_INDEX_NESTING = 64


class Apply(NamedTuple):
    """A step that applies a function to the values of earlier steps."""

    function: str
    arguments: tuple[int, ...]  # positions of earlier steps


Step: TypeAlias = Leaf | Apply


@dataclass(frozen=True, eq=False)
class Formula:
    """A list of steps, of which the last is the result.

    Clamped reads have become clamped indices, and a read is padded only if it can leave its tensor.
    """

    steps: tuple[Step, ...]
    inlining_work: int = 0  # what building it took, in the units of MAX_WORK

    @cached_property
    def reads(self) -> tuple[Read, ...]:
        return tuple(step for step in self.steps if isinstance(step, Read))

    @cached_property
    def axes(self) -> tuple[frozenset[str], ...]:
        """The axes that each step's value depends on."""
        found: list[frozenset[str]] = []
        for step in self.steps:
            if isinstance(step, Apply):
                found.append(frozenset().union(*(found[n] for n in step.arguments)))
            else:
                found.append(frozenset(name for i in indices_of(step) for name in i.variables()))
        return tuple(found)

    @cached_property
    def tables(self) -> frozenset[int]:
        """The positions of the reads that are only ever displaced, and so are not loaded as they stand."""
        displaced, used = set[int](), set[int]()
        for step in self.steps:
            if isinstance(step, Apply):
                first, *others = step.arguments
                (displaced if step.function == DISPLACED else used).add(first)
                used.update(others)
        return frozenset(displaced - used)

    @cached_property
    def inner_sum(self) -> int | None:
        """The position of the sum over the stage's inner axes, if it has any."""
        calls = ((n, step) for n, step in enumerate(self.steps) if isinstance(step, Apply))
        return next((number for number, step in calls if step.function == INNER_SUM), None)

    @cached_property
    def term(self) -> int:
        """The position of what a reduction takes at each point: the inner sum's term, or the result."""
        return len(self.steps) - 1 if self.inner_sum is None else self.arguments(self.inner_sum)[0]

    @cached_property
    def factors(self) -> tuple[int, ...]:
        """The positions of the two steps whose product is the term; empty if it is no product."""
        return self.arguments(self.term) if self.is_product(self.term) else ()

    def is_product(self, number: int) -> bool:
        return isinstance(step := self.steps[number], Apply) and step.function == "mul"

    def arguments(self, number: int) -> tuple[int, ...]:
        return step.arguments if isinstance(step := self.steps[number], Apply) else ()

    def needed_for(self, wanted: tuple[int, ...]) -> list[int]:
        """Lists in order the steps that lead to these, but not those inside a word or the inner sum."""
        if wanted not in self._needed:
            found = set(wanted)
            for number in range(max(wanted), -1, -1):
                step = self.steps[number]
                if (
                    number in found
                    and isinstance(step, Apply)
                    and step.function not in (WORD, INNER_SUM)
                ):
                    found.update(step.arguments)
            self._needed[wanted] = sorted(found)
        return self._needed[wanted]

    @cached_property
    def _needed(self) -> dict[tuple[int, ...], list[int]]:
        return {}


def build_formula(
    graph: Graph,
    stage: FlatStage,
    body: Expr,
    inlined: frozenset[str],
) -> Formula:
    """Gives the formula of `body`, an expression over the axes of `stage`.

    Reads of the `inlined` stages are replaced by their bodies. If that grows past a limit, it
    raises ScheduleError.
    """
    builder = _Builder(graph, stage, inlined)
    builder.add(body, {}, guarded=False, depth=0)
    return Formula(tuple(builder.positions), builder.work)


class _Builder:
    """Collects the steps of one formula, and counts the work that inlining takes."""

    def __init__(self, graph: Graph, stage: FlatStage, inlined: frozenset[str]) -> None:
        self._graph, self._stage, self._inlined = graph, stage, inlined
        self.positions: dict[Step, int] = {}  # the steps so far, in order
        self.work = 0
        self._open_producers = 0  # how many are being inlined just now, one inside the other
        self._expanded: dict[Read, int] = {}  # the step for each read that has been inlined
        # The step for each call, by the ids of the call and its `values`, so that a shared part of a
        # body is visited once. An entry keeps its `values` alive, so that their id is not reused.
        self._calls: dict[tuple[int, int], tuple[int, object]] = {}

    def add(self, expr: Expr, values: Mapping[str, Index], guarded: bool, depth: int) -> int:
        """Adds the steps of `expr` with its axes at `values`, and gives the position of its result.

        `values` is empty outside any inlined producer. Inside one that is read with padding
        (`guarded`), they may lie outside that producer's extents.
        """
        assert not isinstance(expr, Reduce)
        if self._open_producers:
            self.work += 1
            if depth > MAX_DEPTH or len(self.positions) > MAX_STEPS or self.work > MAX_WORK:
                raise self._too_large(
                    "the body", f"{MAX_STEPS:,} steps, {MAX_DEPTH} deep, from {MAX_WORK:,} terms"
                )
        if isinstance(expr, Call):
            if (key := (id(expr), id(values))) not in self._calls:
                arguments = []
                for part in expr.arguments:  # a comprehension would double the depth of the stack
                    arguments.append(self.add(part, values, guarded, depth + 1))
                self._calls[key] = self._step(Apply(expr.function, tuple(arguments))), values
            return self._calls[key][0]
        if isinstance(expr, Const):
            return self._step(expr)
        if not isinstance(expr, Read):
            return self._step(replace(expr, index=self._at(expr.index, values, guarded)))
        read = self._resolved(expr, values, guarded)
        if read.tensor not in self._inlined:
            return self._step(read)
        if read not in self._expanded:
            self._expanded[read] = self._inline(read, depth)
        return self._expanded[read]

    def _at(self, index: Index, values: Mapping[str, Index], guarded: bool) -> Index:
        """Gives an index of an inlined body in the axes of the stage that it is inlined into."""
        is_growing = bool(values) and not index.variable
        if is_growing:
            self._count_substitution(index, values)
        index = index.substitute(values)
        if not index.is_affine:
            index = index.simplified(self._stage.lengths)
            if values:
                self.work += index.size
        elif not guarded:  # it stays within the values that the language has checked
            return index
        if is_growing and index.magnitude(self._stage.extents) > limits.INDEX_MAGNITUDE:
            raise self._too_large("an index", "values up to 2**48")
        return index

    def _count_substitution(self, index: Index, values: Mapping[str, Index]) -> None:
        """Refuses an index that would be too large, before it is built.

        An index that uses an axis twice doubles in size at each inlined stage.
        """
        used = [values[name] for name in index.variables()]
        size = index.size + sum([value.size - 1 for value in used])
        nesting = index.nesting + max([value.nesting for value in used], default=0)
        if size > _MAX_INDEX_TERMS or nesting > _MAX_INDEX_NESTING:
            raise self._too_large(
                "an index", f"{_MAX_INDEX_TERMS:,} terms, nested {_MAX_INDEX_NESTING} deep"
            )
        self.work += size

    def _too_large(self, what: str, limit: str) -> ScheduleError:
        return ScheduleError(
            f"{self._stage.name}: inlining makes {what} too large (the limit is {limit}); "
            f"place a producer at the root"
        )

    def _resolved(self, read: Read, values: Mapping[str, Index], guarded: bool) -> Read:
        """Gives a read at `values`, with clamps as indices, and padded only if it can leave its tensor."""
        indices = tuple(self._at(index, values, guarded) for index in read.indices)
        if not read.border and not guarded:
            return Read(read.tensor, indices)
        extents, shape = self._stage.lengths, self._graph.sized_shapes[read.tensor]
        pairs = list(zip(indices, shape, strict=True))
        if read.border == "clamp":
            indices = tuple(i if i.within(n, extents) else i.clamped(n) for i, n in pairs)
            if values and any(index.nesting > _MAX_INDEX_NESTING for index in indices):
                raise self._too_large("an index", f"a nesting of {_MAX_INDEX_NESTING}")
            return Read(read.tensor, indices)
        if all(index.within(extent, extents) for index, extent in pairs):
            return Read(read.tensor, indices)
        return Read(read.tensor, indices, "pad", read.fill)

    def _inline(self, read: Read, depth: int) -> int:
        """Adds the body of the producer that `read` names, and gives the position of its value.

        A padded read becomes `where(inside, body, fill)`.
        """
        producer = self._graph.stage[read.tensor]
        values = {axis.name: index for axis, index in zip(producer.axes, read.indices, strict=True)}
        self._open_producers += 1
        result = self.add(producer.body, values, read.border == "pad", depth + 2)
        self._open_producers -= 1
        if read.border != "pad":
            return result
        inside = None
        for test in border_tests(read, self._graph.sized_shapes[read.tensor], self._stage.lengths):
            position = self._step(test)
            inside = position if inside is None else self._step(Apply("and", (inside, position)))
        assert inside is not None
        fill = self._step(Const(read.fill))
        if (dtype := self._graph.dtypes[read.tensor]) in INTEGERS:
            fill = self._step(Apply(dtype, (fill,)))
        return self._step(Apply("where", (inside, result, fill)))

    def _step(self, step: Step) -> int:
        """Gives the position of a step, and adds it only if it is new."""
        return self.positions.setdefault(step, len(self.positions))


def border_tests(read: Read, shape: tuple[int, ...], extents: Mapping[str, int]) -> list[IndexTest]:
    """Gives the tests that all hold where a padded read lies inside its tensor."""
    tests = []
    for index, extent in zip(read.indices, shape, strict=True) if read.border else ():
        low, high = index.reach(extents)
        if least(low) < 0:
            tests.append(IndexTest("le", index * -1))
        if most(high - extent) >= 0:
            tests.append(IndexTest("lt", index - extent))
    return tests
