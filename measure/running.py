"""The service that checks and times candidates. It runs in a child, since they may crash."""

import statistics
from functools import partial
from typing import TYPE_CHECKING, cast

from measure.cases import WrongAnswerError
from measure.contention import Period
from measure.numpy_form import run_in_numpy
from measure.roofline import measure_roofline
from measure.testbench import Instance, Testbench
from measure.timing import race, seconds_for
from measure.timing_batches import TimingBatches
from tensor_ir.program import Program
from tensor_ir.targets.cpu import Target
from tensor_ir.trial import Comparison, Roofline
from tilewright_runtime.cpu.binary import Binary
from tilewright_runtime.cpu.loader import Executable
from tilewright_runtime.cpu.native import runtime
from tilewright_runtime.sizes import Point

if TYPE_CHECKING:
    from tensor_ir.loops.program import LoopNest

_THREADS_SETTLE_S = 0.012  # how long idle OpenMP and BLAS threads keep spinning
_HOPELESS = 3.0  # a candidate so many times slower than the best so far is not timed again
_COLD_START_S = 1e-3  # what waking threads and filling caches may add to a first call
_DISTURBANCE_S = 0.03  # a first call up to this long may only have been unlucky
_TOO_LONG_S = 0.25  # a call longer than this is not worth repeating
_TOO_LONG_LOOPS_S = 0.03  # less, since the arguments must be put back before each call


class RunService:
    """Runs CPU candidates for a `Measurer`, which calls these methods by name from its own process."""

    def prepare(self, program: Program) -> None:
        """Turns to a program: draws its test cases and computes their reference."""
        self.__dict__.clear()  # frees the last program's tensors first
        self._program, self._batches = program, TimingBatches()
        self._too_long_s = _TOO_LONG_LOOPS_S if program.is_loops else _TOO_LONG_S
        if program.is_loops:
            from measure.loops.testbench import LoopTestbench  # only loops need Numba

            self._checker: Testbench | LoopTestbench = LoopTestbench(cast("LoopNest", program))
        else:
            self._checker = self._testbench = self.new_testbench(program)
        self._period: Period | None = None  # begins with the first trial of each timing batch
        runtime().keep_whole_teams()

    def new_testbench(self, program: Program) -> Testbench:
        return Testbench(program)

    def trial(self, binary: Binary, best_s: float) -> float:
        """Checks a candidate, adds it to the next timing batch, and gives a quick latency.

        A candidate that is hopeless or very slow is not called again, and keeps that latency.
        """
        self._period = self._period or Period()
        call, cold_s = self._checker.check(binary)
        if _HOPELESS * best_s < cold_s < _DISTURBANCE_S:
            cold_s = min(cold_s, seconds_for(call))
        is_dropped = cold_s > min(_HOPELESS * best_s + _COLD_START_S, self._too_long_s)
        self._batches.add(None if is_dropped else call, cold_s)
        return cold_s

    def add_baseline(self, binary: Binary, latency_s: float) -> None:
        """Puts later timings on the scale of another process, in which this candidate took so long."""
        self._batches.add_baseline(self._checker.check(binary)[0], latency_s)

    def time_batch(self) -> list[float]:
        """Times the candidates of all trials since the last call together, and gives their latencies."""
        period, self._period = self._period or Period(), None
        return self._batches.run(period.is_disturbed)

    def race(self, binaries: list[Binary], seconds: float) -> list[list[float]]:
        """Checks the candidates again, and gives each one's latency in each round of a race."""
        return race([self._checker.check(binary)[0] for binary in binaries], seconds)

    def sweep(self, binaries: list[Binary], point: Point, seconds: float) -> list[float | str]:
        """Checks the candidates at one point of the program's ranges, and races them there.

        It gives each one's median latency, or what it did wrong. With no seconds, it times one call.
        """
        timed = self._testbench.timed
        instance = timed if point == timed.point else Instance.of(self._program, point)
        found: list[float | str] = []
        calls = {}
        for number, binary in enumerate(binaries):
            try:
                calls[number], cold_s = instance.check(Executable(self._program, binary))
                found.append(cold_s)
            except WrongAnswerError as error:
                found.append(str(error))
        rounds = race(list(calls.values()), seconds) if seconds and calls else []
        for number, own in zip(calls, rounds, strict=False):
            found[number] = statistics.median(own)
        return found

    def beside_numpy(self, binary: Binary, seconds: float) -> Comparison:
        """Races a candidate against the same program in NumPy."""
        in_numpy = partial(run_in_numpy, self._testbench.timed.program, self._testbench.inputs)
        ours, theirs = race([self._checker.check(binary)[0], in_numpy], seconds, _THREADS_SETTLE_S)
        return Comparison(statistics.median(ours), statistics.median(theirs))

    def roofline(self, target: Target) -> Roofline:
        runtime().keep_whole_teams()
        return measure_roofline(target)
