"""Judges the models on stored trials, with whole workloads held out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cost_model.boosting import Floats
from cost_model.prior import ANALYTICAL, Prior
from cost_model.scoring import Score, can_score, mean_score, predicted_s, score
from tensor_ir.errors import InputError
from tuner.spaces import feature_names
from tuner.training.refreshing import Examples, extended


@dataclass(frozen=True)
class Judged:
    """The results of one model on every task that can be scored.

    `predicted` and `measured` have a time for each trial, relative to the least in its task.
    """

    scores: list[Score]
    predicted: Floats
    measured: Floats

    @property
    def mean(self) -> Score:
        return mean_score(self.scores)


@dataclass(frozen=True)
class Evaluation:
    """An evaluation compares the estimate, a base prior and a newly trained layer on the same trials."""

    trials: int
    workloads: int
    folds: int
    models: dict[str, Judged]
    importance: dict[str, float]  # each feature's share of the trees' gain, largest first


def evaluate(examples: Sequence[Examples], base: Prior, folds: int, threads: int = 1) -> Evaluation:
    """Cross-validates a new layer on `base`, with all the tasks of one workload in the same fold.

    Each fold is scored by a layer that was trained on the other folds.
    """
    # This import takes most of a second, so it waits until here.
    from sklearn.model_selection import GroupKFold

    examples = [entry for entry in examples if can_score(entry.sample)]
    groups = [entry.task.workload.key for entry in examples]
    if (folds := min(folds, len(set(groups)))) < 2:
        raise InputError(
            f"judging needs the trials of at least 2 workloads, and there are {len(set(groups))} "
            f"with enough; tune some first"
        )
    trained: dict[int, Prior] = {}
    for training, held_out in GroupKFold(folds).split(groups, groups=groups):
        prior = extended(base, "local", [examples[n] for n in training], threads)
        trained |= dict.fromkeys(held_out.tolist(), prior)
    priors = {fixed.name: [fixed] * len(examples) for fixed in (ANALYTICAL, base)}
    priors["trained on the other folds"] = [trained[n] for n in range(len(examples))]
    return Evaluation(
        sum(len(entry.sample.values) for entry in examples),
        len(set(groups)),
        folds,
        {name: _judged(examples, chosen) for name, chosen in priors.items()},
        _importance(list(dict.fromkeys(trained.values())), examples[0].task.target.kind),
    )


def _judged(examples: Sequence[Examples], priors: Sequence[Prior]) -> Judged:
    """Scores each task with the prior at the same position."""
    pairs = [(prior, entry.sample) for prior, entry in zip(priors, examples, strict=True)]
    predictions = [predicted_s(*pair) for pair in pairs]
    return Judged(
        [score(*pair) for pair in pairs],
        np.concatenate([seconds / seconds.min() for seconds in predictions]),
        np.concatenate([sample.costs_s / sample.costs_s.min() for _, sample in pairs]),
    )


def _importance(priors: Sequence[Prior], kind: str) -> dict[str, float]:
    """Gives each used feature's share of the gain of all the priors' trees, largest first."""
    names = feature_names(kind)
    gains = np.zeros(len(names))
    for layer in (layer for prior in priors for layer in prior.layers):
        for feature, gain in layer.booster.get_score(importance_type="total_gain").items():
            gains[int(feature.removeprefix("f"))] += gain
    return {names[n]: float(gains[n] / gains.sum()) for n in np.argsort(-gains) if gains[n]}
