"""Lookups between exact and predicted."""

import random

import numpy as np
import pytest

import tilewright as tw
from codegen.binary import build
from db.results import Best
from measure.testbench import Testbench
from tensor_ir.canonical import describe
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tests.building import matmul, random_inputs, schedule, stage
from tests.random_programs import random_workload, schedule_from_space
from tuner.budget import Budget
from tuner.explain.figures import match_line
from tuner.lookup import lookup
from tuner.nearest import adapted_winners
from tuner.spaces import space_for
from tuner.tuning import tune_task


def store(results, work, chosen=None, target="cpu", threads=2):
    task = Task.parse(work, target, threads)
    results.register(task)
    results.publish(task, Best(chosen or lookup(task, None).schedule, 1e-3), None)
    return task


def adapted(results, work, target="cpu", threads=2):
    task = Task.parse(work, target, threads)
    return adapted_winners(task, space_for(task.workload.program, task.target), results)


def test_the_answer_names_its_source_and_is_repeatable(results):
    sources = {m: store(results, matmul(m, 96, 80, name=f"m{m}")) for m in (128, 256)}
    task = Task.parse(matmul(250, 96, 80), threads=2)
    answer = lookup(task, results, may_predict=False)
    assert (answer.match, answer.latency_s, answer.checked) == ("nearest", None, False)
    source = answer.to_json()["origin"]["adapted_from"]
    assert sources[source["input_shapes"][0][0]].key == source["id"]
    assert f"adapted from {source['name']} (" in match_line(answer)
    assert lookup(task, results, may_predict=False) == answer
    assert next(iter(adapted(results, matmul(250, 96, 80)).values())).key == sources[256].key


def test_a_good_neighbour_is_preferred_and_a_poor_one_is_not(results):
    store(results, matmul(200, 96, 80))
    assert tw.lookup(matmul(204, 96, 80), threads=2).match == "nearest"
    work = matmul(200, 96, 80, trans_b=True)
    store(results, work, schedule(work, stage("s0", "a0:1 a1:1 | r0:1"), threads=1))
    assert tw.lookup(work | {"m": 204}, threads=2).match == "predicted"


@pytest.mark.slow
def test_tuned_for_two_sizes_every_size_gets_a_legal_and_correct_kernel(results):
    for m in (128, 256):
        store(results, matmul(m, 40, 24))
    assert all(adapted(results, matmul(m, 40, 24)) for m in range(1, 513))
    for m in (1, 2, 5, 127, 129, 512):
        a, b = random_inputs(work := matmul(m, 40, 24))
        for chosen in list(adapted(results, work))[:2]:
            np.testing.assert_allclose(tw.compile(work, chosen)(a, b), a @ b, atol=1e-4)


def test_a_schedule_for_wider_vectors_and_more_threads_is_made_legal(results):
    work = matmul(192, 128, 64)
    wide = schedule(work, stage("s0", "a0:24p a1:32 a0:12 | r0:1 a0:1u a1:16u a1:1v"), threads=8)
    store(results, work, wide, "cpu:avx512", 8)
    for chosen in adapted(results, work, "cpu:avx2", 2):
        space = Task.parse(work, "cpu:avx2", 2).plan(chosen).run[0].space
        assert (chosen.threads, space.lanes, space.tile_lengths["a0"][0]) == (2, 8, 6)
    assert adapted(results, work, "cpu:avx2", 2) and not adapted(results, work, "cuda:h100", None)


def test_a_gpu_schedule_moves_to_a_device_with_less_shared_memory(results):
    work = matmul(4096, 4096, 4096, dtype="float16")
    store(results, work, target="cuda:h100", threads=None)
    (chosen,) = adapted(results, work | {"m": 4000}, "cuda:l4", None)
    assert chosen.stages[0].loops[-1].kind == "matrix"


@pytest.mark.parametrize("seed", range(8))
def test_any_schedule_adapts_to_other_sizes_of_a_layer(results, seed):
    rng = random.Random(seed)

    def layer():
        sizes = {key: rng.choice([1, 3, 8, 20]) for key in "nck"} | {
            "h": rng.choice([3, 9]),
            "w": 12,
        }
        return Workload.parse({"op": "conv2d", "r": 3, "s": 3, "pad": 1, "bias": True} | sizes)

    source, wanted = Task.parse(layer(), threads=2), Task.parse(layer(), threads=2)
    store(
        results,
        source.workload,
        schedule_from_space(space_for(source.workload.program, source.target), rng),
    )
    found = adapted(results, wanted.workload)
    is_offered = (
        results.best(source).schedule.rewrites
        in space_for(wanted.workload.program, wanted.target).rewrite_choices
    )
    assert found or source.workload.key == wanted.workload.key or not is_offered
    for chosen in found:
        Testbench(wanted.workload.program).check(build(wanted.plan(chosen)))


def test_tuning_starts_from_the_neighbours_winner(results):
    work = matmul(96, 64, 32)
    store(
        results, work, schedule(work, stage("s0", "a0:7 a1:24 | r0:1 a0:1u a1:4u a1:1v"), threads=1)
    )
    task = Task.parse(work | {"m": 100}, threads=2)
    starts = adapted(results, task.workload)
    tune_task(task, Budget(trials=3), results)
    assert {trial.schedule for trial in results.trials(task)} & set(starts)


def test_a_stored_definition_reads_back_as_the_same_workload():
    for workload in map(random_workload, range(100)):
        assert Workload.from_definition("w", describe(workload.program)).key == workload.key
