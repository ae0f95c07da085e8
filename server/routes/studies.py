"""`tune_parameters` as ask and tell, for compilers that measure their own kernels."""

from fastapi import FastAPI, Response

from server.replies import checked_id, found, reply
from server.service import Service
from tuner.messages import Asked, AskRequest, StudyRequest, StudyStatus, TellRequest


def add_routes(app: FastAPI, service: Service) -> None:
    async def about(study_id: str, method: str, *arguments: object) -> Response:
        document = await service.clerk.call(method, checked_id(study_id, "study"), *arguments)
        return reply(found(document, "study"))

    @app.post("/v1/studies", status_code=201, response_model=StudyStatus, tags=["studies"])
    async def define_study(body: StudyRequest) -> Response:
        """The same definition gives the same study. It starts from the trials of its key and device."""
        study = await service.clerk.call("define_study", dict(body))
        return reply(study, 201, {"Location": f"/v1/studies/{study['id']}"})

    @app.get("/v1/studies/{study_id}", response_model=StudyStatus, tags=["studies"])
    async def get_study(study_id: str) -> Response:
        return await about(study_id, "study")

    @app.post("/v1/studies/{study_id}/ask", response_model=Asked, tags=["studies"])
    async def ask_study(study_id: str, body: AskRequest | None = None) -> Response:
        """Gives configurations to measure."""
        return await about(study_id, "ask", body.count if body else 1)

    @app.post("/v1/studies/{study_id}/tell", response_model=StudyStatus, tags=["studies"])
    async def tell_study(study_id: str, body: TellRequest) -> Response:
        """A configuration keeps its first result, so a repeat is harmless."""
        return await about(study_id, "tell", [dict(result) for result in body.results])
