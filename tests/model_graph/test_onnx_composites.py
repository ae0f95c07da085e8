"""The operators that are built from many nodes, and If, in whole models against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper

from model_graph.derivations import work_out
from model_graph.onnx.reading import read_model
from tensor_ir.errors import InputError
from tests.linked_models import random_array
from tests.model_graph.onnx_models import model, model_of, read, read_for_cpus, reasons, run_kernels
from tests.model_graph.test_onnx_operators import agreeing, ours
from tests.model_graph.test_passes import run
from tuner.models.evaluation import Evaluation

pytestmark = pytest.mark.slow

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
SQUEEZED = """g (float[batch,4] x) => (y) {
    sizes = Shape<end = 1>(x)
    is_single = Equal(sizes, one)
    t = If(is_single) <
        then_branch = a () => (u) <int64[1] axes = {0}> { y = Squeeze(x, axes)  u = Neg(y) },
        else_branch = b () => (u) {
            u = If(is_single) <
                then_branch = c () => (v) { v = Hardmax(x) },
                else_branch = d () => (v) { v = Exp(x) }>
        }>
    y = Relu(t)
}"""


def top_places(x, k, **attributes):
    node = helper.make_node("TopK", ["x", "k"], ["values", "y"], **attributes)
    made = model_of([node], {"x": x}, constants={"k": [k]})
    return run_kernels(read_for_cpus(made), {"x": x})[0]


def recurrent(operator, steps, directions, with_state=True, **attributes):
    rows, states = GATES[operator] * 5, ["h", "c"][: 1 + (operator == "LSTM")]
    shapes = {"w": (directions, rows, 3), "r": (directions, rows, 5), "b": (directions, 2 * rows)}
    weights = {name: random_array(*s, seed=n) / 2 for n, (name, s) in enumerate(shapes.items())}
    given = states if with_state else []
    feed = {"x": random_array(steps, 2, 3)}
    feed |= {name: random_array(directions, 2, 5, seed=7 + n) for n, name in enumerate(given)}
    outputs = ["y", *(f"last_{name}" for name in states)]
    node = helper.make_node(
        operator, ["x", *weights, "", *given], outputs, hidden_size=5, **attributes
    )
    return model_of([node], feed, outputs=outputs, constants=weights), feed


@pytest.mark.parametrize(
    ("operator", "steps", "directions", "attributes"),
    [
        ("LSTM", 11, 2, {"direction": "bidirectional"}),
        ("LSTM", 1, 1, {"activations": ["Sigmoid", "Tanh", "Tanh"]}),
        ("GRU", 4, 1, {"direction": "reverse", "linear_before_reset": 1}),
        ("GRU", 3, 2, {"direction": "bidirectional", "with_state": False}),
        ("RNN", 3, 1, {"with_state": False}),
    ],
)
def test_a_recurrent_layer_is_right(operator, steps, directions, attributes, tmp_path):
    made, feed = recurrent(operator, steps, directions, **attributes)
    workloads, _ = run(made, tmp_path, **feed)
    assert len(workloads) <= 5 * steps + 4


def test_more_steps_need_no_more_kernels():
    imports = (read_for_cpus(recurrent("LSTM", steps, 1)[0]) for steps in (16, 128))
    few, many = (len({fused.workload.key for fused in own.fused}) for own in imports)
    assert many <= few + 1  # one more round of concatenation


@pytest.mark.parametrize(
    ("steps", "attributes", "cause"),
    [
        (3, {"clip": 1.0}, "its attribute clip"),
        (3, {"activations": ["Relu"]}, "not the usual ones"),
        (3, {"direction": "bidirectional"}, "input 1 should have the shape [2, 5, 3]"),
        (20_000, {}, "its 20,000 steps take the model past the limit"),
    ],
)
def test_an_unusual_recurrent_layer_is_refused(steps, attributes, cause):
    assert cause in reasons(read_for_cpus(recurrent("RNN", steps, 1, **attributes)[0]))["RNN"]


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    ("shape", "k", "axis"),
    [((2, 1500), 20, -1), ((130, 3, 2), 5, 0), ((7,), 7, 0), ((2, 65), 1, 1)],
)
def test_top_k_puts_the_earlier_of_equal_elements_first(shape, k, axis, largest):
    x = np.round(4 * random_array(*shape))
    x.flat[::5], x.flat[3] = (-np.inf if largest else np.inf), np.nan
    found = top_places(x, k, axis=axis, largest=largest)
    keys = np.where(np.isnan(x), np.inf, x) * (-1 if largest else 1)
    assert np.array_equal(found, np.argsort(keys, axis, kind="stable").take(range(k), axis))


def test_the_padding_of_a_tournament_never_wins():
    x = np.full(65, -np.inf, np.float32)
    x[-1] = 0
    assert top_places(x, 3).tolist() == [64, 0, 1]


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize(("padding", "corners"), [("zeros", 0), ("zeros", 1), ("border", 0)])
def test_a_grid_may_lie_anywhere(mode, padding, corners, tmp_path):
    feed = {"x": random_array(2, 3, 5, 7), "grid": random_array(2, 4, 6, 2, seed=1)}
    feed["grid"][0, 0, 0] = [1e6, -1e6]
    options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
    made = model_of([helper.make_node("GridSample", list(feed), ["y"], **options)], feed)
    _, [found] = run(made, tmp_path, **feed)
    [expected] = Evaluation(tmp_path / "model.onnx").run(["y"], feed)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_infinite_pixel_does_not_leak_into_the_zeros_around_its_image():
    grid = np.array([[[[-3, -3], [np.inf, 0]]]], np.float32)
    found = ours("GridSample", {"x": np.full((1, 1, 2, 2), np.inf, np.float32), "grid": grid})
    assert found.ravel().tolist() == [0, 0]


def test_an_assignment_to_a_large_slice_is_a_gather(tmp_path):
    points = np.moveaxis(np.indices((40, 30, 2)), 0, -1) - [0, 0, 3]
    text = "g (float[40,30,5] x, float[40,30,2] u) => (y) { y = ScatterND(x, points, u) }"
    workloads, _ = run(model(text, points=points), tmp_path)
    assert len(workloads) == 1


@pytest.mark.parametrize("updates", ["u", "constant"])
def test_one_integer_is_scattered(updates):
    text = f"g (int64[3] x, int64[1] u) => (y) {{ y = ScatterElements(x, at, {updates}) }}"
    agreeing(
        model(text, at=[-1], constant=[7]), x=np.array([2**40 + 1, 2, 3]), u=np.array([2**50 + 1])
    )


def test_a_scatter_outside_its_tensor_is_an_error(tmp_path):
    text = "g (float[3] x, float[2] u) => (y) { y = ScatterElements(x, at, u) }"
    onnx.save(model(text, at=[0, 3]), tmp_path / "model.onnx")
    graph = read_model(tmp_path / "model.onnx", {})
    with pytest.raises(InputError, match="writes outside its tensor: index 3"):
        work_out(graph.network.nodes[1].operands[1], graph.elements)


def test_the_log_sum_exp_of_infinities_is_infinite():
    x = np.array([[-np.inf, -np.inf], [np.inf, 1], [1000, 1000]], np.float32)
    found = ours("ReduceLogSumExp", {"x": x}, {"axes": np.array([1])}, keepdims=0)
    np.testing.assert_allclose(found, [-np.inf, np.inf, 1000 + np.log(2)])


@pytest.mark.parametrize(("batch", "operator", "shape"), [(1, "Neg", (4,)), (3, "Exp", (3, 4))])
def test_an_if_on_sizes_becomes_its_branch(batch, operator, shape):
    imported = read(model(SQUEEZED, one=[1]), batch=batch)
    [fused] = imported.fused
    assert not reasons(imported) and f"({operator}+" in fused.workload.name
    assert imported.shapes.shape("y") == shape


def test_a_branch_may_hold_weights(tmp_path):
    text = """g (float[2,60] x) => (y) {
        y = If(yes) <then_branch = a () => (u) { u = MatMul(x, w) }, else_branch = b () => (v) { v = Neg(x) }>
    }"""
    made = model(text, yes=True)
    weight = onnx.numpy_helper.from_array(random_array(60, 60), "w")
    made.graph.node[0].attribute[0].g.initializer.append(weight)
    _, [found] = run(made, tmp_path, x=(x := random_array(2, 60)))
    [expected] = Evaluation(tmp_path / "model.onnx").run(["y"], {"x": x})
    np.testing.assert_allclose(found, expected, atol=1e-4)
