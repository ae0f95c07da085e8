"""Calls a loaded kernel on NumPy arrays. The native call checks them; converting is the caller's job."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright_runtime.cpu.native import LoadedObject, runtime
from tilewright_runtime.tensors import MAX_RANK, Tensor

Array: TypeAlias = NDArray[Any]

BIND_SYMBOL, RUN_SYMBOL = "tw_bind", "tw_run"

_ALIGNMENT = 4096
_READABLE = 0x1 | 0x100  # NumPy's C_CONTIGUOUS and ALIGNED
_WRITEABLE = _READABLE | 0x400
_ENTRY_POINT = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, as plain data that can pass between processes."""

    code: bytes  # an object file with the bind and run entry points
    packed_bytes: int
    scratch_bytes: int
    bind_inputs: frozenset[str]


class Signature(Protocol):
    """The tensors of a kernel, in the order of the table of addresses that its code reads."""

    @property
    def inputs(self) -> tuple[Tensor, ...]: ...

    @property
    def outputs(self) -> tuple[Tensor, ...]: ...


def aligned_bytes(size: int) -> Array:
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size]


class Frame(np.ndarray[Any, Any]):
    """The `%Frame` of call.ll, which owns one call's scratch. Calls never share one."""

    owned: tuple[object, ...]


class Executable:
    def __init__(self, program: Signature, binary: Binary) -> None:
        self.program, self.binary = program, binary
        self.code = LoadedObject(binary.code, (BIND_SYMBOL, RUN_SYMBOL))


class Caller:
    """A kernel with some inputs fixed. `call(frame, *free inputs, *outputs)` runs it.

    `call` returns False, having done nothing, unless every tensor is an exact, contiguous ndarray
    of the right shape and dtype and no output overlaps another tensor.
    """

    def __init__(
        self, executable: Executable, fixed: Mapping[str, Array], free: tuple[Tensor, ...]
    ) -> None:
        """`fixed` arrays must be contiguous and stay unchanged. `free` orders the other inputs."""
        self._executable, self._fixed, self._free = executable, fixed, free
        self.call = runtime().call
        program, binary = executable.program, executable.binary
        self._places = {t.name: place for place, t in enumerate(program.inputs + program.outputs)}
        self._packed: Array | None = None
        if binary.bind_inputs <= fixed.keys():
            self._packed, scratch = (
                aligned_bytes(binary.packed_bytes),
                aligned_bytes(binary.scratch_bytes),
            )
            table = self._table(self._packed, scratch)
            _ENTRY_POINT(executable.code.address(BIND_SYMBOL))(
                table.ctypes.data, runtime().parallel_for
            )

    def new_frame(self, scratch: Array | None = None) -> Frame:
        executable, outputs = self._executable, self._executable.program.outputs
        if scratch is None:
            scratch = aligned_bytes(executable.binary.scratch_bytes)
        packed, bind = self._packed, 0
        if packed is None:  # some constant comes with each call, so each call packs
            packed, bind = (
                aligned_bytes(executable.binary.packed_bytes),
                executable.code.address(BIND_SYMBOL),
            )
        table = self._table(packed, scratch)
        slots = [self._slot(tensor, _READABLE) for tensor in self._free]
        slots += [self._slot(tensor, _WRITEABLE) for tensor in outputs]
        slot_array = np.array(slots, np.uint64)
        fields = [
            id(np.ndarray), bind, executable.code.address(RUN_SYMBOL), table.ctypes.data,
            len(slots), len(self._free), slot_array.ctypes.data,
        ]  # fmt: skip
        frame = np.array(fields, np.uint64).view(Frame)
        frame.owned = (executable, self._fixed, table, slot_array, packed, scratch)
        return frame

    def _table(self, packed: Array, scratch: Array) -> Array:
        fixed = (
            self._fixed[name].ctypes.data if name in self._fixed else 0 for name in self._places
        )
        return np.array([*fixed, packed.ctypes.data, scratch.ctypes.data], np.uint64)

    def _slot(self, tensor: Tensor, flags: int) -> list[int]:
        shape = [*tensor.shape, *[0] * (MAX_RANK - len(tensor.shape))]
        dtype = id(tensor.array_dtype)  # NumPy's built-in dtypes are singletons
        return [
            self._places[tensor.name],
            dtype,
            flags,
            tensor.size_bytes,
            len(tensor.shape),
            *shape,
        ]
