"""The independent evaluation agrees with ONNX Runtime, and the inputs that are drawn for it are valid."""

import weakref
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tests.building import require_module
from tests.linked_models import random_array
from tests.model_graph.onnx_models import model, read, reasons, run_onnxruntime
from tests.model_graph.test_onnx_random_nodes import random_model
from tuner.models.evaluation import Evaluation, EvaluationError
from tuner.models.samples import draw_sample


def evaluation_of(made, folder, **options):
    onnx.save(made, folder / "model.onnx", **options)
    return Evaluation(folder / "model.onnx")


def sample_of(made, folder):
    sizes = {info.name: info.type.tensor_type.shape.dim for info in made.graph.input}
    inputs = {
        name: SimpleNamespace(shape=tuple(size.dim_value for size in shape))
        for name, shape in sizes.items()
    }
    return draw_sample(
        evaluation_of(made, folder), SimpleNamespace(inputs=inputs, outputs=["y"]), {}
    )


@pytest.mark.slow
def test_random_nodes_match_onnxruntime(tmp_path):
    require_module("onnxruntime")
    compared = 0
    for seed in range(300):
        made, feeds = random_model(seed)
        try:
            (expected,) = run_onnxruntime(made, feeds)
        except Exception:  # its errors have no common class
            continue
        if not reasons(read(made)):  # the reader refuses what runtimes disagree on
            (found,) = evaluation_of(made, tmp_path).run(["y"], feeds)
            np.testing.assert_allclose(found, expected, 1e-3, 1e-4, err_msg=f"{seed=}", strict=True)
            compared += 1
    assert compared > 200


@pytest.mark.parametrize(
    "node",
    [
        "Gelu(x)",
        "Mish(x)",
        "Sigmoid(x)",
        "LpPool<kernel_shape = [2, 3], p = 3>(x)",
        "AveragePool<kernel_shape = [9000, 9000], strides = [9000, 9000], ceil_mode = 1>(x)",
    ],
)
def test_other_operators_match_onnxruntime(node, tmp_path):
    made = model(f"g (float[1,2,5,6] x) => (y) {{ y = {node} }}", opset=20)
    feeds = {"x": 40 * random_array(1, 2, 5, 6)}
    (found,) = evaluation_of(made, tmp_path).run(["y"], feeds)
    np.testing.assert_allclose(found, run_onnxruntime(made, feeds)[0], 1e-4, 1e-5, strict=True)


def test_external_weights_are_read(tmp_path):
    x, w = random_array(2, 40), random_array(40, 50)
    made = model("g (float[2,40] x) => (y) { y = MatMul(x, w) }", w=w)
    evaluation = evaluation_of(made, tmp_path, save_as_external_data=True, location="weights")
    np.testing.assert_allclose(evaluation.run(["y"], {"x": x})[0], x @ w, 1e-5)


def test_tensors_are_freed_after_their_last_reader(tmp_path):
    steps = " ".join(f"x{n + 1} = Sin(x{n})" for n in range(20))
    made, seen, alive = model(f"g (float[4] x0) => (x20) {{ {steps} }}"), [], []

    def count(array):
        seen.append(weakref.ref(array))
        alive.append(sum(reference() is not None for reference in seen))
        return array

    evaluation_of(made, tmp_path).run(["x20"], {"x0": random_array(4)}, count)
    assert len(alive) == 21
    assert max(alive) <= 3


def test_ids_span_their_table_and_a_mask_keeps_the_first_token(tmp_path):
    text = """g (int64[8,16] ids, int64[8,16] mask) => (y) {
        flat = Flatten(ids)
        words = Gather(table, flat)
        kept = Cast<to = 1>(mask)
        y = Mul(words, kept)
    }"""
    feed, _ = sample_of(model(text, table=(1000,)), tmp_path)
    assert 0 <= feed["ids"].min() < 100 < 900 < feed["ids"].max() < 1000
    assert set(feed["mask"].flat) == {0, 1}
    assert feed["mask"][:, 0].all()


@pytest.mark.parametrize(("node", "valid"), [("Div(n, n)", 1), ("Gather(x, n)", 0)])
def test_integers_fall_back_to_what_the_model_accepts(node, valid, tmp_path):
    feed, _ = sample_of(model(f"g (float[1] x, int64[32] n) => (y) {{ y = {node} }}"), tmp_path)
    assert (feed["n"] == valid).all()


def test_a_model_that_fails_on_every_input_names_its_node(tmp_path):
    made = model("g (float[3] x) => (y) { [pick] y = Gather(x, at) }", at=[7])
    with pytest.raises(EvaluationError, match=r"pick \(Gather\): index 7 is out of bounds"):
        sample_of(made, tmp_path)
