"""The routes that list, explain, export and delete stored results."""

from operator import itemgetter
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import PlainTextResponse

from codegen import GENERATOR_VERSION
from codegen.exports import check_format
from db.catalog import Listed
from db.job_charts import sampled_trials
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
from server.routes.jobs import trial_record
from server.service import Service
from tensor_ir.disturbance import is_disturbed
from tuner.messages import (
    ExportRequest,
    Page,
    ScheduleDetail,
    ScheduleSummary,
    TrialRecord,
    TrialSample,
)

_Alias = Annotated[
    str | None,
    Query(pattern="^[0-9a-f]{32}$", description="One of its `aliases`, whose names it then has."),
]


def _searched(description: str) -> Any:
    return Query(max_length=200, pattern=r"^[^\x00]*$", description=description)


def _file(exported: tuple[str, str] | None) -> Response:
    name, text = found(exported, "schedule")
    return PlainTextResponse(text, headers={"Content-Disposition": f'inline; filename="{name}"'})


def _summary(result: Listed) -> dict[str, Any]:
    is_stale = result.generator_version != GENERATOR_VERSION
    return {
        "id": result.id,
        "name": result.name,
        "names": list(dict.fromkeys([result.name, *(alias.name for alias in result.aliases)])),
        "from_op": next((alias.from_op for alias in result.aliases if alias.from_op), None),
        "input_shapes": result.input_shapes,
        "dims": result.dims,
        "target": result.target.to_json(),
        "latency_s": None if is_stale else result.latency_s,
        "disturbed": not is_stale and is_disturbed(result.latency_s),
        "stale": is_stale,
        "measured_at": result.measured_at,
    }


def add_routes(app: FastAPI, service: Service) -> None:
    catalog = service.catalog

    @app.get("/v1/schedules", response_model=Page[ScheduleSummary], tags=["schedules"])
    def list_schedules(
        request: Request,
        name: Annotated[str, _searched("A part of any of its names, or of its op.")] = "",
        q: Annotated[str, _searched("Words to find among its names, op, tensors and sizes.")] = "",
        target: Annotated[
            str, Query(pattern="^([0-9a-f]{32})?$", description="The id of a target.")
        ] = "",
        cursor: Cursor = None,
        limit: Limit = 50,
    ) -> Response:
        """Lists the stored results, the latest first."""
        results = catalog.latest(before_moment(cursor), limit + 1, name, target, q)
        return page(request, results, limit, lambda r: (r.measured_at, r.id), _summary)

    @app.get("/v1/schedules/{schedule_id}", response_model=ScheduleDetail, tags=["schedules"])
    def get_schedule(schedule_id: str, request: Request, alias: _Alias = None) -> Response:
        """Gives a stored result, with all that `tilewright explain` shows."""
        described = service.work.describe(checked_id(schedule_id, "schedule"), alias)
        return tagged(request, reply(found(described, "schedule")))

    @app.get(
        "/v1/schedules/{schedule_id}/export/{format}",
        response_class=PlainTextResponse,
        tags=["schedules"],
    )
    def export_schedule(
        schedule_id: str, format: str, request: Request, alias: _Alias = None
    ) -> Response:
        """Gives a stored result as source code.

        It has the names and the order of inputs that it was tuned with, or those of the `alias`.
        """
        key = checked_id(schedule_id, "schedule")
        return tagged(request, _file(service.work.export(key, check_format(format), None, alias)))

    @app.post(
        "/v1/schedules/{schedule_id}/export/{format}",
        response_class=PlainTextResponse,
        tags=["schedules"],
    )
    def export_schedule_as(schedule_id: str, format: str, body: ExportRequest) -> Response:
        """Gives a stored result as source code, with your own workload's names and order of inputs.

        Your workload must compute the same thing, at the same sizes.
        """
        key = checked_id(schedule_id, "schedule")
        return _file(service.work.export(key, check_format(format), body.workload))

    @app.get(
        "/v1/schedules/{schedule_id}/trials", response_model=Page[TrialRecord], tags=["schedules"]
    )
    def list_schedule_trials(
        schedule_id: str, request: Request, cursor: Cursor = None, limit: Limit = 100
    ) -> Response:
        """Lists all the trials that competed for this result, the oldest first."""
        found(catalog.has_result(checked_id(schedule_id, "schedule")) or None, "schedule")
        trials = catalog.trials(after_number(cursor), limit + 1, task_key=schedule_id)
        return page(request, trials, limit, itemgetter("id"), trial_record)

    @app.get("/v1/schedules/{schedule_id}/sample", response_model=TrialSample, tags=["schedules"])
    def sample_schedule_trials(schedule_id: str, request: Request) -> Response:
        """Gives the predicted and the measured latency of up to 1,000 of its trials."""
        found(catalog.has_result(checked_id(schedule_id, "schedule")) or None, "schedule")
        return tagged(request, reply(sampled_trials(service.database, task_key=schedule_id)))

    @app.delete("/v1/schedules/{schedule_id}", status_code=204, tags=["schedules"])
    def delete_schedule(schedule_id: str) -> None:
        """Deletes a result with its trials, so that the next job for it starts afresh."""
        found(catalog.forget(checked_id(schedule_id, "schedule")) or None, "schedule")
