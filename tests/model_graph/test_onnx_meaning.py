"""What the ONNX reader takes has the specification's meaning, and the rest is refused by name."""

import numpy as np
import onnx
import pytest
from onnx import helper

from model_graph.onnx import operators
from model_graph.onnx.failures import OwnBugError
from tensor_ir.errors import InputError, TilewrightError, TuningError
from tests.building import require_module
from tests.model_graph.onnx_models import (
    checked,
    model,
    model_of,
    read,
    reasons,
    run_kernels,
    run_onnxruntime,
)
from tilewright.cli import batch_listing


def ramp(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def one_node(operator, *inputs, opset=17, outputs=("y",), **attributes):
    feeds = {f"x{position}": array for position, array in enumerate(inputs)}
    node = helper.make_node(operator, list(feeds), outputs, **attributes)
    return model_of([node], feeds, opset), feeds


def result(*arguments, **attributes):
    made, feeds = one_node(*arguments, **attributes)
    return run_kernels(read(made), feeds)[0]


@pytest.mark.parametrize("opset", [10, 17, 22])
def test_no_window_starts_in_the_padding(opset):
    window = {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1, "opset": opset}
    assert result("MaxPool", ramp(1, 1, 5), **window).tolist() == [[[1, 3, 5]]]
    assert result("AveragePool", ramp(1, 1, 5), **window).tolist() == [[[1, 2.5, 4.5]]]


def test_a_pool_with_no_program_has_the_same_rule_for_its_shape():
    window = {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1}
    made, _ = one_node("LpPool", ramp(1, 1, 5), opset=18, **window)
    assert read(made).shapes.shape("y") == (1, 1, 3)


@pytest.mark.parametrize(
    ("mode", "window", "expected"),
    [
        ("SAME_UPPER", 3, [2, 5, 4, 9, 6, 9]),
        ("SAME_UPPER", 2, [1, 2, 2, 4, 3, 6]),
        ("SAME_LOWER", 2, [2, 2, 4, 3, 6, 0]),
    ],
)
def test_a_transposed_convolution_with_same_padding_multiplies_the_size(mode, window, expected):
    sides = {"strides": [2], "auto_pad": mode, "output_padding": [1]}
    assert result("ConvTranspose", ramp(1, 1, 3), ramp(1, 1, window), **sides).tolist() == [
        [expected]
    ]


@pytest.mark.parametrize(("window", "stride"), [(3, 2), (2, 2), (2, 3), (3, 1)])
def test_a_transposed_convolution_keeps_an_infinity_to_its_own_outputs(window, stride):
    x, w = ramp(1, 2, 4), ramp(2, 1, window)
    x[0, 0, 1] = w[1, 0, -1] = np.inf
    expected = np.zeros((1, 2, 3 * stride + window))
    for channel, place in np.ndindex(2, 4):
        expected[0, channel, place * stride :][:window] += x[0, channel, place] * w[channel, 0]
    assert np.array_equal(result("ConvTranspose", x, w, strides=[stride], group=2), expected)


@pytest.mark.parametrize("opset", [12, 15, 16])
def test_a_comparison_has_the_broadcast_shape_at_every_opset(opset):
    made, _ = one_node("GreaterOrEqual", ramp(1, 4), ramp(3, 1), opset=opset)
    shapes = read(made).shapes
    assert (shapes.shape("y"), shapes.dtype("y")) == ((3, 4), "bool")


def test_a_shape_that_depends_on_the_data_is_unknown():
    text = """g (float[6, 4] x, bool[6] keep) => (float[] y) {
        kept = Compress<axis = 0>(x, keep)  y = MatMul(kept, w)
    }"""
    assert reasons(read(model(text, 9, w=(4, 4))))["MatMul"] == "its shapes are not known"


def test_stated_shapes_are_not_trusted_after_one_that_is_out_of_date():
    text = """g (float[8, 4] x) => (float[] y) <float[1, 4] r, float[1, 4] odd> {
        r = Relu(x)  odd = custom.Mystery(r)  y = MatMul(odd, w)
    }"""
    assert reasons(read(model(text, w=(4, 4))))["MatMul"] == "its shapes are not known"


def test_nodes_out_of_order_are_read_in_order():
    text = "g (float[4, 4] x) => (float[] y) { y = Relu(m)  m = MatMul(x, x) }"
    (fused,) = read(model(text)).fused
    assert fused.workload.name == "m (MatMul+Relu)"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Relu(x)  y = Neg(x)", "defines 'y' twice"),
        ("a = Add(x, y)  y = Relu(a)", "depends on itself"),
    ],
)
def test_impossible_wiring_is_damage(body, cause):
    with pytest.raises(InputError, match=f"is damaged: .*{cause}"):
        read(model(f"g (float[4] x) => (float[] y) {{ {body} }}"))


@pytest.mark.parametrize(("operator", "attributes"), [("LRN", {"size": 3}), ("ReduceL2", {})])
def test_float16_does_not_overflow_inside_an_operator(operator, attributes):
    x = 300 + ramp(1, 4, 2, 2, dtype=np.float16)
    nodes = [
        helper.make_node("MaxPool", ["x"], ["p"], kernel_shape=[1, 1]),
        helper.make_node(operator, ["p"], ["y"], **attributes),
    ]
    imported = checked(model_of(nodes, {"x": x}))
    (found,) = run_kernels(imported, {"x": x})
    wide = {"x": x.astype(np.float32)}
    assert len(imported.fused) == 2 and found.dtype == np.float16
    np.testing.assert_allclose(found, run_onnxruntime(model_of(nodes, wide), wide)[0], 2e-3)


def test_a_result_has_the_type_of_the_model_and_not_of_its_widest_input():
    x, ones = ramp(1, 2, 2, dtype=np.float16), np.ones(2, np.float32)
    assert result("BatchNormalization", x, ones, ones, ones, ones).dtype == np.float16


def test_gemm_with_beta_zero_ignores_its_bias():
    nans = np.full((1, 1), np.nan, np.float32)
    assert result("Gemm", ramp(1, 2), ramp(2, 1), nans, beta=0.0).tolist() == [[5]]


IMAGE, PAIR, HEADS = ramp(1, 2, 5), ramp(2), [ramp(1, 2, 3, 4)] * 3
NORM = ("BatchNormalization", IMAGE, PAIR, PAIR, PAIR, PAIR)


@pytest.mark.parametrize(
    ("arguments", "attributes", "reason"),
    [
        (NORM, {"opset": 9, "outputs": ["y", "a", "b", "c", "d"]}, "training mode"),
        (NORM, {"outputs": ["y", "a", "b"], "training_mode": 1}, "training mode"),
        (NORM, {"opset": 6}, "is_test"),
        (NORM, {"opset": 7, "spatial": 0}, "its spatial is 0"),
        (("Dropout", IMAGE), {"opset": 6}, "is_test"),
        (("Add", IMAGE, PAIR), {"opset": 6, "broadcast": 1, "axis": 1}, "its axis"),
        (("Gelu", IMAGE), {"opset": 20, "approximate": "fast"}, "its approximate is 'fast'"),
        (("Elu", IMAGE), {"alpha": float("nan")}, "its alpha is nan"),
        (("Relu", IMAGE), {"slope": 2.0}, "malformed: Unrecognized attribute: slope"),
        (("LayerNormalization", PAIR, PAIR), {"stash_type": 11}, "its stash_type is 11"),
        (("Attention", *HEADS), {"opset": 23, "softcap": 2.0}, "its softcap is 2.0"),
        (("Attention", *HEADS, np.ones(3, np.int32)), {"opset": 23}, "its mask is of int32"),
        (("MaxPool", IMAGE), {"kernel_shape": [2], "pads": [2, 0]}, "its pads may leave a window"),
        (("MaxPool", IMAGE), {"kernel_shape": [2], "strides": [0]}, "malformed: its strides"),
        (("MaxPool", IMAGE), {"kernel_shape": [2], "auto_pad": "SAME"}, "its auto_pad is 'SAME'"),
        (("Conv", IMAGE, ramp(1, 2, 3)), {"kernel_shape": [2]}, "malformed: its kernel_shape"),
        (("Conv", IMAGE, ramp(1, 1, 3)), {}, "malformed: its channels"),
        (("Gemm", ramp(2, 1), ramp(3, 2)), {"opset": 9}, "malformed"),
        (("Einsum", ramp(2, 3)), {"equation": "ii->i"}, "malformed: its equation"),
        (("Softmax", IMAGE), {"opset": 9, "axis": 5}, "malformed"),
    ],
)
def test_a_node_with_no_right_program_is_refused_by_name(arguments, attributes, reason):
    made, _ = one_node(*arguments, **attributes)
    made.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, arguments[1].shape))
    imported = read(made)
    assert not imported.fused and reason in reasons(imported)[arguments[0]]


def test_an_attribute_that_a_translation_never_reads_refuses_the_node(monkeypatch):
    monkeypatch.setitem(operators.OPERATORS, "Elu", operators.OPERATORS["Relu"])
    made, _ = one_node("Elu", PAIR, alpha=2.0)
    assert reasons(read(made)) == {"Elu": "its attribute alpha has no program"}


@pytest.mark.parametrize("error", [KeyError, TypeError, RecursionError])
@pytest.mark.parametrize(
    "place", ["calls.Call.unchanged", "shapes.Folding", "importing.write_group"]
)
def test_our_own_bug_is_not_blamed_on_the_model(error, place, monkeypatch):
    def fail(*_):
        raise error("first line\nsecond line")

    monkeypatch.setattr(f"model_graph.onnx.{place}", fail)
    with pytest.raises(OwnBugError, match=f"a bug in Tilewright.*{error.__name__}") as raised:
        read(model("g (float[4] x) => (float[] y) { s = Sum(x)  y = Relu(s) }"))
    assert isinstance(raised.value, TilewrightError) and not isinstance(raised.value, InputError)
    assert "\n" not in str(raised.value)


def check_lines(made, tmp_path, capsys):
    require_module("onnxruntime")
    onnx.save(made, path := tmp_path / "model.onnx")
    batch_listing.read(str(path), None, [], must_check=True)
    return capsys.readouterr().err.splitlines()[1:]


@pytest.mark.parametrize(
    "text",
    [
        'g (float[1, 1, 9] x, float[1, 1, 3] w) => (float[] y) '
        '{ y = Conv<dilations = [2], auto_pad = "SAME_UPPER">(x, w) }',
        "g (double[1, 1, 9] x, double[1, 1, 3] w) => (double[] y) { y = Conv(x, w) }",
        "g (bfloat16[2, 2] x) => (bfloat16[] y) { y = MatMul(x, x) }",
    ],
)  # fmt: skip
def test_check_says_in_one_line_what_onnxruntime_cannot_run(text, tmp_path, capsys):
    *passed_over, summary = check_lines(model(text), tmp_path, capsys)
    if passed_over:  # a later ONNX Runtime may have the kernel
        (line,) = passed_over
        assert line.startswith("Not checked: y (") and "ONNX Runtime cannot run it" in line
    assert ("1 could not be checked" if passed_over else "Each matches") in summary


def test_check_works_at_the_newest_opset(tmp_path, capsys):
    made, _ = one_node("Neg", PAIR, opset=onnx.defs.onnx_opset_version())
    assert check_lines(made, tmp_path, capsys) == ["Each matches ONNX Runtime on random weights."]


def test_check_passes_over_what_does_not_fit_in_memory(tmp_path, capsys):
    made = model("g (float[200000000000] x) => (float[] y) { y = Relu(x) }")
    assert "GiB" in check_lines(made, tmp_path, capsys)[0]


def test_check_finds_a_wrong_translation(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(operators.OPERATORS, "Abs", operators.OPERATORS["Neg"])
    with pytest.raises(TuningError, match="does not match ONNX Runtime: y differs"):
        check_lines(one_node("Abs", ramp(16))[0], tmp_path, capsys)
