"""Draws layers as models and loop nests make them: channels last, fused, ranged or in half precision."""

import random

from tensor_ir.rounding import ceil_div
from tuner.training.corpus import operators
from tuner.training.corpus.operators import Description, size_between

_SIDES = (5, 6, 8, 9, 12, 13, 15, 16, 20, 24, 26, 30, 40, 48, 60)


def _channels(rng: random.Random, least: int, most: int) -> int:
    """Draws a count of channels. Networks mostly have multiples of 16 or 32."""
    unit = rng.choice([8, 16, 32, 32, 64])
    return max(1, round(size_between(rng, least, most) / unit)) * unit


def _finished(rng: random.Random, head: str, total: str, element: str) -> list[str]:
    """Draws what follows a sum: a bias, and an activation or a residual. `element` indexes the result."""
    biased = f"{total} + b[f]"
    return rng.choice([
        [f"Y{head} = {biased}"],
        [f"Y{head} = relu({biased})"],
        [f"Y{head} = relu({biased} + R{element})"],
        [f"T{head} = {biased}", f"Y{element} = T{element} * sigmoid(T{element})"],
        [f"T{head} = {biased}", f"Y{element} = T{element} * (erf(T{element} * 0.7071) + 1) * 0.5"],
    ])  # fmt: skip


def _layer(lines: list[str], inputs: dict[str, list[int]], result: list[int]) -> Description:
    residual = {"R": result} if "R[" in lines[0] else {}
    inputs = inputs | {"b": result[-1:]} | residual
    return {"program": lines, "inputs": inputs, "constants": ["W", "b"]}


def cold_dense(rng: random.Random) -> Description:
    m = (
        rng.choice([1, size_between(rng, 2, 30)])
        if rng.random() < 0.2
        else size_between(rng, 30, 600)
    )
    n, k, is_transposed = _channels(rng, 200, 4000), _channels(rng, 200, 4000), rng.random() < 0.3
    total = f"sum[k](X[i,k] * W[{'f,k' if is_transposed else 'k,f'}])"
    inputs = {"X": [m, k], "W": [n, k] if is_transposed else [k, n]}
    return _layer(_finished(rng, "[i,f]", total, "[i,f]"), inputs, [m, n])


def _windowed(rng: random.Random, size: int, c: int, k: int, is_depthwise: bool) -> Description:
    side, stride = rng.choice(_SIDES), rng.choice([1, 1, 1, 2])
    out, channel = ceil_div(side, stride), "f" if is_depthwise else "c"
    pixel = f"X[{stride}*y+r-{size // 2},{stride}*x+s-{size // 2},{channel}]"
    pixel = f"pad({pixel}, 0)" if size > 1 else pixel
    total = f"sum[r,s]({pixel} * W[f,r,s])" if is_depthwise else f"sum[c,r,s]({pixel} * W[f,c,r,s])"
    inputs = {"X": [side, side, c], "W": [k, *[c] * (not is_depthwise), size, size]}
    return _layer(_finished(rng, f"[y:{out},x:{out},f]", total, "[y,x,f]"), inputs, [out, out, k])


def cold_convolution(rng: random.Random) -> Description:
    size = rng.choice([1, 1, 1, 3, 3])
    c, k = (_channels(rng, 30, 2000 if size == 1 else 600) for _ in range(2))
    return _windowed(rng, size, c, k, is_depthwise=False)


def inner_depthwise(rng: random.Random) -> Description:
    channels = _channels(rng, 30, 1200)
    return _windowed(rng, rng.choice([3, 3, 5]), channels, channels, is_depthwise=True)


def cold_bytes(rng: random.Random) -> Description:
    return rng.choice([operators.byte_product, operators.byte_convolution])(rng)


def masked_attention(rng: random.Random) -> Description:
    """Draws attention with the tokens before the heads, and a mask that is added."""
    t, heads, d = size_between(rng, 40, 400), rng.randint(3, 14), rng.choice([32, 48, 64, 80])
    lines = [
        "S[h,i,j] = sum[d](Q[i,h,d] * K[h,d,j]) + M[i,j]",
        "top[h,i] = max[j](S[h,i,j])",
        "E[h,i,j] = exp(S[h,i,j] - top[h,i])",
        "total[h,i] = sum[j](E[h,i,j])",
        "Y[i,h,d] = sum[j](E[h,i,j] * V[j,h,d]) / total[h,i]",
    ]
    inputs = {"Q": [t, heads, d], "K": [heads, d, t], "M": [t, t], "V": [t, heads, d]}
    return {"program": lines, "inputs": inputs}


def glue(rng: random.Random) -> Description:
    """Draws one of the small layers that lie between a model's products."""
    side, c = rng.choice(_SIDES), _channels(rng, 30, 1500)
    image = {"X": [side, side, c]}
    return rng.choice([
        {"program": "Y[c] = mean[y,x](X[y,x,c])", "inputs": image},
        {"program": "Y[y,x,c] = X[y,x,c] * g[c]", "inputs": image | {"g": [c]}},
        {"program": "Y[c,y,x] = X[y,x,c] * 0.3", "inputs": image},
        {"op": "layer_norm", "m": size_between(rng, 30, 600), "n": c},
        {"op": "max_pool2d", "c": c, "h": side, "w": side, "r": 3, "s": 3, "stride": 2, "pad": 1,
         "layout": "nhwc"},
    ])  # fmt: skip


def bare_product(rng: random.Random) -> Description:
    """Draws a product with round sizes, of which no factor is constant."""
    m = rng.choice([size_between(rng, 1, 40), *[size_between(rng, 30, 3000)] * 3])
    sizes = {"m": m, "n": _channels(rng, 30, 4000), "k": _channels(rng, 30, 4000)}
    return {"op": "matmul", "batch": rng.choice([1, 1, 1, rng.randint(2, 24)])} | sizes


def bare_convolution(rng: random.Random) -> Description:
    """Draws a convolution with round counts of channels, and nothing after its sum."""
    r, s = rng.choice([(1, 1)] * 5 + [(3, 3)] * 4 + [(5, 5), (1, 7), (7, 1), (1, 3)])
    c, k = (_channels(rng, 20, 2000 if r * s == 1 else 600) for _ in range(2))
    window = {"r": r, "s": s, "pad": [r // 2, s // 2], "stride": rng.choice([1, 1, 1, 2])}
    side, layout = rng.choice([*_SIDES, 11, 18, 34, 70, 130]), rng.choice(["nchw", "nchw", "nhwc"])
    return {"op": "conv2d", "c": c, "k": k, "h": side, "w": side, "layout": layout} | window


def deep_convolution(rng: random.Random) -> Description:
    """Draws a convolution as a network ends with: many channels, which come first, and a small image."""
    size, side = rng.choice([1, 1, 1, 3]), rng.choice([3, 4, 5, 6, 6, 9, 9, 11, 13, 15, 18, 22, 26])
    c, k = (_channels(rng, 150, 2400 if size == 1 else 700) for _ in range(2))
    window = {"r": size, "s": size, "pad": size // 2, "stride": rng.choice([1, 1, 2])}
    layer = {"op": "conv2d", "c": c, "k": k, "h": side, "w": side} | window
    return layer | rng.choice([{}, {"bias": True, "activation": "relu"}])


def strided_depthwise(rng: random.Random) -> Description:
    return operators.plain_depthwise(rng) | {"stride": 2}


def wide_depthwise(rng: random.Random) -> Description:
    """Draws a depthwise convolution with any of the usual windows, over a small or a large image."""
    size, side = rng.choice([3, 3, 5, 5, 7]), rng.choice([*_SIDES, 34, 44, 72, 88, 104, 120, 176])
    window = {"r": size, "s": size, "pad": size // 2, "stride": rng.choice([1, 2])}
    return {"op": "depthwise_conv2d", "c": _channels(rng, 16, 1200), "h": side, "w": side} | window


def ranged(rng: random.Random) -> Description:
    """Draws a layer whose count of rows or tokens is known only at run time."""
    layer = rng.choice([operators.product, operators.rows, operators.attention])(rng)
    if layer["op"] == "attention":
        del layer["n"]
    return layer | {"m": f"1..{max(layer['m'], 2)}"}


def halves(rng: random.Random) -> Description:
    kind = rng.choice([operators.product, operators.product, operators.convolution, operators.rows])
    return kind(rng) | {"dtype": rng.choice(["bfloat16", "bfloat16", "float16"])}


def loop_product(rng: random.Random) -> Description:
    """Draws a product of blocks in float64, as the tiles of a loop nest call for."""
    sizes = {axis: size_between(rng, 48, 600) for axis in "mnk"}
    return {"op": "matmul", "dtype": "float64", "trans_b": rng.random() < 0.4} | sizes
