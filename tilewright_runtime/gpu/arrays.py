"""Puts CuPy and PyTorch behind one interface.

A GPU kernel allocates its outputs with the library that its inputs came from, and runs on that
library's current stream.
"""

import functools
import sys
from typing import Any, NamedTuple, Protocol

from tilewright_runtime.cpu.loader import Array
from tilewright_runtime.gpu.device import import_cupy
from tilewright_runtime.tensors import numpy_dtype

_STREAM_PROTOCOL_VERSION = 0  # of `__cuda_stream__`


class View(NamedTuple):
    """A view is what a call has to know about an array on a device, whichever library owns it."""

    address: int
    shape: tuple[int, ...]
    dtype: str
    is_contiguous: bool
    device: int


class Library(Protocol):
    """A library is the owner of a call's device arrays: CuPy or PyTorch.

    Its allocations are ordered on its current stream, so an array may be dropped while a kernel that
    uses it is still queued.
    """

    def view(self, array: Any) -> View:
        """Describes one of this library's arrays."""

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        """Allocates an uninitialised array on the device."""

    def copied(self, array: Any) -> Any:
        """Gives a contiguous copy of an array that is on the device."""

    def uploaded(self, array: Array) -> Any:
        """Copies a NumPy array to the device."""

    def stream(self) -> Any:
        """Gives the library's current stream as a CuPy stream."""


class CuPy:
    """The `Library` for CuPy's arrays, on the current device."""

    def __init__(self) -> None:
        self._cupy = import_cupy()

    def view(self, array: Any) -> View:
        flags, dtype = array.flags, array.dtype.name
        return View(array.data.ptr, array.shape, dtype, flags.c_contiguous, array.device.id)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self._cupy.empty(shape, numpy_dtype(dtype))

    def copied(self, array: Any) -> Any:
        return array.copy(order="C")

    def uploaded(self, array: Array) -> Any:
        return self._cupy.asarray(array)

    def stream(self) -> Any:
        return self._cupy.cuda.get_current_stream()


class Torch:
    """The `Library` for PyTorch's tensors on one device. The caller has already imported PyTorch."""

    def __init__(self, device: Any) -> None:
        self._torch, self._device = sys.modules["torch"], device

    def view(self, array: Any) -> View:
        dtype = str(array.dtype).removeprefix("torch.")
        is_plain = array.is_contiguous() and not array.is_neg()  # a copy applies a pending negation
        return View(array.data_ptr(), tuple(array.shape), dtype, is_plain, array.device.index or 0)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=self._device)

    def copied(self, array: Any) -> Any:
        return array.detach().clone(memory_format=self._torch.contiguous_format)

    def uploaded(self, array: Array) -> Any:
        raw = self._torch.frombuffer(bytearray(array.tobytes()), dtype=self._torch.uint8)
        dtype = getattr(self._torch, array.dtype.name)
        return raw.to(self._device).view(dtype).reshape(array.shape)

    def stream(self) -> Any:
        handle = self._torch.cuda.current_stream(self._device).cuda_stream
        return _borrowed_stream(handle, self._device.index)


def is_torch_cuda(value: Any) -> bool:
    """Says whether `value` is a PyTorch tensor on a GPU, without importing PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and bool(value.is_cuda)


class _StreamHandle(NamedTuple):
    """A raw CUDA stream, in the form that CuPy accepts from other libraries."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return _STREAM_PROTOCOL_VERSION, self.handle


@functools.lru_cache(maxsize=64)
def _borrowed_stream(handle: int, device: int) -> Any:
    """Wraps another library's stream for CuPy. `device` only keeps the cache's entries apart."""
    return import_cupy().cuda.Stream.from_external(_StreamHandle(handle))
