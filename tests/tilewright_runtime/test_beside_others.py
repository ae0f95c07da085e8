"""Tests that kernels keep working beside forks, pickles and busy processes."""

import ctypes
import multiprocessing
import pickle
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from tests.building import kernel_for, matmul
from tilewright_runtime.cpu.native import Runtime
from tilewright_runtime.cpu.openmp import function_address
from tilewright_runtime.forks import postponing_forks

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
ONES = np.ones((64, 64), np.float32)

FORKED_BEFORE_IMPORT = """
import ctypes, os, sys
if sys.argv[1] == "used":
    idle = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
    ctypes.CDLL("libgomp.so.1").GOMP_parallel(idle, None, 2, 0)
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
import signal; signal.alarm(100)
import numpy as np
from tilewright_runtime.cpu.native import runtime
from tests.building import kernel_for, matmul, stage
ones = np.ones((64, 64), np.float32)
kernel = kernel_for(matmul(64, 64, 64), stage("s0", "a0:1p a1:1 | r0:1"))
print(kernel(ones, ones)[0, 0], runtime().openmp.is_inherited())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU's OpenMP hangs after a fork")
@pytest.mark.parametrize(("pool", "is_inherited"), [("used", True), ("unused", False)])
def test_a_child_gives_up_threads_only_if_its_parent_had_openmp(pool, is_inherited):
    command = [sys.executable, "-c", FORKED_BEFORE_IMPORT, pool]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert finished.stdout.split() == ["64.0", str(is_inherited)]


def test_a_fork_waits_for_a_compile_in_another_thread():
    started, held = threading.Event(), threading.Lock()

    def compile_slowly():
        with postponing_forks(), postponing_forks(), held:
            started.set()
            time.sleep(0.2)

    def in_child():
        assert not held.locked() and kernel_for(matmul(64, 64, 64))(ONES, ONES)[0, 0] == 64

    thread = threading.Thread(target=compile_slowly)
    thread.start()
    started.wait()
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(100)
    thread.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_kernels_and_arrays_survive_pickling_after_use(dtype):
    kernel = kernel_for(matmul(64, 64, 64, dtype=dtype))
    ones = ONES.astype(kernel.workload.inputs[0].array_dtype)
    kernel(np.asfortranarray(ones), ones)
    bound, used, array = pickle.loads(pickle.dumps((kernel.bind(B=ones), kernel, ones)))
    assert bound(array)[0, 0] == bound(ones)[0, 0] == used(array, array)[0, 0] == 64


class MadeUpMachine:
    """Runs parallel loops with a made-up clock, on which teams take `stall_ns` longer than tasks."""

    def __init__(self):
        self.runtime, self.now_ns, self.stall_ns, self.teams = Runtime(), 10**12, 0, []
        pointer, number = ctypes.c_void_p, ctypes.c_int64
        work = ctypes.CFUNCTYPE(None, pointer)
        self._task = ctypes.CFUNCTYPE(None, pointer, number, number, number)(self._run_tasks)
        self._hooks = {
            "tw_clock": ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(number))(self._clock),
            "tw_start_team": ctypes.CFUNCTYPE(None, work, pointer, ctypes.c_uint)(self._start_team),
            "tw_thread_number": ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0),
        }
        for symbol, hook in self._hooks.items():
            self.runtime._set(symbol, function_address(hook))
        self._loop = ctypes.CFUNCTYPE(None, pointer, pointer, number, number)(
            self.runtime.parallel_for
        )

    def _clock(self, _, time):
        time[0], time[1] = divmod(self.now_ns, 10**9)

    def _start_team(self, work, job, threads):
        self.teams[-1] = threads
        work(job)
        self.now_ns += self.stall_ns

    def _run_tasks(self, _table, _thread, first, end):
        self.done += range(first, end)
        self.now_ns += (end - first) * 10_000

    def team_sizes(self, loops):
        self.teams = []
        for _ in range(loops):
            self.teams.append(1)
            self.done = []
            self._loop(function_address(self._task), None, 8, 4)
            assert sorted(self.done) == list(range(8))
        return self.teams


def test_a_team_that_stalls_shrinks_and_comes_back():
    machine = MadeUpMachine()
    machine.stall_ns = 100_000
    assert set(machine.team_sizes(50)) == {4}
    machine.stall_ns, started_ns = 4_000_000, machine.now_ns
    assert machine.team_sizes(2000)[:3] == [4, 2, 1]
    assert machine.now_ns - started_ns < 1.5 * 2000 * 80_000
    machine.stall_ns = 0
    assert machine.team_sizes(1000)[-1] == 4


def test_a_process_that_times_kernels_keeps_whole_teams():
    machine = MadeUpMachine()
    machine.runtime.keep_whole_teams()
    machine.stall_ns = 4_000_000
    assert set(machine.team_sizes(20)) == {4}
