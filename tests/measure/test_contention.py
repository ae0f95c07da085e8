"""Telling a disturbed timing from a clean one."""

import os
import pickle
import subprocess
import sys
import threading
import time

import pytest

from measure import contention, timing
from measure.contention import Period, ThreadTimes
from measure.timing_batches import TimingBatches
from tensor_ir.disturbance import Disturbed, is_disturbed


class Machine:
    """A clock, and the scheduler's account of the calling thread and of one worker."""

    def __init__(self, monkeypatch):
        self.now, self.caller, self.worker = 0.0, [0.0, 0.0, 0], [0.0, 0.0, 0]
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(contention, "thread_times", self._times)

    def _times(self):
        return {threading.get_native_id(): ThreadTimes(*self.caller), -1: ThreadTimes(*self.worker)}

    def run(self, seconds):
        self.now += seconds
        self.caller[0] += seconds

    def preempt(self, seconds):
        self.now += seconds
        self.caller[1] += seconds
        self.caller[2] += 1

    def await_worker(self, seconds):
        self.run(seconds)
        self.worker[1] += seconds


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def test_the_mark_keeps_the_figure_and_reaches_other_processes():
    marked = pickle.loads(pickle.dumps(Disturbed(1.63749e-5)))
    assert is_disturbed(marked) and marked == 1.63749e-5
    assert not any(map(is_disturbed, [None, 1.63749e-5]))


def test_a_kernel_that_waits_for_its_other_thread_is_marked_and_its_rival_is_not(machine):
    stalled, steady = timing.race(
        [lambda: machine.await_worker(0.016), lambda: machine.run(12e-6)], 0.2
    )
    assert all(map(is_disturbed, stalled)) and not any(map(is_disturbed, steady))


def test_a_preemption_spoils_a_long_call_but_not_the_median_of_many_short_ones(machine):
    def shared(latency_s):
        def call():
            machine.run(latency_s)
            if machine.caller[0] > machine.caller[1] + 0.002:
                machine.preempt(machine.caller[0] - machine.caller[1])

        return call

    (short,) = timing.race([shared(1e-5)], 0.2)
    clean = [figure for figure in short if not is_disturbed(figure)]
    assert len(clean) > len(short) / 2 and clean == pytest.approx([1e-5] * len(clean))
    assert all(map(is_disturbed, timing.race([shared(0.01)], 0.2)[0]))


def test_a_wait_that_is_counted_late_marks_the_turns_that_it_spanned(machine):
    def call():
        machine.run(0.01)
        if 0.075 < machine.now < 0.085:
            machine.worker[1] += 0.04

    marks = list(map(is_disturbed, timing.race([call], 0.115)[0]))
    assert marks == [False, False, True, True, False, False]


@pytest.mark.parametrize(
    ("ran_s", "waited_s", "expected"),
    [(0.1, 0.1, True), (0.1, 0.015, False), (0.002, 0.004, False)],
)
def test_mild_noise_is_not_contention(machine, ran_s, waited_s, expected):
    period = Period()
    machine.run(ran_s)
    machine.preempt(waited_s)
    assert period.is_disturbed() == expected


def test_a_disturbed_timing_batch_is_marked_and_does_not_set_the_scale_of_later_ones(machine):
    batches = TimingBatches()
    for slowdown in (30, 1, 30, 1):
        for latency_s in (1e-4, 2e-4):
            batches.add(lambda seconds=latency_s * slowdown: machine.run(seconds), latency_s)
        figures = batches.run(lambda is_slow=slowdown > 1: is_slow)
        assert figures == pytest.approx([1e-4 * slowdown, 2e-4 * slowdown])
        assert list(map(is_disturbed, figures)) == [slowdown > 1] * 2


@pytest.mark.skipif(not contention.thread_times(), reason="the system keeps no such account")
def test_a_real_rival_for_the_same_core_is_noticed():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    command = [sys.executable, "-S", "-c", "print(flush=True)\nwhile True: pass"]
    try:
        with subprocess.Popen(command, stdout=subprocess.PIPE) as rival:
            try:
                rival.stdout.readline()
                period, end = Period(), time.thread_time() + 0.2
                while time.thread_time() < end:
                    pass
                assert period.is_disturbed()
            finally:
                rival.kill()
    finally:
        os.sched_setaffinity(0, allowed)
