"""The cycles that a nest's instructions take when all of its data is in L1."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from cost_model import machine
from cost_model.pricing import priced_as
from tensor_ir.expression import Const, IndexTest, IndexValue, Read
from tensor_ir.plan.formula import Apply, Formula
from tensor_ir.plan.nest import MAX_SHUFFLED_STRIDE, Nest, Plan, Storage
from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import LoopKind
from tilewright_runtime.tensors import DTYPE_BYTES


class Compute(NamedTuple):
    """For one run of a nest, without its children."""

    cycles: float
    step_share: float  # of those, in the innermost body
    operations: float  # in one step of that body
    loads: float
    shuffles: float
    accumulators: float
    spilled: float
    lane_use: float
    steps_per_tile: float
    passes: float
    instructions: float  # in its code


class _Work(NamedTuple):
    operations: float = 0
    memory: float = 0
    shuffles: float = 0

    def plus(self, other: "_Work", times: float = 1) -> "_Work":
        return _Work(
            self[0] + other[0] * times, self[1] + other[1] * times, self[2] + other[2] * times
        )


@functools.lru_cache(maxsize=4096)
def _operations(
    formula: Formula, whole: frozenset[str]
) -> tuple[tuple[frozenset[str], float], ...]:
    """The formula's arithmetic, summed by the axes that it depends on.

    A test of axes that the tile has `whole` is decided by the compiler, and so is a choice by it.
    """
    costs: dict[frozenset[str], float] = {}
    decided = set()
    for number, (step, axes) in enumerate(zip(formula.steps, formula.axes, strict=True)):
        if isinstance(step, IndexTest) and axes <= whole:
            decided.add(number)
        if number in decided or (isinstance(step, Apply) and step.arguments[0] in decided):
            continue
        cost = 2.0 if isinstance(step, IndexValue | IndexTest) else 0.0
        if isinstance(step, Apply):
            cost = machine.FUNCTION_COSTS.get(priced_as(formula, step), 1)
            exponent = formula.steps[step.arguments[-1]]
            if (
                step.function == "pow"
                and isinstance(exponent, Const)
                and exponent.value not in (2, 3, 4)
            ):
                cost = 25
        costs[axes] = costs.get(axes, 0) + cost
    return tuple(costs.items())


@functools.lru_cache(maxsize=4096)
def _loads(formula: Formula) -> list[tuple[Read, frozenset[str]]]:
    pairs = zip(formula.steps, formula.axes, strict=True)
    return [(step, axes) for step, axes in pairs if isinstance(step, Read)]


class _Tile:
    """A nest's register tile, with edge tiles averaged in."""

    def __init__(self, plan: Plan, nest: Nest) -> None:
        self._plan, space = plan, nest.space
        self.vector, self.lanes = (space.vector.axis if space.vector else ""), space.lanes
        self.counts: dict[str, int] = {}  # tiles along each axis
        self.copies: dict[str, float] = {}
        self.lane_use = 1.0
        for axis, size in space.spans[0].items():
            width = space.tile_lengths[axis][0] if axis in space.tile_lengths else 1
            units = (
                ceil_div(size, space.vector.trips) if space.vector and axis == self.vector else size
            )
            self.counts[axis] = ceil_div(size, width)
            if units > self.counts[axis]:
                self.copies[axis] = units / self.counts[axis]
            if axis == self.vector:
                self.lane_use = size / (units * self.lanes)
        cases = () if nest.is_pack else plan.graph.stage[nest.name].cases
        self._whole = frozenset(a for a in cases if self.counts[a] == 1 and a != self.vector)

    def times(self, axes: frozenset[str] | list[str], copies: Mapping[str, float]) -> float:
        return math.prod([count for axis, count in copies.items() if axis in axes])

    def evaluating(
        self, formula: Formula, copies: Mapping[str, float], vector: str, skipped: str = ""
    ) -> _Work:
        costs = _operations(formula, self._whole)
        operations = sum([cost * self.times(axes, copies) for axes, cost in costs])
        memory = shuffles = 0.0
        for read, axes in _loads(formula):
            if read.tensor != skipped:
                load, times = self.moving(read, copies, vector), self.times(axes, copies)
                operations += load.operations * times
                memory += load.memory * times
                shuffles += load.shuffles * times
        return _Work(operations, memory, shuffles)

    def moving(self, read: Read, copies: Mapping[str, float], vector: str) -> _Work:
        """One load or store."""
        buffer, lanes = self._plan.buffers[read.tensor], self.lanes
        slope = buffer.slope(read, vector)
        masking = 0.0 if not read.border else 3.0 if self._plan.target.has_masks else 6.0
        if slope == 0:
            return _Work(masking, 0.6)
        if slope == 1:  # the caller's arrays are seldom aligned, so wide vectors straddle lines
            straddles = (
                buffer.storage is Storage.ARGUMENT and lanes * DTYPE_BYTES[buffer.dtype] > 16
            )
            return _Work(masking, 1 + straddles * lanes * DTYPE_BYTES[buffer.dtype] / 96)
        if slope is not None and not read.border:
            if 1 < slope <= MAX_SHUFFLED_STRIDE:
                return _Work(0, slope * 1.5, slope)
            for axis, count in copies.items():
                if axis != vector and buffer.slope(read, axis) == 1:
                    width = min(count, lanes)
                    return _Work(0, lanes / width, 1.5 * math.log2(width + 1) + 0.5 * lanes / width)
        return _Work(masking + (8 if slope is None else 0), 2.0 * lanes, lanes)


def compute_cost(plan: Plan, nest: Nest) -> Compute:
    space, target, tile = nest.space, plan.target, _Tile(plan, nest)
    unit = machine.cycles_per_vector(target, tile.lanes * DTYPE_BYTES[plan.graph.dtype])
    reduced = {loop.axis for loop in space.loops if loop.reduces}
    kept = {axis: count for axis, count in tile.copies.items() if axis not in reduced}
    points, results = math.prod(tile.copies.values()), math.prod(kept.values())
    steps = math.prod(tile.counts.values())
    visits = math.prod(count for axis, count in tile.counts.items() if axis not in reduced)
    passes = space.passes

    def cycles(work: _Work) -> float:
        arithmetic, memory = (work.operations + work.shuffles) * unit, work.memory * unit
        issue = sum(work) / machine.INSTRUCTIONS_PER_CYCLE
        return max(arithmetic, memory, issue) + 0.08 * min(arithmetic, memory)

    body = tile.evaluating(nest.formula, tile.copies, tile.vector)
    result_vector = "" if tile.vector in reduced else tile.vector
    writing = tile.moving(nest.write, kept, result_vector)
    storing = _Work(
        writing.operations * results, 2 * writing.memory * results, writing.shuffles * results
    )
    accumulators = spilled = ending = 0.0
    if nest.reducer:
        update = 3 if nest.reducer != "sum" else 0 if nest.formula.factors else 1
        trips = [
            loop.trips for loop in space.unrolled if not loop.reduces or loop.axis == tile.vector
        ]
        accumulators = results * (tile.copies.get(tile.vector, 1) if tile.vector in reduced else 1)
        shared = (
            math.prod(trips[1:]) if len(trips) > 1 else 0
        )  # operands held across the outer axis
        spilled = max(
            0,
            math.prod(trips) + shared + 1 + len(nest.formula.steps) // 8 - target.vector_registers,
        )
        body = body.plus(_Work(update * points, 3 * spilled * points / accumulators))
        step = max(cycles(body), machine.FMA_LATENCY * points / accumulators)
        closing = storing.plus(_Work(accumulators))
        if tile.vector in reduced:
            closing = closing.plus(
                _Work(1, 0, 1), results * math.log2(tile.lanes) * (1 + update // 3)
            )
        ending = passes * (cycles(closing) + machine.FMA_LATENCY * 3) + (passes - 1) * cycles(
            storing
        )
        if nest.epilogue:
            ending += cycles(tile.evaluating(nest.epilogue, kept, result_vector, nest.name))
    else:
        step = cycles(body.plus(storing))
        if carried := plan.graph.stage[nest.name].carried_axes if not nest.is_pack else None:
            walking = [loop for loop in space.loops[: space.tile_depth] if loop.trips > 1]
            chain = math.prod(count for axis, count in tile.copies.items() if axis in carried)
            through_memory = bool(walking) and walking[-1].axis in carried
            step = max(step, machine.FMA_LATENCY * (chain + 2) * through_memory)

    looping, entries = 0.0, 1.0
    for loop in space.loops:
        if loop.kind in (LoopKind.SERIAL, LoopKind.PARALLEL) and loop.trips > 1:
            surprise = machine.MISPREDICTION_CYCLES * (loop.trips > 24)
            looping += entries * (machine.LOOP_ENTRY_CYCLES + surprise + 0.25 * loop.trips)
            entries *= loop.trips
    variants = math.prod(map(len, space.tile_lengths.values()))
    instructions = (sum(body) + sum(storing)) * (1 + 0.7 * (variants - 1))
    total = steps * step + visits * ending + looping + 5
    return Compute(
        total, steps * step / total, body.operations, body.memory, body.shuffles + storing.shuffles,
        accumulators or points, spilled, tile.lane_use, steps / visits / passes, passes, instructions,
    )  # fmt: skip
