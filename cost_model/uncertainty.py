"""Defines a Gaussian process over a caller's parameters. Unlike trees, it knows where it is unsure.

Each parameter adds to the squared distance between two points in up to three ways: by differing at
all, and along each of its coordinates. The weights of those are fitted to the trials.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cost_model.boosting import Floats

Points = NDArray[np.intp]  # a row for each, with the number of each parameter's value

_DIFFERING = 0.18  # the squared distance for differing at all; a whole coordinate spans 1
# Fitting starts from these, and is pulled back to them. The parameters that vary share the weight.
_USUAL_TOTAL_WEIGHT, _USUAL_NOISE = 2.0, 0.02
_STEPS, _RATE, _LONGEST_STEP = 4, 0.15, 0.3  # of gradient ascent on the logarithms, in each fit
_JITTER = 1e-4  # added to the noise, so that the covariance can always be inverted
_LEAST_VARIANCE, _LEAST_UNKNOWN_SHARE = 1e-9, 1e-6  # these keep a prediction's spread above zero


def _matern(squares: Floats) -> tuple[Floats, Floats]:
    """Gives the Matern 3/2 covariance at these squared distances, and -2/3 of its derivative."""
    distances = np.sqrt(3 * squares)
    decay = np.exp(-distances)
    distances += 1
    distances *= decay
    return distances, decay


class GaussianProcess:
    """A Gaussian process predicts a point's label from those of the points near it."""

    def __init__(self, coordinates: Sequence[Floats]) -> None:
        """Takes an array for each parameter, with a row of coordinates from 0 to 1 for each value."""
        self._coordinates = coordinates
        ways = sum(1 + columns.shape[1] for columns in coordinates)
        varied = max(1, sum(len(columns) > 1 for columns in coordinates))
        self._usual = np.log([*[_USUAL_TOTAL_WEIGHT / varied] * ways, _USUAL_NOISE])
        self._logarithms = self._usual.copy()  # of each weight, and last of the noise

    def fit(self, points: Points, labels: Floats) -> None:
        """Takes these points as its data, and moves the weights a little further up the likelihood.

        A few steps are enough, since the trials change only a little from one fit to the next.
        """
        self._points = points
        squares = np.concatenate([self._squares(n, values) for n, values in enumerate(points.T)], 2)
        for step in range(_STEPS + 1):
            weights, noise = np.exp(self._logarithms[:-1]), np.exp(self._logarithms[-1])
            covariance, decay = _matern(squares @ weights)
            self._inverse = np.linalg.inv(covariance + (noise + _JITTER) * np.eye(len(points)))
            self._mean = self._inverse.sum(0) @ labels / self._inverse.sum()
            self._coefficients = self._inverse @ (labels - self._mean)
            self._variance = max(
                (labels - self._mean) @ self._coefficients / len(points), _LEAST_VARIANCE
            )
            if step < _STEPS:
                sensitivity = (
                    np.outer(self._coefficients, self._coefficients) / self._variance
                    - self._inverse
                )
                gradient = np.append(
                    np.tensordot(-1.5 * sensitivity * decay, squares) * weights,
                    np.trace(sensitivity) * noise,
                )
                change = _RATE * (gradient / 2 - (self._logarithms - self._usual))
                self._logarithms += np.clip(change, -_LONGEST_STEP, _LONGEST_STEP)

    def predict(self, points: Points) -> tuple[Floats, Floats]:
        """Gives the mean and the standard deviation at each point."""
        squares, weights = np.zeros((len(points), len(self._points))), np.exp(self._logarithms)
        for parameter, column in enumerate(points.T):
            values, places = np.unique(column, return_inverse=True)
            own = self._squares(parameter, values)
            squares += (own @ weights[: own.shape[2]])[places]
            weights = weights[own.shape[2] :]
        covariance, _ = _matern(squares)
        known = np.einsum("ij,ij->i", covariance @ self._inverse, covariance)
        spread = np.sqrt(self._variance * np.maximum(1 - known, _LEAST_UNKNOWN_SHARE))
        return self._mean + covariance @ self._coefficients, spread

    def _squares(self, parameter: int, values: Points) -> Floats:
        """Gives one parameter's unweighted squared distances, by value, by trial and by way."""
        tried, coordinates = self._points[:, parameter], self._coordinates[parameter]
        along = (coordinates[values, None] - coordinates[tried]) ** 2
        return np.dstack([_DIFFERING * (values[:, None] != tried), along])
