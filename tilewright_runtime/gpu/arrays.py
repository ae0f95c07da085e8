"""CuPy and PyTorch behind one face. Each call allocates and runs as the caller's library would."""

import functools
import sys
from typing import Any, NamedTuple, Protocol

from tilewright_runtime.cpu.loader import Array
from tilewright_runtime.gpu.device import import_cupy
from tilewright_runtime.tensors import numpy_dtype


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: str
    is_contiguous: bool
    device: int


class Library(Protocol):
    """Its allocations are in the order of its current stream, so dropping one early is safe."""

    def view(self, array: Any) -> View: ...
    def empty(self, shape: tuple[int, ...], dtype: str) -> Any: ...
    def copied(self, array: Any) -> Any: ...
    def uploaded(self, array: Array) -> Any: ...
    def stream(self) -> Any: ...


class CuPy:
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
        return (
            raw.to(self._device).view(getattr(self._torch, array.dtype.name)).reshape(array.shape)
        )

    def stream(self) -> Any:
        handle = self._torch.cuda.current_stream(self._device).cuda_stream
        return _borrowed_stream(handle, self._device.index)


def is_torch_cuda(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and bool(value.is_cuda)


class _StreamHandle(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@functools.lru_cache(maxsize=64)
def _borrowed_stream(handle: int, device: int) -> Any:
    return import_cupy().cuda.Stream.from_external(_StreamHandle(handle))
