"""Finds the tuned range that a workload with fixed sizes lies in, and that range's schedule for it."""

from contextlib import suppress
from dataclasses import replace

from db.results import Results
from tensor_ir.canonical import describe
from tensor_ir.errors import ArgumentError, ScheduleError
from tensor_ir.plan.pieces import piece_program
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.task import Task
from tilewright_runtime.sizes import Point
from tuner.ranges.joining import carried_over


def from_tuned_range(task: Task, results: Results | None) -> tuple[Schedule, Task] | None:
    """Gives the schedule that a tuned range uses at the task's sizes, and the task of that range."""
    program = task.workload.program
    for winner in results.ranges_around(task) if results and not program.sizing else ():
        if (source := winner.task()) and (point := _point_of(program, source.workload.program)):
            with suppress(ScheduleError):
                if schedule := _piece_at(task, source, winner.schedule, point):
                    return schedule, source
    return None


def _point_of(fixed: Program, ranged: Program) -> Point | None:
    """Gives the sizes at which a program with ranges is this very program, if there are any."""
    with suppress(ArgumentError):
        point = ranged.sizing.point_of(ranged.inputs, [tensor.shape for tensor in fixed.inputs])
        return point if describe(ranged.at(point)) == describe(fixed) else None
    return None


def _piece_at(task: Task, source: Task, schedule: Schedule, point: Point) -> Schedule | None:
    fitting = (p for p in schedule.pieces if all(point[name] <= most for name, most in p.up_to))
    if piece := next(fitting, None):
        narrowed = piece_program(source.workload.program, piece.up_to).sizing.dims
        source, schedule = Task(source.workload.narrowed(narrowed), source.target), piece.schedule
    # A range's panels are always one vector wide.
    stages = (
        replace(stage, memory=stage.memory._replace(narrow_panels=True)) if stage.packs else stage
        for stage in schedule.stages
    )
    return carried_over(task, source, replace(schedule, stages=tuple(stages)))
