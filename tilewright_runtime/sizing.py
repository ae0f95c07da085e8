"""Reads a call's sizes from the shapes of its arguments, and says what is wrong with them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright_runtime.errors import ArgumentError, alternatives, shown
from tilewright_runtime.integers import integer_in_range
from tilewright_runtime.sizes import (
    Dim,
    Point,
    Size,
    dims_of,
    least,
    shape_at,
    size_from_json,
    size_to_json,
    value_at,
)
from tilewright_runtime.tensors import Tensor


class Condition(NamedTuple):
    """A condition is `lesser <= greater`, which a call's sizes must meet besides their ranges."""

    lesser: int
    greater: int
    reason: str = ""  # such as "cache is full"

    def holds_at(self, point: Point) -> bool:
        return value_at(self.lesser, point) <= value_at(self.greater, point)

    def resized(self, values: Point) -> "Condition":
        return Condition(value_at(self.lesser, values), value_at(self.greater, values), self.reason)

    def failure(self, point: Point, label: Callable[[str], str] = str) -> str:
        """Says how a point fails the condition. `label` renames the dims and the reason's first word."""
        sides = (side.text(label) if isinstance(side, Size) else str(side) for side in self[:2])
        values = ", ".join(f"{label(dim.name)}={point[dim.name]}" for dim in dims_of(*self[:2]))
        subject, _, rest = self.reason.partition(" ")
        reason = f"{label(subject)} {rest}: " if subject else ""
        return f"{reason}{' <= '.join(sides)} must hold, but {values}"

    def __str__(self) -> str:
        return f"{self.lesser} <= {self.greater}"


@dataclass(frozen=True)
class Sizing:
    """A sizing is the sizes that a kernel or a model may be called with."""

    dims: tuple[Dim, ...] = ()
    conditions: tuple[Condition, ...] = ()

    @staticmethod
    def of(dims: Iterable[Dim], conditions: Iterable[Condition]) -> "Sizing":
        """Leaves out the conditions that always hold, and those that repeat an earlier one."""
        distinct: dict[int, Condition] = {}
        for condition in conditions:
            distinct.setdefault(condition.greater - condition.lesser, condition)
        return Sizing(tuple(dims), tuple(c for slack, c in distinct.items() if least(slack) < 0))

    def __bool__(self) -> bool:
        return bool(self.dims)

    def narrowed(self, dims: Iterable[Dim]) -> "Sizing":
        """Gives the sizing with other ranges for these of its dims."""
        changed = {dim.name: dim for dim in dims}
        values = {name: dim.size for name, dim in changed.items()}
        own = (changed.get(dim.name, dim) for dim in self.dims)
        return Sizing.of(own, (condition.resized(values) for condition in self.conditions))

    def point_of(
        self,
        tensors: Sequence[Tensor],
        shapes: Sequence[Sequence[int]],
        given: Mapping[str, object] | None = None,
    ) -> dict[str, int]:
        """Gives the value of each dim, from the tensors' actual shapes and from any that are `given`.

        Raises ArgumentError if one is missing or out of range, or if two arguments disagree.
        """
        point, sources = {}, {}
        for name, value in (given or {}).items():
            if name not in (names := [dim.name for dim in self.dims]):
                raise ArgumentError(f"there is no size {shown(name)}; {alternatives(name, names)}")
            point[name] = integer_in_range(f"the size {name}", value, 0, 2**63 - 1, ArgumentError)
            sources[name] = f"the argument {name}"
        places, distinct = [], dict[object, tuple[Tensor, Sequence[int]]]()
        for tensor, shape in zip(
            tensors, shapes, strict=True
        ):  # a decoder has dozens that are alike
            distinct.setdefault((tensor.shape, tuple(shape)), (tensor, shape))
        for tensor, shape in distinct.values():
            if len(shape) != len(tensor.shape):
                raise _shape_error(tensor, shape)
            places += [(size, n, tensor.name) for size, n in zip(tensor.shape, shape, strict=True)]
        # A dim that stands alone is read first, so that a message names the plainest source.
        places.sort(key=lambda place: not (isinstance(place[0], Size) and place[0].dim))
        for _, (size, actual, source) in itertools.product(self.dims, places):
            if len(point) == len(self.dims):
                break
            if isinstance(size, Size) and (solved := _solved(value_at(size, point), actual)):
                point[solved[0]], sources[solved[0]] = solved[1], f"input {source}"
        for dim in self.dims:
            if dim.name not in point:
                raise ArgumentError(f"no input's shape tells the size {dim.name}; pass {dim.name}=")
        for tensor, shape in distinct.values():
            _require_agreement(tensor, shape, point, sources)
        self._require_valid(point, sources)
        return {dim.name: point[dim.name] for dim in self.dims}

    def _require_valid(self, point: Point, sources: Mapping[str, str]) -> None:
        for name, first, last in self.dims:
            if not first <= point[name] <= last:
                raise ArgumentError(
                    f"the size {name} is {point[name]} in {sources[name]}, but it was compiled for "
                    f"{first} to {last}; compile it with a wider range"
                )
        for condition in self.conditions:
            if not condition.holds_at(point):
                raise ArgumentError(condition.failure(point))

    def allows(self, point: Point) -> bool:
        in_range = all(first <= point[name] <= last for name, first, last in self.dims)
        return in_range and all(condition.holds_at(point) for condition in self.conditions)

    def nearest(self, wanted: Point) -> dict[str, int] | None:
        """Gives a valid point near the `wanted` one, whose missing dims count as at their most.

        The wanted dims are the last to be moved to meet a condition. It gives None if none is found.
        """
        point = {n: min(max(wanted.get(n, last), first), last) for n, first, last in self.dims}
        for condition in self.conditions * 2:
            for dim in sorted(dims_of(*condition[:2]), key=lambda dim: dim.name in wanted):
                if not condition.holds_at(point):
                    point[dim.name] = _moved(condition, dim, point)
        return point if self.allows(point) else None

    @property
    def largest(self) -> dict[str, int]:
        """The valid point at which the work is timed: every dim at its most, as far as it may be."""
        point = self.nearest({})
        assert point is not None, "a workload or a model that no call could satisfy is refused"
        return point

    def main_dim(self, work: int) -> Dim:
        """Gives the dim whose range changes some amount of work by the largest factor."""
        ends = {dim.name: dim.most for dim in self.dims}
        varying = [dim for dim in self.dims if dim.least < dim.most] or self.dims
        return min(varying, key=lambda dim: value_at(work, ends | {dim.name: max(dim.least, 1)}))

    def to_json(self) -> dict[str, Any]:
        conditions = [[*map(size_to_json, own[:2]), own.reason] for own in self.conditions]
        return {"dims": [list(dim) for dim in self.dims], "conditions": conditions}

    @staticmethod
    def from_json(document: Mapping[str, Any]) -> "Sizing":
        dims = {name: Dim(name, first, last) for name, first, last in document["dims"]}
        conditions = (
            Condition(size_from_json(lesser, dims), size_from_json(greater, dims), reason)
            for lesser, greater, reason in document["conditions"]
        )
        return Sizing(tuple(dims.values()), tuple(conditions))

    def valid(self, wanted: Iterable[Point]) -> Iterator[dict[str, int]]:
        """Gives the distinct valid points that are nearest to the wanted ones."""
        found = (point for each in wanted if (point := self.nearest(each)) is not None)
        return map(dict, dict.fromkeys(tuple(point.items()) for point in found))


def _solved(size: int, actual: int) -> tuple[str, int] | None:
    """Gives the name and the value of the one dim in a size like `2*t+1`, if that is `actual`."""
    match size:
        case Size((((Dim() as dim,), slope), *rest)) if not any(factors for factors, _ in rest):
            return dim.name, (actual - sum(constant for _, constant in rest)) // slope
    return None


def _moved(condition: Condition, dim: Dim, point: Point) -> int:
    """Gives the nearest value of a dim that meets a condition, or else the end that comes closest."""

    def slack(value: int) -> int:
        return value_at(condition.greater - condition.lesser, {**point, dim.name: value})

    good, bad = max((dim.least, dim.most), key=slack), point[dim.name]
    while abs(good - bad) > 1 and slack(good) >= 0:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if slack(middle) >= 0 else (good, middle)
    return good


def _require_agreement(
    tensor: Tensor, shape: Sequence[int], point: Point, sources: Mapping[str, str]
) -> None:
    for size, expected, actual in zip(
        tensor.shape, shape_at(tensor.shape, point), shape, strict=True
    ):
        if expected != actual and not isinstance(size, Size):
            raise _shape_error(tensor, shape)
        if expected != actual:
            known = " and ".join(
                f"{dim.name} is {point[dim.name]} in {sources[dim.name]}" for dim in dims_of(size)
            )
            raise ArgumentError(
                f"the arguments disagree on a size: {known}, but input {tensor.name} has "
                f"{actual} for {size}"
            )


def _shape_error(tensor: Tensor, shape: Sequence[int]) -> ArgumentError:
    return ArgumentError(f"input {tensor.name} must have shape {tensor.shape}, not {tuple(shape)}")
