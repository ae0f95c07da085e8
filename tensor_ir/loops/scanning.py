"""Works out loop bounds, by projecting each statement's instances onto the outer coordinates."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensor_ir.errors import ScheduleError
from tensor_ir.loops.affine import Affine, Atom
from tensor_ir.loops.planned import NEVER, STRIP, Bounds, Guard
from tensor_ir.loops.polyhedra import SET_DIM, Set, constraints_of
from tensor_ir.loops.statements import Statement
from tensor_ir.loops.tree import Loop

_UNSOLVED = 2 * STRIP  # counters are numbered from here while they stand beside coordinates


class Level(NamedTuple):
    """A level is a loop of the schedule, with its trip in terms of the coordinates."""

    loop: Loop
    trip: Affine


def solved_counters(
    statement: Statement, levels: Sequence[Level], free: Sequence[int] = ()
) -> dict[Atom, Affine]:
    """Gives each counter by the coordinates. Those that are `free` become the next coordinates."""
    known: dict[Atom, Affine] = {c: Affine.of(_UNSOLVED + c) for c in range(statement.depth)}
    known |= {counter: Affine.of(len(levels) + n) for n, counter in enumerate(free)}
    for loop, trip in levels:
        gap = loop.row_of[statement.name].affine.replaced(known) - trip
        for atom, coefficient in gap.terms if loop.step == 1 else ():
            if isinstance(atom, int) and atom >= _UNSOLVED and abs(coefficient) == 1:
                value = Affine.of(atom) - gap * coefficient
                known = {counter: own.replaced({atom: value}) for counter, own in known.items()}
                break
    if any(counter >= _UNSOLVED for value in known.values() for counter in value.counters):
        raise ScheduleError(
            f"the loops with a step of 1 around {statement} do not fix its {statement.depth} counter(s)"
        )
    return known


def on_trips(name: str, levels: Sequence[Level], counters: dict[Atom, Affine]) -> list[Affine]:
    """Gives the constraints that put a statement's instance on the present trip of every level."""
    found = []
    for loop, trip in levels:
        within = loop.row_of[name].affine.replaced(counters) - trip * loop.step
        found += [within, -within + (loop.step - 1)]
    return [constraint for constraint in found if constraint.terms or constraint.constant < 0]


def instances(statement: Statement, levels: Sequence[Level], free: Sequence[int] = ()) -> Set:
    """Gives the coordinates at which a statement runs."""
    counters = solved_counters(statement, levels, free)
    domain = [constraint.replaced(counters) for constraint in statement.domain]
    return statement.solver.set(
        len(levels) + len(free), domain + on_trips(statement.name, levels, counters)
    )


def shadows(points: Set) -> list[Set]:
    """Gives, for each number of outer coordinates, a polyhedron around their values at the points."""
    found = [points.remove_divs()]
    for depth in reversed(range(points.dim(SET_DIM))):
        found.append(found[-1].remove_dims(SET_DIM, depth, 1).remove_redundancies())
    return found[::-1]


def hull(parts: Iterable[Set]) -> Set:
    """Gives one polyhedron around all the parts."""
    first, *others = parts
    for other in others:
        first = first.union(other)
    return first.coalesce().simple_hull().remove_divs().to_set()


def bounds_in(polyhedron: Set, context: Set) -> Bounds:
    """Gives the bounds of a polyhedron's last coordinate. `context` is what is known of the others."""
    last = context.dim(SET_DIM)
    for form in (polyhedron.gist(context.add_dims(SET_DIM, 1)), polyhedron):
        parts = form.get_basic_sets()
        if not parts or form.is_empty():
            return Bounds(Affine(), Affine(), NEVER)
        constraints = constraints_of(parts[0])
        if not any(constraint.slope(last) is None for constraint in constraints):
            break
    lower, upper, guard = [], [], []
    for constraint in constraints:
        slope = constraint.slope(last) or 0
        rest = constraint - Affine.of(last) * slope
        if slope > 0:
            lower.append(-(rest // slope))
        elif slope < 0:
            upper.append(rest // -slope)
        else:
            guard.append(rest)
    return Bounds(Affine.extreme("max", lower), Affine.extreme("min", upper), Guard(tuple(guard)))


def guard_for(points: Set, context: Set) -> Guard:
    """Gives the test for being one of the points, where the context is known to hold."""
    parts = points.gist(context).compute_divs().coalesce().get_basic_sets()
    cases = tuple(Guard(constraints_of(part)) for part in parts if not part.is_empty())
    return cases[0] if len(cases) == 1 else Guard(cases, is_any=True)
