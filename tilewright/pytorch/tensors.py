"""How a PyTorch tensor lies in memory, and how a kernel gets at that memory."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef

from tilewright_runtime.cpu.loader import Array
from tilewright_runtime.sizes import Point, capacities, most, shape_at
from tilewright_runtime.tensors import numpy_dtype


class Layout(NamedTuple):
    """A layout is everything about a tensor that is the same in each call of a captured graph.

    It may hold run-time sizes, and then only its form `at` one point makes or copies tensors.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: Any

    @staticmethod
    def of(tensor: Any) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def at(self, point: Point) -> "Layout":
        return Layout(shape_at(self.shape, point), shape_at(self.strides, point), *self[2:])

    def empty(self) -> Any:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def memory_order(self) -> list[int]:
        """Gives the dimensions from the outermost to the innermost. Those of size 1 keep their places.

        For a tensor with gaps or overlaps it gives the usual order, in which a copy of it would lie.
        """
        usual, shape = range(len(self.shape)), capacities(self.shape)
        by_stride = iter(
            sorted((n for n in usual if shape[n] > 1), key=lambda n: -most(self.strides[n]))
        )
        order = [next(by_stride) if shape[n] > 1 else n for n in usual]
        return order if self._has_strides(_dense_strides(self.shape, order)) else list(usual)

    def dense(self) -> "Layout":
        """Gives this layout if it has no gaps or overlaps, and else the usual one for its shape."""
        strides = _dense_strides(self.shape, self.memory_order())
        return self if self._has_strides(strides) else self._replace(strides=strides)

    def _has_strides(self, strides: Sequence[int]) -> bool:
        steps = zip(capacities(self.shape), self.strides, strides, strict=True)
        return all(own == other for size, own, other in steps if size > 1)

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
        values = values if self.dtype.is_floating_point else values.abs().floor()  # it may index
        return self.imposed_on(values.to(self.device, self.dtype))


def is_plain(value: Any) -> bool:
    """Says whether a value is a dense tensor that holds its values in memory and is no subclass.

    A fake tensor counts as one, since it stands for one while a template is captured.
    """
    return bool(
        type(value) in (torch.Tensor, torch.nn.Parameter, FakeTensor)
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


def as_array(tensor: Any, layout: Layout, dtype: str) -> Array:
    """Gives the elements of a tensor with this layout in its `memory_order`, as an array of `dtype`.

    It copies only if it must. `Tensor.numpy` would forbid the caller ever to resize the tensor.
    """
    on_host = layout.dense()._replace(device=torch.device("cpu")).imposed_on(tensor.cpu())
    memory = memory_at(on_host.const_data_ptr(), on_host.nbytes)
    memory.owner = on_host
    return np.ndarray([layout.shape[n] for n in layout.memory_order()], numpy_dtype(dtype), memory)


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Gives the strides of a tensor without gaps whose dimensions lie in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for dimension in reversed(order):
        strides[dimension] = step
        step *= shape[dimension]
    return tuple(strides)
