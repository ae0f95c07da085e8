"""Finds the rows of one loop that walks a counter of a leading statement, and keeps every dependence.

Each other statement gets the counter that keeps its instances nearest to those that they depend on. Shifts
then make every distance positive. Where none can, multiples of outer rows are added, which is skewing.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tensor_ir.loops.dependences import Dependence
from tensor_ir.loops.legality import Pending, Rows
from tensor_ir.loops.statements import Body, Statement
from tensor_ir.loops.tree import Row

_ListedRows = tuple[tuple[tuple[str, Row], ...], ...]

_FIRST_SKEWS = (
    0,
    1,
    2,
    3,
    4,
    6,
    8,
)  # the multiples that are tried of the outermost row, usually time
_OTHER_SKEWS = (0, 1)
_TRIES_PER_STATEMENT = 3
_MOST_FUSING_SHIFT = 8  # statements that lie further apart share nothing by being in one loop


class Question(NamedTuple):
    """All that the rows of a loop depend on, apart from its counter.

    If the statements `are_fused` by choice, and not by a cycle of dependences, each must advance along with
    the leader.
    """

    body: Body
    pending: Pending
    free: tuple[
        tuple[str, tuple[int, ...]], ...
    ]  # each statement's counters that no loop has fixed
    leader: Statement
    are_fused: bool

    def rows(
        self, counter: int, outer: Sequence[Rows] = (), band: Sequence[Rows] = ()
    ) -> Rows | None:
        """Gives the rows for one of the leader's counters, skewed by `outer` rows only if they must be.

        `band` has the rows just chosen for these same tiles, which the statements should not repeat.
        """
        return _answer(
            self, counter, *(tuple(tuple(rows.items()) for rows in own) for own in (outer, band))
        )


@functools.lru_cache(maxsize=4096)  # a search asks the same at the same places again and again
def _answer(question: Question, counter: int, outer: _ListedRows, band: _ListedRows) -> Rows | None:
    return _RowFinder(question).rows(counter, [*map(dict, outer)], [*map(dict, band)])


class _RowFinder:
    def __init__(self, question: Question) -> None:
        self._body, pending, free, self._leader, self._is_fused = question
        self._free, self._strict = dict(free), pending.strict
        self._touching: dict[str, list[Dependence]] = {name: [] for name in self._free}
        for dependence in dict.fromkeys((*pending.tied, *pending.jammed)):
            for name in {dependence.source.name, dependence.sink.name}:
                self._touching[name].append(dependence)
        self._order = self._connected_order()
        self._tries = 0

    def rows(self, counter: int, outer: Sequence[Rows], band: Sequence[Rows]) -> Rows | None:
        choices = [_FIRST_SKEWS, *[_OTHER_SKEWS] * len(outer)][: len(outer)]
        for factors in sorted(itertools.product(*choices), key=lambda own: (sum(own[1:]), own)):
            self._tries = _TRIES_PER_STATEMENT * len(self._order)
            skew = list(zip(factors, outer, strict=True))
            first = {self._leader.name: _skewed(self._leader, counter, skew)}
            if found := self._as_in_source(counter, skew) or self._extended(
                first, counter, skew, band
            ):
                return found
        return None

    def _as_in_source(self, counter: int, skew: Sequence[tuple[int, Rows]]) -> Rows | None:
        """Gives every statement the same counter, if they all lie in that loop of the source."""
        for statement in self._order:
            if (
                statement.shared_depth(self._leader) <= counter
                or counter not in self._free[statement.name]
            ):
                return None
        rows = {statement.name: _skewed(statement, counter, skew) for statement in self._order}
        return self._shifted(rows)

    def _connected_order(self) -> list[Statement]:
        """Orders the statements from the leader on, each after one that it shares a dependence with."""
        order = [self._leader]
        for statement in order:
            ends = (end for d in self._touching[statement.name] for end in (d.source, d.sink))
            order += [end for end in dict.fromkeys(ends) if end not in order]
            if statement is order[-1]:
                order += [s for name in self._free if (s := self._body.named[name]) not in order][
                    :1
                ]
        return order

    def _extended(
        self,
        chosen: dict[str, Row],
        counter: int,
        skew: Sequence[tuple[int, Rows]],
        band: Sequence[Rows],
    ) -> Rows | None:
        """Chooses the other statements' rows by backtracking."""
        self._tries -= 1
        if self._tries < 0 or (shifted := self._shifted(chosen)) is None:
            return None
        if len(chosen) == len(self._order):
            return shifted
        statement = self._order[len(chosen)]
        for row in self._candidates(statement, chosen, counter, skew, band):
            if found := self._extended(chosen | {statement.name: row}, counter, skew, band):
                return found
        return None

    def _candidates(
        self,
        statement: Statement,
        chosen: Rows,
        counter: int,
        skew: Sequence[tuple[int, Rows]],
        band: Sequence[Rows],
    ) -> list[Row]:
        """Gives a statement's possible rows, the most promising first."""
        unused, own = self._unused(statement, band), self._free[statement.name]
        must_advance = len(unused) >= len(self._unused(self._leader, band))

        def rank(option: int | None) -> tuple[bool, int, int, bool]:
            rows = {**chosen, statement.name: _skewed(statement, option, skew)}
            ranges = (
                d.distances(rows[d.source.name], rows[d.sink.name])
                for d in self._touching[statement.name]
                if d.source is not d.sink and d.source.name in rows and d.sink.name in rows
            )
            spread = sum(most - least for least, most in ranges)
            sharing = _shared_bytes(self._body, (self._leader, counter), (statement, option))
            return must_advance and option not in unused, spread, -sharing, option not in unused

        options: list[int | None] = (
            [*own] if self._is_fused and own else [*range(statement.depth), None]
        )
        return [_skewed(statement, option, skew) for option in sorted(options, key=rank)]

    def _unused(self, statement: Statement, band: Sequence[Rows]) -> list[int]:
        free = self._free[statement.name]
        return [c for c in free if not any(rows[statement.name].coefficients[c] for rows in band)]

    def _shifted(self, rows: Rows) -> Rows | None:
        """Gives the rows with the least shifts that leave no distance negative (Bellman-Ford)."""
        gaps = [
            (d.source.name, d.sink.name, d.distances(rows[d.source.name], rows[d.sink.name])[0])
            for d in self._strict
            if d.source.name in rows and d.sink.name in rows
        ]
        shifts = dict.fromkeys(rows, 0)
        for _ in range(len(rows) + 1):
            late = [gap for gap in gaps if shifts[gap[1]] - shifts[gap[0]] + gap[2] < 0]
            if not late:
                is_too_far = self._is_fused and max(shifts.values()) > _MOST_FUSING_SHIFT
                return (
                    None
                    if is_too_far
                    else {n: row._replace(shift=shifts[n]) for n, row in rows.items()}
                )
            for source, sink, least in late:
                shifts[sink] = max(shifts[sink], shifts[source] - least)
        return None


def _skewed(statement: Statement, counter: int | None, skew: Sequence[tuple[int, Rows]]) -> Row:
    coefficients = Row.unit(counter, statement.depth).coefficients
    for factor, rows in skew:
        outer = rows[statement.name].coefficients
        coefficients = tuple(
            own + factor * other for own, other in zip(coefficients, outer, strict=True)
        )
    return Row(coefficients)


@functools.lru_cache(maxsize=4096)
def _shared_bytes(body: Body, *walkers: tuple[Statement, int | None]) -> int:
    """Gives the size of the arrays along one axis of which both statements' counters move."""
    first, second = (set(_axes_moved(*walker)) for walker in walkers)
    return sum(body.arrays[array].size_bytes for array, _ in first & second)


def _axes_moved(statement: Statement, counter: int | None) -> Iterator[tuple[str, int]]:
    for element in statement.accesses:
        yield from (
            (element.array, n) for n, x in enumerate(element.subscripts) if counter in x.counters
        )


def successors(dependences: Sequence[Dependence]) -> Mapping[str, list[str]]:
    """Gives the statements that depend on each."""
    found: dict[str, list[str]] = {}
    for dependence in dependences:
        found.setdefault(dependence.source.name, []).append(dependence.sink.name)
    return found
