"""What commands do with `--server`, and what `jobs` does."""

import itertools
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

from tensor_ir.entries import Entry
from tensor_ir.targets.kinds import target_from_json
from tensor_ir.trial import Roofline
from tensor_ir.workload import Workload
from tilewright.cli import batch_table, reports
from tilewright.cli.request import INTERRUPTED, Request
from tilewright.client import Client, Document, answer_of
from tilewright.progress import result_line
from tuner.answer import Answer

_PROGRESS_S = 2.0


def _connect(server: str | None) -> Client:
    return Client(server or os.environ.get("TILEWRIGHT_SERVER") or "http://127.0.0.1:8000")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def lookup(
    server: str,
    workload: Workload,
    target: Any,
    threads: int | None,
    format: str | None,
    with_roofline: bool,
) -> tuple[Answer, Roofline | None]:
    with _connect(server) as client:
        document = client.lookup_json(workload, target=target, threads=threads, format=format)
        placed = None
        if with_roofline and document["id"]:
            placed = client.request("GET", f"/v1/schedules/{document['id']}")["roofline"]
    width = 2 if workload.program.dtype == "float64" else 1
    roofline = placed and Roofline(
        placed["peak_flops"] * width / placed.get("peak_gain", 1), placed["memory_bytes_per_s"]
    )
    return Answer.from_json(workload, document), roofline


def tune(workload: Workload, request: Request, as_json: bool, quiet: bool) -> int:
    with _connect(request.server) as client:
        job = _followed(client, client.submit([workload], **request.job_options()), quiet)
    if job is None:
        return INTERRUPTED
    answer = answer_of(workload, job)
    (result,) = job["results"]
    spent = f"\n\ntuning time: {reports.breakdown_line(result['breakdown_s'])}"
    print(reports.as_json(result) if as_json else reports.lookup_report(answer) + spent)
    return int(job["state"] != "succeeded")


def batch(
    entries: Sequence[Entry],
    request: Request,
    style: batch_table.Style,
    detach: bool,
    quiet: bool,
    name: str | None,
) -> int:
    with _connect(request.server) as client:
        job = client.submit(entries, name=name, **request.job_options())
    if detach:
        print(reports.as_json(job) if style == "json" else job["id"])
        return 0
    return watch_job(request.server, job["id"], style, quiet)


def list_jobs(server: str | None, state: str | None, limit: int, as_json: bool) -> None:
    with _connect(server) as client:
        jobs = list(itertools.islice(client.jobs(state), limit))
    header = ["id", "state", "priority", "trials", "submitted", "name"]
    rows = [
        [
            j["id"],
            j["state"],
            j["priority"],
            j["trials"],
            reports.moment(j["created_at"]),
            j["name"],
        ]
        for j in jobs
    ]
    print(reports.as_json(jobs) if as_json else reports.columns([header, *rows], right=(2, 3)))


def show_job(server: str | None, job_id: str, style: batch_table.Style) -> None:
    with _connect(server) as client:
        _show(client, client.job(job_id), style)


def watch_job(server: str | None, job_id: str, style: batch_table.Style, quiet: bool) -> int:
    with _connect(server) as client:
        if (job := _followed(client, client.job(job_id), quiet)) is None:
            return INTERRUPTED
        _show(client, job, style)
    return int(job["state"] != "succeeded")


def cancel_job(server: str | None, job_id: str, as_json: bool) -> None:
    with _connect(server) as client:
        job = client.wait(client.cancel(job_id))
    print(reports.as_json(job) if as_json else f"{job['id']} {job['state']}")


def _show(client: Client, job: Document, style: batch_table.Style) -> None:
    if style == "text":
        target = (
            job["target"] if isinstance(job["target"], str) else target_from_json(job["target"])
        )
        rows = {"job": job["id"], "state": job["state"], "target": str(target)}
        rows["spent"] = f"{job['spent_s']:.1f} s, {job['trials']} trials"
        rows |= {key.replace("_", " "): job[key] for key in ("waiting_for", "error") if job[key]}
        print(reports.table(rows), end="\n\n")
    print(batch_table.report(client.summary(job), style, job))


def _followed(client: Client, job: Document, quiet: bool) -> Document | None:
    """The job once it has ended. After Ctrl-C it goes on, as others may be sharing it."""
    try:
        if not quiet:
            _say(f"Job {job['id']} on {client.url}")
            _narrate(client, job["id"])
        return client.wait(job)
    except KeyboardInterrupt:
        _say(
            f"The job goes on. To end it: tilewright jobs cancel {job['id']} --server {client.url}"
        )
        return None


def _narrate(client: Client, job_id: str) -> None:
    elapsed_s, trials, next_at = 0.0, 0, 0.0
    for event in client.events(job_id):
        if event["event"] == "progress":
            elapsed_s, trials = event["elapsed_s"], event["trials"]
            if event["best_s"] and time.monotonic() > next_at:
                next_at = time.monotonic() + _PROGRESS_S
                _say(
                    result_line(elapsed_s, trials, event | {"latency_s": event["best_s"]})
                    + " so far"
                )
        elif event["event"] == "result":
            _say(result_line(elapsed_s, trials, event))
        elif event["state"] == "queued" and (missing := client.job(job_id)["waiting_for"]):
            _say(f"Waiting for {missing}.")
