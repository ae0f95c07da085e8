"""Searches for the kernels of a model inside that model, on this machine's processor.

    |------------- contests with new candidates -------------|- rematches -|- verdict -|- storing -|

A candidate is timed only in `contests`, and checked only if it is chosen. So nearly all of the budget
goes to trying candidates, and each is judged by the time that it takes where it will run.
"""

import heapq
import logging
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import cast

from db.results import Results
from measure.measuring import Measuring
from search_space.space import ScheduleSpace
from tensor_ir.errors import TuningError
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import Target
from tensor_ir.task import Task
from tensor_ir.trial import leaders
from tuner.answer import Answer
from tuner.backends import backend_for
from tuner.models.blueprint import Blueprint, Elements
from tuner.models.building import Compiled
from tuner.models.contests import Contests, Times
from tuner.models.standings import CONFIRMING_SAMPLES, Standings
from tuner.models.storing import store, storing_estimate_s
from tuner.nearest import adapted_winners
from tuner.search import Search
from tuner.signals import ending_in_order
from tuner.spaces import exemplars, schedule_search, space_for
from tuner.training.refreshing import prior_for
from tuner.tuning import disturbance_warning
from tuner.turns import Turns

logger = logging.getLogger("tilewright")

_NEW_PER_CONTEST = 24  # compiling so many takes about as long as linking and timing them
_EFFORT, _EFFORT_PER_CANDIDATE = 6, 8  # the candidates that the search considers to choose some
_DESCENT_FROM = 0.7  # of the time for new candidates
_CONTEST_S = 0.4
_LONG = 3  # each of the verdict's two contests is timed for so many times as long
_CLOSING_CONTESTS = 6  # the last rematches and the verdict take about as long as so many contests
_MOST_CONTEST_SHARE = 0.02  # of the budget, for one contest's timing
_MOST_STORING_SHARE = 0.25  # of the budget
_OVERTIME_S = 7.0  # storing may go on for so long after the budget, or after an interrupt


class ModelSearch:
    """One run of tuning for a model, which starts from a kernel for each of its layers."""

    def __init__(
        self,
        kernels: Sequence[Compiled],
        blueprint_of: Callable[[Sequence[Compiled]], Blueprint],
        elements: Elements,
        results: Results,
        report: Callable[[str], object],
        has_cold_weights: bool = False,
    ) -> None:
        self._has_cold_weights = has_cold_weights
        self._first, self._blueprint_of, self._elements = kernels, blueprint_of, elements
        self._results, self._report = results, report
        self._target, self._turns = kernels[0].answer.task.target, Turns()
        self._standings: list[Standings] = []
        self._spaces: dict[str, ScheduleSpace] = {}  # by the task's key

    def run(self, seconds: float) -> tuple[list[Compiled], float]:
        """Gives a kernel for each layer, and how many times as fast the model is with them.

        The kernels are stored. On Ctrl-C the leaders so far are, and the interrupt is raised again.
        """
        self._started, self._seconds = self._turns.now(), seconds
        self._contest_s = min(_CONTEST_S, _MOST_CONTEST_SHARE * seconds)
        program = self._first[0].answer.task.workload.program
        with (
            ending_in_order(),
            backend_for(self._target).measurer(program, self._target) as measurer,
        ):
            try:
                with Contests(self._blueprint_of(self._first), self._elements) as contests:
                    speedup = self._compete(contests, measurer)
                left_s = max(self._started + seconds - self._turns.now(), 0)
                return self._store(measurer, speedup > 1, left_s + _OVERTIME_S), max(speedup, 1)
            except KeyboardInterrupt:
                measurer.stop()  # a child may be half-way through a message
                self._standings = [own for own in self._standings if own.leader is not own.first]
                self._store(measurer, True, _OVERTIME_S)
                raise KeyboardInterrupt(
                    "what was tuned so far is stored, and the next compile uses it"
                ) from None

    def _compete(self, contests: Contests, measurer: Measuring) -> float:
        """Holds all the contests, and gives the leaders' speedup in a last one that chose nothing."""
        turn = partial(self._turns.take, measurer, lambda: False)
        with turn():
            self._standings = self._first_standings(contests)
        storing_s = sum(storing_estimate_s(own.first.answer.task) for own in self._standings)
        search_s = self._seconds - min(storing_s, _MOST_STORING_SHARE * self._seconds)
        closing_s = 0.0  # what the rematches and the verdict will take
        while (used := self._elapsed_s / max(search_s - closing_s, 1e-9)) < 1:
            with turn():
                if not (granted := self._grant()):
                    break
                new = contests.compile(self._ask(granted, is_finishing=used > _DESCENT_FROM))
                entered = defaultdict[Standings, list[Compiled]](list)
                by_task = {own.first.answer.task.key: own for own in granted}
                for answer, built in new:
                    own = by_task[answer.task.key]
                    entered[own] += filter(None, [own.enter(answer, built)])
                began_s = self._elapsed_s
                self._hold(contests, entered)
                closing_s = _CLOSING_CONTESTS * (self._elapsed_s - began_s)
            self._report_progress()
        with turn():
            for _ in range(CONFIRMING_SAMPLES - 1):
                if any(own.rematches() for own in self._standings):
                    self._hold(contests, {})
            return self._verdict(contests)

    @property
    def _elapsed_s(self) -> float:
        return self._turns.now() - self._started

    def _first_standings(self, contests: Contests) -> list[Standings]:
        """Profiles the model as it is, beside the machine's peak rates."""
        if not self._results.roofline(self._target):
            self._results.register(self._first[0].answer.task)
            if roofline := contests.roofline(cast(Target, self._target)):
                self._results.set_roofline(self._target, roofline)
        if (first_s := contests.first_s()) is None:
            raise TuningError(
                "the model cannot be tuned, since it fails on inputs of ones and of zeros, or the "
                "memory does not hold a second copy of it; compile it without `seconds`"
            )
        self._first_total_s = sum(first_s)
        manifest, places = self._blueprint_of(self._first).manifest, defaultdict(list)
        for place, kernel in enumerate(self._first):
            places[kernel.answer.task.key].append(place)
        return [
            Standings(
                self._first[own[0]],
                own,
                statistics.mean(first_s[place] for place in own),
                manifest.steps[own[0]].work.at(manifest.sizing.largest).least_latency_s or 0,
                partial(self._new_search, self._first[own[0]].answer.task),
            )
            for own in places.values()
        ]

    def _new_search(self, task: Task) -> Search[Schedule]:
        """Starts from the task's fastest stored trials, and from what a lookup would choose from."""
        space = self._spaces[task.key] = space_for(task.workload.program, task.target)
        trials = self._results.trials(task)
        starts = [trial.schedule for trial in leaders(trials) if space.holds(trial.schedule)]
        starts += adapted_winners(task, space, self._results)
        prior = prior_for(self._results, task.target, self._has_cold_weights)
        starts += exemplars(task.workload.program, space, prior.conditions)
        return schedule_search(space, prior, len(trials), starts)

    def _grant(self) -> Counter[Standings]:
        """Shares out the next contest's new candidates, to the workloads where they promise most."""
        offers = ((promise, own) for own in self._standings for promise in own.promises())
        return Counter(own for _, own in heapq.nlargest(_NEW_PER_CONTEST, offers, lambda o: o[0]))

    def _ask(self, granted: Counter[Standings], is_finishing: bool) -> Iterator[Answer]:
        for own, count in granted.items():
            search, task = own.search, own.first.answer.task
            space = self._spaces[task.key]
            effort = (_EFFORT + _EFFORT_PER_CANDIDATE * count) / math.sqrt(space.effort)
            own.asked += count
            for schedule in search.ask(count, math.ceil(effort), is_finishing):
                yield Answer(task, schedule, "predicted")
            space.forget()

    def _hold(self, contests: Contests, entered: dict[Standings, list[Compiled]]) -> None:
        """Holds a contest in which each layer has a new candidate, a rematch or else its leader."""
        kernels = self._leaders()
        for own in self._standings:
            entrants = [*entered.get(own, []), *own.rematches()]
            for place, kernel in zip(own.places, entrants, strict=False):
                kernels[place] = kernel
        if times := contests.hold(self._blueprint_of(kernels), self._contest_s):
            self._record(kernels, times)

    def _record(self, kernels: Sequence[Compiled], times: Times) -> None:
        for own in self._standings:
            for place in own.places:
                ratio = times.challenger_s[place] / times.first_s[place]
                own.add_sample(kernels[place].answer.schedule, ratio)

    def _verdict(self, contests: Contests) -> float:
        """Drops the leaders that lose a long contest, and gives the speedup of the rest in another."""
        if times := self._long_contest(contests):
            for own in self._standings:
                own.is_vetoed = (
                    sum(times.challenger_s[n] - times.first_s[n] for n in own.places) > 0
                )
            times = self._long_contest(contests)
        return sum(times.first_s) / sum(times.challenger_s) if times else 1.0

    def _long_contest(self, contests: Contests) -> Times | None:
        if all(own.leader is own.first for own in self._standings):
            return None
        return contests.hold(self._blueprint_of(self._leaders()), _LONG * self._contest_s)

    def _leaders(self) -> list[Compiled]:
        leader_of = {own.first.answer.task.key: own.leader for own in self._standings}
        return [leader_of[kernel.answer.task.key] for kernel in self._first]

    def _store(self, measurer: Measuring, has_won: bool, seconds: float) -> list[Compiled]:
        """Stores the leaders if they have won, the largest gain first, and else the first kernels.

        It gives a kernel for each layer. A leader is among them only if it was checked and stored.
        """
        end, stored = self._turns.now() + seconds, {}
        for own in sorted(self._standings, key=lambda own: -own.saved_s):
            kernel = own.leader if has_won else own.first
            with self._turns.take(measurer, lambda: False):
                left_s, is_choice = end - self._turns.now(), kernel is not own.first
                if answer := store(kernel.answer, is_choice, self._results, measurer, left_s):
                    stored[answer.task.key] = Compiled(answer, kernel.binary)
        if any(kernel.answer.is_disturbed for kernel in stored.values()):
            logger.warning(disturbance_warning("some layers"))
        return [stored.get(kernel.answer.task.key, kernel) for kernel in self._first]

    def _report_progress(self) -> None:
        left_s = self._first_total_s - sum(own.saved_s for own in self._standings)
        self._report(
            f"{self._elapsed_s:5.1f} s  {sum(own.asked for own in self._standings):4} candidates  "
            f"about {self._first_total_s / left_s:.2f} times as fast"
        )
