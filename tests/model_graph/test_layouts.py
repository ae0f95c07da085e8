"""Which tensors of a whole model get their channels last."""

import onnx

from model_graph.grouping import group_nodes
from model_graph.layouts import usual_channels_last
from model_graph.onnx.reading import read_model
from tests.model_graph.onnx_models import model

NETWORK = """
net (float[1,8,8,8] x, float[1,9,16] words) => (float[1,8,4,4] y, float[1,18,16] z) {
    wide = Conv(x, w1)
    pooled = MaxPool <kernel_shape = [2,2], strides = [2,2]> (wide)
    alias = Identity(pooled)
    narrow = Conv(alias, w2)
    reshaped = Conv(narrow, w3)
    flat = Flatten(reshaped)
    gate = ReduceSum(flat)
    y = Mul(reshaped, gate)
    tokens = Concat <axis = 1> (words, words)
    z = MatMul(tokens, w4)
}"""


def test_only_images_with_enough_channels_that_nothing_needs_in_order(tmp_path):
    made = model(NETWORK, w1=(16, 8, 1, 1), w2=(3, 16, 1, 1), w3=(8, 3, 1, 1), w4=(16, 16))
    onnx.save(made, tmp_path / "model.onnx")
    graph = read_model(tmp_path / "model.onnx", {})
    last = usual_channels_last(graph, group_nodes(graph.network))
    assert {value.name for value in last} == {"wide", "pooled"}
