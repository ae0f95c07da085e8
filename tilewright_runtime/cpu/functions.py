"""Calls a compiled loop nest as the Python function that it was made from."""

from collections.abc import Sequence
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
        self._signature, self._binary = signature, binary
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
        self._idle: list[tuple[Frame, list[Array]]] = []

    def __call__(self, arguments: Sequence[Any]) -> Any:
        """Runs the kernel and gives the function's result, or runs nothing and gives DECLINED."""
        for place, value in self._fixed:
            if not isinstance(arguments[place], int | np.integer) or arguments[place] != value:
                return DECLINED
        try:
            state = self._idle.pop()
        except IndexError:
            state = self.new_state()
        try:
            return self.run(state, arguments)
        finally:
            self._idle.append(state)

    def new_state(self, scratch: Array | None = None) -> tuple[Frame, list[Array]]:
        """Gives the memory that one call at a time needs: a frame, and an array for each scalar."""
        return self._caller.new_frame(scratch), [np.zeros((), dtype) for *_, dtype in self._scalars]

    def run(
        self, state: tuple[Frame, list[Array]], arguments: Sequence[Any], new: Sequence[Array] = ()
    ) -> Any:
        """Does a call with this state. The results go into the arrays `new`, if those are given."""
        frame, holders = state
        listed = [*arguments, *(new or [np.empty(t.shape, t.array_dtype) for t in self._new])]
        for (place, types, _), holder in zip(self._scalars, holders):  # noqa: B905 (it is quicker)
            value = listed[place]
            if type(value) not in types or (type(value) is int and abs(value) >= _INT64_LIMIT):
                return DECLINED
            holder[()], listed[place] = value, holder
        if not self._caller.call(frame, *[listed[place] for place in self._places]):
            return DECLINED
        if not self._results:
            return None
        results = [own if (own := listed[place]).ndim else own.item() for place in self._results]
        return tuple(results) if self._signature.returns_tuple else results[0]
