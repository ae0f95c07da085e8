"""How a batch of workloads shares one budget.

The budget is handed out in slices, each of which is one run of one workload's driver. Every
workload without a trusted result gets a first slice, the heaviest first. Each further slice goes
to the workload where it promises to take the most off the batch's total latency. Like `Pacing`,
this does no I/O and reads only the clock that it is given.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensor_ir.plan.planner import graph_for
from tensor_ir.task import Task
from tensor_ir.trial import Roofline
from tilewright_runtime.caching import cached_property
from tuner.budget import Budget
from tuner.pacing import Clock

# First slices.
_FIRST_SHARE = 0.4  # of the budget, for all the first slices together
_LEAST_FIRST_SLICE_S = 0.3
_OVERTIME_S = 5.0  # first slices may go on for so long beyond what any run may take
_LOOKUPS_S = 2.0  # after that, for the workloads that no slice has reached
_ANY_MACHINE = Roofline(1e11, 2e10)  # until one is measured; only its ratio matters

# Later slices.
_SLICES_PER_WORKLOAD = 3  # a slice is what is left, cut into so many for each unfinished workload
_LEAST_SLICE_S = 2.5
_LEAST_SLICE_TRIALS = 8
_LEAST_SLICE_CALLS = 40  # a slice is long enough to call even a slow kernel so often

# What a workload promises. Headroom is the share of its latency that lies above the roofline.
_LEAST_HEADROOM = 0.03
_UNKNOWN_HEADROOM = 0.5
_LAST_GAIN_WEIGHT = 2
_CACHE_SPEEDUP = 4  # tensors that fit in the last cache are taken to move so much faster
STORED_TRIAL_S = 0.1  # a trial of an earlier run counts as so much time spent


@dataclass(eq=False)
class Share:
    """A share is one workload's standing in a batch: what it has had, and what that has given."""

    position: int  # in the batch
    task: Task
    weight: int  # how often its latency counts in the total
    latency_s: float | None = None  # of its best schedule, if that was measured
    spent_s: float = 0
    last_gain: float = 0  # the fraction of its latency that its last slice took off
    is_done: bool = False  # its search has ended or failed
    needs_first_slice: bool = True

    def add_slice(self, spent_s: float, latency_s: float | None) -> None:
        """Records a slice that took so long and ended with this latency."""
        if self.latency_s and latency_s:
            self.last_gain = max(0, 1 - latency_s / self.latency_s)
        else:
            self.last_gain = 0
        self.spent_s += spent_s
        self.latency_s = latency_s

    def least_s(self, roofline: Roofline) -> float:
        """Gives the least latency that the machine's arithmetic and memory allow."""
        moved_bytes, flops, dtype = self._work
        memory_s = moved_bytes / roofline.memory_bytes_per_s
        if moved_bytes < self.task.target.last_cache_bytes:
            memory_s /= _CACHE_SPEEDUP
        return max(flops / roofline.flops(dtype), memory_s)

    def promise(self, roofline: Roofline | None) -> float:
        """Estimates what another second may take off the total. Gains thin out as time is spent."""
        if not self.latency_s:
            return 0
        headroom = 1 - self.least_s(roofline) / self.latency_s if roofline else _UNKNOWN_HEADROOM
        gain = max(headroom, _LEAST_HEADROOM) + _LAST_GAIN_WEIGHT * self.last_gain
        return self.weight * self.latency_s * gain / max(self.spent_s, STORED_TRIAL_S)

    @cached_property
    def _work(self) -> tuple[int, int, str]:
        """The bytes that the workload moves, its operations, and their dtype."""
        program = self.task.workload.program
        if program.is_loops:  # its operations are not counted
            return sum(t.size_bytes for t in program.inputs + program.outputs), 0, program.dtype
        graph = graph_for(program, ())
        return sum(t.size_bytes for t in graph.inputs + graph.outputs), graph.flops, graph.dtype


class Slice(NamedTuple):
    """A slice is one run of one workload's driver."""

    share: Share
    budget: Budget
    allowance_s: float  # how long it may take for a first result, if its budget allows less


class Sharing:
    """Hands out one budget in slices. `started` is the reading of `clock` at which that began."""

    def __init__(
        self, shares: Sequence[Share], budget: Budget, started: float, clock: Clock
    ) -> None:
        self._shares, self._budget, self._clock = shares, budget, clock
        self._end = started + (budget.seconds or math.inf)
        self._overtime_end = started + budget.allowance_s + _OVERTIME_S

    def next_slice(self, trials: int, roofline: Roofline | None, has_begun: bool) -> Slice | None:
        """Hands out the next slice after so many trials in all, or gives None if the batch is over.

        A rest of the budget that is too short for a slice is used only if no search `has_begun`.
        """
        now = self._clock()
        left_s, overtime_left_s = self._end - now, self._overtime_end - now
        left_trials = (self._budget.trials or math.inf) - trials
        active = [share for share in self._shares if not share.is_done]
        untouched = [share for share in active if share.needs_first_slice]
        if not active or left_trials < 1:
            return None
        if untouched and overtime_left_s > _LEAST_SLICE_S:
            share = max(untouched, key=lambda s: s.weight * s.least_s(roofline or _ANY_MACHINE))
            part = _FIRST_SHARE / len(self._shares)
            wanted_s = part * (self._budget.seconds or 0)
            wanted_trials = part * (self._budget.trials or 0)
            least_s, least_trials = _LEAST_FIRST_SLICE_S, 1
        elif left_s > _LEAST_SLICE_S / 2 or (left_s > 0 and not has_begun):
            share = max(active, key=lambda share: share.promise(roofline))
            slices = _SLICES_PER_WORKLOAD * len(active)
            wanted_s, wanted_trials = left_s / slices, left_trials / slices
            calls_s = _LEAST_SLICE_CALLS * (share.latency_s or 0)
            least_s, least_trials = min(max(_LEAST_SLICE_S, calls_s), left_s), _LEAST_SLICE_TRIALS
        else:
            return None
        if len(active) == 1:
            wanted_s, wanted_trials = left_s, left_trials
        slice_s = slice_trials = None
        if self._budget.seconds:
            slice_s = max(least_s, min(wanted_s, left_s))
        if self._budget.trials:
            slice_trials = int(min(max(wanted_trials, least_trials), left_trials))
        allowance_s = overtime_left_s if share.needs_first_slice else 0
        share.needs_first_slice = False
        return Slice(share, Budget(slice_s, slice_trials), allowance_s)

    def has_time_for_lookup(self) -> bool:
        """Tells whether a workload that no slice has reached may still be looked up."""
        return self._clock() <= self._overtime_end + _LOOKUPS_S
