"""How a PyTorch tensor lies in memory, and how a kernel gets at that memory."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tilewright_runtime.tensors import Tensor


class Layout(NamedTuple):
    """A layout is everything about a tensor that is the same in each call of a captured graph."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: Any

    @staticmethod
    def of(tensor: Any) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def empty(self) -> Any:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def imposed_on(self, tensor: Any) -> Any:
        """Gives the tensor's values with these strides, in a copy if its own are different."""
        if tensor.stride() == self.strides:
            return tensor
        result = self.empty()
        # All elements along a broadcast dimension share one place, which is written once.
        distinct = tuple(slice(None if stride else 1) for stride in self.strides)
        result[distinct].copy_(tensor[distinct])
        return result

    def stand_in(self) -> Any:
        """Makes up a tensor, without drawing from the caller's random numbers."""
        values = torch.randn(self.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        return self.imposed_on(values.to(self.device, self.dtype))


def is_plain(value: Any) -> bool:
    """Says whether a value is a dense tensor that holds its values in memory and is no subclass."""
    return bool(
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.is_neg() or value.is_conj())
        and not (value._is_zerotensor() or torch._C._functorch.is_functorch_wrapped_tensor(value))
    )


def tensors_in(value: Any) -> Iterator[Any]:
    """Gives every tensor in a value, looking inside tuples, lists and dicts."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def storages_of(value: Any) -> frozenset[object]:
    """Names the memory under the tensors in a value, without keeping that memory alive."""
    return frozenset(StorageWeakRef(t.untyped_storage()) for t in tensors_in(value) if is_plain(t))


def memory_at(address: int, size_bytes: int) -> Any:
    """Gives a buffer over CPU memory, which its owner must keep alive."""
    return (ctypes.c_char * size_bytes).from_address(address)


def kernel_argument(tensor: Any, declared: Tensor) -> Any:
    """Gives a contiguous tensor's memory in the form that a kernel takes fastest.

    On the CPU the result does not keep the tensor alive. `Tensor.numpy` would, but it also forbids
    the caller ever to resize that tensor.
    """
    if tensor.is_cpu:
        memory = memory_at(tensor.const_data_ptr(), tensor.nbytes)
        return np.ndarray(declared.shape, declared.array_dtype, memory)
    tensor = tensor.view(torch.int8) if tensor.dtype is torch.bool else tensor
    return tensor.detach().view(declared.shape)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Gives the strides of a tensor without gaps whose dimensions lie in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for dimension in reversed(order):
        strides[dimension] = step
        step *= shape[dimension]
    return tuple(strides)
