"""Whole models whose sizes are ranges, as a user compiles, saves and runs them."""

import ctypes
import json
from itertools import islice

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from typer.testing import CliRunner

import tilewright as tw
from examples.generate_text import generate
from tests.marks import slow_after
from tests.model_graph.onnx_models import model
from tests.tilewright.test_c_library import built, compile_to_c
from tests.tilewright.test_models import NETWORK, saved
from tilewright.cli.main import app
from tuner.answer import Answer
from tuner.models import building
from tuner.spaces import space_for

DECODER = """
decoder (int64[1,tokens] ids, float[1,past,8] keys) => (float[1,1,11] scores, float[1,all,8] present)
<int64 zero = {0}, int64 one = {1}, int64[1] last = {-1}, int64[1] ones = {1}, float low = {-1e30}> {
    old = Shape(keys)
    start = Gather(old, one)
    new = Shape(ids)
    count = Gather(new, one)
    end = Add(start, count)
    places = Range(start, end, one)
    words = Gather(table, ids)
    offsets = Gather(positions, places)
    x = Add(words, offsets)
    k = MatMul(x, w)
    present = Concat <axis = 1> (keys, k)
    turned = Transpose <perm = [0, 2, 1]> (present)
    products = MatMul(x, turned)
    columns = Range(zero, end, one)
    rows = Unsqueeze(places, ones)
    is_seen = LessOrEqual(columns, rows)
    masked = Where(is_seen, products, low)
    shares = Softmax(masked)
    mixed = MatMul(shares, present)
    latest = Gather <axis = 1> (mixed, last)
    scores = MatMul(latest, head)
}"""
DECODER_DIMS = {"tokens": (1, 6), "past": (0, 10)}
CONSTANTS = """<int64[1] n0 = {0}, int64[1] n1 = {1}, int64[1] n2 = {2}, int64[1] m1 = {-1},
    int64[1] far = {99}>"""
# Each is the body of a model with the input `x` of the shape [b, t, 6].
BODIES = [
    "s = Shape <end = 2> (x) r = Concat <axis = 0> (s, n2, m1) h = Reshape(x, r) y = Softmax <axis = 1> (h)",
    "y = ReduceMean <axes = [1]> (x)",
    "a = Slice(x, n1, far, n1) z = Slice(x, n0, m1, n1) y = Sub(a, z)",
    "y = Slice(x, n0, far, n1, n2)",
    "f = Flatten <axis = 2> (x) y = Gemm <transB = 1> (f, f)",
    "p = Concat <axis = 0> (n0, n2, n0, n0, n1, n0) y = Pad(x, p)",
    "s = Shape(x) c = ConstantOfShape(s) y = Concat <axis = 1> (x, c, x)",
    "s = Shape <start = 1, end = 2> (x) n = Cast <to = 1> (s) y = Div(x, n)",
    "u = Transpose <perm = [0, 2, 1]> (x) g = MatMul(x, u) y = Trilu(g)",
    "u = Transpose <perm = [0, 2, 1]> (x) y = MaxPool <kernel_shape = [3], pads = [1,1], strides = [2]> (u)",
    "r = Concat <axis = 0> (n1, n2, n1) y = Tile(x, r)",
    "a = Squeeze(n1) y = CumSum(x, a)",
    "y = ArgMax <axis = 1> (x)",
    "y = Slice(x, m1, n0, n1, m1)",
]


@pytest.fixture(autouse=True)
def first_schedules(monkeypatch, request):
    def first(task, _results, **_):
        return Answer(task, space_for(task.workload.program, task.target).seeds()[0], "predicted")

    if "tuning" not in request.node.name:
        monkeypatch.setattr(building, "lookup", first)
        monkeypatch.setattr(building, "usable_cores", lambda: 1)


@pytest.fixture
def decoder(tmp_path):
    return saved(tmp_path, DECODER, table=(11, 8), positions=(16, 8), w=(8, 8), head=(8, 11))


def assert_right(compiled, path, **point):
    rng = np.random.default_rng(1)
    feed = {
        t.name: rng.uniform(0, 3, t.resized(point).shape).astype(t.array_dtype)
        for t in compiled.inputs
    }
    expected = ReferenceEvaluator(str(path)).run(None, feed)
    for ours, theirs in zip(compiled.run(feed), expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max(initial=0))


@pytest.mark.parametrize("body", slow_after(5, BODIES))
def test_an_operator_is_right_at_every_size(tmp_path, body):
    made = model(f"g (float[b,t,6] x) => (float y) {CONSTANTS} {{ {body} }}")
    made.graph.output[0].ClearField("type")
    onnx.save(made, path := tmp_path / "model.onnx")
    compiled = tw.compile_model(path, dims={"b": (1, 3), "t": (2, 19)})
    for t in range(2, 20):
        assert_right(compiled, path, b=1 + t % 3, t=t)


def test_a_saved_decoder_generates_what_the_file_does_until_its_cache_is_full(decoder):
    tw.compile_model(decoder, dims=DECODER_DIMS).save(path := decoder.with_suffix(".tw"))
    tokens, reference, text = (
        generate(tw.load(path), [3, 1, 4]),
        ReferenceEvaluator(str(decoder)),
        [3, 1, 4],
    )
    for token in islice(tokens, 9):
        scores, _ = reference.run(
            None, {"ids": np.array([text]), "keys": np.empty((1, 0, 8), "f4")}
        )
        assert token == scores.argmax()
        text.append(token)
    with pytest.raises(tw.ArgumentError, match="the size past is 11 in input keys"):
        next(tokens)


@pytest.mark.slow
def test_a_convolutional_network_takes_a_range_of_batches_also_as_a_c_library(tmp_path):
    path = saved(tmp_path, NETWORK, w1=(8, 4, 3, 3), w2=(8, 8, 1, 1), w3=(72, 5))
    compiled = tw.compile_model(path, dims={"batch": "1..5"})
    assert_right(compiled, path, batch=3)
    shared = built(compile_to_c(path, "--dim", "batch=1..5"), "gcc", "-fPIC", "-shared")
    image = np.arange(2 * 4 * 81, dtype=np.float32).reshape(2, 4, 9, 9) / 100
    expected = compiled.run({"image": image})
    outputs = list(map(np.zeros_like, expected))
    memory = np.fromfile(shared.with_name("tw_model.weights"), np.uint8), np.empty(2**22, np.uint8)
    *tensors, weights, arena = (ctypes.c_void_p(a.ctypes.data) for a in (image, *outputs, *memory))
    run = ctypes.CDLL(str(shared)).tw_model_run
    assert run(*tensors, ctypes.c_int64(6), weights, arena) != 0 and not outputs[0].any()
    assert run(*tensors, ctypes.c_int64(2), weights, arena) == 0
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


def test_the_commands_take_ranges_formulas_and_expected_sizes(tmp_path):
    text = """g (float[a] x, float[b] z, float[both] m) => (float[both] y) {
        c = Concat <axis = 0> (x, z) y = Add(c, m) }"""
    path, output = saved(tmp_path, text), tmp_path / "model.tw"
    dims = ["--dim", "a=0..4", "--dim", "b=1..3", "--dim", "both=a+b"]

    def invoked(*words):
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout

    invoked("compile", path, *dims, "--expected", "a=1,2", "--output", output)
    assert json.loads(invoked("run", output, "--json"))["dims"] == {"a": [0, 4], "b": [1, 3]}
    assert_right(tw.load(output), path, a=0, b=2)
    with pytest.raises(tw.ArgumentError, match="disagree on a size"):
        tw.load(output).run(dict.fromkeys("xzm", np.ones(2, np.float32)))
    assert len(json.loads(invoked("batch", path, *dims, "--dry-run", "--json"))["workloads"]) == 1


def test_a_slice_past_the_positions_is_refused_and_not_clipped(tmp_path):
    text = f"g (float[t] x) => (float[t] y) {CONSTANTS} {{ s = Shape(x) p = Slice(w, n0, s) y = Add(x, p) }}"
    compiled = tw.compile_model(path := saved(tmp_path, text, w=(6,)), dims={"t": (1, 9)})
    assert_right(compiled, path, t=6)
    with pytest.raises(tw.ArgumentError, match="t <= 6 must hold, but t=7"):
        compiled.run({"x": np.ones(7, np.float32)})


@pytest.mark.slow
def test_tuning_stores_each_layer_for_its_whole_range(tmp_path):
    path = saved(tmp_path, "g (float[t,32] x) => (float[t,24] y) { y = MatMul(x, w) }", w=(32, 24))
    compiled = tw.compile_model(path, dims={"t": (1, 40)}, expected={"t": [5]}, seconds=3)
    for t in (1, 5, 6, 40):
        assert_right(compiled, path, t=t)
    again = tw.compile_model(path, dims={"t": (1, 40)})
    assert [step.match for step in again.manifest.steps] == ["exact"]
