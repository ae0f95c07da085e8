"""The table of kinds of hardware, which turns names and stored descriptions into targets.

A `TargetKind` is the part of a backend that the lower packages need: the database, for one, must read
targets and check that schedules are legal. The rest of each backend is in `tuner.backends`.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tensor_ir.errors import TargetError
from tensor_ir.fields import choice
from tensor_ir.graph import Graph
from tensor_ir.plan.gpu.planner import plan_gpu
from tensor_ir.plan.nest import BasePlan
from tensor_ir.plan.planner import plan_graph
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.cpu import PRESETS, Target
from tensor_ir.targets.gpu import GPU_PRESETS, GpuTarget
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.host_gpu import host_gpu


class TargetKind(NamedTuple):
    """One kind of hardware: how its targets are found and read, and how schedules are planned for it."""

    target_type: type[BaseTarget]
    noun: str  # for messages
    presets: Mapping[str, BaseTarget]  # by name; there is at least one
    host: Callable[[], BaseTarget]  # this machine's own; it raises TargetError if there is none
    plan: Callable[[Graph, Schedule, Any], BasePlan]  # it raises ScheduleError if that is illegal
    takes_sizes: bool = False  # whether its kernels may have run-time sizes and updates
    takes_ranged_models: bool = False
    takes_loops: bool = False  # plain ones, as `jit` reads them

    @property
    def name(self) -> str:
        return self.target_type.kind


CPU = TargetKind(
    Target, "CPU", PRESETS, host_target, plan_graph,
    takes_sizes=True, takes_ranged_models=True, takes_loops=True,
)  # fmt: skip
CUDA = TargetKind(GpuTarget, "NVIDIA GPU", GPU_PRESETS, host_gpu, plan_gpu, takes_sizes=True)

# By name. `tuner.backends` adds the kind of any further backend that it lists.
KINDS = {kind.name: kind for kind in (CPU, CUDA)}


def all_presets() -> dict[str, BaseTarget]:
    """Gives the presets of every kind, by name."""
    return {name: target for kind in KINDS.values() for name, target in kind.presets.items()}


def resolve_target(description: object = "cpu", threads: object = None) -> BaseTarget:
    """Gives the target that a caller means.

    That is the name of a kind, such as "cpu", for this machine's own; the name of a preset; a target;
    or what `tilewright target --json` prints, as text or parsed.
    """
    if isinstance(description, str) and description.lstrip().startswith("{"):
        try:
            description = json.loads(description)
        except (ValueError, RecursionError) as error:
            raise TargetError(f"the target is not valid JSON: {error}") from None
    if isinstance(description, BaseTarget):
        target = description
    elif isinstance(description, Mapping):
        target = target_from_json(description)
    else:
        presets = all_presets()
        name = choice("target", description, [*KINDS, *presets], TargetError)
        target = presets.get(name) or KINDS[name].host()
    return target.with_threads(threads)


def target_from_json(value: Mapping[str, Any]) -> BaseTarget:
    """Reads the description of a target. One that names no kind is a CPU's."""
    name = choice("target kind", value.get("kind", CPU.name), KINDS, TargetError)
    return KINDS[name].target_type.from_json(value)


def require_runnable(target: BaseTarget, machine: BaseTarget, action: str) -> None:
    """Raises TargetError unless code for `target` runs on `machine`, which is of the same kind."""
    if not target.runs_on(machine):
        raise TargetError(
            f"cannot {action} for {target.name} here: it needs {target.isa}, and this machine "
            f"({machine.name}) has {machine.isa}; lookups and exports work for any target"
        )
