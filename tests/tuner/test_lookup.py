import json

import numpy as np
import pytest

import tilewright as tw
from cost_model.estimate import estimate
from db.results import Best
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import Task
from tests.building import matmul, random_inputs, schedule, stage
from tilewright_runtime.cpu.machine_code import compile_object
from tuner import lookup as lookups
from tuner.explain import explanation

WORK = matmul(48, 64, 32)


def test_a_prediction_is_repeatable_says_what_it_is_and_stores_nothing(db_path):
    kernel = tw.lookup(WORK)
    assert (kernel.match, kernel.latency_s, kernel.checked) == ("predicted", None, False)
    lookups._predicted.cache_clear()
    assert tw.lookup(WORK).export("llvm") == kernel.export("llvm")
    assert not db_path.exists()


@pytest.mark.parametrize(
    ("target", "threads"), [("cpu:avx2", 8), ("cpu:avx512", 2), ("cpu:neon", 1)]
)
def test_a_result_for_other_hardware_or_threads_is_never_exact(results, target, threads):
    stored = Task.parse(WORK, "cpu:avx512", 8)
    results.register(stored)
    results.publish(
        stored, Best(schedule(WORK, stage("s0", "a0:1p a1:16 | r0:1 a1:1v"), threads=8), 1e-6), None
    )
    assert tw.lookup(WORK, target="cpu:avx512", threads=8).match == "exact"
    kernel = tw.lookup(WORK, target=target, threads=threads)
    assert kernel.match != "exact" and kernel.schedule.threads <= threads
    assert compile_object(kernel.export("llvm"), kernel.target.architecture)


@pytest.mark.parametrize("m", [1, 2, 7, 127, 129, 229, 511])
def test_any_size_gets_a_correct_kernel_without_tuning(m):
    a, b = random_inputs(matmul(m, 24, 19))
    np.testing.assert_allclose(tw.lookup(matmul(m, 24, 19))(a, b), a @ b, atol=1e-4)


def test_exports():
    kernel = tw.lookup(WORK)
    document = json.loads(kernel.export("json"))
    assert tw.Schedule.from_json(document["schedule"]) == kernel.schedule
    assert tw.Workload.parse(document["workload"]).key == kernel.workload.key
    assert "; table[1]: in_B" in kernel.export("llvm")
    with pytest.raises(tw.InputError, match="unknown export format 'fortran'"):
        kernel.export("fortran")


def test_a_kernel_for_other_hardware_refuses_to_run():
    foreign = "cpu:neon" if host_target().architecture == "x86_64" else "cpu:avx2"
    with pytest.raises(tw.TargetError, match="cannot run a kernel for"):
        tw.lookup(WORK, target=foreign)(*random_inputs(WORK))


def test_an_edited_schedule_compiles():
    edited = schedule(WORK, stage("s0", "a0:4 a1:4 | r0:1 a0:1u a1:1v"), threads=1).to_json()
    edited["stages"][0]["loops"][0][1] = 5
    kernel = tw.compile(WORK, json.dumps(edited))
    assert (kernel.match, kernel.checked) == (
        "given",
        False,
    ) and "unroll i over 5" in kernel.loop_nest
    a, b = random_inputs(WORK)
    np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-4)
    edited["stages"][0]["loops"][0][2] = "sideways"
    with pytest.raises(tw.ScheduleError, match="unknown loop kind 'sideways'"):
        tw.compile(WORK, edited)


def test_explain_lists_buffers_and_the_gain_from_fusion():
    answer = lookups.lookup(Task.parse({"op": "softmax", "m": 4096, "n": 1024}, "cpu:avx2"), None)
    details = explanation(answer, None)
    assert details["estimated"]["gain_over_unfused"] > 1.3
    assert details["buffers"] and all(buffer["bytes"] < 2**20 for buffer in details["buffers"])


def test_prime_sizes_get_whole_vectors_and_the_estimated_speed_of_round_ones():
    def estimated_flops(m, n, k):
        answer = lookups.lookup(Task.parse(matmul(m, n, k), "cpu:avx2"), None)
        assert answer.plan.run[-1].space.lanes == 8
        return m * n * k / estimate(answer.plan).latency_s

    assert estimated_flops(229, 197, 509) > 0.85 * estimated_flops(240, 192, 512)
