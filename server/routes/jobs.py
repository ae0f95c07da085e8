"""The routes that submit, read, follow and cancel jobs, and the one that reads batch files."""

import asyncio
import functools
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from operator import itemgetter
from typing import Annotated, Any, Literal

from anyio import CapacityLimiter, to_thread
from fastapi import FastAPI, Header, Query, Request, Response
from fastapi.responses import StreamingResponse

from db.job_charts import job_curves, sampled_trials
from db.jobs import ACTIVE, Event, Job, JobOrder, JobState
from db.names import alias_key
from server.access import token_of
from server.replies import (
    Cursor,
    Limit,
    after_number,
    before_moment,
    checked_id,
    found,
    page,
    reply,
    tagged,
)
from server.service import Service
from server.settings import MAX_JOB_TRIALS
from tensor_ir.canonical import digest
from tensor_ir.entries import parse_entries
from tensor_ir.errors import DatabaseError, InputError, WorkloadError
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.matching import waiting_for, wanted_to_json
from tuner.budget import Budget, check_seed
from tuner.collector import collector_paused
from tuner.messages import (
    BatchListing,
    JobCharts,
    JobRequest,
    JobStatus,
    JobSummary,
    Page,
    Summary,
    TrialRecord,
)
from tuner.summary import as_csv, summarize

_POLL_S, _POLLS_TO_A_HEARTBEAT = 0.25, 40
_EVENTS_AT_ONCE = 50  # streams are served by the event loop, which must never be held for long
_BINARY = {
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
}
_Events = tuple[JobState, list[Event]] | None
_EventNumber = Annotated[int, Query(ge=0, lt=2**31, description="The last event that was seen.")]


def _summary(job: Job, hardware: list[BaseTarget]) -> dict[str, Any]:
    return {
        "id": job.id,
        "state": job.state,
        "name": job.name,
        "target": wanted_to_json(job.target),
        "priority": job.priority,
        "budget": {"seconds": job.seconds, "trials": job.trials},
        "workloads": job.workloads,
        "trials": job.trials_done,
        "spent_s": job.spent_s,
        "waiting_for": waiting_for(job.target, hardware) if job.state is JobState.QUEUED else None,
        "cancelling": job.is_cancelling and job.state is JobState.RUNNING,
        "error": job.error,
        "created_at": job.created_at,
        "finished_at": job.finished_at,
    }


def _order(service: Service, body: JobRequest) -> JobOrder:
    """Checks a request against this server's limits, and gives the order for the queue."""
    target = service.wanted(body.target, body.threads)
    budget = Budget.parse(body.seconds, body.trials)
    most_s = service.settings.max_seconds
    if (budget.seconds or 0) > most_s or (budget.trials or 0) > MAX_JOB_TRIALS:
        raise InputError(
            f"this server allows a job {most_s:,g} seconds and {MAX_JOB_TRIALS:,} trials"
        )
    entries = parse_entries(body.workloads)
    try:
        service.require_enough_memory(entries, target)
    except WorkloadError as error:
        raise WorkloadError(f"workloads[0]: {error}") from None
    return JobOrder(
        entries,
        target,
        budget.seconds,
        budget.trials,
        check_seed(body.seed),
        body.priority,
        body.name,
    )


def trial_record(row: dict[str, Any]) -> dict[str, Any]:
    """Gives a trial as the API shows it, where a task's key is called `schedule_id`."""
    return {"schedule_id" if key == "task_key" else key: value for key, value in row.items()}


async def _event_stream(
    read_after: Callable[[int], Awaitable[_Events]], after: int
) -> AsyncIterator[str]:
    """Yields a job's events as server-sent events, with a heartbeat while there are none.

    It ends with the job, or if the database is lost, after which a client resumes.
    """
    idle_polls = 0
    while True:
        try:
            read = await read_after(after)
        except DatabaseError:
            return
        state, events = read or (JobState.CANCELLED, [])
        if events:
            yield "".join(
                f"id: {number}\nevent: {kind}\ndata: {json.dumps(data)}\n\n"
                for number, kind, data in events
            )
            after = events[-1].number
        if len(events) < _EVENTS_AT_ONCE:
            if state not in ACTIVE:
                return
            if not events and idle_polls % _POLLS_TO_A_HEARTBEAT == 0:
                yield ": waiting\n\n"
            if not events:
                idle_polls += 1
            await asyncio.sleep(_POLL_S)


def add_routes(app: FastAPI, service: Service) -> None:
    queue = service.queue
    # Each busy thread takes the interpreter from the event loop, so all streams share one.
    one_thread = functools.cache(lambda: CapacityLimiter(1))

    def status(job_id: str) -> dict[str, Any]:
        job, items = found(queue.get(checked_id(job_id, "job")), "job")
        return _summary(job, service.hardware()) | {"results": [item.result for item in items]}

    @app.post("/v1/jobs", status_code=202, response_model=JobSummary, tags=["jobs"])
    def submit_job(
        body: JobRequest,
        request: Request,
        idempotency_key: Annotated[
            str | None, Header(max_length=255, description="A repeat with it gets the same job.")
        ] = None,
    ) -> Response:
        """Queues a job that tunes all the workloads under one budget.

        If the same request is already queued or running, you get that job.
        """
        token = token_of(request)
        receipt = idempotency_key and digest([token and token.id, idempotency_key])
        job = service.submit(_order(service, body), receipt)
        return reply(_summary(job, service.hardware()), 202, {"Location": f"/v1/jobs/{job.id}"})

    @app.get("/v1/jobs", response_model=Page[JobSummary], tags=["jobs"])
    def list_jobs(
        request: Request, state: JobState | None = None, cursor: Cursor = None, limit: Limit = 50
    ) -> Response:
        """Lists jobs, the newest first."""
        jobs, hardware = queue.latest(state, before_moment(cursor), limit + 1), service.hardware()
        return page(
            request, jobs, limit, lambda j: (j.created_at, j.id), lambda j: _summary(j, hardware)
        )

    @app.get("/v1/jobs/{job_id}", response_model=JobStatus, tags=["jobs"])
    def get_job(job_id: str, request: Request) -> Response:
        """Gives a job's state, and the result so far for each of its workloads."""
        return tagged(request, reply(status(job_id)))

    @app.post("/v1/jobs/{job_id}/cancel", response_model=JobStatus, tags=["jobs"])
    def cancel_job(job_id: str) -> Response:
        """Cancels a job, unless it has ended. A running job first stores its best so far."""
        queue.cancel(checked_id(job_id, "job"))
        return reply(status(job_id))

    @app.get(
        "/v1/jobs/{job_id}/summary",
        response_model=Summary,
        responses={200: {"content": {"text/csv": {}}}},
        tags=["jobs"],
    )
    def summarize_job(
        job_id: str, request: Request, format: Literal["json", "csv"] = "json"
    ) -> Response:
        """Gives a table of each workload's count, latency and share of the job's total."""
        _, items = found(queue.get(checked_id(job_id, "job")), "job")
        table = summarize((item.workload["name"], item.weight, item.result) for item in items)
        for row in table["rows"]:
            own = [items[position] for position in row["positions"]]
            names = (name for item in own for name in (item.workload["name"], *item.twin_names))
            row |= {"names": list(dict.fromkeys(names)), "alias": alias_key(own[0].workload)}
        return tagged(
            request,
            reply(table) if format == "json" else Response(as_csv(table), media_type="text/csv"),
        )

    @app.get("/v1/jobs/{job_id}/trials", response_model=Page[TrialRecord], tags=["jobs"])
    def list_job_trials(
        job_id: str, request: Request, cursor: Cursor = None, limit: Limit = 100
    ) -> Response:
        """Lists a job's trials, the oldest first."""
        found(queue.events(checked_id(job_id, "job"), 0, 0), "job")
        trials = service.catalog.trials(after_number(cursor), limit + 1, job_id=job_id)
        return page(request, trials, limit, itemgetter("id"), trial_record)

    @app.get("/v1/jobs/{job_id}/charts", response_model=JobCharts, tags=["jobs"])
    def chart_job(job_id: str, request: Request, after: _EventNumber = 0) -> Response:
        """Gives each workload's best latency over time, and a sample of the job's trials."""
        found(queue.events(checked_id(job_id, "job"), 0, 0), "job")
        with collector_paused():
            sample = sampled_trials(service.database, job_id=job_id)
            return tagged(request, reply(job_curves(service.database, job_id, after) | sample))

    @app.get(
        "/v1/jobs/{job_id}/events",
        response_class=StreamingResponse,
        responses={200: {"content": {"text/event-stream": {}}}},
        tags=["jobs"],
    )
    async def follow_job(
        job_id: str,
        after: _EventNumber = 0,
        last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0,
    ) -> Response:
        """Streams server-sent `state`, `progress` and `result` events until the job has ended."""
        checked_id(job_id, "job")

        async def read_after(number: int, limit: int = _EVENTS_AT_ONCE) -> _Events:
            return await to_thread.run_sync(
                queue.events, job_id, number, limit, limiter=one_thread()
            )

        found(await read_after(0, 0), "job")
        events = _event_stream(read_after, max(after, last_event_id))
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")

    @app.post(
        "/v1/workloads",
        response_model=BatchListing,
        openapi_extra={"requestBody": _BINARY},
        tags=["jobs"],
    )
    async def read_workloads(
        request: Request,
        name: Annotated[
            str, Query(max_length=255, description="The file's name, whose suffix tells its kind.")
        ] = "the upload",
        op: Annotated[str | None, Query(description="The op for rows that name none.")] = None,
        dim: Annotated[
            list[str] | None, Query(description="A model's symbolic size, like batch=1.")
        ] = None,
    ) -> Response:
        """Lists the workloads of the batch file or ONNX model in the body. It queues nothing."""
        return reply(service.work.read_file(await request.body(), name, op, dim or []))
