import collections
from pathlib import Path

import numpy as np
import onnx
import pytest

from tensor_ir.errors import InputError
from tensor_ir.workload import Workload
from tests.model_graph.onnx_models import checked, model
from tuner.batch_files.batch_file import read_batch

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


def kinds(imported):
    return [fused.workload.name.rpartition("(")[2][:-1] for fused in imported.fused]


ENCODER = """encoder (float[batch, length, 8] x, float[batch, 1, 1, length] mask) => (float[] y) {
    shape = Shape(x)
    lead = Slice(shape, zero, two)
    split = Concat<axis = 0>(lead, heads)
    q0 = MatMul(x, wq)  q1 = Add(q0, b)  q2 = Reshape(q1, split)  q = Transpose<perm = [0, 2, 1, 3]>(q2)
    k0 = MatMul(x, wk)  k1 = Add(k0, b)  k2 = Reshape(k1, split)  k = Transpose<perm = [0, 2, 3, 1]>(k2)
    v0 = MatMul(x, wv)  v1 = Add(v0, b)  v2 = Reshape(v1, split)  v = Transpose<perm = [0, 2, 1, 3]>(v2)
    s0 = MatMul(q, k)  s1 = Div(s0, root)  s = Add(s1, mask)
    top = ReduceMax<axes = [-1]>(s)  s2 = Sub(s, top)  e = Exp(s2)
    total = ReduceSum(e, last)  p = Div(e, total)
    c0 = MatMul(p, v)  c1 = Transpose<perm = [0, 2, 1, 3]>(c0)  c = Reshape(c1, shape)
    o0 = MatMul(c, wq)  o = Add(o0, x)
    mean = ReduceMean<axes = [-1]>(o)  d = Sub(o, mean)  d2 = Pow(d, square)
    var = ReduceMean<axes = [-1]>(d2)
    var1 = Add(var, root)  spread = Sqrt(var1)  n0 = Div(d, spread)  n = Mul(n0, b)
    h = MatMul(n, wk)  g0 = Div(h, root)  g1 = Erf(g0)  g2 = Add(g1, root)  g3 = Mul(h, g2)  y = Mul(g3, root)
}"""


def encoder():
    numbers = {"zero": [0], "two": [2], "heads": [2, 4], "last": [-1]}
    scalars = {"root": np.float32(1.5), "square": np.float32(2)}
    return model(ENCODER, wq=(8, 8), wk=(8, 8), wv=(8, 8), b=(8,), **numbers, **scalars)


def test_what_an_exporter_has_decomposed_is_fused_again():
    imported = checked(encoder(), batch=2, length=5)
    assert kinds(imported)[3:] == [
        "MatMul*2+Div*2+Add+ReduceMax+Sub+Exp+ReduceSum+Transpose",
        "MatMul+Add",
        "ReduceMean*2+Sub+Pow+Add+Sqrt+Div+Mul",
        "MatMul+Div+Erf+Add+Mul*2",
    ]
    listing = read_batch(encoder().SerializeToString(), "stdin", sizes=["batch=2", "length=5"])
    assert (listing.entries[0].weight, listing.covered_flops, listing.skipped) == (3, 1, [])


def test_a_residual_block_and_a_named_op_share_their_key():
    block = """block (float[1, 4, 6, 6] x) => (float[] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w, b)  r = Relu(c)
        d = Conv<pads = [1, 1, 1, 1]>(r, w)  n = BatchNormalization(d, b, shift, mean, variance)
        s = Add(n, r)  y = Relu(s)
    }"""
    imported = checked(
        model(block, w=(4, 4, 3, 3), **dict.fromkeys(["b", "shift", "mean", "variance"], (4,)))
    )
    assert kinds(imported) == ["Conv+Relu", "Conv+BatchNormalization+Add+Relu"]
    named = {"op": "conv2d", "c": 4, "h": 6, "w": 6, "k": 4, "r": 3, "s": 3, "pad": 1}
    assert (
        imported.fused[0].workload.key
        == Workload.parse(named | {"bias": True, "activation": "relu"}).key
    )


def test_a_group_never_waits_for_itself():
    gate = """gate (float[1, 4, 3, 3] x) => (float[] y) {
        c = Conv(x, w)  g = GlobalAveragePool(c)  s = Conv(g, w)  t = Sigmoid(s)  y = Mul(c, t)
    }"""
    assert kinds(checked(model(gate, w=(4, 4, 1, 1)))) == [
        "Conv",
        "GlobalAveragePool",
        "Conv+Sigmoid",
        "Mul",
    ]


def test_unsupported_nodes_are_listed_and_the_rest_is_kept():
    text = """partly (float[4, 8] x) => (float[4, 8] odd, float[] y) {
        a = MatMul(x, w)  odd = custom.Mystery(a)  b = Hardmax(odd)  y = MatMul(b, w)
    }"""
    listing = read_batch(model(text, w=(8, 8)).SerializeToString(), "a.onnx")
    assert [(entry["name"], entry["nodes"]) for entry in listing.skipped] == [
        ("custom.Mystery", ["odd"]),
        ("Hardmax", ["b"]),
    ]
    assert (listing.entries[0].weight, listing.covered_flops) == (2, 1024 / 1088)


def test_a_path_inside_a_model_is_never_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("weights.bin").write_bytes(np.float32(7).tobytes())
    made = model(
        "outside (float[4, 8] x) => (float[] y) { a = MatMul(x, w)  y = Mul(a, s) }",
        w=(8, 8),
        s=(1,),
    )
    for tensor in made.graph.initializer:
        onnx.external_data_helper.set_external_data(tensor, "weights.bin")
        tensor.ClearField("raw_data")
    (entry,) = read_batch(made.SerializeToString(), "a.onnx").entries
    assert len(entry.workload.inputs) == 3 and "7" not in "".join(entry.workload.lines)


@pytest.mark.parametrize(
    ("change", "sizes", "cause"),
    [
        (bytes, [], r"leaves sizes open: 'batch' \(of 'x'\), 'length' .*--dim batch=1"),
        (bytes, ["batch=1", "lenght=2"], "no symbolic size 'lenght'; did you mean length"),
        (bytes, ["batch=0"], "a name and a positive number"),
        (lambda data: data[: len(data) // 2], [], "not an ONNX model: it is cut short"),
        (lambda data: b"", [], "not an ONNX model"),
        (lambda data: b"name,op\n", [], "not an ONNX model"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", [], "Git LFS pointer"),
    ],
)
def test_bad_models_and_sizes(change, sizes, cause):
    with pytest.raises(InputError, match=cause):
        read_batch(change(encoder().SerializeToString()), "a.onnx", sizes=sizes)


def test_a_damaged_model_gives_a_listing_or_a_message():
    rng, outcomes = np.random.default_rng(0), collections.Counter()
    for _ in range(150):
        data = bytearray(encoder().SerializeToString())
        data[rng.integers(1200)] = rng.integers(256)
        try:
            outcomes[
                bool(read_batch(bytes(data), "a.onnx", sizes=["batch=1", "length=3"]).entries)
            ] += 1
        except InputError:
            outcomes["refused"] += 1
    assert outcomes[True] and outcomes["refused"]


@pytest.mark.parametrize("path", sorted(LIGHT.glob("*.onnx")), ids=lambda path: path.stem)
def test_the_light_models_are_covered(path):
    assert read_batch(path.read_bytes(), path.name).covered_flops > 0.99
