"""Chooses the elements that the reference computes: all, or past a cost a sample with every edge."""

from collections.abc import Callable
from functools import partial

import numpy as np

from measure.reference.functions import factors
from measure.reference.grids import Grid, Selection, index_on, points, whole
from measure.reference.recurrence import dependences_of, linear_step, stepped_axes
from tensor_ir.expression import Call, Expr, Read, Reduce, variables, walk
from tensor_ir.index import Index
from tensor_ir.program import Program, Stage

MAX_COST = 6e7  # element operations, about a second; a multiply-add in BLAS counts as 1/150
_BLAS_SPEEDUP = 150
_STEP_COST = 2500  # of one NumPy call on next to no elements
_FEWEST = 6  # positions of a sampled axis
_LISTED_POINTS = 1 << 22  # an index with more points than this is taken to reach every position
_LAST_AXIS_WEIGHT = 64  # a stage's last axis keeps this many times the positions of the others
_LEAST_KEPT, _MOST_KEPT = 0.1, 0.5  # the share of an axis's positions that one thinning leaves
_LONGEST_RUN = 256  # of consecutive positions in the middle of a sample


def choose_grids(
    program: Program, rng: np.random.Generator, max_cost: float = MAX_COST
) -> dict[str, Grid]:
    """Gives the positions to compute for each stage. Outputs are thinned along their outer axes first."""
    grids = _thinned(program, partial(_sample, rng=rng), max_cost)
    # A recurrence that must be stepped through makes a far edge as dear as everything before it.
    if any(map(_is_stepped, program.stages)) and total_cost(program, grids) > 2 * max_cost:
        return _thinned(program, lambda extent, count: range(min(extent, count)), max_cost)
    return grids


def _thinned(
    program: Program, sample: Callable[[int, int], Selection], max_cost: float
) -> dict[str, Grid]:
    """Samples the outputs' axes more and more thinly, until the cost is low enough or none can be.

    `sample(extent, count)` chooses about `count` positions of one axis.
    """
    outputs = {tensor.name for tensor in program.outputs}
    counts = {
        (stage.name, axis): axis.extent
        for stage in program.stages
        for axis in stage.axes
        if stage.name in outputs
    }
    grids: dict[str, Grid] = {stage.name: whole(stage.axes) for stage in program.stages}
    cost = total_cost(program, grids)
    # The last axis is the one that vectors usually run along, so it is the last to be thinned.
    last = {(stage.name, stage.axes[-1]) for stage in program.stages if stage.axes}
    while cost > max_cost:
        open_axes = [key for key, count in counts.items() if count > _FEWEST]
        if not open_axes:
            break
        key = max(open_axes, key=lambda k: counts[k] / (_LAST_AXIS_WEIGHT if k in last else 1))
        kept = min(_MOST_KEPT, max(_LEAST_KEPT, max_cost / cost))
        counts[key] = max(_FEWEST, int(counts[key] * kept))
        wanted: dict[str, dict[str, Selection]] = {name: {} for name in outputs}
        for (name, axis), count in counts.items():
            wanted[name][axis.name] = sample(axis.extent, count)
        grids = _needed(program, wanted)
        cost = total_cost(program, grids)
    return grids


def _sample(extent: int, count: int, rng: np.random.Generator) -> Selection:
    """Chooses positions at both ends, where borders and partial tiles lie, and random runs between."""
    if count >= extent:
        return range(extent)
    head, tail, run = count // 4, count // 3, max(1, min(count // 16, _LONGEST_RUN))
    starts = rng.integers(0, extent - run, (count - head - tail) // run)
    middle = (starts[:, None] + np.arange(run)).ravel()
    return _union(extent, np.arange(head), middle, np.arange(extent - tail, extent))


def _union(extent: int, *selections: Selection) -> Selection:
    """Gives the positions that are in any of the selections, in order."""
    marks = np.zeros(extent, bool)
    for selection in selections:
        if isinstance(selection, range):
            marks[selection.start : selection.stop] = True
        else:
            marks[selection] = True
    return range(extent) if marks.all() else np.flatnonzero(marks)


def _needed(program: Program, wanted: dict[str, dict[str, Selection]]) -> dict[str, Grid]:
    """Works back from the outputs to the positions of each stage that they read."""
    demands: dict[str, list[list[Selection]]] = {stage.name: [] for stage in program.stages}
    for name, grid in wanted.items():
        demands[name].append(list(grid.values()))

    def demand(expr: Expr, grid: Grid) -> None:
        if isinstance(expr, Call):
            for argument in expr.arguments:
                demand(argument, grid)
        elif isinstance(expr, Reduce):
            demand(expr.body, {**grid, **whole(expr.axes)})
        elif isinstance(expr, Read) and expr.tensor in demands:
            pairs = zip(expr.indices, program.shapes[expr.tensor], strict=True)
            demands[expr.tensor].append([_reached(index, extent, grid) for index, extent in pairs])

    grids: dict[str, Grid] = {}
    for stage in reversed(program.stages):
        grids[stage.name] = {
            axis.name: _union(axis.extent, *(entry[d] for entry in demands[stage.name]))
            for d, axis in enumerate(stage.axes)
        }
        for dependence in dependences_of(stage):  # it needs all that comes before
            grids[stage.name] = {
                axis.name: _history(
                    grids[stage.name][axis.name], axis.extent, dependence.distances[axis.name]
                )
                for axis in stage.axes
            }
        demand(stage.body, grids[stage.name])
    return grids


def _history(wanted: Selection, extent: int, distance: tuple[int, int]) -> Selection:
    """Widens the wanted positions of one axis to all that a recurrence may need for them.

    `distance` is the least and the greatest by which the stage reads back along this axis.
    """
    if distance == (0, 0):
        return wanted
    if distance[0] < 0:  # it may read ahead too
        return range(extent)
    return range(int(wanted[-1]) + 1)


def _is_stepped(stage: Stage) -> bool:
    return bool(stepped_axes(stage)) and not linear_step(stage)


def _reached(index: Index, extent: int, grid: Grid) -> Selection:
    """Gives the positions that an index takes on a grid, in any order and with repeats."""
    if points(grid, set(index.variables())) > _LISTED_POINTS:
        return range(extent)
    return np.clip(index_on(index, grid), 0, extent - 1).ravel()


def total_cost(program: Program, grids: dict[str, Grid]) -> float:
    """Estimates the element operations of evaluating a program on these grids."""
    cost = sum(_cost(stage.body, grids[stage.name]) for stage in program.stages)
    for stage in filter(_is_stepped, program.stages):
        steps = points(grids[stage.name], stepped_axes(stage))
        cost += _STEP_COST * steps * len(list(walk(stage.body)))
    return cost


def _cost(expr: Expr, grid: Grid) -> float:
    """Estimates the element operations of evaluating an expression on a grid."""
    size = points(grid, variables(expr))
    if isinstance(expr, Call):
        return size + sum(_cost(argument, grid) for argument in expr.arguments)
    if isinstance(expr, Reduce):
        inner = {**grid, **whole(expr.axes)}
        parts = factors(expr.body) if expr.kind in ("sum", "mean") else [expr.body]
        terms = points(inner, variables(expr.body)) / _BLAS_SPEEDUP
        return size + terms + sum(_cost(part, inner) for part in parts)
    return size
