"""The routes for those who run the service: the fleet, tokens, health and metrics."""

from typing import Annotated

from fastapi import FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from db.tokens import Receipt, Tokens
from db.workers import live_workers
from server.replies import checked_id, found, reply, tagged
from server.service import Service
from tensor_ir.errors import DatabaseError
from tensor_ir.targets.matching import known_hardware, served_as
from tuner.messages import NewToken, Page, TargetStatus, TokenRequest, TokenStatus, WorkerStatus


def _single_page(request: Request, items: list[dict[str, object]]) -> Response:
    """Gives a short list as one page."""
    return tagged(request, reply({"items": items, "next_cursor": None}))


def add_routes(app: FastAPI, service: Service) -> None:
    tokens = Tokens(service.database)

    @app.get("/v1/workers", response_model=Page[WorkerStatus], tags=["fleet"])
    def list_workers(request: Request) -> Response:
        """Lists the workers that are present, each with its hardware and its current job."""
        workers = live_workers(service.database)
        return _single_page(
            request, [w._asdict() | {"target": w.target.to_json()} for w in workers]
        )

    @app.get("/v1/targets", response_model=Page[TargetStatus], tags=["fleet"])
    def list_targets(request: Request) -> Response:
        """Lists the server's CPU, the workers' hardware, all that has results, and the presets."""
        present, items = service.hardware(), list[dict[str, object]]()
        for key, target in known_hardware(service.catalog.targets()).items():
            least = target.preferring_threads(1)
            able = sum(served_as(least, hardware) is not None for hardware in present)
            items.append(
                {"id": key, "name": target.name, "workers": able, "target": target.to_json()}
            )
        return _single_page(request, items)

    @app.get("/v1/tokens", response_model=Page[TokenStatus], tags=["tokens"])
    def list_tokens(request: Request) -> Response:
        """Lists all tokens, revoked ones included, without their secrets."""
        return _single_page(request, [token._asdict() for token in tokens.all()])

    @app.post("/v1/tokens", status_code=201, response_model=NewToken, tags=["tokens"])
    def create_token(
        body: TokenRequest,
        request: Request,
        idempotency_key: Annotated[
            str | None, Header(max_length=255, description="A repeat with it gets the same token.")
        ] = None,
    ) -> Response:
        """Makes a token. Keep the secret in the reply, since the server does not store it."""
        sender = request.headers.get("authorization", "").partition(" ")[2].strip()
        receipt = Receipt(idempotency_key, sender) if idempotency_key else None
        token, secret = tokens.create(body.name, body.scope, receipt)
        return reply(token._asdict() | {"token": secret}, 201, {"Cache-Control": "no-store"})

    @app.delete("/v1/tokens/{token_id}", status_code=204, tags=["tokens"])
    def revoke_token(token_id: str) -> None:
        """Revokes a token."""
        found(tokens.revoke(checked_id(token_id, "token")) or None, "token")

    @app.get("/healthz", tags=["operations"])
    def health() -> dict[str, str]:
        """Answers 200 while the database answers, and 503 otherwise."""
        try:
            service.catalog.changes()
        except DatabaseError:  # anyone may ask, so this does not name it
            raise HTTPException(503, "the database does not answer") from None
        return {"status": "ok"}

    @app.get("/metrics", response_class=PlainTextResponse, tags=["operations"])
    def metrics() -> Response:
        """Gives the server's metrics in Prometheus's text format."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)
