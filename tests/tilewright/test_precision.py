"""`precision=`: what it lowers, what it reports, and what it refuses."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from typer.testing import CliRunner

import tilewright as tw
from model_graph import rounding
from tests.marks import slow_after
from tests.model_graph.onnx_models import model
from tests.tilewright.test_models import saved
from tests.tilewright.test_quantized_models import IMAGE_WEIGHTS, IMAGES, TEXT, TEXT_WEIGHTS, normal
from tilewright.cli.main import app

ERRORS = {"int8": (1e-3, 0.04), "int4": (0.02, 0.25), "bfloat16": (1e-4, 0.01)}
WIDE = "wide (float[tokens,256] x) => (float[tokens,512] y) { y = Gemm <transB = 1> (x, w) }"
MIXED = """
mixed (float[5,1,40] x) => (float[1,5,5] y, float[5,1,1,32] states) {
    states = LSTM <hidden_size = 32> (x, w, r)
    rows = Transpose <perm = [1,0,2]> (x)
    q = Einsum <equation = "btc,dc->btd"> (rows, tied)
    k = MatMul(rows, tied)
    y = Einsum <equation = "bqd,bkd->bqk"> (q, k)
}"""


def error_of(compiled, path, feed):
    expected = ReferenceEvaluator(str(path)).run(None, feed)[0]
    return np.linalg.norm(compiled.run(feed)[0] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("precision", slow_after(1, list(ERRORS)))
def test_the_reported_error_is_that_on_the_sample(precision, tmp_path):
    path, sample, lines = saved(tmp_path, TEXT, **TEXT_WEIGHTS), {"x": normal(1, 5, 80)}, []
    tw.compile_model(
        path, dims={"tokens": 5}, precision=precision, sample=sample, progress=lines.append
    ).save(tmp_path / "model.tw")
    compiled, (least, most) = tw.load(tmp_path / "model.tw"), ERRORS[precision]
    error = error_of(compiled, path, sample)
    assert least < error < most
    assert compiled.accuracy.errors == pytest.approx([error], rel=0.01)
    assert (
        precision in lines[-1]
        and f"on the sample the error against float32 is {error:.2%}" in lines[-1]
    )


def test_nothing_is_lowered_unasked(tmp_path):
    compiled = tw.compile_model(path := saved(tmp_path, TEXT, **TEXT_WEIGHTS), dims={"tokens": 5})
    assert compiled.accuracy is None
    assert error_of(compiled, path, {"x": normal(1, 5, 80)}) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "bytes_each"), [("int8", 2), ("int4", 0.625), ("bfloat16", 2)]
)
def test_a_range_keeps_one_narrow_copy_of_the_weights(precision, bytes_each, tmp_path):
    path = saved(tmp_path, WIDE, w=(512, 256))
    compiled = tw.compile_model(path, dims={"tokens": (1, 64)}, precision=precision)
    for tokens in (1, 2, 13, 64):
        assert error_of(compiled, path, {"x": normal(tokens, 256)}) < ERRORS[precision][1]
    compiled.save(tmp_path / "model.tw")
    assert (tmp_path / "model.tw").stat().st_size < 1.5 * bytes_each * 512 * 256 + 50_000


@pytest.mark.slow
@pytest.mark.parametrize("precision", ERRORS)
def test_convolutions_recurrences_and_tied_weights(precision, tmp_path):
    path = saved(tmp_path, IMAGES, **IMAGE_WEIGHTS)
    compiled = tw.compile_model(path, precision=precision)
    assert 1e-5 < error_of(compiled, path, {"x": normal(1, 8, 10, 10)}) < ERRORS[precision][1]
    path = saved(tmp_path, MIXED, w=(1, 128, 40), r=(1, 128, 32), tied=(40, 40))
    compiled = tw.compile_model(path, precision=precision)
    assert 1e-5 < error_of(compiled, path, {"x": normal(5, 1, 40)}) < ERRORS[precision][1]


@pytest.mark.parametrize("precision", slow_after(1, ["int4", "int8"]))
def test_zeros_stay_zeros_and_a_large_row_does_not_cost_the_others(precision, tmp_path):
    weights, x = normal(512, 256), normal(4, 256, seed=2)
    weights[3], x[1], x[2] = 0, 0, 1e20 * x[2]
    onnx.save(model(WIDE, w=weights), path := tmp_path / "model.onnx")
    (y,) = tw.compile_model(path, dims={"tokens": 4}, precision=precision).run({"x": x})
    assert not y[1].any() and not y[:, 3].any()
    for row in (0, 2):
        expected = weights.astype(float) @ x[row]
        assert np.linalg.norm(y[row] - expected) < ERRORS[precision][1] * np.linalg.norm(expected)


@pytest.mark.parametrize("precision", slow_after(1, ["int8", "int4"]))
def test_a_row_that_is_not_finite_gives_no_finite_result(precision, tmp_path):
    path, x = saved(tmp_path, WIDE, w=(512, 256)), normal(4, 256)
    x[1, 7], x[2, 200] = np.nan, np.inf
    (y,) = tw.compile_model(path, dims={"tokens": 4}, precision=precision).run({"x": x})
    assert np.isfinite(y).sum(axis=1).tolist() == [512, 0, 0, 512]


def test_the_check_still_finds_weights_that_are_packed_wrongly(tmp_path, monkeypatch):
    right = rounding.block_scales
    monkeypatch.setattr(rounding, "block_scales", lambda *given: 1.1 * right(*given))
    with pytest.raises(tw.TuningError, match="does not compute what the file does"):
        tw.compile_model(saved(tmp_path, WIDE, w=(512, 256)), dims={"tokens": 2}, precision="int4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int3"}, "unknown precision"),
        ({"sample": {"x": normal(2, 256)}}, "a sample is for measuring a lower precision"),
        ({"precision": "int8", "sample": {"z": normal(2, 256)}}, "must have the inputs x, not z"),
        (
            {"precision": "int8", "sample": {"x": normal(3, 256)}},
            r"x must be float32\[2, 256\], not float32\[3",
        ),
        ({"precision": "int8", "sample": {"x": [[1], [2, 3]]}}, "inputs must be arrays"),
    ],
)
def test_a_wrong_request_is_refused_before_any_work(options, message, tmp_path):
    with pytest.raises(tw.InputError, match=message):
        tw.compile_model(saved(tmp_path, WIDE, w=(512, 256)), dims={"tokens": 2}, **options)


def test_the_command_line_reports_the_error_on_a_sample(tmp_path):
    path = saved(tmp_path, WIDE, w=(512, 256))
    np.save(tmp_path / "x.npy", normal(2, 256))
    words = f"compile {path} --dim tokens=2 --precision int8 --sample x={tmp_path}/x.npy"
    result = CliRunner().invoke(app, [*words.split(), "--output", f"{tmp_path}/m.tw"])
    assert result.exit_code == 0 and "on the sample" in result.output
    assert tw.load(tmp_path / "m.tw").accuracy.precision == "int8"


@pytest.mark.slow
@pytest.mark.parametrize("precision", ERRORS)
def test_weights_that_a_batch_norm_is_folded_into(precision, tmp_path):
    text = """normed (float[2,8,6,6] x) => (float[2,16] y) {
        a = Conv(x, w1)
        b = BatchNormalization(a, scale, shift, mean, variance)
        c = Flatten(b)
        d = MatMul(c, w2)
        y = BatchNormalization(d, scale, shift, mean, variance) }"""
    terms = {name: normal(16, seed=n) for n, name in enumerate(["scale", "shift", "mean"])}
    made = model(
        text, w1=normal(16, 8, 3, 3), w2=normal(256, 16), variance=normal(16) ** 2, **terms
    )
    onnx.save(made, path := tmp_path / "model.onnx")
    assert (
        1e-4 < tw.compile_model(path, precision=precision).accuracy.errors[0] < ERRORS[precision][1]
    )
