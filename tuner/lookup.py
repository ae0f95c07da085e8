"""Finds a schedule without measuring: the stored one, else the best that the cost model can see."""

import functools
from dataclasses import replace
from typing import Any

from cost_model.prior import Prior
from db.results import Results
from tensor_ir.expression import Reduce, walk
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.task import Task
from tuner.answer import Answer
from tuner.backends import backend_for
from tuner.collector import collector_paused
from tuner.nearest import adapted_winners, named_source
from tuner.ranges.instances import from_tuned_range
from tuner.ranges.joining import part_task, with_pieces
from tuner.ranges.parts import PREDICTED_ENDS, parts_of
from tuner.spaces import exemplars, schedule_search, space_for
from tuner.training.refreshing import prior_for

# The shares of the usual effort that a search with a head start needs.
_WITH_EXEMPLARS, _WITH_NEIGHBOURS = 0.6, 0.3
# A range takes a search for each piece, and one with no reduction has few choices that matter.
_FOR_LIGHT_RANGES = 0.25
_TRUST = 1.12  # a neighbour's winner was measured, so it wins unless predicted this much slower


def stored_answer(task: Task, results: Results | None) -> Answer | None:
    best = results.best(task) if results else None
    return Answer.stored(task, best) if best else None


@collector_paused()
def lookup(
    task: Task, results: Results | None, may_predict: bool = True, has_cold_weights: bool = False
) -> Answer:
    """Finds the stored schedule, or else adapts a neighbour's or predicts one.

    `results` is None where there is no database yet. A fixed seed and effort make the answer the same
    for the same database and model. Without `may_predict`, it is only predicted if there is no neighbour.
    `has_cold_weights` says that the kernel's constants will come from memory on each call.
    """
    if answer := stored_answer(task, results):
        return answer
    if task.workload.program.is_loops:
        from tuner.loops.choosing import predicted_answer  # only loops need isl

        return predicted_answer(task, results)
    answer = _unmeasured(task, results, may_predict, has_cold_weights)
    if not task.workload.sizing:
        return answer
    parts = (part.dim for part in parts_of(task.workload, PREDICTED_ENDS)[:-1])
    smaller = [
        (dim, _of_part(part_task(task, dim), results, has_cold_weights).schedule) for dim in parts
    ]
    return replace(answer, schedule=with_pieces(task, answer.schedule, smaller))


def _of_part(task: Task, results: Results | None, has_cold_weights: bool) -> Answer:
    return stored_answer(task, results) or _unmeasured(task, results, True, has_cold_weights)


def _unmeasured(
    task: Task, results: Results | None, may_predict: bool, has_cold_weights: bool
) -> Answer:
    """Gives one schedule without pieces for a task that has no result."""
    program, target = task.workload.program, task.target
    prior = prior_for(results, target, has_cold_weights)
    origin: dict[str, Any] = {
        "model": prior.name,
        "model_id": prior.id,
        "has_trials_from_hardware": prior.knows(target.key),
    }
    if found := from_tuned_range(task, results):
        return Answer(
            task, found[0], "nearest", origin=origin | {"adapted_from": named_source(found[1])}
        )
    space = space_for(program, target)
    adapted = adapted_winners(task, space, results)
    schedule, predicted_s = _predicted(program, target, prior, bool(adapted))
    if adapted:
        costs_s = schedule_search(space, prior).predict_s(list(adapted))
        nearest, nearest_s = min(zip(adapted, costs_s, strict=True), key=lambda pair: pair[1])
        if nearest_s <= _TRUST * predicted_s or not may_predict:
            return Answer(
                task,
                nearest,
                "nearest",
                origin=origin | {"adapted_from": named_source(adapted[nearest])},
            )
    return Answer(task, schedule, "predicted", origin=origin)


def _only_maps(program: Program) -> bool:
    """Says whether a program has no reduction."""
    return not any(isinstance(node, Reduce) for s in program.stages for node in walk(s.body))


@functools.lru_cache(maxsize=256)
def _predicted(
    program: Program, target: BaseTarget, prior: Prior, has_neighbours: bool
) -> tuple[Schedule, float]:
    """Searches under the model alone, and gives the best schedule with its predicted seconds."""
    space = space_for(program, target)
    search = schedule_search(space, prior)
    effort = backend_for(target).lookup_effort / space.effort
    if program.sizing and _only_maps(program):
        effort *= _FOR_LIGHT_RANGES
    if has_neighbours:
        effort *= _WITH_NEIGHBOURS
    elif known := exemplars(program, space, prior.conditions):
        search.suggest(known)
        effort *= _WITH_EXEMPLARS
    best = search.ask(1, max(int(effort), 1))
    return best[0], search.predict_s(best)[0]
