"""What `lookup` and `explain` do."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from codegen.exports import check_format, export_files
from tensor_ir.canonical import describe
from tensor_ir.entries import Entry
from tensor_ir.errors import InputError
from tensor_ir.fields import choice
from tensor_ir.plan.printer import format_graph
from tensor_ir.task import Task
from tensor_ir.trial import Roofline
from tensor_ir.workload import Workload
from tilewright.cli import inputs, reports
from tilewright.cli.output import write_texts
from tilewright.cli.request import refuse_both
from tilewright.storage import existing_results
from tuner.answer import Answer
from tuner.backends import backend_for
from tuner.explain import explanation
from tuner.explain.calling import calling
from tuner.explain.figures import match_line
from tuner.exporting import library_files, lookup_for


class Source(NamedTuple):
    """For which hardware an answer is wanted, and from where."""

    target: str
    threads: int | None
    db: str | None
    server: str | None

    def find(
        self, workload: Workload, format: str | None = None, with_roofline: bool = False
    ) -> tuple[Answer, Roofline | None]:
        refuse_both(self.server, db=self.db)
        if self.server is not None:
            from tilewright.cli import remote

            target = inputs.target_description(self.target)
            return remote.lookup(self.server, workload, target, self.threads, format, with_roofline)
        task = Task(workload, inputs.read_target(self.target, self.threads, self.db))
        with existing_results(self.db) as results:
            return lookup_for(format, task, results), results.roofline(
                task.target
            ) if results else None


def _steps(answer: Answer) -> dict[str, Callable[[], str]]:
    """Gives, by name, the functions that print each pass, and the example that calls the C export."""
    example = calling(answer)["c"]
    return _passes(answer) | ({"example": lambda: example["source"].rstrip()} if example else {})


def _passes(answer: Answer) -> dict[str, Callable[[], str]]:
    if answer.schedule.loops:
        from tuner.loops import explaining  # only loops need isl

        return explaining.steps(answer)
    plan = answer.plan
    steps: dict[str, Callable[[], str]] = {
        "program": lambda: "\n".join(describe(answer.task.workload.program)["program"]),
        "graph": lambda: format_graph(plan.graph),
        "plan": lambda: answer.loop_nest,
    }
    return steps | backend_for(plan.target).passes(plan)


def lookup(
    workload: Workload,
    source: Source,
    format: str | None,
    prefix: str | None,
    folder: Path | None,
    as_json: bool,
) -> None:
    if format is None and (prefix or folder):
        raise InputError("--prefix and --output need --format")
    answer, _ = source.find(workload, None if format is None else check_format(format))
    if format is None:
        return print(
            reports.as_json(answer.to_json()) if as_json else reports.lookup_report(answer)
        )
    if folder:
        write_texts(files := export_files(answer.subject(prefix), format), folder)
        exported: dict[str, object] = {"files": [str(folder / name) for name in files]}
        text = "".join(f"{folder / name}\n" for name in files)
    else:
        exported = {"source": (text := answer.export(format, prefix))}
    if as_json:
        return print(reports.as_json(answer.to_json() | {"format": format} | exported))
    print(match_line(answer), file=sys.stderr)
    return print(text, end="")


def export_library(entries: Sequence[Entry], source: Source, format: str, folder: Path) -> None:
    answers = [(source.find(workload, format)[0], count) for workload, count in entries]
    write_texts(files := library_files(answers, format), folder)
    print(f"Wrote {len(files)} file(s) to {folder}; manifest.json lists them.", file=sys.stderr)


def explain(workload: Workload, source: Source, step: str | None, as_json: bool) -> None:
    answer, roofline = source.find(workload, with_roofline=step is None)
    if step is not None:
        steps = _steps(answer)
        text = steps[choice("step", step, steps, InputError)]()
        print(reports.as_json({step: text}) if as_json else text)
        return
    details = explanation(answer, roofline)
    print(
        reports.as_json(answer.to_json() | details)
        if as_json
        else reports.explain_report(answer, details)
    )
