"""No schedule changes the answer at any size in a range, and none touches memory past that size."""

import os
import random
from dataclasses import replace

import pytest

from codegen.binary import build
from measure.cases import WrongAnswerError
from measure.points import edge_points
from measure.testbench import Instance
from tensor_ir.plan.pieces import piece_program
from tensor_ir.plan.planner import plan
from tensor_ir.plan.printer import format_plan
from tensor_ir.schedule import Piece
from tensor_ir.workload import Workload
from tests.codegen.test_any_schedule import RUNNABLE
from tests.marks import slow_after
from tests.random_programs import random_ranged_workload, schedule_from_space, wild_schedule
from tilewright_runtime.cpu.loader import Executable
from tuner.spaces import space_for

# For a longer hunt: SEEDS=1000:5000 pytest tests/codegen/test_any_size.py
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:24").split(":")))

_APPEND = "Y[h,j,d] = where(p <= j < p + t, pad(new[h,j-p,d], 0), cache[h,j,d])"
_ATTENTION = {"op": "attention", "heads": 4, "kv_heads": 2, "d": 12, "causal": True}
LAYERS = [
    {"op": "dense", "m": "1..37", "n": 43, "k": 29, "activation": "gelu"},
    {"op": "matmul", "m": "1..19", "n": "1..35", "k": "1..21", "batch": "1..3", "trans_b": True},
    {"op": "layer_norm", "m": "1..23", "n": 45},
    {"op": "softmax", "m": 5, "n": "1..70"},
    {"op": "transpose", "shape": ["1..21", 3, "1..33"]},
    {"op": "conv2d", "c": 3, "h": "1..14", "w": "2..21", "k": 9, "r": 3, "s": 3, "pad": 1, "stride": 2},
    _ATTENTION | {"m": "1..45"},
    _ATTENTION | {"m": 53},
    _ATTENTION | {"m": "t", "n": "p + t", "capacity": 48, "dims": {"t": "1..20", "p": "0..47"}},
    {
        "program": ["Y[h,j:p+t,d] = where(j < p, pad(past[h,j,d], 0), pad(new[h,j-p,d], 0))"],
        "inputs": {"past": [2, "p", 9], "new": [2, "t", 9]},
        "dims": {"p": [0, 20], "t": [1, 9]},
    },
    {
        "program": [_APPEND, "O[h,d] = sum[k:p+t](Y[h,k,d])"],
        "inputs": {"cache": [2, 40, 9], "new": [2, "t", 9]},
        "dims": {"p": [0, 39], "t": [1, 12]},
        "updates": {"Y": "cache"},
    },
    {
        "program": ["Y[d,j] = where(at <= j < at + t, cache[d,j] + x[d], cache[d,j])"],
        "inputs": {"cache": [3, 50], "x": [3], "at": {"shape": [], "dtype": "int64"}},
        "dims": {"t": [1, 30]},
        "dtype": "float16",
        "updates": {"Y": "cache"},
    },
    {
        "program": ["Y[i,j] = C[i,j] + sum[k](A[i,k] * B[k,j])", "old[i] = max[j](C[i,j])"],
        "inputs": {"A": [13, 40], "B": [40, 21], "C": [13, 21]},
        "updates": {"Y": "C"},
    },
]  # fmt: skip


def drawn(program, target, rng, is_wild):
    return (wild_schedule if is_wild else schedule_from_space)(space_for(program, target), rng)


def check_sizes(workload, seed, count):
    rng, program = random.Random(seed), workload.program
    target = rng.choice(RUNNABLE).with_threads(2)
    for number in range(count):
        schedule = drawn(program, target, rng, number % 2)
        if program.sizing and number % 3 == 2:
            name, least, most = rng.choice(program.sizing.dims)
            up_to = ((name, rng.choice([max(least, 1), (least + most + 1) // 2])),)
            piece = Piece(
                up_to, drawn(piece_program(program, up_to), target, rng, rng.random() < 0.5)
            )
            schedule = replace(schedule, pieces=(piece,))
        points = edge_points(program, planned := plan(program, schedule, target))
        executable = Executable(program, build(planned))
        anywhere = ({n: rng.randint(a, b) for n, a, b in program.sizing.dims} for _ in range(3))
        for point in [*rng.sample(points, min(len(points), 4)), *program.sizing.valid(anywhere)]:
            try:
                call, _ = Instance.of(program, point, seed).check(executable)
            except WrongAnswerError as error:
                pytest.fail(
                    f"{error}\n{workload.to_json()}\n{format_plan(planned, workload.labels)}"
                )
            assert call() is True


@pytest.mark.parametrize("seed", slow_after(6, SEEDS))
def test_random_program(seed):
    check_sizes(random_ranged_workload(seed), seed, 3)


@pytest.mark.parametrize("number", range(len(LAYERS)))
def test_layer(number):
    check_sizes(Workload.parse(LAYERS[number]), number + SEEDS.start, 3)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(LAYERS)))
def test_layer_with_more_schedules(number):
    check_sizes(Workload.parse(LAYERS[number]), 100 + number + SEEDS.start, 9)
