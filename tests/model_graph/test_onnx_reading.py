"""Reading a whole model: its inputs and outputs, its constants, its external weights, and refusals."""

import os

import numpy as np
import onnx
import pytest

from model_graph.grouping import group_nodes
from model_graph.onnx.reading import read_model
from model_graph.origins import layer_name
from model_graph.writing import write_group
from tensor_ir.errors import InputError
from tests.model_graph.onnx_models import model, read, run_onnxruntime

WEIGHT = np.random.default_rng(0).normal(size=(60, 50)).astype(np.float32)
DENSE = """g (float[batch,50] x) => (float[batch,60] y) {
    turned = Transpose(w)
    product = MatMul(x, turned)
    y = Relu(product)
}"""


def saved(made, folder, **options):
    onnx.save(made, folder / "model.onnx", **options)
    return folder / "model.onnx"


def with_external_weights(made, folder):
    return saved(made, folder, save_as_external_data=True, location="weights", size_threshold=0)


def constants_of(graph):
    operands = (x for node in graph.network.nodes for x in node.operands)
    return {x.name: graph.elements(x) for x in operands if x.is_constant and not x.producer}


def test_a_whole_model_has_the_workloads_and_names_of_its_import(tmp_path):
    made = model(DENSE, w=WEIGHT)
    graph = read_model(saved(made, tmp_path), {"batch": 2})
    assert (graph.inputs["x"].shape, graph.outputs["y"].shape) == ((2, 50), (2, 60))
    [group], [fused] = group_nodes(graph.network), read(made, batch=2).fused
    assert layer_name(group) == fused.workload.name == "product (MatMul+Relu)"
    assert write_group(group, "").workload.key == fused.workload.key
    turned = constants_of(graph)["turned"]
    assert turned.flags.c_contiguous and np.array_equal(turned, WEIGHT.T)


def test_large_constants_follow_from_shapes(tmp_path):
    text = """g (float[64,64] x) => (float[64,64] y, float[64,64] ones) {
        sizes = Shape(x)
        ones = ConstantOfShape<value = float[1] {1}>(sizes)
        mask = Trilu(ones)
        y = Mul(x, mask)
    }"""
    graph = read_model(saved(model(text), tmp_path), {})
    assert np.array_equal(constants_of(graph)["mask"], np.triu(np.ones((64, 64))))
    assert np.array_equal(graph.elements(graph.outputs["ones"]), np.ones((64, 64)))


@pytest.mark.parametrize(
    ("node", "opset"),
    [('Resize<mode="cubic">(w, , , sizes)', 18), ("Softmax<axis=1>(w)", 11), ("LogSoftmax(w)", 11)],
)
def test_a_large_constant_is_what_onnx_runtime_computes(tmp_path, node, opset):
    text = f"g () => (float[A,B,C,D] y) {{ y = {node} }}"
    made = model(text, opset, w=WEIGHT.reshape(1, 30, 10, 10), sizes=np.array([1, 30, 7, 16]))
    graph = read_model(saved(made, tmp_path), {})
    [expected] = run_onnxruntime(made, {})
    np.testing.assert_allclose(graph.elements(graph.outputs["y"]), expected, rtol=1e-4, atol=1e-5)


def test_a_huge_constant_is_refused_before_it_is_computed(tmp_path):
    text = "g (float[1] x) => (float[N] y) { big = ConstantOfShape(sizes) \n y = Add(x, big) }"
    with pytest.raises(InputError, match="computes 4,294,967,296 constant elements; the limit"):
        read_model(saved(model(text, sizes=np.array([2**32])), tmp_path), {})


def test_all_missing_operators_are_listed_with_their_counts(tmp_path):
    text = """g (float[3,3] x) => (float[3,3] y) {
        a = custom.Twist(x)
        b = custom.Twist(a)
        c = Det(x)
        unused = NonZero(x)
        y = Add(b, c)
    }"""
    with pytest.raises(InputError) as raised:
        read_model(saved(model(text), tmp_path), {})
    assert str(raised.value).splitlines()[1:] == [
        "  custom.Twist (2 nodes): there is no program for it",
        "  Det (1 node): there is no program for it",
    ]


def test_external_weights_are_read_and_may_set_shapes(tmp_path):
    text = "g (float[3000] x) => (float[N,M] y) { r = Reshape(x, sizes) \n y = Add(r, w) }"
    made = model(text, w=WEIGHT, sizes=np.array([60, 50]))
    graph = read_model(with_external_weights(made, tmp_path), {})
    assert np.array_equal(constants_of(graph)["w"], WEIGHT)


def as_link_to_outside(file):
    file.symlink_to(file.rename(file.parent.parent / "elsewhere"))


def as_folder(file):
    file.unlink()
    file.mkdir()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (os.unlink, "'weights', which is missing"),
        (lambda file: os.truncate(file, 100), "which has only 100; that file is cut short"),
        (as_link_to_outside, "leads outside the model's folder"),
        (as_folder, "is not a regular file"),
    ],
)
def test_a_bad_file_of_weights_is_named(tmp_path, damage, message):
    (folder := tmp_path / "model").mkdir()
    path = with_external_weights(model(DENSE, w=WEIGHT), folder)
    damage(folder / "weights")
    with pytest.raises(InputError, match=message):
        read_model(path, {"batch": 1})
    assert read(onnx.load(path, load_external_data=False), batch=1).fused  # it opens no path


@pytest.mark.parametrize("is_absolute", [False, True])
def test_weights_outside_the_folder_are_refused(tmp_path, is_absolute):
    made = onnx.load(
        with_external_weights(model(DENSE, w=WEIGHT), tmp_path), load_external_data=False
    )
    [location] = (e for e in made.graph.initializer[0].external_data if e.key == "location")
    location.value = str(tmp_path / "weights") if is_absolute else "../weights"
    (path := tmp_path / "inner" / "model.onnx").parent.mkdir()
    path.write_bytes(made.SerializeToString())
    with pytest.raises(InputError, match="leads outside the model's folder"):
        read_model(path, {"batch": 1})


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*none\.onnx: No such file"):
        read_model(tmp_path / "none.onnx", {})
