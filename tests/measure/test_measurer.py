import time

import psutil
import pytest

from measure import contention, timing
from measure.measurer import Measurer
from measure.running import RunService
from measure.testbench import Testbench
from measure.timing_batches import TimingBatches
from tensor_ir.errors import WorkloadError
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.trial import Status
from tests.building import program, schedule, stage

WORKLOAD = program("Y[i] = X[i] * 2", X=[500])


def unrolled(*counts):
    return [schedule(WORKLOAD, stage("s0", f"a0:{count} a0:1u"), threads=1) for count in counts]


def measured(schedules):
    with Measurer(WORKLOAD.program, host_target()) as measurer:
        return list(measurer.measure(schedules, time.monotonic() + 100))


@pytest.mark.slow
def test_a_fault_is_one_failed_trial_and_the_next_one_runs(faults):
    faults("fine", "segfault", "fine", "hang", "wrong", "fine")
    trials = measured(unrolled(2, 3, 4, 5, 6, 7))
    assert [trial.status for trial in trials] == ["ok", "crashed", "ok", "timeout", "wrong", "ok"]
    assert [trial.latency_s is not None for trial in trials] == [
        True,
        False,
        True,
        False,
        False,
        True,
    ]
    assert "SIGSEGV" in trials[1].detail
    assert not psutil.Process().children()


def test_a_compiler_that_aborts_fails_one_trial(monkeypatch):
    monkeypatch.setattr(
        Measurer, "build_service", "tests.measure.faulty_services:AbortingBuildService"
    )
    trials = measured(unrolled(2, 3, 4, 5))
    assert [trial.status for trial in trials] == ["ok", "build_failed", "ok", "ok"]
    assert trials[1].detail == "killed by SIGABRT: LLVM ERROR: out of ideas"


def test_identical_code_is_run_once():
    twin = schedule(WORKLOAD, stage("s0", "a0:1000 a0:2 a0:1u"), threads=1)
    assert [trial.status for trial in measured([*unrolled(2), twin])] == [
        Status.OK,
        Status.DUPLICATE,
    ]


def test_tensors_that_exceed_memory_are_refused_before_allocating():
    huge = program("Y[i] = X[i] * 2", X=[2**37])
    with pytest.raises(
        WorkloadError, match=r"needs about [\d,]+ bytes of memory, and [\d,]+ are available"
    ):
        Measurer(huge.program, host_target())


class FakeClock:
    def __init__(self, monkeypatch):
        self.now, self.calls, self.slowdown = 0.0, 0, 1.0
        monkeypatch.setattr(timing.time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(contention, "thread_times", dict)

    def kernel(self, latency_s):
        def call():
            self.now += latency_s * self.slowdown
            self.calls += 1

        return call


def test_a_slow_candidate_is_dropped_after_one_run(monkeypatch):
    clock, service = FakeClock(monkeypatch), RunService()
    service.prepare(program("Y[i] = X[i]", X=[4]).program)
    monkeypatch.setattr(
        Testbench, "check", lambda _, latency_s: (clock.kernel(latency_s), 2 * latency_s)
    )
    service.trial(0.05, best_s=0.001)
    assert (service.time_batch(), clock.calls) == ([0.1], 0)
    service.trial(0.001, best_s=0.001)
    assert service.time_batch() == [pytest.approx(0.001)] and clock.calls >= 5


def test_baselines_take_drift_out_of_later_timing_batches(monkeypatch):
    clock, batches, latencies = (
        FakeClock(monkeypatch),
        TimingBatches(),
        [1e-4, 1.1e-4, 1.2e-4, 5e-4],
    )
    for clock.slowdown in (1.0, 1.4, 0.8, 1.9):
        for latency_s in latencies:
            batches.add(clock.kernel(latency_s), 3 * latency_s)
        assert batches.run() == pytest.approx(latencies)


def test_one_disturbed_round_does_not_change_a_timing_batch(monkeypatch):
    clock, batches = FakeClock(monkeypatch), TimingBatches()

    def kernel():
        clock.now += 3e-4 if 0.005 < clock.now < 0.009 else 1e-4

    for _ in range(6):
        batches.add(kernel, 1e-4)
    assert batches.run() == pytest.approx([1e-4] * 6)
