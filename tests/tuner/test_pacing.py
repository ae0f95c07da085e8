"""How a run spends its time, played on a made-up clock."""

import math

import pytest
from pytest import approx

from tests.tuner.clock import Clock
from tuner.budget import Budget
from tuner.pacing import Costs, Effort, Pacing, Remaining

NO_RESULT = math.inf
FAST_S = 1e-5
PLENTY = Remaining(trials=math.inf, seconds=math.inf)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def paced(clock):
    """Makes the pacing of a run that starts now."""

    def make(seconds=None, trials=None, **options):
        return Pacing(Budget(seconds, trials), clock.now, clock, **options)

    return make


def play(pacing, clock, trial_s, candidate_s=1e-3, wait_s=0):
    """Runs the driver's loop, and gives the size and the seconds of choosing of each batch."""
    batches, trials = [], 0
    while left := pacing.remaining(FAST_S if trials else NO_RESULT, trials):
        clock.advance(wait_s)
        pacing.postpone(wait_s)
        count = pacing.batch_size(left)
        effort = pacing.effort(count) if trials else pacing.first_effort()
        with pacing.searching(effort):
            clock.advance(choosing_s := sum(effort) * candidate_s)
        with pacing.measuring(count):
            clock.advance(count * trial_s)
        trials += count
        batches.append((count, choosing_s))
    return batches


@pytest.mark.parametrize(
    ("seconds", "best_s", "left_for_finals_s"),
    [
        (10, FAST_S, 1.2),  # 12%
        (100, FAST_S, 6),  # at most 6 s
        (10, 2.0, 5),  # 2.5 calls of a slow kernel
    ],
)
def test_the_search_leaves_the_finals_their_time(paced, clock, seconds, best_s, left_for_finals_s):
    pacing = paced(seconds)
    clock.advance(seconds - left_for_finals_s - 0.01)
    assert pacing.remaining(best_s, trials=1).seconds == approx(0.01)
    clock.advance(0.02)
    assert pacing.remaining(best_s, trials=1) is None


@pytest.mark.parametrize(("seconds", "numpy_s"), [(10, 0.5), (1, 0.12)])
def test_comparing_with_numpy_comes_out_of_the_search(paced, seconds, numpy_s):
    plain, comparing = paced(seconds), paced(seconds, compare_numpy=True)
    assert plain.search_end(FAST_S) - comparing.search_end(FAST_S) == approx(numpy_s)
    assert comparing.numpy_s == approx(numpy_s)


@pytest.mark.parametrize(("allowance_s", "latest_s"), [(0, 12.5), (11, 12.5), (20, 20)])
def test_only_a_first_result_may_overshoot_the_budget(paced, clock, allowance_s, latest_s):
    started, pacing = clock.now, paced(10, allowance_s=allowance_s)
    assert pacing.batch_deadline(NO_RESULT) - started == approx(latest_s)
    assert pacing.batch_deadline(FAST_S) - started == approx(9.4)
    clock.advance(latest_s - 0.01)
    assert pacing.remaining(NO_RESULT, trials=5) and not pacing.remaining(FAST_S, trials=5)
    clock.advance(0.02)
    assert not pacing.remaining(NO_RESULT, trials=5)


def test_with_both_limits_the_first_one_reached_ends_the_search(paced, clock):
    assert sum(count for count, _ in play(paced(10, 25), clock, trial_s=0.01)) == 25
    assert sum(count for count, _ in play(paced(10, 25), clock, trial_s=0.5)) == 16


def test_a_budget_in_trials_alone_never_runs_out_of_time(paced, clock):
    pacing = paced(trials=40)
    clock.advance(1e6)
    assert pacing.remaining(FAST_S, trials=39) == (1, math.inf)
    assert pacing.remaining(FAST_S, trials=40) is None
    assert (pacing.remaining_s, pacing.share_used(10)) == (None, 0.25)


def test_outstanding_trials_count_against_both_limits(paced):
    pacing = paced(10, 100, costs=Costs(trial_s=0.1))
    assert pacing.remaining(FAST_S, trials=10, outstanding=20) == approx((70, 6.8))
    assert pacing.remaining(FAST_S, trials=10, outstanding=88) is None


@pytest.mark.parametrize("trial_s", [0.02, 0.1, 0.45])
def test_a_whole_search_ends_close_to_where_the_finals_begin(paced, clock, trial_s):
    pacing = paced(10)
    *_, (_, last_choosing_s) = play(pacing, clock, trial_s)
    assert 8.8 - trial_s <= pacing.elapsed_s <= 8.8 + last_choosing_s


def test_waiting_for_the_machine_changes_no_decision(paced, clock):
    alone = play(paced(10), clock, trial_s=0.073)
    started, pacing = clock.now, paced(10)
    queued = play(pacing, clock, trial_s=0.073, wait_s=60)
    assert [count for count, _ in queued] == [count for count, _ in alone]
    waited_s = 60 * len(queued)
    assert pacing.elapsed_s == approx(clock.now - started - waited_s)
    assert pacing.remaining_s == approx(10 - pacing.elapsed_s)
    assert pacing.last_moment == approx(started + waited_s + 12.5)


@pytest.mark.parametrize(
    ("seconds", "trials", "workers", "expected"),
    [
        (10, None, 1, 9),
        (1, None, 1, 3),
        (0.1, None, 1, 2),
        (10, None, 8, 16),
        (None, 4, 1, 4),
        (None, 12, 1, 6),  # so that even a short run learns from its own results
        (None, 32, 1, 8),
        (None, 12, 8, 8),
    ],
)
def test_the_size_of_the_first_batch(paced, seconds, trials, workers, expected):
    pacing = paced(seconds, trials)
    assert pacing.batch_size(pacing.remaining(NO_RESULT, trials=0), workers) == expected


@pytest.mark.parametrize(
    ("trial_s", "left_s", "workers", "expected"),
    [
        (0.01, 5, 1, 18),
        (0.01, 5, 4, 72),
        (0.25, 5, 1, 5),  # about 1.3 s
        (0.25, 0.6, 1, 2),
        (3, 5, 1, 1),
    ],
)
def test_the_size_of_a_later_batch(paced, trial_s, left_s, workers, expected):
    pacing = paced(10, costs=Costs(trial_s))
    assert pacing.batch_size(Remaining(math.inf, left_s), workers) == expected


def test_what_a_batch_cost_carries_over_to_the_next_run(paced, clock):
    costs = Costs()
    first = paced(10, costs=costs)
    with first.searching(Effort(early=100, main=300)):
        clock.advance(2)
    with first.measuring(4):
        clock.advance(1)
    assert costs == Costs(trial_s=0.25, candidate_s=0.005)
    assert paced(10, costs=costs).batch_size(PLENTY) == 5


def test_choosing_a_batch_takes_at_most_four_tenths_of_measuring_it(paced, clock):
    _, *later = play(paced(30), clock, trial_s=0.05, candidate_s=0.005)
    assert len(later) > 10
    assert [choosing_s / (count * 0.05) for count, choosing_s in later] == approx(
        [0.4] * len(later)
    )


def test_the_effort_has_a_floor_and_a_ceiling(paced):
    assert paced(10, costs=Costs(trial_s=0.05, candidate_s=1)).effort(18) == (0, 2 * 18)
    cheap = paced(10, costs=Costs(trial_s=0.05, candidate_s=1e-6))
    assert cheap.effort(18) == (0, 8 * 18)
    assert cheap.effort(1).main == 60
    assert cheap.effort(18, workers=8).main == cheap.effort(18, candidate_cost=4).main == 4 * 18


def test_under_a_budget_in_trials_the_effort_does_not_depend_on_the_clock(paced):
    assert paced(trials=100, costs=Costs(trial_s=0.05, candidate_s=1)).effort(18).main == 8 * 18


def test_the_first_effort_grows_with_the_budget(paced):
    assert [paced(seconds).first_effort().main for seconds in (1, 10, 100)] == [50, 230, 400]
    assert paced(trials=5).first_effort(candidate_cost=4) == Effort(early=25, main=100)


def test_descent_starts_after_seven_tenths_of_either_limit(paced, clock):
    pacing = paced(10, 100)
    assert not pacing.should_descend(70) and pacing.should_descend(71)
    clock.advance(6.99)
    assert not pacing.should_descend(0)
    clock.advance(0.02)
    assert pacing.should_descend(0)


def test_progress_stops_at_the_end_of_the_budget(paced, clock):
    pacing = paced(10)
    clock.advance(4)
    assert (pacing.elapsed_s, pacing.remaining_s, pacing.share_used(0)) == (4, 6, 0.4)
    clock.advance(8)
    assert (pacing.elapsed_s, pacing.remaining_s, pacing.share_used(0)) == (12, 0, 1)


@pytest.mark.parametrize(("trials", "finals_s"), [(2, 0.1), (1000, 1.2)])
def test_a_run_with_few_trials_has_short_finals(paced, trials, finals_s):
    pacing = paced(10)
    pacing.fit_finals_to(trials)
    assert pacing.finals_s == approx(finals_s)


def test_slow_kernels_have_fewer_finalists(paced):
    affordable = map(paced(10).affordable_finalists, (0.01, 0.04, 1, NO_RESULT))
    assert list(affordable) == [10, 2, 1, 1]


def test_only_a_slow_kernel_that_is_late_skips_its_finals(paced, clock):
    pacing = paced(10)
    clock.advance(9)
    assert pacing.should_skip_finals(call_s=1.5) and not pacing.should_skip_finals(call_s=1.3)
    clock.advance(100)
    assert pacing.should_skip_finals(call_s=0.3) and not pacing.should_skip_finals(call_s=0.2)


def test_finals_that_begin_late_may_still_time_their_finalists(paced, clock):
    pacing = paced(10)
    assert pacing.finals_deadline(3, call_s=0.1) == pacing.last_moment
    clock.advance(100)
    deadline = pacing.finals_deadline(3, call_s=0.1)
    assert deadline - clock.now == approx(1.5 + 8 * 4 * 0.1)
    assert pacing.has_passed(pacing.last_moment) and not pacing.has_passed(deadline)


def test_a_disturbed_race_is_retaken_only_within_the_overshoot(paced, clock):
    pacing = paced(10)
    clock.advance(12)
    assert pacing.retake_s(round_s=0.09) == 0.25
    assert pacing.retake_s(round_s=0.11) is None
    pacing.fit_finals_to(2)
    assert pacing.retake_s(round_s=0.09) == approx(0.1)


@pytest.mark.parametrize(("seconds", "finals_s"), [(100, 0.2), (1, 0.12)])
def test_a_run_that_is_told_to_stop_hurries_its_finals(paced, seconds, finals_s):
    pacing = paced(seconds)
    pacing.hurry()
    assert pacing.finals_s == approx(finals_s)


@pytest.mark.parametrize("seconds", [1, 3600])
def test_an_interrupted_run_has_seven_seconds_whatever_its_budget(paced, clock, seconds):
    pacing = paced(seconds)
    clock.advance(2)
    pacing.wind_up()
    assert (pacing.last_moment - clock.now, pacing.finals_s) == (7, 0.2)
