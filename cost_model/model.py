"""Defines the model of one search: a prior, corrected by XGBoost from that search's own trials."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from cost_model.boosting import Sample, fit, matrix_of
from cost_model.features import Features
from cost_model.prior import ANALYTICAL, Prior

if TYPE_CHECKING:
    import xgboost

_ROUNDS = 60
_FOCUS = 1.5  # how strongly fast trials outweigh slow ones; see `Sample.weights`
_PARAMETERS = {
    "max_depth": 5,
    "eta": 0.12,
    "min_child_weight": 1.5,
    "subsample": 0.85,
    "colsample_bynode": 0.4,
    "max_bin": 32,
}


class CostModel:
    """A cost model predicts the latencies of one task's plans. Until it is trained, it is the prior."""

    least_results = 16  # a search first trains it once it has this many
    regrowth = 1.1  # and trains it again whenever they have grown by this factor

    def __init__(self, seed: int = 0, prior: Prior = ANALYTICAL) -> None:
        self._parameters, self._prior = {**_PARAMETERS, "seed": seed}, prior
        self._booster: xgboost.Booster | None = None

    @property
    def is_trained(self) -> bool:
        return self._booster is not None

    def train(self, features: Sequence[Features], latencies_s: Sequence[float | None]) -> None:
        """Fits new trees to what the prior gets wrong on these trials. A latency of None is a failure."""
        if any(latency is not None for latency in latencies_s):
            sample = Sample.of(features, latencies_s)
            residuals = sample.errors - self._prior.errors(sample.values)
            self._booster = fit(
                sample.values, residuals, sample.weights(_FOCUS), self._parameters, _ROUNDS
            )

    def predict_s(self, features: Sequence[Features]) -> list[float]:
        """Gives each plan's estimate, corrected by the prior and by the trees of this search."""
        if not features:
            return []
        values = matrix_of(features)
        errors = self._prior.errors(values)
        if self._booster is not None:
            errors += self._booster.inplace_predict(values)
        predicted = np.array([entry.estimate_s for entry in features]) * np.exp(errors)
        return [float(value) for value in predicted]
