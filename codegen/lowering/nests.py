"""Lowers a CPU plan's nests. Each becomes outer loops that clip at the edges, around a register tile.

Only the tile is emitted more than once, for each size that it can have. With 20 elements and vectors of
8:

    for i over 20 by 8:           for n in range(3):
      vector i over 8:              length = min(20 - n * 8, 8)
        Y[i] = X[i]                 if length == 8: copy a whole vector
                                    else: copy the first 4 lanes

If the length is known only at run time, the edge is emitted once for each number of vectors, and a mask
cuts the last of them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias, cast

from codegen.builder import Builder, Hardware, index
from codegen.ir import Block, BufferRef, Invoke, Literal, Module, Type, Value
from codegen.lowering.access import TileMemory
from codegen.lowering.accumulators import Accumulators
from codegen.lowering.buffers import buffer_references
from codegen.lowering.conversions import widened
from codegen.lowering.evaluator import Point, points_of
from codegen.lowering.formulas import Operands, TileEvaluator
from codegen.lowering.integers import Integers
from codegen.lowering.row_pairs import Slot
from codegen.lowering.shuffles import across_lanes
from codegen.lowering.sizes import fits, load_sizes
from tensor_ir.plan.nest import Nest, Plan, PlannedLoop
from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import LoopKind
from tensor_ir.targets.cpu import Target

_Values: TypeAlias = Sequence[Value]


def lower(plan: Plan) -> Module:
    """Gives the loop IR of a CPU plan, with each nest where it runs. `routines` cuts it up instead."""
    plans, hardware = cast("list[Plan]", plan.with_pieces), hardware_of(plan.target)
    references = {own: buffer_references(own, own.buffers) for own in plans}

    def lowered(owners: Sequence[Plan], is_bind: bool) -> Block:
        builder = Builder(hardware)
        for own in owners:
            nests = [nest for launch in own.bind + own.run for nest in launch.walk()]
            trips = {loop.counter: loop.trips for nest in nests for loop in nest.space.loops}
            for launch in own.bind if is_bind else own.run:
                NestLowering(own, launch, builder, references[own], trips, {}).launch(is_bind)
        return builder.finish()

    buffers = dict.fromkeys(ref for own in references.values() for ref in own.values())
    pieces = (
        (fits(up_to, references[plan]), lowered([own], is_bind=False))
        for (up_to, _), own in zip(plan.pieces, plans[1:], strict=True)
    )
    return Module(tuple(buffers), lowered(plans, True), lowered([plan], False), tuple(pieces))


def hardware_of(target: Target) -> Hardware:
    features = frozenset(target.features)
    if target.architecture == "aarch64":
        return Hardware(features=features)
    return Hardware(  # AVX-512 includes both
        features=features,
        has_fma=bool(features & {"fma", "avx512f"}),
        converts_float16=bool(features & {"f16c", "avx512f"}),
    )


class Invocation(NamedTuple):
    """An invocation stands for a placed nest that is a routine, and names the counters that it takes."""

    symbol: str
    counters: tuple[str, ...]


@dataclass(frozen=True)
class _Position:
    """A position holds what is known at one place in a nest.

    A reducing loop outside the accumulators splits a reduction into passes. `first_pass` and
    `last_pass` have a condition for each such loop, which holds on its first or its last trip.
    """

    counters: Mapping[str, Value]
    lengths: Mapping[str, Value]  # of the current tile along each axis
    sizes: Mapping[str, int] = field(default_factory=dict)  # of the register tile, once decided
    first_pass: tuple[Value, ...] = ()
    last_pass: tuple[Value, ...] = ()
    tail: Value | None = None  # as in `TileMemory`

    def sized(self, axis: str, size: int) -> _Position:
        return replace(self, sizes={**self.sizes, axis: size})


class NestLowering:
    """Emits one nest, with the producers and packs that are placed in it.

    The methods call each other from the outside in:

        launch, emit       the parallel loops, as one; a placed nest has none
          _outer           the serial loops outside the tile, and the nests placed at each
            _dispatch      a branch for each size of the tile, and in it one of:
              _map_tile        a tile that does not reduce
              _reduce_tile     the accumulators, the epilogue and the stores
                _reduce        the reducing loops inside the accumulators
    """

    def __init__(
        self,
        plan: Plan,
        nest: Nest,
        builder: Builder,
        references: Mapping[str, BufferRef],
        trips: Mapping[str, int],
        invoked: Mapping[Nest, Invocation],
    ) -> None:
        self._plan, self._nest, self._space, self._b = plan, nest, nest.space, builder
        self._trips, self._references = trips, references
        self._operands = Operands(plan, nest, references)
        self._accumulators = Accumulators(plan, nest, self._operands)
        self._children = [
            (
                depth,
                invoked.get(child)
                or NestLowering(plan, child, builder, references, trips, invoked),
            )
            for depth, child in nest.children
        ]
        walking = (LoopKind.PARALLEL, LoopKind.SERIAL)
        self._reducing = [
            loop for loop in self._space.loops[self._space.tile_depth :] if loop.kind in walking
        ]
        self._inner_axes = () if nest.is_pack else plan.graph.stage[nest.name].inner_axes

    def launch(self, is_bind: bool) -> None:
        """Emits a nest that no other encloses. Each function of it loads the call's sizes anew."""
        b, parallel = self._b, self._space.parallel

        def sizes() -> dict[str, Value]:
            return {} if is_bind else load_sizes(b, self._plan.graph, self._references)

        most_iterations = math.prod(loop.trips for loop in parallel)
        threads = min(most_iterations, self._plan.schedule.threads)
        if threads == 1:
            self.emit(sizes())
            return

        def count() -> Value:
            start = self._start(sizes())
            total = functools.reduce(self._times, (self._loop_trips(start, o) for o in parallel))
            has_work = self._has_work(start)
            return b.op("select", has_work, total, index(0)) if has_work else total

        def run_iteration(iteration: Value) -> _Values:
            # The counters are the digits of the iteration's number, and the last changes fastest.
            position = self._start(sizes())
            trips = [self._loop_trips(position, loop) for loop in parallel]
            for number, loop in enumerate(parallel):
                counter: Value = index(0)
                if loop.trips > 1:
                    stride = functools.reduce(self._times, [index(1), *trips[number + 1 :]])
                    counter = b.op("mod", b.op("div", iteration, stride), trips[number])
                position = self._enter(position, loop, counter)
            return self._outer(len(parallel), position)

        is_fixed = not any(covered.limits for covered in self._space.ranges.values())
        b.parallel(most_iterations if is_fixed else b.function(count), threads, run_iteration)

    def emit(self, counters: Mapping[str, Value]) -> None:
        """Emits the whole nest for one thread. `counters` are those of the loops around it."""
        start = self._start(counters)
        self._b.branch(self._has_work(start), lambda: self._outer(0, start))

    def _start(self, counters: Mapping[str, Value]) -> _Position:
        """Gives the position outside all of the nest's loops."""
        integers = Integers(self._b, self._trips, counters)
        lengths: dict[str, Value] = {}
        for axis, covered in self._space.ranges.items():
            ends = (integers.value(end, {}) for end in (*covered.ends, *covered.limits))
            size: Value = index(covered.size)
            lengths[axis] = functools.reduce(functools.partial(self._b.op, "min"), ends, size)
        return _Position(counters, lengths)

    def _has_work(self, start: _Position) -> Value | None:
        """Tests for a nest with nothing to compute, as in the padding or past a run-time length."""
        not_empty = [
            self._b.op("lt", 0, start.lengths[axis])
            for axis, covered in self._space.ranges.items()
            if any(end.bounds(self._trips)[0] <= 0 for end in (*covered.ends, *covered.limits))
        ]
        return self._b.all_of(not_empty)

    def _times(self, left: Value, right: Value) -> Value:
        return self._b.op("mul", left, right)

    def _loop_trips(self, position: _Position, loop: PlannedLoop) -> Value:
        """Gives a loop's trips here. They are a constant unless the loop is shorter at an edge."""
        shortest = 1 if loop.axis in self._space.ranged else loop.lengths[-1]
        if ceil_div(shortest, loop.step) == loop.trips:
            return index(loop.trips)
        return self._b.op(
            "div", self._b.op("add", position.lengths[loop.axis], loop.step - 1), loop.step
        )

    def _enter(self, position: _Position, loop: PlannedLoop, counter: Value) -> _Position:
        """Gives the position inside a loop, where the length along its axis is one step or what is left."""
        b = self._b
        length: Value = index(loop.step)
        is_ranged = loop.axis in self._space.ranged and loop.step > 1
        if is_ranged or any(covered % loop.step for covered in loop.lengths):
            left = b.op("sub", position.lengths[loop.axis], b.op("mul", counter, loop.step))
            length = b.op("min", left, loop.step)
        counters = {**position.counters, loop.counter: counter}
        return replace(position, counters=counters, lengths={**position.lengths, loop.axis: length})

    def _outer(self, depth: int, position: _Position) -> _Values:
        """Emits the nests placed at `depth`, and then the loops from there on."""
        b = self._b
        for child_depth, child in self._children:
            if child_depth == depth and isinstance(child, Invocation):
                b.mark(Invoke(child.symbol, tuple(position.counters[c] for c in child.counters)))
            elif child_depth == depth and isinstance(child, NestLowering):
                child.emit(position.counters)
        if (horizon := self._space.horizon) and depth < len(horizon[1]):
            axis, end = (
                horizon[0],
                Integers(b, self._trips, position.counters).value(horizon[1][depth], {}),
            )
            length = b.op("min", position.lengths[axis], end)
            position = replace(position, lengths={**position.lengths, axis: length})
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
        """Branches on the length along each of `axes`, to the variant of the tile that fits here."""
        if not axes:
            return self._reduce_tile(position) if self._nest.reducer else self._map_tile(position)

        axis, rest = axes[0], functools.partial(self._dispatch, axes[1:])
        length, sizes = position.lengths[axis], self._space.tile_lengths[axis]
        if axis not in self._space.ranged:
            return self._switch(length, sizes, lambda size: rest(position.sized(axis, size)))
        return self._b.branch(
            self._b.op("eq", length, sizes[0]) if sizes[0] > 1 else None,
            lambda: rest(position.sized(axis, sizes[0])),
            lambda: self._any_edge(axis, length, sizes[0] - 1, position, rest),
        )

    def _any_edge(
        self,
        axis: str,
        length: Value,
        longest: int,
        position: _Position,
        emit: Callable[[_Position], _Values],
    ) -> _Values:
        """Branches to the variant of the tile for a `length` that may be anything from 1 to `longest`."""
        b, vector = self._b, self._space.vector
        if not (vector and vector.axis == axis):
            sizes = range(longest, 0, -1)
            return self._switch(length, sizes, lambda size: emit(position.sized(axis, size)))
        width, lanes = vector.trips, self._space.lanes

        def with_vectors(count: int) -> _Values:
            active = b.convert(b.op("sub", length, (count - 1) * width), "int32")
            tail = b.op("lt", Literal(Type("int32", lanes), tuple(range(lanes))), active)
            size = min(count * width, self._space.tile_lengths[axis][0])
            return emit(replace(position.sized(axis, size), tail=tail))

        vectors = b.op("div", b.op("add", length, width - 1), width)
        return self._switch(vectors, range(ceil_div(longest, width), 0, -1), with_vectors)

    def _switch(
        self, value: Value, cases: Sequence[int], emit: Callable[[int], _Values]
    ) -> _Values:
        """Emits a chain of branches with `emit(case)` in each. `value` must be one of the cases."""
        if len(cases) == 1:
            return emit(cases[0])
        matches = self._b.op("eq", value, cases[0])
        return self._b.branch(
            matches, lambda: emit(cases[0]), lambda: self._switch(value, cases[1:], emit)
        )

    def _memory(self, position: _Position) -> TileMemory:
        """Gives a fresh view of memory for the tile here, which remembers nothing from another block."""
        vector = self._space.vector
        lane_counter = vector.counter if vector else ""
        integers = Integers(
            self._b, self._trips, position.counters, lane_counter, self._space.lanes
        )
        whole = {axis: lengths[0] for axis, lengths in self._space.tile_lengths.items()}
        sizes = whole | dict(position.sizes)
        return TileMemory(integers, self._space, sizes, self._operands.dtype, position.tail)

    def _map_tile(self, position: _Position) -> _Values:
        """Computes and stores the tile of a nest that does not reduce."""
        memory = self._memory(position)
        evaluator = TileEvaluator(self._nest.formula, self._operands, memory)
        memory.store(
            self._operands.accesses[self._nest.write], points_of(memory.trips()), evaluator.result
        )
        return ()

    def _reduce_tile(self, position: _Position) -> _Values:
        """Emits one pass of a reduction over one tile.

        Every pass but the first adds to what the earlier ones stored, and the last applies the
        epilogue.
        """
        b, nest, memory = self._b, self._nest, self._memory(position)
        trips, own = memory.trips(), self._accumulators
        slots, combine = own.slots(memory), functools.partial(own.combined, memory)
        accumulators = self._accumulated(position, slots)

        # Accumulators that differ only along a reduced axis are shares of one result.
        reducing = {loop.counter: 1 for loop in self._space.unrolled if loop.reduces}
        points = points_of(trips | reducing)
        numbers = {tuple(point.values()): number for number, point in enumerate(points)}
        shares: list[list[Value]] = [[] for _ in points]
        for slot, value in zip(slots, accumulators, strict=True):
            at = dict(zip(own.counters, slot, strict=True))
            shares[numbers[tuple(0 if c in reducing else at[c] for c in trips)]].append(value)
        totals = [functools.reduce(combine, share) for share in shares]
        if own.lane_reduction:
            totals = [across_lanes(b, total, combine) for total in totals]
        graph = self._plan.graph  # accumulators of 16 bits go on as if they had been loaded
        totals = [widened(b, total, graph.dtypes[nest.name], graph.dtype) for total in totals]

        write = self._operands.accesses[nest.write]

        def with_earlier_passes() -> _Values:
            earlier = self._memory(position)
            return [combine(earlier.load(write, p), t) for p, t in zip(points, totals, strict=True)]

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

    def _accumulated(self, position: _Position, slots: list[Slot]) -> _Values:
        """Emits all reducing loops inside the accumulators, and gives the accumulators after them."""
        own, loops = self._accumulators, self._reducing

        def add_terms(at: _Position, values: _Values) -> _Values:
            return own.add_terms(self._memory(at), slots, values)

        def summed(over: Sequence[PlannedLoop], at: _Position) -> _Values:
            values = self._reduce(over, at, own.start(slots, bool(self._inner_axes)), add_terms)
            return own.in_order(self._memory(at), slots, values)

        def add_block(at: _Position, values: _Values) -> _Values:
            inner = summed([loop for loop in loops if loop.axis in self._inner_axes], at)
            self._b.fence()  # or the block's scales would take registers during its whole sum
            return own.fold(self._memory(at), slots, values, inner)

        if not self._inner_axes:
            return summed(loops, position)
        outer = [loop for loop in loops if loop.axis not in self._inner_axes]
        return self._reduce(outer, position, own.start(slots), add_block)

    def _reduce(
        self,
        loops: Sequence[PlannedLoop],
        position: _Position,
        values: _Values,
        body: Callable[[_Position, _Values], _Values],
    ) -> _Values:
        """Emits reducing loops around a `body` that updates the accumulators, and gives their last values.

        A partial last step is peeled off, so that the loop over the whole ones has no branch.
        """
        if not loops:
            return body(position, values)
        b, (loop, *inside) = self._b, loops
        sizes = self._space.tile_lengths.get(loop.axis)

        def run(size: int | None, counter: Value, carried: _Values) -> _Values:
            inner = self._enter(position, loop, counter)
            return self._reduce(
                inside, inner.sized(loop.axis, size) if size else inner, carried, body
            )

        if sizes is None or any(other.axis == loop.axis for other in inside):
            return b.loop(self._loop_trips(position, loop), values, functools.partial(run, None))
        is_ranged = loop.axis in self._space.ranged
        is_fixed = len(loop.lengths) == 1 and not is_ranged
        length = index(loop.lengths[0]) if is_fixed else position.lengths[loop.axis]
        whole, start = b.op("div", length, loop.step), values
        if sizes[0] == loop.step:
            has_whole = b.op("lt", 0, whole) if is_ranged or loop.lengths[-1] < loop.step else None
            values = b.branch(
                has_whole,
                lambda: b.loop(whole, start, functools.partial(run, loop.step)),
                lambda: start,
            )
        rest = b.op("mod", length, loop.step)
        if is_ranged and loop.step > 1:

            def last_step(inner: _Position) -> _Values:
                return self._reduce(inside, self._enter(inner, loop, whole), values, body)

            longest = min(sizes[0], loop.step - 1)
            edge = functools.partial(self._any_edge, loop.axis, rest, longest, position, last_step)
            return b.branch(b.op("lt", 0, rest), edge, lambda: values)
        rests = sorted({covered % loop.step for covered in loop.lengths})
        return self._switch(rest, rests, lambda size: run(size, whole, values) if size else values)
