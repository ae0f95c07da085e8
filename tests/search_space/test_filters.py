"""Filters reject what is legal but not worth a trial, and the space counts that by name."""

import random

import pytest

from search_space import filters
from tensor_ir.task import Task
from tests.building import matmul, program
from tuner.spaces import space_for

LONG_SUM = program("total = sum[i](X[i])", X=[2**24])
ATTENTION = {"op": "attention", "heads": 8, "m": 2048, "n": 2048, "d": 64}


def space_of(work, target):
    task = Task.parse(work, target)
    return space_for(task.workload.program, task.target)


@pytest.mark.parametrize("target", ["cpu:avx2", "cuda:h100"])
def test_every_candidate_is_given_out_or_counted(target):
    space, rng = space_of(ATTENTION, target), random.Random(0)
    seeds = space.seeds()
    space.rejections.clear()
    drawn = [space.sample(rng) for _ in range(40)] + [
        space.mutate(seeds[0], rng) for _ in range(20)
    ]
    assert space.rejections.total() == drawn.count(None)
    assert space.rejections["needless_scratch"] > 0  # the whole matrix of scores is 128 MiB
    assert all(space.plan(schedule).scratch_bytes < 2**27 for schedule in drawn if schedule)


def test_one_long_chain_of_additions_is_rejected():
    space = space_of(LONG_SUM, "cpu:avx2")
    plain = space.plan(space.usual.plain())
    assert filters.first_rejecting(filters.FILTERS, plain) == "inaccurate_sum"
    assert not any(filters.has_inaccurate_sum(space.plan(seed)) for seed in space.seeds())


def test_a_gpu_keeps_its_tiled_schedules_for_a_long_product():
    space = space_of(matmul(1024, 1024, 32768), "cuda:h100")
    assert any(stage.packs for seed in space.seeds() for stage in seed.stages)
    assert "inaccurate_sum" not in space.rejections


def test_a_new_filter_is_one_entry(monkeypatch):
    monkeypatch.setitem(filters.FILTERS, "uses_threads", lambda plan: plan.schedule.threads > 1)
    space, rng = space_of({"op": "softmax", "m": 64, "n": 64}, "cpu:avx2"), random.Random(0)
    drawn = [space.sample(rng) for _ in range(100)]
    assert {schedule.threads for schedule in drawn if schedule} == {1}
    assert space.rejections["uses_threads"] >= 50
