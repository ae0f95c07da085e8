"""`tilewright serve`."""

import gc
import ipaddress
import socket
import ssl
import sys
from dataclasses import replace
from pathlib import Path

import uvicorn

from db.connection import Database
from db.tokens import Tokens
from server.app import create_app
from server.settings import Settings
from tensor_ir.errors import InputError, TuningError, shown
from tilewright.storage import database_location
from tuner.jobs.process import cluster_problem

_REQUESTS_END_S = 1  # at shutdown; their clients try again, or resume their streams elsewhere
_SWITCH_S = 0.001  # how long a thread that reads a job's events may hold up a lookup


def serve(
    host: str, port: int, db: str | None, certificate: Path | None, settings: Settings
) -> None:
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise InputError(f"host must be an IP address or localhost, not {shown(host)}") from None
    settings = replace(
        settings,
        requires_tokens=settings.requires_tokens or not address.is_loopback,
        starts_ready=True,
    )
    _check_certificate(certificate)
    _check_cluster(settings)
    with Database(database_location(db)) as database:
        if settings.requires_tokens and all(token.revoked_at for token in Tokens(database).all()):
            raise InputError(
                f"serving on {host} takes tokens, and {database.name} has none; make one with "
                f"`tilewright token create NAME --scope tune`"
            )
        config = uvicorn.Config(
            create_app(database, settings), log_level="warning", access_log=False, proxy_headers=False,
            ws="none", ssl_certfile=certificate, timeout_graceful_shutdown=_REQUESTS_END_S,
        )  # fmt: skip
        listener = _listen(address, port)
        name = f"[{address}]" if address.version == 6 else address
        url = f"http{'s' * bool(certificate)}://{name}:{listener.getsockname()[1]}"
        print(f"Serving {database.name} at {url}", file=sys.stderr, flush=True)
        if not (address.is_loopback or certificate):
            print(
                "Tokens will travel in the clear; see --tls-certificate.",
                file=sys.stderr,
                flush=True,
            )
        sys.setswitchinterval(_SWITCH_S)
        gc.freeze()  # or each full collection would walk all that was imported, for 50 ms
        uvicorn.Server(config).run([listener])


def _listen(address: ipaddress.IPv4Address | ipaddress.IPv6Address, port: int) -> socket.socket:
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        listener = socket.create_server((str(address), port), family=family)
    except OSError as error:
        raise TuningError(
            f"cannot listen on {address} port {port}: {error.strerror}; try another --port"
        ) from None
    # Accepted sockets inherit this. Without it, each reply waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _check_certificate(certificate: Path | None) -> None:
    try:
        if certificate:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate)
    except OSError as error:
        raise InputError(
            f"{certificate} must hold a certificate and its key as PEM: {error.strerror}"
        ) from None


def _check_cluster(settings: Settings) -> None:
    """In a child, so that this process never loads Dask. A scheduler that is away may still come."""
    if (
        settings.runner
        and settings.runner.cluster
        and (problem := cluster_problem(settings.runner))
    ):
        print(f"Jobs will wait: {problem}", file=sys.stderr, flush=True)
