"""Emits affine expressions and guards, from the values that the coordinates have at one place."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from codegen.builder import Builder, index
from codegen.ir import Literal, Type, Value, Var
from tensor_ir.loops.affine import Affine, Atom, Quotient
from tensor_ir.loops.planned import STRIP, Bounds, Guard

# The IR divides only what is not negative. Adding so many divisors first makes any index so.
_BIAS = 2**58


@dataclass(frozen=True)
class Position:
    """A position holds the coordinates' values, and the loops whose trips are jammed together there."""

    b: Builder
    values: Mapping[int, Value] = field(default_factory=dict)
    jams: tuple[tuple[int, int], ...] = ()  # each loop's depth, and its number of copies

    def at(self, depth: int, value: Value) -> Position:
        """Gives the position inside one trip of a loop."""
        return replace(self, values={**self.values, depth: value, STRIP + depth: value})

    def jammed(self, depth: int, first: Value, copies: int) -> Position:
        return replace(self.at(depth, first), jams=(*self.jams, (depth, copies)))

    @property
    def copies(self) -> list[dict[Atom, Affine]]:
        """For each copy in order, what the jammed coordinates are."""
        offsets = itertools.product(*(range(count) for _, count in self.jams))
        return [
            {
                depth: Affine.of(STRIP + depth) + n
                for (depth, _), n in zip(self.jams, own, strict=True)
            }
            for own in offsets
        ]

    def value(self, affine: Affine) -> Value:
        """Emits an expression. Outer terms are added first, so that the builder can hoist their sum."""
        b = self.b
        terms = [b.op("mul", self._atom(atom), coefficient) for atom, coefficient in affine.terms]
        terms.sort(key=lambda term: term.depth if isinstance(term, Var) else -1)
        total: Value = index(affine.constant)
        for term in terms:
            total = b.op("add", total, term)
        return total

    def _atom(self, atom: Atom) -> Value:
        b = self.b
        if isinstance(atom, int):
            return self.values[atom]
        if not isinstance(atom, Quotient):
            return functools.reduce(
                functools.partial(b.op, atom.function), map(self.value, atom.operands)
            )
        bias = _BIAS // atom.divisor
        return b.op(
            "sub", b.op("div", self.value(atom.dividend + bias * atom.divisor), atom.divisor), bias
        )

    def test(self, guard: Guard) -> Value | None:
        """Emits a guard. None stands for true."""
        b = self.b
        tests = [
            self.test(p) if isinstance(p, Guard) else b.op("le", 0, self.value(p))
            for p in guard.parts
        ]
        if not guard.is_any:
            return b.all_of(tests)
        if None in tests or not tests:
            return None if tests else Literal(Type("bool"), False)
        return functools.reduce(functools.partial(b.op, "or"), filter(None, tests))


def guard_in(guard: Guard, copy: Mapping[Atom, Affine]) -> Guard:
    """Gives a guard as it is in one copy."""
    parts = (guard_in(p, copy) if isinstance(p, Guard) else p.replaced(copy) for p in guard.parts)
    return Guard(tuple(parts), guard.is_any)


def bounds_in(bounds: Bounds, copy: Mapping[Atom, Affine]) -> Bounds:
    return Bounds(
        bounds.first.replaced(copy), bounds.last.replaced(copy), guard_in(bounds.guard, copy)
    )
