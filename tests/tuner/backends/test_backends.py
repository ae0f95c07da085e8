"""A backend is one folder and one line, and nothing else asks what kind a target is."""

import ast
import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import tilewright as tw
from tensor_ir.targets.kinds import KINDS
from tensor_ir.targets.matching import served_as, waiting_for
from tests.building import matmul
from tests.tuner.backends.narrow import NarrowBackend, NarrowTarget
from tilewright.cli.main import app
from tuner.backends import BACKENDS, register
from tuner.local_site import LocalSite

CHECKOUT = Path(__file__).parents[3]
PACKAGES = (
    "tilewright server tuner cost_model measure db codegen search_space model_graph tensor_ir "
    "tilewright_runtime"
)
HARDWARE_TYPES = {
    "Target",
    "GpuTarget",
    "Plan",
    "GpuPlan",
    "Binary",
    "GpuBinary",
    "CpuKernel",
    "GpuKernel",
}


@pytest.fixture
def third_backend():
    register(NarrowBackend())
    yield
    del BACKENDS["narrow"], KINDS["narrow"]


def command(*words):
    result = CliRunner().invoke(app, [*words, "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.slow
def test_a_registered_backend_tunes_stores_and_runs(third_backend):
    work, a = matmul(24, 24, 24), np.arange(24 * 24, dtype=np.float32).reshape(24, 24) % 5
    assert tw.lookup(work, target="narrow").match == "predicted"
    tw.tune(work, trials=6, target="narrow")
    kernel = tw.lookup(work, target="narrow")
    assert kernel.match == "exact" and kernel.checked and isinstance(kernel.target, NarrowTarget)
    assert np.array_equal(kernel(a, a), a @ a)
    assert json.loads(kernel.export("json"))["target"]["kind"] == "narrow"

    assert tw.lookup(work).match == "predicted"  # kinds do not lend each other results
    words = "matmul", "m=24", "n=24", "k=24"
    assert command("explain", *words, "--target", "narrow")["latency_s"] == kernel.latency_s
    assert command("lookup", *words, "--target", "narrow:small")["target"]["name"] == "narrow:small"
    assert command("target", "narrow")["id"] == kernel.target.key


def test_a_registered_backend_is_offered_to_jobs(third_backend):
    present = {hardware.kind: hardware for hardware in LocalSite().workers().values()}
    assert served_as("narrow", present["narrow"]) == present["narrow"]
    assert served_as(present["narrow"], present["cpu"]) is None
    assert waiting_for("narrow", [present["cpu"]]).startswith("a worker with any narrow core")


def kind_tests(source):
    """The lines that test a value for one backend's class, or a `kind` for one backend's name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
            if {n.id for n in ast.walk(node.args[1]) if isinstance(n, ast.Name)} & HARDWARE_TYPES:
                yield node.lineno
        elif isinstance(node, ast.MatchClass) and ast.unparse(node.cls) in HARDWARE_TYPES:
            yield node.lineno
        elif isinstance(node, ast.Compare):
            sides = [ast.unparse(side) for side in (node.left, *node.comparators)]
            names_kind = any(repr(kind) in side for kind in KINDS for side in sides)
            if names_kind and any(side.endswith(("kind", "target")) for side in sides):
                yield node.lineno


def test_nothing_branches_on_the_kind_of_target():
    offending = (
        "isinstance(p, Plan | int)\nx.kind == 'cuda'\nkind in ('cpu', 'x')\na.kind == b.kind"
    )
    assert sorted(kind_tests(offending)) == [1, 2, 3]
    files = [path for name in PACKAGES.split() for path in (CHECKOUT / name).rglob("*.py")]
    assert [f"{path}:{line}" for path in files for line in kind_tests(path.read_text())] == []
