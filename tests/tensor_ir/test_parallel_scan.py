"""The parallel scan: which recurrences it takes, and that it gives their results on any hardware."""

import os
import random

import numpy as np
import pytest

from tensor_ir.schedule import LoopKind
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tests.codegen.cuda.random_schedules import wild_gpu_schedule
from tests.codegen.cuda.test_generated_code import predicted
from tests.gpu.emulation import check_emulated, emulated, gpu_cases
from tests.tensor_ir.test_rewrites import check_rewrites, stages_after
from tuner.spaces import space_for

# For a longer hunt: SEEDS=0:50 pytest tests/tensor_ir/test_parallel_scan.py
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:1").split(":")))

# In each step, `@` is the earlier element.
STEPS = [
    ("@ + X[i,t]", "float32"),
    ("A[i,t] * @ + X[i,t]", "float32"),
    ("@ + 0.1 * (X[i,t] - @)", "float16"),
    ("X[i,t] - @ / (2 + A[i,0])", "float64"),
    ("@ * exp(A[i,t] / 8)", "float32"),
    ("where(A[i,t] > 0.9, X[i,t], @ + X[i,t])", "float32"),
    ("where(t % 3 == 0, -@, @ * A[0,t]) + 1", "float32"),
    ("maximum(X[i,t], maximum(@, A[i,t] * t))", "float32"),
    ("minimum(@, X[i,t] - t)", "int64"),
    ("where(A[i,t] > 100, 0, X[i,t] - @)", "int32"),
]


def recurrence(step, length=70, dtype="float32", earlier="pad(S[i,t-1], 0)", columns=3, **more):
    inputs = {name: [columns, length] for name in "AX" if f"{name}[" in step}
    line = f"S[i:{columns},t:{length}] = {step.replace('@', earlier)}"
    return Workload.parse({"program": line, "inputs": inputs, "dtype": dtype} | more)


def is_scanned(workload):
    return len(stages_after(workload, "parallel_scan_8")) > len(stages_after(workload))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("step", "dtype"), STEPS)
def test_a_scan_gives_the_recurrence(step, dtype, seed):
    rng = random.Random(f"{step}{seed}")
    earlier = f"pad(S[i,t-{rng.choice([1, 1, 3])}], {rng.choice([1, -2])})"
    workload = recurrence(step, rng.choice([96, 97, 256, 331]), dtype, earlier)
    assert is_scanned(workload)
    check_rewrites(workload, (f"parallel_scan_{rng.choice([4, 5, 8])}",), rng)


@pytest.mark.parametrize(
    "step",
    [
        "tanh(@) + X[i,t]",
        "@ * @ + X[i,t]",
        "X[i,t] / (2 + @)",
        "maximum(@ + X[i,t], 0)",
        "where(@ > 0, @, X[i,t])",
        "cast(@ + X[i,t], float16)",
        "@ + pad(S[i,t-2], 0) + X[i,t]",
        "pad(S[i-1,t-1], 0) + X[i,t]",
        "where(A[i,t] > 0, X[i,t], @ * A[i,t])",
    ],
)
def test_other_recurrences_are_left_alone(step):
    assert not is_scanned(recurrence(step))


def test_it_needs_many_steps_and_few_columns():
    assert is_scanned(recurrence("@ + X[i,t]", 32, columns=2**16))
    assert not is_scanned(recurrence("@ + X[i,t]", 31))
    assert not is_scanned(recurrence("@ + X[i,t]", 32, columns=2**16 + 1))


def test_only_exact_scans_do_without_leave_to_round():
    strict = {"numerics": {"rewrites": False}}
    assert not is_scanned(recurrence("@ + X[i,t]", **strict))
    assert is_scanned(recurrence("3 * @ + X[i,t]", dtype="int32", **strict))
    assert is_scanned(recurrence("maximum(@, X[i,t])", **strict))


def test_a_sum_has_no_gain_and_a_fixed_factor_has_one_for_all_chunks():
    summed = stages_after(recurrence("@ + X[i,t]", 256), "parallel_scan_8")
    assert list(summed) == ["s0.local0", "s0.local1", "s0.carry1", "s0.carry0", "s0"]
    assert stages_after(recurrence("@ / 3 + X[i,t]"), "parallel_scan_8")["s0.gain0"].shape == (8,)


def scanned_on_gpu(workload, a, x):
    """Runs a scan in the emulator, and gives its result in each order of threads."""
    space = space_for(workload.program, Task.parse(workload, "cuda:h100").target)
    plan = space.plan(space.parts["parallel_scan_8",].seeds()[0])
    named = {"A": np.float32(a), "X": np.float32(x)}
    with emulated(plan) as run:
        inputs = (named[workload.labels.tensor(tensor.name)] for tensor in plan.graph.inputs)
        return [done.outputs[0] for done in run(*inputs)]


@pytest.mark.slow
def test_a_state_of_zero_survives_factors_whose_product_overflows_and_a_nan_stays():
    a, x = np.full((3, 300), 1e10), np.zeros((3, 300))
    a[1:], x[0, -2], x[1, 5] = 1e-10, 1, np.nan
    wanted = np.zeros((3, 300), np.float32)
    wanted[0, -2:], wanted[1, 5:] = [1, 1e10], np.nan
    for found in scanned_on_gpu(recurrence("A[i,t] * @ + X[i,t]", 300), a, x):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.slow
def test_a_restart_forgets_a_nan():
    a, x = np.zeros((3, 300)), np.ones((3, 300))
    a[:, 100], x[:, 5] = 1, np.nan
    wanted = np.tile([1, 2, 3, 4, 5, *[np.nan] * 95, *range(1, 201)], (3, 1))
    for found in scanned_on_gpu(recurrence("where(A[i,t] > 0, 0, @) + X[i,t]", 300), a, x):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_gpu_is_predicted_to_scan_in_parallel_and_any_schedule_is_right(seed):
    step, dtype = STEPS[(seed + 1) % len(STEPS)]
    workload = recurrence(step, 2500, dtype)
    plan = predicted(workload)
    loops = (loop for launch in plan.run for nest in launch.walk() for loop in nest.space.loops)
    assert max(loop.trips for loop in loops if loop.kind is LoopKind.SERIAL) <= 128
    space = space_for(workload.program, plan.target)
    cases = gpu_cases(workload.program, plan.target)
    check_emulated(plan, cases)
    check_emulated(space.plan(wild_gpu_schedule(space, random.Random(seed))), cases)
