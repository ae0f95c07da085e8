"""A model checks its inputs, runs beside threads and forks, and says where its time goes."""

import json
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensor_ir.trial import Roofline
from tests.linked_models import assert_close, random_array, residual_model
from tilewright_runtime.errors import ArgumentError
from tilewright_runtime.model import cpu, load
from tilewright_runtime.tensors import Tensor

X = random_array(64, 96)


def test_a_model_describes_its_inputs_and_outputs():
    model, _ = residual_model()
    assert model.inputs == (Tensor("x", (64, 96), "float32"),)
    assert model.outputs == (Tensor("y", (64, 96), "float32"),)
    assert repr(model) == "<Model draft (x: float32[64, 96]) -> (y: float32[64, 96])>"
    with pytest.raises(TypeError, match="save it, and load that file"):
        pickle.dumps(model)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, r"missing input\(s\): x"),
        ({"x": X, "xx": X}, "no input 'xx'; did you mean x"),
        ({"x": X[:5]}, r"input x must have shape \(64, 96\), not \(5, 96\)"),
        ({"x": X.astype(float)}, "input x must have dtype float32, not float64"),
        ({"x": [1.0]}, "input x must be a NumPy array"),
        ([X], r"a dict from the names of its inputs \(x\) to arrays, not a list"),
    ],
)
def test_a_wrong_feed_is_refused(feed, message):
    model, _ = residual_model()
    for call in (model.run, model.profile, lambda feed: list(model.trace(feed))):
        with pytest.raises(ArgumentError, match=message):
            call(feed)


def test_inputs_may_be_strided_or_read_only_and_outputs_are_new():
    model, expected = residual_model()
    read_only = 2 * X
    read_only.flags.writeable = False
    (first,), (second,) = model.run({"x": np.asfortranarray(X)}), model.run({"x": read_only})
    assert_close(first, expected(X)[-1])
    assert_close(second, expected(read_only)[-1])


def test_a_trace_gives_each_layers_outputs_even_between_other_runs():
    model, expected = residual_model()
    traced = []
    for (output,) in model.trace({"x": np.asfortranarray(X)}):
        model.run({"x": -X})
        traced.append(output)
    for output, wanted in zip(traced, expected(X), strict=True):
        assert_close(output, wanted)


def test_several_threads_run_one_model_at_once():
    model, _ = residual_model()
    feeds = [{"x": random_array(64, 96, seed=seed)} for seed in range(4)]
    alone = [model.run(feed) for feed in feeds]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(model.run, feeds * 25))
    np.testing.assert_array_equal(together, alone * 25)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_model_survives_a_fork():
    model, expected = residual_model()
    (before,) = model.run({"x": X})
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(model.run({"x": X})[0], before), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert_close(model.run({"x": X})[0], expected(X)[-1])


def test_a_model_for_more_threads_than_cores_uses_only_the_cores(tmp_path, monkeypatch):
    model, expected = residual_model(threads=8)
    model.save(tmp_path / "wide.tw")
    monkeypatch.setattr(cpu, "usable_cores", lambda: 3)
    loaded = load(tmp_path / "wide.tw")
    assert loaded.threads == 3
    assert_close(loaded.run({"x": X})[0], expected(X)[-1])


def test_a_profile_has_each_layers_time_and_work():
    model, _ = residual_model()
    profile = model.profile({"x": X}, runs=3)
    document = json.loads(json.dumps(profile.to_json()))
    layers = document["layers"]
    assert [layer["name"] for layer in layers] == ["layer0", "layer1", "layer2", "layer3"]
    assert all(layer["latency_s"] > 0 for layer in layers) and document["runs"] == 3
    assert sum(layer["share"] for layer in layers) == pytest.approx(1)
    assert layers[0]["flops"] == pytest.approx(2 * 64 * 96 * 96, rel=0.02)
    assert layers[0]["bytes"] == 4 * (64 + 96 + 64) * 96
    assert (layers[0]["match"], layers[0]["roofline"]) == ("predicted", None)
    _, headings, slowest, *others = str(profile).splitlines()
    assert headings.split() == ["layer", "ms", "share", "match", "GFLOP/s", "GB/s"]
    assert slowest.split()[0] == max(layers, key=lambda layer: layer["latency_s"])["name"]
    assert len(others) == 3
    with pytest.raises(ArgumentError, match="runs must be from 1"):
        model.profile({"x": X}, runs=0)


def test_a_profile_places_layers_on_the_roofline_if_one_was_given():
    model, _ = residual_model(roofline=Roofline(1e11, 2e10))
    profile = model.profile({"x": X}, runs=1)
    layer = profile.to_json()["layers"][0]
    least_s = layer["flops"] / 1e11
    share = least_s / layer["latency_s"]
    assert layer["roofline"] == {"bound": "arithmetic", "least_latency_s": least_s, "share": share}
    assert "roofline" in str(profile)
