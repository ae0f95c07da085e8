"""Calls a loaded kernel with as little Python as possible, on arrays that need no conversion.

Whatever depends only on the kernel, the library and the device is worked out once. A call then
compares each array with its form, puts the addresses in a table, and launches.
"""

import ctypes
import operator
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright_runtime.errors import ArgumentError
from tilewright_runtime.gpu.arrays import Library, workspace
from tilewright_runtime.gpu.device import OnDevice, import_cupy
from tilewright_runtime.gpu.loader import GpuExecutable
from tilewright_runtime.gpu.memory import FAULT_BYTES, aligned, copy_now
from tilewright_runtime.sizes import Point
from tilewright_runtime.tensors import Tensor


class Signature(NamedTuple):
    """A signature says what a call is given, and what was fixed before it."""

    slots: Sequence[str]  # the names of all inputs, in the order of the kernel's table
    inputs: Sequence[Tensor]  # those that each call gives and only reads, in its order
    outputs: Sequence[Tensor]
    fixed: Mapping[str, int]  # the addresses of the other inputs
    packed: int | None  # the address of the packed data, or None if each call has to pack
    fault: str  # the message for an index that is out of range
    point: Point  # the value of each dim, in the order of the table
    updates: Mapping[str, str]  # for each output that is written into an input, that one's name


class KeptWorkspace(threading.local):
    """The workspace that one thread used last, and the stream that it belongs to.

    Calls on one stream run in order, so they may share it. Two threads may not, even on one stream,
    since their launches interleave.
    """

    stream: int | None = None
    owner: Any = None
    address = 0


class GpuCaller:
    """A caller runs one executable on the arrays of one library. Several threads may use it at once."""

    def __init__(
        self, executable: GpuExecutable, library: Library, signature: Signature, kept: KeptWorkspace
    ) -> None:
        """The callers of one kernel for different sizes share what is `kept`."""
        slots, inputs, outputs, fixed, packed, self._fault, point, updates = signature
        self._running = executable.running_at(point)
        self._executable, self._library, self._packed = executable, library, packed
        self._runtime = import_cupy().cuda.runtime
        self._input_forms = [library.form(tensor.shape, tensor.dtype) for tensor in inputs]
        self._output_forms = [library.form(tensor.shape, tensor.dtype) for tensor in outputs]
        self._all_forms = self._input_forms + self._output_forms
        self._sizes_bytes = [tensor.size_bytes for tensor in (*inputs, *outputs)]

        # A call has the addresses of its inputs, its outputs, the fixed inputs, the dims' values, the
        # packed data and the scratch, in that order. `_in_table_order` sorts them for the kernel.
        self._fixed = [*fixed.values(), *point.values()]
        given = len(inputs) + len(outputs)
        places = {tensor.name: place for place, tensor in enumerate(inputs)}
        places |= {name: place for place, name in enumerate(fixed, given)}
        places |= {
            updates[y.name]: n for n, y in enumerate(outputs, len(inputs)) if y.name in updates
        }
        order = [
            *(places[name] for name in slots),
            *range(len(inputs), given),
            *range(-2 - len(point), 0),
        ]
        self._in_table_order = operator.itemgetter(*order)

        # The workspace holds the scratch, and after it the packed data if each call packs.
        binary = executable.binary
        self._packed_offset = aligned(binary.scratch_bytes)
        self._workspace_bytes = self._packed_offset + (binary.packed_bytes if packed is None else 0)
        self._must_pack = packed is None and bool(binary.bind)
        self._fault_offset = binary.fault_offset
        self._kept = kept

    def call(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any] | None:
        """Queues a call and gives its outputs, which are new arrays if `outputs` is empty.

        It does nothing and gives None unless every array can be used exactly as it is.
        """
        library = self._library
        if outputs:
            addresses = library.addresses((*inputs, *outputs), self._all_forms)
            if addresses is None or self._has_overlap(addresses):
                return None
        elif not (addresses := library.addresses(inputs, self._input_forms)):
            return None  # also if there is no array to say which library the caller wants
        with OnDevice(self._runtime, library.device):
            if not outputs:
                outputs = []
                for form in self._output_forms:
                    array, address = library.empty(form)
                    outputs.append(array)
                    addresses.append(address)
            self.launch(addresses)
        return outputs

    def launch(self, addresses: Sequence[int]) -> None:
        """Queues a call on the inputs and outputs at these addresses. The device must be current."""
        stream = self._library.stream()
        # Only a kernel with a workspace has to know, and an index check is made in the workspace.
        is_captured = bool(self._workspace_bytes and self._runtime.streamIsCapturing(stream))
        _owner, scratch = self._workspace(stream, is_captured)
        packed = scratch + self._packed_offset if self._packed is None else self._packed
        table = self._in_table_order((*addresses, *self._fixed, packed, scratch))
        if self._must_pack:
            self._executable.binding.start(table, stream)
        self._running.start(table, stream)
        if self._fault_offset is not None and not is_captured:  # a capture cannot wait
            flag, source = ctypes.c_int32(), scratch + self._fault_offset
            copy_now(self._runtime, ctypes.addressof(flag), source, FAULT_BYTES, stream)
            if flag.value:
                raise ArgumentError(self._fault)

    def _workspace(self, stream: int, is_captured: bool) -> tuple[Any, int]:
        """Gives memory that no other call can be using, as its owner and its address."""
        if is_captured:  # the graph may be replayed on any stream, so it gets memory of its own
            owner, address = workspace(self._library, self._workspace_bytes)
            self._library.hold_for_graph(owner)
            return owner, address
        kept = self._kept
        if kept.stream != stream:
            kept.owner, kept.address = workspace(self._library, self._workspace_bytes)
            kept.stream = stream
        return kept.owner, kept.address

    def _has_overlap(self, addresses: Sequence[int]) -> bool:
        """Says whether an output shares memory with an input or with another output."""
        sizes_bytes = self._sizes_bytes
        for output in range(len(self._input_forms), len(addresses)):
            start = addresses[output]
            stop = start + sizes_bytes[output]
            for other in range(output):
                if addresses[other] < stop and start < addresses[other] + sizes_bytes[other]:
                    return True
        return False
