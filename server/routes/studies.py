"""The routes of studies: `tune_parameters` as ask and tell, for callers that measure kernels."""

from typing import TYPE_CHECKING, Annotated, Literal

from fastapi import FastAPI, Query, Request, Response

from db.studies import Overview, Result, Studies
from server.replies import Cursor, Limit, before_moment, checked_id, found, page, reply, tagged
from server.service import Service
from tensor_ir.canonical import digest
from tuner.collector import collector_paused
from tuner.messages import Page
from tuner.parameters import report
from tuner.parameters.messages import (
    Asked,
    AskRequest,
    ReleaseRequest,
    StudyOverview,
    StudyReport,
    StudyRequest,
    StudyStatus,
    TellRequest,
)

if TYPE_CHECKING:
    from tuner.parameters.shared import SharedStudy

_Name = Annotated[str, Query(min_length=1, max_length=1000, pattern=r"^[^\x00]+$")]


def _place(study: Overview) -> tuple[float, str]:
    return float(study.last_at), digest([study.key, study.device])


def add_routes(app: FastAPI, service: Service) -> None:
    studies = Studies(service.database)

    def opened(study_id: str) -> "SharedStudy":
        return found(service.work.study(checked_id(study_id, "study")), "study")

    def status(study_id: str) -> dict[str, object]:
        return {"id": study_id} | opened(study_id).status()

    @app.post("/v1/studies", status_code=201, response_model=StudyStatus, tags=["studies"])
    def define_study(body: StudyRequest) -> Response:
        """Defines a study, which starts from the stored trials of its key and device.

        The same definition always gives the same study.
        """
        study_id = service.work.define_study(dict(body))
        return reply(status(study_id), 201, {"Location": f"/v1/studies/{study_id}"})

    @app.get("/v1/studies", response_model=Page[StudyOverview], tags=["studies"])
    def list_studies(request: Request, cursor: Cursor = None, limit: Limit = 50) -> Response:
        """Lists each key and device that has trials, with the one that had the latest first."""
        before, listed = (
            before_moment(cursor),
            sorted(studies.overviews(), key=_place, reverse=True),
        )
        listed = [study for study in listed if before is None or _place(study) < before]
        return page(request, listed, limit, _place, Overview._asdict)

    @app.get(
        "/v1/studies/report",
        response_model=StudyReport,
        responses={200: {"content": {"text/csv": {}}}},
        tags=["studies"],
    )
    def report_study(
        key: _Name, device: _Name, request: Request, format: Literal["json", "csv"] = "json"
    ) -> Response:
        """Gives the progress under a key on a device and each parameter's effect, or all its trials."""
        write = report.report if format == "json" else report.as_csv
        with collector_paused():
            written = found(write(studies, key, device), "study", "key and device")
        return tagged(
            request,
            reply(written) if format == "json" else Response(written, media_type="text/csv"),
        )

    @app.get("/v1/studies/{study_id}", response_model=StudyStatus, tags=["studies"])
    def get_study(study_id: str) -> Response:
        """Gives a study's number of trials and its best configuration so far."""
        return reply(status(study_id))

    @app.post("/v1/studies/{study_id}/ask", response_model=Asked, tags=["studies"])
    def ask_study(study_id: str, body: AskRequest | None = None) -> Response:
        """Gives configurations to measure, which no other caller gets while they are held."""
        body = body or AskRequest.model_validate({})
        return reply({"configs": opened(study_id).ask(body.count, body.hold_s)})

    @app.post("/v1/studies/{study_id}/tell", response_model=StudyStatus, tags=["studies"])
    def tell_study(study_id: str, body: TellRequest) -> Response:
        """Stores measured latencies. A configuration keeps its first, so a repeat is harmless."""
        opened(study_id).tell(Result(**dict(result)) for result in body.results)
        return reply(status(study_id))

    @app.post("/v1/studies/{study_id}/release", response_model=StudyStatus, tags=["studies"])
    def release_study(study_id: str, body: ReleaseRequest) -> Response:
        """Gives back configurations that will not be measured, so that the next ask gets them."""
        opened(study_id).release(body.configs)
        return reply(status(study_id))
