"""Which candidates of a workload lead, and which run next. The timings here are made up."""

from unittest.mock import Mock

import pytest

from measure.building import Built
from tuner.answer import Answer
from tuner.models.building import Compiled
from tuner.models.standings import Standings


def standings(places=1, least_s=0.0, **samples):
    """Each keyword is a candidate, with its times over the first kernel's, which takes 2 s."""
    first = Compiled(Answer(None, "first", "predicted"), "first's code")
    own = Standings(first, range(places), 2.0, least_s, lambda: Mock(has_plateaued=False))
    for name, ratios in samples.items():
        own.enter(Answer(None, name, "predicted"), Built(name, f"{name}'s code"))
        for ratio in ratios:
            own.add_sample(name, ratio)
    return own


def names(kernels):
    return [kernel.answer.schedule for kernel in kernels]


@pytest.mark.parametrize(
    ("samples", "leader", "rematches"),
    [
        ({"lucky": [0.5]}, "first", ["lucky", "lucky"]),
        ({"lucky": [0.5, 1.0, 1.1]}, "first", []),
        ({"level": [0.99] * 3, "slow": [1.5]}, "first", []),
        ({"good": [0.8] * 3, "behind": [0.9], "ahead": [0.7, 0.7]}, "good", ["ahead"]),
    ],
)
def test_only_a_confirmed_gain_leads(samples, leader, rematches):
    own = standings(places=4, **samples)
    assert names([own.leader, *own.rematches()]) == [leader, *rematches]


def test_the_search_learns_times_in_the_model():
    own = standings(places=4, good=[0.7, 0.8, 0.9])
    own.search.tell.assert_called_with("good", pytest.approx(1.6))
    assert own.saved_s == pytest.approx(4 * 0.4)


def test_known_code_and_failures_do_not_run():
    own = standings()
    assert own.enter(Answer(None, "twin", "predicted"), Built("key", "first's code")) is None
    assert own.enter(Answer(None, "broken", "predicted"), None) is None


def test_candidates_go_where_there_is_time_to_gain_and_a_layer_to_run_in():
    far, near = standings(least_s=0.5), standings(least_s=1.9)
    assert next(far.promises()) > next(near.promises()) > 0
    assert len(list(standings(places=3, lucky=[0.5]).promises())) == 1
