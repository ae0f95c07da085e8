"""Which elements the reference computes: all of them, or past a cost a sample with every edge."""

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
_LISTED_POINTS = 1 << 22


def choose_grids(
    program: Program, rng: np.random.Generator, max_cost: float = MAX_COST
) -> dict[str, Grid]:
    """For each stage, the positions to compute. Outputs are thinned along their outer axes first."""
    grids = _thinned(program, partial(_sample, rng=rng), max_cost)
    # A recurrence that must be stepped through makes a far edge as dear as everything before it.
    if any(map(_is_stepped, program.stages)) and _total_cost(program, grids) > 2 * max_cost:
        return _thinned(program, lambda extent, count: range(min(extent, count)), max_cost)
    return grids


def _thinned(
    program: Program, sample: Callable[[int, int], Selection], max_cost: float
) -> dict[str, Grid]:
    outputs = {tensor.name for tensor in program.outputs}
    counts = {
        (stage.name, axis): axis.extent
        for stage in program.stages
        for axis in stage.axes
        if stage.name in outputs
    }
    grids: dict[str, Grid] = {stage.name: whole(stage.axes) for stage in program.stages}
    cost = _total_cost(program, grids)
    while cost > max_cost and (
        open_axes := [key for key, count in counts.items() if count > _FEWEST]
    ):
        # The last axis is the one that vectors usually run along, so it is the last to be thinned.
        last = {(stage.name, stage.axes[-1]) for stage in program.stages if stage.axes}
        key = max(open_axes, key=lambda key: counts[key] / (64 if key in last else 1))
        counts[key] = max(_FEWEST, int(counts[key] * min(0.5, max(0.1, max_cost / cost))))
        wanted: dict[str, dict[str, Selection]] = {name: {} for name in outputs}
        for (name, axis), count in counts.items():
            wanted[name][axis.name] = sample(axis.extent, count)
        grids = _needed(program, wanted)
        cost = _total_cost(program, grids)
    return grids


def _sample(extent: int, count: int, rng: np.random.Generator) -> Selection:
    """Both ends, where borders and partial tiles lie, and random runs between them."""
    if count >= extent:
        return range(extent)
    head, tail, run = count // 4, count // 3, max(1, min(count // 16, 256))
    starts = rng.integers(0, extent - run, (count - head - tail) // run)
    middle = (starts[:, None] + np.arange(run)).ravel()
    return _marked(extent, np.arange(head), middle, np.arange(extent - tail, extent))


def _marked(extent: int, *selections: Selection) -> Selection:
    marks = np.zeros(extent, bool)
    for selection in selections:
        marks[
            slice(selection.start, selection.stop) if isinstance(selection, range) else selection
        ] = True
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
            axis.name: _marked(axis.extent, *(entry[d] for entry in demands[stage.name]))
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
    return (
        wanted if distance == (0, 0) else range(extent if distance[0] < 0 else int(wanted[-1]) + 1)
    )


def _is_stepped(stage: Stage) -> bool:
    return bool(stepped_axes(stage)) and not linear_step(stage)


def _reached(index: Index, extent: int, grid: Grid) -> Selection:
    if points(grid, set(index.variables())) > _LISTED_POINTS:
        return range(extent)
    return np.clip(index_on(index, grid), 0, extent - 1).ravel()


def _total_cost(program: Program, grids: dict[str, Grid]) -> float:
    cost = sum(_cost(stage.body, grids[stage.name]) for stage in program.stages)
    for stage in filter(_is_stepped, program.stages):
        cost += (
            _STEP_COST
            * points(grids[stage.name], stepped_axes(stage))
            * len(list(walk(stage.body)))
        )
    return cost


def _cost(expr: Expr, grid: Grid) -> float:
    size = points(grid, variables(expr))
    if isinstance(expr, Call):
        return size + sum(_cost(argument, grid) for argument in expr.arguments)
    if isinstance(expr, Reduce):
        inner = {**grid, **whole(expr.axes)}
        parts = factors(expr.body) if expr.kind in ("sum", "mean") else [expr.body]
        terms = points(inner, variables(expr.body)) / _BLAS_SPEEDUP
        return size + terms + sum(_cost(part, inner) for part in parts)
    return size
