"""The winners of similar shapes, adapted to a task."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from db.results import Results, Winner
from search_space.space import ScheduleSpace
from tensor_ir.errors import ScheduleError
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.task import Task
from tilewright_runtime.sizes import capacities

_NEIGHBOURS = 4
_OTHER_HARDWARE = 1.0  # it counts as much as one size that differs by a factor of two


def adapted_winners(
    task: Task, space: ScheduleSpace, results: Results | None
) -> dict[Schedule, Task]:
    """Gives legal schedules for the task, each with the task that it came from, the nearest first."""
    family = results.family(task) if results else []
    found: dict[Schedule, Task] = {}
    for winner in _nearest(task, family)[: math.ceil(_NEIGHBOURS / space.effort)]:
        if source := winner.task():
            for schedule in adapted(space, source, winner.schedule):
                found.setdefault(schedule, source)
    return found


def _nearest(task: Task, family: Sequence[Winner]) -> Sequence[Winner]:
    if len(family) < 2:
        return family
    # This import waits until here, since it takes most of a second.
    from sklearn.neighbors import NearestNeighbors

    def point(shapes: Sequence[Sequence[int]], target: BaseTarget) -> list[float]:
        sizes = [math.log2(size) for shape in shapes for size in shape]
        return [*sizes, *target.coordinates, _OTHER_HARDWARE * (target.key != task.target.key)]

    index = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, len(family)), algorithm="kd_tree")
    index.fit([point(winner.input_shapes, winner.target) for winner in family])
    own = point([capacities(tensor.shape) for tensor in task.workload.program.inputs], task.target)
    return [family[number] for number in index.kneighbors([own], return_distance=False)[0]]


def adapted(space: ScheduleSpace, source: Task, schedule: Schedule) -> Iterator[Schedule]:
    """Gives what the schedule of another task becomes in this space."""
    try:
        plan = source.plan(replace(schedule, pieces=()))
    except ScheduleError:  # one that an older generator stored may no longer be legal
        return iter(())
    return space.adapted(plan)


def named_source(task: Task) -> dict[str, Any]:
    """Describes the task that a schedule was adapted from, for an answer's origin."""
    ranges = {name: [first, last] for name, first, last in task.workload.program.sizing.dims}
    return {
        "id": task.key,
        "name": task.workload.name,
        "input_shapes": [list(capacities(tensor.shape)) for tensor in task.workload.program.inputs],
        "target": str(task.target),
    } | ({"dims": ranges} if ranges else {})
