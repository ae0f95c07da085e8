"""A Gaussian process over a caller's parameters. Unlike trees, it knows where it is unsure.

Each parameter adds to the squared distance between two points in up to three ways: by differing at
all, and along each of its coordinates. The weights of those are fitted to the trials.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cost_model.boosting import Floats

Points = NDArray[np.intp]  # a row for each, with the number of each parameter's value

_DIFFERING = 0.18  # the squared distance for differing at all; a whole coordinate spans 1
_USUAL_REACH, _USUAL_NOISE = 2.0, 0.02
_STEPS, _RATE, _LONGEST_STEP = 4, 0.15, 0.3  # of the weights' logarithms, in each fit


def _matern(squares: Floats) -> tuple[Floats, Floats]:
    """The covariance at these squared distances, and its decay, which is -2/3 of its derivative."""
    distances = np.sqrt(3 * squares)
    decay = np.exp(-distances)
    distances += 1
    distances *= decay
    return distances, decay


class GaussianProcess:
    def __init__(self, coordinates: Sequence[Floats]) -> None:
        """For each parameter, a row of coordinates from 0 to 1 for each of its values."""
        self._coordinates = coordinates
        ways = sum(1 + columns.shape[1] for columns in coordinates)
        varied = max(1, sum(len(columns) > 1 for columns in coordinates))
        self._usual = np.log([*[_USUAL_REACH / varied] * ways, _USUAL_NOISE])
        self._logarithms = self._usual.copy()

    def fit(self, points: Points, labels: Floats) -> None:
        """Moves the weights a little further up the likelihood, since the trials change only a little."""
        self._points = points
        squares = np.concatenate([self._squares(n, values) for n, values in enumerate(points.T)], 2)
        for step in range(_STEPS + 1):
            weights, noise = np.exp(self._logarithms[:-1]), np.exp(self._logarithms[-1])
            covariance, decay = _matern(squares @ weights)
            self._inverse = np.linalg.inv(covariance + (noise + 1e-4) * np.eye(len(points)))
            self._mean = self._inverse.sum(0) @ labels / self._inverse.sum()
            self._pulls = self._inverse @ (labels - self._mean)
            self._variance = max((labels - self._mean) @ self._pulls / len(points), 1e-9)
            if step < _STEPS:
                surprise = np.outer(self._pulls, self._pulls) / self._variance - self._inverse
                gradient = np.append(
                    np.tensordot(-1.5 * surprise * decay, squares) * weights,
                    np.trace(surprise) * noise,
                )
                change = _RATE * (gradient / 2 - (self._logarithms - self._usual))
                self._logarithms += np.clip(change, -_LONGEST_STEP, _LONGEST_STEP)

    def predict(self, points: Points) -> tuple[Floats, Floats]:
        """The mean and the standard deviation at each point."""
        squares, weights = np.zeros((len(points), len(self._points))), np.exp(self._logarithms)
        for parameter, column in enumerate(points.T):
            values, places = np.unique(column, return_inverse=True)
            own = self._squares(parameter, values)
            squares += (own @ weights[: own.shape[2]])[places]
            weights = weights[own.shape[2] :]
        covariance, _ = _matern(squares)
        known = np.einsum("ij,ij->i", covariance @ self._inverse, covariance)
        spread = np.sqrt(self._variance * np.maximum(1 - known, 1e-6))
        return self._mean + covariance @ self._pulls, spread

    def _squares(self, parameter: int, values: Points) -> Floats:
        """Unweighted, from each of these values to that of each trial, in each way."""
        tried, coordinates = self._points[:, parameter], self._coordinates[parameter]
        along = (coordinates[values, None] - coordinates[tried]) ** 2
        return np.dstack([_DIFFERING * (values[:, None] != tried), along])
