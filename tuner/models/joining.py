"""Measures which neighbouring layers are faster as one kernel, inside their model.

A join wins by becoming its workload's choice for models, so `Layering.remembered` finds it again.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from db.results import Results
from measure.measuring import Measuring
from model_graph.grouping import Group
from model_graph.joins import Join, apart, with_joins
from model_graph.model import ModelGraph
from tensor_ir.task import Task
from tuner.backends import backend_for
from tuner.models.blueprint import Blueprint
from tuner.models.building import KernelBuilder
from tuner.models.contests import Contests
from tuner.models.layering import JOINING_ROUNDS, Layering
from tuner.models.linking import blueprint
from tuner.models.storing import store
from tuner.signals import ending_in_order
from tuner.turns import Turns

# A join is tried if its shared bytes, written and read at about the speed of memory, would take this
# share of its layers' time.
_LEAST_TRAFFIC_SHARE, _BYTES_PER_S = 0.1, 1e10
_WORKLOADS_PER_CONTEST = 8
_CONTEST_S = 0.4
_TRYING_SHARE = 0.7  # of the time that is left when a round starts; the rest confirms and stores
_LEAST_GAIN = 0.93  # a join must take at most this share of the time, since it is slower to tune


class JoinSearch:
    """One run that chooses a model's joins anew, as far as its time reaches."""

    def __init__(
        self, graph: ModelGraph, layering: Layering, builder: KernelBuilder, results: Results
    ) -> None:
        self._graph, self._layering, self._builder = graph, layering, builder
        self._results, self._target, self._turns = results, builder.target, Turns()

    def run(self, seconds: float, report: Callable[[str], object]) -> tuple[float, float]:
        """Stores the joins that win within about so many seconds.

        It gives how many times as fast the model is with them, and the seconds that it took.
        """
        groups, speedup, self._end = self._layering.groups, 1.0, self._turns.now() + seconds
        if not (joins := self._layering.joins(groups, self._target)):
            return speedup, 0
        backend, first = backend_for(self._target), self._blueprint(groups)
        with (
            ending_in_order(),
            backend.measurer(joins[0][1].workload.program, self._target) as measurer,
            Contests(first, self._graph.elements) as contests,
        ):
            for _ in range(JOINING_ROUNDS):
                speedup *= self._round(groups, contests, measurer)
                joined = self._layering.joined(groups, self._target, self._results)
                if joined != groups:
                    report(f"Joined {len(groups)} layers into {len(joined)}")
                if joined == groups or self._left_s <= 0:
                    break
                groups = joined
                contests.replace_first(self._blueprint(groups))
        return speedup, seconds - self._left_s

    @property
    def _left_s(self) -> float:
        return self._end - self._turns.now()

    def _blueprint(self, groups: Sequence[Group]) -> Blueprint:
        kernels = self._builder.look_up(self._layering.workloads(groups))
        return blueprint(self._graph, self._layering.layers(groups, kernels), self._target)

    def _round(self, groups: Sequence[Group], contests: Contests, measurer: Measuring) -> float:
        """Tries the promising joins among some groups, and keeps the best of them if they win twice.

        It gives how many times as fast the model is with those.
        """
        turn = partial(self._turns.take, measurer, lambda: False)
        with turn():
            if (latencies_s := contests.first_s()) is None:
                return 1
        waiting, saved = self._promising(groups, latencies_s), 0.0
        joins, reserved_s = dict(waiting), (1 - _TRYING_SHARE) * self._left_s
        savings: dict[Task, float] = {}
        while waiting and self._left_s > reserved_s:
            entered = dict(list(_without_overlaps(waiting).items())[:_WORKLOADS_PER_CONTEST])
            waiting = {task: own for task, own in waiting.items() if task not in entered}
            with turn():
                savings |= self._savings(groups, entered, contests)
        best_first = sorted(savings, key=lambda task: -savings[task])
        leaders = _without_overlaps({task: joins[task] for task in best_first if savings[task]})
        with turn():
            confirmed = self._savings(groups, leaders, contests) if leaders else {}
        for task in best_first:
            if confirmed.get(task):
                (kernel,) = self._builder.look_up([task.workload])
                with turn():
                    if store(kernel.answer, True, self._results, measurer, self._left_s):
                        saved += confirmed[task]
            elif self._results.model_choice(task):
                self._results.choose_for_models(task, None)
        return 1 / (1 - saved)

    def _promising(
        self, groups: Sequence[Group], latencies_s: Sequence[float]
    ) -> dict[Task, list[Join]]:
        """Gives the joins that are worth trying by their tasks, those that share the most bytes first."""
        found = defaultdict[Task, list[Join]](list)
        for join, task in self._layering.joins(groups, self._target):
            found[task].append(join)
        shared = {task: sum(join.shared_bytes for join in own) for task, own in found.items()}

        def is_promising(task: Task) -> bool:
            taken_s = sum(latencies_s[place] for join in found[task] for place in join.places)
            return shared[task] / _BYTES_PER_S >= _LEAST_TRAFFIC_SHARE * taken_s

        order = sorted(filter(is_promising, found), key=lambda task: -shared[task])
        return {task: apart(found[task]) for task in order}

    def _savings(
        self, groups: Sequence[Group], entered: dict[Task, list[Join]], contests: Contests
    ) -> dict[Task, float]:
        """Holds a contest, and gives the share of a run that each task's joins save, if they clearly do."""
        joined = with_joins(groups, (join for own in entered.values() for join in own))
        times = contests.hold(self._blueprint(list(joined.values())), _CONTEST_S, list(joined))
        if times is None:
            return {}
        numbers, savings = {places: number for number, places in enumerate(joined)}, {}
        for task, own in entered.items():
            old_s, new_s = (sum(side[numbers[join.places]] for join in own) for side in times)
            savings[task] = (
                (old_s - new_s) / sum(times.first_s) if new_s <= _LEAST_GAIN * old_s else 0
            )
        return savings


def _without_overlaps(joins: dict[Task, list[Join]]) -> dict[Task, list[Join]]:
    """Keeps each task whose joins share no group with those of an earlier task that is kept."""
    kept, taken = {}, set[int]()
    for task, own in joins.items():
        if taken.isdisjoint(places := {place for join in own for place in join.places}):
            kept[task] = own
            taken |= places
    return kept
