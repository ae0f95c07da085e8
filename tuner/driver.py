"""One tuning run: ask the search for a batch, measure it, store it, and go on until the finals.

The driver owns the measurer and the store, and the search only advises. `Pacing` decides all that
depends on time, `History` keeps the trials, and `Conclusion` runs the finals.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from cost_model.features import FEATURE_LAYOUT
from db.results import Best, Note, Results
from measure.breakdown import added, doing, recording
from measure.measuring import Measuring
from search_space.space import ScheduleSpace
from tensor_ir.schedule import Schedule
from tensor_ir.task import Task
from tensor_ir.trial import Comparison, Roofline, Status, Trial
from tuner.answer import Answer
from tuner.budget import Budget
from tuner.conclusion import FINALISTS, SHORTLIST, Conclusion
from tuner.headroom import has_little_left
from tuner.history import History
from tuner.lookup import lookup
from tuner.nearest import adapted_winners
from tuner.outcome import Ending, Outcome, Progress
from tuner.pacing import Costs, Pacing
from tuner.search import Search
from tuner.spaces import exemplars, schedule_search, space_for
from tuner.training.refreshing import prior_for
from tuner.turns import Turns

logger = logging.getLogger("tilewright")

_ROOFLINE_TRIES = 3  # a driver measures the machine's peak at most so often


class Driver:
    """A driver tunes one task. It may run several times, and then goes on with the same search."""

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
        self._space = self._new_space()
        self._search = self._new_search(seed)
        self._history = History(self._space, self._search, results.trials(task))
        self._costs = Costs()
        self._filtered_earlier = Counter[str]()  # what earlier runs have reported
        self._roofline: Roofline | None = None
        self._roofline_tries = _ROOFLINE_TRIES
        self._starts_from_lookup = False

    def start_from_lookup(self) -> None:
        """Makes a lookup's answer the first candidate of a task that has no trials.

        A very short run then ends no slower than that, and its first timing shows what tuning gained.
        """
        self._starts_from_lookup = True

    def run(
        self, budget: Budget, started: float, allowance_s: float = 0, compare_numpy: bool = False
    ) -> Outcome:
        """Searches within a budget that began at `started`, and stores the best schedule.

        Ctrl-C ends the search early; if anything was measured, there is still an outcome.
        `allowance_s` lets the run take longer for a first result than the budget itself would.
        """
        self._pacing = Pacing(
            budget,
            started,
            time.monotonic,
            allowance_s=allowance_s,
            compare_numpy=compare_numpy,
            costs=self._costs,
        )
        self._history.begin_run()
        self._roofline = self._results.roofline(self._task.target)
        self._measurer.load(self._task.workload.program)
        self._measurer.remember(self._history.earlier)
        with recording(started) as breakdown:
            ending, best, comparison = self._search_and_conclude(compare_numpy)
        filtered = self._space.rejections - self._filtered_earlier
        self._filtered_earlier += filtered
        self._space.forget()
        return Outcome(
            answer=Answer.stored(self._task, best),
            statuses=Counter(trial.status for trial in self._history.current),
            earlier_trials=len(self._history.earlier),
            elapsed_s=time.monotonic() - started,
            ending=ending,
            roofline=self._roofline,
            comparison=comparison,
            breakdown_s=added([breakdown]),
            filtered=filtered,
        )

    def _search_and_conclude(self, compare_numpy: bool) -> tuple[Ending, Best, Comparison | None]:
        conclusion = Conclusion(
            self._task,
            self._results,
            self._measurer,
            self._history,
            self._pacing,
            take_turn=self._turn,
            on_finals=partial(self._report, "finals"),
        )
        try:
            ending = self._run_batches()
            if self._measurer.outstanding:
                with self._turn() as is_ours:
                    if is_ours:
                        self._measure([])
            if ending == "stopped":
                self._pacing.hurry()
            best, comparison = conclusion.run_finals(
                FINALISTS, compare_numpy=compare_numpy, is_hasty=ending == "stopped"
            )
            return ending, best, comparison
        except (KeyboardInterrupt, SystemExit) as interrupt:
            self._measurer.stop()  # a child may be half-way through a message
            if conclusion.store_leader() is None:  # at once, since a second interrupt may come
                raise
            self._pacing.wind_up()
            best, _ = conclusion.run_finals(SHORTLIST, is_hasty=True)
            if isinstance(interrupt, SystemExit):  # from the caller's own signal handler
                raise
            return "interrupted", best, None

    def _run_batches(self) -> Ending:
        """Chooses and measures one batch after another, and gives the reason why that ended."""
        pacing, history, measurer = self._pacing, self._history, self._measurer
        while not self._has_plateaued():
            left = pacing.remaining(history.best_s, len(history.current), measurer.outstanding)
            if left is None or history.is_hopeless:
                return "budget"
            if history.has_result and self._must_stop():
                return "stopped"
            with self._turn() as is_ours:
                if not is_ours:
                    return "stopped"
                measurer.start()
                batch = self._choose(pacing.batch_size(left, measurer.width))
                if not batch:
                    return "exhausted"
                with pacing.measuring(len(batch)):
                    self._measure(batch)
        return "plateau"

    def _has_plateaued(self) -> bool:
        return self._search.has_plateaued or has_little_left(
            self._task.workload.program,
            self._space,
            self._search,
            self._history.best_s,
            self._roofline,
        )

    @doing("search")
    def _choose(self, count: int) -> list[Schedule]:
        """Asks the search for a batch. Its first part compiles while the search finds the rest."""
        if self._history.predicted_s:
            effort = self._pacing.effort(count, self._measurer.width, self._space.effort)
        else:
            effort = self._pacing.first_effort(self._space.effort)
        finishing = self._pacing.should_descend(len(self._history.current))
        with self._pacing.searching(effort):
            early = self._untuned_choice() or self._search.ask(
                min(count // 2, self._measurer.head_start), int(effort.early)
            )
            self._measurer.begin(early)
            batch = list(early)
            if rest := count - len(early):
                batch += self._search.ask(rest, math.ceil(effort.main), finishing)
        self._history.add_predictions(batch)
        return batch

    def _untuned_choice(self) -> list[Schedule]:
        """Gives what a lookup would, if this is to be the task's very first candidate."""
        if not self._starts_from_lookup or self._history.predicted_s or self._history.earlier:
            return []
        schedule = lookup(self._task, self._results).schedule
        if not self._space.holds(schedule):
            return []
        self._search.suggest([schedule])
        self._search.skip(schedule)
        return [schedule]

    def _measure(self, batch: list[Schedule]) -> None:
        """Measures a batch, and stores and reports its trials as they come."""
        deadline = self._pacing.batch_deadline(self._history.best_s)
        self._measure_until(batch, deadline, self._pacing.search_end(self._history.best_s))

    def _measure_until(self, batch: list[Schedule], deadline: float, search_end: float) -> None:
        for measured in self._measurer.timing_batches(batch, deadline, search_end):
            trials = [*map(self._judged, measured)]
            notes = [self._note(trial.schedule) for trial in trials]
            self._results.add_trials(self._task, trials, notes)
            for trial in trials:
                self._history.add(trial)
                if trial.status is Status.WRONG:
                    self._log_wrong_answer(trial)
                self._report(self._search.phase)
        if self._history.has_result and not self._measurer.outstanding:
            self._update_roofline(deadline)

    def _judged(self, trial: Trial) -> Trial:
        """Gives a trial as it is to be stored."""
        return trial

    def _new_space(self) -> ScheduleSpace:
        return space_for(self._task.workload.program, self._task.target)

    def _new_search(self, seed: int) -> Search[Schedule]:
        """Makes a search that starts from the schedules that a lookup would choose from."""
        prior = prior_for(self._results, self._task.target)
        starts = list(adapted_winners(self._task, self._space, self._results))
        starts = starts or exemplars(self._task.workload.program, self._space, prior.conditions)
        return schedule_search(self._space, prior, seed, starts, self._measurer.patience)

    @contextmanager
    def _turn(self, timeout_s: float | None = None) -> Iterator[bool]:
        """Yields whether the machine became ours. The wait is not charged to the budget."""
        before_s = self._turns.waited_s
        with self._turns.take(self._measurer, self._must_stop, timeout_s) as is_ours:
            self._pacing.postpone(self._turns.waited_s - before_s)
            yield is_ours

    def _note(self, schedule: Schedule) -> Note:
        """Gives what is stored beside a trial: its features, and what the model expected of it."""
        features = self._search.features_of(schedule).to_bytes()
        return Note(features, FEATURE_LAYOUT, self._history.predicted_s[schedule])

    def _log_wrong_answer(self, wrong: Trial) -> None:
        reproducer = Answer(self._task, wrong.schedule, "predicted").export("json")
        logger.error(
            "A legal schedule gave a wrong answer and was rejected: %s. This is a bug in "
            "Tilewright; please report it with this reproducer: %s",
            wrong.detail,
            " ".join(reproducer.split()),
        )

    def _update_roofline(self, deadline: float) -> None:
        """Calibrates the machine if that has not been done, or if a kernel has beaten its peak.

        A peak that a kernel beats was measured in a slow moment, so it gets a few more tries.
        """
        old = self._roofline
        is_known = old is not None and old.calibration is not None
        if self._roofline_tries and (not is_known or (self._peak_share() or 0) > 1):
            self._roofline_tries -= 1
            with doing("start-up"):
                new = self._measurer.roofline(deadline)
            if new and (old is None or _standing(new) > _standing(old)):
                self._roofline = new
                self._results.set_roofline(self._task.target, new)

    def _peak_share(self) -> float | None:
        """Gives the share of the machine's arithmetic peak that the best kernel reaches.

        It counts the operations that the kernel really does, which a rewrite can make fewer.
        """
        if not (self._roofline and (best := self._search.fastest(1))):
            return None
        graph = self._space.plan(best[0]).graph
        return graph.flops / self._history.best_s / self._roofline.flops(graph.dtype)

    def _report(self, phase: str) -> None:
        if self._progress is None:
            return
        history = self._history
        progress = Progress(
            phase=phase,
            elapsed_s=self._pacing.elapsed_s,
            remaining_s=self._pacing.remaining_s,
            fraction=self._pacing.share_used(len(history.current)),
            trials=len(history.current),
            failures=history.failures,
            best_s=history.best_s if history.has_result else None,
            peak_share=self._peak_share(),
        )
        self._progress(progress)


def _standing(roofline: Roofline) -> tuple[bool, float]:
    """Ranks a roofline by whether the machine was quiet enough to calibrate, and then by its peak."""
    return roofline.calibration is not None, roofline.float32_flops
