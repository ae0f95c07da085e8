"""Keeps a kernel's packed weights for each module that calls it, as long as they are up to date.

A tensor's version counter cannot tell: it misses writes through `.data` or NumPy, and tensors made
in inference mode have none. So there are three other ways to notice a change.

- The bytes are compared with a copy. This suits any tensor, but reads it whole in each call.
- A large parameter's storage is marked as copy-on-write, though it has no second owner. PyTorch
  removes that mark, and copies nothing, whenever anybody asks for memory to write to.
  Buffers are not marked, because PyTorch 2.13 cannot write to a storage that has grown while marked.
- For a large weight in a mapped checkpoint, the system says whether any page has been written.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from tilewright.pytorch.mapped_files import is_unwritten_file, is_written
from tilewright.pytorch.tensors import memory_at
from tuner.kernels import Kernel

# Up to here a comparison takes about as long as the Python around a kernel's call.
_LARGEST_COMPARED_BYTES = 256 * 1024
_SAMPLE_BYTES = 64  # compared at the start and in the middle of a larger weight

# Several kernels may watch one storage. Each marking has a number, so that one kernel's new mark
# does not hide a write from the others.
_markings: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_numbers = itertools.count()


def is_weight(tensor: Any) -> bool:
    """Says whether a tensor is a module's parameter or one of its buffers, which Dynamo marks."""
    return isinstance(tensor, torch.nn.Parameter) or bool(
        getattr(tensor, "_dynamo_static_input_type", None)
    )


class Snapshot:
    """A snapshot is the state of one weight when it was packed. It does not keep the weight alive."""

    def __init__(self, weight: Any) -> None:
        self._place = _place_of(weight)
        address, steps = weight.const_data_ptr(), zip(weight.shape, weight.stride(), strict=True)
        span_bytes = weight.itemsize * (1 + sum((size - 1) * stride for size, stride in steps))
        self._marking: int | None = None
        self._mapped: tuple[int, int] | None = None
        self._gpu_copy: Any = None
        self._copies: list[tuple[bytes, Any]] = []
        if span_bytes > _LARGEST_COMPARED_BYTES:
            if isinstance(weight, torch.nn.Parameter):
                self._marking = _mark(weight)
            if weight.is_cpu:
                # These also notice a write that no mark sees, if it replaces the whole weight.
                self._copies = [_copy(address + n, _SAMPLE_BYTES) for n in (0, span_bytes // 2)]
                if self._marking is None and is_unwritten_file(address, span_bytes):
                    self._mapped = address, span_bytes
        if self._marking is None and self._mapped is None:
            if weight.is_cpu:
                self._copies = [_copy(address, span_bytes)]
            else:
                self._gpu_copy = _bits(weight).clone()

    def matches(self, weight: Any) -> bool:
        """Says whether the weight is still as it was when the snapshot was taken."""
        if _place_of(weight) != self._place or (self._mapped and is_written(*self._mapped)):
            return False
        if self._marking is not None and not (
            torch._C._is_cow_tensor(weight) and _markings[weight.untyped_storage()] == self._marking
        ):
            return False
        if self._gpu_copy is not None:
            return bool(torch.equal(self._gpu_copy, _bits(weight)))
        # Of Python's comparisons, only this one runs `memcmp` on a buffer without copying it.
        return all(copy.startswith(memory) for copy, memory in self._copies)


def _place_of(weight: Any) -> tuple[int, int, int]:
    """Gives a weight's address, the size of its storage, and its version if it has one."""
    version = 0 if weight.is_inference() else weight._version
    return weight.const_data_ptr(), weight.untyped_storage().nbytes(), version


def _copy(address: int, size_bytes: int) -> tuple[bytes, Any]:
    """Gives a copy of the bytes at an address, and a live view of them to compare it with."""
    memory = memory_at(address, size_bytes)
    return bytes(memory), memory


def _bits(weight: Any) -> Any:
    """Gives a weight as bytes, so that NaN compares equal to itself."""
    return weight.detach().contiguous().view(-1).view(torch.uint8)


def _mark(weight: Any) -> int | None:
    """Marks the weight's storage, and gives the marking's number, or None if no mark would do."""
    storage = weight.untyped_storage()
    if not storage.resizable():  # NumPy shares it, or it is a mapped file
        return None
    if not (torch._C._is_cow_tensor(weight) and storage in _markings):
        _markings[storage] = next(_numbers)
        with suppress(RuntimeError):  # PyTorch marks only what its own allocator gave out
            torch._lazy_clone(weight)
    return _markings[storage] if torch._C._is_cow_tensor(weight) else None


class _Binding(NamedTuple):
    """A binding is a kernel with packed weights, and the state that those were packed from."""

    kernel: Kernel
    snapshots: list[Snapshot]
    owned: object  # what must live as long as the kernel


class Bindings:
    """Bindings keeps one kernel bound to each living set of weights that it has been called with.

    Modules of one class share their graph, so each call may bring other weights.
    """

    def __init__(self) -> None:
        self._bindings: dict[tuple[object, ...], _Binding] = {}

    def kernel_for(
        self, weights: Sequence[Any], bind: Callable[[Sequence[Any]], tuple[Kernel, object]]
    ) -> Kernel:
        """Gives the kernel that is bound to these weights, and binds it anew if they have changed.

        `bind` packs the weights. It gives a kernel, and the copies that this kernel borrows.
        """
        key = tuple([(id(weight.untyped_storage()), weight.storage_offset()) for weight in weights])
        binding = self._bindings.get(key)
        if binding and all(map(Snapshot.matches, binding.snapshots, weights)):
            return binding.kernel
        snapshots = list(map(Snapshot, weights))
        kernel, copies = bind(weights)
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if bindings := owner():
                bindings._bindings.pop(key, None)

        watches = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
        self._bindings[key] = _Binding(kernel, snapshots, (copies, watches))
        return kernel
