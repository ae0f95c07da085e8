"""The test that matters most: no schedule changes the answer."""

import os
import random

import pytest

from benchmarks.cases import select_cases
from codegen.binary import build
from measure.cases import WrongAnswerError
from measure.testbench import Testbench
from tensor_ir.plan.printer import format_plan
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.workload import Workload
from tests.marks import slow_after
from tests.random_programs import random_workload, schedule_from_space, wild_schedule
from tuner.spaces import space_for

# For a longer hunt: SEEDS=1000:5000 pytest tests/codegen/test_any_schedule.py
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:54").split(":")))
RUNNABLE = [host_target(), *(t for t in PRESETS.values() if t.runs_on(host_target()))]

LAYERS = [
    {"op": "matmul", "m": 29, "n": 67, "k": 37, "trans_a": True},
    {"op": "matmul", "m": 33, "n": 31, "k": 130, "trans_b": True, "batch": 3, "dtype": "float64"},
    {"op": "dense", "m": 13, "n": 97, "k": 65, "activation": "gelu"},
    {"op": "conv2d", "c": 5, "h": 17, "w": 19, "k": 33, "r": 3, "s": 3, "pad": 1, "bias": True},
    {
        "op": "conv2d",
        "c": 3,
        "h": 23,
        "w": 37,
        "k": 7,
        "r": 5,
        "s": 3,
        "stride": 2,
        "pad": [0, 1, 2, 1],
    },
    {
        "op": "conv2d",
        "n": 2,
        "c": 12,
        "h": 9,
        "w": 9,
        "k": 18,
        "r": 3,
        "s": 3,
        "groups": 3,
        "layout": "nhwc",
    },
    {
        "op": "conv2d",
        "c": 17,
        "h": 7,
        "w": 7,
        "k": 17,
        "r": 3,
        "s": 3,
        "groups": 17,
        "dilation": 2,
        "pad": 2,
    },
    {
        "op": "einsum",
        "equation": "abcd,dbe->eca",
        "sizes": {"a": 5, "b": 7, "c": 17, "d": 3, "e": 9},
    },
    {
        "program": [
            "H[y,x:35] = I[y,x] + I[y,x+2]",
            "V[y:27,x] = H[y,x] * H[y+2,x]",
            "G[y:12,x:34] = V[2*y,x+1] - V[2*y+3,x] + H[2*y+1,x]",
        ],
        "inputs": {"I": [29, 37]},
    },
    {
        "program": [
            "P[i,j] = exp(X[i,j])",
            "A[i,j] = P[i,j] + 1",
            "B[i,j] = P[i,j] * A[i,j]",
            "C[i] = max[j](B[i,j])",
        ],
        "inputs": {"X": [19, 45]},
        "outputs": ["A", "B", "C"],
    },
    {
        "program": ["Y[j] = sum[i](X[i,j] * w[i]) / max[i](w[i])"],
        "inputs": {"X": [40_003, 3], "w": [40_003]},
    },
]


def check_schedules(workload, seed, count):
    rng, bench = random.Random(seed), Testbench(workload.program, seed)
    space = space_for(workload.program, rng.choice(RUNNABLE).with_threads(2))
    for number in range(count):
        schedule = (wild_schedule if number % 2 else schedule_from_space)(space, rng)
        plan = space.plan(schedule)
        try:
            bench.check(build(plan))
        except WrongAnswerError as error:
            pytest.fail(f"{error}\n{workload.to_json()}\n{format_plan(plan, workload.labels)}")


@pytest.mark.parametrize("seed", slow_after(20, SEEDS))
def test_random_program(seed):
    check_schedules(random_workload(seed), seed, 4)


@pytest.mark.parametrize("seed", range(len(LAYERS)))
def test_layer(seed):
    check_schedules(Workload.parse(LAYERS[seed]), seed + SEEDS.start, 12)


@pytest.mark.slow
@pytest.mark.parametrize("case", select_cases([]), ids=lambda case: case.name)
def test_suite_program_at_full_size(case):
    space = space_for(case.workload.program, host_target())
    call, _ = Testbench(case.workload.program).check(build(space.plan(space.seeds()[0])))
    assert call() is True
