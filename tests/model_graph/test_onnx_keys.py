"""Stored results are found by key, so a model's workloads must keep the keys that they were tuned under."""

import pytest

from tests.model_graph.onnx_models import model, read

IMAGE, ROWS, HEADS = "float[2, 4, 7, 6] x", "float[3, 4] x", "float[1, 4, 5, 6] x"
WEIGHTS = {"w": (4, 2, 3, 3), "tile": (4, 3, 2, 2), "m": (4, 4), "b": (4,)}
# For each model: its inputs, its nodes, and the start of each workload's key.
MODELS = {
    "grouped convolution": (
        IMAGE,
        "c = Conv<group = 2, pads = [1, 0, 1, 2], strides = [2, 1]>(x, w, b)  y = HardSwish(c)",
        "1f5d05253c0f",
    ),
    "padding that no window reaches": (
        IMAGE,
        "y = Conv<group = 2, pads = [0, 0, 1, 0], strides = [2, 2]>(x, w)",
        "2e2121cf0511",
    ),
    "transposed convolution": (
        IMAGE,
        "y = ConvTranspose<group = 2, pads = [1, 1, 0, 1], strides = [2, 2]>(x, w)",
        "c716fb040ea2",
    ),
    "dilated transposed convolution": (
        IMAGE,
        "y = ConvTranspose<dilations = [2, 1]>(x, w)",
        "3cdec69797bf",
    ),
    "tiling transposed convolution": (
        IMAGE,
        "y = ConvTranspose<strides = [2, 2]>(x, tile)",
        "f4ed3727fbdd",
    ),
    "pools": (
        IMAGE,
        "p = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x)  "
        "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(p)",
        "d56c34370cac 7d75a526b0b5",
    ),
    "image norms": (
        IMAGE,
        "n = BatchNormalization(x, b, b, b, b)  l = LRN<size = 3>(n)  y = InstanceNormalization(l, b, b)",
        "6b9d982be337 bed8bbba7d4c 79cf56be13b5",
    ),
    "row norms": (
        ROWS,
        "n = LayerNormalization(x, b, b)  y = RMSNormalization(n, b)",
        "3fd7c8a89d60",
    ),
    "softmaxes": (ROWS, "s = Softmax(x)  y = LogSoftmax<axis = 0>(s)", "1a1910f988bc 3056f8b32876"),
    "products": (
        ROWS,
        'g = Gemm<alpha = -0.5, beta = 2.0, transB = 1>(x, m, b)  y = Einsum<equation = "ij,ik">(g, x)',
        "44501f029289 021e6cfc8f6f",
    ),
    "attention": (
        f"{HEADS}, float[1, 2, 5, 6] kv, bool[5, 5] mask",
        "y = Attention<is_causal = 1>(x, kv, kv, mask)",
        "5d2aa6836e25",
    ),
    "smooth activations": (
        ROWS,
        'g = Gelu(x)  t = Gelu<approximate = "tanh">(g)  i = Mish(t)  p = Softplus(i)  '
        "s = Softsign(p)  y = Swish(s)",
        "166259be3645",
    ),
    "activations with parameters": (
        ROWS,
        "l = LeakyRelu(x)  e = Elu<alpha = 2.0>(l)  s = Selu(e)  h = HardSigmoid(s)  y = PRelu(h, b)",
        "53ee9901ca41",
    ),
    "views and a reduction": (
        IMAGE,
        "t = Transpose(x)  f = Flatten<axis = 2>(t)  c = Ceil(f)  y = ReduceL2(c)",
        "47b2ba4fa94b 68c49e8a0ec1",
    ),
}


def keys_of(inputs, nodes):
    imported = read(model(f"g ({inputs}) => (float[] y) {{ {nodes} }}", opset=24, **WEIGHTS))
    return " ".join(fused.workload.key[:12] for fused in imported.fused)


@pytest.mark.parametrize(("inputs", "nodes", "keys"), MODELS.values(), ids=MODELS)
def test_keys_are_stable_across_releases(inputs, nodes, keys):
    assert keys_of(inputs, nodes) == keys
