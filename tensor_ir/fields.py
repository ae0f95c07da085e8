"""Checks on the values of a user's JSON.

Each gives the value back in its plain form, or raises `error` with a message that names it as
`what`.
"""

from collections.abc import Collection, Mapping
from typing import Any

from tensor_ir.errors import InputError, WorkloadError, alternatives, shown
from tilewright_runtime.integers import integer_in_range

_Error = type[InputError]


def whole_number(
    what: str, value: object, least: int = 1, most: int = 2**40, error: _Error = WorkloadError
) -> int:
    """Gives `value` as an int. Spreadsheets and some JSON writers turn 512 into 512.0, so that passes."""
    return integer_in_range(what, value, least, most, error)


def flag(what: str, value: object, error: _Error = WorkloadError) -> bool:
    """Gives `value` as a bool. The numbers 0 and 1 pass too."""
    if not isinstance(value, int) or value not in (0, 1):
        raise error(f"{what} must be true or false, not {shown(value)}")
    return bool(value)


def choice(what: str, value: object, known: Collection[str], error: _Error = WorkloadError) -> str:
    """Gives `value` if it is one of `known`. The refusal lists those, and suggests the nearest."""
    if not isinstance(value, str) or value not in known:
        raise error(f"unknown {what} {shown(value)}; {alternatives(shown(value), known)}")
    return value


def listed(what: str, value: object, error: _Error = WorkloadError) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise error(f"{what} must be a list, not {shown(value)}")
    return list(value)


def record(
    what: str,
    value: object,
    required: Collection[str],
    optional: Collection[str] = (),
    error: _Error = WorkloadError,
) -> Mapping[str, Any]:
    """Gives `value` if it is an object with all the required keys and no unknown ones."""
    if not isinstance(value, Mapping):
        raise error(f"{what} must be an object, not {shown(value)}")
    known = [*required, *optional]
    for key in value:
        if key not in known:
            raise error(f"{what} has no parameter {shown(key)}; {alternatives(key, known)}")
    if missing := [key for key in required if key not in value]:
        raise error(f"{what} needs {', '.join(missing)}")
    return value
