"""The ways in which a jitted function runs for one kind of arguments."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tilewright.jitting.capture import Captured
from tilewright.jitting.compiling import Compiled
from tilewright_runtime.cpu.functions import DECLINED

_WORTH_COPYING = (
    4  # instances for each element, from which on strided arrays are copied for our kernel
)


class Version(Protocol):
    def __call__(self, arguments: Sequence[Any], /) -> Any: ...
    def report(self) -> str: ...


class NumbaFunction:
    """A function as Numba compiles it. For types that Numba refuses, it runs as plain Python."""

    def __init__(self, function: Callable[..., Any], **options: bool) -> None:
        self._function, self._options = function, options
        self._dispatcher: Any = None
        self._runners: dict[object, Callable[..., Any]] = {}
        self.refusal = ""  # Numba's last

    def __call__(self, arguments: Sequence[Any]) -> Any:
        types = tuple(
            (x.dtype, x.ndim, x.flags.num) if isinstance(x, np.ndarray) else type(x)
            for x in arguments
        )
        if types not in self._runners:
            self._runners[types] = self._compiled(arguments)
        return self._runners[types](*arguments)

    def _compiled(self, arguments: Sequence[Any]) -> Any:
        import numba

        try:
            self._dispatcher = self._dispatcher or numba.njit(
                self._function, error_model="numpy", **self._options
            )
            with warnings.catch_warnings(action="ignore", category=numba.NumbaWarning):
                self._dispatcher.compile(tuple(map(numba.typeof, arguments)))
        except Exception as error:  # Numba refuses with errors of many classes
            lines = (line for line in str(error).splitlines() if line and "pipeline" not in line)
            self.refusal = next(lines, type(error).__name__)
            return by_position(self._function)
        return self._dispatcher


class UnderNumba(NamedTuple):
    """A version that is not transformed, for this reason."""

    function: NumbaFunction
    reason: str

    def __call__(self, arguments: Sequence[Any]) -> Any:
        return self.function(arguments)

    def report(self) -> str:
        if refusal := self.function.refusal:
            return f"runs as plain Python: {self.reason}\nNumba cannot compile it either: {refusal}"
        return f"runs under Numba: {self.reason}"


class Transformed:
    """A version of an affine function. `quick` takes contiguous arrays that do not overlap."""

    def __init__(self, captured: Captured, compiled: Compiled) -> None:
        self._captured, self._compiled, self._note = captured, compiled, ""
        signature, self.quick = compiled.signature, compiled.callable()
        self._written = {
            signature.parameters.index(t.name)
            for t in signature.outputs
            if t.name in signature.parameters
        }
        self._numba = NumbaFunction(captured.function)

    def __call__(self, arguments: Sequence[Any]) -> Any:
        arrays = {place: x for place, x in enumerate(arguments) if isinstance(x, np.ndarray)}
        is_plain = all(x.flags.c_contiguous for x in arrays.values())
        if not all(arrays[place].flags.writeable for place in self._written):
            return by_position(self._captured.function)(
                *arguments
            )  # which raises NumPy's own error
        if _overlap(arrays, self._written):
            return self._under_numba(arguments, "its arrays overlap")
        if not is_plain and self._compiled.reuse < _WORTH_COPYING:
            return self._under_numba(
                arguments, "an array is strided, and too little is done to be worth a copy"
            )
        self._note = "" if is_plain else "\nThe last call copied its strided arrays."
        plain = list(arguments)
        for place, array in arrays.items():
            plain[place] = np.require(np.asarray(array), requirements=["C", "A"]).view(
                array.dtype.name
            )
        if (result := self.quick(plain)) is DECLINED:
            return self._under_numba(arguments, "a number does not fit in 64 bits")
        for place in self._written:
            if not np.may_share_memory(plain[place], arrays[place]):
                arrays[place][...] = plain[place]
        originals = {id(plain[place]): array for place, array in arrays.items()}
        if isinstance(result, tuple):
            return tuple(originals.get(id(item), item) for item in result)
        return originals.get(id(result), result)

    def _under_numba(self, arguments: Sequence[Any], reason: str) -> Any:
        self._note = f"\nThe last call ran under Numba, since {reason}."
        return self._numba(arguments)

    def report(self) -> str:
        return self._compiled.report + self._note


def by_position(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a function that takes all its arguments by position, even those that are keyword-only."""
    code = function.__code__
    names = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]

    def call(*arguments: Any) -> Any:
        count = len(arguments) - len(names)
        return function(*arguments[:count], **dict(zip(names, arguments[count:], strict=True)))

    return call


def _overlap(arrays: dict[int, Any], written: set[int]) -> bool:
    """Tells whether an element that is written may also be another one, of its own array or of any other."""
    pairs = (pair for pair in itertools.combinations(arrays, 2) if written.intersection(pair))
    if any(np.may_share_memory(arrays[first], arrays[second]) for first, second in pairs):
        return True
    for array in (arrays[place] for place in written):
        reach = array.itemsize
        for stride, size in sorted(
            (abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1
        ):
            if stride < reach:
                return True
            reach += stride * (size - 1)
    return False
