"""One tuning run. The driver owns the budget, the measurer and the store; the search only advises."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cost_model.features import FEATURE_LAYOUT
from db.results import Best, Note, Results
from measure.breakdown import added, doing, recording
from measure.measuring import Measuring
from tensor_ir.disturbance import Disturbed, best_first, is_disturbed
from tensor_ir.errors import TuningError
from tensor_ir.schedule import Schedule
from tensor_ir.task import Task
from tensor_ir.trial import Comparison, Roofline, Status, Trial, leaders
from tuner import finals
from tuner.answer import Answer
from tuner.budget import GRACE_S, Budget
from tuner.exemplars import exemplars
from tuner.nearest import adapted_winners
from tuner.outcome import Ending, Outcome, Progress
from tuner.search import Search
from tuner.shortfall import budget_needed, failures_of
from tuner.spaces import schedule_search, space_for
from tuner.training.refreshing import current_prior
from tuner.turns import Turns

logger = logging.getLogger("tilewright")

_BATCH, _BATCH_S = 18, 1.3  # for each worker: at most so many trials, and about so long, in a turn
_QUICK_EFFORT, _FIRST_EFFORT, _EFFORT_PER_TRIAL = 100, 400, 8  # candidates considered
_SEARCH_SHARE = 0.4  # of the time that a batch takes to measure, the most to spend on choosing it
_FINALISTS, _SHORTLIST, _FINAL_CALLS = 10, 3, 2.5
_FINALS_SHARE, _MAX_FINALS_S, _HASTY_FINALS_S = 0.16, 6.0, 0.2
_DESCENT_FROM = 0.7  # of the budget
_NUMPY_S = 0.5
_HOPELESS_FAILURES, _HOPELESS_TIMEOUTS = 16, 2
_HARMLESS = (Status.OK, Status.DUPLICATE, Status.REJECTED)
_RESUMED_TRIALS = 400  # the fastest so many earlier trials teach the model
_DOUBTED, _SECOND_CHANCES = 60, 3  # disturbed trials that the model ranks, and that join the finals
_RETAKES, _RETAKE_S = 2, 0.25  # of a disturbed final: how often at most, and for how long
_HASTY_WAIT_S = 1.0  # for the machine, by a run that has been told to end; then it does without
_WIND_UP_S = 7.0  # after an interrupt; container runtimes kill ten seconds after their SIGTERM
_SLOW_CALL_S = 0.25  # one call this long is a fair timing by itself


class StoppedError(Exception):
    """A run was told to stop before it had any result."""


class Driver:
    """It may run several times, and then goes on with the same search."""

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
        """`must_stop` is asked between batches, and while waiting for the machine."""
        self._task, self._results, self._measurer = task, results, measurer
        self._progress, self._must_stop, self._turns = progress, must_stop, turns or Turns()
        results.register(task)
        measurer.load(task.workload.program)  # its children load while the model does
        self._space = space_for(task.workload.program, task.target)
        self._search = self._new_search(seed)
        self._trials: list[Trial] = []  # of the current run
        self._earlier = results.trials(task)
        self._predicted_s: dict[Schedule, float] = {}
        self._best_s, self._trial_s, self._peak_tries = math.inf, 0.0, 3
        self._candidate_s = 0.0  # to consider one
        self._roofline: Roofline | None = None
        self._retaken: set[Schedule] = set()
        self._resume()

    def run(
        self, budget: Budget, started: float, allowance_s: float = 0, compare_numpy: bool = False
    ) -> Outcome:
        """Ctrl-C ends the search early; if anything was measured, there is still an outcome.

        `allowance_s` lets it take longer for a first result than the budget itself would. Time
        spent waiting for the machine moves all of its deadlines back.
        """
        self._budget, self._started, self._compare_numpy = budget, started, compare_numpy
        seconds = budget.seconds or math.inf
        self._end = started + seconds
        self._last_moment = started + max(budget.allowance_s, allowance_s)
        self._finals_s = min(_FINALS_SHARE * seconds, _MAX_FINALS_S)
        self._earlier, self._trials = self._earlier + self._trials, []
        self._roofline = self._results.roofline(self._task.target)
        self._measurer.load(self._task.workload.program)
        self._measurer.remember(self._earlier)
        with recording(started) as breakdown:
            ending, best, comparison = self._search_and_conclude()
        self._space.forget()
        statuses = Counter(trial.status for trial in self._trials)
        answer, elapsed_s = Answer.stored(self._task, best), time.monotonic() - started
        return Outcome(
            answer,
            statuses,
            len(self._earlier),
            elapsed_s,
            ending,
            self._roofline,
            comparison,
            added([breakdown]),
        )

    def _search_and_conclude(self) -> tuple[Ending, Best, Comparison | None]:
        try:
            ending = self._explore()
            if self._measurer.outstanding:
                self._measure([])
            if ending == "stopped":
                self._finals_s = min(self._finals_s, _HASTY_FINALS_S)
            return ending, *self._conclude(_FINALISTS, self._compare_numpy, ending == "stopped")
        except (KeyboardInterrupt, SystemExit) as interrupt:
            self._measurer.stop()  # a child may be half-way through a message
            if self._store_leader() is None:
                raise
            self._finals_s, self._last_moment = _HASTY_FINALS_S, time.monotonic() + _WIND_UP_S
            best, _ = self._conclude(_SHORTLIST, False, is_hasty=True)
            if isinstance(interrupt, SystemExit):  # from the caller's own signal handler
                raise
            return "interrupted", best, None

    def _store_leader(self, is_fair: bool = False) -> Best | None:
        """Gives the stored best. If there is none, the fastest trial becomes it without a final.

        The least of many quick figures is biased, so it is marked unless it `is_fair`.
        """
        stored = self._results.best(self._task)
        if stored and not stored.is_stale:
            return stored
        for leader in leaders(self._results.trials(self._task)):
            if leader.latency_s and self._space.holds(leader.schedule):
                latency_s = leader.latency_s if is_fair else Disturbed(leader.latency_s)
                return self._results.publish(self._task, Best(leader.schedule, latency_s), stored)
        return None

    def _new_search(self, seed: int) -> Search[Schedule]:
        """It starts from what a lookup would choose from."""
        prior = current_prior(self._results.learning, self._task.target.kind)
        starts = list(adapted_winners(self._task, self._space, self._results))
        starts = starts or exemplars(self._task.workload.program, self._task.target, self._space)
        return schedule_search(self._space, prior, seed, starts)

    def _resume(self) -> None:
        """Disturbed timings of earlier runs teach the search nothing."""
        ranked = sorted(self._earlier, key=lambda trial: best_first(trial.latency_s))
        for rank, trial in enumerate(ranked):
            is_wanted = rank < _RESUMED_TRIALS / self._space.effort
            if (
                is_wanted
                and not is_disturbed(trial.latency_s)
                and self._space.holds(trial.schedule)
            ):
                self._tell(trial)
            else:
                self._search.skip(trial.schedule)
        self._search.resume()

    def _tell(self, trial: Trial) -> None:
        if trial.status is Status.DUPLICATE:
            self._search.skip(trial.schedule)
        else:
            self._search.tell(trial.schedule, trial.latency_s)
        self._best_s = min(self._best_s, trial.latency_s or math.inf)

    def _explore(self) -> Ending:
        measurer = self._measurer
        while not self._search.has_plateaued:
            has_result, search_end = self._best_s < math.inf, self._search_end()
            asked = len(self._trials) + measurer.outstanding
            trials_left = (self._budget.trials or math.inf) - asked
            seconds_left = (search_end if has_result else self._last_moment) - time.monotonic()
            seconds_left -= measurer.outstanding * self._trial_s
            if trials_left < 1 or seconds_left <= self._trial_s or self._is_hopeless():
                return "budget"
            if has_result and self._must_stop():
                return "stopped"
            with self._machine() as is_ours:
                if not is_ours:
                    return "stopped"
                measurer.start()
                batch = self._ask(int(min(self._batch_size(seconds_left), trials_left)))
                if not batch:
                    return "exhausted"
                measuring = time.monotonic()
                self._measure(batch)
                self._trial_s = (time.monotonic() - measuring) / len(batch)
        return "plateau"

    def _batch_size(self, seconds_left: float) -> int:
        width = self._measurer.width
        if self._trial_s:
            count = max(1, min(_BATCH * width, int(min(_BATCH_S, seconds_left) / self._trial_s)))
        else:
            count = max(2 * width, int(min(_BATCH // 2, 3 * (self._end - self._started))))
        if self._budget.trials:  # so that even a short run learns from its own results
            count = min(count, max(_BATCH // 3, width, self._budget.trials // 4))
        return count

    @doing("search")
    def _ask(self, count: int) -> list[Schedule]:
        # One process searches for all the workers, so with many it considers fewer for each trial.
        effort = max(60, _EFFORT_PER_TRIAL * count / math.sqrt(max(1, self._measurer.width / 2)))
        effort /= math.sqrt(self._space.effort)
        is_first, began = not self._predicted_s, time.monotonic()
        if is_first:  # ranking pays most at the start, as far as the budget allows
            effort = min(_FIRST_EFFORT, 30 + 20 * (self._end - self._started)) / self._space.effort
        elif self._budget.seconds:
            affordable = _SEARCH_SHARE * count * self._trial_s / self._candidate_s
            effort = min(effort, max(affordable, 2 * count))
        finishing = (
            self._budget.used(time.monotonic() - self._started, len(self._trials)) > _DESCENT_FROM
        )
        # The best that are already known compile while the search looks for more.
        ahead = min(count // 2, self._measurer.head_start)
        early = self._search.ask(ahead, int(is_first * _QUICK_EFFORT / self._space.effort))
        self._measurer.begin(early)
        batch = early + self._search.ask(count - len(early), math.ceil(effort), finishing)
        self._candidate_s = (time.monotonic() - began) / (
            effort + is_first * _QUICK_EFFORT / self._space.effort
        )
        self._predicted_s.update(zip(batch, self._search.predict_s(batch), strict=True))
        return batch

    def _search_end(self) -> float:
        """Leaves time for the finals, in which even a slow kernel runs a few times."""
        slowest_s = _FINAL_CALLS * self._best_s if self._best_s < math.inf else 0
        numpy_s = self._compare_numpy * min(_NUMPY_S, self._finals_s)
        return self._end - max(self._finals_s, slowest_s) - numpy_s

    def _measure(self, batch: list[Schedule]) -> None:
        # Only a run that has no result yet may go past the end of the search.
        has_result = self._best_s < math.inf
        deadline = self._search_end() + self._finals_s / 2 if has_result else self._last_moment
        for heat in self._measurer.timing_batches(batch, deadline, self._search_end()):
            self._results.add_trials(self._task, heat, [self._note(t.schedule) for t in heat])
            for trial in heat:
                self._trials.append(trial)
                self._tell(trial)
                if trial.status is Status.WRONG:
                    self._raise_alarm(trial)
                self._report(self._search.phase)
        if self._best_s < math.inf and not self._measurer.outstanding:
            self._update_roofline(deadline)

    def _note(self, schedule: Schedule) -> Note:
        features = self._search.features_of(schedule).to_bytes()
        return Note(features, FEATURE_LAYOUT, self._predicted_s[schedule])

    def _raise_alarm(self, wrong: Trial) -> None:
        reproducer = Answer(self._task, wrong.schedule, "predicted").export("json")
        logger.error(
            "A legal schedule gave a wrong answer and was rejected: %s. This is a bug in "
            "Tilewright; please report it with this reproducer: %s",
            wrong.detail,
            " ".join(reproducer.split()),
        )

    def _update_roofline(self, deadline: float) -> None:
        """A peak that a kernel beats was measured in a slow moment, so it gets a few more tries."""
        old = self._roofline
        if self._peak_tries and (old is None or (self._peak_share() or 0) > 1):
            self._peak_tries -= 1
            with doing("start-up"):
                new = self._measurer.roofline(deadline)
            if new and (old is None or new.float32_flops > old.float32_flops):
                self._roofline = new
                self._results.set_roofline(self._task.target, new)

    def _peak_share(self) -> float | None:
        """Of the operations that the best kernel really does, which a rewrite can make fewer."""
        if not (self._roofline and (best := self._search.fastest(1))):
            return None
        graph = self._space.plan(best[0]).graph
        return graph.flops / self._best_s / self._roofline.flops(graph.dtype)

    def _is_hopeless(self) -> bool:
        timeouts = sum(trial.status is Status.TIMEOUT for trial in self._trials)
        many = len(self._trials) >= _HOPELESS_FAILURES or timeouts >= _HOPELESS_TIMEOUTS
        return many and self._best_s == math.inf

    @doing("finals")
    def _conclude(
        self, finalists: int, compare_numpy: bool, is_hasty: bool
    ) -> tuple[Best, Comparison | None]:
        """Re-times the leaders beside the stored best, since the search's minima are biased low."""
        stored = self._results.best(self._task)
        self._finals_s = min(self._finals_s, 0.05 + 0.025 * len(self._trials))
        known = [trial.latency_s for trial in leaders(self._earlier + self._trials)]
        call_s = min(filter(None, [*known, stored.latency_s if stored else None]), default=math.inf)
        affordable = max(1, int(self._finals_s / (12 * call_s)))
        field = self._search.finalists(min(finalists, affordable))
        field += self._second_chances(min(_SECOND_CHANCES, affordable - len(field)))
        if not field and not stored:
            raise StoppedError if is_hasty else TuningError(self._failure_summary())
        is_late = time.monotonic() + _FINAL_CALLS * call_s > self._last_moment
        if is_late and call_s > _SLOW_CALL_S and (best := self._store_leader(is_fair=True)):
            return best, None
        if is_hasty and not self._trials and stored:
            return stored, None
        with self._machine(_HASTY_WAIT_S if is_hasty else None) as is_ours:
            if not is_ours:
                self._finals_s = min(self._finals_s, _HASTY_FINALS_S)
            self._report("finals")
            deadline = max(
                self._last_moment, time.monotonic() + GRACE_S + 8 * (len(field) + 1) * call_s
            )
            incumbent = self._results.best(self._task)
            rounds = self._race(field, incumbent.schedule if incumbent else None, deadline)
            if not rounds:
                is_out_of_time = time.monotonic() >= deadline
                if best := (self._store_leader() if is_out_of_time else None) or stored:
                    return best, None
                raise TuningError("the fastest candidates failed when they were timed again")
            stored = self._results.best(self._task)
            if successor := finals.successor(rounds, stored):
                stored = self._results.publish(self._task, successor, stored)
            assert stored is not None
            if compare_numpy and stored.schedule in rounds:
                return stored, self._measurer.beside_numpy(
                    stored.schedule, min(_NUMPY_S, self._finals_s), self._last_moment
                )
        return stored, None

    def _second_chances(self, count: int) -> list[Schedule]:
        """The most promising schedules whose only timing was disturbed. Each is offered once."""
        doubted = [
            trial.schedule
            for trial in self._earlier + self._trials
            if is_disturbed(trial.latency_s) and trial.schedule not in self._retaken
        ]
        doubted = list(filter(self._space.holds, doubted[-_DOUBTED:])) if count > 0 else []
        if not doubted:
            return []
        expected_s = dict(zip(doubted, self._search.predict_s(doubted), strict=True))
        expected_s |= self._predicted_s  # those were made before the model learned bad figures
        chosen = sorted(doubted, key=expected_s.__getitem__)[:count]
        self._retaken.update(chosen)
        return chosen

    def _race(
        self, field: list[Schedule], incumbent: Schedule | None, deadline: float
    ) -> dict[Schedule, list[float]]:
        """The rounds of the last heat. A disturbed one is run again, while the budget allows."""
        rounds: dict[Schedule, list[float]] = {}
        heats = [_SHORTLIST, 1] if len(field) > _SHORTLIST else [1]
        for survivors in heats:
            field = list(dict.fromkeys([*field, *([incumbent] if incumbent else [])]))
            rounds = self._measurer.race(field, self._finals_s / len(heats), deadline) or rounds
            field = finals.ranking(rounds)[:survivors] or field
        for _ in range(_RETAKES):
            if not rounds or finals.is_clean(rounds, incumbent):
                break
            round_s = sum(max(latencies) for latencies in rounds.values())
            if time.monotonic() + _RETAKE_S + _FINAL_CALLS * round_s > self._last_moment:
                break
            seconds = min(self._finals_s, _RETAKE_S)
            rounds = self._measurer.race(list(rounds), seconds, self._last_moment) or rounds
        return rounds

    def _failure_summary(self) -> str:
        if self._trials:
            return failures_of(self._trials)
        likely = next(iter(self._predicted_s), None) or self._space.seeds()[0]
        return budget_needed(
            self._task.workload.program,
            time.monotonic() - self._started,
            self._search.predict_s([likely])[0],
            self._space.plan(likely).scratch_bytes,
        )

    @contextmanager
    def _machine(self, timeout_s: float | None = None) -> Iterator[bool]:
        before_s = self._turns.waited_s
        with self._turns.take(self._measurer, self._must_stop, timeout_s) as is_ours:
            waited_s = self._turns.waited_s - before_s
            self._started += waited_s
            self._end += waited_s
            self._last_moment += waited_s
            yield is_ours

    def _report(self, phase: str) -> None:
        if self._progress is None:
            return
        now = time.monotonic()
        best_s = self._best_s if self._best_s < math.inf else None
        failures = sum(trial.status not in _HARMLESS for trial in self._trials)
        progress = Progress(
            phase=phase,
            elapsed_s=now - self._started,
            remaining_s=max(0, self._end - now) if self._budget.seconds else None,
            fraction=min(1, self._budget.used(now - self._started, len(self._trials))),
            trials=len(self._trials),
            failures=failures,
            best_s=best_s,
            peak_share=self._peak_share(),
        )
        self._progress(progress)
