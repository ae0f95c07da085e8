"""What `batch` does."""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from db.connection import Database
from db.results import Results
from model_graph.origins import label
from tensor_ir.entries import Entry
from tensor_ir.errors import InputError
from tilewright.cli import batch_table
from tilewright.cli.request import INTERRUPTED, Request
from tilewright.progress import result_line
from tilewright.storage import database_location
from tuner.batch import Batch
from tuner.outcome import Progress
from tuner.summary import summarize
from tuner.tuning import refresh_within


class _Watcher:
    def __init__(self, count: int, started: float, quiet: bool) -> None:
        self.results: list[dict[str, Any] | None] = [None] * count
        self.trials, self._started, self._quiet = 0, started, quiet

    def progress(self, position: int, progress: Progress) -> None:
        self.trials += progress.phase != "finals"

    def result(self, position: int, result: dict[str, Any]) -> None:
        self.results[position] = result
        if not self._quiet:
            print(
                result_line(time.monotonic() - self._started, self.trials, result), file=sys.stderr
            )

    def must_stop(self) -> bool:
        return False


def run(
    entries: Sequence[Entry],
    request: Request,
    style: batch_table.Style,
    detach: bool,
    quiet: bool,
    file: str,
) -> int:
    """Gives the exit status. On a server, a model's job is named after its `file`."""
    if request.server is not None:
        from tilewright.cli import remote

        name = label(Path(file).name) if file.lower().endswith(".onnx") else None
        return remote.batch(entries, request, style, detach, quiet, name)
    if detach:
        raise InputError("--detach needs --server, which keeps the job")
    with request.place() as place, Database(database_location(request.db)) as database:
        database.require_writable()
        if not quiet:
            print(f"Tuning {len(entries)} workload(s) on {place.target}", file=sys.stderr)
        results, watcher = Results(database), _Watcher(len(entries), place.started, quiet)
        batch = Batch(entries, place.target, results, place.new_measurer, watcher, request.seed)
        is_interrupted = True
        with suppress(KeyboardInterrupt):
            is_interrupted = batch.run(request.budget, place.started) == "interrupted"
        if not is_interrupted:
            refresh_within(request.budget, place.started, results, place.target)
    pairs = zip(entries, watcher.results, strict=True)
    summary = summarize((entry.workload.name, entry.weight, result) for entry, result in pairs)
    spent = {"trials": watcher.trials, "spent_s": time.monotonic() - place.started}
    print(batch_table.report(summary, style, spent | {"results": watcher.results}))
    return INTERRUPTED if is_interrupted else int(any(row["error"] for row in summary["rows"]))
