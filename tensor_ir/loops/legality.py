"""Checks that a schedule's loops keep every dependence, and names the one that they would break.

Going down the tree, each loop puts some pairs of instances in order. The rest are pending, and what lies
inside must order those. A loop over tiles settles none, so that legality never depends on a tile's size.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tensor_ir.errors import ScheduleError
from tensor_ir.loops.dependences import Dependence
from tensor_ir.loops.statements import Statement
from tensor_ir.loops.tree import Kind, Loop, Node, Product, Row, names_in

Rows = Mapping[str, Row]


def distances(dependence: Dependence, rows: Rows) -> tuple[int, int]:
    return dependence.distances(rows[dependence.source.name], rows[dependence.sink.name])


@dataclass(frozen=True)
class Pending:
    """The dependences that the loops around one place have not put in order."""

    tied: tuple[Dependence, ...]  # both ends may lie on the same trip of all those loops
    jammed: tuple[Dependence, ...] = ()  # they may lie in two copies that unroll-and-jam made

    @property
    def strict(self) -> list[Dependence]:
        """Those whose order must be kept."""
        return [d for d in (*self.tied, *self.jammed) if not d.is_reduction]

    def among(self, names: Collection[str]) -> Pending:
        def kept(own: tuple[Dependence, ...]) -> tuple[Dependence, ...]:
            return tuple(d for d in own if d.source.name in names and d.sink.name in names)

        return Pending(kept(self.tied), kept(self.jammed))

    def carried(self, rows: Rows) -> list[Dependence]:
        """Gives those that join different trips of a loop with these rows."""
        return [d for d in self.tied if distances(d, rows) != (0, 0)]

    def summing(self, rows: Rows) -> set[Statement]:
        """Gives the statements that reduce into one element on several trips of a loop with these rows."""
        return {d.source for d in self.carried(rows) if d.is_reduction and d.source is d.sink}

    def inside(self, loop: Loop) -> Pending:
        """Checks a loop, all of whose statements these dependences are among, and gives what it leaves."""
        rows = loop.row_of
        for dependence in self.strict:
            if distances(dependence, rows)[0] < 0:
                raise _broken(dependence, "a loop would run the second before the first")
        carried = [d for d in self.carried(rows) if not d.is_reduction]
        if loop.kind is Kind.PARALLEL and carried:
            raise _broken(carried[0], "a parallel loop would run them at the same time")
        if loop.kind is Kind.WAVEFRONT:
            self._require_wavefront(loop)
        if loop.kind is Kind.VECTOR:
            self._require_vector(loop, carried)
        if loop.step > 1:
            return self
        jammed = [*_tied(self.jammed, rows)]
        if loop.is_jammed:
            jammed = [*self.jammed, *carried]
        return Pending(_tied(self.tied, rows), tuple(jammed))

    def _require_wavefront(self, loop: Loop) -> None:
        """Checks that the tiles of one diagonal are independent. The inner loop checks its own order."""
        child = loop.only_child
        if not child or child.kind is not Kind.SERIAL or child.unroll > 1:
            raise ScheduleError("a wavefront holds just one loop, which is serial and not unrolled")
        for dependence in self.tied:
            first, second = (distances(dependence, own.row_of) for own in (loop, child))
            if (0, 0) not in (first, second) and min(first[0], second[0]) < 0:
                raise _broken(dependence, "a wavefront might run them at the same time")

    def _require_vector(self, loop: Loop, carried: list[Dependence]) -> None:
        """Checks that each statement can run for all lanes before the next one does."""
        if not loop.is_innermost:
            raise ScheduleError("a vector loop may hold only statements")
        for dependence in carried:
            if loop.body.index(dependence.source.name) >= loop.body.index(dependence.sink.name):
                raise _broken(dependence, "a vector loop would run them at the same time")
        summing = self.summing(loop.row_of)
        for dependence in self.strict:
            if dependence.source in summing:
                raise _broken(
                    dependence, "a vector loop would hold the first back in its registers"
                )

    def require_order(self, body: Sequence[Node]) -> None:
        """Checks that no node of a body needs what a later one does."""
        places = {name: place for place, node in enumerate(body) for name in names_in(node)}
        # Statements that stand together run for one jammed copy after another, and loops for all at once.
        loops_before = [*itertools.accumulate(isinstance(node, Loop) for node in body)]
        for dependence in self.strict:
            source, sink = places[dependence.source.name], places[dependence.sink.name]
            stand_together = (
                isinstance(body[sink], str) and loops_before[source] == loops_before[sink]
            )
            if source > sink and not (stand_together and dependence not in self.tied):
                raise _broken(dependence, "the schedule lists the second before the first")

    def against_product(self, body: Sequence[Node], product: Product) -> list[Dependence]:
        """Gives the dependences that keep a tile from being a product, if both their ends lie in it."""
        later = {name for node in body[body.index(product) :] for name in names_in(node)}
        return [
            d for d in self.strict if d.sink.name == product.statement and d.source.name in later
        ]


def _tied(dependences: Sequence[Dependence], rows: Rows) -> tuple[Dependence, ...]:
    kept = (d.tied(rows[d.source.name], rows[d.sink.name]) for d in dependences)
    return tuple(dependence for dependence in kept if dependence)


def _broken(dependence: Dependence, how: str) -> ScheduleError:
    return ScheduleError(f"the schedule breaks a dependence: {dependence}, and {how}")
