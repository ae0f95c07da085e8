"""`CpuModel`, which runs all the kernels of a compiled model in one native call."""

import contextlib
import ctypes
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright_runtime.arguments import as_input, is_ready
from tilewright_runtime.cpu.binary import RUN_SYMBOL
from tilewright_runtime.cpu.loader import Array, aligned_bytes
from tilewright_runtime.cpu.native import LoadedObject, RuntimeCode, runtime
from tilewright_runtime.cpu.sequence import Entry, KernelSequence
from tilewright_runtime.errors import TuningError
from tilewright_runtime.forks import postponing_forks
from tilewright_runtime.gpu.arrays import Library
from tilewright_runtime.machine import usable_cores
from tilewright_runtime.model.files import Contents
from tilewright_runtime.model.manifest import FIRST_ARGUMENT, Manifest, Placed
from tilewright_runtime.model.processor import require_processor
from tilewright_runtime.model.running import Model, empty_array, index_error
from tilewright_runtime.sizes import Point, shape_at


class _Memory(NamedTuple):
    """The memory of one run in progress."""

    starts: list[int]  # the address of each of the manifest's regions
    outputs: list[Array]
    point: Point

    def copy_into(self, destination: Array, source: Placed) -> Array:
        region, offset_bytes = source.address
        start = self.starts[region] + offset_bytes
        ctypes.memmove(destination.ctypes.data, start, destination.nbytes)
        return destination


class CpuModel(Model):
    """A model that runs in this process. Each run in progress has an arena of its own."""

    runtime = "cpu"

    def __init__(self, manifest: Manifest, kernels: Sequence[LoadedObject], weights: Array) -> None:
        super().__init__(manifest, weights.size)
        self._kernels, self._weights = kernels, weights
        # Threads beyond the cores would only make each parallel loop wait for the scheduler.
        self.threads = min(manifest.processor.threads, usable_cores())
        self.hardware = f"{self.threads} thread(s)"
        entries = [
            Entry(kernels[step.kernel].address(RUN_SYMBOL), step.table, step.fault_offset)
            for step in manifest.steps
        ]
        self._sequence = KernelSequence(entries, self.threads)
        first_output = FIRST_ARGUMENT + len(self.inputs)
        self._copied_outputs = [
            (number, output)
            for number, output in enumerate(manifest.outputs)
            if output.address.region != first_output + number
        ]
        self._idle_arenas: list[Array] = []
        self._shapes = {tensor.shape for tensor in self.inputs + self.outputs}

    @classmethod
    def restored(cls, contents: Contents, what: str) -> "CpuModel":
        require_processor(contents.manifest.processor, what)
        *objects, runtime_code = contents.objects
        with postponing_forks():
            runtime(RuntimeCode(contents.details["runtime_checksum"], runtime_code))
            kernels = [LoadedObject(code, [RUN_SYMBOL]) for code in objects]
            return cls(contents.manifest, kernels, contents.weights)

    @property
    def weights(self) -> Array:
        """The bytes of the region `WEIGHTS`, which must not be changed."""
        return self._weights

    def run(self, feed: Mapping[str, Any]) -> list[Array]:
        with self._memory(feed) as memory:
            self._run_steps(memory)
            for number, source in self._copied_outputs:
                memory.copy_into(memory.outputs[number], source)
            return memory.outputs

    def run_at(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        library: Library | None = None,
        sizes: Sequence[int] = (),
    ) -> None:
        values, point = (
            (ctypes.c_int64 * len(sizes))(*sizes),
            dict(zip(self.dims, sizes, strict=True)),
        )
        # An empty tensor may have no address, and a masked read still touches a first element.
        starts = [
            *(start or ctypes.addressof(values) for start in inputs),
            *outputs,
            ctypes.addressof(values),
        ]
        arena = self._idle_arena()
        try:
            memory = _Memory([0, self._weights.ctypes.data, arena.ctypes.data, *starts], [], point)
            self._run_steps(memory)
            for number, source in self._copied_outputs:
                start = memory.starts[source.address.region] + source.address.offset_bytes
                ctypes.memmove(outputs[number], start, source.tensor.resized(point).size_bytes)
        finally:
            self._idle_arenas.append(arena)

    def trace(self, feed: Mapping[str, Any]) -> Iterator[list[Array]]:
        with self._memory(feed) as memory:
            for number, step in enumerate(self._manifest.steps):
                self._run_steps(memory, range(number, number + 1))
                yield [
                    memory.copy_into(empty_array(output.tensor.resized(memory.point)), output)
                    for output in step.outputs
                ]

    def _timed_runs(self, feed: Mapping[str, Any], runs: int) -> tuple[Array, Array]:
        durations_ns = np.zeros((runs, len(self._manifest.steps)), np.int64)
        with self._memory(feed) as memory:
            self._run_steps(memory)
            for row in durations_ns:
                self._run_steps(memory, durations_ns=row)
        return durations_ns / 1e9, durations_ns.sum(axis=1) / 1e9

    def _contents(self) -> Contents:
        compiled = runtime().compiled
        objects = [*(kernel.code for kernel in self._kernels), compiled.code]
        details = {"runtime_checksum": compiled.text_checksum}
        return Contents(self._manifest, self.runtime, details, objects, self._weights)

    @contextlib.contextmanager
    def _memory(self, feed: Mapping[str, Any]) -> Iterator[_Memory]:
        """Lends an arena that no other run is using, with new arrays for the outputs.

        It first says what is wrong with the feed, if anything is.
        """
        point, values = self.sizes_of(feed), self._in_order(feed)
        shapes = {shape: shape_at(shape, point) for shape in self._shapes}
        inputs = [
            x if is_ready(x, shapes[t.shape], t.array_dtype) else as_input(t.resized(point), x)
            for t, x in zip(self.inputs, values, strict=True)
        ]
        arena = self._idle_arena()
        try:
            outputs = [np.empty(shapes[t.shape], t.array_dtype) for t in self.outputs]
            regions = (
                self._weights,
                arena,
                *inputs,
                *outputs,
                np.array([*point.values()], np.int64),
            )
            yield _Memory([0, *(region.ctypes.data for region in regions)], outputs, point)
        finally:
            self._idle_arenas.append(arena)

    def _idle_arena(self) -> Array:
        with contextlib.suppress(IndexError):
            return self._idle_arenas.pop()
        try:
            return aligned_bytes(self.arena_bytes)
        except MemoryError:
            raise TuningError(
                f"a run of {self.name} needs {self.arena_bytes:,} bytes of memory, which the "
                f"system refused"
            ) from None

    def _run_steps(
        self, memory: _Memory, part: range | None = None, durations_ns: Array | None = None
    ) -> None:
        faulted = self._sequence.run(memory.starts, part, durations_ns)
        if faulted is not None:
            raise index_error(self._manifest.steps[faulted])
