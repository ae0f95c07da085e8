"""A task: one workload on one target with one thread count. Results are stored by task."""

from __future__ import annotations

from dataclasses import dataclass

from tensor_ir.canonical import digest
from tensor_ir.plan.nest import BasePlan
from tensor_ir.plan.planner import graph_for
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.kinds import KINDS, resolve_target
from tensor_ir.workload import Workload
from tilewright_runtime.caching import cached_property


@dataclass(frozen=True)
class Task:
    """What is tuned and looked up: a workload, and the target that it is to run on."""

    workload: Workload
    target: BaseTarget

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
        graph = graph_for(self.workload.program, schedule.rewrites)
        return KINDS[self.target.kind].plan(graph, schedule, self.target)
