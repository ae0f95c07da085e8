"""Turns a loop nest's schedule into a plan, or refuses it with the reason."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from tensor_ir.errors import ScheduleError
from tensor_ir.loops import partials, scanning
from tensor_ir.loops.affine import Affine, Atom
from tensor_ir.loops.kernel_calls import ProductPlanner
from tensor_ir.loops.legality import Pending
from tensor_ir.loops.plan import LoopPlan
from tensor_ir.loops.planned import (
    ALWAYS,
    KERNEL_SCRATCH,
    KERNEL_SIZES,
    NEVER,
    SUMS,
    Assignment,
    Bounds,
    Buffer,
    Guard,
    Scan,
    Step,
)
from tensor_ir.loops.polyhedra import SET_DIM, Set
from tensor_ir.loops.program import LoopNest
from tensor_ir.loops.reductions import Reduction
from tensor_ir.loops.scanning import Level
from tensor_ir.loops.storage import levels_of, storage_of
from tensor_ir.loops.structure import require_well_formed, widths_of
from tensor_ir.loops.tree import Kind, Loop, Node, Product
from tensor_ir.loops.values import Element, Index, Value, counters_in, with_leaves
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import Target


def plan_loops(nest: LoopNest, schedule: Schedule, target: Target) -> LoopPlan:
    """Plans a schedule, and raises ScheduleError if it is malformed or breaks a dependence."""
    if schedule.loops is None or schedule.stages or schedule.rewrites or schedule.pieces:
        raise ScheduleError("a schedule for plain loops has the field loops, and no stages")
    if schedule.threads > target.threads:
        raise ScheduleError(
            f"the schedule has {schedule.threads} threads, and the target {target.threads}"
        )
    require_well_formed(nest.body, schedule.loops)
    pending = Pending(nest.dependences(schedule.loops.is_exact))
    with nest.body.solver.bounded(ScheduleError):
        planner = _Planner(nest, schedule.loops.nests, target)
        steps = planner.body(schedule.loops.nests, _Place(pending, nest.body.solver.set(0)))
    return LoopPlan(nest, schedule, target, steps, planner.buffers)


@dataclass(frozen=True)
class _Place:
    """A place is what is known at one node of the tree."""

    pending: Pending
    context: Set  # the coordinates of the loops around it
    levels: tuple[Level, ...] = ()
    # For a statement that a product has taken tiles of, the test for those that are left.
    leftovers: Mapping[str, Guard] = field(default_factory=dict)
    # For an array that a parallel loop sums into, the partial results that stand in for it.
    partials: Mapping[str, partials.Partials] = field(default_factory=dict)


class _Planner:
    """Goes down the tree, checking each node and working out its bounds."""

    def __init__(self, nest: LoopNest, nests: Sequence[Node], target: Target) -> None:
        self._body, self._target = nest.body, target
        self._storage = {
            name: storage_of(array, self._body.statements, nests, self._width)
            for name, array in self._body.arrays.items()
        }
        self.buffers = {
            name: Buffer(storage.array.dtype, storage.stored.size, storage.is_private)
            for name, storage in self._storage.items()
            if storage.array.is_local
        }
        self._instances = dict(self._find_instances(nests, ()))
        self._shadows = {name: scanning.shadows(own) for name, own in self._instances.items()}

    def _find_instances(
        self, nodes: Sequence[Node], levels: tuple[Level, ...]
    ) -> Iterator[tuple[str, Set]]:
        for node in nodes:
            if isinstance(node, str):
                yield node, scanning.instances(self._body.named[node], levels)
            elif isinstance(node, Loop):
                band = levels_of(node, len(levels))
                yield from self._find_instances(band[-1].loop.body, (*levels, *band))

    def _width(self, loop: Loop) -> int:
        return max([loop.unroll, *widths_of(loop, self._body, self._target)])

    def body(self, nodes: Sequence[Node], place: _Place) -> tuple[Step, ...]:
        place.pending.require_order(nodes)
        steps: list[Step] = []
        for node in nodes:
            if isinstance(node, Product):
                place = self._product(node, nodes, place, steps)
            elif isinstance(node, Loop):
                steps += self._band(node, replace(place, pending=place.pending.among(node.row_of)))
            else:
                steps.append(self._assignment(node, place))
        return tuple(steps)

    def _placed(self, value: Value, counters: Mapping[Atom, Affine], place: _Place) -> Value:
        """Gives a value in terms of coordinates and offsets."""

        def change(leaf: Index | Element) -> Value:
            if isinstance(leaf, Index):
                return Index(leaf.affine.replaced(counters))
            offset = self._storage[leaf.array].offset(
                tuple(x.replaced(counters) for x in leaf.subscripts)
            )
            own = place.partials.get(leaf.array)
            return own.element(offset) if own else Element(leaf.array, (offset,), leaf.dtype)

        return with_leaves(value, change)

    def _assignment(self, name: str, place: _Place) -> Assignment:
        statement = self._body.named[name]
        counters = scanning.solved_counters(statement, place.levels)
        guard = scanning.guard_for(self._instances[name], place.context)
        return Assignment(
            cast(Element, self._placed(statement.target, counters, place)),
            self._placed(statement.value, counters, place),
            guard & place.leftovers.get(name, ALWAYS),
            statement=statement,
            counters=counters,
        )

    def _product(
        self, product: Product, nodes: Sequence[Node], place: _Place, steps: list[Step]
    ) -> _Place:
        """Adds a product's calls to the steps, and gives the place for the nodes after it."""
        name, against = product.statement, place.pending.against_product(nodes, product)
        planner = ProductPlanner(self._body.named[name], place.levels, against, place.context)
        left, placing = (
            place.leftovers.get(name, ALWAYS),
            functools.partial(self._placed, place=place),
        )
        for call in planner.calls(product.kernel, self._target, left, placing):
            dtype = call.kernel.graph.dtype
            self._reserve(f"{SUMS}{dtype}", dtype, math.prod(planner.sides[:2]))
            self._reserve(KERNEL_SCRATCH, "int8", call.kernel.scratch_bytes)
            self._reserve(KERNEL_SIZES, "int64", len(call.dims))
            steps.append(call)
        return replace(place, leftovers={**place.leftovers, name: left & planner.impure})

    def _reserve(self, name: str, dtype: str, size: int) -> None:
        most = max(size, self.buffers[name].size if name in self.buffers else 1)
        self.buffers[name] = Buffer(dtype, most, is_private=True)

    def _band(self, loop: Loop, place: _Place) -> list[Step]:
        """Plans a loop, with those that its threads share out along with it."""
        depth = len(place.levels)
        band = levels_of(loop, depth)
        loops = [level.loop for level in band]
        summed = partials.summed_arrays(self._body, loops, place.pending)
        pending = functools.reduce(Pending.inside, loops, place.pending)
        entry, leftovers = self._entry_guard(list(loop.row_of), place)
        bounds, boxes, context = self._bounds(loops, place)
        bounds[0] = boxes[0] = bounds[0]._replace(guard=entry & bounds[0].guard)
        own = self._partials(summed, depth, context)
        inner = _Place(
            pending, context, (*place.levels, *band), leftovers, {**place.partials, **own}
        )
        body = (
            *(partial.clearing() for partial in own.values()),
            *self.body(loops[-1].body, inner),
        )
        if entry == NEVER:  # it has been checked all the same
            return []
        if loop.kind is Kind.VECTOR:
            return [self._vector_scan(loop, bounds[0], body, place.pending, inner)]
        shared = {Kind.PARALLEL: {0: boxes}, Kind.WAVEFRONT: {1: bounds[1:]}}.get(loop.kind, {})
        for number in reversed(range(len(band))):
            (label, note), box = self._named(loops, number), tuple(shared.get(number, ()))
            body = (Scan(depth + number, label, bounds[number], body, loop.unroll, (), box, note),)
        return [*body, *(partial.gathering(bounds[0]) for partial in own.values())]

    def _bounds(
        self, loops: Sequence[Loop], place: _Place
    ) -> tuple[list[Bounds], list[Bounds], Set]:
        """Gives each loop's bounds, its range whatever the band's others do, and the context inside all."""
        depth, context, bounds, boxes = len(place.levels), place.context, [], []
        for number, loop in enumerate(loops):
            hull = scanning.hull(self._shadows[name][depth + number + 1] for name in loop.row_of)
            bounds.append(scanning.bounds_in(hull, context))
            alone = hull.remove_dims(SET_DIM, depth, number)
            boxes.append(scanning.bounds_in(alone, place.context) if number else bounds[0])
            context = context.add_dims(SET_DIM, 1).intersect(hull)
        return bounds, boxes, context

    def _entry_guard(
        self, names: Sequence[str], place: _Place
    ) -> tuple[Guard, Mapping[str, Guard]]:
        """Gives a test that skips a loop if products have left it nothing, and what it leaves to test."""
        left = [place.leftovers.get(name, ALWAYS) for name in names]
        if len(set(left)) == 1:
            return left[0], {}
        shadows = (self._shadows[name][len(place.levels)] for name in names)
        reached = (scanning.guard_for(shadow, place.context) for shadow in shadows)
        cases = tuple(a & b for a, b in zip(left, reached, strict=True))
        return Guard(cases, is_any=True), place.leftovers

    def _partials(
        self, summed: Mapping[str, str], depth: int, context: Set
    ) -> dict[str, partials.Partials]:
        if not summed or context.is_empty():
            return {}
        trips = self._body.solver.range(context, Affine.of(depth))
        found = {
            name: partials.Partials(self._storage[name], kind, depth, trips, self._target)
            for name, kind in summed.items()
        }
        for own in found.values():
            known = self.buffers.get(own.name, own.buffer)
            self.buffers[own.name] = max(known, own.buffer, key=lambda buffer: buffer.size)
        return found

    def _vector_scan(
        self, loop: Loop, bounds: Bounds, body: tuple[Step, ...], pending: Pending, inner: _Place
    ) -> Scan:
        """Plans a vector loop. It stays scalar if its lanes would differ in what they do."""
        depth, (label, note) = len(inner.levels) - 1, self._named([loop], 0)
        summing, steps = pending.summing(loop.row_of), []
        for step in cast("tuple[Assignment, ...]", body):
            is_sum = step.statement in summing
            if depth in step.guard.counters or (is_sum and depth in counters_in(step.target)):
                return Scan(depth, label, bounds, body, note=note)
            steps.append(self._accumulating(step, inner) if is_sum else step)
        widths = widths_of(loop, self._body, self._target)
        return Scan(depth, label, bounds, tuple(steps), widths=widths, note=note)

    def _accumulating(self, step: Assignment, place: _Place) -> Assignment:
        assert step.statement and step.statement.reduction and step.counters is not None
        kind, term = step.statement.reduction
        return replace(step, accumulated=Reduction(kind, self._placed(term, step.counters, place)))

    def _named(self, band: Sequence[Loop], number: int) -> tuple[str, str]:
        """Gives a label for one of a band's coordinates, and says what it walks."""
        if band[0].kind is Kind.WAVEFRONT:
            (label, first), (other, second) = (self._walked(loop) for loop in band)
            diagonal = (
                "diagonal",
                f"a wavefront: {label} + {other}{f', with {second}' if second else ''}",
            )
            return (label, first) if number else diagonal
        return self._walked(band[number])

    def _walked(self, loop: Loop) -> tuple[str, str]:
        statement = max((self._body.named[name] for name in loop.row_of), key=lambda s: s.depth)
        row, labels = loop.row_of[statement.name].affine, [own.label for own in statement.loops]
        label = labels[max(row.counters)] if row.terms else "once"
        if loop.step > 1:
            return f"{label}_tile", f"tiles of {loop.step} along {row.text(labels)}"
        return label, f"skewed: {row.text(labels)}" if len(row.terms) > 1 else ""
