"""`GpuModel`, which replays all the kernels of a compiled model as one CUDA graph.

A graph has its addresses built in. So the inputs and outputs have fixed places after the arena, and a
run is a copy for each input, one launch of the graph, and a copy for each output.
"""

import ctypes
import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright_runtime.arguments import as_input
from tilewright_runtime.cpu.loader import Array
from tilewright_runtime.cpu.sequence import Address
from tilewright_runtime.errors import ArgumentError
from tilewright_runtime.gpu.arguments import as_gpu_input, common_library
from tilewright_runtime.gpu.arrays import Form, Library, workspace
from tilewright_runtime.gpu.binary import GpuBinary
from tilewright_runtime.gpu.device import OnDevice, import_cupy
from tilewright_runtime.gpu.graphs import Queue, captured_graph
from tilewright_runtime.gpu.loader import GpuExecutable
from tilewright_runtime.gpu.memory import FAULT_BYTES, aligned, allocate, copy_now, queue_copy
from tilewright_runtime.model.files import Contents
from tilewright_runtime.model.manifest import FIRST_ARGUMENT, Manifest, Step
from tilewright_runtime.model.processor import require_gpu
from tilewright_runtime.model.running import Model, empty_array, index_error

# While profiling, the device is first given this many times the work that it takes to keep it busy
# until the host has queued every layer. Otherwise a short layer's time would be the host's.
_BACKLOG_MARGIN, _MOST_BACKLOG_RUNS = 2, 200


class _Regions(NamedTuple):
    """The device addresses at which the manifest's regions start."""

    starts: Sequence[int]

    def at(self, address: Address) -> int:
        return self.starts[address.region] + address.offset_bytes


class _Forms(NamedTuple):
    """A model's inputs and outputs, in the terms of one library."""

    library: Library
    inputs: Sequence[Form]
    outputs: Sequence[Form]


class _Given(NamedTuple):
    """The inputs of one run, which are contiguous and of the right types."""

    arrays: Sequence[Any]  # they own the memory
    addresses: Sequence[int]
    forms: _Forms | None  # None if they are on the host


class GpuModel(Model):
    """A model on the GPU that was current when it was made.

    It has one arena, so runs take turns: on the host by a lock, and on the device by an event.
    """

    runtime = "cuda"
    threads = 1

    def __init__(
        self, manifest: Manifest, kernels: Sequence[GpuExecutable], weights: Array
    ) -> None:
        """Copies the weights to the device, and captures the graph."""
        super().__init__(manifest, weights.size)
        self._cuda = cuda = import_cupy().cuda
        self._runtime, self._kernels = cuda.runtime, kernels
        self._device = cuda.runtime.getDevice()
        self.hardware = cuda.runtime.getDeviceProperties(self._device)["name"].decode()
        self._latest_forms: _Forms | None = None
        self._lock, self._finished = threading.Lock(), cuda.Event(disable_timing=True)
        self._stream = cuda.Stream(non_blocking=True)  # for runs on the host's arrays

        self._inputs_bytes = [tensor.size_bytes for tensor in self.inputs]
        self._outputs_bytes = [tensor.size_bytes for tensor in self.outputs]
        sizes_bytes = map(
            aligned, (manifest.arena_bytes, *self._inputs_bytes, *self._outputs_bytes)
        )
        *self._offsets, self._memory_bytes = itertools.accumulate(sizes_bytes, initial=0)

        # The graph copies each step's fault flag to the host, before a later step reuses its place.
        self._checked_steps = [step for step in manifest.steps if step.fault_offset is not None]
        self._flags_memory = cuda.alloc_pinned_memory(
            FAULT_BYTES * max(len(self._checked_steps), 1)
        )
        self._flags = (ctypes.c_int32 * len(self._checked_steps)).from_address(
            self._flags_memory.ptr
        )

        with OnDevice(self._runtime, self._device):
            self._weights = allocate(weights.size, f"the weights of {self.name}")
            self._copy_now(self._weights.ptr, weights.ctypes.data, weights.size)
            self._memory, self._regions = self._new_memory()
            self._graph = self._captured_graph()

    @classmethod
    def restored(cls, contents: Contents, what: str) -> "GpuModel":
        require_gpu(contents.manifest.processor, what)
        binaries = map(GpuBinary.from_json, contents.objects, contents.details["kernels"])
        return cls(contents.manifest, list(map(GpuExecutable, binaries)), contents.weights)

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        """Computes the outputs, as new arrays of the inputs' kind and in the model's order.

        For CuPy arrays or CUDA tensors it only queues work on their library's current stream, unless
        the model takes indices from data: then it waits to learn whether they were in range.
        """
        values = self._in_order(feed)
        with OnDevice(self._runtime, self._device):
            _arrays, inputs, forms = self._given(values)
            if forms is None:
                outputs = list(map(empty_array, self.outputs))
                self._run(inputs, [array.ctypes.data for array in outputs], None)
                return outputs
            allocated = list(map(forms.library.empty, forms.outputs))
            self._run(inputs, [address for _, address in allocated], forms.library)
            return [array for array, _ in allocated]

    def run_at(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        library: Library | None = None,
        sizes: Sequence[int] = (),
    ) -> None:
        with OnDevice(self._runtime, self._device):
            self._run(inputs, outputs, library)

    def trace(self, feed: Mapping[str, Any]) -> Iterator[list[Array]]:
        with OnDevice(self._runtime, self._device):
            _memory, regions = self._new_memory()  # so that other runs go on between the layers
            self._load_inputs(feed, regions)
        for step in self._manifest.steps:
            outputs = [empty_array(output.tensor) for output in step.outputs]
            flag = ctypes.c_int32()
            with OnDevice(self._runtime, self._device):
                self._queue_step(step, regions, self._stream.ptr, ctypes.addressof(flag))
                for array, output in zip(outputs, step.outputs, strict=True):
                    self._copy_now(array.ctypes.data, regions.at(output.address), array.nbytes)
            if flag.value:
                raise index_error(step)
            yield outputs

    def _timed_runs(self, feed: Mapping[str, Any], runs: int) -> tuple[Array, Array]:
        """Times whole runs as replays of the graph, and layers between events, which add a little."""
        steps, stream = self._manifest.steps, self._stream
        layers_s, wholes_s = np.zeros((runs, len(steps))), np.zeros(runs)
        with self._lock, OnDevice(self._runtime, self._device):
            events = [self._cuda.Event() for _ in range(len(steps) + 2)]
            self._runtime.streamWaitEvent(stream.ptr, self._finished.ptr)
            self._load_inputs(feed, self._regions)
            try:
                (whole_s, *_), queueing_s = self._timed_run(events, backlog=0)
                self._require_no_fault()
                backlog = math.ceil(_BACKLOG_MARGIN * queueing_s / max(whole_s, 1e-6))
                for run in range(runs):
                    times_s, _ = self._timed_run(events, min(backlog, _MOST_BACKLOG_RUNS))
                    wholes_s[run], layers_s[run] = times_s[0], times_s[1:]
            finally:
                self._finished.record(stream)
        return layers_s, wholes_s

    def _timed_run(self, events: Sequence[Any], backlog: int) -> tuple[list[float], float]:
        """Gives the seconds of one replay and then of each step, and how long the host took to queue."""
        stream = self._stream
        for _ in range(backlog):
            self._graph.launch(stream)
        started = time.perf_counter()
        events[0].record(stream)
        self._graph.launch(stream)
        events[1].record(stream)
        for step, event in zip(self._manifest.steps, events[2:], strict=True):
            self._queue_step(step, self._regions, stream.ptr)
            event.record(stream)
        queueing_s = time.perf_counter() - started
        stream.synchronize()
        pairs = itertools.pairwise(events)
        return [self._cuda.get_elapsed_time(*pair) / 1e3 for pair in pairs], queueing_s

    def _contents(self) -> Contents:
        weights = np.empty(self.weights_bytes, np.uint8)
        with OnDevice(self._runtime, self._device):
            self._copy_now(weights.ctypes.data, self._weights.ptr, weights.size)
        binaries = [kernel.binary for kernel in self._kernels]
        details = {"kernels": [binary.to_json() for binary in binaries]}
        objects = [binary.code for binary in binaries]
        return Contents(self._manifest, self.runtime, details, objects, weights)

    def _given(self, values: Sequence[Any]) -> _Given:
        """Checks the inputs, and copies any that is not contiguous. It is quick for the usual ones."""
        forms = self._latest_forms
        if forms and (addresses := forms.library.addresses(values, forms.inputs)):
            return _Given(values, addresses, forms)
        library = common_library(values)
        if library is None:
            arrays = list(map(as_input, self.inputs, values))
            return _Given(arrays, [array.ctypes.data for array in arrays], None)
        if library.device != self._device:
            raise ArgumentError(
                f"the inputs are on GPU {library.device}, and the model is on GPU {self._device}; "
                f"move them, or load the model while their GPU is the current one"
            )
        arrays = list(map(as_gpu_input, self.inputs, values, itertools.repeat(library)))
        forms = self._latest_forms = _Forms(
            library,
            [library.form(tensor.shape, tensor.dtype) for tensor in self.inputs],
            [library.form(tensor.shape, tensor.dtype) for tensor in self.outputs],
        )
        return _Given(arrays, [library.view(array).address for array in arrays], forms)

    def _run(self, inputs: Sequence[int], outputs: Sequence[int], library: Library | None) -> None:
        if library is None:
            self._replay(inputs, outputs, self._stream.ptr, must_wait=True)
        elif self._runtime.streamIsCapturing(stream := library.stream()):
            self._join_capture(inputs, outputs, library)
        else:
            self._replay(inputs, outputs, stream, must_wait=bool(self._checked_steps))

    def _replay(
        self, inputs: Sequence[int], outputs: Sequence[int], stream: int, must_wait: bool
    ) -> None:
        """Queues a run after the one before it, whichever stream that was on."""
        runtime = self._runtime
        with self._lock:
            runtime.streamWaitEvent(stream, self._finished.ptr)
            try:
                self._queue_inputs(inputs, self._regions, stream)
                runtime.graphLaunch(self._graph.graphExec, stream)
                self._queue_outputs(outputs, self._regions, stream)
            finally:  # even after Ctrl-C, the next run must wait for what was queued
                runtime.eventRecord(self._finished.ptr, stream)
            if must_wait:
                runtime.streamSynchronize(stream)
                self._require_no_fault()

    def _join_capture(
        self, inputs: Sequence[int], outputs: Sequence[int], library: Library
    ) -> None:
        """Adds a run to the caller's own graph, which cannot launch ours or wait for an index check."""
        owner, address = workspace(library, self._memory_bytes)
        regions, stream = self._regions_from(address), library.stream()
        library.hold_for_graph(owner)
        self._queue_inputs(inputs, regions, stream)
        for step in self._manifest.steps:
            self._queue_step(step, regions, stream)
        self._queue_outputs(outputs, regions, stream)

    def _captured_graph(self) -> Any:
        flags = itertools.count(self._flags_memory.ptr, FAULT_BYTES)
        waves: dict[int, list[Queue]] = defaultdict(list)
        for step in self._manifest.steps:
            flag = None if step.fault_offset is None else next(flags)
            waves[step.wave].append(partial(self._queue_step, step, self._regions, flag=flag))
        return captured_graph(list(waves.values()))

    def _new_memory(self) -> tuple[Any, _Regions]:
        """Allocates an arena with places for the inputs and outputs, and gives its owner too."""
        memory = allocate(self._memory_bytes, f"a run of {self.name}")
        return memory, self._regions_from(memory.ptr)

    def _regions_from(self, arena: int) -> _Regions:
        return _Regions([0, self._weights.ptr, *(arena + offset for offset in self._offsets)])

    def _load_inputs(self, feed: Mapping[str, Any], regions: _Regions) -> None:
        """Copies a feed to its places, and waits until it is there."""
        given = self._given(self._in_order(feed))
        if given.forms:
            self._runtime.streamSynchronize(given.forms.library.stream())
        self._queue_inputs(given.addresses, regions, self._stream.ptr)
        self._stream.synchronize()

    def _queue_inputs(self, sources: Sequence[int], regions: _Regions, stream: int) -> None:
        places = regions.starts[FIRST_ARGUMENT:]
        for place, source, size_bytes in zip(places, sources, self._inputs_bytes, strict=False):
            queue_copy(self._runtime, place, source, size_bytes, stream)

    def _queue_outputs(self, destinations: Sequence[int], regions: _Regions, stream: int) -> None:
        copies = zip(destinations, self._manifest.outputs, self._outputs_bytes, strict=True)
        for destination, output, size_bytes in copies:
            queue_copy(self._runtime, destination, regions.at(output.address), size_bytes, stream)

    def _queue_step(
        self, step: Step, regions: _Regions, stream: int, flag: int | None = None
    ) -> None:
        """Queues a step's launches, and a copy of its fault flag to the address `flag` if it has one."""
        table = list(map(regions.at, step.table))
        self._kernels[step.kernel].running.start(table, stream)
        if flag is not None and step.fault_offset is not None:
            queue_copy(self._runtime, flag, table[-1] + step.fault_offset, FAULT_BYTES, stream)

    def _copy_now(self, destination: int, source: int, size_bytes: int) -> None:
        copy_now(self._runtime, destination, source, size_bytes, self._stream.ptr)

    def _require_no_fault(self) -> None:
        """Raises the error of the first step that met a bad index in the replay that just ended."""
        for step, flag in zip(self._checked_steps, self._flags, strict=True):
            if flag:
                raise index_error(step)
