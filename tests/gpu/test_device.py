"""Tuning and calling. These run on a real GPU if TILEWRIGHT_TEST_GPU is set, and else on the stand-in."""

import math
import random
import sys
import time

import numpy as np
import pytest

import tilewright as tw
from codegen.cuda.compiler import build_gpu
from measure.gpu.measurer import GpuMeasurer, objection
from measure.gpu.running import GpuRunService
from tensor_ir.targets.gpu import GPU_PRESETS
from tensor_ir.targets.host_gpu import host_gpu
from tensor_ir.task import Task
from tensor_ir.trial import Status
from tensor_ir.workload import Workload
from tests.building import matmul, random_inputs
from tests.codegen.cuda.random_schedules import wild_gpu_schedule
from tests.codegen.cuda.test_any_schedule import GPU_LAYERS
from tests.codegen.test_any_schedule import LAYERS
from tests.gpu.fixtures import ON_HARDWARE, TORCH_STREAM
from tests.random_programs import random_workload, schedule_from_space
from tilewright_runtime.gpu.binary import GpuBinary, Launch, Usage
from tuner.spaces import space_for

AFFINE = {
    "program": ["scale[j] = sum[k](W[k,j])", "Y[i,j] = X[i,j] * scale[j] + b"],
    "inputs": {"X": [8, 8], "W": [5, 8], "b": []},
    "constants": ["W"],
}
hardware_only = pytest.mark.skipif(not ON_HARDWARE, reason="it needs a GPU")


def plain_kernel(work):
    task = Task.parse(work, "cuda")
    return tw.compile(
        work, space_for(task.workload.program, task.target).usual.plain(), target="cuda"
    )


def test_a_tuned_kernel_is_stored_and_computes_the_product(cupy):
    work = matmul(24, 40, 16)
    tuned, kernel = tw.tune(work, trials=3, target="cuda"), tw.lookup(work, target="cuda")
    assert (kernel.match, kernel.checked, kernel.schedule) == ("exact", True, tuned.schedule)
    assert (
        tw.lookup(work).match == "predicted" and tw.lookup(work, target="cuda:l4").match != "exact"
    )
    a, b = random_inputs(work)
    np.testing.assert_allclose(kernel(cupy.asarray(a), B=cupy.asarray(b)).get(), a @ b, atol=1e-4)


def test_calls_with_bound_strided_misaligned_and_overlapping_arrays(cupy):
    kernel, (x, w, _) = plain_kernel(AFFINE), random_inputs(AFFINE)
    expected = x * w.sum(0) + 2

    def close(array):
        np.testing.assert_allclose(array.get(), expected, atol=1e-5)

    close(kernel(cupy.asarray(x), cupy.asarray(w), 2.0))
    bound = kernel.bind(W=w).bind(b=2.0)
    close(bound(cupy.asarray(np.repeat(x, 2, 1))[:, ::2]))
    close(bound(cupy.asarray(x), out=cupy.empty((8, 16), np.float32)[:, ::2]))
    both = cupy.asarray(x)
    assert bound(both, out=both) is both
    close(both)

    shifted = plain_kernel({"program": "Y[i] = 2 * X[i]", "inputs": {"X": [8]}})
    line = cupy.asarray(np.arange(12, dtype=np.float32))
    for start in (0, 1, 4):
        assert shifted(line[start:][:8]).get().tolist() == [2 * (start + n) for n in range(8)]
    shifted(line[:8], out=line[4:])
    assert line.get()[4:].tolist() == [2 * n for n in range(8)]


def test_wrong_arrays_are_named(cupy):
    kernel, x = (
        plain_kernel({"program": "Y[i] = 2 * X[i]", "inputs": {"X": [8]}}),
        np.ones(8, np.float32),
    )
    kernel(cupy.asarray(x))  # later calls first try the quick comparison
    with pytest.raises(tw.ArgumentError, match="input X must be on the GPU"):
        kernel(x)
    with pytest.raises(tw.ArgumentError, match=r"must have shape \(8,\), not \(7,\)"):
        kernel(cupy.asarray(x[1:]))
    with pytest.raises(tw.ArgumentError, match="out for Y must have dtype float32, not float64"):
        kernel(cupy.asarray(x), out=cupy.empty((8,), np.float64))


@pytest.mark.emulated
def test_work_goes_to_the_callers_stream_and_constants_are_packed_once(stand_in):
    x, w, _ = random_inputs(AFFINE)
    bound = plain_kernel(AFFINE).bind(W=stand_in.asarray(w), b=1.0)
    stand_in.launches.clear()
    with stand_in.cuda.Stream() as stream:
        bound(stand_in.asarray(x))
    assert stand_in.launches == [("tw_run_0", stream.ptr)]


def test_pytorch_tensors_are_used_in_place_on_pytorchs_stream(cupy, torch_device):
    torch, device = sys.modules["torch"], torch_device
    work = matmul(16, 24, 32, dtype="bfloat16")
    a, b = (torch.randint(-2, 3, shape, device=device).bfloat16() for shape in ((16, 32), (24, 32)))
    kernel = tw.lookup(work, target="cuda")
    assert torch.equal(kernel(a, b.T), a @ b.T)
    assert torch.equal(kernel.bind(B=b.T)(a, out=torch.empty_like(a[:, :24])), a @ b.T)
    plain = b.T.contiguous()  # so that nothing has to be converted
    assert torch.equal(kernel(a, plain), a @ b.T)
    assert torch.equal(kernel(a, torch._neg_view(plain)), -a @ b.T)
    with pytest.raises(tw.ArgumentError, match="give all as one kind"):
        kernel(a, cupy.asarray(np.zeros(1)))
    if not ON_HARDWARE:
        assert sys.modules["cupy"].launches[-1][1] == TORCH_STREAM


@pytest.mark.emulated
@pytest.mark.slow
def test_a_cuda_fault_is_one_failed_trial(stand_in, tmp_path, monkeypatch):
    (marker := tmp_path / "fault").touch()
    monkeypatch.setenv("GPU_FAULT", str(marker))
    program = Workload.parse(matmul(8, 40, 8)).program
    with GpuMeasurer(program, host_gpu()) as measurer:
        seeds = space_for(program, host_gpu()).seeds()
        first, second = measurer.measure([seeds[0], seeds[-1]], time.monotonic() + 120)
    assert first.status is Status.CRASHED and "illegal memory access" in first.detail
    assert second.status is Status.OK


@pytest.mark.emulated
def test_tensors_past_the_gpus_memory_are_refused_before_allocating(stand_in):
    with pytest.raises(tw.WorkloadError, match=r"bytes of GPU memory, and 268,435,456 are free"):
        tw.tune({"program": "Y[i] = X[i]", "inputs": {"X": [2**25]}}, trials=1, target="cuda")


@pytest.mark.emulated
def test_a_preset_is_not_tuned_on_another_device(stand_in):
    with pytest.raises(tw.TargetError, match="cannot tune for cuda:a100 on Emulated GPU"):
        tw.tune(matmul(8, 8, 8), trials=1, target="cuda:a100")


@pytest.mark.parametrize(
    ("usage", "threads", "shared_bytes", "expected"),
    [
        (Usage(128, 0), 256, 0, None),
        (Usage(255, 96), 256, 0, "k spills 96 bytes"),
        (Usage(32, 0), 64, 200_000, "k fits only 2 warp(s)"),
    ],
)
def test_spills_and_low_occupancy_are_objections(usage, threads, shared_bytes, expected):
    launch = Launch("k", 1000, threads, shared_bytes, ())
    found = objection(
        GpuBinary(b"", (), (launch,), {"k": usage}, 0, 0, frozenset()), GPU_PRESETS["cuda:h100"]
    )
    assert found is None if expected is None else found.startswith(expected)


@hardware_only
@pytest.mark.parametrize("seed", range(40))
def test_random_schedules_on_the_gpu(seed):
    layers = GPU_LAYERS + LAYERS
    workload = Workload.parse(layers[seed]) if seed < len(layers) else random_workload(seed)
    rng, space, service = (
        random.Random(seed),
        space_for(workload.program, host_gpu()),
        GpuRunService(),
    )
    service.prepare(workload.program)
    for draw in (schedule_from_space, schedule_from_space, wild_gpu_schedule):
        assert service.trial(build_gpu(space.plan(draw(space, rng))), math.inf) > 0
