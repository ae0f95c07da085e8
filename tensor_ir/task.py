"""A task: one workload on one target with one thread count. Results are stored by task."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from tensor_ir.canonical import digest
from tensor_ir.errors import ScheduleError, TargetError
from tensor_ir.plan.nest import BasePlan
from tensor_ir.plan.pieces import plan_with_pieces
from tensor_ir.plan.planner import graph_for
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.kinds import KINDS, resolve_target
from tensor_ir.workload import Workload
from tilewright_runtime.caching import cached_property

if TYPE_CHECKING:
    from tensor_ir.loops.program import LoopNest
    from tensor_ir.targets.cpu import Target


@dataclass(frozen=True)
class Task:
    """What is tuned and looked up: a workload, and the target that it is to run on."""

    workload: Workload
    target: BaseTarget

    def __post_init__(self) -> None:
        program = self.workload.program
        if program.is_loops and not KINDS[self.target.kind].takes_loops:
            raise TargetError(
                f"plain loops are tuned only for a CPU, and {self.target.name} is no CPU"
            )
        if (program.sizing or program.updates) and not KINDS[self.target.kind].takes_sizes:
            what = "a size that is a range" if program.sizing else "updates"
            raise TargetError(f"the kernels of {self.target.name} do not take {what}")

    @staticmethod
    def parse(workload: object, target: object = "cpu", threads: object = None) -> Task:
        """Checks a caller's descriptions of a workload and a target."""
        return Task(Workload.parse(workload), resolve_target(target, threads))

    @cached_property
    def key(self) -> str:
        """The digest that the task's results are stored under. Users know it as the result's id."""
        return digest([self.workload.key, self.target.key, self.target.threads])

    def plan(self, schedule: Schedule) -> BasePlan:
        """Plans a schedule, and raises ScheduleError if it is illegal for the workload or the target."""
        if self.workload.program.is_loops:
            from tensor_ir.loops.planner import plan_loops  # only loops need isl

            # A `LoopPlan` has a plan's schedule, target and sizes of memory, but no graph.
            nest, target = cast("LoopNest", self.workload.program), cast("Target", self.target)
            return cast(BasePlan, plan_loops(nest, schedule, target))
        if schedule.loops:
            raise ScheduleError(
                "the schedule is for plain loops, and the workload is a tensor program"
            )
        return plan_with_pieces(self.workload.program, schedule, self._plan_one)

    def _plan_one(self, program: Program, schedule: Schedule) -> BasePlan:
        graph = graph_for(program, schedule.rewrites)
        return KINDS[self.target.kind].plan(graph, schedule, self.target)
