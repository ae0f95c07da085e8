"""Finds the dependences: the pairs of instances that touch one element, and of which one writes it.

A schedule is legal if it keeps every such pair in order. All pairs are listed, and not only those with no
other write between them, so the order within a reduction can be given up without losing any other.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tensor_ir.loops.affine import Affine
from tensor_ir.loops.polyhedra import Map, Set
from tensor_ir.loops.statements import Body, Statement
from tensor_ir.loops.tree import Row

_Direction = tuple[tuple[int, ...], tuple[int, ...]]  # the coefficients for a source and a sink


@dataclass(frozen=True, eq=False)
class Dependence:
    """A dependence holds `pairs` of instances: the source's counters, and then the later sink's.

    It `is_reduction` if both only fold terms into the element, so that either may come first as long as
    they do not run at the same time.
    """

    source: Statement
    sink: Statement
    label: str  # of the array
    verbs: tuple[str, str]  # what the source and the sink do to it: "reads" or "writes"
    is_reduction: bool
    pairs: Set
    _distances: dict[_Direction, tuple[int, int]] = field(default_factory=dict, init=False)
    _ties: dict[tuple[_Direction, int], Dependence | None] = field(default_factory=dict, init=False)

    def __str__(self) -> str:
        later = "a later instance of it" if self.sink is self.source else self.sink
        first, second = self.verbs
        text = f"{self.source} {first} an element of {self.label} that {later} {second} afterwards"
        return f"{text}, as part of a reduction" if self.is_reduction else text

    def distances(self, source: Row, sink: Row) -> tuple[int, int]:
        """Gives the least and the most trips by which the sink follows the source, in a loop."""
        key, shift = (source.coefficients, sink.coefficients), sink.shift - source.shift
        if key not in self._distances:
            self._distances[key] = self.source.solver.range(self.pairs, _gap(key, 0))
        least, most = self._distances[key]
        return least + shift, most + shift

    def tied(self, source: Row, sink: Row) -> Dependence | None:
        """Gives the pairs that run on the same trip of a loop, or None if there are none."""
        least, most = self.distances(source, sink)
        if not least <= 0 <= most or least == most:
            return self if least == most == 0 else None
        key = (source.coefficients, sink.coefficients), sink.shift - source.shift
        if key not in self._ties:
            gap, dimensions = _gap(*key), self.source.depth + self.sink.depth
            pairs = self.pairs.intersect(self.source.solver.set(dimensions, [gap, -gap]))
            self._ties[key] = None if pairs.is_empty() else replace(self, pairs=pairs)
        return self._ties[key]


def _gap(direction: _Direction, shift: int) -> Affine:
    return Affine.linear([*(-c for c in direction[0]), *direction[1]], shift)


def dependences_of(body: Body) -> tuple[Dependence, ...]:
    """Gives one dependence for each source, sink, array and kind that has any pair."""
    return tuple(
        dependence
        for source in body.statements
        for sink in body.statements
        for dependence in _between(source, sink, body)
    )


def _between(source: Statement, sink: Statement, body: Body) -> Iterator[Dependence]:
    is_first = body.statements.index(source) < body.statements.index(sink)
    if not (is_first or source.shared_depth(sink)):
        return
    are_alike = source.reduction and sink.reduction and source.reduction.kind == sink.reduction.kind
    conflicts = [(source.target, element) for element in sink.accesses]
    conflicts += [(element, sink.target) for element in source.reads]
    found: dict[tuple[str, bool, bool], Map] = {}
    for first, second in dict.fromkeys(conflicts):
        if first.array == second.array:
            same = source.touches[first].apply_range(sink.touches[second].reverse())
            key = first.array, first == source.target, second == sink.target
            found[key] = found[key].union(same) if key in found else same
    for (array, *writes), same in found.items():
        if not same.is_empty():
            pairs = same.wrap().flatten().intersect(_in_order(source, sink, is_first)).coalesce()
            if not pairs.is_empty():
                verbs = ("writes" if writes[0] else "reads", "writes" if writes[1] else "reads")
                is_reduction = bool(are_alike and all(writes))
                yield Dependence(source, sink, body.arrays[array].label, verbs, is_reduction, pairs)


def _in_order(source: Statement, sink: Statement, is_first: bool) -> Set:
    """Gives the pairs in which the source runs first. Within one trip it does so if it `is_first`."""
    same: list[Affine] = []
    cases = []
    for counter in range(source.shared_depth(sink)):
        gap = Affine.of(source.depth + counter) - Affine.of(counter)
        cases.append([*same, gap - 1])
        same += [gap, -gap]
    sets = [source.solver.set(source.depth + sink.depth, own) for own in cases + [same] * is_first]
    return functools.reduce(lambda first, second: first.union(second), sets)
