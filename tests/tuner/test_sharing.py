"""How a batch shares its budget, played on a made-up clock."""

import pytest
from pytest import approx

from tensor_ir.task import Task
from tensor_ir.trial import Roofline
from tests.building import matmul
from tests.tuner.clock import Clock
from tuner.budget import Budget
from tuner.sharing import Share, Sharing

ROOFLINE = Roofline(float32_flops=1e11, memory_bytes_per_s=2e10)
LEAST_S = 2 * 256**3 / 1e11  # of the default product, on that machine


def untouched(size=256, weight=1):
    return Share(0, Task.parse(matmul(size, size, size), "cpu:avx2"), weight)


def tuned(latency_s=1e-3, weight=1, spent_s=1):
    share = untouched(weight=weight)
    share.needs_first_slice = False
    share.add_slice(spent_s, latency_s)
    return share


def next_slice(shares, budget, after_s=0, trials=0, has_begun=True):
    clock = Clock()
    sharing = Sharing(shares, budget, clock.now, clock)
    clock.advance(after_s)
    return sharing.next_slice(trials, ROOFLINE, has_begun)


def test_first_slices_share_four_tenths_of_the_budget_and_the_heaviest_is_first():
    small, large, frequent, known = untouched(64), untouched(256), untouched(64, 1000), tuned(9)
    slices = [next_slice([small, large, frequent, known], Budget(100, 200)) for _ in range(4)]
    assert [piece.share for piece in slices] == [frequent, large, small, known]
    assert [piece.budget for piece in slices[:3]] == [Budget(10, 20)] * 3


def test_first_slices_go_on_into_overtime():
    late = next_slice([untouched(), untouched()], Budget(10), after_s=14)
    assert late.budget == Budget(0.3)
    assert late.allowance_s == approx(1.1 * 10 + 6.5 - 14)
    assert next_slice([untouched(), untouched()], Budget(10), after_s=15.1) is None


def test_lookups_have_two_more_seconds():
    clock = Clock()
    sharing = Sharing([untouched()], Budget(10), clock.now, clock)
    clock.advance(17.5 + 1.9)
    assert sharing.has_time_for_lookup()
    clock.advance(0.2)
    assert not sharing.has_time_for_lookup()


@pytest.mark.parametrize("better", [{"weight": 2}, {"latency_s": 2e-3}, {"spent_s": 0.5}])
def test_a_later_slice_goes_to_the_workload_with_the_most_to_gain(better):
    promising = tuned(**better)
    assert next_slice([tuned(), promising, tuned()], Budget(100)).share is promising


def test_a_recent_gain_raises_a_promise_and_the_roofline_lowers_it():
    gaining = tuned(latency_s=2e-3, spent_s=0.5)
    gaining.add_slice(0.5, 1e-3)
    assert gaining.promise(ROOFLINE) > tuned().promise(ROOFLINE)
    assert tuned(LEAST_S, weight=20).promise(ROOFLINE) < tuned().promise(ROOFLINE)


@pytest.mark.parametrize(
    ("latency_s", "after_s", "trials", "expected"),
    [
        (1e-3, 40, 0, Budget(10, 100)),  # a third of an equal part of what is left
        (1e-3, 94, 590, Budget(2.5, 8)),
        (1e-3, 98, 597, Budget(2, 3)),
        (0.5, 40, 0, Budget(20, 100)),  # forty calls of a slow kernel
    ],
)
def test_the_size_of_a_later_slice(latency_s, after_s, trials, expected):
    piece = next_slice([tuned(latency_s), tuned()], Budget(100, 600), after_s, trials)
    assert (piece.budget, piece.allowance_s) == (expected, 0)


def test_the_last_unfinished_workload_gets_all_that_is_left():
    finished, last = tuned(9), tuned()
    finished.is_done = True
    piece = next_slice([finished, last], Budget(100, 600), after_s=40, trials=100)
    assert (piece.share, piece.budget) == (last, Budget(60, 500))
    last.is_done = True
    assert next_slice([finished, last], Budget(100, 600)) is None


def test_the_batch_ends_when_too_little_is_left_unless_nothing_has_run():
    assert next_slice([tuned()], Budget(trials=50), trials=50) is None
    assert next_slice([tuned()], Budget(10), after_s=9) is None
    assert next_slice([tuned()], Budget(10), after_s=9, has_begun=False).budget == Budget(1)
