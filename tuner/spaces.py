"""The space and the features that go with a target, and a search over them."""

from collections.abc import Sequence
from typing import TypeAlias

from cost_model.estimate import estimate
from cost_model.features import Features, extract, named_features
from cost_model.gpu import features as gpu_features
from cost_model.gpu.estimate import estimate_gpu
from cost_model.model import CostModel
from cost_model.prior import Prior
from search_space.gpu.rules import GpuSpace
from search_space.space import ScheduleSpace
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.gpu import GpuTarget
from tensor_ir.task import AnyPlan, AnyTarget, Task
from tuner.search import Search

AnySpace: TypeAlias = ScheduleSpace | GpuSpace

_ANY_PRESET = {"cpu": "cpu:avx2", "cuda": "cuda:h100"}


def space_for(program: Program, target: AnyTarget) -> AnySpace:
    if isinstance(target, GpuTarget):
        return GpuSpace(program, target)
    return ScheduleSpace(program, target)


def features_of(plan: AnyPlan) -> Features:
    return gpu_features.extract_gpu(plan) if isinstance(plan, GpuPlan) else extract(plan)


def feature_names(kind: str) -> list[str]:
    """Every plan for one kind of hardware has the same, so any plan tells them."""
    task = Task.parse({"op": "matmul", "m": 2, "n": 2, "k": 2}, _ANY_PRESET[kind])
    plan = task.plan(space_for(task.workload.program, task.target).seeds()[0])
    if isinstance(plan, GpuPlan):
        return list(gpu_features.named_features(plan, estimate_gpu(plan)))
    return list(named_features(plan, estimate(plan)))


def schedule_search(
    space: AnySpace, prior: Prior, seed: int = 0, starts: Sequence[Schedule] = ()
) -> Search[Schedule]:
    model = CostModel(seed, prior)
    return Search(space, lambda schedule: features_of(space.plan(schedule)), seed, model, starts)
