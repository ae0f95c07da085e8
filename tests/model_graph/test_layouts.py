"""Which tensors of a whole model get their channels last."""

import numpy as np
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
    weights = {"w1": (16, 8, 1, 1), "w2": (3, 16, 1, 1), "w3": (8, 3, 1, 1), "w4": (16, 16)}
    assert last_names(NETWORK, tmp_path, **weights) == {"wide", "pooled"}


def last_names(text, folder, **weights):
    onnx.save(model(text, **weights), folder / "model.onnx")
    graph = read_model(folder / "model.onnx", {})
    return {value.name for value in usual_channels_last(graph, group_nodes(graph.network))}


def test_an_image_stays_one_when_it_is_enlarged_or_cut(tmp_path):
    text = """net (float[1,8,4,4] x) => (float[] y) {
        c = Conv(x, w)
        large = Resize(c, , twice)
        left, right = Split <axis = 1> (large)
        joined = Concat <axis = 1> (right, left)
        gated = Mul(left, right)
        a = Conv(joined, v)  b = Conv(gated, w)  y = Add(a, b)
    }"""
    weights = {"w": (16, 8, 1, 1), "v": (16, 16, 1, 1), "twice": np.float32([1, 1, 2, 2])}
    assert last_names(text, tmp_path, **weights) >= {"c", "joined", "gated"}


def test_a_dense_layer_makes_no_image(tmp_path):
    text = """net (float[16,8] x, float[1,16,8] skip) => (float[] y) {
        p = Gemm(x, w)  r = Reshape(p, shape)  s = Add(r, skip)  y = MatMul(s, w)
    }"""
    assert last_names(text, tmp_path, w=(8, 8), shape=[1, 16, 8]) == set()
