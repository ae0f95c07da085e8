"""Draws the usual operators of neural networks and numerical code, in made-up sizes.

Each function after `size_between` draws the description of one kind of workload, or a part of one. A
list that repeats a value makes that value more likely.
"""

import math
import random
from typing import Any, TypeAlias

Description: TypeAlias = dict[str, Any]


def size_between(rng: random.Random, least: int, most: int) -> int:
    """Draws a size on a logarithmic scale, and usually rounds it, as real sizes are round."""
    size = math.exp(rng.uniform(math.log(least), math.log(most)))
    unit = rng.choice([1, 4, 8, 16, 32, 64, 1 << int(math.log2(size))])
    return max(least, round(size / unit) * unit if size >= unit else round(size))


def image_sizes(rng: random.Random) -> Description:
    side = rng.choice(
        [5, 6, 7, 8, 9, 10, 12, 13, 14, 15, 18, 20, 24, 27, 28, 30, 36, 48, 54, 72, 100, 120]
    )
    return {"h": side, "w": side + rng.choice([0, 0, 0, 2, 9]), "n": rng.choice([1] * 7 + [2, 3])}


def layer_options(rng: random.Random) -> Description:
    window = {"layout": rng.choice(["nchw"] * 3 + ["nhwc"]), "bias": rng.random() < 0.7}
    return window | {"activation": rng.choice([None, "relu", "relu", "silu"])}


def product(rng: random.Random) -> Description:
    m = (
        rng.choice([1, size_between(rng, 2, 16)])
        if rng.random() < 0.2
        else size_between(rng, 16, 3000)
    )
    sizes = {"m": m, "n": size_between(rng, 16, 5000), "k": size_between(rng, 16, 5000)}
    if rng.random() < 0.3:
        return {"op": "dense", "activation": rng.choice([None, "relu", "gelu"])} | sizes
    return sizes | {
        "op": "matmul",
        "trans_a": rng.random() < 0.1,
        "trans_b": rng.random() < 0.2,
        "constants": ["B"] if rng.random() < 0.3 else [],
        "dtype": rng.choice(["float32"] * 12 + ["float64", "bfloat16"]),
    }


def batched(rng: random.Random) -> Description:
    sizes = {axis: size_between(rng, 24, 400) for axis in "mnk"}
    return {"op": "matmul", "batch": rng.randint(2, 20), "trans_b": rng.random() < 0.3} | sizes


def pointwise(rng: random.Random) -> Description:
    channels = {"c": size_between(rng, 16, 2000), "k": size_between(rng, 16, 2000)}
    window = {"r": 1, "s": 1, "stride": rng.choice([1, 1, 1, 1, 2])}
    return {"op": "conv2d"} | channels | window | image_sizes(rng) | layer_options(rng)


def convolution(rng: random.Random) -> Description:
    r, s = rng.choice([(3, 3)] * 8 + [(5, 5), (1, 7), (7, 1), (3, 1), (1, 3)])
    groups, dilation = rng.choice([1] * 8 + [4, 16]), rng.choice([1] * 12 + [2])
    c, k = (groups * size_between(rng, 16 // groups + 3, 700 // groups) for _ in range(2))
    pad = [r // 2 * dilation, s // 2 * dilation] if rng.random() < 0.85 else 0
    window = {"r": r, "s": s, "pad": pad, "stride": rng.choice([1, 1, 1, 2]), "dilation": dilation}
    return (
        {"op": "conv2d", "c": c, "k": k, "groups": groups}
        | window
        | image_sizes(rng)
        | layer_options(rng)
    )


def small_window(rng: random.Random) -> Description:
    """Draws a convolution with a small window and no stride, as Winograd's algorithm needs."""
    r, s = rng.choice([(3, 3)] * 12 + [(5, 5), (3, 1), (1, 3)])
    groups, side = rng.choice([1] * 7 + [8]), size_between(rng, 6, 200)
    c, k = (groups * size_between(rng, 16, 700 // groups) for _ in range(2))
    window = {
        "r": r,
        "s": s,
        "pad": [r // 2, s // 2] if rng.random() < 0.8 else 0,
        "groups": groups,
    }
    layout = {"layout": rng.choice(["nchw", "nhwc"])}
    return (
        {"op": "conv2d", "c": c, "k": k, "h": side, "w": side}
        | window
        | layer_options(rng)
        | layout
    )


def strided_window(rng: random.Random) -> Description:
    size = rng.choice([5, 5, 7, 7, 9])
    window = {"r": size, "s": size, "pad": size // 2, "stride": 2, "groups": 1}
    return (
        small_window(rng)
        | window
        | {"c": size_between(rng, 3, 130), "k": size_between(rng, 16, 260)}
    )


def heavy_weights(rng: random.Random) -> Description:
    """Draws a convolution or a product whose weights are much larger than its other tensors."""
    if rng.random() < 0.4:
        side, channels = (
            rng.choice([3, 4, 5, 6, 9]),
            {axis: size_between(rng, 300, 1100) for axis in "ck"},
        )
        return convolution(rng) | channels | {"h": side, "w": side, "n": 1, "groups": 1}
    sizes = {
        "m": size_between(rng, 1, 60),
        "n": size_between(rng, 900, 6000),
        "k": size_between(rng, 900, 6000),
    }
    return {"op": "matmul", "constants": ["B"]} | sizes


def narrow_rows(rng: random.Random) -> Description:
    """Draws a convolution, channels first, over an image with short rows."""
    side, few = rng.choice([5, 6, 8, 9, 10, 17, 18, 20, 33]), {"k": rng.randint(2, 9)}
    layer = depthwise(rng) if rng.random() < 0.6 else small_window(rng) | few | {"groups": 1}
    return layer | {"h": side, "w": side, "stride": 1, "layout": "nchw"}


def first_layer(rng: random.Random) -> Description:
    """Draws a convolution over a large image of at most four channels, as a network starts with."""
    side, size = size_between(rng, 60, 320), rng.choice([3, 3, 5, 7])
    window = {"r": size, "s": size, "pad": size // 2, "stride": rng.choice([1, 2, 2])}
    image = {"c": rng.choice([1, 3, 3, 4]), "h": side, "w": side, "k": size_between(rng, 16, 96)}
    return {"op": "conv2d"} | image | window | layer_options(rng)


def large_image(rng: random.Random) -> Description:
    """Draws a convolution with so few channels that moving the image takes as long as the arithmetic."""
    side, size = size_between(rng, 90, 420), rng.choice([1, 1, 2, 3])
    window = {
        "r": size,
        "s": size,
        "pad": size // 3,
        "stride": 2 if size == 2 else rng.choice([1, 1, 2]),
    }
    image = {"c": size_between(rng, 8, 100), "h": side, "w": side, "k": size_between(rng, 8, 130)}
    return {"op": "conv2d"} | image | window | (layer_options(rng) if rng.random() < 0.4 else {})


def plain_depthwise(rng: random.Random) -> Description:
    side = size_between(rng, 14, 160)
    return depthwise(rng) | {
        "h": side,
        "w": side,
        "bias": False,
        "activation": None,
        "layout": "nchw",
    }


def depthwise(rng: random.Random) -> Description:
    size = rng.choice([3, 3, 3, 5])
    window = {"r": size, "s": size, "pad": size // 2, "stride": rng.choice([1, 1, 2])}
    return (
        {"op": "depthwise_conv2d", "c": size_between(rng, 16, 1200)}
        | window
        | image_sizes(rng)
        | layer_options(rng)
    )


def pooling(rng: random.Random) -> Description:
    size = rng.choice([2, 3])
    window = {"r": size, "s": size, "stride": rng.choice([1, 2]), "pad": size // 3}
    return (
        {"op": rng.choice(["max_pool2d", "avg_pool2d"]), "c": size_between(rng, 16, 600)}
        | window
        | image_sizes(rng)
    )


def rows(rng: random.Random) -> Description:
    """Draws a softmax or a normalisation of each row of a matrix."""
    op = rng.choice(["softmax", "softmax", "layer_norm", "layer_norm", "rms_norm"])
    return {"op": op, "m": size_between(rng, 64, 9000), "n": size_between(rng, 80, 5000)}


def attention(rng: random.Random) -> Description:
    tokens = size_between(rng, 48, 700)
    sizes = {
        "m": rng.choice([tokens] * 5 + [1]),
        "n": tokens,
        "d": rng.choice([32, 48, 64, 80, 128]),
    }
    return {"op": "attention", "heads": rng.randint(2, 11), "causal": rng.random() < 0.2} | sizes


def elementwise(rng: random.Random) -> Description:
    body = rng.choice(["A[i,j] * B[i,j] + 1", "relu(A[i,j] - B[i,j])", "tanh(A[i,j]) * B[i,j]"])
    shape = [size_between(rng, 500, 6000), size_between(rng, 200, 4000)]
    if rng.random() < 0.3:
        return {"program": "Y[i,j] = A[i,j] * b[j]", "inputs": {"A": shape, "b": shape[1:]}}
    return {"program": f"Y[i,j] = {body}", "inputs": {"A": shape, "B": shape}}


def reduction(rng: random.Random) -> Description:
    head = rng.choice(["Y = {}[i,j]", "Y = {}[i,j]", "Y[i] = {}[j]", "Y[j] = {}[i]"])
    body = rng.choice(["X[i,j]", "abs(X[i,j])", "(X[i,j] - 1) ** 2"])
    program = f"{head.format(rng.choice(['sum', 'sum', 'sum', 'max']))}({body})"
    return {
        "program": program,
        "inputs": {"X": [size_between(rng, 300, 8000), size_between(rng, 200, 6000)]},
    }


def transpose(rng: random.Random) -> Description:
    if rng.random() < 0.7:
        return {
            "op": "transpose",
            "shape": [size_between(rng, 400, 6000), size_between(rng, 400, 4000)],
        }
    shape = [size_between(rng, 8, 400) for _ in range(3)]
    return {
        "op": "transpose",
        "shape": shape,
        "perm": rng.choice([[0, 2, 1], [1, 0, 2], [2, 0, 1]]),
    }


def stencils(rng: random.Random) -> Description:
    """Draws a chain of two to six three-point stencils over an image."""
    shape = [size_between(rng, 300, 3000), size_between(rng, 400, 4000)]
    (height, width), lines = shape, []
    for n in range(1, rng.randint(3, 7)):
        dy, dx = rng.choice([(1, 0), (0, 1), (1, 0), (0, 1), (1, 1)])
        height, width = height - 2 * dy, width - 2 * dx
        first, middle, last = (f"S{n - 1}[y+{k * dy},x+{k * dx}]" for k in range(3))
        other = f"S{rng.randrange(n)}[y,x]"
        body = rng.choice([
            f"({first} + {middle} + {last}) / 3", f"{first} + 4 * {middle} + {last}",
            f"{last} - {first}", f"sqrt(abs({first} * {last})) + {other}",
        ])  # fmt: skip
        lines.append(f"S{n}[y:{height},x:{width}] = {body}")
    return {"program": lines, "inputs": {"S0": shape}}


def quantization(rng: random.Random) -> Description:
    dtypes = {
        "x_dtype": rng.choice(["uint8"] * 4 + ["int8"]),
        "y_dtype": rng.choice(["uint8", "float32"]),
    }
    return dtypes | {"reduce_range": rng.random() < 0.3, "activation": rng.choice([None, "relu"])}


def byte_product(rng: random.Random) -> Description:
    m = size_between(rng, 1, 16) if rng.random() < 0.25 else size_between(rng, 16, 3000)
    sizes = {"m": m, "n": size_between(rng, 48, 5000), "k": size_between(rng, 48, 5000)}
    return {"op": "quantized_dense"} | sizes | quantization(rng)


def byte_convolution(rng: random.Random) -> Description:
    layer = rng.choice([small_window, convolution, pointwise, first_layer, depthwise])(rng)
    if layer["op"] == "depthwise_conv2d":
        layer |= {"k": layer["c"], "groups": layer["c"]}
    del layer["bias"]
    return layer | {"op": "quantized_conv2d", "layout": "nhwc"} | quantization(rng)


def nibble_product(rng: random.Random) -> Description:
    """Draws a few rows times 4-bit weights. Most quantize their own blocks first, as a model's layers do."""
    m, n, blocks = (
        rng.choice([1, 1, 1, size_between(rng, 2, 200)]),
        size_between(rng, 200, 9000),
        size_between(rng, 12, 150),
    )
    if (dtype := rng.choice(["int16", "int16", "int8", "float32"])) == "float32":
        sizes = {"m": m, "n": n, "k": 32 * blocks, "scales": 32}
        return {"op": "quantized_dense", "x_dtype": dtype, "w_dtype": "int4"} | sizes
    lines = [
        f"T[i,b:{blocks}] = max[k:32](abs(X[i,32*b+k])) * 0.0079",
        f"Q[i,b,k:32] = cast(X[i,32*b+k] / T[i,b], {dtype})",
        "Y[i,j] = sum[b](sum[k](Q[i,b,k] * (nibble(W[j,b,k//2], k%2) - 8)) * (S[j,b] * T[i,b]))",
    ]
    weights = {"W": {"shape": [n, blocks, 16], "dtype": "uint8"}, "S": [n, blocks]}
    return {
        "program": lines,
        "inputs": {"X": [m, 32 * blocks]} | weights,
        "constants": list(weights),
    }


def other(rng: random.Random) -> Description:
    m, n, k = size_between(rng, 32, 1500), size_between(rng, 32, 1500), size_between(rng, 8, 300)
    equation = rng.choice(["abk,kcd->acbd", "akb,ckd->abcd", "abcd,dbk->kca"])
    return rng.choice([
        {"op": "einsum", "equation": equation, "sizes": {axis: size_between(rng, 6, 70) for axis in "abcdk"}},
        {"op": "conv1d", "c": k, "w": m, "k": size_between(rng, 16, 400), "s": 5, "pad": 2},
        {"program": "S[t,j] = 0.9 * pad(S[t-1,j], 0) + X[t,j]", "inputs": {"X": [m, n]}},
        {"program": "D[i,j] = sum[k](abs(P[i,k] - Q[j,k]))", "inputs": {"P": [m, k], "Q": [n, k]}},
        {
            "program": ["H[i,h] = relu(sum[k](X[i,k] * U[k,h]))", "Y[i,j] = sum[h](H[i,h] * V[h,j])"],
            "inputs": {"X": [m, k], "U": [k, n], "V": [n, k]},
            "constants": ["U", "V"],
        },
    ])  # fmt: skip
