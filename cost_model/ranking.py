"""Defines the model for a space with no analytical estimate. It learns which trials are the fastest.

With a few dozen trials that differ a hundredfold, ranks keep the slow ones from taking all the
splits. Ranks alone would make a slope of a plateau's noise and hold the search there, so half
of each label is the latency's logarithm.
"""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import ndtr, ndtri

from cost_model.boosting import Floats, fit, matrix_of
from cost_model.features import Features
from cost_model.uncertainty import GaussianProcess

if TYPE_CHECKING:
    import xgboost

_ROUNDS = 12
_PARAMETERS = {
    "max_depth": 5,
    "eta": 0.4,
    "min_child_weight": 0,
    "subsample": 0.7,
    "colsample_bynode": 0.35,
    "max_bin": 32,
}
_SPREAD = 0.1  # predictions run from 1 to 1 + this, so that none is ruled out unseen
_PROCESS_TRIALS = (
    160  # the most that the Gaussian process gets, since its cost grows with their cube
)
_TREES_SHARE = 0.25  # of the predicted mean, until there are more trials than that
_FAILURE_FACTOR = 2  # a failure counts as so many times the slowest trial that ran
_SLOWEST_QUANTILE = 0.9  # a logarithm counts as at most that of this quantile
# The process knows nothing of lone peaks, so its spread counts for more while no trial is better.
_IMPATIENT_TRIALS, MOST_OPTIMISM = 30, 2.0


class RankingModel:
    """A ranking model favours the candidates with the greatest expected improvement.

    Trees and a Gaussian process predict the mean together, and the process says how unsure that is.
    A candidate's features are the numbers of its parameters' values.
    """

    least_results = 8  # a search first trains it once it has this many
    regrowth = 1.01  # and trains it again whenever they have grown by this factor

    def __init__(
        self, coordinates: Sequence[Floats], seed: int = 0, most_optimism: float = MOST_OPTIMISM
    ) -> None:
        self._most_optimism = most_optimism
        self._rng, self._process = random.Random(seed), GaussianProcess(coordinates)
        self._booster: xgboost.Booster | None = None

    @property
    def is_trained(self) -> bool:
        return self._booster is not None

    def train(self, features: Sequence[Features], latencies_s: Sequence[float | None]) -> None:
        """Fits the trees and the process to these trials. A latency of None is a failure."""
        latencies = np.array([latency or np.inf for latency in latencies_s])
        labels = _labels(latencies)
        parameters = _PARAMETERS | {"seed": self._rng.randrange(2**31)}
        values = matrix_of(features)
        self._booster = fit(values, labels, np.ones(len(labels)), parameters, _ROUNDS)
        # The process gets the fastest, and the latest of the others.
        is_fast = np.searchsorted(np.sort(latencies), latencies) < _PROCESS_TRIALS / 2
        kept = np.argsort(is_fast, kind="stable")[-_PROCESS_TRIALS:]
        self._process.fit(values[kept].astype(np.intp), labels[kept])
        self._best = labels.min()
        since_best = len(latencies) - 1 - int(latencies.argmin())
        self._optimism = np.interp(since_best, [0, _IMPATIENT_TRIALS], [1, self._most_optimism])
        self._trees_share = 1 - (1 - _TREES_SHARE) * len(kept) / len(labels)

    def predict_s(self, features: Sequence[Features]) -> list[float]:
        """Gives made-up latencies, of which only the order means anything. Until trained, it is
        random.
        """
        if self._booster is None or not features:
            return [1 + _SPREAD * self._rng.random() for _ in features]
        values = matrix_of(features)
        mean, spread = self._process.predict(values.astype(np.intp))
        spread *= self._optimism
        mean += self._trees_share * (self._booster.inplace_predict(values) - mean)
        lead = (self._best - mean) / spread
        improvement = spread * (lead * ndtr(lead) + np.exp(-(lead**2) / 2) / np.sqrt(2 * np.pi))
        return list((1 + _SPREAD / (1 + improvement)).tolist())


def _labels(latencies: Floats) -> Floats:
    """Gives what is learned of each latency. A failure is infinite, and counts as the slowest."""
    ran = latencies[np.isfinite(latencies)]
    logarithms = np.log(np.minimum(latencies, _FAILURE_FACTOR * ran.max() if len(ran) else 1))
    ordered = np.sort(logarithms)
    ranks = (np.searchsorted(ordered, logarithms) + 0.5) / len(ordered)
    parts = (
        ndtri(ranks / 2),  # which spreads the fastest few apart
        np.minimum(logarithms, np.quantile(ordered, _SLOWEST_QUANTILE)),
    )
    labels: Floats = np.mean([(part - part.mean()) / (part.std() or 1) for part in parts], 0)
    return labels
