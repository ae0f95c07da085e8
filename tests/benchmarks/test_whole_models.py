"""The whole-model benchmark gives a row for each model, also for one that is refused."""

import importlib.util
import sys

import numpy as np
import onnx
import pytest

from tests.building import require_module
from tests.linked_models import random_array
from tests.model_graph.onnx_models import model


def test_sizes_are_fixed_and_inputs_are_valid(tmp_path):
    from benchmarks.whole_models import _job

    text = "g (int64[n,tokens] ids, int64[n,tokens] mask) => (y) { y = Gather(table, ids) }"
    onnx.save(model(text, table=(50, 4)), path := tmp_path / "model.onnx")
    job = _job(path, 8, {"tokens": 16})
    assert job.dims == {"n": 8, "tokens": 16}
    assert 1 < job.feed["ids"].max() < 50
    assert np.array_equal(job.feed["mask"], np.ones((8, 16)))
    with pytest.raises(SystemExit, match="--dim tokens=N"):
        _job(path, 8, {})


@pytest.mark.slow
def test_the_table_has_figures_and_refusals(tmp_path, monkeypatch, capsys):
    # OpenVINO is only imported by the benchmark's children, which keep its telemetry off.
    from benchmarks import whole_models

    require_module("onnxruntime")
    if not importlib.util.find_spec("openvino"):
        pytest.skip("OpenVINO is not installed")
    for name, operator in (("dense", "MatMul"), ("unknown", "custom.Product")):
        text = f"g (float[n,8] x) => (float[n,8] y) {{ y = {operator}(x, w) }}"
        onnx.save(model(text, w=random_array(8, 8)), tmp_path / f"{name}.onnx")
    files = sorted(map(str, tmp_path.glob("*.onnx")))
    monkeypatch.setattr(sys, "argv", ["", *files, "--batch", "4", "--timing-seconds", "0"])
    whole_models.main()
    *_, dense, unknown, _, summary = capsys.readouterr().out.splitlines()
    cells = dense.strip("| ").split(" | ")
    assert cells[:2] == ["dense", "4"]
    assert float(cells[6]) < 1e-5
    assert unknown.startswith("| unknown | 4 | refused: InputError")
    assert "in 1 of 2 rows: geometric mean" in summary
