"""Emits a softmax reducer. Each thread keeps the maximum and the total of its rows so far.

For each chunk of scores x, with c the scale:

    top' = max(top, max of x)             weights = exp(c * (x - top'))
    fade = exp(c * (top - top'))          total' = total * fade + sum of weights
                                          accumulators' = accumulators * fade + weights * values

The maximum starts as the least finite number, so a chunk that is wholly masked gives zeros, not NaN.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from codegen.cuda.formulas import ThreadEvaluator
from codegen.cuda.matrices import Products
from codegen.cuda.memory import Slots, ThreadMemory, Values
from codegen.cuda.operands import handed_values
from codegen.ir import Literal, Type, Value
from codegen.lowering.evaluator import Point, points_of
from tensor_ir.plan.formula import Apply, Formula
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.plan.nest import Nest
from tensor_ir.softmax import QUIET_SOFTMAX, SAFE_SOFTMAX, SoftmaxTerms

_ROW_LANE_BITS = (1, 2)  # on tensor cores, the four lanes that differ in these bits share a row

_Row = tuple[int, ...]  # the counters of the held digits that tell rows apart


def initial_rows(plan: GpuPlan, nest: Nest) -> Values:
    """Gives the maximum of each of a thread's rows, and then each total, as they start."""
    kind, count = Type(plan.graph.dtype), math.prod(_row_trips(plan, nest).values())
    return [
        *[Literal(kind, float(np.finfo(kind.scalar).min))] * count,
        *[Literal(kind, 0.0)] * count,
    ]


def _row_trips(plan: GpuPlan, nest: Nest) -> dict[str, int]:
    axes, held = plan.graph.stage[nest.name].reads[0].variables(), plan.tiles[nest.name].held
    return {d.counter: d.trips for d in held if d.axis in axes and not d.reduces}


class RunningSoftmax:
    """Updates a thread's accumulators in place, and its `rows`, which begin as `initial_rows`."""

    def __init__(self, memory: ThreadMemory, accumulators: Slots, rows: Values) -> None:
        self._memory, self._b, self._accumulators = memory, memory.b, accumulators
        self._terms = SoftmaxTerms.of(memory.plan.graph.stage[memory.nest.name].body)
        self._row_trips = _row_trips(memory.plan, memory.nest)
        keys = [self._row(point) for point in points_of(self._row_trips)]
        self._tops = dict(zip(keys, rows[: len(keys)], strict=True))
        self._totals = dict(zip(keys, rows[len(keys) :], strict=True))

    @property
    def rows(self) -> Values:
        return [*self._tops.values(), *self._totals.values()]

    def accumulate(self) -> None:
        """Takes in the tile's scores and values, on tensor cores or one point at a time."""
        memory = self._memory
        if handed := handed_values(memory, -math.inf, self._terms.masks):
            weights = self._weights(handed.memory.points, handed.values)
            Products(memory, self._accumulators, handed._replace(values=weights)).add(())
            return
        scores, values = self._scores_and_values()
        weights = self._weights(memory.points, scores)
        for point, weight, value in zip(memory.points, weights, values, strict=True):
            slot = memory.slot(point)
            self._accumulators[slot] = self._b.op("fma", weight, value, self._accumulators[slot])

    def normalise(self) -> None:
        """Divides the accumulators by the totals of their rows."""
        b, reducer = self._b, self._memory.nest.reducer
        totals = {row: self._over_lanes("add", own) for row, own in self._totals.items()}
        if reducer == SAFE_SOFTMAX:  # a total is 0, or else at least 1
            totals = {row: b.op("max", total, 1.0) for row, total in totals.items()}
        self._scale({row: b.op("div", 1.0, total) for row, total in totals.items()})
        for point in points_of(self._memory.result_trips) if reducer == QUIET_SOFTMAX else ():
            slot, has_weight = self._memory.slot(point), b.op("lt", 0.0, totals[self._row(point)])
            self._accumulators[slot] = b.op("select", has_weight, self._accumulators[slot], 0.0)

    def _row(self, point: Point) -> _Row:
        return tuple(point[counter] for counter in self._row_trips)

    def _scores_and_values(self) -> tuple[Values, Values]:
        """Evaluates the masked score and the value at each point. Past the end they add nothing."""
        b, memory, formula = self._b, self._memory, self._memory.nest.formula
        evaluator, (weight, value) = ThreadEvaluator(formula, memory), formula.factors
        score = _first_argument(formula, _first_argument(formula, weight))
        reduced = [axis.name for axis in memory.plan.graph.stage[memory.nest.name].reduced]
        scores, values = [], []
        for point in memory.points:
            wanted = tuple(range(len(formula.steps) - 1))
            steps, inside = evaluator.values(wanted, point), memory.inside(reduced, point)
            scores.append(
                steps[score] if inside is None else b.op("select", inside, steps[score], -math.inf)
            )
            values.append(
                steps[value] if inside is None else b.op("select", inside, steps[value], 0.0)
            )
        return scores, values

    def _weights(self, points: Sequence[Point], scores: Values) -> Values:
        """Moves the maxima on, fades what was summed so far, and gives each score's weight."""
        b, fades = self._b, {}
        reducing = [digit.counter for digit in self._memory.tile.held if digit.reduces]
        by_row: dict[_Row, dict[tuple[int, ...], Value]] = {row: {} for row in self._tops}
        for number, (point, score) in enumerate(zip(points, scores, strict=True)):
            # Off tensor cores a score comes once for each column, and must count only once.
            key = [number] if self._memory.tile.matrix else [point[counter] for counter in reducing]
            by_row[self._row(point)][tuple(key)] = score
        for row, own in by_row.items():
            old = self._tops[row]
            top = self._tops[row] = self._over_lanes(
                "max", self._joined("max", [old, *own.values()])
            )
            fades[row] = self._exp_of_gap(old, top)
            fresh = self._joined("add", [self._exp_of_gap(score, top) for score in own.values()])
            self._totals[row] = b.op("fma", self._totals[row], fades[row], fresh)
        self._scale(fades)
        tops = (self._tops[self._row(point)] for point in points)
        return list(map(self._exp_of_gap, scores, tops))

    def _exp_of_gap(self, score: Value, top: Value) -> Value:
        """Gives `exp(scale * (score - top))`. Subtracting first keeps it right for huge scores."""
        b, scale = self._b, self._terms.scale * math.log2(math.e)
        power = "quick_exp2" if score.type.scalar == "float32" else "exp2"
        return b.op(power, b.op("mul", b.op("sub", score, top), scale))

    def _scale(self, factors: dict[_Row, Value]) -> None:
        for point in points_of(self._memory.result_trips):
            slot = self._memory.slot(point)
            factor = factors[self._row(point)]
            self._accumulators[slot] = self._b.op("mul", self._accumulators[slot], factor)

    def _joined(self, op: str, values: Values) -> Value:
        return functools.reduce(functools.partial(self._b.op, op), values)

    def _over_lanes(self, op: str, value: Value) -> Value:
        """Combines a value with those of the other lanes that hold the same row."""
        for bit in _ROW_LANE_BITS if self._memory.tile.matrix else ():
            value = self._b.op(op, value, self._memory.from_lane(value, bit))
        return value


def _first_argument(formula: Formula, position: int) -> int:
    step = formula.steps[position]
    assert isinstance(step, Apply)
    return step.arguments[0]
