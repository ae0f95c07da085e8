"""The fastest schedules of the shipped model's corpus. Adapted, they give a search a head start.

They are filed by the structure of their graphs, so any program with the same stages, axes and
pattern of reads can use them, whatever it computes. A backend may have a freer way, as the CPU's has.
"""

import functools
import json
import lzma
import math
from collections.abc import Iterable
from importlib import resources
from typing import Any, NamedTuple

from cost_model.conditions import Conditions
from search_space.space import ScheduleSpace
from tensor_ir.canonical import describe, digest
from tensor_ir.plan.planner import graph_for
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.kinds import target_from_json
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tuner.nearest import adapted

_EXEMPLARS = 4


class Winner(NamedTuple):
    """A schedule that was among the fastest of its task, under these conditions."""

    task: Task
    schedule: Schedule
    conditions: Conditions


def file_name(kind: str) -> str:
    return f"{kind}-exemplars.json.xz"


def _structure(program: Program) -> str:
    """Digests the stages, axes and patterns of reads of a program, without their sizes."""
    stages = []
    for stage in graph_for(program, ()).stages:
        patterns = {(tuple(read.variables()), read.border or "") for read in stage.reads}
        # Operands that only scale or shift a result have no say in its loops.
        deciding = [p for p in patterns if stage.reducer or len(p[0]) == len(stage.axes)]
        stages.append([stage.name, list(stage.extents), sorted(deciding)])
    return digest(stages)


def _point(program: Program, target: BaseTarget) -> list[float]:
    """Gives coordinates that lie close together for similar sizes on similar hardware."""
    main = max(graph_for(program, ()).stages, key=lambda stage: len(stage.extents))
    moved = sum(tensor.size_bytes for tensor in program.inputs + program.outputs)
    return [*map(math.log2, [*main.extents.values(), moved]), *target.coordinates]


def exemplars_file(winners: Iterable[Winner]) -> bytes:
    """Writes the winners of a corpus as the file that is shipped."""
    filed: dict[str, list[dict[str, Any]]] = {}
    for task, schedule, _ in winners:
        program = task.workload.program
        filed.setdefault(_structure(program), []).append({
            "point": [round(value, 2) for value in _point(program, task.target)],
            "definition": describe(program),
            "target": task.target.to_json(),
            "schedule": schedule.to_json(),
        })  # fmt: skip
    return lzma.compress(json.dumps(filed, separators=(",", ":")).encode())


@functools.cache
def shipped_file(kind: str) -> dict[str, Any]:
    """Gives what `exemplars_file` wrote for a kind of hardware, or nothing if none is shipped."""
    file = resources.files("cost_model") / "pretrained" / file_name(kind)
    return dict(json.loads(lzma.decompress(file.read_bytes()))) if file.is_file() else {}


def exemplars(program: Program, space: ScheduleSpace) -> list[Schedule]:
    """Gives legal schedules for the program, from those of the most similar sizes and hardware."""
    target = space.target
    entries = shipped_file(target.kind).get(_structure(program), [])
    own, count = _point(program, target), math.ceil(_EXEMPLARS / space.effort)
    found: list[Schedule] = []
    for entry in sorted(entries, key=lambda entry: math.dist(entry["point"], own))[:count]:
        workload = Workload.from_definition("exemplar", entry["definition"])
        source = Task(workload, target_from_json(entry["target"]))
        found += adapted(space, source, Schedule.from_json(entry["schedule"]))
    return list(dict.fromkeys(found))
