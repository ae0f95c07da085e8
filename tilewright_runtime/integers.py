"""Checks that a caller's value is a whole number within bounds."""

import numbers

from tilewright_runtime.errors import InputError, shown


def integer_in_range(
    what: str, value: object, least: int, most: int, error: type[InputError]
) -> int:
    """Gives `value` as an int, or raises `error` with a message about `what`. 512.0 counts as 512."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise error(f"{what} must be a whole number, not {shown(value)}")
    if not least <= int(value) <= most:
        raise error(f"{what} must be from {least} to {most:,}, not {shown(int(value))}")
    return int(value)
