"""The service that checks and times GPU candidates.

A CUDA fault spoils the whole context, so the measurer replaces this process after any error but a
wrong output.
"""

import statistics
from functools import partial

import numpy as np

from measure.cases import (
    CHANGED_INPUT,
    GUARD_BYTES,
    STRAY_WRITE,
    Guarded,
    WrongAnswerError,
    WrongOutputError,
    draw_cases,
)
from measure.gpu.inspection import Inspector, Mirror
from measure.gpu.timing import Stopwatch, race
from search_space.gpu.rules import may_use_tensor_cores
from tensor_ir.errors import WorkloadError
from tensor_ir.program import Program
from tensor_ir.targets.host_gpu import host_gpu
from tilewright_runtime.gpu.binary import GpuBinary
from tilewright_runtime.gpu.device import import_cupy
from tilewright_runtime.gpu.loader import GpuExecutable

# A candidate gets the most samples, or the fewest once they add up to enough time.
_MOST_SAMPLES, _FEWEST_SAMPLES, _ENOUGH_S = 5, 3, 5e-3
# Multiples of the best latency so far. A hopeless candidate gets no sample, and a slow one gets one.
_HOPELESS, _SLOW = 3.0, 1.3
_FIRST_LAUNCH_S = 20e-3  # what the driver may add to a kernel's first call
_NAN_BYTE = 0xFF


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
        self._cupy = import_cupy()
        self._inspectors: list[Inspector] = []
        self._cupy.get_default_memory_pool().free_all_blocks()  # those of the last program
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
        outputs = [Mirror(Guarded(tensor.size_bytes, 0)) for tensor in program.outputs]
        self._inspectors = [Inspector(program, case, outputs) for case in cases]

    def trial(self, binary: GpuBinary, best_s: float) -> float:
        """Checks a candidate and gives its latency. Timing ends as soon as it is clearly slow."""
        stopwatch, first_s = self._check(binary)
        if first_s > _HOPELESS * best_s + _FIRST_LAUNCH_S:
            return first_s
        samples = [stopwatch.sample_s()]
        while len(samples) < _MOST_SAMPLES and min(samples) < _SLOW * best_s:
            if len(samples) >= _FEWEST_SAMPLES and sum(samples) > _ENOUGH_S:
                break
            samples.append(stopwatch.sample_s())
        return statistics.median(samples)

    def race(self, binaries: list[GpuBinary], seconds: float) -> list[list[float]]:
        return race([self._check(binary)[0] for binary in binaries], seconds)

    def _check(self, binary: GpuBinary) -> tuple[Stopwatch, float]:
        """Runs a candidate on every case, and gives a stopwatch for the last, and that call's time.

        It raises WrongAnswerError, or CuPy's error for a fault.
        """
        executable, device = GpuExecutable(binary), self._cupy.cuda.Device()
        for inspector in self._inspectors:
            workspaces = [_Workspace(binary.packed_bytes), _Workspace(binary.scratch_bytes)]
            table = [*inspector.addresses, *(workspace.address for workspace in workspaces)]
            inspector.poison_outputs()
            device.synchronize()
            executable.binding.start(table, self._stream.ptr)
            stopwatch = Stopwatch(partial(self._queue, executable, table, workspaces), self._stream)
            call_s = stopwatch.single_call_s()
            if problem := inspector.problem(all(w.is_intact() for w in workspaces)):
                is_damage = problem in (STRAY_WRITE, CHANGED_INPUT)
                raise WrongAnswerError(problem) if is_damage else WrongOutputError(problem)
        return stopwatch, call_s

    def _queue(self, executable: GpuExecutable, table: list[int], _: list[_Workspace]) -> None:
        """Queues one call. The last argument keeps the memory alive that the table points to."""
        executable.running.start(table, self._stream.ptr)
