"""The bridge to isl, the library that decides questions about sets of integer points.

A polyhedron is given here as its constraints: affine expressions that are all at least 0 inside it.
"""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import islpy as isl

from tensor_ir import limits
from tensor_ir.errors import InputError
from tensor_ir.loops.affine import Affine, constant

Constraints: TypeAlias = tuple[Affine, ...]
Set: TypeAlias = Any  # of isl, which has no usable annotations
Map: TypeAlias = Any

SET_DIM, IN_DIM = isl.dim_type.set, isl.dim_type.in_
_MOST_DIMENSIONS = 2 * (limits.LOOP_DEPTH + limits.SCHEDULED_DEPTH)
_HARD_QUESTION_S, _MOST_HARD_SECONDS = 0.02, 2.0  # a usual question takes a hundredth of the first
_NAMES = [f"x{number}" for number in range(_MOST_DIMENSIONS)]


class Solver:
    """A solver makes isl's objects for one nest, and limits the work that isl does on them."""

    def __init__(self) -> None:
        self._context = isl.Context()
        self._context.set_max_operations(limits.ANALYSIS_OPERATIONS)
        self._functions: dict[tuple[int, Affine], Any] = {}
        self._deadline, self._hard_s = math.inf, 0.0

    @contextmanager
    def bounded(self, error: type[InputError]) -> Iterator[None]:
        """Gives a block a fresh allowance of work, and raises `error` if that runs out.

        isl's steps get dearer as its numbers grow, so the block's processor time is limited too.
        """
        self._context.reset_operations()
        self._deadline = time.thread_time() + limits.ANALYSIS_SECONDS
        try:
            yield
        except (isl.Error, TimeoutError) as problem:
            if isinstance(problem, isl.Error) and not self._is_exhausted():
                raise
            raise error(
                f"analysing these loops takes more than the limit of {limits.ANALYSIS_OPERATIONS:,} steps or "
                f"{limits.ANALYSIS_SECONDS} s; split the function, or simplify its bounds and indices"
            ) from None
        finally:
            self._context.reset_operations()
            self._deadline = math.inf

    @property
    def is_strained(self) -> bool:
        """Whether its questions have proved so hard that a search should ask no new ones."""
        return self._hard_s > _MOST_HARD_SECONDS

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise TimeoutError

    def _is_exhausted(self) -> bool:
        """Tries a trivial step, since isl may report running out of steps as any other error."""
        try:
            isl.Set.read_from_str(self._context, "{ [x] }")
        except isl.Error:
            return True
        return False

    def set(self, dimensions: int, constraints: Iterable[Affine] = ()) -> Set:
        """Makes the set of the points at which every constraint is at least 0."""
        self._check_time()
        text = f"{{ [{', '.join(_NAMES[:dimensions])}] : {_conjunction(constraints)} }}"
        return isl.Set.read_from_str(self._context, text)

    def map(self, dimensions: int, outputs: Iterable[Affine], constraints: Constraints = ()) -> Map:
        """Makes the function that gives `outputs` at the points that meet the constraints."""
        point, image = ", ".join(_NAMES[:dimensions]), ", ".join(map(_text, outputs))
        text = f"{{ [{point}] -> [{image}] : {_conjunction(constraints)} }}"
        return isl.Map.read_from_str(self._context, text)

    def least(self, points: Set, value: Affine) -> float:
        """Gives the least value at any of the points, which is infinite if there is none."""
        self._check_time()
        started = time.thread_time()
        key = (points.dim(SET_DIM), Affine(value.terms))
        if any(not isinstance(atom, int) for atom, _ in value.terms):
            found = points.apply(self.map(key[0], [key[1]])).dim_min_val(0)
        else:
            if key not in self._functions:
                text = f"{{ [{', '.join(_NAMES[: key[0]])}] -> [{_text(key[1])}] }}"
                self._functions[key] = isl.Aff.read_from_str(self._context, text)
            found = points.min_val(self._functions[key])
        if (spent_s := time.thread_time() - started) > _HARD_QUESTION_S:
            self._hard_s += spent_s
        if found.is_int():
            return int(found.to_python()) + value.constant
        return -math.inf if found.is_neginfty() else math.inf

    def range(self, points: Set, value: Affine) -> tuple[int, int]:
        """Gives the least and the greatest value at the points of a bounded set that is not empty."""
        return int(self.least(points, value)), -int(self.least(points, -value))


def pieces(points: Set) -> list[Constraints]:
    """Gives a set as polyhedra that do not overlap."""
    parts = points.compute_divs().coalesce().make_disjoint().get_basic_sets()
    return [constraints_of(part) for part in parts if not part.is_empty()]


def constraints_of(polyhedron: Any) -> Constraints:
    """Gives the constraints of one of isl's basic sets. An equation becomes two of them."""
    found = []
    for constraint in polyhedron.get_constraints():
        value, _ = _numerator(constraint.get_aff())
        found += [value, -value] if constraint.is_equality() else [value]
    return tuple(found)


def _numerator(function: Any) -> tuple[Affine, int]:
    """Gives one of isl's affine functions as a numerator and a denominator."""
    denominator = function.get_denominator_val()

    def scaled(value: Any) -> int:
        return int(value.mul(denominator).to_python())

    def coefficients(kind: Any) -> Sequence[int]:
        return [scaled(function.get_coefficient_val(kind, n)) for n in range(function.dim(kind))]

    total = Affine.linear(coefficients(IN_DIM)) + constant(scaled(function.get_constant_val()))
    for number, coefficient in enumerate(coefficients(isl.dim_type.div)):
        if coefficient:
            dividend, divisor = _numerator(function.get_div(number))
            total += (dividend // divisor) * coefficient
    return total, int(denominator.to_python())


def _text(value: Affine) -> str:
    return value.text(_NAMES, "floor(({}) / {})")


def _conjunction(constraints: Iterable[Affine]) -> str:
    return " and ".join(f"{_text(constraint)} >= 0" for constraint in constraints) or "true"
