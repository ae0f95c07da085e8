"""One tuning run. The driver owns the budget, the measurer and the store; the search only advises."""

import logging
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from cost_model.features import FEATURE_LAYOUT
from db.results import Best, Note, Results
from measure.measuring import Measuring
from search_space.breakdown import added, doing, recording
from search_space.errors import TuningError
from search_space.schedule import Schedule
from search_space.task import Task
from search_space.trial import Comparison, Roofline, Status, Trial
from tuner import finals
from tuner.answer import Answer
from tuner.budget import GRACE_S, Budget
from tuner.exemplars import exemplars
from tuner.nearest import adapted_winners
from tuner.outcome import Ending, Outcome, Progress
from tuner.search import Search
from tuner.spaces import schedule_search, space_for
from tuner.training.refreshing import current_prior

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
    ) -> None:
        """`must_stop` is asked between batches."""
        self._task, self._results, self._measurer = task, results, measurer
        self._progress, self._must_stop = progress, must_stop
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
        self._resume()

    def run(
        self, budget: Budget, started: float, allowance_s: float = 0, compare_numpy: bool = False
    ) -> Outcome:
        """Ctrl-C ends the search early; if anything was measured, there is still an outcome.

        `allowance_s` lets it take longer for a first result than the budget itself would.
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
            return ending, *self._conclude(_FINALISTS, self._compare_numpy)
        except KeyboardInterrupt:
            if not self._search.fastest(1):
                raise
            self._measurer.stop()  # a child may be half-way through a message
            self._finals_s, self._last_moment = _HASTY_FINALS_S, math.inf
            return "interrupted", *self._conclude(_SHORTLIST, False)

    def _new_search(self, seed: int) -> Search[Schedule]:
        """It starts from what a lookup would choose from."""
        prior = current_prior(self._results.learning, self._task.target.kind)
        starts = list(adapted_winners(self._task, self._space, self._results))
        starts = starts or exemplars(self._task.workload.program, self._task.target, self._space)
        return schedule_search(self._space, prior, seed, starts)

    def _resume(self) -> None:
        ranked = sorted(self._earlier, key=lambda trial: trial.latency_s or math.inf)
        for rank, trial in enumerate(ranked):
            if rank < _RESUMED_TRIALS / self._space.effort and self._space.holds(trial.schedule):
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
            with self._machine(seconds_left if has_result else None) as is_ours:
                if not is_ours:
                    return "budget"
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
        for heat in self._measurer.heats(batch, deadline, self._search_end()):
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
    def _conclude(self, finalists: int, compare_numpy: bool) -> tuple[Best, Comparison | None]:
        """Re-times the leaders beside the stored best, since the search's minima are biased low."""
        stored = self._results.best(self._task)
        incumbent = stored.schedule if stored else None
        self._finals_s = min(self._finals_s, 0.05 + 0.025 * len(self._trials))
        affordable = max(1, int(self._finals_s / (12 * self._best_s)))
        field = self._search.finalists(min(finalists, affordable))
        if not field and not stored:
            raise TuningError(self._failure_summary())
        with self._machine(None):
            self._report("finals")
            rounds: dict[Schedule, list[float]] = {}
            heats = [_SHORTLIST, 1] if len(field) > _SHORTLIST else [1]
            for survivors in heats:
                field = list(dict.fromkeys([*field, *([incumbent] if incumbent else [])]))
                deadline = max(
                    self._last_moment, time.monotonic() + GRACE_S + 8 * len(field) * self._best_s
                )
                rounds = self._measurer.race(field, self._finals_s / len(heats), deadline) or rounds
                field = finals.ranking(rounds)[:survivors] or field
            if not rounds:
                if stored:
                    return stored, None
                raise TuningError(
                    "the fastest candidates could not be re-timed; tune again, for longer"
                )
            winner = finals.winner(rounds, incumbent)
            if stored is None or stored.is_stale or winner != incumbent:
                stored = self._results.publish(
                    self._task, Best(winner, statistics.median(rounds[winner])), stored
                )
            if compare_numpy and stored.schedule == winner:
                return stored, self._measurer.beside_numpy(
                    winner, min(_NUMPY_S, self._finals_s), self._last_moment
                )
        return stored, None

    def _failure_summary(self) -> str:
        if not self._trials:
            return "no candidate could be checked and timed within the budget; allow more seconds"
        examples = {trial.status: trial.detail for trial in self._trials}
        counts = Counter(trial.status for trial in self._trials).most_common()
        causes = "; ".join(f"{count} {status} ({examples[status]})" for status, count in counts)
        return f"all {len(self._trials)} candidates failed: {causes}"

    @contextmanager
    def _machine(self, timeout_s: float | None) -> Iterator[bool]:
        """Waiting without a timeout is for work that must be done, and is not held against it."""
        asked = time.monotonic()
        with ExitStack() as stack:
            with doing("waiting"):
                is_ours = stack.enter_context(self._measurer.turn(timeout_s))
            if timeout_s is None:
                self._last_moment += time.monotonic() - asked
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
