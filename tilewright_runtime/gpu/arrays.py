"""Puts CuPy and PyTorch behind one interface.

A GPU kernel allocates its outputs with the library that its inputs came from, and runs on that
library's current stream.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from tilewright_runtime.cpu.loader import Array
from tilewright_runtime.gpu.device import import_cupy
from tilewright_runtime.tensors import numpy_dtype

ALIGNMENT_BYTES = 16  # kernels take it for granted, since it is their widest access
# CuPy's pool knows nothing of graphs, and does not say when one is gone. So these stay for ever.
_held_for_graphs: list[Any] = []


class View(NamedTuple):
    """A view is what a call has to know about an array on a device, whichever library owns it."""

    address: int
    shape: tuple[int, ...]
    dtype: str
    is_contiguous: bool

    @property
    def is_usable(self) -> bool:
        """Whether a kernel can use the array in place."""
        return self.is_contiguous and self.address % ALIGNMENT_BYTES == 0


class Form(NamedTuple):
    """A form is a shape with one library's own dtype, which that library compares quickly."""

    shape: tuple[int, ...]
    dtype: Any


class Library(Protocol):
    """A library is the owner of a call's arrays on one device: CuPy or PyTorch.

    Its allocations are ordered on its current stream, so an array may be dropped while a kernel that
    uses it is still queued. The device must be current while it allocates.
    """

    device: int

    def view(self, array: Any) -> View:
        """Describes one of this library's arrays."""

    def form(self, shape: tuple[int, ...], dtype: str) -> Form:
        """Puts a shape and the name of a dtype in this library's terms."""

    def addresses(self, values: Sequence[Any], forms: Sequence[Form]) -> list[int] | None:
        """Gives the address of each value, or None unless all can be used as they are.

        Each must be this library's array on this device, of its form, contiguous and aligned.
        """

    def empty(self, form: Form) -> tuple[Any, int]:
        """Allocates an uninitialised array on the device, and gives it with its address."""

    def copied(self, array: Any) -> Any:
        """Gives a contiguous copy of an array that is on the device."""

    def uploaded(self, array: Array) -> Any:
        """Copies a NumPy array to the device."""

    def stream(self) -> int:
        """Gives the handle of the library's current stream."""

    def hold_for_graph(self, array: Any) -> None:
        """Keeps a temporary that was allocated during a capture from being reused outside that graph."""


class CuPy:
    """The `Library` for CuPy's arrays."""

    def __init__(self, device: int) -> None:
        self._cupy, self.device = import_cupy(), device

    def view(self, array: Any) -> View:
        return View(array.data.ptr, array.shape, array.dtype.name, array.flags.c_contiguous)

    def form(self, shape: tuple[int, ...], dtype: str) -> Form:
        return Form(shape, numpy_dtype(dtype))

    def addresses(self, values: Sequence[Any], forms: Sequence[Form]) -> list[int] | None:
        found, array_type = [], self._cupy.ndarray
        for value, (shape, dtype) in zip(values, forms, strict=True):
            if not isinstance(value, array_type) or value.shape != shape or value.dtype != dtype:
                return None
            memory = value.data
            if memory.device_id != self.device or not value.flags.c_contiguous:
                return None
            if (address := memory.ptr) % ALIGNMENT_BYTES:
                return None
            found.append(address)
        return found

    def empty(self, form: Form) -> tuple[Any, int]:
        array = self._cupy.empty(form.shape, form.dtype)
        return array, array.data.ptr

    def copied(self, array: Any) -> Any:
        return array.copy(order="C")

    def uploaded(self, array: Array) -> Any:
        return self._cupy.asarray(array)

    def stream(self) -> int:
        handle: int = self._cupy.cuda.get_current_stream(self.device).ptr
        return handle

    def hold_for_graph(self, array: Any) -> None:
        _held_for_graphs.append(array)


class Torch:
    """The `Library` for PyTorch's tensors. The caller has already imported PyTorch."""

    def __init__(self, place: Any) -> None:
        """`place` is a `torch.device`."""
        self._torch, self._place, self.device = sys.modules["torch"], place, place.index or 0

    def view(self, array: Any) -> View:
        dtype = str(array.dtype).removeprefix("torch.")
        is_plain = array.is_contiguous() and not array.is_neg()  # a copy applies a pending negation
        return View(array.data_ptr(), tuple(array.shape), dtype, is_plain)

    def form(self, shape: tuple[int, ...], dtype: str) -> Form:
        return Form(shape, getattr(self._torch, dtype))

    def addresses(self, values: Sequence[Any], forms: Sequence[Form]) -> list[int] | None:
        found, tensor_type = [], self._torch.Tensor
        for value, (shape, dtype) in zip(values, forms, strict=True):
            if not isinstance(value, tensor_type) or value.shape != shape or value.dtype != dtype:
                return None
            if value.device != self._place or not value.is_contiguous() or value.is_neg():
                return None
            if (address := value.data_ptr()) % ALIGNMENT_BYTES:
                return None
            found.append(address)
        return found

    def empty(self, form: Form) -> tuple[Any, int]:
        tensor = self._torch.empty(form.shape, dtype=form.dtype, device=self._place)
        return tensor, tensor.data_ptr()

    def copied(self, array: Any) -> Any:
        return array.detach().clone(memory_format=self._torch.contiguous_format)

    def uploaded(self, array: Array) -> Any:
        raw = self._torch.frombuffer(bytearray(array.tobytes()), dtype=self._torch.uint8)
        dtype = getattr(self._torch, array.dtype.name)
        return raw.to(self._place).view(dtype).reshape(array.shape)

    def stream(self) -> int:
        # Inductor and Triton ask in this way too. The public call takes several microseconds.
        handle: int = self._torch._C._cuda_getCurrentRawStream(self.device)
        return handle

    def hold_for_graph(self, array: Any) -> None:
        """Does nothing, since PyTorch gives each graph a pool of its own."""


def workspace(library: Library, size_bytes: int) -> tuple[Any, int]:
    """Allocates plain bytes from a library, and gives their owner with their address."""
    return library.empty(library.form((size_bytes,), "int8")) if size_bytes else (None, 0)


def is_torch_cuda(value: Any) -> bool:
    """Says whether `value` is a PyTorch tensor on a GPU, without importing PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and bool(value.is_cuda)
