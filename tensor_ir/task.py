"""A task: one workload on one target with one thread count. Results are stored by task."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensor_ir.canonical import digest
from tensor_ir.errors import TargetError
from tensor_ir.fields import choice
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.plan.gpu.planner import plan_gpu
from tensor_ir.plan.nest import Plan
from tensor_ir.plan.planner import graph_for, plan_graph
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import PRESETS, Target
from tensor_ir.targets.gpu import GPU_PRESETS, GpuTarget
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.host_gpu import host_gpu
from tensor_ir.workload import Workload
from tilewright_runtime.caching import cached_property

AnyTarget: TypeAlias = Target | GpuTarget
AnyPlan: TypeAlias = Plan | GpuPlan

_PRESETS: dict[str, AnyTarget] = {**PRESETS, **GPU_PRESETS}


@dataclass(frozen=True)
class Task:
    workload: Workload
    target: AnyTarget

    @staticmethod
    def parse(workload: object, target: object = "cpu", threads: object = None) -> Task:
        return Task(Workload.parse(workload), resolve_target(target, threads))

    @cached_property
    def key(self) -> str:
        return digest([self.workload.key, self.target.key, self.target.threads])

    def plan(self, schedule: Schedule) -> AnyPlan:
        """Raises ScheduleError if the schedule is illegal for the workload or the target."""
        graph = graph_for(self.workload.program, schedule.rewrites)
        if isinstance(self.target, GpuTarget):
            return plan_gpu(graph, schedule, self.target)
        return plan_graph(graph, schedule, self.target)


def resolve_target(description: object = "cpu", threads: object = None) -> AnyTarget:
    """From "cpu" or "cuda" (this machine's), a preset, or what `tilewright target --json` prints."""
    if isinstance(description, str) and description.lstrip().startswith("{"):
        try:
            description = json.loads(description)
        except (ValueError, RecursionError) as error:
            raise TargetError(f"the target is not valid JSON: {error}") from None
    if isinstance(description, Target | GpuTarget):
        target = description
    elif isinstance(description, Mapping):
        target = target_from_json(description)
    else:
        name = choice("target", description, ["cpu", "cuda", *_PRESETS], TargetError)
        target = _PRESETS.get(name) or (host_gpu() if name == "cuda" else host_target())
    return target.with_threads(threads)


def target_from_json(value: Mapping[str, Any]) -> AnyTarget:
    kind = choice("target kind", value.get("kind", "cpu"), ["cpu", "cuda"], TargetError)
    return GpuTarget.from_json(value) if kind == "cuda" else Target.from_json(value)


def require_hardware(target: AnyTarget, action: str, gpu: int = 0) -> None:
    if isinstance(target, GpuTarget):
        device = host_gpu(gpu)
        fits, needs, machine, has = (
            target.runs_on(device),
            target.architecture,
            device.name,
            device.architecture,
        )
    else:
        cpu = host_target()
        fits, needs, machine, has = target.runs_on(cpu), target.isa, cpu.name, cpu.isa
    if not fits:
        raise TargetError(
            f"cannot {action} for {target.name} here: it needs {needs}, and this machine "
            f"({machine}) has {has}; lookups and exports work for any target"
        )
