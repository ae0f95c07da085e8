"""Lowers a plan's nests: outer loops that clip at the edges, around a register tile.

Only the tile is emitted more than once, for each size that it can have at an edge.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from codegen.builder import Builder, Hardware, index, lane_mask
from codegen.ir import Block, BufferRef, Module, Type, Value
from codegen.lowering.access import TileMemory
from codegen.lowering.conversions import in_memory
from codegen.lowering.evaluator import Point, identity, points_of
from codegen.lowering.formulas import Operands, TileEvaluator
from codegen.lowering.functions import apply_function
from codegen.lowering.integers import Integers
from codegen.lowering.multiply_adds import fused_factors
from codegen.lowering.shuffles import across_lanes
from tensor_ir.expression import COMBINERS
from tensor_ir.plan.nest import BasePlan, Buffer, Nest, Plan, PlannedLoop, Storage
from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import LoopKind
from tensor_ir.targets.cpu import Target

_Values: TypeAlias = Sequence[Value]


def lower(plan: Plan) -> Module:
    references = buffer_references(plan, plan.buffers)
    nests = [nest for launch in plan.bind + plan.run for nest in launch.walk()]
    trips = {loop.counter: loop.trips for nest in nests for loop in nest.space.loops}

    def lowered(launches: Sequence[Nest]) -> Block:
        builder = Builder(_hardware(plan.target))
        for launch in launches:
            _NestLowering(plan, launch, builder, references, trips).emit({})
        return builder.finish()

    return Module(tuple(references.values()), lowered(plan.bind), lowered(plan.run))


def _hardware(target: Target) -> Hardware:
    if target.architecture == "aarch64":
        return Hardware()
    features = set(target.features)  # AVX-512 includes both
    return Hardware(bool(features & {"fma", "avx512f"}), bool(features & {"f16c", "avx512f"}))


def buffer_references(plan: BasePlan, buffers: Mapping[str, Buffer]) -> dict[str, BufferRef]:
    slots = [tensor.name for tensor in plan.graph.inputs + plan.graph.outputs]
    memory, references = plan.memory, {}
    for name, buffer in buffers.items():
        if buffer.storage is Storage.ARGUMENT:
            place = (slots.index(name), 0, 0)
        elif buffer.storage is Storage.LOCAL:
            place = (len(slots) + 1, memory.shared_bytes + memory.offsets[name], memory.local_bytes)
        else:
            place = (len(slots) + (buffer.storage is Storage.SHARED), memory.offsets[name], 0)
        references[name] = BufferRef(name, in_memory(buffer.dtype), *place)
    return references


@dataclass(frozen=True)
class _Position:
    """What is known at one place in a nest."""

    counters: Mapping[str, Value]
    lengths: Mapping[str, Value]  # of the current tile along each axis
    sizes: Mapping[str, int] = field(default_factory=dict)  # of the register tile, once decided
    first_pass: tuple[Value, ...] = ()  # of a reduction that is split outside the accumulators
    last_pass: tuple[Value, ...] = ()

    def sized(self, axis: str, size: int) -> _Position:
        return replace(self, sizes={**self.sizes, axis: size})


class _NestLowering:
    def __init__(
        self,
        plan: Plan,
        nest: Nest,
        builder: Builder,
        references: Mapping[str, BufferRef],
        trips: Mapping[str, int],
    ) -> None:
        self._plan, self._nest, self._space, self._b = plan, nest, nest.space, builder
        self._trips = trips
        self._operands = Operands(plan, nest, references)
        self._children = [
            (depth, _NestLowering(plan, child, builder, references, trips))
            for depth, child in nest.children
        ]
        walking = (LoopKind.PARALLEL, LoopKind.SERIAL)
        self._reducing = [
            loop for loop in self._space.loops[self._space.tile_depth :] if loop.kind in walking
        ]
        vector = self._space.vector
        self._lane_reduction = vector.axis if vector and vector.reduces else None
        # Unrolling the vector axis of a reduction gives several accumulators, to hide latency.
        self._accumulating = [
            loop.counter
            for loop in self._space.unrolled
            if not loop.reduces or loop.axis == self._lane_reduction
        ]

    def emit(self, counters: Mapping[str, Value]) -> None:
        b, integers = self._b, Integers(self._b, self._trips, counters)
        lengths: dict[str, Value] = {}
        for axis, covered in self._space.ranges.items():
            ends = (integers.value(end, {}) for end in covered.ends)
            size: Value = index(covered.size)
            lengths[axis] = functools.reduce(functools.partial(b.op, "min"), ends, size)
        start, parallel = _Position(counters, lengths), self._space.parallel
        tasks, threads = math.prod(loop.trips for loop in parallel), self._plan.schedule.threads
        if min(tasks, threads) == 1:
            # A rolling buffer, or a window that lies in the padding, may have nothing to compute.
            some = [
                b.op("lt", 0, lengths[axis])
                for axis, covered in self._space.ranges.items()
                if any(end.bounds(self._trips)[0] <= 0 for end in covered.ends)
            ]
            b.branch(b.all_of(some), lambda: self._outer(0, start))
            return

        def run_task(task: Value) -> _Values:
            position, inner = start, tasks
            for loop in parallel:
                inner //= loop.trips
                counter = (
                    b.op("mod", b.op("div", task, inner), loop.trips)
                    if loop.trips > 1
                    else index(0)
                )
                position = self._enter(position, loop, counter)
            return self._outer(len(parallel), position)

        b.parallel(tasks, min(tasks, threads), run_task)

    def _loop_trips(self, position: _Position, loop: PlannedLoop) -> Value:
        if ceil_div(loop.lengths[-1], loop.step) == loop.trips:
            return index(loop.trips)
        return self._b.op(
            "div", self._b.op("add", position.lengths[loop.axis], loop.step - 1), loop.step
        )

    def _enter(self, position: _Position, loop: PlannedLoop, counter: Value) -> _Position:
        b = self._b
        length: Value = index(loop.step)
        if any(covered % loop.step for covered in loop.lengths):
            left = b.op("sub", position.lengths[loop.axis], b.op("mul", counter, loop.step))
            length = b.op("min", left, loop.step)
        counters = {**position.counters, loop.counter: counter}
        return replace(position, counters=counters, lengths={**position.lengths, loop.axis: length})

    def _outer(self, depth: int, position: _Position) -> _Values:
        b = self._b
        for child_depth, child in self._children:
            if child_depth == depth:
                child.emit(position.counters)
        if depth == self._space.tile_depth:
            peeled = {loop.axis for loop in self._reducing}
            return self._dispatch(
                [a for a in self._space.tile_lengths if a not in peeled], position
            )
        loop = self._space.loops[depth]
        trips = self._loop_trips(position, loop)

        def body(counter: Value, _: _Values) -> _Values:
            inner = self._enter(position, loop, counter)
            if loop.reduces and loop.trips > 1:
                first, last = b.op("eq", counter, 0), b.op("eq", counter, b.op("sub", trips, 1))
                inner = replace(
                    inner, first_pass=(*inner.first_pass, first), last_pass=(*inner.last_pass, last)
                )
            return self._outer(depth + 1, inner)

        return b.loop(trips, (), body)

    def _dispatch(self, axes: list[str], position: _Position) -> _Values:
        """Branches to the variant of the tile that fits here."""
        if not axes:
            return self._reduce_tile(position) if self._nest.reducer else self._map_tile(position)

        def variant(size: int) -> _Values:
            return self._dispatch(axes[1:], position.sized(axes[0], size))

        return self._switch(position.lengths[axes[0]], self._space.tile_lengths[axes[0]], variant)

    def _switch(
        self, value: Value, cases: Sequence[int], emit: Callable[[int], _Values]
    ) -> _Values:
        if len(cases) == 1:
            return emit(cases[0])
        matches = self._b.op("eq", value, cases[0])
        return self._b.branch(
            matches, lambda: emit(cases[0]), lambda: self._switch(value, cases[1:], emit)
        )

    def _memory(self, position: _Position) -> TileMemory:
        vector = self._space.vector
        lane_counter = vector.counter if vector else ""
        integers = Integers(
            self._b, self._trips, position.counters, lane_counter, self._space.lanes
        )
        whole = {axis: lengths[0] for axis, lengths in self._space.tile_lengths.items()}
        return TileMemory(integers, self._space, whole | dict(position.sizes), self._operands.dtype)

    def _map_tile(self, position: _Position) -> _Values:
        memory = self._memory(position)
        evaluator = TileEvaluator(self._nest.formula, self._operands, memory)
        memory.store(
            self._operands.accesses[self._nest.write], points_of(memory.trips()), evaluator.result
        )
        return ()

    def _reduce_tile(self, position: _Position) -> _Values:
        b, nest, memory = self._b, self._nest, self._memory(position)
        trips = memory.trips()
        slots = list(itertools.product(*(range(trips[counter]) for counter in self._accumulating)))
        start = identity(nest, Type(self._plan.graph.dtypes[nest.name], self._space.lanes))
        accumulators = self._reduce(0, position, slots, [start] * len(slots))

        reducing = {loop.counter: 1 for loop in self._space.unrolled if loop.reduces}
        points = points_of(trips | reducing)
        numbers = {tuple(point.values()): number for number, point in enumerate(points)}
        shares: list[list[Value]] = [[] for _ in points]
        for slot, value in zip(slots, accumulators, strict=True):
            at = dict(zip(self._accumulating, slot, strict=True))
            shares[numbers[tuple(0 if c in reducing else at[c] for c in trips)]].append(value)
        totals = [functools.reduce(self._combine, share) for share in shares]
        if self._lane_reduction:
            totals = [across_lanes(b, total, self._combine) for total in totals]

        write = self._operands.accesses[nest.write]

        def with_earlier_passes() -> _Values:
            earlier = self._memory(position)
            return [
                self._combine(earlier.load(write, p), t)
                for p, t in zip(points, totals, strict=True)
            ]

        results = b.branch(b.all_of(position.first_pass), lambda: totals, with_earlier_passes)

        def result_at(point: Point) -> Value:
            return results[numbers[tuple(point.values())]]

        def store(finished: bool) -> _Values:
            late, value_at = self._memory(position), result_at
            if finished and nest.epilogue:
                value_at = TileEvaluator(nest.epilogue, self._operands, late, result_at).result
            late.store(write, points, value_at)
            return ()

        is_last = b.all_of(position.last_pass) if nest.epilogue else None
        return b.branch(is_last, lambda: store(True), lambda: store(False))

    def _combine(self, left: Value, right: Value) -> Value:
        return apply_function(self._b, COMBINERS[str(self._nest.reducer)], [left, right])

    def _reduce(
        self, depth: int, position: _Position, slots: list[tuple[int, ...]], values: _Values
    ) -> _Values:
        """The reducing loops inside the accumulators. A partial last tile is peeled off."""
        if depth == len(self._reducing):
            return self._accumulate(position, slots, values)
        b, loop = self._b, self._reducing[depth]
        sizes = self._space.tile_lengths.get(loop.axis)

        def run(size: int | None, counter: Value, carried: _Values) -> _Values:
            inner = self._enter(position, loop, counter)
            return self._reduce(
                depth + 1, inner.sized(loop.axis, size) if size else inner, slots, carried
            )

        if sizes is None or any(other.axis == loop.axis for other in self._reducing[depth + 1 :]):
            return b.loop(self._loop_trips(position, loop), values, functools.partial(run, None))
        length = position.lengths[loop.axis] if len(loop.lengths) > 1 else index(loop.lengths[0])
        whole, start = b.op("div", length, loop.step), values
        if sizes[0] == loop.step:
            some = b.op("lt", 0, whole) if loop.lengths[-1] < loop.step else None
            values = b.branch(
                some, lambda: b.loop(whole, start, functools.partial(run, loop.step)), lambda: start
            )
        rests = sorted({covered % loop.step for covered in loop.lengths})
        rest = b.op("mod", length, loop.step)
        return self._switch(rest, rests, lambda size: run(size, whole, values) if size else values)

    def _accumulate(
        self, position: _Position, slots: list[tuple[int, ...]], values: _Values
    ) -> _Values:
        b, formula, memory = self._b, self._nest.formula, self._memory(position)
        accumulators = dict(zip(slots, values, strict=True))
        evaluator = TileEvaluator(formula, self._operands, memory)
        factors = fused_factors(self._plan.graph, self._nest)
        # Between the steps of an unrolled reduction, operands are loaded again, not kept.
        outer = itertools.takewhile(
            lambda loop: loop.counter not in self._accumulating, self._space.unrolled
        )
        stepping = [loop.counter for loop in outer] if len(slots) > 1 else []
        step = [0] * len(stepping)
        for point in points_of(memory.trips()):
            if step != (step := [point[counter] for counter in stepping]):
                b.fence()
                evaluator = TileEvaluator(formula, self._operands, memory)
            slot = tuple([point[counter] for counter in self._accumulating])
            if factors:
                operands = evaluator.steps(point, -1)
                updated = b.op(
                    "fma", operands[factors[0]], operands[factors[1]], accumulators[slot]
                )
            else:
                updated = self._combine(accumulators[slot], evaluator.result(point))
            # Padding with zeros would be wrong for max and for sum(exp), so idle lanes are skipped.
            if self._lane_reduction and (
                mask := lane_mask(self._space.lanes, memory.active_lanes(point))
            ):
                updated = b.op("select", mask, updated, accumulators[slot])
            accumulators[slot] = updated
        return list(accumulators.values())
