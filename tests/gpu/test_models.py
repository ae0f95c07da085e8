"""Whole models on a GPU: a real one if TILEWRIGHT_TEST_GPU is set, and else the stand-in."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from typer.testing import CliRunner

import tilewright as tw
from model_graph.grouping import group_nodes
from model_graph.writing import write_group
from tensor_ir.targets.host_gpu import host_gpu
from tensor_ir.task import Task
from tests.gpu.fixtures import ON_HARDWARE, STAND_IN, TORCH_STREAM
from tests.linked_models import Draft, assert_close, random_array
from tests.model_graph.onnx_models import model as model_from_text
from tests.tilewright.test_models import DENSE, NETWORK, assert_right, saved
from tests.tilewright_runtime.test_standing_alone import ROOT
from tilewright.cli.main import app
from tuner.answer import Answer
from tuner.backends import backend_for
from tuner.models import building
from tuner.models.layers import Layer
from tuner.models.linking import link
from tuner.spaces import space_for

# The first layer takes indices from data. The last two outputs are an input and a repeated one.
TEXT = """
text (int64[6] ids, float[6,8] x) => (float[6,8] y, float[6,8] same_x, float[6,8] same_y) {
    rows = Gather(table, ids)
    a = MatMul(rows, w)
    b = Relu(a)
    c = MatMul(b, w)
    y = Add(c, x)
    same_x = Identity(x)
    same_y = Identity(y)
}"""
ROWS = 10


def plain_answer(task, _results=None, **_):
    return Answer(task, space_for(task.workload.program, task.target).usual.plain(), "predicted")


@pytest.fixture
def text(cupy, tmp_path, monkeypatch):
    """A compiled model, and the file's own outputs for a feed. Plain schedules are quick to find."""
    monkeypatch.setattr(building, "lookup", plain_answer)
    weights = {"table": random_array(ROWS, 8), "w": random_array(8, 8, seed=1)}
    onnx.save(model_from_text(TEXT, **weights), path := tmp_path / "text.onnx")
    reference = ReferenceEvaluator(str(path))
    return tw.compile_model(path, target="cuda"), lambda feed: reference.run(None, feed)


def feed_of(seed):
    ids = np.random.default_rng(seed).integers(-ROWS, ROWS, 6)
    return {"ids": ids, "x": random_array(6, 8, seed=seed)}


def converted(convert, feed):
    return {name: convert(array) for name, array in feed.items()}


def assert_all_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs)


def test_a_model_gives_the_kind_of_array_that_it_takes(cupy, torch_device, text):
    (model, expected), torch = text, sys.modules["torch"]

    def to_torch(array):
        return torch.from_numpy(array).to(torch_device)

    for seed in range(2):
        feed = feed_of(seed)
        assert_all_close(model.run(feed), expected(feed))
        results = [model.run(converted(cupy.asarray, f)) for f in (feed, feed_of(9))]
        assert_all_close([y.get() for y in results[0]], expected(feed))
        results = [model.run(converted(to_torch, f)) for f in (feed, feed_of(9))]
        assert_all_close([y.cpu().numpy() for y in results[0]], expected(feed))
    if not ON_HARDWARE:
        assert cupy.graph_launches[-1] == TORCH_STREAM

    on_gpu = converted(cupy.asarray, feed)
    strided = on_gpu | {"x": cupy.asarray(np.repeat(feed["x"], 2, 1))[:, ::2]}
    assert_all_close([y.get() for y in model.run(strided)], expected(feed))
    bad_ids = np.full(6, ROWS)
    for wrong, cause in [
        (on_gpu | {"x": feed["x"]}, "input x must be on the GPU"),
        (on_gpu | {"x": to_torch(feed["x"])}, "give all as one kind"),
        (on_gpu | {"x": on_gpu["x"][1:]}, r"input x must have shape \(6, 8\)"),
        (feed | {"ids": feed["ids"].astype(np.int32)}, "input ids must have dtype int64"),
        (feed | {"ids": bad_ids}, "an index was out of range in layer"),
        (on_gpu | {"ids": cupy.asarray(bad_ids)}, "an index was out of range in layer"),
    ]:
        for use in (model.run, model.profile, lambda feed: list(model.trace(feed))):
            with pytest.raises(tw.ArgumentError, match=cause):
                use(wrong)
    assert_all_close(model.run(feed), expected(feed))


@pytest.mark.slow
def test_threads_streams_and_graphs_may_share_a_model(cupy, text):
    model, expected = text

    def run_on_own_stream(seed):
        with cupy.cuda.Stream(non_blocking=True):
            return [y.get() for y in model.run(converted(cupy.asarray, feed_of(seed)))]

    with ThreadPoolExecutor(4) as threads:
        for seed, found in enumerate(threads.map(run_on_own_stream, range(40))):
            assert_all_close(found, expected(feed_of(seed)))

    with cupy.cuda.Stream(non_blocking=True) as stream:
        feed = converted(cupy.asarray, feed_of(0))
        stream.begin_capture()
        outputs = model.run(feed)
        graph = stream.end_capture()
        for name, array in feed_of(1).items():
            feed[name].set(array)
        graph.launch(stream)
        assert_all_close([y.get() for y in outputs], expected(feed_of(1)))

    for traced in model.trace(feed_of(2)):
        model.run(feed_of(3))  # which must not disturb the trace
        last = traced[0]
    assert_close(last, expected(feed_of(2))[0])
    profile = model.profile(feed_of(0), runs=2)
    assert host_gpu().name in repr(profile) and len(profile.layers) >= 2
    assert all(layer.latency_s > 0 for layer in profile.layers)


@pytest.mark.slow
@pytest.mark.emulated
def test_a_saved_model_needs_no_compiler_but_its_own_kind_of_gpu(cupy, text, tmp_path, monkeypatch):
    (model, expected), path = text, tmp_path / "text.tw"
    model.save(path)
    loaded = tw.load(path)
    assert [k.binary for k in loaded._kernels] == [k.binary for k in model._kernels]
    assert_all_close(loaded.run(feed_of(0)), expected(feed_of(0)))

    monkeypatch.setitem(cupy.cuda.runtime.getDeviceProperties(0), "major", 9)
    with pytest.raises(tw.TargetError, match=r"\(sm_80\), and this is Emulated GPU \(sm_90\)"):
        tw.load(path)
    with pytest.raises(tw.TargetError, match="cannot compile a model for cuda:l4 here"):
        tw.compile_model(tmp_path / "text.onnx", target="cuda:l4")

    def no_driver():
        raise RuntimeError("cudaErrorNoDevice")

    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", no_driver)
    with pytest.raises(tw.TargetError, match=r"no usable NVIDIA GPU \(cudaErrorNoDevice\)"):
        tw.load(path)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(tw.TargetError, match=r"text\.tw was compiled for the GPU .* pip install"):
        tw.load(path)


BRANCHES = """
branches (float[16,32] x) => (float[16,16] y) {
    q = MatMul(x, wq)
    k = MatMul(x, wk)
    v = MatMul(x, wv)
    turned = Transpose(k)
    scores = MatMul(q, turned)
    mixed = MatMul(scores, v)
    y = MatMul(mixed, wo)
}"""


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("tf32", 5e-3)])
def test_independent_layers_run_side_by_side_in_either_precision(
    cupy, tmp_path, precision, tolerance
):
    path = saved(tmp_path, BRANCHES, wq=(32, 64), wk=(32, 64), wv=(32, 64), wo=(64, 16))
    model, feed = (
        tw.compile_model(path, target="cuda", precision=precision),
        {"x": random_array(16, 32)},
    )
    assert [step.wave for step in model.manifest.steps] == [0, 0, 0, 1, 2, 3]
    (found,), (expected,) = model.run(feed), ReferenceEvaluator(str(path)).run(None, feed)
    assert np.abs(found - expected).max() < tolerance * np.abs(expected).max()


@pytest.mark.slow
def test_weights_that_a_kernel_derives_are_packed_once(cupy):
    draft, target = Draft(), host_gpu()
    x, weight = draft.input("x", 4, 8), draft.weight(8, 8)
    graph = draft.graph(y=draft.dense(x, draft.dense(weight, weight)))
    layers = []
    for group in group_nodes(draft.network):
        workload, inputs, outputs, *_ = write_group(group, "layer")
        answer = plain_answer(Task(workload, target))
        layers.append(Layer(answer, backend_for(target).binary(answer.plan), inputs, outputs, {}))
    assert any(layer.binary.bind for layer in layers)
    w, feed = draft.arrays[weight], {"x": random_array(4, 8)}
    (y,) = link(graph, layers, target).run(feed)
    assert_close(y, np.maximum(feed["x"] @ np.maximum(w @ w, 0), 0))


@pytest.mark.slow
def test_the_command_line_compiles_a_network_that_loads_alone(cupy, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "lookup", plain_answer)
    shapes = {"w1": (8, 4, 3, 3), "w2": (8, 8, 1, 1), "w3": (72, 5)}
    network, file = saved(tmp_path, NETWORK, **shapes), tmp_path / "small.tw"
    words = ["compile", network, "--dim", "batch=2", "--target", "cuda", "--output", file, "--json"]
    words += ["--precision", "float32"]
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert json.loads(result.stdout)["file"] == str(file)
    assert_right(tw.load(file), network)

    script = """
import sys, numpy as np, tilewright as tw
scores, _ = tw.load(sys.argv[1]).run({"image": np.ones((2, 4, 9, 9), np.float32)})
print(scores.shape, *{"onnx", "model_graph", "tuner.models", "cuda.bindings.nvrtc"} & sys.modules.keys())
"""
    paths = [ROOT] if ON_HARDWARE else [STAND_IN, ROOT]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    printed = subprocess.check_output(
        [sys.executable, "-c", script, file], env=environment, text=True
    )
    assert printed.strip() == "(2, 5)"


@pytest.mark.slow
def test_tuned_layers_are_tried_in_the_model_and_stored(cupy, tmp_path):
    dense, lines = saved(tmp_path, DENSE, w=(32, 24)), []
    assert_right(tw.compile_model(dense, target="cuda", seconds=12, progress=lines.append), dense)
    assert any(line.startswith("Tuned: the whole model is") for line in lines)
    again = tw.compile_model(dense, target="cuda")
    (layer,) = again.profile(assert_right(again, dense)).layers
    assert layer.step.match == "exact"


@pytest.mark.slow
def test_operators_of_many_nodes_run_on_a_gpu(cupy, tmp_path):
    text = """g (float[1,3,4,4] x, float[1,3,2,2] grid) => (float[1,1,2] last, float[2] y, int64[2] top) {
        sampled = GridSample(x, grid)
        steps = Reshape(sampled, step_sizes)
        all, last = LSTM<hidden_size = 2>(steps, w, r)
        flat = Reshape(all, flat_size)
        y, top = TopK(flat, k)
    }"""
    weights = {"w": random_array(1, 8, 6), "r": random_array(1, 8, 2, seed=1)}
    made = model_from_text(text, 20, step_sizes=[3, 1, 6], flat_size=[6], k=[2], **weights)
    onnx.save(made, path := tmp_path / "many.onnx")
    assert_right(tw.compile_model(path, target="cuda"), path)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "int4", "bfloat16"])
def test_a_lower_precision_works_on_a_gpu_too(cupy, precision, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "lookup", plain_answer)
    compiled = tw.compile_model(
        saved(tmp_path, DENSE, w=(32, 24)), target="cuda", precision=precision
    )
    assert 1e-4 < compiled.accuracy.errors[0] < 0.2
