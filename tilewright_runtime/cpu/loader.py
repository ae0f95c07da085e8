"""Loads a compiled kernel, and calls it on NumPy arrays.

    executable = Executable(Tensors(inputs, outputs), binary)
    caller = Caller(executable, fixed={weights.name: w}, free=(activations,))
    frame = caller.new_frame()
    was_run = caller.call(frame, x, out)

A kernel has two entry points. `tw_bind` fills the packed data from the constants, and `tw_run`
computes the outputs. Both take the function that runs parallel loops, and a table with the address
of each input, each output, each dim's value, the packed data and the scratch, in that order.

The native call only checks the arrays. `tilewright_runtime.arguments` converts those that it
declines.
"""

import ctypes
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright_runtime.cpu.binary import BIND_SYMBOL, RUN_SYMBOL, Binary
from tilewright_runtime.cpu.native import LoadedObject, runtime
from tilewright_runtime.sizes import Point
from tilewright_runtime.sizing import Sizing
from tilewright_runtime.tensors import MAX_RANK, Tensor

Array: TypeAlias = NDArray[Any]

_ALIGNMENT_BYTES = 4096
_C_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400  # NumPy's flags of an array
_INPUT_FLAGS = _C_CONTIGUOUS | _ALIGNED
_OUTPUT_FLAGS = _INPUT_FLAGS | _WRITEABLE
_LAST_SLOTS = 2  # of a table: the packed data and the scratch
PACKED_SLOT = -_LAST_SLOTS
_ENTRY_POINT = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class Signature(Protocol):
    """The tensors of a kernel, in the order of the table of addresses that its code reads."""

    @property
    def inputs(self) -> tuple[Tensor, ...]: ...

    @property
    def outputs(self) -> tuple[Tensor, ...]: ...

    @property
    def sizing(self) -> Sizing: ...

    @property
    def updates(self) -> tuple[tuple[str, str], ...]: ...


class Tensors(NamedTuple):
    """A `Signature` as plain data, for a process that has a `Binary` but not its program."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    sizing: Sizing = Sizing()
    updates: tuple[tuple[str, str], ...] = ()  # each output with the input that it is written into


def aligned_bytes(size: int) -> Array:
    """Allocates `size` zeroed bytes that start at a multiple of 4 KiB."""
    raw = np.zeros(size + _ALIGNMENT_BYTES, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT_BYTES
    return raw[start : start + size]


class Frame(np.ndarray[Any, Any]):
    """A frame is the state of one call: its table of addresses, its scratch and what to check.

    Its elements are the fields of `%Frame` in call.ll. It may be used again, but never by two calls
    at once.
    """

    owned: tuple[object, ...]  # keeps alive everything that the fields point to
    table: Array
    scratch: Array
    slots: Array  # what each argument must look like, and then the value of each dim
    source: Array  # what `slots` is a copy of

    def turn_to(self, slots: Array) -> None:
        """Turns to other run-time sizes, for which `Caller.slots_at` has given these slots."""
        self.slots[...] = self.source = slots


class Executable:
    """An executable is a `Binary` that has been loaded into this process."""

    def __init__(self, signature: Signature, binary: Binary) -> None:
        self.signature, self.binary = signature, binary
        self.code = LoadedObject(binary.code, (BIND_SYMBOL, RUN_SYMBOL), more=binary.routines)


class Caller:
    """A caller is a kernel with some inputs fixed. `call(frame, *free inputs, *outputs)` runs it.

    `call` returns False, having run nothing, unless every tensor is a contiguous ndarray (not a
    subclass) of the right shape and dtype, and no output overlaps another of the call's tensors.
    An input that is updated is passed only as its output. A new frame is for the largest sizes.
    """

    def __init__(
        self, executable: Executable, fixed: Mapping[str, Array], free: tuple[Tensor, ...]
    ) -> None:
        """Packs the constants now, if all that are to be packed are among the `fixed` arrays.

        Those arrays must be contiguous and stay unchanged. `free` orders the other inputs.
        """
        updates = dict(executable.signature.updates)
        self._executable, self._fixed = executable, fixed
        self._free = tuple(tensor for tensor in free if tensor.name not in updates.values())
        self.call = runtime().call
        signature, binary = executable.signature, executable.binary
        tensors = signature.inputs + signature.outputs
        self._places = {tensor.name: place for place, tensor in enumerate(tensors)}
        self._places |= {output: self._places[source] for output, source in updates.items()}
        self._packed: Array | None = None
        if binary.bind_inputs <= fixed.keys():
            self._packed = aligned_bytes(binary.packed_bytes)
            scratch = aligned_bytes(binary.scratch_bytes)
            table = self._table(self._packed, scratch)
            bind = _ENTRY_POINT(executable.code.address(BIND_SYMBOL))
            bind(table.ctypes.data, runtime().parallel_for)

    def new_frame(self, scratch: Array | None = None) -> Frame:
        """Builds a frame for `call`, with scratch of its own unless some is given."""
        executable, signature = self._executable, self._executable.signature
        if scratch is None:
            scratch = aligned_bytes(executable.binary.scratch_bytes)
        packed, bind_address = self._packed, 0
        if packed is None:  # some constant comes with each call, so each call packs
            packed = aligned_bytes(executable.binary.packed_bytes)
            bind_address = executable.code.address(BIND_SYMBOL)
        table = self._table(packed, scratch)
        slot_array = self.slots_at(signature.sizing.largest)
        for back in range(1, len(signature.sizing.dims) + 1):
            table[-_LAST_SLOTS - back] = slot_array[-back:].ctypes.data
        fields = [
            id(np.ndarray),  # the type that every tensor must have
            bind_address,
            executable.code.address(RUN_SYMBOL),
            table.ctypes.data,
            len(self._free) + len(signature.outputs),
            len(self._free),  # the number of the first output's slot
            slot_array.ctypes.data,
        ]
        frame = np.array(fields, np.uint64).view(Frame)
        frame.owned = (executable, self._fixed, table, slot_array, packed, scratch)
        frame.table, frame.scratch = table, scratch
        frame.slots = frame.source = slot_array
        return frame

    def slots_at(self, point: Point) -> Array:
        """Gives what a frame must be turned to for a call with these run-time sizes."""
        signature = self._executable.signature
        slots = [self._slot(tensor.resized(point), _INPUT_FLAGS) for tensor in self._free]
        slots += [self._slot(tensor.resized(point), _OUTPUT_FLAGS) for tensor in signature.outputs]
        slots.append([point[dim.name] for dim in signature.sizing.dims])
        return np.array([field for slot in slots for field in slot], np.uint64)

    def _table(self, packed: Array, scratch: Array) -> Array:
        """Builds a table of addresses. Each call fills in those of its free inputs and outputs."""
        fixed = (
            self._fixed[name].ctypes.data if name in self._fixed else 0 for name in self._places
        )
        dims = [0] * len(self._executable.signature.sizing.dims)
        return np.array([*fixed, *dims, packed.ctypes.data, scratch.ctypes.data], np.uint64)

    def _slot(self, tensor: Tensor, flags: int) -> list[int]:
        """Gives the fields of a `%Slot` in call.ll, which says what one argument must look like."""
        place, rank = self._places[tensor.name], len(tensor.shape)
        dtype_address = id(tensor.array_dtype)  # NumPy's built-in dtypes are singletons
        unused_sizes = [0] * (MAX_RANK - rank)
        return [place, dtype_address, flags, tensor.size_bytes, rank, *tensor.shape, *unused_sizes]
