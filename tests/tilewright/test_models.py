"""Whole models as a user compiles, saves, loads and runs them."""

import json
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from typer.testing import CliRunner

import tilewright as tw
from tests.model_graph.onnx_models import model
from tests.processes import Daemon, run, start
from tilewright.cli.main import app
from tuner.models import building

NETWORK = """
small (float[batch,4,9,9] image) => (float[batch,5] scores, float[batch,8,9,9] "../map") {
    a = Conv <pads = [1,1,1,1]> (image, w1)
    b = Relu(a)
    alias = Identity(b)
    c = Conv(alias, w2)
    d = Add(c, b)
    gate = GlobalAveragePool(d)
    "../map" = Mul(d, gate)
    same = Identity(d)
    e = MaxPool <kernel_shape = [3,3], strides = [3,3], pads = [1,1,0,0]> (same)
    f = Flatten(e)
    scores = MatMul(f, w3)
}"""
DENSE = "dense (float[16,32] x) => (float[16,24] y) { y = MatMul(x, w) }"


def saved(folder, text, **shapes):
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    onnx.save(model(text, **weights), path := folder / "model.onnx")
    return path


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return saved(
        tmp_path_factory.mktemp("network"), NETWORK, w1=(8, 4, 3, 3), w2=(8, 8, 1, 1), w3=(72, 5)
    )


@pytest.fixture
def dense(tmp_path):
    return saved(tmp_path, DENSE, w=(32, 24))


def assert_right(compiled, path):
    rng = np.random.default_rng(1)
    feed = {t.name: rng.standard_normal(t.shape, np.float32) for t in compiled.inputs}
    expected = ReferenceEvaluator(str(path)).run(None, feed)
    for ours, theirs in zip(compiled.run(feed), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())
    return feed


def test_a_model_is_right_with_its_channels_last(network):
    lines = []
    compiled = tw.compile_model(network, dims={"batch": 2}, progress=lines.append)
    feed = assert_right(compiled, network)
    (first_layer,) = next(compiled.trace(feed))
    assert first_layer.shape == (2, 9, 9, 8)
    assert [line.split()[0] for line in lines] == ["Read", "Compiled", "Checked:"]


def test_a_window_far_larger_than_its_image_costs_only_the_image(tmp_path):
    text = """pool (float[1,8,7,7] x) => (float[1,8,1,1] y) {
        y = AveragePool <kernel_shape = [900,900], strides = [900,900], ceil_mode = 1> (x) }"""
    compiled, x = (
        tw.compile_model(saved(tmp_path, text)),
        np.arange(392, dtype=np.float32).reshape(1, 8, 7, 7),
    )
    np.testing.assert_allclose(compiled.run({"x": x})[0], x.mean((2, 3), keepdims=True), rtol=1e-6)
    assert compiled.profile({"x": x}, runs=1).layers[0].step.work.flops < 2 * x.size


def test_what_a_child_fails_at_is_built_here(network, monkeypatch):
    monkeypatch.setattr(building, "usable_cores", lambda: 2)
    monkeypatch.setattr(building, "_CHILD_TIMEOUT_S", 0)
    assert_right(tw.compile_model(network, dims={"batch": 1}), network)


def test_a_saved_model_loads_beside_a_users_own_modules(dense, tmp_path):
    compiled = tw.compile_model(dense)
    compiled.save(tmp_path / "dense.tw")
    (tmp_path / "db.py").write_text("raise SystemExit('it was imported')")
    script = """
import sys, numpy as np, tilewright as tw
print(tw.load("dense.tw").run({"x": np.ones((16, 32), np.float32)})[0].sum(), tw.InputError.__name__)
print(*{"onnx", "torch", "sqlalchemy", "xgboost", "tensor_ir", "codegen", "tuner"} & sys.modules.keys())
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    expected = compiled.run({"x": np.ones((16, 32), np.float32)})[0].sum()
    assert done.stdout.split() == [str(expected), "InputError"], done.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "leaves sizes open: 'batch'"),
        ({"dims": {"batch": 1.5}}, "the size 'batch' must be a whole number"),
        ({"dims": {"batch": (8, 2)}}, "the end of the range of the size 'batch'"),
        ({"dims": {"batch": "rows + 1"}}, "or a formula of the other sizes"),
        ({"dims": {"batch": (1, 8)}, "expected": {"batch": [9]}}, "an expected batch must"),
        ({"dims": [1]}, "dims must map"),
        ({"seconds": 0}, "seconds must be above 0"),
        ({"precision": "int3"}, "unknown precision 'int3'"),
        ({"server": "http://127.0.0.1", "db": "a.db"}, "exclude each other"),
        ({"progress": "yes"}, "progress must be"),
    ],
)
def test_a_bad_option_names_its_cause(network, options, cause):
    with pytest.raises(tw.InputError, match=cause):
        tw.compile_model(network, **options)


def test_compile_and_run_on_the_command_line(network, tmp_path):
    def command(*words):
        result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
        return json.loads(result.stdout)

    file, image = tmp_path / "small.tw", np.ones((1, 4, 9, 9), np.float32)
    assert command("compile", network, "--dim", "batch=1", "--output", file)["file"] == str(file)
    np.save(tmp_path / "image.npy", image)
    report = command(
        "run",
        file,
        f"--input=image={tmp_path}/image.npy",
        "--output",
        tmp_path / "out",
        "--profile",
    )
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["map.npy", "scores.npy"]
    for output, expected in zip(
        report["outputs"], tw.load(file).run({"image": image}), strict=True
    ):
        assert np.array_equal(np.load(output["file"]), expected)
    assert sum(layer["share"] for layer in report["profile"]["layers"]) == pytest.approx(1)

    for words, cause in [
        (["run", file, "--input", "image"], "a name and a file"),
        (["run", file, f"--input=image={network}"], "not a whole .npy file"),
        (["run", file, f"--input=image={tmp_path}/none.npy"], "cannot read"),
        (["run", file, "--output", tmp_path], "needs the model's inputs"),
        (["run", network], "not a compiled Tilewright model"),
        (["compile", network, "--output", network], "would replace the model's own file"),
        (["compile", network, "--output", tmp_path / "none/a.tw"], "its folder does not exist"),
    ]:
        with pytest.raises(tw.InputError, match=cause):
            command(*words)


@pytest.mark.slow
def test_tuned_layers_are_stored_and_reused(dense):
    done = run("compile", dense, "--seconds", 3, "--output", dense.with_suffix(".tw"))
    assert done.returncode == 0 and "Tuned: the whole model is" in done.stderr, done.stderr
    again = tw.compile_model(dense)
    assert [layer.step.match for layer in again.profile(assert_right(again, dense)).layers] == [
        "exact"
    ]


@pytest.mark.slow
def test_ctrl_c_says_how_to_get_the_model_and_leaves_an_older_file_as_it_was(dense):
    (file := dense.with_suffix(".tw")).write_bytes(b"older")
    with start("compile", dense, "--seconds", 600, "--output", file) as process:
        assert any("candidates" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "Traceback" not in stderr
    assert "compile without --seconds" in stderr and file.read_bytes() == b"older"


@pytest.mark.slow
def test_a_server_tunes_a_models_layers(dense, tmp_path):
    with Daemon("serve", "--port", 0, "--db", tmp_path / "server.db") as server:
        assert_right(tw.compile_model(dense, seconds=3, server=server.address), dense)
        again = tw.compile_model(dense, server=server.address)
    assert [layer.step.match for layer in again.profile(assert_right(again, dense)).layers] == [
        "exact"
    ]
