"""The trials of one task, and what the search has been told about them."""

import math
from collections.abc import Sequence

from search_space.space import ScheduleSpace
from tensor_ir.disturbance import best_first, is_disturbed
from tensor_ir.schedule import Schedule
from tensor_ir.trial import Status, Trial
from tuner.search import Search

_RESUMED_TRIALS = 400  # the fastest so many stored trials teach the model; fewer in a costly space
_RANKED_DISTURBED = 60  # only the latest so many disturbed trials compete for a second chance
# A run that has no result gives up after so many trials, or so many that timed out.
_HOPELESS_FAILURES = 16
_HOPELESS_TIMEOUTS = 2
_HARMLESS = (Status.OK, Status.DUPLICATE, Status.REJECTED)


class History:
    """A history holds a task's trials across the runs of one driver, and tells the search of each."""

    def __init__(self, space: ScheduleSpace, search: Search[Schedule], stored: list[Trial]) -> None:
        self.space, self.search = space, search
        self.earlier = stored  # the trials from before the current run
        self.current: list[Trial] = []
        self.best_s = math.inf  # the least latency that the search has been told
        self.predicted_s: dict[Schedule, float] = {}  # by the model, when each was chosen
        self._had_second_chance: set[Schedule] = set()
        self._resume()

    @property
    def has_result(self) -> bool:
        return self.best_s < math.inf

    @property
    def failures(self) -> int:
        """The number of this run's trials that went wrong."""
        return sum(trial.status not in _HARMLESS for trial in self.current)

    @property
    def is_hopeless(self) -> bool:
        """Whether so much has failed, and nothing worked, that the run should give up."""
        if self.has_result:
            return False
        timeouts = sum(trial.status is Status.TIMEOUT for trial in self.current)
        return len(self.current) >= _HOPELESS_FAILURES or timeouts >= _HOPELESS_TIMEOUTS

    def begin_run(self) -> None:
        self.earlier, self.current = self.earlier + self.current, []

    def turn_to(self, space: ScheduleSpace, search: Search[Schedule]) -> None:
        """Goes on with another space and its search, which is told all that has been measured."""
        self.space, self.search = space, search
        self._resume()
        for trial in self.current:
            self._tell_search(trial)

    def add_predictions(self, batch: Sequence[Schedule]) -> None:
        """Keeps what the model expects of these schedules, before it learns their results."""
        self.predicted_s.update(zip(batch, self.search.predict_s(batch), strict=True))

    def add(self, trial: Trial) -> None:
        self.current.append(trial)
        self._tell_search(trial)

    def second_chances(self, count: int) -> list[Schedule]:
        """Gives the most promising schedules whose only timing was disturbed. Each is given once."""
        if count <= 0:
            return []
        disturbed = [
            trial.schedule
            for trial in self.earlier + self.current
            if is_disturbed(trial.latency_s) and trial.schedule not in self._had_second_chance
        ]
        disturbed = list(filter(self.space.holds, disturbed[-_RANKED_DISTURBED:]))
        if not disturbed:
            return []
        expected_s = dict(zip(disturbed, self.search.predict_s(disturbed), strict=True))
        expected_s |= self.predicted_s  # those were made before the model learned bad figures
        chosen = sorted(disturbed, key=expected_s.__getitem__)[:count]
        self._had_second_chance.update(chosen)
        return chosen

    def _resume(self) -> None:
        """Teaches the search the fastest stored trials, and keeps it from repeating the others.

        A disturbed timing, or a schedule that is no longer in the space, teaches it nothing.
        """
        ranked = sorted(self.earlier, key=lambda trial: best_first(trial.latency_s))
        for rank, trial in enumerate(ranked):
            is_wanted = rank < _RESUMED_TRIALS / self.space.effort
            if is_wanted and not is_disturbed(trial.latency_s) and self.space.holds(trial.schedule):
                self._tell_search(trial)
            else:
                self.search.skip(trial.schedule)
        self.search.resume()

    def _tell_search(self, trial: Trial) -> None:
        if trial.status is Status.DUPLICATE:
            self.search.skip(trial.schedule)
        else:
            self.search.tell(trial.schedule, trial.latency_s)
        self.best_s = min(self.best_s, trial.latency_s or math.inf)
