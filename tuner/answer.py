"""The answer to a lookup or a tuning run: what Python, the command line and REST all report."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, cast

from codegen.exports import export
from codegen.exports.subject import Subject
from db.results import Best
from tensor_ir.disturbance import disturbed_if, is_disturbed
from tensor_ir.plan.nest import BasePlan
from tensor_ir.plan.printer import format_plan
from tensor_ir.schedule import Schedule
from tensor_ir.targets.kinds import target_from_json
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tilewright_runtime.caching import cached_property

Match = Literal["exact", "nearest", "predicted", "given"]


@dataclass(frozen=True)
class Answer:
    """A schedule for a task, with how it was found and what is known about its speed."""

    task: Task
    schedule: Schedule
    match: Match
    latency_s: float | None = None  # only if this very code was measured for this very task
    is_stale: bool = False  # tuned for this task, but with another version of the generator
    # For "nearest" and "predicted": the model that chose it, and the task that it was adapted from.
    origin: Mapping[str, Any] | None = None

    @staticmethod
    def stored(task: Task, best: Best) -> "Answer":
        return Answer(
            task, best.schedule, "exact", None if best.is_stale else best.latency_s, best.is_stale
        )

    @property
    def checked(self) -> bool:
        """Whether this very code was compared with the reference. All that is timed was."""
        return self.latency_s is not None

    @property
    def is_disturbed(self) -> bool:
        """Whether its latency was taken on a busy machine, and may be far too high."""
        return is_disturbed(self.latency_s)

    @cached_property
    def plan(self) -> BasePlan:
        return self.task.plan(self.schedule)

    @property
    def loop_nest(self) -> str:
        if self.schedule.loops:
            from tensor_ir.loops.printer import format_loops  # only loops need isl

            return format_loops(cast(Any, self.plan))
        return format_plan(self.plan, self.task.workload.labels)

    def subject(self, prefix: str | None = None) -> Subject[BasePlan]:
        return Subject(self.task.workload, self.plan, self.latency_s, prefix)

    def export(self, format: str, prefix: str | None = None) -> str:
        return export(self.subject(prefix), format)

    def to_json(self, format: str | None = None) -> dict[str, Any]:
        document = answer_json(
            self.task,
            self.schedule.to_json(),
            self.match,
            self.latency_s,
            self.is_stale,
            self.origin,
        )
        return document | (
            {} if format is None else {"format": format, "source": self.export(format)}
        )

    @staticmethod
    def from_json(workload: Workload, document: Mapping[str, Any]) -> "Answer":
        """Reads an answer. Its target and schedule are checked, since they come from another machine."""
        task = Task(workload, target_from_json(document["target"]))
        schedule = Schedule.from_json(document["schedule"])
        latency_s = disturbed_if(document.get("disturbed", False), document["latency_s"])
        return Answer(
            task, schedule, document["match"], latency_s, document["stale"], document["origin"]
        )


def answer_json(
    task: Task,
    schedule: dict[str, Any],
    match: Match,
    latency_s: float | None,
    is_stale: bool,
    origin: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Gives an answer's JSON from its parts, which spares a server from parsing a stored schedule."""
    return {
        "id": task.key if match == "exact" else None,
        "name": task.workload.name,
        "match": match,
        "origin": origin and dict(origin),
        "stale": is_stale,
        "checked": latency_s is not None,
        "latency_s": latency_s and float(latency_s),
        "disturbed": is_disturbed(latency_s),
        "workload_key": task.workload.key,
        "target": task.target.to_json(),
        "schedule": schedule,
    }
