"""Chooses among a layer's tuned kernels by how fast they are inside the whole model.

Tuning times a kernel in a loop, where its weights stay in the caches. In a model they come from memory,
so a kernel with larger packed weights, such as Winograd's, can win alone and still lose there.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

from tensor_ir.task import Task
from tensor_ir.trial import Trial
from tilewright_runtime.model import Model
from tilewright_runtime.model.feeds import plain_feed
from tuner.answer import Answer
from tuner.models.building import Compiled, KernelBuilder
from tuner.spaces import space_for

Link = Callable[[Sequence[Compiled]], Model]

_MOST_CHALLENGERS = 8  # for one workload
_SLOWEST_CHALLENGER = 1.35  # times the best trial's latency, timed alone
_ROUNDS, _RUNS = 5, 2  # of the two models in turn, and of each in a round
_LEAST_GAIN = (
    0.98  # a challenger must take at most this share of the time, so that noise changes little
)


def fastest_in_model(
    kernels: Sequence[Compiled], builder: KernelBuilder, link: Link, deadline: float
) -> tuple[list[Compiled], float]:
    """Gives a kernel for each layer, and how many times as fast as `kernels` the model is with them.

    Each contest links the model with a challenger for every workload that has one left, and times it
    in turn with the best so far. The first contest always runs, and the others until the `deadline`.
    """
    keys = [kernel.answer.task.workload.key for kernel in kernels]
    best = dict(zip(keys, kernels, strict=True))
    challengers = _challengers(list(best.values()), builder)
    first = leader = link(kernels)
    while tried := {key: answers.pop(0) for key, answers in challengers.items() if answers}:
        started = time.monotonic()
        compiled = dict(zip(tried, builder.compile(list(tried.values())), strict=True))
        old_s, new_s = _times_s([leader, link([(best | compiled)[key] for key in keys])], keys)
        if won := {key: compiled[key] for key in tried if new_s[key] < _LEAST_GAIN * old_s[key]}:
            best |= won
            leader = link([best[key] for key in keys])
        if time.monotonic() + (time.monotonic() - started) > deadline:
            break
    if leader is not first:
        old_s, new_s = _times_s([first, leader], keys)
        if (speedup := sum(old_s.values()) / sum(new_s.values())) > 1:
            return [best[key] for key in keys], speedup
    return list(kernels), 1.0


def _challengers(kernels: Sequence[Compiled], builder: KernelBuilder) -> dict[str, list[Answer]]:
    """Lists for each workload its stored winner, and then its best trials of other structures."""
    tasks = [kernel.answer.task for kernel in kernels]
    found = {}
    for kernel, task, winner in zip(
        kernels, tasks, builder.tuned([t.workload for t in tasks]), strict=True
    ):
        trials = builder.results.trials(task) if builder.results else []
        others = (
            Answer(task, trial.schedule, "exact", trial.latency_s)
            for trial in _varied(task, trials)
        )
        answers = {answer.schedule: answer for answer in filter(None, [winner, *others])}
        answers.pop(kernel.answer.schedule, None)
        found[task.workload.key] = list(answers.values())[:_MOST_CHALLENGERS]
    return found


def _varied(task: Task, trials: Sequence[Trial]) -> Iterator[Trial]:
    """Orders the fast trials: the best under each list of rewrites, of each structure, and the rest."""
    timed = sorted(
        (t for t in trials if t.latency_s), key=lambda trial: trial.latency_s or math.inf
    )
    if not timed:
        return
    space, limit_s = (
        space_for(task.workload.program, task.target),
        _SLOWEST_CHALLENGER * (timed[0].latency_s or 0),
    )
    fast = [trial for trial in timed if (trial.latency_s or 0) <= limit_s]
    for trials_to_group, trait in (
        (timed, lambda s: s.rewrites),
        (fast, space.structure),
        (fast, lambda s: s),
    ):
        firsts: dict[object, Trial] = {}
        for trial in trials_to_group:
            firsts.setdefault(trait(trial.schedule), trial)
        yield from (
            trial
            for trial in list(firsts.values())[:_MOST_CHALLENGERS]
            if space.holds(trial.schedule)
        )


def _times_s(models: Sequence[Model], keys: Sequence[str]) -> list[dict[str, float]]:
    """Times the models in alternating rounds, and gives each one's seconds by workload."""
    feed = plain_feed(models[0])

    def one_round(model: Model) -> dict[str, float]:
        seconds = dict.fromkeys(keys, 0.0)
        for key, layer in zip(keys, model.profile(feed, _RUNS).layers, strict=True):
            seconds[key] += layer.latency_s
        return seconds

    rounds = [[one_round(model) for model in models] for _ in range(_ROUNDS)]
    return [
        {key: statistics.median(seconds[key] for seconds in own) for key in own[0]}
        for own in zip(*rounds, strict=True)
    ]
