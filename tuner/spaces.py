"""The space and the features that go with a target, and a search over them."""

from collections.abc import Sequence

from cost_model.conditions import USUAL_CONDITIONS, Conditions
from cost_model.features import Features
from cost_model.model import CostModel
from cost_model.prior import Prior
from search_space.space import ScheduleSpace
from tensor_ir.plan.nest import BasePlan
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.task import Task
from tuner.backends import BACKENDS, backend_for
from tuner.search import Search


def space_for(program: Program, target: BaseTarget) -> ScheduleSpace:
    """Gives the schedules of a program that are worth trying on a target."""
    return ScheduleSpace(program, target, backend_for(target).rules)


def features_of(plan: BasePlan, conditions: Conditions = USUAL_CONDITIONS) -> Features:
    """Gives a plan's analytical estimate and the features that the cost model corrects it by."""
    return backend_for(plan.target).features(plan, conditions)


def exemplars(
    program: Program, space: ScheduleSpace, conditions: Conditions = USUAL_CONDITIONS
) -> list[Schedule]:
    """Gives legal schedules of a space, from the shipped winners of the most similar tasks."""
    return backend_for(space.target).exemplars(program, space, conditions)


def feature_names(kind: str) -> list[str]:
    """Names the features for a kind of hardware. All its plans have the same, so any plan tells them."""
    backend = BACKENDS[kind]
    task = Task.parse({"op": "matmul", "m": 2, "n": 2, "k": 2}, next(iter(backend.kind.presets)))
    space = space_for(task.workload.program, task.target)
    return backend.feature_names(space.plan(space.seeds()[0]))


def schedule_search(
    space: ScheduleSpace,
    prior: Prior,
    seed: int = 0,
    starts: Sequence[Schedule] = (),
    patience: int = 1,
) -> Search[Schedule]:
    """Starts a search whose model begins as `prior`. `starts` are schedules that did well elsewhere."""
    model = CostModel(seed, prior)
    return Search(
        space,
        lambda schedule: features_of(space.plan(schedule), prior.conditions),
        seed,
        model,
        starts,
        patience=patience,
    )
