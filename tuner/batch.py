"""One budget over many workloads. Each gets a first slice; then time goes where the total can fall most."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from db.results import Results
from measure.breakdown import added
from measure.measuring import Measuring
from tensor_ir.entries import Entry
from tensor_ir.errors import DatabaseError, NoWorkerError, TilewrightError
from tensor_ir.plan.planner import graph_for
from tensor_ir.task import AnyTarget, Task
from tensor_ir.trial import Roofline
from tilewright_runtime.caching import cached_property
from tuner.answer import Answer
from tuner.budget import Budget
from tuner.driver import Driver, StoppedError
from tuner.lookup import lookup, stored_answer
from tuner.outcome import Ending, Outcome, Progress
from tuner.signals import ending_in_order
from tuner.tuning import disturbance_warning
from tuner.turns import Turns

logger = logging.getLogger("tilewright")

_FIRST_SHARE = 0.4  # of the budget, for everyone's first slice
_LEAST_FIRST_S, _LEAST_S, _LEAST_TRIALS = 0.3, 2.5, 8
_LEAST_CALLS = 40  # of a slow kernel, that a later slice has room for
_OVERTIME_S = 5.0  # for first slices, beyond what any run may take
_LOOKUPS_S = 2.0  # after that, for the workloads that no slice has reached
_STORED_TRIAL_S = 0.1  # what a trial of an earlier run counts as
_OPEN_SEARCHES = 24  # the others resume from their stored trials
_LEAST_HEADROOM = 0.03
_ANY_MACHINE = Roofline(1e11, 2e10)  # until one is measured; only its ratio matters


class Watcher(Protocol):
    """Workloads go by their position in the batch."""

    def progress(self, position: int, progress: Progress) -> None: ...
    def result(self, position: int, result: dict[str, Any]) -> None: ...
    def must_stop(self) -> bool: ...


@dataclass(eq=False)
class _Share:
    position: int
    task: Task
    weight: int
    answer: Answer | None = None
    spent_s: float = 0
    last_gain: float = 0  # the share of its latency that its last slice took off
    is_done: bool = False
    needs_first_slice: bool = True
    breakdown_s: dict[str, float] = field(default_factory=dict)

    @cached_property
    def _work(self) -> tuple[int, int, str]:
        """The bytes that it moves, its operations, and their dtype."""
        graph = graph_for(self.task.workload.program, ())
        return sum(t.size_bytes for t in graph.inputs + graph.outputs), graph.flops, graph.dtype

    def least_s(self, roofline: Roofline) -> float:
        moved, flops, dtype = self._work
        is_cached = moved < getattr(self.task.target, "l3_bytes", 0)
        memory_s = moved / roofline.memory_bytes_per_s / (4 if is_cached else 1)
        return max(flops / roofline.flops(dtype), memory_s)

    def promise(self, roofline: Roofline | None) -> float:
        """What another second may take off the total. Gains thin out as the time spent grows."""
        latency_s = (self.answer and self.answer.latency_s) or 0
        headroom = 1 - self.least_s(roofline) / latency_s if roofline and latency_s else 0.5
        hope = max(headroom, _LEAST_HEADROOM) + 2 * self.last_gain
        return self.weight * latency_s * hope / max(self.spent_s, _STORED_TRIAL_S)


class Batch:
    def __init__(
        self,
        entries: Sequence[Entry],
        target: AnyTarget,
        results: Results,
        new_measurer: Callable[[Task], Measuring],
        watcher: Watcher,
        seed: int = 0,
        turns: Turns | None = None,
    ) -> None:
        """No two entries compute the same."""
        self._shares = [_Share(n, Task(w, target), weight) for n, (w, weight) in enumerate(entries)]
        self._target, self._results, self._watcher, self._seed = target, results, watcher, seed
        self._new_measurer, self._stack = new_measurer, ExitStack()
        self._measurer: Measuring | None = None
        self._drivers: dict[_Share, Driver] = {}  # the last used last
        self._trials, self._turns = 0, turns or Turns()

    def run(self, budget: Budget, started: float) -> Ending:
        """Every result goes to the watcher, again after each of its slices.

        A workload that the budget does not reach gets a lookup's answer, or none once the time for
        those is over too. Waiting for the machine is not charged to the budget.
        """
        self._budget, self._started = budget, started - self._turns.waited_s
        with ending_in_order():
            ending = self._run()
        disturbed = [
            s.task.workload.name for s in self._shares if s.answer and s.answer.is_disturbed
        ]
        if disturbed and ending not in ("stopped", "interrupted"):
            others = f" and {len(disturbed) - 1} more" if disturbed[1:] else ""
            logger.warning(disturbance_warning(disturbed[0] + others))
        return ending

    def _run(self) -> Ending:
        for share in self._shares:
            if (stored := stored_answer(share.task, self._results)) and not stored.is_stale:
                share.spent_s = _STORED_TRIAL_S * self._results.count_trials(share.task)
                share.needs_first_slice = stored.is_disturbed
                self._settle(share, stored)
        with self._stack:
            while turn := self._next_turn():
                if self._watcher.must_stop():
                    return "stopped"
                if (ending := self._tune(*turn)) in ("stopped", "interrupted"):
                    return ending
        for share in self._shares:
            if share.answer or share.is_done:
                continue
            if self._watcher.must_stop():
                return "stopped"
            if self._overtime_left_s() < -_LOOKUPS_S:
                break
            self._settle(share, lookup(share.task, self._results))
        return "plateau" if all(share.is_done for share in self._shares) else "budget"

    def _overtime_left_s(self) -> float:
        return self._started + self._budget.allowance_s + _OVERTIME_S - self._turns.now()

    def _next_turn(self) -> tuple[_Share, Budget] | None:
        seconds, trials = self._budget.seconds, self._budget.trials
        left_s = self._started + (seconds or math.inf) - self._turns.now()
        left_trials = (trials or math.inf) - self._trials
        active = [share for share in self._shares if not share.is_done]
        untouched = [share for share in active if share.needs_first_slice]
        roofline = self._results.roofline(self._target)
        if not active or left_trials < 1:
            return None
        if untouched and self._overtime_left_s() > _LEAST_S:
            share = max(untouched, key=lambda s: s.weight * s.least_s(roofline or _ANY_MACHINE))
            part, least_s, least_trials = _FIRST_SHARE / len(self._shares), _LEAST_FIRST_S, 1
            wanted_s, wanted_trials = part * (seconds or 0), part * (trials or 0)
        elif left_s > _LEAST_S / 2 or (left_s > 0 and not self._drivers):
            share = max(active, key=lambda share: share.promise(roofline))
            slowest_s = _LEAST_CALLS * ((share.answer and share.answer.latency_s) or 0)
            least_s, least_trials = min(max(_LEAST_S, slowest_s), left_s), _LEAST_TRIALS
            wanted_s, wanted_trials = left_s / (3 * len(active)), left_trials / (3 * len(active))
        else:
            return None
        if len(active) == 1:
            wanted_s, wanted_trials = left_s, left_trials
        return share, Budget(
            seconds and max(least_s, min(wanted_s, left_s)),
            trials and int(min(max(wanted_trials, least_trials), left_trials)),
        )

    def _tune(self, share: _Share, budget: Budget) -> Ending:
        """One workload's failure is its result. A failure of the store or the fleet is everyone's."""
        started, is_first = time.monotonic(), share.needs_first_slice
        share.needs_first_slice = False
        allowance_s = self._overtime_left_s() if is_first else 0
        try:
            outcome = self._driver(share).run(budget, started, allowance_s)
        except (DatabaseError, NoWorkerError):
            raise
        except StoppedError:
            return "stopped"
        except TilewrightError as error:
            share.is_done = True
            if self._measurer:
                self._measurer.stop()
            if not share.answer:
                failure = {"name": share.task.workload.name, "error": str(error)}
                self._watcher.result(share.position, failure)
            return "budget"
        self._take_in(share, outcome)
        return outcome.ending

    def _take_in(self, share: _Share, outcome: Outcome) -> None:
        before_s, after_s = share.answer and share.answer.latency_s, outcome.answer.latency_s
        share.last_gain = max(0, 1 - after_s / before_s) if before_s and after_s else 0
        share.spent_s += outcome.elapsed_s - outcome.breakdown_s.get("waiting", 0)
        share.is_done = outcome.ending in ("plateau", "exhausted")
        share.breakdown_s = added([share.breakdown_s, outcome.breakdown_s])
        self._settle(share, outcome.answer)

    def _driver(self, share: _Share) -> Driver:
        if self._measurer is None:
            self._measurer = self._stack.enter_context(self._new_measurer(share.task))
        known = self._drivers.pop(share, None)
        self._drivers[share] = known or Driver(
            share.task, self._results, self._measurer, self._seed,
            partial(self._on_progress, share), self._watcher.must_stop, self._turns,
        )  # fmt: skip
        if len(self._drivers) > _OPEN_SEARCHES:
            del self._drivers[next(iter(self._drivers))]
        return self._drivers[share]

    def _on_progress(self, share: _Share, progress: Progress) -> None:
        self._trials += progress.phase != "finals"
        self._watcher.progress(share.position, progress)

    def _settle(self, share: _Share, answer: Answer) -> None:
        share.answer = answer
        self._watcher.result(share.position, answer.to_json() | {"breakdown_s": share.breakdown_s})
