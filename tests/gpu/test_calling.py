"""What a quick call keeps from the one before: its checks, its parameters and its scratch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tensor_ir.targets.gpu import ACCESS_BYTES
from tests.gpu.test_device import plain_kernel
from tilewright_runtime.gpu.arrays import ALIGNMENT_BYTES
from tilewright_runtime.gpu.loader import Launcher
from tuner.backends.cuda.kernel import GpuKernel

# The sums pass from one launch to the next in the scratch.
CENTRED = {
    "program": ["total[j] = sum[k](X[k,j])", "Y[i,j] = X[i,j] - total[j]"],
    "inputs": {"X": [4, 8]},
}


def numbers(seed):
    return np.random.default_rng(seed).integers(-9, 9, (4, 8)).astype(np.float32)


def centred(x):
    return (x - x.sum(0)).tolist()


@pytest.fixture
def kernel(cupy):
    kernel = plain_kernel(CENTRED)
    kernel(cupy.asarray(numbers(0)))
    assert len(kernel._binary.run) == 2 and kernel._binary.scratch_bytes
    return kernel


def test_the_runtime_asks_for_the_alignment_that_kernels_assume():
    assert ALIGNMENT_BYTES == ACCESS_BYTES


def test_later_calls_convert_nothing_and_are_right_in_any_thread(cupy, kernel, monkeypatch):
    def call(seed):
        x, out = numbers(seed), cupy.empty((4, 8), np.float32) if seed % 2 else None
        return kernel(X=cupy.asarray(x), out=out).get().tolist() == centred(x)

    monkeypatch.delattr(GpuKernel, "_call_converted")
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(call, range(100)))


def test_scratch_is_kept_but_never_shared_by_streams_threads_or_graphs(cupy, kernel, monkeypatch):
    scratches, start = [], Launcher.start

    def recording(launcher, table, stream):
        scratches.append(table[-1])
        start(launcher, table, stream)

    def scratch_of_a_call():
        kernel(x, out=y)
        return scratches[-1]

    monkeypatch.setattr(Launcher, "start", recording)
    x, y = cupy.asarray(numbers(1)), cupy.empty((4, 8), np.float32)
    first = scratch_of_a_call()
    assert scratch_of_a_call() == first
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(scratch_of_a_call).result() != first
    cupy.cuda.Device().synchronize()

    with cupy.cuda.Stream(non_blocking=True) as stream:
        second = scratch_of_a_call()
        stream.begin_capture()
        captured = scratch_of_a_call()
        graph = stream.end_capture()
        assert second != first and captured != second and scratch_of_a_call() == second
        bystanders = [cupy.asarray(np.zeros(64, np.float32)) for _ in range(8)]
        x.set(numbers(2))
        graph.launch(stream)
        assert y.get().tolist() == centred(numbers(2))
        assert not any(array.get().any() for array in bystanders)


def test_an_index_out_of_range_is_the_same_error_as_on_a_cpu(cupy):
    work = {
        "program": "Y[i] = T[I[i]]",
        "inputs": {"T": [5], "I": {"shape": [3], "dtype": "int64"}},
    }
    kernel, table = plain_kernel(work), cupy.asarray(np.arange(5, dtype=np.float32))
    for _ in range(2):
        with pytest.raises(tw.ArgumentError, match="an index into T is out of range"):
            kernel(table, cupy.asarray(np.array([0, 5, 1])))
        assert kernel(table, cupy.asarray(np.array([4, -5, 1]))).get().tolist() == [4, 0, 1]
