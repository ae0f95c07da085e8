"""Winograd's rewrites: where they apply, that every schedule of them is right, and their error."""

import random

import numpy as np
import pytest

from codegen.binary import build
from measure.cases import draw_cases
from measure.reference.bounded import WINOGRAD_ULPS
from measure.testbench import Testbench
from tensor_ir.graph import build_graph
from tensor_ir.rewrites import WINOGRAD, rewrite_choices
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tests.codegen.test_any_schedule import RUNNABLE
from tests.marks import slow_after
from tests.random_programs import schedule_from_space
from tuner.answer import Answer
from tuner.backends.cpu.kernel import CpuKernel
from tuner.spaces import space_for


def conv(**more):
    return {"op": "conv2d", "c": 9, "h": 13, "w": 10, "k": 19, "r": 3, "s": 3, "pad": 1} | more


def offered(work):
    graph = build_graph(Workload.parse(work).program)
    return [choice[-1] for choice in rewrite_choices(graph, WINOGRAD)[1:]]


WORKS = [
    conv(bias=True, activation="relu"),
    conv(n=2, layout="nhwc", pad=0, dtype="float64"),
    conv(c=16, k=18, groups=2, pad=[3, 0, 1, 2]),
    conv(r=5, s=4, pad=2, dtype="float16"),
    conv(stride=[2, 1], dilation=[2, 1]),
    conv(c=3, h=29, w=24, r=7, s=7, stride=2, pad=3),
    conv(c=2, k=16, groups=2, h=40, w=33, r=11, s=9, stride=[4, 3], layout="nhwc"),
    {"op": "conv1d", "c": 8, "w": 37, "k": 8, "s": 3},
    {"op": "conv3d", "c": 3, "d": 4, "h": 6, "w": 7, "k": 8, "t": 3, "r": 3, "s": 3, "pad": 1},
    {
        "program": [
            "H[c,t] = exp(X[t,c])",
            "Y[t:20,f] = tanh(sum[r,c](W[r,c,f] * H[c,t+r+2]) / 30) + X[t,f]",
        ],
        "inputs": {"X": [25, 12], "W": [3, 12, 12]},
        "constants": ["W"],
    },
]


@pytest.mark.parametrize(
    "change",
    [
        {"numerics": {"rewrites": False}}, {"constants": []}, {"stride": 2}, {"dilation": 2}, {"c": 3},
        {"k": 4}, {"r": 1, "s": 1}, {"r": 7, "s": 7}, {"dtype": "int8"},
    ],
    ids=str,
)  # fmt: skip
def test_it_is_not_offered_where_it_is_forbidden_or_cannot_pay(change):
    assert offered(conv()) == ["winograd_4", "winograd_6"]
    assert offered(conv(**change)) == []


@pytest.mark.parametrize("seed", slow_after(len(WORKS), range(2 * len(WORKS))))
def test_any_schedule_is_right(seed):
    program, rng = Workload.parse(WORKS[seed // 2]).program, random.Random(seed)
    space = space_for(program, rng.choice(RUNNABLE).with_threads(2))
    part, bench = space.parts[space.rewrite_choices[-1 - seed % 2]], Testbench(program)
    assert space.rewrite_choices[-1][-1] == "winograd_6"
    for schedule in (part.seeds()[0], schedule_from_space(part, rng)):
        bench.check(build(part.plan(schedule)))


def kernel(work, choice):
    task = Task.parse(work, threads=2)
    space = space_for(task.workload.program, task.target)
    return CpuKernel(Answer(task, space.parts[space.rewrite_choices[choice]].seeds()[0], "given"))


@pytest.mark.parametrize("taps", [3, 5])
def test_the_error_is_within_the_documented_bound(taps):
    work, rng = conv(c=8, h=60, w=60, r=taps, s=taps), np.random.default_rng(0)
    fast, exact = kernel(work, -1), kernel(work | {"dtype": "float64"}, 0)
    for draw in (rng.standard_normal, rng.random, lambda shape: rng.standard_normal(shape) ** 5):
        inputs = [draw(tensor.shape).astype(np.float32) for tensor in fast.workload.inputs]
        wide = [array.astype(np.float64) for array in inputs]
        error, largest = np.abs(fast(*inputs) - exact(*wide)).max(), exact(*map(np.abs, wide)).max()
        assert 0 < error <= WINOGRAD_ULPS * np.finfo(np.float32).eps * largest


def test_the_wider_check_still_misses_no_term():
    work = conv(c=512, h=6, w=6, k=8)
    (case,) = draw_cases(Workload.parse(work).program)
    inputs, fast = [array.copy() for array in case.inputs.values()], kernel(work, -1)
    assert case.mismatch([fast(*inputs)]) is None
    inputs[1].flat[np.abs(inputs[1]).argmin()] = 0
    assert "wrong" in case.mismatch([fast(*inputs)])
