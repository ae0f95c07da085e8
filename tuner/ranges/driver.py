"""One tuning run for a range: search its parts, time their best schedules all over it, check the cover."""

import logging
import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from db.results import Best, Results
from measure.breakdown import added, recording
from measure.cases import reference_estimate_s
from measure.measuring import Latencies, Measuring, Stop
from measure.points import edge_points
from tensor_ir.errors import TuningError
from tensor_ir.plan.pieces import weights_form
from tensor_ir.schedule import Schedule
from tensor_ir.task import Task
from tensor_ir.trial import Status, leaders
from tilewright_runtime.sizes import Dim
from tuner.answer import Answer
from tuner.budget import Budget
from tuner.conclusion import StoppedError
from tuner.driver import Driver
from tuner.lookup import lookup
from tuner.outcome import Account, Ending, Outcome, Progress
from tuner.ranges import cover
from tuner.ranges.joining import carried_over, part_task, with_pieces
from tuner.ranges.parts import TUNED_ENDS, Part, expected_values, parts_of, typical_value
from tuner.turns import Turns

logger = logging.getLogger("tilewright")

_SEARCH_SHARE = 0.7  # of the seconds; the rest times and checks the cover
_LEAST_SEARCH_S = 2.0  # a part that would get less is left to a lookup, or to a later run
_RUNNERS_UP_FROM_S = 4.0  # with so long for the cover, each part's next best schedules compete too
_FEWEST_SIZES, _MOST_SIZES = 4, 14  # at which the candidates are timed
_RACE_S = 0.1  # at one size
_REACH = 8  # a part's schedules are timed from so many times below its sizes to as many above
_LAST_CHECK_S = 120.0  # the cover is checked even when the budget is spent, for at most so long


class RangeDriver:
    """A RangeDriver does for a task with ranges what a `Driver` does for any other."""

    def __init__(
        self,
        task: Task,
        results: Results,
        measurer: Measuring,
        seed: int = 0,
        progress: Callable[[Progress], object] | None = None,
        must_stop: Callable[[], bool] = lambda: False,
        turns: Turns | None = None,
    ) -> None:
        self._task, self._results, self._measurer, self._seed = task, results, measurer, seed
        self._progress, self._must_stop, self._turns = progress, must_stop, turns or Turns()
        results.register(task)
        self._parts = parts_of(task.workload, TUNED_ENDS)
        first, last = self._parts[0].dim, self._parts[-1].dim
        self._dim = Dim(first.name, first.least, last.most)
        if len(self._parts) == 1:  # a part's result must not pass for that of the whole range
            self._parts = [Part(last._replace(least=last.least + 1), 1)]
        self._tasks = {part: part_task(task, part.dim) for part in self._parts}
        self._drivers: dict[Part, Driver] = {}

    def run(
        self, budget: Budget, started: float, allowance_s: float = 0, compare_numpy: bool = False
    ) -> Outcome:
        """Searches the parts within a budget that began at `started`, and stores their best cover."""
        self._budget, self._started, self._trials = budget, started - self._turns.waited_s, 0
        earlier_trials = sum(map(self._results.count_trials, self._tasks.values()))
        outcomes: list[Outcome] = []
        for part, own in self._shares(budget):
            first_result_s = max(allowance_s, budget.allowance_s) - self._elapsed_s
            try:
                outcomes.append(self._driver(part).run(own, time.monotonic(), first_result_s))
            except TuningError:
                if not outcomes:
                    raise
                break  # it needs more time than is left, so a lookup stands in for it
            self._trials += outcomes[-1].statuses.total()
            if outcomes[-1].ending in ("stopped", "interrupted"):
                break
        ending = _ending(outcomes, is_all=len(outcomes) == len(self._parts))
        with recording(time.monotonic()) as breakdown:
            best = self._covered(is_hasty=ending in ("stopped", "interrupted"))
        account = Account()
        for outcome in outcomes:
            account = account.plus(outcome)
        return Outcome(
            answer=Answer.stored(self._task, best),
            statuses=sum((outcome.statuses for outcome in outcomes), Counter[Status]()),
            earlier_trials=earlier_trials,
            elapsed_s=time.monotonic() - started,
            ending=ending,
            roofline=outcomes[-1].roofline,
            comparison=None,
            breakdown_s=added([account.breakdown_s, breakdown]),
            filtered=account.filtered,
        )

    @property
    def _elapsed_s(self) -> float:
        return self._turns.now() - self._started

    def _shares(self, budget: Budget) -> Iterator[tuple[Part, Budget]]:
        """Yields the parts to search with their budgets, the least searched for its share first."""
        search_s = _SEARCH_SHARE * (budget.seconds or math.inf)
        affordable = min(search_s / _LEAST_SEARCH_S, budget.trials or math.inf, len(self._parts))
        waiting = sorted(
            self._parts,
            key=lambda part: (
                (1 + self._results.count_trials(self._tasks[part])) / part.share,
                part.dim,
            ),
        )[: max(int(affordable), 1)]
        while waiting and self._trials < (budget.trials or math.inf):
            if self._trials and self._elapsed_s > search_s:
                return
            share = waiting[0].share / sum(part.share for part in waiting)
            seconds = budget.seconds and max(search_s - self._elapsed_s, search_s / 10) * share
            trials = budget.trials and max(round((budget.trials - self._trials) * share), 1)
            yield waiting.pop(0), Budget(seconds, trials)

    def _driver(self, part: Part) -> Driver:
        if part not in self._drivers:
            self._drivers[part] = Driver(
                self._tasks[part], self._results, self._measurer, self._seed,
                self._progress and self._report, self._must_stop, self._turns,
            )  # fmt: skip
        return self._drivers[part]

    def _report(self, progress: Progress) -> None:
        """Passes on a part's progress as that of the whole run."""
        assert self._progress
        elapsed_s, trials, seconds = (
            self._elapsed_s,
            self._trials + progress.trials,
            self._budget.seconds,
        )
        self._progress(
            replace(
                progress,
                elapsed_s=elapsed_s,
                remaining_s=seconds and max(seconds - elapsed_s, 0),
                fraction=min(self._budget.used(elapsed_s, trials), 1),
                trials=trials,
            )
        )

    def _covered(self, is_hasty: bool) -> Best:
        """Chooses a cover, checks it at every edge and stores it. In haste, each part keeps its winner."""
        stored = self._results.best(self._task)
        if is_hasty and stored:
            return stored
        with self._turns.take(self._measurer, self._must_stop) as is_ours:
            if not is_ours:
                raise StoppedError
            self._measurer.load(self._task.workload.program)
            self._measurer.start()
            left_s = 0 if is_hasty else (self._budget.seconds or 0) - self._elapsed_s
            best = self._checked(self._fastest_cover(left_s, stored))
        return self._results.publish(self._task, best, stored) if best else self._or_fail(stored)

    def _or_fail(self, stored: Best | None) -> Best:
        if stored is None:
            raise TuningError(
                "the best schedules for the range did not pass their check at all sizes"
            )
        return stored

    def _fastest_cover(self, left_s: float, stored: Best | None) -> Schedule:
        """Times the candidates over the range if there is time for that, and joins the fastest."""
        winners = {part: lookup(task, self._results).schedule for part, task in self._tasks.items()}
        single = [(part.dim, winners[part]) for part in self._parts if part.dim.most == 1]
        candidates = self._candidates(winners, left_s > _RUNNERS_UP_FROM_S, stored)
        runs = self._timed_runs(candidates, left_s) if left_s > 0 and len(candidates) > 1 else []
        if not runs and stored and stored.schedule.pieces and not stored.is_stale and left_s > 0:
            return stored.schedule
        if not runs:
            last = self._parts[-1]
            whole = carried_over(self._task, self._tasks[last], winners[last])
            whole = whole or lookup(self._task, None).schedule
            return with_pieces(self._task, whole, [(p.dim, winners[p]) for p in self._parts[:-1]])
        pieces = [(self._dim._replace(most=max(end, 2)), schedule) for end, schedule in runs[:-1]]
        return with_pieces(self._task, runs[-1][1], single + pieces)

    def _candidates(
        self, winners: dict[Part, Schedule], has_runners_up: bool, stored: Best | None
    ) -> dict[Schedule, Dim]:
        """Gives schedules for the whole range, each with the sizes that it was found for."""
        found: dict[Schedule | None, Dim] = {}
        for part, task in self._tasks.items():
            trials = leaders(self._results.trials(task)) if has_runners_up else []
            for schedule in (
                (winners[part], *(t.schedule for t in trials)) if part.dim.most > 1 else ()
            ):
                found.setdefault(carried_over(self._task, task, schedule), part.dim)
        if stored and not stored.is_stale:
            for schedule in (
                stored.schedule,
                *(piece.schedule for piece in stored.schedule.pieces),
            ):
                found.setdefault(carried_over(self._task, self._task, schedule), self._dim)
        return {schedule: dim for schedule, dim in found.items() if schedule}

    def _timed_runs(
        self, candidates: dict[Schedule, Dim], left_s: float
    ) -> list[tuple[int, Schedule]]:
        """Gives the best runs of sizes among candidates that share their weights, or none if time ran out."""
        workload, dim = self._task.workload, self._dim._replace(least=max(self._dim.least, 2))
        stop_s = _RACE_S + reference_estimate_s(workload.program) / 4
        count = int(min(max(left_s / 2 / stop_s, _FEWEST_SIZES), _MOST_SIZES))
        sizes = cover.timed_sizes(dim, count)
        others = {own.name: self._typical(own) for own in workload.program.sizing.dims}
        stops: list[Stop] = []
        for size in sizes:
            point = workload.program.sizing.nearest(others | {dim.name: size})
            near = [
                s
                for s, own in candidates.items()
                if own.least / _REACH <= size <= own.most * _REACH
            ]
            stops.append((point or workload.program.sizing.largest, near))
        timed = self._measurer.sweep(stops, _RACE_S, time.monotonic() + 2 * left_s)
        if len(timed) < len(stops):
            return []
        groups: dict[Hashable, set[Schedule]] = defaultdict(set)
        for schedule in candidates.keys() - self._wrong(timed):
            groups[weights_form(self._task.plan(schedule))].add(schedule)
        weights = cover.weights_of(sizes, expected_values(workload, dim))
        covers = (
            cover.best_cover(sizes, weights, [_seconds_of(group, at) for at in timed])
            for group in groups.values()
        )
        return min(covers, key=lambda found: found[0], default=(0, []))[1]

    def _typical(self, dim: Dim) -> int:
        return typical_value(dim, expected_values(self._task.workload, dim))

    def _checked(self, schedule: Schedule) -> Best | None:
        """Checks a cover wherever its code changes course, and times it at the largest sizes."""
        program, deadline = self._task.workload.program, time.monotonic() + _LAST_CHECK_S
        stops: list[Stop] = [
            (at, [schedule]) for at in edge_points(program, self._task.plan(schedule))
        ]
        rounds = self._measurer.race([schedule], _RACE_S, deadline).get(schedule)
        checked = self._measurer.sweep(stops, 0, deadline) if rounds else []
        if not rounds or len(checked) < len(stops) or self._wrong(checked):
            return None
        return Best(schedule, statistics.median_low(rounds))

    def _wrong(self, results: Sequence[Latencies]) -> set[Schedule]:
        """Gives the schedules that failed at some size, and reports each as a bug."""
        faults = {s: fault for at in results for s, fault in at.items() if isinstance(fault, str)}
        for schedule, fault in faults.items():
            reproducer = Answer(self._task, schedule, "predicted").export("json")
            logger.error(
                "A legal schedule failed and was rejected: %s. This is a bug in Tilewright; please "
                "report it with this reproducer: %s", fault, " ".join(reproducer.split()),
            )  # fmt: skip
        return set(faults)


def _seconds_of(schedules: set[Schedule], latencies: Latencies) -> dict[Schedule, float]:
    return {s: float(seconds) for s, seconds in latencies.items() if s in schedules}


def _ending(outcomes: Sequence[Outcome], is_all: bool) -> Ending:
    """Says why a run ended. It has reached a plateau only if every part has."""
    last = outcomes[-1].ending
    is_done = is_all and all(outcome.ending in ("plateau", "exhausted") for outcome in outcomes)
    return last if is_done or last in ("stopped", "interrupted") else "budget"


def driver_for(task: Task) -> type[Driver] | type[RangeDriver]:
    """Gives the class that tunes a task."""
    if task.workload.program.is_loops:
        from tuner.loops.driver import LoopDriver  # only loops need isl

        return LoopDriver
    is_ranged = any(dim.least < dim.most for dim in task.workload.program.sizing.dims)
    return RangeDriver if is_ranged else Driver
