"""Fits XGBoost's trees, for one search or for all stored trials, and defines their labels and weights.

A model predicts a trial's error: the logarithm of its latency over its analytical estimate.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cost_model.features import Features
from cost_model.xgboost_import import import_xgboost

if TYPE_CHECKING:
    import xgboost

Floats: TypeAlias = NDArray[np.float64]
# From the predictions so far, it gives the first and the second derivative for each row.
Loss: TypeAlias = Callable[[Floats, object], tuple[Floats, Floats]]

_FAILURE_SLOWDOWN = 2.0  # a failed trial counts as this much slower than the slowest that ran


class Sample(NamedTuple):
    """A sample is the trials of one task, as arrays. At least one of them ran."""

    values: NDArray[np.float32]  # a row of features for each
    estimates_s: Floats
    latencies_s: Floats  # NaN for a failure

    @staticmethod
    def of(features: Sequence[Features], latencies_s: Sequence[float | None]) -> "Sample":
        estimates = np.array([entry.estimate_s for entry in features])
        return Sample(matrix_of(features), estimates, np.array(latencies_s, float))

    @property
    def costs_s(self) -> Floats:
        """Gives the latencies, with each failure replaced by a time longer than all of them."""
        failure_s = _FAILURE_SLOWDOWN * np.nanmax(self.latencies_s)
        return np.asarray(np.where(np.isnan(self.latencies_s), failure_s, self.latencies_s))

    @property
    def errors(self) -> Floats:
        """Gives the logarithm of each trial's cost over its estimate."""
        return np.asarray(np.log(self.costs_s / self.estimates_s))

    def weights(self, focus: float) -> Floats:
        """Weighs each trial by its speed to the power `focus`, scaled to a mean of 1.

        Telling the fast trials apart matters most.
        """
        weights = (self.costs_s.min() / self.costs_s) ** focus
        return np.asarray(weights / weights.mean())


def matrix_of(features: Sequence[Features]) -> NDArray[np.float32]:
    """Stacks the values of some plans' features, a row for each."""
    return np.array([entry.values for entry in features], np.float32)


def fit(
    values: NDArray[np.float32],
    labels: Floats,
    weights: Floats,
    parameters: Mapping[str, Any],
    rounds: int,
) -> "xgboost.Booster":
    """Trains `rounds` trees, starting from the labels' weighted mean. They predict on one thread."""
    start = {"base_score": float(np.average(labels, weights=weights))}
    return _trained(values, {"label": labels, "weight": weights}, {**parameters, **start}, rounds)


def minimise(
    values: NDArray[np.float32], loss: Loss, parameters: Mapping[str, Any], rounds: int
) -> "xgboost.Booster":
    """Does what `fit` does for any loss, starting from zero."""
    return _trained(values, {}, {**parameters, "base_score": 0}, rounds, loss)


def _trained(
    values: NDArray[np.float32],
    columns: Mapping[str, Floats],
    parameters: Mapping[str, Any],
    rounds: int,
    loss: Loss | None = None,
) -> "xgboost.Booster":
    library = import_xgboost()
    # One thread, unless asked: a pool's threads would spin on into the timing that follows.
    settings = {"nthread": 1, "verbosity": 0, **parameters}
    data = library.DMatrix(values, **columns, nthread=settings["nthread"])
    booster: xgboost.Booster = library.train(settings, data, rounds, obj=loss)
    booster.set_param({"nthread": 1})
    return booster
