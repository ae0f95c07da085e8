"""The routes of lookups, their explanations, and the ops that a workload can name."""

import inspect
from typing import Any

from fastapi import FastAPI, Request, Response

from server.access import token_of
from server.lookups import Lookups
from server.replies import reply, tagged
from server.service import Service
from tensor_ir.entries import Entry
from tensor_ir.ops import OPS
from tensor_ir.task import Task
from tuner.batch_files.text import parse_parameters
from tuner.messages import (
    ExplainRequest,
    Explanation,
    LookupAnswer,
    LookupAnswers,
    LookupRequest,
    LookupsRequest,
    OpStatus,
    Page,
)


def _described_op(name: str) -> dict[str, Any]:
    parameters = [
        {"name": own.name, "required": (required := own.default is own.empty)}
        | {"default": None if required else own.default}
        for own in inspect.signature(OPS[name]).parameters.values()
    ]
    summary = (inspect.getdoc(OPS[name]) or "").replace("\n\n", " ").replace("\n", " ")
    return {"name": name, "summary": summary, "parameters": parameters}


def add_routes(app: FastAPI, service: Service) -> None:
    lookups = Lookups(service)

    @app.post("/v1/lookup", response_model=LookupAnswer, tags=["lookups"])
    def look_up(body: LookupRequest, request: Request) -> Response:
        """Gives the stored schedule, else an adapted or a predicted one. It never measures."""
        return lookups.one(body, token_of(request))

    @app.post("/v1/lookups", response_model=LookupAnswers, tags=["lookups"])
    def look_up_many(body: LookupsRequest, request: Request) -> Response:
        """Gives an answer or an error for each workload."""
        return lookups.many(body, token_of(request))

    @app.post("/v1/explain", response_model=Explanation, tags=["lookups"])
    def explain(body: ExplainRequest) -> Response:
        """Gives a lookup's answer with all that `tilewright explain` shows."""
        workload = Entry.parse(body.workload | parse_parameters(body.parameters)).workload
        task = Task(workload, service.target(body.target, body.threads))
        return reply(service.work.explain(task))

    @app.get("/v1/ops", response_model=Page[OpStatus], tags=["lookups"])
    def list_ops(request: Request) -> Response:
        """Lists the ops that a workload can name, with their parameters."""
        return tagged(request, reply({"items": [*map(_described_op, OPS)], "next_cursor": None}))
