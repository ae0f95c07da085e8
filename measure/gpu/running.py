"""The service that checks and times GPU candidates.

A CUDA fault spoils the whole context, so the measurer replaces this process after any error.
"""

import statistics
from functools import partial

import numpy as np

from measure.cases import GUARD_BYTES, Case, Guarded, WrongAnswerError, draw_cases
from measure.gpu.timing import Stopwatch, race
from search_space.gpu.rules import may_use_tensor_cores
from tensor_ir.errors import WorkloadError
from tensor_ir.program import Program
from tensor_ir.targets.host_gpu import host_gpu
from tilewright_runtime.gpu.binary import GpuBinary
from tilewright_runtime.gpu.device import import_cupy
from tilewright_runtime.gpu.loader import GpuExecutable

_SAMPLES = 5
# Multiples of the best latency so far. A hopeless candidate gets no sample, and a slow one gets one.
_HOPELESS, _SLOW = 3.0, 1.3
_LAUNCH_S = 100e-6  # what the host may add to a call that is not replayed
_NAN_BYTE = 0xFF


class _Mirror:
    """A guarded array of the host, and its twin on the device."""

    def __init__(self, host: Guarded) -> None:
        self.host, self.device = host, import_cupy().asarray(host.memory)
        self.address = self.device.data.ptr + GUARD_BYTES


class _Workspace:
    """Device memory between two guard zones. All of it starts as NaN."""

    def __init__(self, size_bytes: int) -> None:
        self._memory = import_cupy().empty(size_bytes + 2 * GUARD_BYTES, np.uint8)
        self._memory.data.memset(_NAN_BYTE, self._memory.size)
        self.address = self._memory.data.ptr + GUARD_BYTES

    def is_intact(self) -> bool:
        zones = self._memory[:GUARD_BYTES], self._memory[-GUARD_BYTES:]
        return all(zone.get().min() == _NAN_BYTE for zone in zones)


class GpuRunService:
    """Checks and times the candidates of one program, inside a child process."""

    def prepare(self, program: Program) -> None:
        """Draws the program's cases and copies them to the GPU, unless it lacks the memory."""
        self._cupy, self._program = import_cupy(), program
        needed = sum(t.size_bytes for t in (*program.inputs, *program.inputs, *program.outputs))
        if needed > (free := self._cupy.cuda.runtime.memGetInfo()[0]):
            raise WorkloadError(
                f"tuning this workload needs about {needed:,} bytes of GPU memory, and {free:,} "
                f"are free; tune a smaller shape"
            )
        # The default stream cannot be captured in a CUDA graph.
        self._stream = self._cupy.cuda.Stream(non_blocking=True)
        tensor_cores = may_use_tensor_cores(program, host_gpu())
        cases = draw_cases(program, offset=0, tensor_cores=tensor_cores)
        self._cases = [(case, list(map(_Mirror, case.guarded))) for case in cases]
        self._outputs = [_Mirror(Guarded(tensor.size_bytes, 0)) for tensor in program.outputs]

    def trial(self, binary: GpuBinary, best_s: float) -> float:
        """Checks a candidate and gives its latency. Timing ends as soon as it is clearly slow."""
        stopwatch = self._check(binary)
        if stopwatch.rough_s > _HOPELESS * best_s + _LAUNCH_S:
            return stopwatch.rough_s
        samples = [stopwatch.sample_s()]
        while len(samples) < _SAMPLES and min(samples) < _SLOW * best_s:
            samples.append(stopwatch.sample_s())
        return statistics.median(samples)

    def time_batch(self) -> None:
        """Does nothing, since on a GPU each trial's own latency stands."""

    def race(self, binaries: list[GpuBinary], seconds: float) -> list[list[float]]:
        return race([self._check(binary) for binary in binaries], seconds)

    def _check(self, binary: GpuBinary) -> Stopwatch:
        """Runs a candidate on every case, and gives a stopwatch for it on the last one.

        It raises WrongAnswerError, or CuPy's error for a fault.
        """
        executable, device = GpuExecutable(binary), self._cupy.cuda.Device()
        for case, inputs in self._cases:
            workspaces = [_Workspace(binary.packed_bytes), _Workspace(binary.scratch_bytes)]
            for output in self._outputs:
                output.host.poison()
                output.device.set(output.host.memory)
            table = [item.address for item in (*inputs, *self._outputs)]
            table += [workspace.address for workspace in workspaces]
            device.synchronize()
            executable.bind(table, self._stream)
            executable.run(table, self._stream)
            device.synchronize()
            if problem := self._problem(case, inputs, workspaces):
                raise WrongAnswerError(problem)

        def queue(_: list[_Workspace]) -> None:  # the argument keeps the memory alive
            executable.run(table, self._stream)

        return Stopwatch(partial(queue, workspaces), self._stream)

    def _problem(
        self, case: Case, inputs: list[_Mirror], workspaces: list[_Workspace]
    ) -> str | None:
        """Copies the tensors back from the GPU, and gives what the kernel did wrong, or None."""
        for mirror in (*inputs, *self._outputs):
            mirror.device.get(out=mirror.host.memory)
        outputs = [mirror.host for mirror in self._outputs]
        return case.problem(self._program, outputs, all(w.is_intact() for w in workspaces))
