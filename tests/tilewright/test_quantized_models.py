"""Files from ONNX Runtime's quantizers, against ONNX Runtime's own results without its fusions."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tests.building import require_module
from tests.marks import slow_after
from tests.model_graph.onnx_models import model, model_of
from tests.tilewright.test_models import saved

IMAGES = """
images (float[1,8,10,10] x) => (float[1,12] y) {
    a = Conv <pads = [1,1,1,1]> (x, w1, b1)
    b = Relu(a)
    c = Conv <group = 16, pads = [1,1,1,1]> (b, w2)
    gate = Sigmoid(c)
    d = Mul(c, gate)
    e = Add(d, b)
    f = MaxPool <kernel_shape = [2,2], strides = [2,2]> (e)
    g = Conv(f, w3)
    h = Concat <axis = 1> (g, f)
    i = GlobalAveragePool(h)
    j = Flatten(i)
    y = Gemm <transB = 1> (j, w4, b4)
}"""
IMAGE_WEIGHTS = {
    "w1": (16, 8, 3, 3),
    "b1": (16,),
    "w2": (16, 1, 3, 3),
    "w3": (20, 16, 1, 1),
    "w4": (12, 36),
    "b4": (12,),
}
TEXT = """
text (float[1,tokens,80] x) => (float[1,tokens,21] y) {
    a = MatMul(x, w1)
    b = Add(a, b1)
    c = Relu(b)
    y = MatMul(c, w2)
}"""
TEXT_WEIGHTS = {"w1": (80, 96), "b1": (96,), "w2": (96, 21)}


@pytest.fixture
def quantization():
    require_module("onnxruntime")
    from onnxruntime import quantization

    return quantization


def as_written(path, feed):
    """Without VNNI, the integer products that ONNX Runtime would fuse may saturate."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options).run(None, feed)[0]


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_near(found, expected, share):
    assert np.linalg.norm(found - expected) <= share * np.linalg.norm(expected)


STATIC = [
    ("QDQ", "QUInt8", "QInt8", {"per_channel": True}),
    ("QOperator", "QUInt8", "QInt8", {"per_channel": True, "reduce_range": True}),
    ("QDQ", "QInt8", "QInt8", {}),
    ("QOperator", "QUInt8", "QUInt8", {}),
    ("QDQ", "QUInt16", "QInt8", {}),
    ("QDQ", "QUInt8", "QInt4", {"per_channel": True}),
]


@pytest.mark.parametrize("case", slow_after(1, STATIC))
def test_a_statically_quantized_file(case, quantization, tmp_path):
    form, activations, weights, more = case
    feeds = iter([{"x": normal(1, 8, 10, 10, seed=seed)} for seed in range(4)])
    reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
    quantization.quantize_static(
        saved(tmp_path, IMAGES, **IMAGE_WEIGHTS), path := tmp_path / "quantized.onnx", reader,
        quantization.QuantFormat[form], activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weights], **more,
    )  # fmt: skip
    compiled, feed = tw.compile_model(path), {"x": normal(1, 8, 10, 10)}
    assert_near(compiled.run(feed)[0], as_written(path, feed), 0.01)
    if activations != "QUInt16":
        assert next(compiled.trace(feed))[0].itemsize == 1


@pytest.mark.parametrize(
    "case",
    slow_after(1, [(TEXT, "QInt8", True), (TEXT, "QUInt8", False), (IMAGES, "QUInt8", False)]),
)
def test_a_dynamically_quantized_file(case, quantization, tmp_path):
    text, weights, per_channel = case
    exact = saved(tmp_path, text, **(TEXT_WEIGHTS if text == TEXT else IMAGE_WEIGHTS))
    quantization.quantize_dynamic(
        exact, path := tmp_path / "quantized.onnx", per_channel=per_channel, reduce_range=per_channel,
        weight_type=quantization.QuantType[weights],
    )  # fmt: skip
    compiled = tw.compile_model(path, dims={"tokens": (1, 9)} if text == TEXT else {})
    for shape in [(1, 1, 80), (1, 7, 80)] if text == TEXT else [(1, 8, 10, 10)]:
        feed = {"x": normal(*shape)}
        assert_near(compiled.run(feed)[0], as_written(path, feed), 0.005)


NBITS = [
    {"bits": 4, "block_size": 32},
    {"bits": 4, "block_size": 16, "accuracy_level": 4, "zeros": np.uint8},
    {"bits": 4, "block_size": 128, "accuracy_level": 2, "zeros": np.float32},
    {"bits": 8, "block_size": 32, "accuracy_level": 4, "zeros": np.uint8},
    {"bits": 4, "block_size": 64, "accuracy_level": 3},
]


@pytest.mark.parametrize("case", slow_after(2, NBITS))
def test_matmul_n_bits(case, tmp_path):
    require_module("onnxruntime")
    attributes, rng, (outputs, depth) = dict(case), np.random.default_rng(0), (21, 80)
    zeros, bits, block = attributes.pop("zeros", None), case["bits"], case["block_size"]
    blocks, feed = -(-depth // block), {"x": normal(2, 3, depth)}
    constants = {
        "w": rng.integers(0, 256, (outputs, blocks, block * bits // 8), np.uint8),
        "scales": normal(outputs * blocks),
    }
    if zeros is np.uint8:
        constants["zeros"] = rng.integers(0, 256, outputs * -(-blocks * bits // 8), zeros)
    elif zeros:
        constants["zeros"] = 8 + normal(outputs * blocks)
    node = helper.make_node(
        "MatMulNBits",
        ["x", *constants],
        ["y"],
        domain="com.microsoft",
        K=depth,
        N=outputs,
        **attributes,
    )
    made = model_of([node], feed, constants=constants)
    made.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(made, path := tmp_path / "model.onnx")
    share = {None: 1e-5, 4: 0.02}.get(case.get("accuracy_level"), 1e-3)
    assert_near(tw.compile_model(path).run(feed)[0], as_written(path, feed), share)


def test_blocks_of_4_bit_weights_in_the_qdq_format_stay_packed(tmp_path):
    rng, feed = np.random.default_rng(0), {"x": normal(1, 512)}
    integers, scales = rng.integers(-8, 8, (512, 256)), normal(16, 256)
    text = """qdq (float[1,512] x) => (float[1,256] y) {
        real = DequantizeLinear <axis = 0, block_size = 32> (w, scales)
        y = MatMul(x, real) }"""
    made = model(text, opset=21, scales=scales)
    made.graph.initializer.append(
        helper.make_tensor("w", TensorProto.INT4, integers.shape, integers.ravel())
    )
    onnx.save(made, tmp_path / "model.onnx")
    compiled = tw.compile_model(tmp_path / "model.onnx")
    assert_near(compiled.run(feed)[0], feed["x"] @ (integers * scales.repeat(32, 0)), 1e-5)
    compiled.save(tmp_path / "model.tw")
    assert (tmp_path / "model.tw").stat().st_size < integers.size


def test_an_integer_product_never_saturates(tmp_path):
    text = "product (uint8[4,64] x) => (int32[4,16] y) { y = MatMulInteger(x, w) }"
    onnx.save(model(text, w=np.full((64, 16), -128, np.int8)), tmp_path / "model.onnx")
    (found,) = tw.compile_model(tmp_path / "model.onnx").run({"x": np.full((4, 64), 255, np.uint8)})
    assert (found == 64 * 255 * -128).all()


def test_scales_that_do_not_fit_their_tensor_are_named(tmp_path):
    text = "wrong (int8[4,6] x) => (float[4,6] y) { y = DequantizeLinear <axis = 1> (x, scales) }"
    onnx.save(model(text, scales=(5,)), tmp_path / "model.onnx")
    with pytest.raises(tw.TilewrightError, match="its scales do not fit its input"):
        tw.compile_model(tmp_path / "model.onnx")
