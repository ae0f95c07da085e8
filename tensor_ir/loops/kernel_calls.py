"""Plans a schedule's `Product`: which tiles are pure products, and the kernel calls that compute them.

A tile is pure if all its elements sum the same terms, and nothing that runs later in it comes before one of
them. In a triangle that holds for every tile off the diagonal. A diagonal tile of `syrk` is pure too: the
kernel computes its whole square, and only the lower half is added.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

from tensor_ir.errors import ScheduleError
from tensor_ir.loops.affine import Affine, Atom
from tensor_ir.loops.dependences import Dependence
from tensor_ir.loops.planned import SUMS, Assignment, Bounds, Guard, KernelCall, Operand, Scan
from tensor_ir.loops.polyhedra import SET_DIM, Set
from tensor_ir.loops.products import (
    DIM_NAMES,
    TILE_LIMITS,
    Addend,
    Axes,
    addends_of,
    kernel_workload,
    product_axes,
)
from tensor_ir.loops.reductions import combined
from tensor_ir.loops.scanning import (
    Level,
    bounds_in,
    guard_for,
    instances,
    on_trips,
    solved_counters,
)
from tensor_ir.loops.statements import Statement
from tensor_ir.loops.tree import Loop
from tensor_ir.loops.values import Element, Value, applied, converted, elements
from tensor_ir.plan.nest import Plan
from tensor_ir.plan.planner import plan
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import Target
from tensor_ir.workload import Workload

# This gives a value with its counters replaced, and with each element's offset in its buffer.
Placing = Callable[[Value, Mapping[Atom, Affine]], Value]


def tile_of(statement: Statement, loops: Sequence[Loop]) -> tuple[Axes, tuple[int, ...]]:
    """Gives the counters that these loops leave free, and the most values that each has in a tile."""
    sides = dict(enumerate(statement.extents))
    for loop in loops:
        terms = loop.row_of[statement.name].affine.terms
        if len(terms) > 1 or loop.unroll > 1 or any(abs(factor) != 1 for _, factor in terms):
            raise ScheduleError("the loops around a product may be neither skewed nor unrolled")
        for counter, _ in terms:
            assert isinstance(counter, int)
            sides[counter] = 0 if loop.step == 1 else min(sides[counter], loop.step)
    free = {counter for counter, side in sides.items() if side}
    axes = next((own for own in product_axes(statement) if set(own) == free), None)
    if axes is None or max(sides.values()) > TILE_LIMITS[-1]:
        raise ScheduleError(
            f"the tile of {statement} is no matrix product of at most {TILE_LIMITS[-1]} on each side"
        )
    return axes, tuple(sides[counter] for counter in axes)


def tile_limit(sides: Sequence[int]) -> int:
    return next(limit for limit in TILE_LIMITS if max(sides) <= limit)


@functools.lru_cache(maxsize=32)
def _kernel_plan(workload: Workload, schedule: Schedule, target: Target) -> Plan:
    """Gives one object for equal kernels, so that their code is generated only once."""
    return plan(workload.program, schedule, target)


class ProductPlanner:
    """Plans one statement's product inside some levels. `impure` tests for the tiles that it leaves."""

    def __init__(
        self,
        statement: Statement,
        levels: Sequence[Level],
        against: Sequence[Dependence],
        context: Set,
    ) -> None:
        self._statement, self._levels, self._depth = statement, levels, len(levels)
        self._axes, self.sides = tile_of(statement, [level.loop for level in levels])
        self._counters = solved_counters(statement, levels, self._axes)
        self._points, self._context = instances(statement, levels, self._axes), context
        tiles = self._ragged_tiles()
        for dependence in against:
            tiles = tiles.union(self._tiles_holding(dependence))
        self.impure = guard_for(tiles.remove_divs(), context)

    def _ragged_tiles(self) -> Set:
        """Gives the tiles whose elements do not all sum the same terms."""
        depth, points = self._depth, self._points
        results = points.project_out(SET_DIM, depth + 2, 1).add_dims(SET_DIM, 1)
        terms = points.project_out(SET_DIM, depth, 2).insert_dims(SET_DIM, depth, 2)
        return results.intersect(terms).subtract(points).project_out(SET_DIM, depth, 3)

    def _tiles_holding(self, dependence: Dependence) -> Set:
        """Gives the tiles in which both ends of some pair lie."""
        source, sink, depth = dependence.source, dependence.sink, self._depth
        constraints = []
        for statement, first in ((source, depth), (sink, depth + source.depth)):
            counters: dict[Atom, Affine] = {c: Affine.of(first + c) for c in range(statement.depth)}
            constraints += on_trips(statement.name, self._levels, counters)
        ends = source.depth + sink.depth
        both = source.solver.set(depth + ends, constraints)
        return both.intersect(dependence.pairs.insert_dims(SET_DIM, 0, depth)).project_out(
            SET_DIM, depth, ends
        )

    def calls(
        self, schedule: Schedule, target: Target, guard: Guard, place: Placing
    ) -> list[KernelCall]:
        """Gives a call for each addend of the statement. They run only where `guard` holds."""
        rows, columns, terms = (self._side(number) for number in range(3))
        guard = guard & rows.guard & columns.guard & terms.guard & ~self.impure
        per_row = self._exact_bounds(self._points.project_out(SET_DIM, self._depth + 2, 1))
        calls = []
        for addend in addends_of(self._statement, self._axes):
            core = place(addend.core, self._counters)
            coordinates = Axes(*range(self._depth, self._depth + 3))
            workload = kernel_workload(
                core, coordinates, lambda e: e.subscripts[0], tile_limit(self.sides)
            )
            if schedule.threads != 1 or schedule.pieces:
                raise ScheduleError("a product's kernel has one thread and no pieces")
            kernel = _kernel_plan(workload, schedule, replace(target, threads=1))
            read = {f"x{number}": element for number, element in enumerate(elements(core))}
            inputs = (read[workload.labels.tensor(tensor.name)] for tensor in kernel.graph.inputs)
            operands = tuple(Operand(element.array, element.subscripts[0]) for element in inputs)
            dims = tuple(DIM_NAMES.index(workload.labels.tensor(d.name)) for d in kernel.graph.dims)
            adding = self._adding(addend, workload.program.dtype, place)
            widths = (target.lanes(adding.target.dtype),)
            scan = Scan(self._depth + 1, "column", per_row, (adding,), widths=widths)
            box = (rows, columns, terms)
            calls.append(
                KernelCall(self._depth, guard, box, kernel, operands, dims, scan, self._statement)
            )
        return calls

    def _side(self, number: int) -> Bounds:
        """Gives the range of a tile's rows, columns or terms."""
        own = self._points.project_out(SET_DIM, self._depth + number + 1, 2 - number)
        return self._exact_bounds(own.project_out(SET_DIM, self._depth, number))

    def _exact_bounds(self, points: Set) -> Bounds:
        """Gives the bounds of the last coordinate. Wider ones might reach outside an array."""
        if not points.remove_divs().is_subset(points):
            raise ScheduleError(
                f"the tiles of {self._statement} have holes, so they are no products"
            )
        unknown = points.dim(SET_DIM) - 1 - self._depth
        return bounds_in(points.remove_divs(), self._context.add_dims(SET_DIM, unknown))

    def _adding(self, addend: Addend, dtype: str, place: Placing) -> Assignment:
        target = cast(Element, place(self._statement.target, self._counters))
        term: Value = Element(
            f"{SUMS}{dtype}", (Affine.of(self._depth + 1) + Affine.of(self._depth + 2),), dtype
        )
        for scale in addend.scales:
            term = applied("mul", place(scale, self._counters), term)
        return Assignment(target, combined("add", target, converted(term, target.dtype)))
