"""What the reader knows at one place in a function, and the statements that it has made so far.

Each scalar variable lives in an array of its own with no subscripts. A read of it is replaced by the
value that was assigned wherever that still holds, so most temporaries end up unused. That is also how
`n = A.shape[0]` or `k = i + 1` can serve in a bound or a subscript.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from tensor_ir import limits
from tensor_ir.loops.affine import Affine, Quotient
from tensor_ir.loops.polyhedra import SET_DIM, Set, Solver, pieces
from tensor_ir.loops.statements import Array, NotAffineError, SourceLoop, Statement
from tensor_ir.loops.values import Apply, Element, Value, elements, walk

_MOST_SUBSTITUTED_NODES = 250  # a larger value stays in its variable


class CasesError(Exception):
    """A condition holds for only some instances, so the statement must be read once for each case."""

    def __init__(self, condition: Set) -> None:
        self.condition = condition


class View(NamedTuple):
    """A view is an array, or the part of it that some first subscripts select."""

    array: Array
    subscripts: tuple[Affine, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[len(self.subscripts) :]


class Scalar(NamedTuple):
    """A scalar variable has a `home`, which with its present dtype names the array that holds it."""

    home: str
    dtype: str

    @property
    def element(self) -> Element:
        return Element(f"{self.home}:{self.dtype}", (), self.dtype)


Binding: TypeAlias = View | Scalar


class _Definition(NamedTuple):
    """A definition is what a scalar is known to equal for some instances."""

    domain: Set
    value: Value
    depth: int
    arrays: frozenset[str]  # that the value reads


@dataclass
class Scope:
    """A scope changes as the reader goes through a function. All its sets have every possible counter."""

    solver: Solver
    domain: Set  # the counters for which the present place is reached
    loops: tuple[SourceLoop, ...] = ()
    line: int = 0
    predicate: Scalar | None = None  # under an `if` on data, whether this arm is the one taken
    bindings: dict[str, Binding] = field(default_factory=dict)
    homes: dict[str, str] = field(default_factory=dict)  # for names not yet bound, if not the name
    arrays: dict[str, Array] = field(default_factory=dict)
    statements: list[Statement] = field(default_factory=list)
    _definitions: dict[str, tuple[_Definition, ...]] = field(default_factory=dict)
    _numbers: itertools.count[int] = field(default_factory=itertools.count)

    def refusal(self, reason: str) -> NotAffineError:
        return NotAffineError(reason, self.line)

    def next_position(self) -> int:
        return next(self._numbers)

    def fresh_name(self, label: str) -> str:
        return f"{label}#{self.next_position()}"

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function that undoes all that happens from now on."""
        saved = replace(self, bindings=dict(self.bindings), _definitions=dict(self._definitions))
        count, homes = len(self.statements), dict(self.homes)

        def undo() -> None:
            del self.statements[count:]
            self.homes = dict(homes)
            self.domain, self.loops, self.predicate = saved.domain, saved.loops, saved.predicate
            self.bindings, self._definitions = dict(saved.bindings), dict(saved._definitions)

        return undo

    # Conditions on the counters.

    def at_least_zero(self, *values: Affine) -> Set:
        return self.solver.set(limits.LOOP_DEPTH, values)

    def decide(self, condition: Set) -> bool:
        """Tells whether a condition holds here, or raises CasesError if that differs between instances."""
        if self.domain.is_subset(condition):
            return True
        if self.domain.is_disjoint(condition):
            return False
        raise CasesError(condition)

    def range_of(self, value: Affine) -> tuple[int, int]:
        return self.solver.range(self.domain, value) if value.terms else (value.constant,) * 2

    # Statements and scalars.

    def write(self, target: Element, value: Value) -> None:
        """Adds the statement `target = value`, once for each convex piece of the domain."""
        depth = len(self.loops)
        own = self.domain.project_out(SET_DIM, depth, limits.LOOP_DEPTH - depth)
        position = self.next_position()
        subscripts = [x for element in (target, *elements(value)) for x in element.subscripts]
        for piece in pieces(own):
            atoms = {atom for affine in (*piece, *subscripts) for atom in affine.atoms()}
            if sum(isinstance(atom, Quotient) for atom in atoms) > limits.STATEMENT_QUOTIENTS:
                raise self.refusal(
                    f"its bounds and indices have more than {limits.STATEMENT_QUOTIENTS} quotients"
                )
            self.statements.append(
                Statement("", self.line, self.loops, position, piece, target, value, self.solver)
            )
        self.forget(reading=[target.array])

    def assign(self, scalar: Scalar, value: Value) -> None:
        """Stores a value of the scalar's own dtype in it."""
        name, label = scalar.element.array, scalar.home.partition("#")[0]
        self.arrays.setdefault(name, Array(name, (), scalar.dtype, label))
        self.write(scalar.element, value)
        elsewhere = (
            known._replace(domain=known.domain.subtract(self.domain))
            for known in self._definitions.get(name, ())
            if known.depth == len(self.loops)
        )
        definitions = [known for known in elsewhere if not known.domain.is_empty()]
        read = frozenset(element.array for element in elements(value))
        if name not in read and sum(1 for _ in walk(value)) <= _MOST_SUBSTITUTED_NODES:
            definitions.append(_Definition(self.domain, value, len(self.loops), read))
        self._definitions[name] = tuple(definitions)

    def value_of(self, scalar: Scalar) -> Value:
        """Gives what a scalar equals. Arithmetic is not moved into an inner loop, to be repeated there."""
        for known in self._definitions.get(scalar.element.array, ()):
            is_worthwhile = known.depth == len(self.loops) or not isinstance(known.value, Apply)
            if is_worthwhile and self.decide(known.domain):
                return known.value
        return scalar.element

    def forget(self, *, of: Collection[str] = (), reading: Collection[str] = ()) -> None:
        """Drops the definitions `of` these arrays, those `reading` these, and those of loops that ended."""
        self._definitions = {
            name: tuple(
                d for d in own if d.depth <= len(self.loops) and d.arrays.isdisjoint(reading)
            )
            for name, own in self._definitions.items()
            if name not in of
        }
