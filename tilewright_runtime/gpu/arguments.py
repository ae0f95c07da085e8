"""Turns what a caller passes into device arrays that a kernel can use, or says what is wrong with it."""

import numbers
from collections.abc import Iterable
from typing import Any

from tilewright_runtime.arguments import as_input, require_match
from tilewright_runtime.errors import ArgumentError
from tilewright_runtime.gpu.arrays import CuPy, Library, Torch, View, is_torch_cuda
from tilewright_runtime.gpu.device import import_cupy
from tilewright_runtime.tensors import Tensor

_DLPACK_CUDA = (2, 13)  # device memory, and managed memory


def device_of(value: Any) -> int | None:
    """Gives the number of the GPU that holds a value, or None if none does."""
    if is_torch_cuda(value):
        return int(value.device.index or 0)
    kind, device = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (0, 0)
    return int(device) if kind in _DLPACK_CUDA else None


def common_library(values: Iterable[Any], bound: Iterable[Any] = ()) -> Library | None:
    """Gives the library whose stream and allocator suit the values, or None if none is on a GPU.

    Arrays that were `bound` earlier must be on the same GPU, but may be of the other library.
    """
    own = [value for value in values if device_of(value) is not None]
    if len(set(map(is_torch_cuda, own))) > 1:
        raise ArgumentError(
            "PyTorch tensors and other arrays have different streams; give all as one kind, "
            "as with torch.from_dlpack"
        )
    arrays = [*own, *bound]
    devices = {device_of(array) or 0 for array in arrays}
    if len(devices) > 1:
        raise ArgumentError(f"the tensors are on GPUs {sorted(devices)}; move them to one")
    return _library_of(arrays[0]) if arrays else None


def view_of(array: Any) -> View:
    """Describes a CuPy array or a PyTorch tensor."""
    return _library_of(array).view(array)


def on_gpu(what: str, tensor: Tensor, value: Any) -> Any:
    """Gives the caller's own memory as a PyTorch tensor or a CuPy array, after checking its type."""
    if device_of(value) is None:
        raise ArgumentError(
            f"{what} must be on the GPU, as a CuPy array or a CUDA tensor; this "
            f"{type(value).__name__} is not"
        )
    cupy = import_cupy()
    is_known = is_torch_cuda(value) or isinstance(value, cupy.ndarray)
    array = value if is_known else cupy.from_dlpack(value)
    view = view_of(array)
    require_match(what, tensor, view.shape, view.dtype)
    return array


def as_gpu_input(tensor: Tensor, value: Any, library: Library) -> Any:
    """Gives `value` as a contiguous, aligned array, which is a copy only if the caller's is not one."""
    if not tensor.shape and isinstance(value, numbers.Real):
        return library.uploaded(as_input(tensor, value))
    array = on_gpu(f"input {tensor.name}", tensor, value)
    return array if library.view(array).is_usable else library.copied(array)


def _library_of(array: Any) -> Library:
    return Torch(array.device) if is_torch_cuda(array) else CuPy(device_of(array) or 0)
