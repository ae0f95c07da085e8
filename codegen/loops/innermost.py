"""Emits statements, and the innermost loops around them: wide vectors, then single ones, then scalars."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias, cast

from codegen import ir
from codegen.loops.coordinates import Position, guard_in
from codegen.loops.values import Evaluator, Lanes
from codegen.lowering.shuffles import across_lanes
from tensor_ir.loops.affine import Affine, Atom
from tensor_ir.loops.planned import ALWAYS, STRIP, Assignment, Guard, Scan
from tensor_ir.loops.reductions import combined, identity
from tensor_ir.loops.values import (
    Apply,
    Element,
    Number,
    Value,
    counters_in,
    elements,
    substituted,
)

Values: TypeAlias = Sequence[ir.Value]


def repeat(
    position: Position,
    trips: ir.Value,
    body: Callable[[ir.Value, Values], Values],
    initial: Values = (),
) -> Values:
    """Emits a loop whose number of trips may be 0 or less."""
    b = position.b
    return b.branch(b.op("lt", 0, trips), lambda: b.loop(trips, initial, body), lambda: initial)


class Statements:
    """Emits the assignments of one plan."""

    def __init__(self, buffers: Mapping[str, ir.BufferRef], is_exact: bool) -> None:
        self._buffers, self._is_exact = buffers, is_exact

    def evaluator(self, position: Position) -> Evaluator:
        return Evaluator(position, self._buffers, self._is_exact)

    def once(self, steps: Sequence[Assignment], position: Position) -> None:
        """Emits assignments that stand in no loop of their own."""
        self._trip(_all_copies(steps, position), position, Lanes(), {}, ())

    def loop(self, scan: Scan, position: Position, first: ir.Value, last: ir.Value) -> None:
        """Emits a scan of assignments from `first` to `last`, which is at least one trip.

        Guards that no trip changes are tested once. Where they all hold, a version without them runs.
        """
        steps = _all_copies(cast("Sequence[Assignment]", scan.body), position)
        steady = [
            s.guard for s in steps if s.guard != ALWAYS and scan.depth not in s.guard.counters
        ]
        bare = [replace(step, guard=ALWAYS) if step.guard in steady else step for step in steps]
        stages = functools.partial(self._stages, scan.depth, position, first, last)
        position.b.branch(
            position.test(functools.reduce(Guard.__and__, steady, ALWAYS)),
            lambda: stages(bare, scan.widths),
            lambda: stages(steps, scan.widths[-1:]),
        )

    def _stages(
        self,
        depth: int,
        position: Position,
        first: ir.Value,
        last: ir.Value,
        steps: list[Assignment],
        widths: Sequence[int],
    ) -> Values:
        b, hoisted = position.b, self._hoisted(steps, depth, position)
        for width in (*widths, 1):
            trips = b.op("div", b.op("add", b.op("sub", last, first), 1), width)
            stage = functools.partial(
                self._stage, steps, position, Lanes(depth, width), hoisted, first, trips
            )
            b.branch(b.op("lt", 0, trips), stage)
            first = b.op("add", first, b.op("mul", trips, width))
        return ()

    def _stage(
        self,
        steps: list[Assignment],
        position: Position,
        lanes: Lanes,
        hoisted: Mapping[Value, ir.Value],
        first: ir.Value,
        trips: ir.Value,
    ) -> Values:
        """Emits the trips of one width, and then adds their accumulators to the targets."""
        b, summing = (
            position.b,
            [(step, step.accumulated.kind) for step in steps if step.accumulated],
        )
        nothing = (identity(kind, step.target.dtype) for step, kind in summing)
        initial = [ir.Literal(ir.Type(own.dtype, lanes.width), own.value) for own in nothing]

        def trip(counter: ir.Value, totals: Values) -> Values:
            inner = position.at(lanes.depth, b.op("add", first, b.op("mul", counter, lanes.width)))
            return self._trip(steps, inner, lanes, hoisted, totals)

        for (step, kind), total in zip(summing, b.loop(trips, initial, trip), strict=True):
            fold = functools.partial(self._folded, position, kind, step.target.dtype)
            sum_of_lanes = across_lanes(b, total, fold)

            def add(
                step: Assignment = step,
                fold: Callable[..., ir.Value] = fold,
                term: ir.Value = sum_of_lanes,
            ) -> Values:
                evaluator = self.evaluator(position)
                evaluator.store(step.target, fold(evaluator.value(step.target), term))
                evaluator.flush()
                return ()

            b.branch(position.test(step.guard), add)
        return ()

    def _folded(
        self, position: Position, kind: str, dtype: str, total: ir.Value, term: ir.Value
    ) -> ir.Value:
        known: dict[Value, ir.Value] = {_total(dtype): total, _total(dtype, "term"): term}
        return Evaluator(position, self._buffers, True, hoisted=known).value(combined(kind, *known))

    def _trip(
        self,
        steps: Sequence[Assignment],
        position: Position,
        lanes: Lanes,
        hoisted: Mapping[Value, ir.Value],
        totals: Values,
    ) -> Values:
        """Emits one trip, and gives the accumulators after it."""
        known, before, after = dict(hoisted), iter(totals), list[ir.Value]()
        evaluator = Evaluator(position, self._buffers, self._is_exact, lanes, known)

        def run(step: Assignment, total: Values) -> Values:
            if not step.accumulated:
                evaluator.store(step.target, evaluator.value(step.value))
                return ()
            known[so_far := _total(step.target.dtype)] = total[0]
            return [evaluator.value(combined(step.accumulated.kind, so_far, step.accumulated.term))]

        def guarded(step: Assignment, total: Values) -> Values:
            results = run(step, total)
            evaluator.flush()
            return results

        for step in steps:
            total = [next(before)] if step.accumulated else []
            if step.guard == ALWAYS:
                after += run(step, total)
            else:
                evaluator.flush()
                taken, skipped = (
                    functools.partial(guarded, step, total),
                    total.copy,
                )
                after += position.b.branch(position.test(step.guard), taken, skipped)
        evaluator.flush()
        return after

    def _hoisted(
        self, steps: Sequence[Assignment], depth: int, position: Position
    ) -> dict[Value, ir.Value]:
        """Emits, ahead of a loop, the largest values that none of its trips can change."""
        written, own = {step.target.array for step in steps}, {depth, STRIP + depth}

        def invariant(value: Value) -> Iterator[Value]:
            if own.isdisjoint(counters_in(value)) and written.isdisjoint(
                e.array for e in elements(value)
            ):
                yield from () if isinstance(value, Number) else [value]
            elif isinstance(value, Apply):
                for operand in value.operands:
                    yield from invariant(operand)

        evaluator = self.evaluator(position)
        values = (
            s.accumulated.term if s.accumulated else s.value for s in steps if s.guard == ALWAYS
        )
        return {
            part: evaluator.value(part, is_sensitive=True) for v in values for part in invariant(v)
        }


def _total(dtype: str, role: str = "total") -> Element:
    """Gives a stand-in for a value that is already in a register."""
    return Element(f"{role}#", (), dtype)


def _all_copies(steps: Sequence[Assignment], position: Position) -> list[Assignment]:
    """Gives all the assignments for the first of the jammed copies, then all for the second, and so on."""
    return [_in_copy(step, copy) for copy in position.copies for step in steps]


def _in_copy(step: Assignment, copy: Mapping[Atom, Affine]) -> Assignment:
    if not copy:
        return step
    own = step.accumulated
    return replace(
        step,
        target=cast(Element, substituted(step.target, copy)),
        value=step.value if own else substituted(step.value, copy),
        guard=guard_in(step.guard, copy),
        accumulated=own and own._replace(term=substituted(own.term, copy)),
    )
