"""Measures which changes to a model's layers make it faster: joining two, or blocking their channels.

A change wins by becoming its workloads' choice for models, so `Layering.remembered` finds it again.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from db.results import Results
from measure.measuring import Measuring
from model_graph.changes import Change, apart, with_changes
from model_graph.grouping import Group
from model_graph.model import ModelGraph
from tensor_ir.task import Task
from tuner.backends import backend_for
from tuner.models.blueprint import Blueprint
from tuner.models.building import KernelBuilder
from tuner.models.contests import Contests
from tuner.models.layering import Layering, Round, Tasks
from tuner.models.linking import blueprint
from tuner.models.storing import store
from tuner.signals import ending_in_order
from tuner.turns import Turns

_BYTES_PER_S = 1e10  # about the speed at which memory is written and then read
_KINDS_PER_CONTEST = 8
_CONTEST_S = 0.4
_TRYING_SHARE = 0.7  # of the time that is left when a round starts; the rest confirms and stores

_Kinds: TypeAlias = dict[Tasks, list[Change]]  # changes that have the same tasks are one kind


class Regrouping:
    """One run that chooses the changes to a model's layers anew, as far as its time reaches."""

    def __init__(
        self, graph: ModelGraph, layering: Layering, builder: KernelBuilder, results: Results
    ) -> None:
        self._graph, self._layering, self._builder = graph, layering, builder
        self._results, self._target, self._turns = results, builder.target, Turns()

    def run(self, seconds: float, report: Callable[[str], object]) -> tuple[float, float]:
        """Stores the changes that win within the rounds' shares of a budget of so many seconds.

        It gives how many times as fast the model is with them, and the seconds that it took.
        """
        layering, target, started = self._layering, self._target, self._turns.now()
        groups, speedup, settled = layering.groups, 1.0, None
        if not any(layering.changes(round_, groups, target) for round_ in layering.rounds):
            return speedup, 0
        program = layering.workloads(groups)[0].program
        with (
            ending_in_order(),
            backend_for(target).measurer(program, target) as measurer,
            Contests(self._blueprint(groups), self._graph.elements) as contests,
        ):
            for round_ in layering.rounds:
                self._end = started + round_.ending_share * seconds
                if round_ != settled and self._left_s > 0:
                    speedup *= self._round(round_, groups, contests, measurer)
                if not (chosen := layering.chosen(round_, groups, target, self._results)):
                    settled = round_  # holding it again would try the same changes
                    continue
                old, new = sum(len(c.places) for c in chosen), sum(len(c.groups) for c in chosen)
                report(round_.done.format(old=old, new=new))
                groups = list(with_changes(groups, chosen).values())
                contests.replace_first(self._blueprint(groups))
        return speedup, self._turns.now() - started

    @property
    def _left_s(self) -> float:
        return self._end - self._turns.now()

    def _blueprint(self, groups: Sequence[Group]) -> Blueprint:
        kernels = self._builder.look_up(self._layering.workloads(groups))
        return blueprint(self._graph, self._layering.layers(groups, kernels), self._target)

    def _round(
        self, round_: Round, groups: Sequence[Group], contests: Contests, measurer: Measuring
    ) -> float:
        """Tries the promising changes to some groups, and keeps the best of them if they win twice.

        It gives how many times as fast the model is with those.
        """
        turn = partial(self._turns.take, measurer, lambda: False)
        with turn():
            if (latencies_s := contests.first_s()) is None:
                return 1
        changes = self._layering.changes(round_, groups, self._target)
        waiting = _promising(changes, latencies_s, round_.least_traffic_share)
        hold = partial(self._savings, groups, contests, round_.least_saving)
        kinds, reserved_s = dict(waiting), (1 - _TRYING_SHARE) * self._left_s
        savings: dict[Tasks, float] = {}
        while waiting and self._left_s > reserved_s:
            entered = dict(list(_without_overlaps(waiting).items())[:_KINDS_PER_CONTEST])
            waiting = {tasks: own for tasks, own in waiting.items() if tasks not in entered}
            with turn():
                savings |= hold(entered)
        best_first = sorted(savings, key=lambda tasks: -savings[tasks])
        leaders = _without_overlaps({tasks: kinds[tasks] for tasks in best_first if savings[tasks]})
        with turn():
            confirmed = hold(leaders) if leaders else {}
        # The losers go first, since a winner may have some of the same tasks.
        for task in (task for tasks in savings if not confirmed.get(tasks) for task in tasks):
            if self._results.model_choice(task):
                self._results.choose_for_models(task, None)
        saved = 0.0
        for tasks in filter(confirmed.get, best_first):
            if all(self._is_stored(task, measurer) for task in dict.fromkeys(tasks)):
                saved += confirmed[tasks]
        return 1 / (1 - saved)

    def _savings(
        self, groups: Sequence[Group], contests: Contests, least_saving: float, entered: _Kinds
    ) -> dict[Tasks, float]:
        """Holds a contest, and gives the share of a run that each kind saves, if it clearly does."""
        changed = with_changes(groups, (change for own in entered.values() for change in own))
        times = contests.hold(self._blueprint(list(changed.values())), _CONTEST_S, list(changed))
        if times is None:
            return {}
        numbers, savings = {places: number for number, places in enumerate(changed)}, {}
        for tasks, own in entered.items():
            layers = [numbers[places] for change in own for places in change.groups]
            old_s, new_s = (sum(side[layer] for layer in layers) for side in times)
            has_won = old_s - new_s >= least_saving * old_s
            savings[tasks] = (old_s - new_s) / sum(times.first_s) if has_won else 0
        return savings

    def _is_stored(self, task: Task, measurer: Measuring) -> bool:
        """Checks a task's kernel and marks it as the choice for models, and says whether it passed."""
        (kernel,) = self._builder.look_up([task.workload])
        with self._turns.take(measurer, lambda: False):
            return bool(store(kernel.answer, True, self._results, measurer, self._left_s))


def _promising(
    changes: Sequence[tuple[Change, Tasks]],
    latencies_s: Sequence[float],
    least_traffic_share: float,
) -> _Kinds:
    """Gives the kinds of change that are worth trying, those that move the most bytes first."""
    found = defaultdict[Tasks, list[Change]](list)
    for change, tasks in changes:
        found[tasks].append(change)
    moved = {tasks: sum(change.moved_bytes for change in own) for tasks, own in found.items()}

    def is_promising(tasks: Tasks) -> bool:
        taken_s = sum(latencies_s[place] for change in found[tasks] for place in change.places)
        return moved[tasks] / _BYTES_PER_S >= least_traffic_share * taken_s

    order = sorted(filter(is_promising, found), key=lambda tasks: -moved[tasks])
    return {tasks: apart(found[tasks]) for tasks in order}


def _without_overlaps(kinds: _Kinds) -> _Kinds:
    """Keeps each kind whose changes share no group with those of an earlier kind that is kept."""
    kept, taken = {}, set[int]()
    for tasks, own in kinds.items():
        if taken.isdisjoint(places := {place for change in own for place in change.places}):
            kept[tasks] = own
            taken |= places
    return kept
