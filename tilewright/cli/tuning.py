"""What `tune` does."""

import sys
from contextlib import nullcontext

from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tilewright.cli import reports
from tilewright.cli.request import INTERRUPTED, Request


def tune(workload: Workload, request: Request, as_json: bool, quiet: bool) -> int:
    """Gives the exit status."""
    if request.server is not None:
        from tilewright.cli import remote

        return remote.tune(workload, request, as_json, quiet)
    try:
        return _tune_here(workload, request, as_json, quiet)
    except KeyboardInterrupt:
        print(
            "Interrupted. Finished trials are stored, and the next run continues.", file=sys.stderr
        )
        return INTERRUPTED


def _tune_here(workload: Workload, request: Request, as_json: bool, quiet: bool) -> int:
    from db.connection import Database
    from db.results import Results
    from tilewright.progress import progress_display
    from tilewright.storage import database_location
    from tuner.tuning import tune_task

    with request.place() as place:
        task = Task(workload, place.target)
        measurer = place.new_measurer(task)
        with (
            Database(database_location(request.db)) as database,
            nullcontext() if quiet else progress_display(task) as progress,
        ):
            outcome = tune_task(
                task, request.budget, Results(database), seed=request.seed, progress=progress,
                started=place.started, compare_numpy=not as_json, measurer=measurer,
            )  # fmt: skip
    report = (
        reports.as_json(outcome.to_json())
        if as_json
        else reports.tuning_report(outcome, database.name)
    )
    print(report)
    return INTERRUPTED if outcome.ending == "interrupted" else 0
