"""Windows over an image that is taken as one line."""

import random

import pytest

from codegen.binary import build, llvm_text
from measure.testbench import Testbench
from tensor_ir.workload import Workload
from tests.codegen.test_any_schedule import RUNNABLE
from tests.random_programs import schedule_from_space
from tuner.spaces import space_for

NARROW = {"op": "conv2d", "c": 5, "h": 9, "w": 7, "k": 3, "r": 3, "s": 3, "pad": 1}
WORKS = [
    NARROW | {"bias": True, "activation": "relu"},
    NARROW | {"n": 2, "w": 21, "pad": 0, "dilation": 2},
    NARROW | {"k": 5, "groups": 5, "r": 5, "s": 1, "pad": [2, 0]},
    {"op": "max_pool2d", "c": 4, "h": 19, "w": 19, "r": 3, "s": 3, "stride": 1, "pad": 1},
]


def flattened(work, target=RUNNABLE[0]):
    space = space_for(Workload.parse(work).program, target.with_threads(2))
    return next((part for names, part in space.parts.items() if "flatten_pixels" in names), None)


@pytest.mark.parametrize(
    "change", [{"k": 32}, {"w": 32}, {"stride": 2}, {"layout": "nhwc"}], ids=str
)
def test_it_is_not_offered_where_vectors_are_full_or_rows_are_not_contiguous(change):
    assert flattened(NARROW) and not flattened(NARROW | change)


def test_the_line_is_read_without_gathers():
    part = flattened(NARROW)
    assert "gather" not in llvm_text(part.plan(part.seeds()[0]))


@pytest.mark.parametrize("seed", range(2 * len(WORKS)))
def test_any_schedule_is_right(seed):
    rng, work = random.Random(seed), WORKS[seed // 2]
    part, bench = flattened(work, rng.choice(RUNNABLE)), Testbench(Workload.parse(work).program)
    for _ in range(3):
        bench.check(build(part.plan(schedule_from_space(part, rng))))
