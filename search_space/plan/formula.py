"""A stage's body as a straight list of steps, with producers inlined and repeats computed once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from search_space.errors import ScheduleError
from search_space.expression import Call, Const, Expr, IndexTest, Leaf, Read, Reduce, indices_of
from search_space.graph import FlatStage, Graph
from search_space.index import Index

MAX_STEPS = 20_000
_MAX_DEPTH = 300


class Apply(NamedTuple):
    function: str
    arguments: tuple[int, ...]  # positions of earlier steps


Step: TypeAlias = Leaf | Apply


@dataclass(frozen=True, eq=False)
class Formula:
    """The last step is the result. Clamps have become indices; only needed pads remain."""

    steps: tuple[Step, ...]

    @cached_property
    def reads(self) -> tuple[Read, ...]:
        return tuple(step for step in self.steps if isinstance(step, Read))

    @cached_property
    def axes(self) -> tuple[frozenset[str], ...]:
        """For each step, the axes that its value depends on."""
        found: list[frozenset[str]] = []
        for step in self.steps:
            if isinstance(step, Apply):
                found.append(frozenset().union(*(found[n] for n in step.arguments)))
            else:
                found.append(frozenset(name for i in indices_of(step) for name in i.variables()))
        return tuple(found)

    @cached_property
    def factors(self) -> tuple[int, ...]:
        """The two steps whose product is the result, if it is one."""
        last = self.steps[-1]
        return last.arguments if isinstance(last, Apply) and last.function == "mul" else ()


def build_formula(
    graph: Graph,
    stage: FlatStage,
    body: Expr,
    inlined: frozenset[str],
) -> Formula:
    """The formula of `body`, an expression over the axes of `stage`."""
    builder = _Builder(graph, stage, inlined)
    builder.add(body, {}, guarded=False, depth=0)
    return Formula(tuple(builder.positions))


class _Builder:
    def __init__(self, graph: Graph, stage: FlatStage, inlined: frozenset[str]) -> None:
        self._graph, self._stage, self._inlined = graph, stage, inlined
        self.positions: dict[Step, int] = {}
        self._expanded: dict[Read, int] = {}
        # By identity, for a body that shares its parts. The values are kept so that theirs stays unique.
        self._calls: dict[tuple[int, int], tuple[int, object]] = {}

    def add(self, expr: Expr, values: Mapping[str, Index], guarded: bool, depth: int) -> int:
        """Adds `expr` at `values`. Under a padded read (`guarded`) those may lie outside."""
        assert not isinstance(expr, Reduce)
        if depth > _MAX_DEPTH or len(self.positions) > MAX_STEPS:
            raise ScheduleError(
                f"{self._stage.name}: inlining makes the body too large; place a producer at the root"
            )
        if isinstance(expr, Call):
            if (key := (id(expr), id(values))) not in self._calls:
                arguments = [self.add(part, values, guarded, depth + 1) for part in expr.arguments]
                self._calls[key] = self._step(Apply(expr.function, tuple(arguments))), values
            return self._calls[key][0]
        if isinstance(expr, Const):
            return self._step(expr)
        if not isinstance(expr, Read):
            return self._step(replace(expr, index=self._at(expr.index, values)))
        read = self._resolved(expr, values, guarded)
        if read.tensor not in self._inlined:
            return self._step(read)
        if read not in self._expanded:
            self._expanded[read] = self._inline(read, depth)
        return self._expanded[read]

    def _at(self, index: Index, values: Mapping[str, Index]) -> Index:
        index = index.substitute(values)
        return index if index.is_affine else index.simplified(self._stage.extents)

    def _resolved(self, read: Read, values: Mapping[str, Index], guarded: bool) -> Read:
        indices = tuple(self._at(index, values) for index in read.indices)
        if not read.border and not guarded:
            return Read(read.tensor, indices)
        extents, shape = self._stage.extents, self._graph.shapes[read.tensor]
        pairs = list(zip(indices, shape, strict=True))
        if read.border == "clamp":
            return Read(
                read.tensor, tuple(i if i.within(n, extents) else i.clamped(n) for i, n in pairs)
            )
        if all(index.within(extent, extents) for index, extent in pairs):
            return Read(read.tensor, indices)
        return Read(read.tensor, indices, "pad", read.fill)

    def _inline(self, read: Read, depth: int) -> int:
        producer = self._graph.stage[read.tensor]
        values = {axis.name: index for axis, index in zip(producer.axes, read.indices, strict=True)}
        result = self.add(producer.body, values, read.border == "pad", depth + 2)
        if read.border != "pad":
            return result
        inside = None
        for test in border_tests(read, producer.shape, self._stage.extents):
            position = self._step(test)
            inside = position if inside is None else self._step(Apply("and", (inside, position)))
        assert inside is not None
        fill = self._step(Const(read.fill))
        if self._graph.dtypes[read.tensor] == "int32":
            fill = self._step(Apply("int32", (fill,)))
        return self._step(Apply("where", (inside, result, fill)))

    def _step(self, step: Step) -> int:
        return self.positions.setdefault(step, len(self.positions))


def border_tests(read: Read, shape: tuple[int, ...], extents: Mapping[str, int]) -> list[IndexTest]:
    """The tests that all hold where a padded read lies inside its tensor."""
    tests = []
    for index, extent in zip(read.indices, shape, strict=True) if read.border else ():
        low, high = index.bounds(extents)
        if low < 0:
            tests.append(IndexTest("le", index * -1))
        if high >= extent:
            tests.append(IndexTest("lt", index - extent))
    return tests
