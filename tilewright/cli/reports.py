"""Results as text for people."""

from __future__ import annotations

import json
import textwrap
import time
from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensor_ir.targets.base import BaseTarget
from tuner.units import format_seconds

if TYPE_CHECKING:
    from tuner.answer import Answer
    from tuner.outcome import Outcome

_COLUMNS = 110  # of a paragraph
_ENDINGS = {
    "budget": "",
    "plateau": "; stopped early, as nothing faster was turning up",
    "exhausted": "; stopped early, as every candidate has been tried",
    "stopped": "; stopped",
    "interrupted": "; interrupted, so this is the best so far",
}


def as_json(document: object) -> str:
    return json.dumps(document, indent=2)


def table(rows: Mapping[str, str]) -> str:
    width = max(map(len, rows)) + 2
    return "\n".join(f"{name:<{width}}{text}" for name, text in rows.items())


def columns(rows: Sequence[Sequence[object]], right: Container[int] = ()) -> str:
    """The first row is the header. The columns with these numbers are aligned to the right."""
    texts = [["" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    padded = (
        [(cell.rjust if n in right else cell.ljust)(widths[n]) for n, cell in enumerate(row)]
        for row in texts
    )
    return "\n".join("  ".join(row).rstrip() for row in padded)


def moment(seconds: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds)) if seconds else ""


def _headed(answer: Answer, rows: Mapping[str, str]) -> str:
    task = answer.task
    if not answer.schedule.loops and (used := answer.plan.instructions):
        rows = {"instructions": ", ".join(used), **rows}
    return f"{task.workload.name} on {task.target}\n\n{answer.loop_nest}\n\n{table(rows)}"


def tuning_report(outcome: Outcome, database: str) -> str:
    from tuner.explain.figures import speed

    answer, comparison = outcome.answer, outcome.comparison
    roofline, plan = None if answer.schedule.loops else outcome.roofline, answer.plan
    peak = roofline.flops(plan.graph.dtype) * plan.peak_gain if roofline else None
    rows = {"latency": f"{speed(answer, peak)} (re-timed median)"}
    if comparison:
        rows["NumPy"] = (
            f"{format_seconds(comparison.numpy_s)} against our {format_seconds(comparison.kernel_s)} "
            f"in alternating rounds: {comparison.numpy_s / comparison.kernel_s:.2f} times as long"
            + (", on the same busy machine" if answer.is_disturbed else "")
        )
    counts = ", ".join(f"{count} {status}" for status, count in outcome.statuses.most_common())
    earlier = f", after {outcome.earlier_trials} stored earlier" if outcome.earlier_trials else ""
    rows["trials"] = (
        f"{outcome.statuses.total()} in {outcome.elapsed_s:.1f} s"
        f"{f' ({counts})' if counts else ''}{earlier}{_ENDINGS[outcome.ending]}"
    )
    rows["time"] = breakdown_line(outcome.breakdown_s)
    return _headed(answer, rows | {"stored": f"{database} as {answer.task.key}"})


def breakdown_line(seconds: Mapping[str, float]) -> str:
    total_s = sum(seconds.values())
    return ", ".join(
        f"{name} {s / total_s:.0%}" for name, s in seconds.items() if s > total_s / 100
    )


def lookup_report(answer: Answer) -> str:
    from tuner.explain.figures import match_line, speed

    return _headed(answer, {"match": match_line(answer), "latency": speed(answer)})


def explain_report(answer: Answer, details: Mapping[str, Any]) -> str:
    """Writes out an `explanation`: the loop nest and its key, the choices, the figures and the calls."""
    calling, task = details["calling"], answer.task
    calls = {"Python": calling["python"]}
    if example := calling["c"]:
        calls |= {"C": example["call"], "build": example["command"]}
    parts = [
        f"{task.workload.name} on {task.target}",
        details["loop_nest"],
        _paragraphs({notation: [meaning] for notation, meaning in details["key"].items()}),
        _paragraphs(details["choices"]),
        table(details["figures"]),
        table(calls),
    ]
    return "\n\n".join(filter(None, parts))


def _paragraphs(rows: Mapping[str, Sequence[str]]) -> str:
    """Gives a table in which each row has several sentences, wrapped beside its name."""
    width, lines = max(map(len, rows), default=0) + 2, []
    for name, sentences in rows.items():
        wrapped = [line for text in sentences for line in textwrap.wrap(text, _COLUMNS - width)]
        lines += [f"{'' if n else name:<{width}}{line}" for n, line in enumerate(wrapped)]
    return "\n".join(lines)


def target_report(target: BaseTarget) -> str:
    return table({"name": target.name, "id": target.key} | target.facts())
