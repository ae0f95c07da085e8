"""The service that checks and times GPU candidates.

A CUDA fault spoils the whole context, so the measurer replaces this process after any error but a
wrong output.
"""

import statistics
from functools import partial
from typing import Any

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
from measure.points import at_point, usual_points
from search_space.gpu.rules import may_use_tensor_cores
from tensor_ir.errors import WorkloadError
from tensor_ir.program import Program
from tensor_ir.targets.host_gpu import host_gpu
from tilewright_runtime.gpu.binary import GpuBinary
from tilewright_runtime.gpu.device import import_cupy
from tilewright_runtime.gpu.loader import GpuExecutable, Launcher
from tilewright_runtime.sizes import Point

# A candidate gets the most samples, or the fewest once they add up to enough time.
_MOST_SAMPLES, _FEWEST_SAMPLES, _ENOUGH_S = 5, 3, 5e-3
# Multiples of the best latency so far. A hopeless candidate gets no sample, and a slow one gets one.
_HOPELESS, _SLOW = 3.0, 1.3
_FIRST_LAUNCH_S = 20e-3  # what the driver may add to a kernel's first call
_NAN_BYTE = 0xFF
_DAMAGE = (STRAY_WRITE, CHANGED_INPUT)  # after these, the cases cannot be trusted


class _Workspace:
    """Device memory between two guard zones. All of it starts as NaN."""

    def __init__(self, size_bytes: int) -> None:
        self._memory = import_cupy().empty(size_bytes + 2 * GUARD_BYTES, np.uint8)
        self._memory.data.memset(_NAN_BYTE, self._memory.size)
        self.address = self._memory.data.ptr + GUARD_BYTES

    def is_intact(self) -> bool:
        zones = self._memory[:GUARD_BYTES], self._memory[-GUARD_BYTES:]
        return all(zone.get().min() == _NAN_BYTE for zone in zones)


class _Instance:
    """An instance is a program at one point of its ranges, with its cases on the GPU."""

    def __init__(self, program: Program, point: Point, stream: Any) -> None:
        self.point, self._stream, fixed = point, stream, program.at(point)
        self._sizes = [point[dim.name] for dim in program.sizing.dims]
        tensor_cores = may_use_tensor_cores(program, host_gpu())
        cases = draw_cases(fixed, offset=0, tensor_cores=tensor_cores)
        outputs = [Mirror(Guarded(tensor.size_bytes, 0)) for tensor in fixed.outputs]
        self._inspectors = [Inspector(fixed, case, outputs) for case in cases]

    def check(self, executable: GpuExecutable) -> tuple[Stopwatch, float]:
        """Runs a candidate on every case, and gives a stopwatch for the last, and that call's time.

        It raises WrongAnswerError, or CuPy's error for a fault.
        """
        binary, launcher = executable.binary, executable.running_at(self.point)
        for inspector in self._inspectors:
            workspaces = [_Workspace(binary.packed_bytes), _Workspace(binary.scratch_bytes)]
            table = [*inspector.addresses, *self._sizes, *(own.address for own in workspaces)]
            inspector.poison_outputs()
            import_cupy().cuda.Device().synchronize()
            executable.binding.start(table, self._stream.ptr)
            call = partial(self._queue, launcher, table, (executable, workspaces))
            stopwatch = Stopwatch(call, self._stream)
            call_s = stopwatch.single_call_s()
            if problem := inspector.problem(all(own.is_intact() for own in workspaces)):
                error = WrongAnswerError if problem in _DAMAGE else WrongOutputError
                raise error(at_point(self.point, problem))
        return stopwatch, call_s

    def _queue(self, launcher: Launcher, table: list[int], _: object) -> None:
        """Queues one call. The last argument keeps alive the code and the memory that it uses."""
        launcher.start(table, self._stream.ptr)


class GpuRunService:
    """Checks and times the candidates of one program, inside a child process."""

    def prepare(self, program: Program) -> None:
        """Draws the program's cases and copies them to the GPU, unless it lacks the memory."""
        self._cupy, self._program = import_cupy(), program
        self._instances: list[_Instance] = []
        self._cupy.get_default_memory_pool().free_all_blocks()  # those of the last program
        needed = sum(t.size_bytes for t in (*program.inputs, *program.inputs, *program.outputs))
        if needed > (free := self._cupy.cuda.runtime.memGetInfo()[0]):
            raise WorkloadError(
                f"tuning this workload needs about {needed:,} bytes of GPU memory, and {free:,} "
                f"are free; tune a smaller shape"
            )
        # The default stream cannot be captured in a CUDA graph.
        self._stream = self._cupy.cuda.Stream(non_blocking=True)
        points = usual_points(program.sizing)
        self._instances = [_Instance(program, point, self._stream) for point in points]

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

    def sweep(self, binaries: list[GpuBinary], point: Point, seconds: float) -> list[float | str]:
        """Checks the candidates at one point of the program's ranges, and races them there.

        It gives each one's median latency, or what it did wrong. With no seconds, it times one call.
        """
        timed = self._instances[-1]
        instance = timed if point == timed.point else _Instance(self._program, point, self._stream)
        found: list[float | str] = []
        stopwatches = {}
        for number, binary in enumerate(binaries):
            try:
                stopwatches[number], call_s = instance.check(GpuExecutable(binary))
                found.append(call_s)
            except WrongOutputError as error:
                found.append(str(error))
        rounds = race(list(stopwatches.values()), seconds) if seconds and stopwatches else []
        for number, own in zip(stopwatches, rounds, strict=False):
            found[number] = statistics.median(own)
        return found

    def _check(self, binary: GpuBinary) -> tuple[Stopwatch, float]:
        """Does `_Instance.check` for each instance, and gives the result of the last, which is timed."""
        executable = GpuExecutable(binary)
        return [instance.check(executable) for instance in self._instances][-1]
