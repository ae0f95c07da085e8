"""The early end of a search, on made-up latencies."""

import pytest

from cost_model.prior import ANALYTICAL
from tensor_ir.task import Task
from tensor_ir.trial import Roofline
from tests.building import matmul
from tuner.headroom import has_little_left, least_latency_s
from tuner.spaces import schedule_search, space_for

ROOFLINE = Roofline(1e11, 1e10)


def opened(work):
    task = Task.parse(work, "cpu:neon", 2)
    return task.workload.program, space_for(task.workload.program, task.target)


@pytest.mark.parametrize(
    ("share", "stalled", "gain", "ends"),
    [
        (0.97, 50, 1.0, True),
        (0.80, 50, 1.0, False),  # far from the roofline
        (1.30, 50, 1.0, False),  # the roofline was measured in a slow moment
        (0.97, 5, 1.0, False),  # it is still gaining
        (0.97, 50, 1.1, False),  # the model expects more
    ],
)
def test_a_search_ends_only_if_all_agree(share, stalled, gain, ends):
    program, space = opened(matmul(100, 100, 100))
    search = schedule_search(space, ANALYTICAL)
    search.stalled, search.expected_gain = stalled, lambda: gain
    assert has_little_left(program, space, search, 2e6 / 1e11 / share, ROOFLINE) is ends


def test_the_expected_gain_is_over_the_best_that_was_measured():
    search = schedule_search(opened(matmul(100, 100, 100))[1], ANALYTICAL)
    *_, worst = asked = search.ask(8, 40)
    search.tell(worst, 1.0)
    before = search.expected_gain()
    search.tell(asked[0], 0.5)
    assert search.expected_gain() < min(before, 1.001)


def test_the_limit_counts_rewrites_and_memory():
    program, space = opened({"op": "conv2d", "c": 64, "h": 32, "w": 32, "k": 64, "r": 3, "s": 3})
    assert least_latency_s(program, space, ROOFLINE) < space.graph.flops / 1e11 / 2
    stream = opened({"program": "Y[i] = 2 * X[i]", "inputs": {"X": [2**26]}})
    assert least_latency_s(*stream, ROOFLINE) == pytest.approx(2**29 / 1e10)
