"""Scores how well a model ranks the trials of tasks that it has not seen."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cost_model.boosting import Floats, Sample
from cost_model.prior import Prior

LEAST_TRIALS = 8  # that ran, in a task; fewer say nothing about order
_PICKS = (1, 5, 8)  # of the regrets


class Score(NamedTuple):
    """A score says how well a model's order of some trials agrees with their measured order.

    A regret is how much slower the best of the model's first one, five or eight picks is than the best
    of all. 0.1 means 10% slower.
    """

    rank_correlation: float
    top1_regret: float
    top5_regret: float
    top8_regret: float


def can_score(sample: Sample) -> bool:
    return int(np.count_nonzero(~np.isnan(sample.latencies_s))) >= LEAST_TRIALS


def predicted_s(prior: Prior, sample: Sample) -> Floats:
    """Gives the prior's latency for each trial of a sample."""
    return np.asarray(sample.estimates_s * np.exp(prior.errors(sample.values)))


def score(prior: Prior, sample: Sample) -> Score:
    """Scores a prior on the trials of one task."""
    costs, order = sample.costs_s, np.argsort(predicted_s(prior, sample), kind="stable")
    true_ranks = np.argsort(np.argsort(costs, kind="stable"))[order]
    correlation = np.corrcoef(true_ranks, np.arange(len(order)))[0, 1]
    regrets = (float(costs[order[:picks]].min() / costs.min() - 1) for picks in _PICKS)
    return Score(float(correlation), *regrets)


def mean_score(scores: Sequence[Score]) -> Score:
    """Averages the scores of several tasks. Regrets are ratios, so theirs is a geometric mean."""
    correlations, *regrets = np.array(scores).T
    means = (float(np.expm1(np.log1p(column).mean())) for column in regrets)
    return Score(float(correlations.mean()), *means)
