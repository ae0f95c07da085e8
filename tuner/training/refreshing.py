"""Keeps a database's cost model up to date with its trials.

The database has one layer of trees for each kind of hardware, on top of the shipped model. A new
layer replaces it only if the new one ranks held-out workloads at least as well.
"""

import functools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cost_model.boosting import Sample
from cost_model.conditions import Conditions
from cost_model.features import FEATURE_LAYOUT
from cost_model.prior import (
    ASSUMPTIONS_FIELD,
    DamagedModelError,
    Prior,
    describe_layer,
    layer_from,
    shipped_calibration,
    shipped_prior,
)
from cost_model.scoring import Score, can_score, mean_score, score
from db.learning import Learning, Lesson, StoredModel
from db.results import Results
from tensor_ir.errors import ScheduleError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.calibration import Calibration
from tensor_ir.task import Task
from tuner.spaces import feature_names, features_of

logger = logging.getLogger("tilewright")

_LEAST_NEW_TRIALS, _NEW_SHARE = 300, 0.2  # before another attempt is due
_SECONDS_PER_TRIAL = 2e-4  # of an attempt, roughly
_STALE_TRIAL_COST = 10  # how many more trials one counts as, if its features have to be worked out
_HELD_OUT_EVERY = 3  # workloads
_FEATURE_DTYPE = np.dtype("<f4")  # as `Features.to_bytes` writes them
_MOST_LOADED, _MOST_CONDITIONS = 8, 32
_loaded: dict[tuple[str, str], Prior] = {}  # by kind and checksum


@dataclass(frozen=True)
class Examples:
    """The trials of one task as training data, with the ids of the first and the last."""

    task: Task
    sample: Sample
    first_trial: int
    last_trial: int


@dataclass(frozen=True)
class Attempt:
    """An attempt is the outcome of retraining, with the old and the new model's held-out scores."""

    trials: int
    workloads: int
    held_out: int  # workloads
    old: Score | None  # None if there was too little to judge by
    new: Score | None
    is_accepted: bool


def current_prior(learning: Learning | None, kind: str) -> Prior:
    """Gives the shipped model, with the database's own layer if that is whole and up to date."""
    shipped = shipped_prior(kind)
    description = learning.model_description(kind) if learning else None
    if not (learning and description) or description[ASSUMPTIONS_FIELD] != shipped.assumptions:
        return shipped
    if known := _loaded.get((kind, description["sha256"])):
        return known
    stored = learning.model(kind)
    layer = layer_from("local", stored.ubjson or b"", stored.description or description)
    try:
        layer.booster  # noqa: B018 (loading it is the check)
    except DamagedModelError as error:
        logger.warning("The stored cost model is unusable (%s), so it will be rebuilt.", error)
        return shipped
    if len(_loaded) > _MOST_LOADED:
        _loaded.clear()
    return _loaded.setdefault((kind, layer.sha256), Prior((*shipped.layers, layer)))


def prior_for(results: Results | None, target: BaseTarget, has_cold_weights: bool = False) -> Prior:
    """Gives the current model, under the conditions that a kernel for this target will run in."""
    learning = results.learning if results else None
    conditions = Conditions(_calibration(learning, target), has_cold_weights)
    return _under(current_prior(learning, target.kind), conditions)


def _calibration(learning: Learning | None, target: BaseTarget) -> Calibration | None:
    return (learning.calibration(target) if learning else None) or shipped_calibration(target)


@functools.lru_cache(maxsize=_MOST_CONDITIONS)
def _under(prior: Prior, conditions: Conditions) -> Prior:
    """Gives the same object each time, since predictions are kept under a prior's identity."""
    return Prior(prior.layers, conditions)


def load_examples(learning: Learning, kind: str) -> list[Examples]:
    """Loads the training data of every task on this kind of hardware that has a trial which ran.

    Features that are missing, damaged or in an older layout are worked out again and stored.
    """
    examples, width = [], 1 + len(feature_names(kind))  # the estimate comes first
    for task, stored in learning.lessons(kind, FEATURE_LAYOUT):
        lessons = [_without_damaged_features(lesson, width) for lesson in stored]
        known = list(_with_features(learning, task, lessons))
        if any(lesson.latency_s is not None for lesson in known):
            rows = np.frombuffer(
                b"".join(lesson.features or b"" for lesson in known), _FEATURE_DTYPE
            )
            rows = rows.reshape(len(known), -1)
            latencies = np.array([lesson.latency_s for lesson in known], float)
            sample = Sample(rows[:, 1:], rows[:, 0].astype(float), latencies)
            examples.append(Examples(task, sample, known[0].id, known[-1].id))
    return examples


def _without_damaged_features(lesson: Lesson, width: int) -> Lesson:
    """Drops a trial's stored features unless they are `width` plausible numbers."""
    if lesson.features is not None and len(lesson.features) == width * _FEATURE_DTYPE.itemsize:
        values = np.frombuffer(lesson.features, _FEATURE_DTYPE)
        if values[0] > 0 and not np.isinf(values).any():
            return lesson
    return lesson._replace(features=None)


def _with_features(learning: Learning, task: Task, lessons: list[Lesson]) -> Iterator[Lesson]:
    """Yields the trials with features, and stores those that it has to work out.

    A trial whose schedule can no longer be read or planned is left out.
    """
    computed: dict[int, bytes] = {}
    if missing := [lesson.id for lesson in lessons if lesson.features is None]:
        schedules, conditions = (
            learning.schedules(task),
            Conditions(_calibration(learning, task.target)),
        )
        for number in filter(schedules.__contains__, missing):
            with suppress(ScheduleError):
                computed[number] = features_of(task.plan(schedules[number]), conditions).to_bytes()
        learning.set_features(computed, FEATURE_LAYOUT)
    for lesson in lessons:
        if features := lesson.features or computed.get(lesson.id):
            yield lesson._replace(features=features)


def extended(base: Prior, name: str, examples: Sequence[Examples], threads: int = 1) -> Prior:
    """Gives `base` with one more layer, which is trained on these examples."""
    hardware = frozenset(entry.task.target.key for entry in examples)
    return base.extended(name, [entry.sample for entry in examples], hardware, threads)


def refresh(learning: Learning, kind: str, threads: int = 1) -> Attempt:
    """Trains on all trials, and keeps the result if it ranks held-out workloads at least as well."""
    shipped, old, stored = shipped_prior(kind), current_prior(learning, kind), learning.model(kind)
    examples = load_examples(learning, kind)
    if old is shipped:  # whatever was stored is of no use
        stored = StoredModel()
    held_out = _held_out(examples, stored.trained_to)
    judging = [
        e.sample for e in examples if e.task.workload.key in held_out and can_score(e.sample)
    ]
    rest = [entry for entry in examples if entry.task.workload.key not in held_out]
    train = functools.partial(extended, shipped, "local", threads=threads)
    before, after, is_accepted = None, None, False
    if judging and rest:
        new = train(rest)
        before = mean_score([score(old, sample) for sample in judging])
        after = mean_score([score(new, sample) for sample in judging])
        is_accepted = after.rank_correlation >= before.rank_correlation
    last = max((entry.last_trial for entry in examples), default=0)
    if is_accepted:
        layer = train(examples).layers[-1]
        stored = StoredModel(describe_layer(layer, shipped.assumptions), layer.ubjson, last)
    learning.set_model(kind, stored._replace(tried_to=last))
    trials = sum(len(entry.sample.values) for entry in examples)
    workloads = len({entry.task.workload.key for entry in examples})
    return Attempt(trials, workloads, len(held_out), before, after, is_accepted)


def _held_out(examples: Sequence[Examples], trained_to: int) -> set[str]:
    """Chooses the keys of the workloads to judge by.

    They are a third of those that the old model has not seen either or, if it has seen all, of all.
    """
    scored = sorted({entry.task.workload.key for entry in examples if can_score(entry.sample)})
    seen = {entry.task.workload.key for entry in examples if entry.first_trial <= trained_to}
    unseen = [key for key in scored if key not in seen]
    return set((unseen or scored)[::_HELD_OUT_EVERY])


def refresh_if_due(learning: Learning, kind: str, seconds: float = math.inf) -> None:
    """Retrains after enough new trials, or if the stored model is unusable.

    It does nothing if that would probably take longer than `seconds`.
    """
    stored, total = learning.model(kind), learning.count(kind)
    is_lost = bool(stored.description) and current_prior(learning, kind) is shipped_prior(kind)
    enough = max(_LEAST_NEW_TRIALS, _NEW_SHARE * total)
    if not is_lost and learning.count(kind, stored.tried_to) < enough:
        return
    stale = learning.count_without_features(kind, FEATURE_LAYOUT)
    if (total + _STALE_TRIAL_COST * stale) * _SECONDS_PER_TRIAL <= seconds:
        refresh(learning, kind)
