"""Tunes many workloads under one budget, by running their drivers in the slices that `Sharing` gives."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

from db.results import Results
from measure.measuring import Measuring
from tensor_ir.entries import Entry
from tensor_ir.errors import DatabaseError, NoWorkerError, TilewrightError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.task import Task
from tuner.answer import Answer
from tuner.budget import Budget
from tuner.conclusion import StoppedError
from tuner.driver import Driver
from tuner.lookup import lookup, stored_answer
from tuner.outcome import Account, Ending, Outcome, Progress
from tuner.ranges.driver import RangeDriver, driver_for
from tuner.sharing import STORED_TRIAL_S, Share, Sharing, Slice
from tuner.signals import ending_in_order
from tuner.tuning import disturbance_warning
from tuner.turns import Turns

logger = logging.getLogger("tilewright")

_OPEN_SEARCHES = 24  # so many drivers are kept; the others resume from their stored trials


class Watcher(Protocol):
    """A watcher follows a batch and may stop it. It knows workloads by their position in the batch."""

    def progress(self, position: int, progress: Progress) -> None: ...
    def result(self, position: int, result: dict[str, Any]) -> None: ...
    def must_stop(self) -> bool: ...


class Batch:
    """A batch tunes a list of workloads for one target, with one measurer for all of them."""

    def __init__(
        self,
        entries: Sequence[Entry],
        target: BaseTarget,
        results: Results,
        new_measurer: Callable[[Task], Measuring],
        watcher: Watcher,
        seed: int = 0,
        turns: Turns | None = None,
    ) -> None:
        """No two entries may compute the same."""
        self._shares = [
            Share(position, Task(workload, target), weight)
            for position, (workload, weight) in enumerate(entries)
        ]
        self._target, self._results, self._watcher, self._seed = target, results, watcher, seed
        self._new_measurer, self._stack = new_measurer, ExitStack()
        self._measurer: Measuring | None = None
        self._drivers: dict[Share, Driver | RangeDriver] = {}  # the most recently used comes last
        self._answers: dict[Share, Answer] = {}
        self._accounts = {share: Account() for share in self._shares}
        self._trials, self._turns = 0, turns or Turns()

    def run(self, budget: Budget, started: float) -> Ending:
        """Tunes the workloads, and gives each one's result to the watcher after each of its slices.

        A workload that the budget does not reach gets a lookup's answer, or none once the time for
        those is over too. Waiting for the machine is not charged to the budget.
        """
        sharing = Sharing(self._shares, budget, started - self._turns.waited_s, self._turns.now)
        with ending_in_order():
            self._report_stored_answers()
            ending = self._run_slices(sharing) or self._look_up_the_rest(sharing)
        if ending not in ("stopped", "interrupted"):
            self._warn_of_disturbed()
        return ending

    def _report_stored_answers(self) -> None:
        """Starts each workload from its stored result. A disturbed one still gets a first slice."""
        for share in self._shares:
            if (stored := stored_answer(share.task, self._results)) and not stored.is_stale:
                share.latency_s = stored.latency_s
                share.spent_s = STORED_TRIAL_S * self._results.count_trials(share.task)
                share.needs_first_slice = stored.is_disturbed
                self._report(share, stored)
        if self._answers:  # these may get no slice, and yet be asked for under new names
            self._results.register(*(share.task for share in self._answers))

    def _run_slices(self, sharing: Sharing) -> Ending | None:
        """Runs slices until there are no more. It gives an ending only if that was cut short."""
        with self._stack:
            while next_up := sharing.next_slice(
                self._trials, self._results.roofline(self._target), has_begun=bool(self._drivers)
            ):
                if self._watcher.must_stop():
                    return "stopped"
                if (ending := self._tune(next_up)) in ("stopped", "interrupted"):
                    return ending
        return None

    def _look_up_the_rest(self, sharing: Sharing) -> Ending:
        """Answers the workloads that no slice has reached, and gives the batch's ending."""
        for share in self._shares:
            if share in self._answers or share.is_done:
                continue
            if self._watcher.must_stop():
                return "stopped"
            if not sharing.has_time_for_lookup():
                break
            self._report(share, lookup(share.task, self._results))
        return "plateau" if all(share.is_done for share in self._shares) else "budget"

    def _tune(self, next_up: Slice) -> Ending:
        """Runs one slice.

        One workload's failure is its result. A failure of the store or the fleet ends the batch.
        """
        share, started = next_up.share, time.monotonic()
        try:
            outcome = self._driver(share).run(next_up.budget, started, next_up.allowance_s)
        except (DatabaseError, NoWorkerError):
            raise
        except StoppedError:
            return "stopped"
        except TilewrightError as error:
            share.is_done = True
            if self._measurer:
                self._measurer.stop()
            if share not in self._answers:
                failure = {"name": share.task.workload.name, "error": str(error)}
                self._watcher.result(share.position, failure)
            return "budget"
        self._record(share, outcome)
        return outcome.ending

    def _record(self, share: Share, outcome: Outcome) -> None:
        charged_s = outcome.elapsed_s - outcome.breakdown_s.get("waiting", 0)
        share.add_slice(charged_s, outcome.answer.latency_s)
        share.is_done = outcome.ending in ("plateau", "exhausted")
        self._accounts[share] = self._accounts[share].plus(outcome)
        self._report(share, outcome.answer)

    def _driver(self, share: Share) -> Driver | RangeDriver:
        """Gives the workload's driver, which is new unless it has had a slice recently."""
        if self._measurer is None:
            self._measurer = self._stack.enter_context(self._new_measurer(share.task))
        known = self._drivers.pop(share, None)
        self._drivers[share] = known or driver_for(share.task)(
            share.task, self._results, self._measurer, self._seed,
            partial(self._on_progress, share), self._watcher.must_stop, self._turns,
        )  # fmt: skip
        if isinstance(driver := self._drivers[share], Driver) and len(self._shares) > 1:
            driver.start_from_lookup()
        if len(self._drivers) > _OPEN_SEARCHES:
            del self._drivers[next(iter(self._drivers))]
        return self._drivers[share]

    def _on_progress(self, share: Share, progress: Progress) -> None:
        if progress.phase != "finals":  # every other report is of one new trial
            self._trials += 1
        self._watcher.progress(share.position, progress)

    def _report(self, share: Share, answer: Answer) -> None:
        self._answers[share] = answer
        self._watcher.result(share.position, answer.to_json() | self._accounts[share].to_json())

    def _warn_of_disturbed(self) -> None:
        names = [
            share.task.workload.name
            for share in self._shares
            if share in self._answers and self._answers[share].is_disturbed
        ]
        if names:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            logger.warning(disturbance_warning(names[0] + others))
