"""The routes of studies: `tune_parameters` as ask and tell, for callers that measure kernels."""

from fastapi import FastAPI, Response

from server.replies import checked_id, found, reply
from server.service import Service
from tuner.messages import Asked, AskRequest, StudyRequest, StudyStatus, TellRequest


def _reply(document: object) -> Response:
    return reply(found(document, "study"))


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/studies", status_code=201, response_model=StudyStatus, tags=["studies"])
    def define_study(body: StudyRequest) -> Response:
        """Defines a study, which starts from the stored trials of its key and device.

        The same definition always gives the same study.
        """
        study = found(service.work.define_study(dict(body)), "study")
        return reply(study, 201, {"Location": f"/v1/studies/{study['id']}"})

    @app.get("/v1/studies/{study_id}", response_model=StudyStatus, tags=["studies"])
    def get_study(study_id: str) -> Response:
        """Gives a study's number of trials and its best configuration so far."""
        return _reply(service.work.study(checked_id(study_id, "study")))

    @app.post("/v1/studies/{study_id}/ask", response_model=Asked, tags=["studies"])
    def ask_study(study_id: str, body: AskRequest | None = None) -> Response:
        """Gives configurations to measure."""
        return _reply(service.work.ask(checked_id(study_id, "study"), body.count if body else 1))

    @app.post("/v1/studies/{study_id}/tell", response_model=StudyStatus, tags=["studies"])
    def tell_study(study_id: str, body: TellRequest) -> Response:
        """Stores measured latencies. A configuration keeps its first, so a repeat is harmless."""
        results = [dict(result) for result in body.results]
        return _reply(service.work.tell(checked_id(study_id, "study"), results))
