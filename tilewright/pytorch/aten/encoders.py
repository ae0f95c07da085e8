"""Translates the one operator that `nn.TransformerEncoderLayer` runs in inference."""

import math
import operator

from model_graph.nodes import UnsupportedError, Value
from tensor_ir.ops.activations import ACTIVATIONS
from tensor_ir.ops.contractions import SHIFTED_MEAN
from tensor_ir.ops.formulas import select
from tilewright.pytorch.aten.calls import Call

_MASK_OF_KEYS = 1  # the `mask_type` of one with a row for each sequence of the batch


def encoder_layer(c: Call) -> Value:
    """Adds self-attention and a feed-forward block, each with a residual and a layer norm."""
    c.require_wide_floats()
    x = c.x
    for number, block in enumerate((_self_attention, _feed_forward), 1):
        if c.given["norm_first"]:
            x = c.net.map(operator.add, x, block(c, _normalized(c, x, number)))
        else:
            x = _normalized(c, c.net.map(operator.add, x, block(c, x)), number)
    return x


def _normalized(c: Call, x: Value, number: int) -> Value:
    normal = c.net.standardize(x, [-1], c.given["eps"], SHIFTED_MEAN)
    scale, shift = c.given[f"norm_weight_{number}"], c.given[f"norm_bias_{number}"]
    return c.net.scale_and_shift(normal, scale, shift)


def _linear(c: Call, x: Value, weights: Value, bias: Value) -> Value:
    return c.net.scale_and_shift(c.net.matmul(x, c.net.transpose(weights, [1, 0])), None, bias)


def _feed_forward(c: Call, x: Value) -> Value:
    wide = _linear(c, x, c.given["ffn_weight_1"], c.given["ffn_bias_1"])
    active = c.net.activate(ACTIVATIONS["gelu" if c.given["use_gelu"] else "relu"], wide)
    return _linear(c, active, c.given["ffn_weight_2"], c.given["ffn_bias_2"])


def _self_attention(c: Call, x: Value) -> Value:
    (batch, tokens, width), heads = x.shape, c.given["num_heads"]

    def projected(rows: range) -> Value:
        weights = c.net.slice(c.given["qkv_weight"], [rows, range(width)])
        y = _linear(c, x, weights, c.net.slice(c.given["qkv_bias"], [rows]))
        by_head = c.net.reshape(y, (batch, tokens, heads, width // heads))
        return c.net.transpose(by_head, [0, 2, 1, 3])

    q, k, v = (projected(range(start, start + width)) for start in range(0, 3 * width, width))
    attended = _attend(c, q, k, v)
    joined = c.net.reshape(c.net.transpose(attended, [0, 2, 1, 3]), x.shape)
    return _linear(c, joined, c.given["proj_weight"], c.given["proj_bias"])


def _attend(c: Call, q: Value, k: Value, v: Value) -> Value:
    """Adds attention. A mask hides the scores where it is not zero, and a row that is all hidden is NaN."""
    scale, mask = 1 / math.sqrt(q.shape[-1]), c.given["mask"]
    if mask is None:
        return c.net.attend(q, k, v, scale, None, is_causal=False)
    if c.device_type != "cpu":
        raise UnsupportedError("each device has its own result for a row that is all hidden")
    if c.given["mask_type"] == _MASK_OF_KEYS:
        mask = c.net.reshape(mask, (mask.shape[0], 1, 1, mask.shape[-1]))
    products = c.net.matmul(q, c.net.transpose(k, [0, 1, 3, 2]))
    hidden = c.net.number(-math.inf)
    scores = c.net.map(lambda y, mask, low: select(mask, low, y * scale), products, mask, hidden)
    return c.net.matmul(c.net.softmax(scores, [-1]), v)
