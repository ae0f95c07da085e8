"""Fusion of whole pipelines: what is computed where, and that the answer stays the same."""

import random

import numpy as np
import pytest

import tilewright as tw
from benchmarks.scaling import pipeline
from codegen.binary import build, llvm_text
from measure.testbench import Testbench
from tensor_ir.plan.nest import Storage
from tensor_ir.schedule import MemoryChoices, Pack, PlaceKind
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tests.building import at, kernel_for, planned, program, random_inputs, stage
from tests.random_programs import schedule_from_space, wild_schedule
from tuner.answer import Answer
from tuner.backends.cpu.kernel import CpuKernel
from tuner.spaces import space_for

BLUR = program("H[y,x:30] = I[y,x] + I[y,x+2]", "V[y:19,x] = H[y,x] + H[y+3,x]", I=[22, 32])


def space_with(workload, rewrite=None):
    space = space_for(Workload.parse(workload).program, host_target().with_threads(2))
    (part,) = (
        [part for names, part in space.parts.items() if rewrite in names]
        if rewrite
        else [next(iter(space.parts.values()))]
    )
    return part


def first_kernel(workload, rewrite=None):
    return CpuKernel(
        Answer(Task.parse(workload, threads=2), space_with(workload, rewrite).seeds()[0], "given")
    )


def test_a_rolling_buffer_computes_each_row_once():
    rolling = stage(
        "s0", "a0:2 a1:4 a0:1u a1:1v", place=at("s1", 2), memory=MemoryChoices(rolling=True)
    )
    plan = planned(BLUR, rolling, stage("s1", "a0:12p a0:2 a0:1 a1:1"))
    ((_, producer),) = plan.run[0].children
    assert (plan.buffers["s0"].ring, plan.buffers["s0"].size_bytes) == (0, 5 * 30 * 4)
    assert producer.space.ranges["a0"].lengths == (5, 4, 2, 1) and producer.fresh_share == 0.5
    Testbench(BLUR.program).check(build(plan))


def test_siblings_share_one_launch_and_their_producer():
    twins = program(
        "P[i,j] = exp(X[i,j])", "A[i,j] = P[i,j] + 1", "B[i,j] = P[i,j] * X[i,j]", X=[300, 70]
    )
    seed = space_with(twins).seeds()[0]
    assert [s.place.kind for s in seed.stages] == [PlaceKind.AT, PlaceKind.WITH, PlaceKind.ROOT]
    (x,) = random_inputs(twins)
    np.testing.assert_allclose(
        tw.compile(twins, seed, threads=2)(x), [np.exp(x) + 1, np.exp(x) * x], rtol=1e-5
    )


def test_a_sibling_cannot_be_read_ahead_of_its_tile():
    shifted = Workload.parse(
        {
            "program": ["A[i] = X[i] + 1", "B[i:9] = A[8 - i]"],
            "inputs": {"X": [9]},
            "outputs": ["A", "B"],
        }
    )
    with pytest.raises(tw.ScheduleError, match="read before it is computed"):
        planned(
            shifted,
            stage("s0", "a0:1", place=at("s1", 1)._replace(kind=PlaceKind.WITH)),
            stage("s1", "a0:3 a0:1"),
        )


def test_equal_reductions_are_computed_once():
    twice = program("Y[i] = (X[i] - mean[j](X[j])) * (X[i] + mean[k](X[k]))", X=[40])
    assert sum(bool(s.reducer) for s in space_with(twice).graph.stages) == 1


def test_thirty_stages_fuse_without_a_full_size_buffer():
    workload = Workload.parse(pipeline(30, 700, 150))
    space = space_with(workload)
    plan = space.plan(space.seeds()[0])
    assert len(plan.run) == 1 and plan.memory.shared_bytes == 0
    Testbench(workload.program).check(build(plan))


def test_threads_share_a_long_sum_and_it_stays_accurate():
    workload = program("total = sum[i](X[i])", X=[2**24])
    space = space_with(workload, "split_reductions")
    plan = space.plan(space.seeds()[0])
    assert plan.buffers["s0.parts"].strides[0] == ((1, 16),)  # a cache line for each part
    x = np.random.default_rng(0).random(2**24, np.float32)
    for rewrite in (None, "split_reductions"):
        assert first_kernel(workload, rewrite)(x) == pytest.approx(x.sum(dtype=float), rel=1e-5)


def test_memory_choices_reach_the_code():
    choices = MemoryChoices(prefetch_bytes=512, stream=True)
    rows = stage("s0", "a0:1 a1:4 a1:1v", memory=MemoryChoices(pad_rows=True))
    plan = planned(BLUR, rows, stage("s1", "a0:1 a1:4 a1:1v", memory=choices))
    assert plan.buffers["s0"].levels[-1].tiles == 48
    assert all(
        word in llvm_text(plan) for word in ("llvm.prefetch", "!nontemporal", "fence seq_cst")
    )
    Testbench(BLUR.program).check(build(plan))


def test_a_tile_reads_one_stream_for_each_vector_of_a_narrow_panel():
    lanes = host_target().lanes("float32")
    dense = program(
        "Y[i,j] = sum[k](X[i,k] * W[k,j])", constants=["W"], X=[2, 9], W=[9, 7 * lanes + 3]
    )
    loops = f"a1:{3 * lanes} | r0:1 a0:1u a1:{lanes}u a1:1v"
    for is_narrow, streams in ((False, 1), (True, 3)):
        memory = MemoryChoices(narrow_panels=is_narrow)
        plan = planned(dense, stage("s0", loops, [Pack(1, 0)], memory=memory))
        assert plan.buffers["s0.pack1"].streams == streams
        Testbench(dense.program).check(build(plan))


@pytest.mark.parametrize(("size", "is_narrow"), [(128, False), (4096, True)])
def test_panels_are_narrow_where_a_constant_outgrows_the_caches(size, is_narrow):
    dense = program(
        "Y[i,j] = sum[k](X[i,k] * W[k,j])", constants=["W"], X=[4, size], W=[size, size]
    )
    packing = [
        s for seed in space_with(dense).seeds() for s in seed.stages if Pack(1, 0) in s.packs
    ]
    assert {s.memory.narrow_panels for s in packing} == {is_narrow}


ATTENTION = {
    "plain": {"heads": 2, "m": 37, "n": 160, "d": 20},
    "causal": {"heads": 2, "m": 96, "d": 16, "causal": True},
    "grouped heads": {"heads": 6, "kv_heads": 2, "m": 10, "n": 128, "d": 24, "causal": True},
    "one token": {"heads": 4, "kv_heads": 2, "m": 1, "n": 4096, "d": 32},
}


def textbook_attention(q, k, v, causal):
    k, v = (np.repeat(x, len(q) // len(k), 0).astype(float) for x in (k, v))
    weights = np.exp(q @ k.mT / np.sqrt(q.shape[-1]))
    weights = np.tril(weights, k.shape[1] - q.shape[1]) if causal else weights
    return weights @ v / weights.sum(-1, keepdims=True)


@pytest.mark.slow
@pytest.mark.parametrize("rewrite", [None, "online_softmax"])
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_in_both_forms(name, rewrite):
    workload = Workload.parse({"op": "attention"} | ATTENTION[name])
    inputs = random_inputs(workload)
    expected = textbook_attention(*inputs, ATTENTION[name].get("causal"))
    np.testing.assert_allclose(first_kernel(workload, rewrite)(*inputs), expected, atol=2e-6)
    space, rng, bench = space_with(workload, rewrite), random.Random(0), Testbench(workload.program)
    for draw in (schedule_from_space, wild_schedule, schedule_from_space):
        bench.check(build(space.plan(draw(space, rng))))


@pytest.mark.parametrize("rewrite", [None, "online_softmax"])
def test_long_attention_never_holds_the_score_matrix(rewrite):
    space = space_with({"op": "attention", "heads": 8, "m": 8192, "d": 64}, rewrite)
    plan = space.plan(space.seeds()[0])
    assert plan.scratch_bytes < 64e6
    if rewrite:  # nor even one whole row of it
        held = [b for b in plan.buffers.values() if b.storage is not Storage.ARGUMENT]
        assert all(level.tiles < 8192 for buffer in held for level in buffer.levels)


def test_online_softmax_is_found_by_structure_and_masks_as_the_reference_does():
    workload = program(
        "z[r,n] = A[r,n] + mask[r,n]",
        "peak[r] = max[n](z[r,n])",
        "p[r,n] = exp(z[r,n] - peak[r]) / sum[q](exp(z[r,q] - peak[r]))",
        "mixed[c,r] = sum[n](B[c,n] * p[r,n]) + peak[r]",
        A=[3, 128], mask=[3, 128], B=[5, 128],
    )  # fmt: skip
    a, mask, b = random_inputs(workload)
    mask[0, :64] = mask[1] = -np.inf  # a whole block, and a whole row
    online, plain = (
        first_kernel(workload, "online_softmax")(a, mask, b),
        kernel_for(workload)(a, mask, b),
    )
    np.testing.assert_allclose(online, plain, rtol=1e-5)
    assert np.isnan(online).all(0).tolist() == [False, True, False]
    strict = Workload.parse(workload.to_json() | {"numerics": {"rewrites": False}})
    assert not any(
        "online_softmax" in names for names in space_for(strict.program, host_target()).parts
    )


def test_the_search_never_meets_a_schedule_with_needless_gigabytes_of_scratch():
    workload = Workload.parse({"op": "attention", "heads": 8, "m": 8192, "d": 64})
    space, rng = space_for(workload.program, host_target().with_threads(2)), random.Random(0)
    drawn = [*space.seeds(), *filter(None, (space.sample(rng) for _ in range(25)))]
    assert len(drawn) > 8 and max(space.plan(s).scratch_bytes for s in drawn) < 68e6


def test_a_vector_may_cross_the_seam_of_a_rolling_buffer():
    work = program("T[x,c] = 2 * X[c,x]", "Y[x:38,c] = T[x,c] + T[x+2,c]", X=[4, 40])
    rolled = stage("s0", "a0:4 a1:1u a0:1v", place=at("s1", 1), memory=MemoryChoices(rolling=True))
    plan = planned(work, rolled, stage("s1", "a0:5 a0:1 a1:1v"))
    assert plan.buffers["s0"].ring == 0
    Testbench(work.program).check(build(plan))
