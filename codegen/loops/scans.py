"""Emits a plan's loops: serial ones, parallel ones, those that are unrolled and jammed, and kernel calls.

Where jammed copies differ in the bounds of an inner loop, as in a triangle, each runs alone up to the
range that they share, then all run together, and then each finishes alone.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from codegen import ir
from codegen.builder import Builder, index
from codegen.loops.coordinates import Position, bounds_in
from codegen.loops.innermost import Statements, Values, repeat
from codegen.lowering.conversions import in_memory
from codegen.lowering.nests import hardware_of, lower
from tensor_ir.loops.affine import constant
from tensor_ir.loops.plan import OUTER_COORDINATES, LoopPlan
from tensor_ir.loops.planned import (
    KERNEL_SCRATCH,
    KERNEL_SIZES,
    SUMS,
    Assignment,
    Bounds,
    KernelCall,
    Scan,
    Step,
)
from tensor_ir.plan.nest import Plan


def lower_loops(plan: LoopPlan) -> ir.Module:
    """Gives the loop IR of a plan. Its table has the inputs, the outputs, an unused slot and the scratch."""
    builder, buffers = Builder(hardware_of(plan.target)), _references(plan)
    lowering = _Lowering(plan, builder, buffers)
    lowering.steps(plan.steps, Position(builder))
    theirs = (buffer for module in lowering.kernels.values() for buffer in module.buffers)
    return ir.Module(
        tuple(dict.fromkeys([*buffers.values(), *theirs])), ir.Block([]), builder.finish()
    )


def _references(plan: LoopPlan) -> dict[str, ir.BufferRef]:
    tensors, memory = plan.nest.inputs + plan.nest.outputs, plan.memory
    # A buffer's name is printed in comments, so the source's own names stay out of it.
    found = {
        t.name: ir.BufferRef(f"tensor{n}", in_memory(t.dtype), n) for n, t in enumerate(tensors)
    }
    for number, (name, buffer) in enumerate(plan.buffers.items()):
        start, per_thread = (
            (memory.shared_bytes, memory.local_bytes) if buffer.is_private else (0, 0)
        )
        found[name] = ir.BufferRef(
            f"local{number}",
            in_memory(buffer.dtype),
            len(tensors) + 1,
            start + memory.offsets[name],
            per_thread,
        )
    return found


class _Lowering:
    """Emits the steps of one plan. `kernels` collects the modules of its products."""

    def __init__(
        self, plan: LoopPlan, builder: Builder, buffers: Mapping[str, ir.BufferRef]
    ) -> None:
        self._b, self._buffers, self._threads = builder, buffers, plan.schedule.threads
        self._statements = Statements(buffers, plan.is_exact)
        self.kernels: dict[Plan, ir.Module] = {}

    def steps(self, steps: Sequence[Step], position: Position) -> Values:
        for are_assignments, run in itertools.groupby(steps, lambda s: isinstance(s, Assignment)):
            own = list(run)
            if are_assignments:
                self._statements.once([s for s in own if isinstance(s, Assignment)], position)
            for step in own:
                if isinstance(step, KernelCall):
                    self._b.branch(
                        position.test(step.guard), functools.partial(self._call, step, position)
                    )
                elif isinstance(step, Scan) and step.shared:
                    self._b.branch(
                        position.test(step.bounds.guard),
                        functools.partial(self._fork, step, position),
                    )
                elif isinstance(step, Scan):
                    self._scan(step, position)
        return ()

    def _scan(self, scan: Scan, position: Position) -> None:
        b, each = self._b, [bounds_in(scan.bounds, copy) for copy in position.copies]
        firsts, lasts, guards = (list(dict.fromkeys(own)) for own in zip(*each, strict=True))
        first = functools.reduce(functools.partial(b.op, "max"), map(position.value, firsts))
        last = functools.reduce(functools.partial(b.op, "min"), map(position.value, lasts))
        is_reached, before = b.all_of([*map(position.test, guards)]), b.op("sub", first, 1)

        def alone(
            clip: Callable[[ir.Value, ir.Value], tuple[ir.Value, ir.Value]], own: Position
        ) -> None:
            ends = clip(own.value(scan.bounds.first), own.value(scan.bounds.last))
            self._range(scan, own, *ends, own.test(scan.bounds.guard))

        if len(firsts) > 1:
            self._each_copy(
                position, functools.partial(alone, lambda a, z: (a, b.op("min", z, before)))
            )
        self._range(scan, position, first, last, is_reached)
        if len(lasts) > 1 or len(guards) > 1:
            done = b.op("max", last, before)
            rest = b.op("add", b.op("select", is_reached, done, before) if is_reached else done, 1)
            self._each_copy(
                position, functools.partial(alone, lambda a, z: (b.op("max", a, rest), z))
            )

    def _each_copy(self, position: Position, emit: Callable[[Position], None]) -> Values:
        """Emits loops that run the jammed copies one at a time."""
        if not position.jams:
            emit(position)
            return ()
        (depth, count), *others = position.jams

        def one(counter: ir.Value, _: Values) -> Values:
            values = {**position.values, depth: self._b.op("add", position.values[depth], counter)}
            return self._each_copy(replace(position, values=values, jams=tuple(others)), emit)

        return self._b.loop(index(count), (), one)

    def _range(
        self,
        scan: Scan,
        position: Position,
        first: ir.Value,
        last: ir.Value,
        guard: ir.Value | None,
    ) -> None:
        """Emits a scan's trips from `first` to `last`, if there are any and the guard holds."""
        b = self._b

        def strips(start: ir.Value, size: int) -> ir.Value:
            def strip(counter: ir.Value, _: Values) -> Values:
                own = b.op("add", start, b.op("mul", counter, size))
                inner = (
                    position.jammed(scan.depth, own, size)
                    if size > 1
                    else position.at(scan.depth, own)
                )
                return self.steps(scan.body, inner)

            count = b.op("div", b.op("add", b.op("sub", last, start), 1), size)
            repeat(position, count, strip)
            return b.op("add", start, b.op("mul", count, size))

        def run() -> Values:
            if scan.unroll == 1 and all(isinstance(step, Assignment) for step in scan.body):
                self._statements.loop(scan, position, first, last)
            else:
                strips(strips(first, scan.unroll) if scan.unroll > 1 else first, 1)
            return ()

        b.branch(b.all_of([guard, b.op("le", first, last)]), run)

    def _trips(self, bounds: Bounds, position: Position) -> ir.Value:
        return self._b.op("max", position.value(bounds.last - bounds.first + 1), 0)

    def _fork(self, scan: Scan, position: Position) -> Values:
        """Emits a parallel loop with a task for each point of the box around its shared scans."""
        b, outer = self._b, self._buffers[OUTER_COORDINATES]
        for depth in range(scan.depth):
            b.store(ir.Address(outer, index(depth)), position.values[depth])

        def task(number: ir.Value) -> Values:
            inner = Position(b)
            for depth in range(scan.depth):
                inner = inner.at(depth, b.load(ir.Address(outer, index(depth)), 1))
            for place, bounds in reversed(list(enumerate(scan.shared))):
                trips = self._trips(bounds, inner)
                digit = b.op("mod", number, trips) if place else number
                inner = inner.at(scan.depth + place, b.op("add", inner.value(bounds.first), digit))
                number = b.op("div", number, trips) if place else number
            own, tests = scan, list[ir.Value | None]()
            for _ in scan.shared[1:]:
                (own,) = (step for step in own.body if isinstance(step, Scan))
                (first, last, guard), value = own.bounds, inner.values[own.depth]
                tests += [
                    inner.test(guard),
                    b.op("le", inner.value(first), value),
                    b.op("le", value, inner.value(last)),
                ]
            return b.branch(b.all_of(tests), lambda: self.steps(own.body, inner))

        counts = (self._trips(bounds, position) for bounds in scan.shared)
        b.fork(functools.reduce(functools.partial(b.op, "mul"), counts), self._threads, task)
        return ()

    def _call(self, call: KernelCall, position: Position) -> Values:
        b, corner = self._b, position
        sides = [self._trips(bounds, position) for bounds in call.box]
        for number, bounds in enumerate(call.box):
            corner = corner.at(call.depth + number, position.value(bounds.first))

        def add_row(counter: ir.Value, _: Values) -> Values:
            start = b.op("sub", b.op("mul", counter, sides[1]), corner.values[call.depth + 1])
            row = position.at(call.depth, b.op("add", corner.values[call.depth], counter))
            return self.steps([call.adding], row.at(call.depth + 2, start))

        def run() -> Values:
            address = self._statements.evaluator(corner).address
            sizes = [address(KERNEL_SIZES, constant(number)) for number in range(len(call.dims))]
            for size, side in zip(sizes, call.dims, strict=True):
                b.store(size, sides[side])
            sums, scratch = (
                address(n, constant(0)) for n in (SUMS + call.kernel.graph.dtype, KERNEL_SCRATCH)
            )
            if call.kernel not in self.kernels:
                self.kernels[call.kernel] = lower(call.kernel)
            table = (
                *(address(*operand) for operand in call.operands),
                sums,
                *sizes,
                scratch,
                scratch,
            )
            b.mark(ir.Call(self.kernels[call.kernel].run, table))
            return b.loop(sides[0], (), add_row)

        return b.branch(b.all_of([b.op("lt", 0, side) for side in sides]), run)
