"""Attention and pairs of dense layers as one kernel, whose first product stays in registers."""

import random
import re

import numpy as np
import pytest

import tilewright as tw
from codegen.cuda.compiler import build_gpu
from tensor_ir.plan.gpu.masks import visible_trips
from tensor_ir.plan.nest import Storage
from tensor_ir.plan.planner import graph_for
from tensor_ir.schedule import Schedule
from tensor_ir.task import Task
from tests.building import at, stage
from tests.codegen.cuda.test_generated_code import check, disassembly, planned, predicted
from tests.gpu.emulation import emulated
from tuner.spaces import space_for


def attention(**sizes):
    return {"op": "attention", "dtype": "float16", **sizes}


def written(*lines, dtype="float16", **shapes):
    inputs = {name: {"shape": shape, "dtype": dtype} for name, shape in shapes.items()}
    return {"program": lines, "inputs": inputs, "outputs": {lines[-1].split("[")[0]: dtype}}


def weighted(score, weight="P[i,j]", top="t[i]", total="z[i]", m=70, n=70, **more):
    return written(
        f"S[i,j] = {score.replace('QK', 'sum[d](Q[i,d] * K[j,d])')}",
        "t[i] = max[j](S[i,j])",
        f"E[i,j] = exp(S[i,j] - {top})",
        "z[i] = sum[j](E[i,j])",
        f"P[i,j] = E[i,j] / {total}",
        f"O[i,d] = sum[j]({weight} * V[j,d])",
        Q=[m, 16], K=[n, 16], V=[n, 24], **more,
    )  # fmt: skip


def is_handed_over(plan):
    return any(buffer.storage is Storage.REGISTERS for buffer in plan.buffers.values())


def drawn(work, wanted=is_handed_over, seed=0):
    """Yields plans of the last list of rewrites that has running_softmax, or else of the usual one."""
    task, rng = Task.parse(work, "cuda:h100"), random.Random(seed)
    space = space_for(task.workload.program, task.target)
    part = next((p for r, p in space.parts.items() if "running_softmax" in r), space.usual)
    for _ in range(300):
        schedule = part.sample(rng)
        for _ in range(rng.choice([0, 2, 5]) if schedule else 0):
            schedule = part.mutate(schedule, rng) or schedule
        if schedule and wanted(space.plan(schedule)):
            yield space.plan(schedule)


FUSED = {
    "causal": attention(heads=2, m=40, n=150, d=32, causal=True),
    "grouped heads": attention(heads=4, kv_heads=2, m=19, n=77, d=24),
    "decoding": attention(heads=4, kv_heads=1, m=1, n=90, d=16),
    "bfloat16": attention(heads=1, m=130, d=16, causal=True, dtype="bfloat16"),
    "tf32": attention(heads=2, m=33, n=70, d=16, dtype="float32", numerics={"tf32": True}),
    "window and bias": weighted(
        "where(j <= i, where(i - j < 40, QK * 0.25 + M[j], -inf), -inf)", m=200, n=200, M=[200]
    ),
    "dense layers": written(
        "H[i,j] = cast(relu(sum[k](X[i,k] * A[k,j]) + b[j]), float16)",
        "Y[i,n] = sum[j](H[i,j] * B[j,n])",
        X=[50, 300], A=[300, 100], b=[100], B=[100, 32],
    ),
}  # fmt: skip


def test_causal_attention_is_right_with_its_scores_in_registers():
    check(FUSED["causal"], next(drawn(FUSED["causal"])))


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED)
def test_fused_products_are_right_and_compile(name):
    plans = drawn(FUSED[name], seed=1)
    for plan in (next(plans), next(plans)):
        check(FUSED[name], plan)
        assert build_gpu(plan).code


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_running_softmax_needs_no_tensor_cores(dtype):
    work = attention(heads=2, m=9, n=41, d=6, dtype=dtype, causal=True)
    check(work, next(drawn(work, lambda plan: len(plan.run) == 1)))


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("d", [64, 128])
def test_predicted_attention_keeps_its_scores_in_registers(d, causal, tmp_path):
    plan = predicted(attention(heads=32, m=4096, d=d, causal=causal))
    (launch,) = plan.run
    products = [nest for nest in launch.walk() if not nest.is_pack]
    assert [bool(plan.tiles[nest.name].matrix) for nest in products] == [True, True]
    assert plan.geometries[launch.name].offsets.keys() == {
        n.name for n in launch.walk() if n.is_pack
    }
    assert [usage.spilled_bytes for usage in build_gpu(plan).usage.values()] == [0]
    code = disassembly(plan, tmp_path)
    assert not re.search(r"\bSTS\b", code[code.index("HMMA") :])


def test_decoding_is_split_over_the_keys():
    plan = predicted(attention(heads=8, m=1, n=32768, d=128))
    over_keys = [
        n for n in plan.run if any(read.tensor == "in2" for i in n.walk() for read in i.reads)
    ]
    assert max(plan.geometries[launch.name].blocks for launch in over_keys) >= 128


def fused(
    work, rows="a0:32b", keys="r0:32", scores="a0:16w a1:8u", score_packs=((0, 0), (1, 0, 2))
):
    """Plans one head of attention over 16 columns, whose blocks take 32 rows and chunks of 32 keys."""
    task, rewrites = Task.parse(work, "cuda:h100"), ("reciprocals", "running_softmax")
    graph = space_for(task.workload.program, task.target).parts[rewrites].graph
    first, second = (s.name for s in graph.stages if s.reducer)
    matrix = "a0:1m a1:1m r0:1m"
    own = {
        first: stage(first, f"| {scores} {matrix}", score_packs, at(second, 2)),
        second: stage(second, f"{rows} | {keys} a0:16w r0:16u a1:8u {matrix}", [(1, 2, 2)]),
    }
    return planned(work, *(own.get(s.name) or plain(s) for s in graph.stages), rewrites=rewrites)


def plain(flat):
    return stage(flat.name, " ".join(f"{axis.name}:1b" for axis in flat.axes[:-1]) + " a1:1t")


def masked(mask, m=128, **more):
    return weighted(f"where({mask}, QK, -inf)", m=m, n=128, **more)


def results(plan, **changes):
    """Runs a plan of `weighted` on ones, with each input first changed by `name=(place, value)`."""
    arrays = [np.ones(tensor.shape, tensor.array_dtype) for tensor in plan.graph.inputs]
    for number, (place, value) in changes.items():
        arrays[int(number.removeprefix("in"))][place] = value
    with emulated(plan) as run:
        return next(run(*arrays)).outputs[0]


@pytest.mark.parametrize(("mask", "trips"), [("j <= i", 2), ("j >= i + 64", 1), ("j < 32", 1)])
def test_a_block_skips_the_chunks_that_are_wholly_masked(mask, trips):
    plan = fused(masked(mask))
    assert visible_trips(plan.graph, plan.run[0], 1) in (trips, trips + 1)
    hidden = {"j <= i": np.s_[32:], "j >= i + 64": np.s_[:64], "j < 32": np.s_[32:]}[mask]
    # A masked value that was read would make NaN, as 0 times infinity.
    assert (results(plan, in2=(hidden, np.inf))[:32] == 1).all()


LOWEST = float(np.finfo(np.float32).min)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "masked_row", "row_with_nan"),
    [
        ({}, np.nan, np.nan),
        ({"top": f"maximum(t[i], {LOWEST})", "total": "maximum(z[i], 1e-30)"}, 0, np.nan),
        ({"weight": "where(P[i,j] != P[i,j], 0, P[i,j])"}, 0, 0),
    ],
    ids=["plain", "floored", "without NaN"],
)
def test_each_form_of_softmax_keeps_its_answer_for_a_row_without_weights(
    form, masked_row, row_with_nan
):
    work = masked("j < i", **form)
    result = results(next(drawn(work)), in0=(np.s_[5], np.nan))
    np.testing.assert_array_equal(result[[0, 5, 6], 0], [masked_row, row_with_nan, 1])


@pytest.mark.slow
def test_huge_scores_give_the_value_of_the_largest():
    plan = next(drawn(weighted("QK * 0.3")))
    result = results(plan, in0=(np.s_[:], 60000), in1=(np.s_[41], 60000), in2=(np.s_[41], 7))
    assert (result == 7).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scores": "a0:16u a1:8w"}, "each thread must hold the same elements in both"),
        ({"scores": "a0:16u a1:8u"}, "each thread must hold the same elements in both"),
        ({"score_packs": [(0, 0), (1, 0, 3)]}, "one buffer, or the same number"),
    ],
)
def test_products_that_do_not_fit_together_are_refused(changes, message):
    with pytest.raises(tw.ScheduleError, match=message):
        fused(masked("j <= i"), **changes)


def test_running_softmax_is_the_last_rewrite_and_only_for_a_gpu():
    work = attention(heads=1, m=64, d=16, dtype="float32")
    with pytest.raises(tw.ScheduleError, match="it cannot follow running_softmax"):
        planned(work, rewrites=("running_softmax", "split_in_4"))
    rewrites = ("running_softmax",)
    graph = graph_for(Task.parse(work).workload.program, rewrites)
    loops = ("a1:1 a2:1 | r0:1" if s.reducer else "a1:1 a2:1" for s in graph.stages)
    stages = tuple(map(stage, graph.stage, loops))
    with pytest.raises(tw.ScheduleError, match="only a GPU has running_softmax"):
        tw.compile(work, Schedule(rewrites, stages, 1))
