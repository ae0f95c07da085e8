"""How one tuning run spends its time.

`Pacing` makes every decision of a run that depends on the clock. It does no I/O and reads only
the clock that it is given, so a test can play a whole run in no time. A run of 10 seconds is laid
out like this, and waiting for the machine moves all of it back:

    0               7.0         8.8            10.0                12.5
    |-- evolution ---|- descent -|--- finals ---|---- overshoot ----|
    start                   `search_end`       end             `last_moment`
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tuner.budget import GRACE_S, Budget

Clock = Callable[[], float]

# The size of a batch. Other jobs get the machine only between two batches.
_BATCH_TRIALS_PER_WORKER = 18
_BATCH_S = 1.3
# The first batch is chosen before the time of a trial is known.
_FIRST_BATCH_TRIALS = 9
_FIRST_BATCH_TRIALS_PER_SECOND = 3  # of the budget, if that gives fewer
_FIRST_BATCH_TRIALS_PER_WORKER = 2  # at least
# A budget in trials is split into several batches, so that even a short run learns from itself.
_LEAST_BATCHES = 4
_UNSPLIT_TRIALS = 6  # a batch this small is not split further

# The search's effort is the number of candidates that it considers to choose one batch.
_EFFORT_PER_TRIAL = 8
_LEAST_EFFORT = 60  # unless time is short
_LEAST_EFFORT_PER_TRIAL = 2  # even if time is short
_WORKERS_AT_FULL_EFFORT = 2
_SEARCH_SHARE = 0.4  # of the time that a batch takes to measure, the most to spend on choosing it
# Ranking pays most at the start, so the first batch gets as much effort as the budget allows.
_FIRST_EFFORT = 30
_FIRST_EFFORT_PER_SECOND = 20
_MAX_FIRST_EFFORT = 400
_FIRST_EARLY_EFFORT = 100
_DESCENT_FROM = 0.7  # of the budget

# The finals.
_FINALS_SHARE = 0.12  # of the budget's seconds
_MAX_FINALS_S = 6.0
_FINALS_BASE_S = 0.05  # with the next, the most that the finals of a run with few trials get
_FINALS_S_PER_TRIAL = 0.025
_LEAST_FINAL_CALLS = 2.5  # the time that even the shortest race takes, in calls of each finalist
_CALLS_PER_FINALIST = 12  # the finals take only as many finalists as can be called so often
_DEADLINE_CALLS_PER_FINALIST = 8  # finals that have begun may take so long, whatever the budget
_SLOW_CALL_S = 0.25  # one call this long is a fair timing by itself
_RETAKE_S = 0.25  # for running a disturbed race again
_NUMPY_S = 0.5  # for timing the winner beside NumPy

# A run that has been told to end.
_HASTY_FINALS_S = 0.2
HASTY_WAIT_S = 1.0  # it waits so long for the machine, and then does without the lock
_WIND_UP_S = 7.0  # after an interrupt; container runtimes kill ten seconds after their SIGTERM


@dataclass
class Costs:
    """What the last batch cost, or zero before the first. It carries over to a driver's next run."""

    trial_s: float = 0.0  # to compile, check and time one candidate
    candidate_s: float = 0.0  # for the search to consider one candidate


class Remaining(NamedTuple):
    """What is left of the budget for further batches. A limit that was not set is infinite."""

    trials: float
    seconds: float


class Effort(NamedTuple):
    """How many candidates the search may consider for one batch, which it chooses in two parts."""

    early: float  # for the part that compiles while the search goes on
    main: float  # for the rest


class Pacing:
    """The deadlines of one run, and the decisions that follow from them.

    Moments are readings of `clock`. In the methods, `best_s` is the best latency so far, which is
    infinite until there is a result, and `call_s` is the time of one call of a finalist.
    """

    def __init__(
        self,
        budget: Budget,
        started: float,
        clock: Clock,
        *,
        allowance_s: float = 0,
        compare_numpy: bool = False,
        costs: Costs | None = None,
    ) -> None:
        """`allowance_s` lets the run take longer for a first result than its budget would."""
        self._budget, self._clock, self._compare_numpy = budget, clock, compare_numpy
        self._costs = costs or Costs()
        self._seconds = budget.seconds or math.inf
        self._started = started
        self._end = started + self._seconds
        self.last_moment = started + max(budget.allowance_s, allowance_s)
        self.finals_s = min(_FINALS_SHARE * self._seconds, _MAX_FINALS_S)

    @property
    def budget_s(self) -> float:
        """The seconds of the budget, which are infinite if it is in trials alone."""
        return self._seconds

    @property
    def elapsed_s(self) -> float:
        """The time charged to the budget so far, which leaves out waiting for the machine."""
        return self._clock() - self._started

    @property
    def remaining_s(self) -> float | None:
        """The seconds that the budget has left, or None if it is in trials alone."""
        return max(0, self._end - self._clock()) if self._budget.seconds else None

    def share_used(self, trials: int) -> float:
        """Gives the share of the budget that is spent after so many trials, from 0 to 1."""
        return min(1, self._budget.used(self.elapsed_s, trials))

    def has_passed(self, moment: float) -> bool:
        return self._clock() >= moment

    def postpone(self, waited_s: float) -> None:
        """Moves every deadline back by time that was spent waiting for the machine."""
        self._started += waited_s
        self._end += waited_s
        self.last_moment += waited_s

    # The search.

    def search_end(self, best_s: float) -> float:
        """Gives the moment after which no trial starts, so that the finals have their time.

        For a slow kernel that is earlier, since the finals must call it a few times.
        """
        reserved_s = self.finals_s
        if best_s < math.inf:
            reserved_s = max(reserved_s, _LEAST_FINAL_CALLS * best_s)
        numpy_s = self.numpy_s if self._compare_numpy else 0
        return self._end - reserved_s - numpy_s

    def batch_deadline(self, best_s: float) -> float:
        """Gives the moment at which a trial that is still running is given up.

        It may use half of the finals' time. A run with no result yet may go on to its last moment.
        """
        if best_s == math.inf:
            return self.last_moment
        return self.search_end(best_s) + self.finals_s / 2

    def remaining(self, best_s: float, trials: int, outstanding: int = 0) -> Remaining | None:
        """Gives what is left for the next batch, or None if not even one more trial fits.

        `trials` are finished, and `outstanding` ones have been handed out and still need their time.
        """
        end = self.search_end(best_s) if best_s < math.inf else self.last_moment
        left = Remaining(
            trials=(self._budget.trials or math.inf) - trials - outstanding,
            seconds=end - self._clock() - outstanding * self._costs.trial_s,
        )
        if left.trials < 1 or left.seconds <= self._costs.trial_s:
            return None
        return left

    def batch_size(self, left: Remaining, workers: int = 1) -> int:
        """Gives the number of candidates to measure next."""
        if self._costs.trial_s:
            fitting = int(min(_BATCH_S, left.seconds) / self._costs.trial_s)
            count = max(1, min(_BATCH_TRIALS_PER_WORKER * workers, fitting))
        else:
            wanted = int(min(_FIRST_BATCH_TRIALS, _FIRST_BATCH_TRIALS_PER_SECOND * self._seconds))
            count = max(_FIRST_BATCH_TRIALS_PER_WORKER * workers, wanted)
        if self._budget.trials:
            count = min(count, max(_UNSPLIT_TRIALS, workers, self._budget.trials // _LEAST_BATCHES))
        return int(min(count, left.trials))

    def first_effort(self, candidate_cost: float = 1) -> Effort:
        """Gives the search's effort for its very first batch.

        `candidate_cost` tells how many times dearer a candidate of this space is to consider than
        one of a simple workload.
        """
        main = min(_MAX_FIRST_EFFORT, _FIRST_EFFORT + _FIRST_EFFORT_PER_SECOND * self._seconds)
        return Effort(_FIRST_EARLY_EFFORT / candidate_cost, main / candidate_cost)

    def effort(self, count: int, workers: int = 1, candidate_cost: float = 1) -> Effort:
        """Gives the search's effort for a later batch of `count` candidates.

        The early part needs none, since it comes from candidates that were considered before. Under
        a budget in trials alone, the effort does not depend on the clock.
        """
        # One process searches for all the workers, so with many it considers fewer for each trial.
        dilution = math.sqrt(max(1, workers / _WORKERS_AT_FULL_EFFORT))
        main = max(_LEAST_EFFORT, _EFFORT_PER_TRIAL * count / dilution) / math.sqrt(candidate_cost)
        if self._budget.seconds:
            affordable = _SEARCH_SHARE * count * self._costs.trial_s / self._costs.candidate_s
            main = min(main, max(affordable, _LEAST_EFFORT_PER_TRIAL * count))
        return Effort(0, main)

    def should_descend(self, trials: int) -> bool:
        """Tells whether so much of the budget is spent that the best one's neighbours are next."""
        return self.share_used(trials) > _DESCENT_FROM

    @contextmanager
    def searching(self, effort: Effort) -> Iterator[None]:
        """Times a block that spends this effort, to learn what considering a candidate costs."""
        began = self._clock()
        yield
        self._costs.candidate_s = (self._clock() - began) / (effort.main + effort.early)

    @contextmanager
    def measuring(self, count: int) -> Iterator[None]:
        """Times a block that measures so many candidates, to learn what a trial costs."""
        began = self._clock()
        yield
        self._costs.trial_s = (self._clock() - began) / count

    # The finals.

    def hurry(self) -> None:
        """Cuts the finals short, for a run that was told to stop or could not get the machine."""
        self.finals_s = min(self.finals_s, _HASTY_FINALS_S)

    def wind_up(self) -> None:
        """Gives an interrupted run a few seconds from now to store a winner, whatever its budget."""
        self.finals_s = _HASTY_FINALS_S
        self.last_moment = self._clock() + _WIND_UP_S

    def fit_finals_to(self, trials: int) -> None:
        """Shortens the finals of a run that made only so many trials."""
        self.finals_s = min(self.finals_s, _FINALS_BASE_S + _FINALS_S_PER_TRIAL * trials)

    def affordable_finalists(self, call_s: float) -> int:
        """Gives the number of finalists that the finals have time for, which is at least one."""
        return max(1, int(self.finals_s / (_CALLS_PER_FINALIST * call_s)))

    def should_skip_finals(self, call_s: float) -> bool:
        """Tells whether a kernel is too slow to be raced in time, and so slow that it needs no race."""
        is_late = self._clock() + _LEAST_FINAL_CALLS * call_s > self.last_moment
        return is_late and call_s > _SLOW_CALL_S

    def finals_deadline(self, finalists: int, call_s: float) -> float:
        """Gives the moment at which finals that begin now are given up.

        That may be past the last moment, so that the finalists and the stored best can be timed.
        """
        calls = _DEADLINE_CALLS_PER_FINALIST * (finalists + 1)
        return max(self.last_moment, self._clock() + GRACE_S + calls * call_s)

    def retake_s(self, round_s: float) -> float | None:
        """Gives the time for running a disturbed race again, or None if it is too late for that.

        `round_s` is the time that one call of every finalist takes.
        """
        if self._clock() + _RETAKE_S + _LEAST_FINAL_CALLS * round_s > self.last_moment:
            return None
        return min(self.finals_s, _RETAKE_S)

    @property
    def numpy_s(self) -> float:
        """The time for comparing the winner with NumPy."""
        return min(_NUMPY_S, self.finals_s)
