"""A compiled kernel runs through tilewright_runtime alone, beside an application's own modules."""

import os
import pickle
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from codegen.binary import build
from tensor_ir.workload import Workload
from tests.building import epilogue, matmul, planned, stage
from tilewright_runtime.cpu.loader import Tensors

ROOT = Path(__file__).parents[2]
OWN_MODULES = ("db", "server", "codegen")
LOOPS = "a0:1p | r0:1 a1:4u a1:1v"

APPLICATION = """
import importlib, pickle, pkgutil, sys
from pathlib import Path

import numpy as np

import tilewright_runtime
from tilewright_runtime.arguments import as_input
from tilewright_runtime.cpu.loader import Caller, Executable

binary, tensors, (x, weights) = pickle.loads(Path("kernel.pickle").read_bytes())
(first, second), (result,) = tensors.inputs, tensors.outputs
caller = Caller(Executable(tensors, binary), {second.name: as_input(second, weights)}, (first,))
out = np.empty(result.shape, result.array_dtype)
assert caller.call(caller.new_frame(), as_input(first, x), out)

for module in pkgutil.walk_packages(tilewright_runtime.__path__, "tilewright_runtime."):
    importlib.import_module(module.name)
imported = {name.partition(".")[0] for name in sys.modules}

import codegen, db, server
Path("report.pickle").write_bytes(pickle.dumps((out, imported, {codegen.OWNER, db.OWNER, server.OWNER})))
"""


def tilewright_packages():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    return set(settings["tool"]["importlinter"]["root_packages"])


@pytest.mark.parametrize(
    ("dtype", "stages"),
    [
        ("float32", [stage("s0", LOOPS, packs=[(1, 0)])]),
        ("bfloat16", [stage("s0.wide", LOOPS, packs=[(1, 0)]), epilogue("s0", "s0.wide")]),
    ],
)
def test_a_pickled_binary_runs_beside_an_applications_own_modules(tmp_path, dtype, stages):
    workload = matmul(24, 16, 8, dtype=dtype, constants=["B"])
    binary = build(planned(workload, *stages))
    assert binary.packed_bytes and binary.bind_inputs  # so both entry points have work to do
    program = Workload.parse(workload).program
    tensors = Tensors(program.inputs, program.outputs)
    rng = np.random.default_rng(0)
    # The sums of such small whole numbers are exact in both dtypes.
    x, weights = (rng.integers(-3, 4, t.shape).astype(t.array_dtype) for t in tensors.inputs)
    (tmp_path / "kernel.pickle").write_bytes(pickle.dumps((binary, tensors, (x, weights))))
    (tmp_path / "application.py").write_text(APPLICATION)
    for name in OWN_MODULES:
        (tmp_path / f"{name}.py").write_text("OWNER = 'the application'\n")

    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "application.py"], cwd=tmp_path, env=environment, check=True)

    out, imported, owners = pickle.loads((tmp_path / "report.pickle").read_bytes())
    np.testing.assert_array_equal(out.astype(float), x.astype(float) @ weights.astype(float))
    assert imported & tilewright_packages() == {"tilewright_runtime"}
    assert owners == {"the application"}
