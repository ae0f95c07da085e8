"""`Model`, which runs all the kernels of a compiled model in one native call."""

import contextlib
import ctypes
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright_runtime.arguments import as_input
from tilewright_runtime.cpu.binary import RUN_SYMBOL
from tilewright_runtime.cpu.loader import Array, aligned_bytes
from tilewright_runtime.cpu.native import LoadedObject, runtime
from tilewright_runtime.cpu.sequence import Entry, KernelSequence
from tilewright_runtime.errors import ArgumentError, TuningError, alternatives, shown
from tilewright_runtime.forks import postponing_forks
from tilewright_runtime.integers import integer_in_range
from tilewright_runtime.machine import usable_cores
from tilewright_runtime.model.files import Contents, FilePath, read_file, write_file
from tilewright_runtime.model.manifest import FIRST_ARGUMENT, Manifest, Placed
from tilewright_runtime.model.processor import require_processor
from tilewright_runtime.model.profiling import LayerTime, Profile
from tilewright_runtime.tensors import Tensor

_USUAL_PROFILE_RUNS = 9  # enough for a median to ignore a few disturbed ones
_MOST_PROFILE_RUNS = 10_000


class _Memory(NamedTuple):
    """The memory of one run in progress."""

    starts: list[int]  # the address of each of the manifest's regions
    outputs: list[Array]

    def copy_into(self, destination: Array, source: Placed) -> Array:
        region, offset_bytes = source.address
        start = self.starts[region] + offset_bytes
        ctypes.memmove(destination.ctypes.data, start, destination.nbytes)
        return destination


class Model:
    """A model is a whole network, compiled for one kind of processor and for fixed input shapes.

        (scores,) = model.run({"image": image})

    `inputs` and `outputs` give the name, shape and dtype of each. Several threads may run one model
    at once. They share its weights, and each run in progress has an arena of its own.
    """

    def __init__(self, manifest: Manifest, kernels: Sequence[LoadedObject], weights: Array) -> None:
        self._manifest, self._kernels, self._weights = manifest, kernels, weights
        self.name = manifest.name
        self.inputs: tuple[Tensor, ...] = manifest.inputs
        self.outputs: tuple[Tensor, ...] = tuple(output.tensor for output in manifest.outputs)
        # Threads beyond the cores would only make each parallel loop wait for the scheduler.
        self.threads = min(manifest.processor.threads, usable_cores())
        entries = [
            Entry(kernels[step.kernel].address(RUN_SYMBOL), step.table, step.fault_offset)
            for step in manifest.steps
        ]
        self._sequence = KernelSequence(entries, self.threads)
        self._input_names = dict.fromkeys(tensor.name for tensor in self.inputs)
        first_output = FIRST_ARGUMENT + len(self.inputs)
        self._copied_outputs = [
            (number, output)
            for number, output in enumerate(manifest.outputs)
            if output.address.region != first_output + number
        ]
        self._idle_arenas: list[Array] = []

    @property
    def weights_bytes(self) -> int:
        """The size of the weights, in the form in which the kernels read them."""
        return self._weights.size

    @property
    def arena_bytes(self) -> int:
        """The memory that each run in progress needs, beside its inputs and outputs."""
        return self._manifest.arena_bytes

    def run(self, feed: Mapping[str, Any]) -> list[Array]:
        """Computes the outputs, as new arrays in the model's order. `feed` has each input by name."""
        with self._memory(self._checked_inputs(feed)) as memory:
            self._run_steps(memory)
            for number, source in self._copied_outputs:
                memory.copy_into(memory.outputs[number], source)
            return memory.outputs

    def trace(self, feed: Mapping[str, Any]) -> Iterator[list[Array]]:
        """Runs one layer at a time, and yields copies of its outputs as its kernel laid them out."""
        with self._memory(self._checked_inputs(feed)) as memory:
            for number, step in enumerate(self._manifest.steps):
                self._run_steps(memory, range(number, number + 1))
                yield [memory.copy_into(_empty(output.tensor), output) for output in step.outputs]

    def profile(self, feed: Mapping[str, Any], runs: int = _USUAL_PROFILE_RUNS) -> Profile:
        """Times each layer inside whole runs of the model, after one run that warms it up."""
        runs = integer_in_range("runs", runs, 1, _MOST_PROFILE_RUNS, ArgumentError)
        steps = self._manifest.steps
        durations_ns = np.zeros((runs, len(steps)), np.int64)
        with self._memory(self._checked_inputs(feed)) as memory:
            self._run_steps(memory)
            for row in durations_ns:
                self._run_steps(memory, durations_ns=row)
        medians_s = (np.median(durations_ns, axis=0) / 1e9).tolist()
        total_s = sum(medians_s)
        layers = tuple(
            LayerTime(step, median_s, median_s / total_s if total_s else 0.0)
            for step, median_s in zip(steps, medians_s, strict=True)
        )
        latency_s = float(np.median(durations_ns.sum(axis=1))) / 1e9
        return Profile(self.name, self.threads, runs, latency_s, layers)

    def save(self, path: FilePath) -> None:
        """Writes the model to one file, which `load` reads. A failure leaves an older file as it was."""
        objects = [kernel.code for kernel in self._kernels]
        write_file(path, Contents(self._manifest, objects, runtime().compiled, self._weights))

    def __repr__(self) -> str:
        def listed(tensors: Sequence[Tensor]) -> str:
            return ", ".join(f"{t.name}: {t.dtype}{list(t.shape)}" for t in tensors)

        return f"<Model {self.name} ({listed(self.inputs)}) -> ({listed(self.outputs)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Model cannot be pickled or copied; save it, and load that file")

    def _checked_inputs(self, feed: Mapping[str, Any]) -> list[Array]:
        """Gives the inputs in order as contiguous arrays, or says what is wrong with the feed."""
        names = self._input_names
        if not isinstance(feed, Mapping):
            raise ArgumentError(
                f"a model takes a dict from the names of its inputs ({', '.join(names)}) to "
                f"arrays, not a {type(feed).__name__}"
            )
        for name in feed:
            if name not in names:
                raise ArgumentError(
                    f"the model has no input {shown(name)}; {alternatives(name, names)}"
                )
        if missing := [name for name in names if name not in feed]:
            raise ArgumentError(f"missing input(s): {', '.join(missing)}")
        return [as_input(tensor, feed[tensor.name]) for tensor in self.inputs]

    @contextlib.contextmanager
    def _memory(self, inputs: Sequence[Array]) -> Iterator[_Memory]:
        """Lends an arena that no other run is using, with new arrays for the outputs."""
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            arena = self._new_arena()
        try:
            outputs = [_empty(tensor) for tensor in self.outputs]
            regions = (self._weights, arena, *inputs, *outputs)
            yield _Memory([0, *(region.ctypes.data for region in regions)], outputs)
        finally:
            self._idle_arenas.append(arena)

    def _new_arena(self) -> Array:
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
            raise ArgumentError(
                f"an index was out of range in layer {self._manifest.steps[faulted].name}; check "
                f"the values of the inputs that it takes its indices from"
            )


def _empty(tensor: Tensor) -> Array:
    return np.empty(tensor.shape, tensor.array_dtype)


def load(path: FilePath) -> Model:
    """Loads a model that `Model.save` wrote. Its weights are mapped from the file, not copied.

    The file holds machine code, so load only one that you would trust as a shared library. Raises
    InputError if it is damaged, is from a newer release, or needs another processor.
    """
    manifest, objects, runtime_code, weights = read_file(path)
    require_processor(manifest.processor, str(path))
    with postponing_forks():
        runtime(runtime_code)
        return Model(manifest, [LoadedObject(code, [RUN_SYMBOL]) for code in objects], weights)
