"""Keeps a region's packed weights for each module that calls it, as long as they are up to date.

A tensor's version counter cannot tell: it misses writes through `.data` or NumPy, and tensors made
in inference mode have none. So there are three other ways to notice a change.

- The bytes are compared with a copy. This suits any tensor, but reads it whole in each call.
- A large parameter's storage is marked as copy-on-write, though it has no second owner. PyTorch
  removes that mark, and copies nothing, whenever anybody asks for memory to write to.
  Buffers are not marked, because PyTorch 2.13 cannot write to a storage that has grown while marked.
- For a large weight in a mapped checkpoint, the system says whether any page has been written.
"""

import itertools
import os
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch

from tilewright.pytorch.mapped_files import Mappings, fault_count, is_written
from tilewright.pytorch.tensors import is_plain, memory_at
from tilewright_runtime.model import Model

# Up to here a comparison takes about as long as asking for a mark does.
_LARGEST_COMPARED_BYTES = 16 * 1024
_SAMPLE_BYTES = 64  # compared at the start and in the middle of a larger weight
_MOST_PACKINGS_IN_A_ROW = 3  # packing takes longer than an eager call

_address_of, _version_of = torch.Tensor.const_data_ptr, attrgetter("_version")


class _Markings:
    """Numbers each marking of a storage, so that one watch's new mark hides no write from another."""

    def __init__(self) -> None:
        self.latest = 0
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def mark(self, weight: Any) -> bool:
        """Marks a weight's storage, and says whether that mark can be relied on."""
        storage = weight.untyped_storage()
        if not storage.resizable():  # NumPy shares it, or it is a mapped file
            return False
        if not (torch._C._is_cow_tensor(weight) and storage in self._numbers):
            self.latest += 1
            self._numbers[storage] = self.latest
            with suppress(RuntimeError):  # PyTorch marks only what its own allocator gave out
                torch._lazy_clone(weight)
        return bool(torch._C._is_cow_tensor(weight))

    def numbers(self, weights: Sequence[Any]) -> list[int | None]:
        return [self._numbers.get(weight.untyped_storage()) for weight in weights]


_markings = _Markings()
_familiar = weakref.WeakSet[Any]()  # storages


def is_weight(tensor: Any) -> bool:
    """Says whether a tensor is a module's parameter or one of its buffers, which Dynamo marks."""
    return isinstance(tensor, torch.nn.Parameter) or bool(
        getattr(tensor, "_dynamo_static_input_type", None)
    )


def are_familiar(weights: Sequence[Any]) -> bool:
    """Says whether there are no weights, or some that this was asked about before."""
    storages = [weight.untyped_storage() for weight in weights if is_plain(weight)]
    is_familiar = not storages or any(storage in _familiar for storage in storages)
    _familiar.update(storages)
    return is_familiar


class Watch:
    """A watch is the state of some weights when they were packed. It does not keep them alive.

    A model has hundreds, and each call looks at all. So no check runs Python code for each one.
    """

    def __init__(self, weights: Sequence[Any], unmarkable: Container[int] = ()) -> None:
        """The weights at the `unmarkable` places are compared, whatever their size."""
        self._is_marked = [
            place not in unmarkable and _is_worth_marking(weight) and _markings.mark(weight)
            for place, weight in enumerate(weights)
        ]
        self._is_counted = [
            is_marked and not weight.is_inference()
            for weight, is_marked in zip(weights, self._is_marked, strict=True)
        ]
        self._versions = self._versions_of(weights)
        self._latest_marking = _markings.latest
        self._numbers = _markings.numbers(list(itertools.compress(weights, self._is_marked)))
        # Live views of what is compared on the host. The small ones are joined and compared at once.
        self._small, self._large = list[Any](), list[Any]()
        self._mapped: list[tuple[int, int]] = []
        self._harmless_faults = (
            0,
            0,
        )  # a process and its count, when its pages were last asked about
        self._is_compared_on_gpu = []
        mappings = Mappings()
        for weight, is_marked in zip(weights, self._is_marked, strict=True):
            self._is_compared_on_gpu.append(not (weight.is_cpu or is_marked))
            if weight.is_cpu:
                self._watch_memory(weight, is_marked, mappings)
        self._small_copy, self._large_copies = b"".join(self._small), list(map(bytes, self._large))
        self._gpu_copy = self._gpu_bits(weights) if any(self._is_compared_on_gpu) else None

    def _watch_memory(self, weight: Any, is_marked: bool, mappings: Mappings) -> None:
        address, size_bytes = weight.const_data_ptr(), _span_bytes(weight)
        if size_bytes <= _LARGEST_COMPARED_BYTES:
            self._small.append(memory_at(address, size_bytes))
            return
        if not is_marked and mappings.is_unwritten_file(address, size_bytes):
            self._mapped.append((address, size_bytes))
            is_marked = True
        if is_marked:
            # These also notice a write that no mark sees, if it replaces the whole weight.
            starts = (address, address + size_bytes // 2)
            self._small += [memory_at(start, _SAMPLE_BYTES) for start in starts]
        else:
            self._large.append(memory_at(address, size_bytes))

    def matches(self, weights: Sequence[Any]) -> bool:
        """Says whether weights that are still at the same addresses also have the same elements."""
        marked = list(itertools.compress(weights, self._is_marked))
        if not all(map(torch._C._is_cow_tensor, marked)):
            return False
        if (latest := _markings.latest) != self._latest_marking:
            if _markings.numbers(marked) != self._numbers:
                return False
            self._latest_marking = latest
        return (
            self._versions_of(weights) == self._versions
            and b"".join(self._small) == self._small_copy
            # Of Python's comparisons, only this one runs `memcmp` on a buffer without copying it.
            and all(map(bytes.startswith, self._large_copies, self._large))
            and not (self._mapped and self._is_mapping_written())
            and (self._gpu_copy is None or torch.equal(self._gpu_copy, self._gpu_bits(weights)))
        )

    def _is_mapping_written(self) -> bool:
        """Asks about each page only after some page fault, since a large model's take milliseconds."""
        faults = os.getpid(), fault_count()
        if faults != self._harmless_faults and is_written(self._mapped):
            return True
        self._harmless_faults = faults
        return False

    def only_unmarked(self, weights: Sequence[Any]) -> set[int]:
        """Gives the places of the weights that have lost their marks, if no version has changed."""
        if self._versions_of(weights) != self._versions:
            return set()
        marked = itertools.compress(enumerate(weights), self._is_marked)
        return {place for place, weight in marked if not torch._C._is_cow_tensor(weight)}

    def _versions_of(self, weights: Sequence[Any]) -> list[int]:
        return list(map(_version_of, itertools.compress(weights, self._is_counted)))

    def _gpu_bits(self, weights: Sequence[Any]) -> Any:
        """Joins the compared weights, so that a call waits once. As bytes, NaN is equal to itself."""
        compared = itertools.compress(weights, self._is_compared_on_gpu)
        return torch.cat([w.detach().contiguous().view(-1).view(torch.uint8) for w in compared])


def _span_bytes(weight: Any) -> int:
    """Gives the bytes from the start of a tensor's first element to the end of its last."""
    steps = zip(weight.shape, weight.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in steps)
    return int(weight.itemsize * (last + 1)) if weight.numel() else 0


def _is_worth_marking(weight: Any) -> bool:
    """Says whether a weight is a parameter that is large, or on a GPU, where comparing means waiting."""
    is_cheap = weight.is_cpu and _span_bytes(weight) <= _LARGEST_COMPARED_BYTES
    return isinstance(weight, torch.nn.Parameter) and not is_cheap


class _Binding:
    """A binding is a model with packed weights, and the state that those were packed from."""

    def __init__(
        self, weights: Sequence[Any], changes: int, forget: Callable[[object], None]
    ) -> None:
        self.watch = Watch(weights)
        self.model: Model | None = None
        self.changes = changes  # how many calls in a row have found the weights changed
        self._references = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]


class Bindings:
    """Bindings keeps a region's model for each living set of weights that it has been called with.

    Modules of one class share their graph, so each call may bring other weights.
    """

    def __init__(self) -> None:
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        _all_bindings.add(weakref.ref(self, _all_bindings.discard))

    def release(self, addresses: set[int]) -> None:
        """Lets go of each model that was packed from a weight at one of these addresses."""
        for key in list(self._bindings):
            if not addresses.isdisjoint(key):
                self._bindings.pop(key, None)

    def model_for(
        self, weights: Sequence[Any], pack: Callable[[Sequence[Any]], Model]
    ) -> Model | None:
        """Gives the model with these weights, which `pack` makes anew if they have changed.

        While they change from each call to the next, it gives None.
        """
        key = tuple(map(_address_of, weights))
        binding = self._bindings.get(key)
        if binding and binding.watch.matches(weights):
            binding.changes = 0
        else:
            changes = binding.changes + 1 if binding else 0
            # The old model is let go before the new one is made.
            binding = self._bindings[key] = _Binding(weights, changes, self._forgetting(key))
        if binding.model is None and binding.changes <= _MOST_PACKINGS_IN_A_ROW:
            binding.model = pack(weights)
            # A few of PyTorch's operators ask to write to what they only read, as weight norm does.
            if unmarkable := binding.watch.only_unmarked(weights):
                binding.watch = Watch(weights, unmarkable)
        return binding.model

    def _forgetting(self, key: tuple[int, ...]) -> Callable[[object], None]:
        """Gives what drops a binding when one of its weights is freed."""
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if bindings := owner():
                bindings._bindings.pop(key, None)

        return forget


_all_bindings = set[weakref.ref[Bindings]]()  # unlike a WeakSet, it is copied in one step


def release_packings(addresses: Iterable[int]) -> None:
    """Frees all that was packed from these weights. A region that runs again packs them again.

    Once a model has a program for ranges, those for its first shapes usually never run again.
    """
    wanted = set(addresses)
    for reference in _all_bindings.copy():
        if bindings := reference():
            bindings.release(wanted)
