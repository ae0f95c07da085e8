import socket
import subprocess
import time

import httpx
import pytest
from starlette.testclient import TestClient

import tilewright as tw
from db.tokens import Tokens
from server.app import create_app
from server.settings import Settings
from tests.building import matmul, require_program
from tests.processes import Daemon, run
from tests.storing import store

LOOKUP = {"workload": matmul(8, 8, 8), "target": "cpu:avx2"}
JOB = {"workloads": [matmul(8, 8, 8)]}


def serving(database, **settings):
    return TestClient(
        create_app(database, Settings(runner=None, **settings)), "http://127.0.0.1:8000"
    )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "tuner.example", "Origin": "https://tuner.example"}, 200),
        ({"Origin": "http://127.0.0.1:8000"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_only_its_own_host_and_origin_are_served(database, headers, status):
    with serving(database, allowed_hosts=frozenset(["tuner.example"])) as client:
        assert client.get("/metrics", headers=headers).status_code == status


@pytest.mark.slow
def test_each_scope_allows_what_it_says(any_database):
    task, tokens = store(any_database, 8), Tokens(any_database)
    secrets = {scope: tokens.create(scope, scope)[1] for scope in ("read", "tune", "admin")}
    with serving(any_database, requires_tokens=True) as client:

        def statuses(method, path, body=None):
            headers = [
                {},
                *({"Authorization": f"Bearer {s}"} for s in ("wrong", *secrets.values())),
            ]
            return [client.request(method, path, json=body, headers=h).status_code for h in headers]

        assert statuses("GET", "/") == statuses("GET", "/healthz") == [200] * 5
        assert (
            statuses("POST", "/v1/lookup", LOOKUP)
            == statuses("GET", "/metrics")
            == [401, 401, 200, 200, 200]
        )
        assert statuses("POST", "/v1/lookup", LOOKUP | {"tune_on_miss": True}) == [
            401,
            401,
            403,
            200,
            200,
        ]
        assert statuses("POST", "/v1/jobs", JOB) == [401, 401, 403, 202, 202]
        assert statuses("GET", "/v1/tokens") == [401, 401, 403, 403, 200]
        assert statuses("DELETE", f"/v1/schedules/{task.key}") == [401, 401, 403, 403, 204]


@pytest.mark.slow
def test_the_token_commands(db_path, monkeypatch):
    refused = run("serve", "--host", "192.0.2.1")  # it stops before it would bind
    assert refused.returncode == 2 and "takes tokens" in refused.stderr
    monkeypatch.setenv(
        "TILEWRIGHT_TOKEN",
        secret := run("token", "create", "me", "--scope", "admin").stdout.strip(),
    )
    with Daemon("serve", "--port", 0, "--require-tokens", "--no-runner") as server:
        assert (
            run("token", "revoke", secret.split("_")[1], "--server", server.address).returncode == 0
        )
        time.sleep(1)
        answer = httpx.get(
            f"{server.address}/v1/jobs",
            headers={"Authorization": f"Bearer {secret}"},
            trust_env=False,
        )
        assert (answer.status_code, answer.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_every_listed_target_can_be_asked_for_before_a_worker_has_joined(database):
    with serving(database) as client:
        for target in client.get("/v1/targets").json()["items"]:
            answer = client.post("/v1/jobs", json=JOB | {"target": target["id"]})
            assert answer.status_code == 202, answer.text


@pytest.mark.slow
def test_the_client_trusts_the_named_certificates_on_loopback_and_uses_no_proxy(
    tmp_path, monkeypatch
):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    subprocess.run(
        [
            require_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes",
            "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1",
            "-keyout", key, "-out", certificate,
        ],
        check=True,
        capture_output=True,
    )  # fmt: skip
    (both := tmp_path / "server.pem").write_text(certificate.read_text() + key.read_text())
    with (
        Daemon("serve", "--port", 0, "--no-runner", "--tls-certificate", both) as server,
        socket.create_server(("127.0.0.1", 0)) as deaf_proxy,
    ):
        with (
            tw.Client(server.address) as client,
            pytest.raises(tw.ServerError, match="CERTIFICATE"),
        ):
            client.workers()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{deaf_proxy.getsockname()[1]}")
        monkeypatch.setenv("NO_PROXY", "")
        with tw.Client(server.address) as client:
            assert client.workers() == []
