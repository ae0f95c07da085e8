"""Turns schedules into trials: compiles a batch in parallel, then checks and times it alone."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from measure.breakdown import doing
from measure.builders import Builders
from measure.building import AnyBinary, Built, LoopBinary
from measure.cases import (
    WrongAnswerError,
    WrongOutputError,
    memory_needed_bytes,
    reference_estimate_s,
)
from measure.child import Child, ChildDiedError, ChildTimeoutError, RequestFailedError
from measure.lock import KeepWaiting, machine_lock
from measure.measuring import Latencies, Measuring, Stop
from tensor_ir.disturbance import is_disturbed
from tensor_ir.errors import TuningError, WorkloadError
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.trial import Comparison, Roofline, Status, Trial, leaders
from tilewright_runtime.machine import available_memory_bytes

if TYPE_CHECKING:
    from tensor_ir.loops.program import LoopNest

_MAX_BUILDERS = 12

# When the runner is taken to hang.
_PREPARE_TIMEOUT_S = 600.0
_SLOWER = 4  # on a slow or busy machine, the reference may take so many times its estimate
_FIRST_TRIAL_TIMEOUT_S = 120.0
_TRIAL_TIMEOUT_S = 2  # later trials get this, and `_TIMEOUT_FACTOR` times the quickest trial's time
_TIMING_TIMEOUT_S = 5  # a timing batch gets this, and `_TIMEOUT_FACTOR` calls of each candidate
_TIMEOUT_FACTOR = 30

# A timing batch is closed after so much checking, or once its candidates hold so much memory.
_BATCH_S = 0.6
_BATCH_BYTES = 256 * 2**20
_SLOW_CALL_S = _BATCH_S / 2  # a kernel this slow closes its batch, and is not used as a baseline

_FAILURES = (ChildDiedError, ChildTimeoutError, RequestFailedError)


def require_memory(program: Program) -> int:
    """Gives the bytes that are left for scratch while tuning, or refuses a program that does not fit."""
    if program.is_loops:
        from measure.loops.samples import require_few_instances  # only loops need isl

        require_few_instances(cast("LoopNest", program))
    needed, available = memory_needed_bytes(program), available_memory_bytes()
    if needed > available:
        raise WorkloadError(
            f"tuning this workload needs about {needed:,} bytes of memory, and {available:,} "
            f"are available; tune a smaller shape"
        )
    return available - needed


def _with_latency(trial: Trial, latency_s: float) -> Trial:
    detail = "timed on a busy machine" if is_disturbed(latency_s) else trial.detail
    return replace(trial, latency_s=latency_s, detail=detail)


class Measurer(Measuring):
    """Measures on this machine, in child processes: a pool of builders compiles, and one runner runs.

    A candidate that crashes, hangs or gives a wrong answer becomes a failed trial, and the runner is
    replaced. The two services are named as `module:class`, so that a subclass can bring its own.
    """

    build_service = "measure.building:BuildService"
    run_service = "measure.running:RunService"

    def __init__(self, program: Program, target: BaseTarget) -> None:
        self._program, self._target = program, target
        self._spare_bytes = require_memory(program)
        # BLAS threads spin for 2**22 cycles after a call here, not for the default 110 ms.
        blas = {"OPENBLAS_NUM_THREADS": str(target.threads), "OPENBLAS_THREAD_TIMEOUT": "22"}
        self._runner = Child(self.run_service, blas)
        self._builders = Builders(self.build_service, program, target, self._builder_count())
        self._prepared: Program | None = None  # what the runner was last told to prepare
        self._is_preparing = self._has_scale = False
        self._known_code: set[str] = set()  # the keys of code that has had its trial
        self._binaries: dict[Schedule, AnyBinary] = {}  # of those that passed the check
        self._leaders: list[Trial] = []
        self._best_s = math.inf
        self.trial_s = math.inf  # the least that checking and timing a candidate has taken

    @property
    def resource(self) -> str:
        """The name of the lock to hold."""
        return "cpu"

    @property
    def head_start(self) -> int:
        return self._builders.capacity

    def turn(
        self, timeout_s: float | None = None, keep_waiting: KeepWaiting = lambda _: True
    ) -> AbstractContextManager[bool]:
        return machine_lock(timeout_s, self.resource, keep_waiting)

    def load(self, program: Program) -> None:
        """Turns to this program. The children stay, since they take a second to start."""
        if program != self._program:
            self._spare_bytes = require_memory(program)
            if self._is_preparing:
                self._runner.stop()
            self._program, self._binaries, self.trial_s = program, {}, math.inf
        self._known_code, self._leaders, self._best_s = set(), [], math.inf
        self._builders.load(program)

    def stop(self) -> None:
        self._runner.stop()
        self._builders.stop()

    def start(self) -> None:
        self._start_runner()
        self._builders.start()

    def begin(self, schedules: Sequence[Schedule]) -> None:
        self._builders.begin(schedules, self._known_code)

    def await_reference(self) -> None:
        """Waits until the runner has computed the reference."""
        self._await_runner(math.inf)

    def remember(self, trials: Iterable[Trial], more_code: Iterable[str] = ()) -> None:
        """Takes in earlier trials, and the keys of any more code that is not to be measured again."""
        trials = list(trials)
        self._known_code.update((trial.code_key for trial in trials), more_code)
        self._leaders = leaders([*self._leaders, *trials])
        for leader in self._leaders:
            self._best_s = min(self._best_s, leader.latency_s or math.inf)

    def timing_batches(
        self, schedules: Sequence[Schedule], deadline: float, enough: float = math.inf
    ) -> Iterator[list[Trial]]:
        """Checks each candidate once it is compiled, and times those that wait when a batch is full."""
        waiting: list[Trial] = []
        held_bytes, opened = 0, math.inf  # `opened` is when the first of them had run
        for schedule, built in self._builders.build(schedules, self._known_code, deadline):
            has_result = opened < math.inf or self._best_s < math.inf
            if has_result and time.monotonic() >= enough:
                break
            if not (trial := self._trial_of(schedule, built, deadline)):
                break
            waiting.append(trial)
            if trial.status is not Status.DUPLICATE and isinstance(built, Built) and built.binary:
                held_bytes += built.binary.scratch_bytes + built.binary.packed_bytes
                opened = min(opened, time.monotonic())
                is_full = held_bytes > _BATCH_BYTES or time.monotonic() > opened + _BATCH_S
                is_slow = (trial.latency_s or 0) > _SLOW_CALL_S
                if is_full or is_slow or trial.status is not Status.OK:
                    yield self._timed(waiting)
                    waiting, held_bytes, opened = [], 0, math.inf
        if waiting:
            yield self._timed(waiting)

    @staticmethod
    def _builder_count() -> int:
        return min(host_target().cores, _MAX_BUILDERS)

    def _trial_of(self, schedule: Schedule, built: Built | str, deadline: float) -> Trial | None:
        """Gives the trial of what a builder made, which is run if it is new, or None past the deadline."""
        if isinstance(built, str):
            return Trial(schedule, Status.BUILD_FAILED, detail=built)
        if built.binary is None or built.code_key in self._known_code:
            return Trial(schedule, Status.DUPLICATE, code_key=built.code_key)
        if trial := self._run(schedule, built.code_key, built.binary, deadline):
            self._known_code.add(trial.code_key)
        return trial

    def _set_scale(self, deadline: float) -> None:
        """Gives a new runner an earlier trial as its first baseline.

        Timings from different processes are not comparable, so each new one also times a candidate
        that is already known. That is the last of the leaders, since the best one was also lucky.
        """
        self._has_scale = True
        clean = [trial for trial in self._leaders if not is_disturbed(trial.latency_s)]
        if clean and self._best_s < _SLOW_CALL_S:
            known = clean[-1]
            if binary := self._binary_of(known.schedule, deadline):
                self._optional("add_baseline", binary, known.latency_s, deadline=deadline)

    def _binary_of(self, schedule: Schedule, deadline: float) -> AnyBinary | None:
        """Gives a schedule's code, which is compiled if it is not at hand, or None if that fails."""
        binary = self._binaries.get(schedule)
        if not binary:
            for _, built in self._builders.build([schedule], set(), deadline):
                binary = built.binary if isinstance(built, Built) else None
        return binary

    @doing("time")
    def _timed(self, trials: list[Trial]) -> list[Trial]:
        """Times checked candidates together, and gives their trials with the new latencies.

        If the runner has been lost, their quick figures stand.
        """
        quick = [trial.latency_s for trial in trials if trial.latency_s]
        if quick and self._runner.is_running:
            # This is a few more calls of what has just run, so it may finish past the deadline.
            latest = time.monotonic() + _TIMING_TIMEOUT_S + _TIMEOUT_FACTOR * sum(quick)
            if not self._has_scale:
                self._set_scale(latest)
            latencies_s = self._optional("time_batch", deadline=latest) or quick
            timed = iter(latencies_s[-len(quick) :])  # a race may have left candidates before these
            trials = [_with_latency(t, next(timed)) if t.latency_s else t for t in trials]
        self.remember(trials)
        return trials

    def race(
        self, schedules: Sequence[Schedule], seconds: float, deadline: float
    ) -> dict[Schedule, list[float]]:
        """Races the schedules, after compiling and checking those that have not run here yet."""
        unbuilt = [schedule for schedule in schedules if schedule not in self._binaries]
        for schedule, built in self._builders.build(unbuilt, set(), deadline):
            if isinstance(built, Built) and built.binary:
                self._run(schedule, built.code_key, built.binary, deadline)
        ready = [schedule for schedule in schedules if schedule in self._binaries]
        binaries = [self._binaries[schedule] for schedule in ready]
        rounds = self._optional("race", binaries, seconds, deadline=deadline) if ready else None
        return dict(zip(ready, rounds, strict=True)) if rounds else {}

    def sweep(self, stops: Sequence[Stop], seconds: float, deadline: float) -> list[Latencies]:
        wanted = list(dict.fromkeys(schedule for _, own in stops for schedule in own))
        binaries = {s: self._binaries[s] for s in wanted if s in self._binaries}
        unbuilt = [schedule for schedule in wanted if schedule not in binaries]
        for schedule, built in self._builders.build(unbuilt, set(), deadline):
            if isinstance(built, Built) and built.binary and not self._refusal(built.binary):
                binaries[schedule] = built.binary
        results: list[Latencies] = []
        for point, own in stops:
            ready = {schedule: binaries[schedule] for schedule in own if schedule in binaries}
            with doing("time" if seconds else "check"):
                found = self._optional(
                    "sweep", list(ready.values()), point, seconds, deadline=deadline
                )
            if found is None and time.monotonic() >= deadline:
                break
            crashed = [f"it crashed at {point}, or another candidate did"] * len(ready)
            results.append(dict(zip(ready, crashed if found is None else found, strict=True)))
        return results

    def beside_numpy(
        self, schedule: Schedule, seconds: float, deadline: float
    ) -> Comparison | None:
        binary = self._binaries[schedule]
        comparison: Comparison | None = self._optional(
            "beside_numpy", binary, seconds, deadline=deadline
        )
        return comparison

    def roofline(self, deadline: float) -> Roofline | None:
        roofline: Roofline | None = self._optional("roofline", self._target, deadline=deadline)
        return roofline

    def _optional(self, method: str, *arguments: object, deadline: float) -> Any:
        """Calls a method of the runner, and gives its answer, or None if it fails or is too late."""
        if not self._await_runner(deadline):
            return None
        try:
            timeout_s = min(deadline - time.monotonic(), _PREPARE_TIMEOUT_S)
            return self._runner.request(method, *arguments, timeout_s=timeout_s)
        except _FAILURES:
            self._runner.stop()  # a failure may have damaged the process
            return None

    def _start_runner(self) -> None:
        """Tells the runner to prepare the program, unless it has been told. It does not wait."""
        if not self._runner.is_running or self._prepared is not self._program:
            self._runner.send("prepare", self._program)
            self._prepared, self._is_preparing, self._has_scale = self._program, True, False

    @doing("reference")
    def _await_runner(self, deadline: float) -> bool:
        """Waits until the runner has prepared the program, and tells whether that was in time."""
        if time.monotonic() >= deadline:
            return False
        try:
            self._start_runner()
            if self._is_preparing:
                if not self._has_answered(min(deadline, time.monotonic() + _PREPARE_TIMEOUT_S)):
                    if time.monotonic() >= deadline:
                        return False
                    # It is taken to hang only long after even a large reference should be done.
                    latest = time.monotonic() + _SLOWER * reference_estimate_s(self._program)
                    if not self._has_answered(min(deadline, latest)) and deadline < latest:
                        return False
                self._runner.receive(0)
                self._is_preparing = False
        except _FAILURES as error:
            if isinstance(error, RequestFailedError) and error.kind == WorkloadError.__name__:
                raise WorkloadError(error.message) from None
            raise TuningError(f"the reference could not be computed: {error}") from None
        return True

    def _has_answered(self, deadline: float) -> bool:
        return self._runner.connection.poll(max(deadline - time.monotonic(), 0))

    def _refusal(self, binary: AnyBinary) -> tuple[Status, str] | None:
        """Gives the reason why a compiled candidate must not be run, or None if it may."""
        needed, spare = binary.scratch_bytes + binary.packed_bytes, self._spare_bytes
        detail = f"it needs {needed:,} bytes of scratch, and {spare:,} are available"
        return (Status.OUT_OF_MEMORY, detail) if needed > spare else None

    @doing("check")
    def _run(
        self, schedule: Schedule, code_key: str, binary: AnyBinary, deadline: float
    ) -> Trial | None:
        """Checks a candidate and gives its trial with a quick latency, or None past the deadline."""
        if refusal := self._refusal(binary):
            return Trial(schedule, refusal[0], None, code_key, refusal[1])
        if not self._await_runner(deadline):
            return None
        start = time.monotonic()
        is_numba = isinstance(binary, LoopBinary) and binary.numba  # which the runner compiles
        if self.trial_s < math.inf and not is_numba:
            timeout_s = _TRIAL_TIMEOUT_S + _TIMEOUT_FACTOR * self.trial_s
        else:
            timeout_s = _FIRST_TRIAL_TIMEOUT_S
        try:
            latency_s = self._runner.request(
                "trial", binary, self._best_s, timeout_s=min(timeout_s, deadline - start)
            )
        except ChildTimeoutError as error:
            if time.monotonic() >= deadline:
                return None
            status, detail = Status.TIMEOUT, str(error)
        except ChildDiedError as error:
            status, detail = Status.CRASHED, str(error)
        except RequestFailedError as error:
            if error.kind != WrongOutputError.__name__:
                self._runner.stop()  # the candidate may have damaged the inputs or the process
            statuses = {
                WrongAnswerError.__name__: Status.WRONG,
                WrongOutputError.__name__: Status.WRONG,
                "MemoryError": Status.OUT_OF_MEMORY,
            }
            status, detail = statuses.get(error.kind, Status.CRASHED), error.message or error.kind
        else:
            if not is_numba:
                self.trial_s = min(self.trial_s, time.monotonic() - start)
            self._binaries[schedule] = binary
            return Trial(schedule, Status.OK, latency_s, code_key)
        return Trial(schedule, status, None, code_key, detail)
