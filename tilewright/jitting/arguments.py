"""Puts a call's arguments in order, and says what a version of the function depends on."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensor_ir import limits
from tensor_ir.loops.statements import NotAffineError
from tensor_ir.loops.values import DTYPES
from tilewright.jitting.capture import Captured
from tilewright_runtime.tensors import Tensor

_PYTHON_SCALARS = {bool: "bool", int: "int64", float: "float64"}


class Binder:
    """A binder gives all of a call's arguments by position, with the defaults filled in."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._signature = inspect.signature(function, follow_wrapped=False)
        parameters = self._signature.parameters.values()
        self._names = [parameter.name for parameter in parameters]
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._checked: set[tuple[object, ...]] = set()  # the forms of call that have proved right

    def __call__(self, arguments: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        if (form := (len(arguments), *named)) not in self._checked:
            self._signature.bind(*arguments, **named)  # which raises Python's own TypeError
            self._checked.add(form)
        values = {**self._defaults, **named}
        return (*arguments, *[values[name] for name in self._names[len(arguments) :]])


def kinds_of(arguments: Sequence[Any]) -> tuple[object, ...]:
    """Gives the types, shapes and dtypes of the arguments."""
    return tuple(
        [(type(x), x.shape, x.dtype) if isinstance(x, np.ndarray) else type(x) for x in arguments]
    )


def shaping_numbers(captured: Captured, arguments: Sequence[Any]) -> dict[str, int]:
    """Gives the whole numbers among the arguments that may shape the loops, by name."""
    return {
        captured.parameters[place]: int(x)
        for place in captured.shaping_places
        if isinstance(x := arguments[place], int | np.integer) and not isinstance(x, bool)
    }


def tensor_for(name: str, argument: Any) -> Tensor:
    """Describes an array or a run-time scalar, or raises NotAffineError if a nest cannot hold it."""
    if isinstance(argument, np.ndarray):
        shape, dtype = argument.shape, argument.dtype.name
        is_plain = type(argument) in (np.ndarray, np.memmap) and argument.dtype.isnative
        is_usable = is_plain and argument.size > 0 and 0 < len(shape) <= limits.RANK
        found = f"{type(argument).__name__} of {argument.dtype}{list(shape)}"
    else:
        shape, is_usable, found = (), True, type(argument).__name__
        dtype = (
            argument.dtype.name
            if isinstance(argument, np.generic)
            else _PYTHON_SCALARS.get(type(argument), "")
        )
    if not (is_usable and dtype in DTYPES):
        raise NotAffineError(
            f"{name} is a {found}; only numbers and arrays of {', '.join(DTYPES)} are tuned"
        )
    return Tensor(name, shape, dtype)
