"""Uses each dependency as a user would. `.ci/check-lower-bounds` runs this with the oldest allowed.

The name does not start with `test_`, so that pytest collects this file only when it is named.
"""

import json
import os
import subprocess
from importlib import metadata

import httpx
import ml_dtypes
import numpy as np
import onnx
import pytest
import yaml
from packaging.version import Version
from typer.testing import CliRunner

import tilewright as tw
from tests.processes import Daemon, run
from tests.release.requirements import required
from tests.release.shipped_scores import shipped_scores
from tests.release.surface import SEPARATOR
from tilewright.cli.main import app

MATMUL = {"op": "matmul", "m": 24, "n": 32, "k": 16}
A = np.arange(24 * 16, dtype=np.float32).reshape(24, 16) % 7
B = np.arange(16 * 32, dtype=np.float32).reshape(16, 32) % 5


def output_of(*words):
    done = run(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_installed_version_is_the_declared_minimum():
    """A bound that names no release, or one with no wheel, would leave a later release to be tried."""
    requirements = required(*os.environ["TRIED_EXTRAS"].split())
    declared = {
        name: [Version(bound.version) for bound in requirement.specifier if bound.operator == ">="]
        for name, requirement in requirements.items()
    }
    assert {name: [Version(metadata.version(name))] for name in requirements} == declared


def test_every_command_prints_its_help(release):
    assert "Search for the fastest kernel" in output_of("--help")
    for path, facts in release.surface.items():
        section, *words = path.split(SEPARATOR)
        if section == "command" and not facts and "argument 1" not in words:
            result = CliRunner().invoke(app, [*words, "--help"], catch_exceptions=False)
            assert (result.exit_code, result.output[:6]) == (0, "Usage:"), path
    refused = CliRunner().invoke(app, ["tune", "--no-such-flag"], catch_exceptions=False)
    assert refused.exit_code == 2 and "--no-such-flag" in refused.output


def test_the_shipped_model_scores_as_it_does_with_the_pinned_versions():
    command = [os.environ["PINNED_PYTHON"], "-m", "tests.release.shipped_scores"]
    pinned = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert len(set(pinned)) > 1
    assert shipped_scores() == pytest.approx(pinned, abs=1e-6)


def test_it_tunes_plain_loops():
    @tw.jit(seconds=1)
    def sweep(x):
        for _ in range(9):
            for i in range(1, len(x), 2):
                x[i] = (x[i - 1] + x[i]) / 2

    sweep(ours := A.ravel().copy())
    sweep.py_func(theirs := A.ravel().copy())
    assert np.allclose(ours, theirs) and "checked against Numba" in sweep.report()


def test_it_tunes_learns_backs_up_and_restores(tmp_path):
    batch = tmp_path / "layers.yaml"
    batch.write_text(f"- {MATMUL}\n- {{op: dense, m: 8, n: 32, k: 16, activation: gelu}}")
    output_of("batch", batch, "--trials", 4)
    for work in yaml.safe_load(
        batch.read_text()
    ):  # a batch may give one of them too few to learn from
        tw.tune(work, trials=24)
    assert json.loads(output_of("model", "eval", "--folds", 2, "--json"))
    output_of("db", "backup", backup := tmp_path / "backup.db")
    output_of("db", "restore", backup, "--db", restored := tmp_path / "restored.db")
    kernel = tw.lookup(MATMUL, db=restored)
    assert kernel.match == "exact" and np.array_equal(kernel(A, B), A @ B)
    neighbour = tw.lookup(MATMUL | {"m": 23}, db=restored)
    assert neighbour.origin["model"] == "pretrained"
    assert np.array_equal(neighbour(A[:23], B), A[:23] @ B)
    assert tw.tune(MATMUL, trials=2, db=restored, progress=True).checked


def test_a_study_finds_the_best_configuration():
    best = tw.tune_parameters({"block": range(1, 31)}, lambda c: 1 + (c["block"] - 9) ** 2, 30)
    assert best.config == {"block": 9}


class OnlyDLPack:
    """A tensor of some other library, which offers its memory through DLPack alone."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_a_kernel_reads_and_writes_dlpack_tensors():
    out = np.zeros((24, 32), np.float32)
    tw.lookup(MATMUL)(OnlyDLPack(A), B, out=OnlyDLPack(out))
    assert np.array_equal(out, A @ B)


def test_a_bfloat16_model_is_read_as_bfloat16(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        layer (bfloat16[24, 16] x) => (bfloat16[24, 32] y) { y = MatMul(x, w) }
    """)
    weights = B.astype(ml_dtypes.bfloat16).tobytes()
    model.graph.initializer.append(
        onnx.helper.make_tensor("w", onnx.TensorProto.BFLOAT16, B.shape, weights, raw=True)
    )
    onnx.save(model, path := tmp_path / "layer.onnx")
    (entry,) = json.loads(output_of("batch", path, "--dry-run", "--json"))["workloads"]
    kernel = tw.lookup(entry["workload"])
    tensors = kernel.workload.inputs + kernel.workload.outputs
    assert [tensor.dtype for tensor in tensors] == ["bfloat16"] * 3
    product = kernel(A.astype(ml_dtypes.bfloat16), B.astype(ml_dtypes.bfloat16))
    assert np.array_equal(product, (A @ B).astype(ml_dtypes.bfloat16))


def test_a_service_on_postgresql_runs_a_job_on_a_cluster_with_tls(postgres, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CERTIFICATES", str(tmp_path / "keys"))
    monkeypatch.setenv("TILEWRIGHT_DB", postgres.new_database())
    with (
        Daemon("cluster", "--port", 0) as scheduler,
        Daemon("serve", "--port", 0, "--cluster", scheduler.address) as server,
        Daemon("worker", scheduler.address),
        tw.Client(server.address) as client,
        httpx.Client(base_url=server.address, timeout=60, trust_env=False) as http,
    ):
        job = client.submit(MATMUL, trials=4)
        assert client.lookup({"op": "softmax", "m": 8, "n": 32}).match == "predicted"
        assert client.wait(job, timeout_s=300)["state"] == "succeeded"
        assert list(client.events(job))[-1]["state"] == "succeeded"
        kernel = client.lookup(MATMUL)
        assert kernel.match == "exact" and np.array_equal(kernel(A, B), A @ B)
        assert len(list(client.trials(job))) == 4
        for path in ("/", "/healthz", "/metrics", "/v1/jobs?state=succeeded&limit=1"):
            assert http.get(path).status_code == 200, path
        assert http.post("/v1/lookup", json={"workload": 3}).status_code == 422
        read = http.post("/v1/workloads", params={"name": "a.csv"}, content="op,m,n\nsoftmax,4,8\n")
        assert len(read.json()["workloads"]) == 1
