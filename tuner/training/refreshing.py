"""Keeps a database's cost model up to date with its trials."""

import functools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cost_model.boosting import Sample
from cost_model.features import FEATURE_LAYOUT
from cost_model.prior import DamagedModelError, Prior, describe_layer, layer_from, shipped_prior
from cost_model.scoring import Score, can_score, mean_score, score
from db.learning import Learning, Lesson, StoredModel
from tensor_ir.errors import ScheduleError
from tensor_ir.task import Task
from tuner.spaces import feature_names, features_of

logger = logging.getLogger("tilewright")

_LEAST_NEW_TRIALS, _NEW_SHARE = 300, 0.2  # before another attempt is due
_SECONDS_PER_TRIAL = 2e-4  # of an attempt, roughly
_loaded: dict[tuple[str, str], Prior] = {}  # by kind and checksum


@dataclass(frozen=True)
class Examples:
    """All that one task's trials teach."""

    task: Task
    sample: Sample
    first_trial: int
    last_trial: int


@dataclass(frozen=True)
class Attempt:
    trials: int
    workloads: int
    held_out: int  # workloads
    old: Score | None  # None if there was too little to judge by
    new: Score | None
    is_accepted: bool


def current_prior(learning: Learning | None, kind: str) -> Prior:
    """The shipped model, with the database's own layer if that is whole and up to date."""
    shipped = shipped_prior(kind)
    description = learning.model_description(kind) if learning else None
    if not (learning and description) or description["footing"] != shipped.footing:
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
    if len(_loaded) > 8:
        _loaded.clear()
    return _loaded.setdefault((kind, layer.sha256), Prior((*shipped.layers, layer)))


def load_examples(learning: Learning, kind: str) -> list[Examples]:
    """Features that are missing, damaged or in an older layout, are worked out again and stored."""
    examples, width = [], 1 + len(feature_names(kind))  # the estimate comes first
    for task, stored in learning.lessons(kind, FEATURE_LAYOUT):
        lessons = [_without_damaged_features(lesson, width) for lesson in stored]
        known = list(_with_features(learning, task, lessons))
        if any(lesson.latency_s is not None for lesson in known):
            rows = np.frombuffer(b"".join(lesson.features or b"" for lesson in known), "<f4")
            rows = rows.reshape(len(known), -1)
            latencies = np.array([lesson.latency_s for lesson in known], float)
            sample = Sample(rows[:, 1:], rows[:, 0].astype(float), latencies)
            examples.append(Examples(task, sample, known[0].id, known[-1].id))
    return examples


def _without_damaged_features(lesson: Lesson, width: int) -> Lesson:
    if lesson.features is not None and len(lesson.features) == 4 * width:
        values = np.frombuffer(lesson.features, "<f4")
        if values[0] > 0 and not np.isinf(values).any():
            return lesson
    return lesson._replace(features=None)


def _with_features(learning: Learning, task: Task, lessons: list[Lesson]) -> Iterator[Lesson]:
    computed: dict[int, bytes] = {}
    if missing := [lesson.id for lesson in lessons if lesson.features is None]:
        schedules = learning.schedules(task)
        for number in filter(schedules.__contains__, missing):
            with suppress(ScheduleError):
                computed[number] = features_of(task.plan(schedules[number])).to_bytes()
        learning.set_features(computed, FEATURE_LAYOUT)
    for lesson in lessons:
        if features := lesson.features or computed.get(lesson.id):
            yield lesson._replace(features=features)


def extended(base: Prior, name: str, examples: Sequence[Examples], threads: int = 1) -> Prior:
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
    before = after = None
    if judging and rest:
        before, after = (
            mean_score([score(prior, sample) for sample in judging]) for prior in (old, train(rest))
        )
    is_accepted = bool(before and after and after.rank_correlation >= before.rank_correlation)
    last = max((entry.last_trial for entry in examples), default=0)
    if is_accepted:
        layer = train(examples).layers[-1]
        stored = StoredModel(describe_layer(layer, shipped.footing), layer.ubjson, last)
    learning.set_model(kind, stored._replace(tried_to=last))
    trials = sum(len(entry.sample.values) for entry in examples)
    workloads = len({entry.task.workload.key for entry in examples})
    return Attempt(trials, workloads, len(held_out), before, after, is_accepted)


def _held_out(examples: Sequence[Examples], trained_to: int) -> set[str]:
    """A third of the workloads that the old model has not seen either, or else of all."""
    scored = sorted({entry.task.workload.key for entry in examples if can_score(entry.sample)})
    seen = {entry.task.workload.key for entry in examples if entry.first_trial <= trained_to}
    return set(([key for key in scored if key not in seen] or scored)[::3])


def refresh_if_due(learning: Learning, kind: str, seconds: float = math.inf) -> None:
    """After enough new trials, or if the stored model is unusable; not if it would take longer."""
    stored, total = learning.model(kind), learning.count(kind)
    is_lost = bool(stored.description) and current_prior(learning, kind) is shipped_prior(kind)
    is_due = is_lost or learning.count(kind, stored.tried_to) >= max(
        _LEAST_NEW_TRIALS, _NEW_SHARE * total
    )
    stale = learning.count_without_features(kind, FEATURE_LAYOUT) if is_due else 0
    if is_due and (total + 10 * stale) * _SECONDS_PER_TRIAL <= seconds:
        refresh(learning, kind)
