"""Chooses the sizes at which a kernel with ranges is checked and timed."""

import itertools

from tensor_ir.plan.nest import BasePlan
from tensor_ir.program import Program
from tensor_ir.rounding import ceil_div
from tilewright_runtime.sizes import Point
from tilewright_runtime.sizing import Sizing

_SMALL = 5  # the value of the other dims while one is checked; it fills no vector


def usual_points(sizing: Sizing) -> list[dict[str, int]]:
    """Gives the points that every candidate is checked at: the least, and last the largest."""
    lowest = {dim.name: dim.least for dim in sizing.dims}
    return [*(p for p in sizing.valid([lowest]) if p != sizing.largest), sizing.largest]


def edge_points(program: Program, plan: BasePlan) -> list[dict[str, int]]:
    """Gives the points at which a plan's code changes course.

    For each dim, those are both ends, 1, and both sides of the edge of each tile and of each piece.
    """
    dims, wanted = program.sizing.dims, list[Point]()
    others = {dim.name: dim.least + _SMALL for dim in dims}
    for name, least, most in dims:
        values, start = {1, least, most}, least
        for up_to, own in (*plan.pieces, ((), plan)):
            end = dict(up_to).get(name, most)
            edges = (step * max(ceil_div(start, step), 1) for step in _tile_sizes(own))
            values |= {n for edge in edges for n in (edge - 1, edge, edge + 1) if start <= n <= end}
            values |= {start, end}
            start = end + 1 if name in dict(up_to) else start
        wanted += ({**others, name: n} for n in sorted(values) if least <= n <= most)
    return list(program.sizing.valid(itertools.chain(wanted, usual_points(program.sizing))))


def at_point(point: Point, problem: str) -> str:
    """Puts the sizes at which a check failed, if there are any, before its message."""
    where = ", ".join(f"{name}={value}" for name, value in point.items())
    return f"at {where}, {problem}" if where else problem


def _tile_sizes(plan: BasePlan) -> set[int]:
    """Gives the steps of the loops along ranged axes: those of vectors, register tiles and blocks."""
    spaces = (nest.space for launch in plan.run for nest in launch.walk())
    return {
        o.step for space in spaces for o in space.loops if o.axis in space.ranged and o.step > 1
    }
