"""Checks a candidate's tensors on the GPU, so that only one flag has to come back to the host.

The kernels of `inspection.cuh` apply the rules of `Case.problem`. If they raise the alarm, the tensors
are copied to the host, which says what is wrong.
"""

import functools
import math
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np

from codegen.cuda.compiler import compile_cubin
from measure.cases import GUARD_BYTES, POISON, Case, Guarded, poison_range
from measure.reference.expectation import Expectation
from measure.reference.grids import Array
from tensor_ir.program import Program
from tensor_ir.rounding import ceil_div
from tensor_ir.targets.host_gpu import host_gpu
from tilewright_runtime.caching import cached_property
from tilewright_runtime.gpu.binary import GpuBinary, Launch
from tilewright_runtime.gpu.device import import_cupy
from tilewright_runtime.gpu.loader import GpuExecutable
from tilewright_runtime.gpu.memory import queue_copy
from tilewright_runtime.tensors import INTEGERS, Tensor

SOURCE = resources.files(__package__).joinpath("inspection.cuh").read_text()
_BLOCK_THREADS = 256  # as in the source
_IN_RANGE, _ANYTHING, _NAN = range(3)  # the source's `Rule`
_BLOCKS_PER_MULTIPROCESSOR = 8
_WORD_BYTES = 8
_POISONED_WORD = POISON * 0x0001_0001_0001_0001


@functools.cache
def _machine_code(architecture: str) -> bytes:
    return compile_cubin(SOURCE, architecture)[0]


def _uploaded(array: Array) -> Any:
    """Copies an array to the GPU as plain bytes, since CuPy lacks some of our dtypes."""
    return import_cupy().asarray(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


class Mirror:
    """A mirror is a guarded array of the host, and its twin on the device."""

    def __init__(self, host: Guarded) -> None:
        self.host, self.device = host, _uploaded(host.memory)
        self.address = self.device.data.ptr + GUARD_BYTES
        self.words = host.memory.size // _WORD_BYTES

    def fetch(self, part: slice = slice(None)) -> None:
        self.device[part].get(out=self.host.memory[part])

    def is_intact(self) -> bool:
        """Tells whether the guard zones on the device still hold only poison."""
        self.fetch(slice(GUARD_BYTES))
        self.fetch(slice(GUARD_BYTES + self.host.bytes.size, None))
        return self.host.is_intact()


class _Jobs:
    """A list of launches of the inspecting kernels. It owns the device memory that they point to."""

    def __init__(self, alarm: Any) -> None:
        self._alarm = alarm
        self._owned: list[Any] = []
        self._launches: list[Launch] = []
        self._table: list[int] = []

    def keep(self, array: Array) -> int:
        """Copies an array to the GPU, and gives its address there."""
        self._owned.append(_uploaded(array))
        return int(self._owned[-1].data.ptr)

    def add(self, kernel: str, data: int, count: int, *fields: int) -> None:
        """Adds a launch over `count` items at the address `data`. `fields` are the rest of its job."""
        threads = _threads_for(count)
        job = np.array([data, count, threads, self._alarm.data.ptr, *fields], np.uint64)
        arguments = ((len(self._table), 0),)
        self._launches.append(
            Launch(kernel, threads // _BLOCK_THREADS, _BLOCK_THREADS, 0, arguments)
        )
        self._table.append(self.keep(job))

    @cached_property
    def _executable(self) -> GpuExecutable:
        code = _machine_code(host_gpu().architecture)
        return GpuExecutable(GpuBinary(code, (), tuple(self._launches), {}, 0, 0, frozenset()))

    def run(self) -> None:
        """Queues the launches on CuPy's current stream, which its copies use too."""
        self._executable.running.start(self._table, import_cupy().cuda.get_current_stream().ptr)


def _threads_for(count: int) -> int:
    most_blocks = _BLOCKS_PER_MULTIPROCESSOR * host_gpu().multiprocessors
    return _BLOCK_THREADS * min(ceil_div(max(count, 1), _BLOCK_THREADS), most_blocks)


class Inspector:
    """An inspector holds one case on the GPU, and judges what candidates make of it."""

    def __init__(self, program: Program, case: Case, outputs: Sequence[Mirror]) -> None:
        self._program, self._case, self._outputs = program, case, outputs
        self._inputs = [Mirror(guarded) for guarded in case.guarded]
        inputs = dict(zip((tensor.name for tensor in program.inputs), self._inputs, strict=True))
        written = dict(zip((tensor.name for tensor in program.outputs), outputs, strict=True))
        # An update works on a copy of its input, in the output's memory.
        self._updates = [(written[output], inputs[source]) for output, source in program.updates]
        inputs |= {source: written[output] for output, source in program.updates}
        self.addresses = [mirror.address for mirror in (*inputs.values(), *outputs)]
        self._alarm = _uploaded(np.zeros(1, np.int32))
        self._poisoning, self._judging, recording = (_Jobs(self._alarm) for _ in range(3))
        for mirror in self._inputs:
            sums = self._judging.keep(np.zeros(_threads_for(mirror.words), np.uint64))
            job = mirror.device.data.ptr, mirror.words, sums
            recording.add("tw_record_checksums", *job)
            self._judging.add("tw_compare_checksums", *job)
        for tensor, mirror, expected in zip(
            program.outputs, outputs, case.expectations, strict=True
        ):
            self._poisoning.add("tw_poison", mirror.device.data.ptr, mirror.words, _POISONED_WORD)
            self._add_judging(tensor, mirror, expected)
        recording.run()
        import_cupy().cuda.Device().synchronize()

    def poison_outputs(self) -> None:
        """Fills the outputs with poison, but those of updates with their inputs."""
        self._poisoning.run()
        cuda = import_cupy().cuda
        for output, source in self._updates:
            copy = output.address, source.address, source.host.bytes.size
            queue_copy(cuda.runtime, *copy, cuda.get_current_stream().ptr)

    def problem(self, is_scratch_intact: bool) -> str | None:
        """Gives what a kernel that has finished did wrong, or None."""
        self._alarm.data.memset(0, self._alarm.size)
        self._judging.run()
        is_intact = is_scratch_intact and all(mirror.is_intact() for mirror in self._outputs)
        if is_intact and not self._alarm.get().any():
            return None
        for mirror in (*self._inputs, *self._outputs):
            mirror.fetch()
        written = [mirror.host for mirror in self._outputs]
        return self._case.problem(self._program, written, is_scratch_intact)

    def _add_judging(self, tensor: Tensor, output: Mirror, expected: Expectation) -> None:
        dtype, is_float = tensor.array_dtype, tensor.dtype not in INTEGERS
        sign = 0 if dtype.kind in "ub" else 1 << (8 * dtype.itemsize - 1)
        infinity = int(np.array(np.inf, dtype).view(f"u{dtype.itemsize}")) if is_float else 0
        rules = np.full(expected.low.shape, _IN_RANGE, np.uint8)
        rules[expected.is_nan & is_float] = _NAN
        rules[np.broadcast_to(expected.is_unknown, rules.shape)] = _ANYTHING
        ends = (np.asarray(end, dtype) for end in (expected.low, expected.high))
        addresses = map(self._judging.keep, (expected.flat_places(), *ends, rules))
        fields = dtype.itemsize, sign, infinity, *poison_range(dtype), rules.size, *addresses
        self._judging.add("tw_judge_output", output.address, math.prod(tensor.shape), *fields)
