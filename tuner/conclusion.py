"""The end of a run: its finalists race the stored best, and the winner is stored.

The search's figures are quick ones, and the least of many is biased low. So the latency that is
published comes from fresh races. `tuner.finals` judges those, and `Pacing` gives them their time.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from db.results import Best, Results
from measure.breakdown import doing
from measure.measuring import Measuring
from tensor_ir.disturbance import Disturbed
from tensor_ir.errors import TuningError
from tensor_ir.schedule import Schedule
from tensor_ir.task import Task
from tensor_ir.trial import Comparison, leaders
from tuner import finals
from tuner.history import History
from tuner.pacing import HASTY_WAIT_S, Pacing
from tuner.shortfall import budget_needed, failures_of

FINALISTS = 10  # at most so many of the search's leaders enter the first race
SHORTLIST = 3  # of those, so many go on to the second
_SECOND_CHANCES = 3  # at most so many schedules with a disturbed timing join the first race
_RETAKES = 2  # a disturbed race is run again at most so often


class StoppedError(Exception):
    """A run was told to stop before it had any result."""


@dataclass(frozen=True)
class Conclusion:
    """A conclusion turns the trials of one run into the task's stored best."""

    task: Task
    results: Results
    measurer: Measuring
    history: History
    pacing: Pacing
    # Waits for the machine for at most so many seconds, and yields whether it became ours.
    take_turn: Callable[[float | None], AbstractContextManager[bool]]
    on_finals: Callable[[], object]  # is called as the races begin

    @doing("finals")
    def run_finals(
        self, most_finalists: int, *, compare_numpy: bool = False, is_hasty: bool = False
    ) -> tuple[Best, Comparison | None]:
        """Gives the stored best after the finals, and how it compares with NumPy if that was timed.

        A hasty run has been told to end, and waits only a moment for the machine.
        """
        stored = self.results.best(self.task)
        self.pacing.fit_finals_to(len(self.history.current))
        call_s = self._least_latency_s(stored)
        finalists = self._finalists(most_finalists, call_s)
        if not finalists and not stored:
            raise StoppedError if is_hasty else TuningError(self._why_no_result())
        if self.pacing.should_skip_finals(call_s) and (best := self.store_leader(is_fair=True)):
            return best, None
        if is_hasty and not self.history.current and stored:
            return stored, None
        with self.take_turn(HASTY_WAIT_S if is_hasty else None) as is_ours:
            if not is_ours:
                self.pacing.hurry()
            self.on_finals()
            deadline = self.pacing.finals_deadline(len(finalists), call_s)
            rounds = self._race(finalists, deadline)
            if not rounds:
                return self._best_without_race(stored, deadline), None
            best = self._store_winner(rounds)
            if compare_numpy and best.schedule in rounds:
                return best, self.measurer.beside_numpy(
                    best.schedule, self.pacing.numpy_s, self.pacing.last_moment
                )
        return best, None

    def store_leader(self, is_fair: bool = False) -> Best | None:
        """Gives the stored best. If there is no fresh one, the fastest trial becomes it without a race.

        The least of many quick figures is biased, so it is marked as disturbed unless it `is_fair`.
        """
        stored = self.results.best(self.task)
        if stored and not stored.is_stale:
            return stored
        for leader in leaders(self.results.trials(self.task)):
            if leader.latency_s and self.history.space.holds(leader.schedule):
                latency_s = leader.latency_s if is_fair else Disturbed(leader.latency_s)
                return self.results.publish(self.task, Best(leader.schedule, latency_s), stored)
        return None

    def _least_latency_s(self, stored: Best | None) -> float:
        known = [trial.latency_s for trial in leaders(self.history.earlier + self.history.current)]
        if stored:
            known.append(stored.latency_s)
        return min(filter(None, known), default=math.inf)

    def _finalists(self, most: int, call_s: float) -> list[Schedule]:
        """Gives the search's leaders, and then schedules with a disturbed timing if there is time."""
        affordable = self.pacing.affordable_finalists(call_s)
        chosen = self.history.search.finalists(min(most, affordable))
        return chosen + self.history.second_chances(min(_SECOND_CHANCES, affordable - len(chosen)))

    def _race(self, finalists: list[Schedule], deadline: float) -> dict[Schedule, list[float]]:
        """Races the finalists and the stored best, and gives the rounds of the last race that ended.

        If there are many finalists, a first race cuts them down to a shortlist for a second.
        """
        stored = self.results.best(self.task)  # it may have changed while we waited for the machine
        incumbent = stored.schedule if stored else None
        races = 2 if len(finalists) > SHORTLIST else 1
        rounds: dict[Schedule, list[float]] = {}
        for _ in range(races):
            if incumbent:
                finalists = [*finalists, incumbent]
            finalists = list(dict.fromkeys(finalists))
            rounds = self.measurer.race(finalists, self.pacing.finals_s / races, deadline) or rounds
            finalists = finals.ranking(rounds)[:SHORTLIST] or finalists
        return self._retaken(rounds, incumbent)

    def _retaken(
        self, rounds: dict[Schedule, list[float]], incumbent: Schedule | None
    ) -> dict[Schedule, list[float]]:
        """Runs a disturbed race again, while there is time, and gives the latest rounds."""
        for _ in range(_RETAKES):
            if not rounds or finals.is_clean(rounds, incumbent):
                break
            seconds = self.pacing.retake_s(sum(max(latencies) for latencies in rounds.values()))
            if seconds is None:
                break
            rounds = self.measurer.race(list(rounds), seconds, self.pacing.last_moment) or rounds
        return rounds

    def _store_winner(self, rounds: dict[Schedule, list[float]]) -> Best:
        stored = self.results.best(self.task)
        if successor := finals.successor(rounds, stored):
            stored = self.results.publish(self.task, successor, stored)
        assert stored is not None
        return stored

    def _best_without_race(self, stored: Best | None, deadline: float) -> Best:
        """Gives the best after finals with no result. A leader counts only if time was the cause."""
        if self.pacing.has_passed(deadline) and (leader := self.store_leader()):
            return leader
        if stored:
            return stored
        raise TuningError("the fastest candidates failed when they were timed again")

    def _why_no_result(self) -> str:
        history = self.history
        if history.current:
            return failures_of(history.current)
        likely = next(iter(history.predicted_s), None) or history.space.seeds()[0]
        return budget_needed(
            self.task.workload.program,
            self.pacing.elapsed_s,
            history.search.predict_s([likely])[0],
            history.space.plan(likely).scratch_bytes,
        )
