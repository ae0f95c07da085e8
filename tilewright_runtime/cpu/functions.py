"""Calls a compiled loop nest as the Python function that it was made from."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright_runtime.cpu.binary import Binary
from tilewright_runtime.cpu.loader import Array, Caller, Executable, Frame, Tensors
from tilewright_runtime.tensors import Tensor

DECLINED: Any = (
    object()
)  # what a call gives if its arguments are not those that the code was made for

# The types of scalar that Numba takes for each dtype.
_SCALAR_TYPES = {"float64": (float,), "int64": (int,), "bool": (bool,)}
_INT64_LIMIT = 2**63


class FunctionSignature(NamedTuple):
    """How a function's arguments and results map to the tensors of its kernel. Scalars have the shape ()."""

    parameters: tuple[str, ...]
    fixed: tuple[tuple[str, int], ...]  # the arguments whose values are part of the code
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]  # the arguments that it writes, and the new arrays that it returns
    results: tuple[str, ...]
    returns_tuple: bool


class CompiledFunction:
    """A compiled function. It may be called from several threads at once."""

    def __init__(self, signature: FunctionSignature, binary: Binary) -> None:
        self._signature = signature
        tensors, parameters = signature.inputs + signature.outputs, signature.parameters
        self._caller = Caller(
            Executable(Tensors(signature.inputs, signature.outputs), binary), {}, signature.inputs
        )
        self._fixed = [(parameters.index(name), value) for name, value in signature.fixed]
        self._scalars = [
            (
                parameters.index(t.name),
                (t.array_dtype.type, *_SCALAR_TYPES.get(t.dtype, ())),
                t.array_dtype,
            )
            for t in signature.inputs
            if not t.shape
        ]
        self._new = [tensor for tensor in tensors if tensor.name not in parameters]
        # A call lists its arguments and then its new arrays. These are places in that list.
        names = [*parameters, *(tensor.name for tensor in self._new)]
        self._places = [names.index(tensor.name) for tensor in tensors]
        self._results = [names.index(name) for name in signature.results]
        self._idle: list[tuple[Frame, list[Array]]] = []  # each with the holders of its scalars

    def __call__(self, arguments: Sequence[Any]) -> Any:
        """Runs the kernel and gives the function's result, or runs nothing and gives DECLINED."""
        for place, value in self._fixed:
            if not isinstance(arguments[place], int | np.integer) or arguments[place] != value:
                return DECLINED
        try:
            state = self._idle.pop()
        except IndexError:
            state = self._caller.new_frame(), self._new_holders()
        try:
            listed = [*arguments, *[np.empty(t.shape, t.array_dtype) for t in self._new]]
            is_held = self._hold_scalars(listed, state[1])
            if not (is_held and self._caller.call(state[0], *[listed[n] for n in self._places])):
                return DECLINED
        finally:
            self._idle.append(state)
        if not self._results:
            return None
        results = [own if (own := listed[place]).ndim else own.item() for place in self._results]
        return tuple(results) if self._signature.returns_tuple else results[0]

    def native_call(
        self, arguments: Sequence[Any], results: Sequence[Array], scratch: Array
    ) -> Callable[[], bool]:
        """Gives the bare call of the kernel on this memory, for timing it."""
        listed = [*arguments, *results]
        self._hold_scalars(listed, self._new_holders())
        return partial(
            self._caller.call, self._caller.new_frame(scratch), *[listed[n] for n in self._places]
        )

    def _new_holders(self) -> list[Array]:
        return [np.zeros((), dtype) for *_, dtype in self._scalars]

    def _hold_scalars(self, listed: list[Any], holders: list[Array]) -> bool:
        """Replaces each scalar by an array that holds it, and tells whether all had the right type."""
        for (place, types, _), holder in zip(self._scalars, holders):  # noqa: B905 (it is quicker)
            value = listed[place]
            if type(value) not in types or (type(value) is int and abs(value) >= _INT64_LIMIT):
                return False
            holder[()], listed[place] = value, holder
        return True
