"""Runs a list of steps before a deadline, in child processes, and saves each result as it comes.

This is for a machine that is only borrowed: a step that fails, crashes or hangs costs its own time limit
at most, and whatever ends the run, the results so far are on the disk. Steps share a process where
they can, since importing costs seconds, and a process is replaced after any failure.
"""

import faulthandler
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from measure.child import Child, ChildDiedError, ChildTimeoutError, RequestFailedError

LOG, RESULTS, TABLE = "log.txt", "results.jsonl", "table.md"
_LEAST_SHARE = 0.5  # of its time limit; with less than this left, a step would only be cut off
_STACK_DUMP_S = 2  # this long before its limit, a step writes to the log where it is stuck

Status = Literal["passed", "skipped", "FAILED", "CRASHED", "HUNG"]


class SkippedError(Exception):
    """A step raises this if the machine lacks something that is optional."""


class Step(NamedTuple):
    name: str
    action: Callable[[], str]  # it is pickled; it returns a line for the table, or raises
    limit_s: float
    process: str = ""  # steps that name the same one run in it, one after another
    is_background: bool = False  # then steps of other processes do not wait for it


class Result(NamedTuple):
    name: str
    status: Status
    detail: str
    elapsed_s: float

    @property
    def is_failure(self) -> bool:
        return self.status not in ("passed", "skipped")

    @property
    def row(self) -> str:
        detail = " ".join(self.detail.split()).replace("|", "\\|")
        return f"| {self.name} | {self.status} | {self.elapsed_s:.0f} s | {detail} |"


class StepService:
    """The child's side. All that the step prints, and the stack of any failure, goes to the log."""

    def perform(self, step: Step, log: Path) -> str:
        with log.open("a") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
        faulthandler.enable()
        faulthandler.dump_traceback_later(max(step.limit_s - _STACK_DUMP_S, step.limit_s / 2))
        try:
            return step.action()
        except Exception:
            traceback.print_exc()
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()


def _outcome(child: Child, timeout_s: float) -> tuple[Status, str]:
    try:
        return "passed", child.receive(timeout_s)
    except RequestFailedError as error:
        is_skipped = error.kind == SkippedError.__name__
        return ("skipped", error.message) if is_skipped else ("FAILED", str(error))
    except ChildDiedError as error:
        return "CRASHED", str(error)
    except ChildTimeoutError as error:
        return "HUNG", str(error)


class Run:
    """Holds the results so far. `deadline` is a value of `time.monotonic()`."""

    def __init__(self, folder: Path, deadline: float) -> None:
        self._folder, self._deadline = folder, deadline
        self.results: list[Result] = []
        self._children: dict[str, Child] = {}
        self._begun: dict[str, tuple[Step, float]] = {}  # by process, with when each began

    @property
    def table(self) -> str:
        rows = (result.row for result in self.results)
        return "\n".join(["| step | status | took | result |", "|---|---|---|---|", *rows]) + "\n"

    def take(self, step: Step, reserved_s: float = 0) -> None:
        """Runs the step if it can end `reserved_s` before the deadline, and saves its result."""
        self._finish(step.process)
        started = time.monotonic()
        self._append(LOG, f"\n== {step.name}")
        left_s = self._deadline - reserved_s - started
        if left_s < _LEAST_SHARE * step.limit_s:
            self._save(Result(step.name, "skipped", "too little time is left", 0))
            return
        step = step._replace(limit_s=min(step.limit_s, left_s))
        child = self._children.setdefault(
            step.process, Child(f"{__name__}:StepService", {"PYTHONUNBUFFERED": "1"})
        )
        try:
            child.send("perform", step, (self._folder / LOG).resolve())
        except ChildDiedError as error:
            self._save(Result(step.name, "CRASHED", str(error), 0))
            return
        self._begun[step.process] = step, started
        if not step.is_background:
            self._finish(step.process)

    def stop(self) -> None:
        """Ends the processes, and with them any step in the background."""
        for child in self._children.values():
            child.stop()

    def _finish(self, process: str) -> None:
        """Waits for the step that a process has begun, if any, and saves its result."""
        if process in self._begun:
            (step, started), child = self._begun.pop(process), self._children[process]
            status, detail = _outcome(child, started + step.limit_s - time.monotonic())
            result = Result(step.name, status, detail, time.monotonic() - started)
            if result.is_failure:
                child.stop()  # a fault spoils its whole CUDA context
            self._save(result)

    def _save(self, result: Result) -> None:
        self.results.append(result)
        self._append(RESULTS, json.dumps(result._asdict()))
        (self._folder / TABLE).write_text(self.table, encoding="utf-8")
        print(result.row, flush=True)

    def _append(self, name: str, line: str) -> None:
        with (self._folder / name).open("a", encoding="utf-8") as file:
            print(line, file=file)
