"""Presents a caller's parameters as a space for the search.

The search works on *points*. A point holds, for each parameter, the index of its value. With `{"x":
[8, 16, 32], "y": [1, 2]}`, the point `(2, 0)` is the configuration `{"x": 32, "y": 1}`.
"""

import math
import numbers
import random
import sys
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from cost_model.boosting import Floats
from cost_model.features import Features
from tensor_ir.errors import InputError, shown
from tensor_ir.fields import listed
from tuner.parameters.constraints import Constraint, parse_constraint

Point: TypeAlias = tuple[int, ...]

_MAX_PARAMETERS, _MAX_VALUES = 200, 1_000_000
_MAX_ALL_VALUES = 5_000_000  # of all parameters together; a `range` is written out
_MAX_TUPLE_ITEMS = 256  # in one value, counting those of the tuples inside it
_MAX_CONSTRAINT_CHARACTERS = 65_536  # of all constraints together
_DRAW_STEPS, _FIRST_DRAW_STEPS = 2_000, 300_000  # values tried, before a draw gives up
_OPERATIONS_PER_STEP = 40  # a draw also gives up once its constraints have taken this many a step
_NEARBY_VALUES = 16  # a point's neighbours move one parameter by up to this many values
_MOST_CHANGES = 4  # in one mutation
_NEAR_CHANCE = 0.5  # that a change is a short step, and not a jump to any value
_STEPS_PER_RANGE = 16  # the mean short step is the parameter's count of values over this
_SMALL_COUNT = 8  # a number up to this is as round as a power of two
_STOP_CHANCE = 0.7  # that a mutation ends once it has reached a valid point


class ParameterSpace:
    """The configurations that a study may try.

    They are given as a list, or as the values of each parameter. The combinations of values are
    never enumerated, so there may be any number of them.
    """

    def __init__(self, configs: object, constraints: object = ()) -> None:
        rows = None if isinstance(configs, Mapping) else _rows(configs)
        given = configs if isinstance(configs, Mapping) else _columns(rows or [])
        if not 1 <= len(given) <= _MAX_PARAMETERS:
            raise InputError(
                f"configs must have 1 to {_MAX_PARAMETERS} parameters, not {len(given)}"
            )
        count = sum(_count(name, values) for name, values in given.items())
        if rows is None and count > _MAX_ALL_VALUES:
            raise InputError(
                f"the parameters have {count:,} values in all; the limit is {_MAX_ALL_VALUES:,}"
            )
        self.values = {_name(name): _values(name, values) for name, values in given.items()}
        self._numbers = [{_identity(v): n for n, v in enumerate(vs)} for vs in self.values.values()]
        self._constraints = _parse_constraints(constraints, self.values)
        self._checks = self._checks_by_depth()
        self._check_operations = [sum(c.operations for c in checks) for checks in self._checks]
        self._listed: dict[Point, None] | None = None
        if rows is not None:
            self._listed = dict.fromkeys(filter(None, map(self.point, rows)))
        self._all = list(self._listed or ())
        if rows is None:
            self._first = self._draw(random.Random(0), _FIRST_DRAW_STEPS)
        else:
            self._first = self._all[0] if self._all else None
        if not self._first:
            raise InputError(
                "no configuration was found that meets all the constraints; loosen one"
            )

    def config(self, point: Point) -> dict[str, Any]:
        return {
            name: values[n] for (name, values), n in zip(self.values.items(), point, strict=True)
        }

    def point(self, config: Mapping[str, Any]) -> Point | None:
        """Gives the configuration's point, or None if it is not in the space."""
        if config.keys() != self.values.keys():
            return None
        pairs = zip(self.values, self._numbers, strict=True)
        point = tuple(known.get(_identity(_value(name, config[name])), -1) for name, known in pairs)
        return point if -1 not in point and self._holds(point) else None

    def seeds(self) -> list[Point]:
        return [self._first] if self._first else []

    def sample(self, rng: random.Random) -> Point | None:
        return rng.choice(self._all) if self._all else self._draw(rng, _DRAW_STEPS)

    def mutate(self, point: Point, rng: random.Random) -> Point | None:
        """Gives another valid point that differs in a few parameters, or None if it finds none.

        Constraints often tie parameters together, so several may have to change at once.
        """
        changed = list(point)
        for _ in range(_MOST_CHANGES):
            place = rng.randrange(len(point))
            count = len(self._numbers[place])
            is_near = rng.random() < _NEAR_CHANCE
            step = rng.choice([-1, 1]) * max(1, int(rng.expovariate(_STEPS_PER_RANGE / count)))
            changed[place] = (
                min(max(changed[place] + step, 0), count - 1) if is_near else rng.randrange(count)
            )
            moved = tuple(changed)
            if moved != point and rng.random() < _STOP_CHANCE and self._holds(moved):
                return moved
        return None

    def neighbours(self, point: Point, rng: random.Random) -> Iterator[Point]:
        """Gives, in random order, the valid points that move one parameter to a nearby value."""
        nearby = [
            (*point[:place], other, *point[place + 1 :])
            for place in range(len(point))
            for other in range(point[place] - _NEARBY_VALUES, point[place] + _NEARBY_VALUES + 1)
            if other != point[place] and 0 <= other < len(self._numbers[place])
        ]
        rng.shuffle(nearby)
        return filter(self._holds, nearby)

    def structure(self, point: Point) -> Hashable:
        return point

    def features(self, point: Point) -> Features:
        """Gives the point itself as its features, with the same estimate for every point."""
        return Features(1.0, point)

    def coordinates(self) -> list[Floats]:
        """Gives, for each parameter, the numbers that tell the model which values are alike."""
        return [_coordinates(values) for values in self.values.values()]

    def _holds(self, point: Point) -> bool:
        if self._listed is not None:
            return point in self._listed
        config = self.config(point)
        return all(constraint.holds(config) for constraint in self._constraints)

    def _checks_by_depth(self) -> list[list[Constraint]]:
        """Gives, for each parameter, the constraints that can be decided once it has a value."""
        names = list(self.values)
        checks: list[list[Constraint]] = [[] for _ in names]
        for constraint in self._constraints:
            checks[max(map(names.index, constraint.names), default=0)].append(constraint)
        return checks

    def _draw(self, rng: random.Random, steps: int) -> Point | None:
        """Draws a valid point, one parameter after another, or gives None after `steps` values.

        When a constraint keeps failing, it goes back to one of that constraint's parameters, or to
        the start.
        """
        names, config, point = list(self.values), dict[str, Any](), list[int]()
        failures, operations_left = 0, steps * _OPERATIONS_PER_STEP
        for _ in range(steps):
            if (operations_left := operations_left - self._check_operations[len(point)]) < 0:
                break
            name, values = names[len(point)], self.values[names[len(point)]]
            config[name] = values[number := rng.randrange(len(values))]
            broken = next((c for c in self._checks[len(point)] if not c.holds(config)), None)
            if broken is None:
                point.append(number)
                failures = 0
                if len(point) == len(names):
                    return tuple(point)
            elif (failures := failures + 1) > 2 * len(values):
                del point[rng.choice([0, *sorted(map(names.index, broken.names))]) :]
                failures = 0
        return None


def _parse_constraints(constraints: object, parameters: Collection[str]) -> list[Constraint]:
    """Parses one constraint or a list of them."""
    texts = (
        [constraints]
        if isinstance(constraints, str)
        else listed("constraints", constraints, InputError)
    )
    characters = sum(len(text) for text in texts if isinstance(text, str))
    if characters > _MAX_CONSTRAINT_CHARACTERS:
        raise InputError(
            f"the constraints have {characters:,} characters in all; "
            f"the limit is {_MAX_CONSTRAINT_CHARACTERS:,}"
        )
    return [parse_constraint(text, parameters) for text in texts]


def _coordinates(values: list[Any]) -> Floats:
    """Gives each value a row of up to three coordinates between 0 and 1.

    One is a number's place in the order. Hardware favours round sizes, so another counts its factors
    of two, and the third says whether it is a power of two. Values that are not numbers get none.
    """
    columns = []
    if all(isinstance(value, numbers.Real) for value in values):
        columns.append(list(range(len(values))))
    if all(isinstance(value, int) for value in values):
        twos = [max((value & -value).bit_length(), 1) for value in values]
        if len(set(twos)) < len(twos):
            columns.append(twos)
        columns.append([value > _SMALL_COUNT and value.bit_count() > 1 for value in values])
    scaled = [(np.array(c, float) - min(c)) / (max(c) - min(c)) for c in columns if min(c) < max(c)]
    return np.array(scaled).reshape(len(scaled), len(values)).T


def _rows(configs: object) -> list[Mapping[str, Any]]:
    """Checks that `configs` is a list of dicts that all have the same keys."""
    if not isinstance(configs, Sequence) or isinstance(configs, str) or not configs:
        raise InputError(
            f"configs is a list of dicts, or a dict of lists of values, not {shown(configs)}"
        )
    for number, row in enumerate(configs):
        if not isinstance(row, Mapping) or row.keys() != configs[0].keys():
            raise InputError(
                f"configs[{number}] must be a dict with the keys of the first, not {shown(row)}"
            )
    return list(configs)


def _columns(rows: list[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {name: [row[name] for row in rows] for name in rows[0]}


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise InputError(f"a parameter's name must be text, not {shown(name)}")
    return name


def _value(name: str, value: Any) -> Any:
    """Checks a value's size, and gives it in Python's own types, so that it can be stored."""
    pending, items = [value], 0
    while pending:
        if isinstance(part := pending.pop(), list | tuple):
            if (items := items + len(part)) > _MAX_TUPLE_ITEMS:
                raise InputError(
                    f"a value of {name} is a tuple with more than the limit of "
                    f"{_MAX_TUPLE_ITEMS} items"
                )
            pending += part
    return _plain(name, value)


def _plain(name: str, value: Any) -> Any:
    """Turns array scalars into Python's and lists into tuples, and refuses other objects."""
    value = (
        value.item() if hasattr(value, "item") and getattr(value, "shape", None) == () else value
    )
    magnitude: Any = abs(value) if isinstance(value, numbers.Real) else math.inf
    if value is None or isinstance(value, str) or magnitude <= sys.float_info.max:
        return value
    if isinstance(value, list | tuple):
        return tuple(_plain(name, item) for item in value)
    raise InputError(
        f"{name} cannot be {shown(value)}; use numbers, text, booleans, None or tuples"
    )


def _identity(value: Any) -> Hashable:
    """Gives a key for comparing values under which True differs from 1."""
    return isinstance(value, bool), value


def _count(name: str, given: Any) -> int:
    """Counts a parameter's values without looking at them, and refuses none or too many."""
    try:
        count = 0 if isinstance(given, str | bytes | Mapping) else len(given)
    except (TypeError, OverflowError):  # it is no list, or a range of over 2**63 numbers
        count = 0
    if not 1 <= count <= _MAX_VALUES:
        raise InputError(f"{name} needs a list of 1 to {_MAX_VALUES:,} values, not {shown(given)}")
    return count


def _values(name: str, given: Any) -> list[Any]:
    """Gives a parameter's distinct values. Numbers are sorted, so that neighbours are close."""
    values = [_value(name, value) for value in given]
    values = list({_identity(value): value for value in values}.values())
    if all(isinstance(value, numbers.Real) for value in values):
        return sorted(values)
    return sorted(values, key=repr) if isinstance(given, set | frozenset) else values
