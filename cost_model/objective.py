"""Defines the loss that a prior's layers are trained for, which is that of choosing among a task's trials.

Both of its terms compare logarithms of latencies within one task, so neither depends on how busy the
machine was that day:

- The squared error, less the task's mean error. It keeps predictions in proportion, as a search needs.
- The cross-entropy between choosing by predicted and by measured speed. It grows when a slow schedule
  is predicted to be among the best few, which is the one mistake that a lookup cannot recover from.
"""

from collections.abc import Sequence

import numpy as np

from cost_model.boosting import Floats, Sample

# Fast trials outweigh slow ones less than within a search (see `Sample.weights`), since a lookup has
# no trials to save it from a very slow pick.
_FOCUS = 0.6
_SHARPNESS = 4  # a trial is chosen in proportion to its speed to this power
_CHOICE_SHARE = 0.35  # of the loss
_LEAST_CURVATURE = 0.05  # of that term, which keeps the steps of hopeless trials short


class ChoiceLoss:
    """Gives XGBoost the loss's derivatives. `known` is what the earlier layers add to each estimate."""

    def __init__(self, samples: Sequence[Sample], known: Floats) -> None:
        counts = np.array([len(sample.values) for sample in samples])
        self._tasks, self._starts = (
            np.repeat(np.arange(len(samples)), counts),
            counts.cumsum() - counts,
        )
        self._counts = counts[self._tasks]
        self._before = np.log(np.concatenate([sample.estimates_s for sample in samples])) + known
        self._measured = np.log(np.concatenate([sample.costs_s for sample in samples]))
        self._weights = np.concatenate([sample.weights(_FOCUS) for sample in samples])
        self._deserved = self._chances(self._measured)

    def __call__(self, corrections: Floats, _: object) -> tuple[Floats, Floats]:
        """Gives the first and second derivative for each trial, at the new layer's predictions so far."""
        predicted = self._before + corrections
        errors, chances = predicted - self._measured, self._chances(predicted)
        errors -= self._totals(self._weights * errors) / self._counts
        squared = np.array([self._weights * errors, self._weights])
        curvature = np.maximum((self._deserved + chances) / 2, _LEAST_CURVATURE)
        choosing = np.array([(self._deserved - chances) / _SHARPNESS, curvature])
        first, second = (1 - _CHOICE_SHARE) * squared + _CHOICE_SHARE * choosing
        return first, second

    def _chances(self, logarithms: Floats) -> Floats:
        """Gives how likely each trial is to be chosen in its task, scaled to a mean of 1."""
        least = np.minimum.reduceat(logarithms, self._starts)[self._tasks]
        odds = np.exp(-_SHARPNESS * (logarithms - least))
        return np.asarray(odds * self._counts / self._totals(odds))

    def _totals(self, values: Floats) -> Floats:
        """Gives each trial the sum of its task's values."""
        return np.asarray(np.add.reduceat(values, self._starts)[self._tasks])
