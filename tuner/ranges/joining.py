"""Joins the schedules of a range's parts into one schedule with pieces."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tensor_ir.errors import ScheduleError
from tensor_ir.plan.pieces import weights_form
from tensor_ir.schedule import Piece, Schedule
from tensor_ir.task import Task
from tilewright_runtime.sizes import Dim
from tuner.nearest import adapted
from tuner.spaces import space_for


def part_task(task: Task, dim: Dim) -> Task:
    """Gives the task with a narrower range for one dim, which has its canonical id."""
    return Task(task.workload.narrowed([dim]), task.target)


def carried_over(task: Task, source: Task, schedule: Schedule) -> Schedule | None:
    """Gives another range's schedule as it is if that is legal for a task, or else adapted to it."""
    schedule = replace(schedule, pieces=())
    with suppress(ScheduleError):
        return task.plan(schedule).schedule
    return next(adapted(space_for(task.workload.program, task.target), source, schedule), None)


def with_pieces(task: Task, whole: Schedule, parts: Sequence[tuple[Dim, Schedule]]) -> Schedule:
    """Gives `whole` with a piece that ends where each of the parts does. They are in rising order.

    A part is left to the next one if its schedule is no different, is not legal, or would need its
    own copy of the weights.
    """
    joined, following = replace(whole, pieces=()), whole.stages
    whole_dims = {dim.name: dim for dim in task.workload.program.sizing.dims}
    form = weights_form(task.plan(joined))
    for dim, schedule in reversed(parts):
        piece = Piece(((dim.name, dim.most),), replace(schedule, pieces=()))
        with suppress(ScheduleError):
            own = part_task(task, whole_dims[dim.name]._replace(most=dim.most)).plan(piece.schedule)
            if schedule.stages != following and weights_form(own) <= form:
                joined, following = replace(joined, pieces=(piece, *joined.pieces)), schedule.stages
    return joined
