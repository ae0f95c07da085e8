"""A tuning run for a loop nest. It differs from one for a tensor program in three ways.

- It starts with the untransformed function under Numba, which is the reference and the first candidate.
  That can take far longer than the budget, so only a share of the budget is charged for it.
- If it is within reach, Numba's parallel kernel is a candidate too.
- On some data, such as a matrix that is nearly singular, any change in rounding changes the result. If
  every candidate fails its check, the run turns to exact schedules.
"""

import math
import time
from dataclasses import replace
from typing import Any

from cost_model.model import CostModel
from db.results import Note
from measure.breakdown import doing
from tensor_ir.schedule import Schedule
from tensor_ir.trial import Status, Trial
from tuner.driver import Driver
from tuner.loops.choosing import Chooser
from tuner.outcome import Ending
from tuner.pacing import Effort
from tuner.search import Search

_CLIMB_EFFORT_PER_SECOND, _LEAST_CLIMB_EFFORT, _MOST_CLIMB_EFFORT = 60, 60, 1200
_SUGGESTED = 12
_CHARGED_SHARE = 0.3  # of the budget, the most that is charged for starting and for the reference
_LEAST_RESULTS = 8  # from which on the model learns; a run may have few more
# Numba's parallel kernel takes seconds to compile. It is not tried if its serial one is more than so many
# times slower than our best, for each thread.
_NUMBA_REACH = 1.5
_NUMBA_AT_SHARE = 0.45  # of the budget
_REJECTIONS_BEFORE_EXACT = 2
_FIRST_ATTEMPTS = 4


class LoopDriver(Driver):
    """A driver for a workload of plain loops."""

    def _new_space(self) -> Any:
        self._chooser = Chooser(
            self._task, self._results, _needs_exact(self._results.trials(self._task))
        )
        return self._chooser.space

    def _new_search(self, seed: int) -> Search[Schedule]:
        self._seed, self._has_climbed, model = seed, False, CostModel(seed)
        model.least_results = _LEAST_RESULTS
        return Search(
            self._chooser.space,
            self._chooser.features,
            seed,
            model,
            patience=self._measurer.patience,
        )

    def _run_batches(self) -> Ending:
        pacing = self._pacing
        with self._turn() as is_ours:
            if not is_ours:
                return "stopped"
            self._measurer.start()
            self._climb()  # while the runner computes the reference
            self._try_numba("serial")
            pacing.postpone(max(0, pacing.elapsed_s - _CHARGED_SHARE * pacing.budget_s))
            self._find_first_result()
        return super()._run_batches()

    @doing("search")
    def _climb(self) -> None:
        """Puts the best schedules by the estimate into a new search's pool."""
        if self._has_climbed:
            return
        effort = min(
            _MOST_CLIMB_EFFORT,
            _LEAST_CLIMB_EFFORT + _CLIMB_EFFORT_PER_SECOND * self._pacing.budget_s,
        )
        starts, self._has_climbed = list(self._chooser.neighbours()), True
        with self._pacing.searching(Effort(0, effort)):
            climbed = self._chooser.climbed(int(effort), self._seed, starts)
        self._search.suggest(starts + climbed[:_SUGGESTED])
        tried = {trial.schedule for trial in self._history.earlier}
        self._plain = [
            s for s in starts[:1] + self._chooser.plain_rivals(climbed[0]) if s not in tried
        ]

    def _find_first_result(self) -> None:
        """Tries candidates until one passes, or the pacing would plan for calls as slow as Numba's."""
        history = self._history
        for attempt in range(_FIRST_ATTEMPTS):
            has_passed = any(
                _is_own(trial) and trial.latency_s for trial in history.earlier + history.current
            )
            is_spent = attempt and self._pacing.share_used(len(history.current)) >= 1
            if (
                has_passed
                or is_spent
                or not (batch := self._search.ask(1, 0) or self._search.ask(1, _SUGGESTED))
            ):
                return
            history.add_predictions(batch)
            with self._pacing.measuring(1):
                self._measure(batch)

    def _try_numba(self, kind: str) -> None:
        """Measures one of Numba's kernels, however long that takes, unless that has been done."""
        schedule = self._chooser.space.as_written(kind)
        if self._numba_trial(kind) is None:
            self._history.add_predictions([schedule])
            self._measure_until([schedule], math.inf, math.inf)
        elif kind == "serial":
            self._measurer.await_reference()

    def _numba_trial(self, kind: str) -> Trial | None:
        trials = self._history.earlier + self._history.current
        return next(
            (t for t in trials if t.schedule.loops and t.schedule.loops.numba == kind), None
        )

    def _measure(self, batch: list[Schedule]) -> None:
        """Lets a call that has begun finish, since a new runner would have to compute the reference again."""
        history = self._history
        deadline = max(self._pacing.last_moment, time.monotonic() + _NUMBA_REACH * history.best_s)
        self._measure_until(
            batch, deadline, self._pacing.search_end(history.best_s) if len(batch) > 1 else math.inf
        )
        if not self._chooser.space.is_exact and _needs_exact(history.earlier + history.current):
            self._space = self._new_space()
            self._search = self._new_search(self._seed)
            history.turn_to(self._space, self._search)
            self._climb()

    def _choose(self, count: int) -> list[Schedule]:
        serial, is_due = (
            self._numba_trial("serial"),
            self._pacing.share_used(len(self._history.current)),
        )
        if (
            serial
            and serial.latency_s
            and is_due > _NUMBA_AT_SHARE
            and not self._chooser.space.is_exact
        ):
            is_near = (
                serial.latency_s < _NUMBA_REACH * self._task.target.threads * self._history.best_s
            )
            if is_near and "numba.prange" in "".join(self._task.workload.lines):
                self._try_numba("parallel")
        plain, self._plain = self._plain, []
        for schedule in (plain := [s for s in plain if s not in self._history.predicted_s][:count]):
            self._search.skip(schedule)
        self._history.add_predictions(plain)
        return plain or super()._choose(count)

    def _judged(self, trial: Trial) -> Trial:
        """A result that differs is no bug if the schedule was free to round differently."""
        loops = trial.schedule.loops
        is_free = loops and (loops.numba or not loops.is_exact) and "under Numba" in trial.detail
        return (
            replace(trial, status=Status.REJECTED)
            if trial.status is Status.WRONG and is_free
            else trial
        )

    def _note(self, schedule: Schedule) -> Note:
        """Gives no features, since the stored model is one of tensor programs."""
        return Note(predicted_s=self._history.predicted_s[schedule])

    def _update_roofline(self, deadline: float) -> None:
        """Does nothing, since a loop nest is not placed on the roofline."""

    def _peak_share(self) -> float | None:
        return None


def _is_own(trial: Trial) -> bool:
    return bool(trial.schedule.loops and not trial.schedule.loops.numba)


def _needs_exact(trials: list[Trial]) -> bool:
    """Tells whether the candidates that may round differently have all failed their check."""
    statuses = [
        t.status
        for t in trials
        if _is_own(t) and t.schedule.loops and not t.schedule.loops.is_exact
    ]
    return statuses.count(Status.REJECTED) >= _REJECTIONS_BEFORE_EXACT and Status.OK not in statuses
