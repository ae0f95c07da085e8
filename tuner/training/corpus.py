"""Draws the workloads that the shipped model learns from, in many kinds and sizes.

They are made up, so that real networks' layers stay unseen and can judge the model. Each function
after `_size` draws the description of one kind of workload, or a part of one. A list that repeats a
value makes that value more likely.

The archive of measured trials holds exactly these workloads. So add new ones at the end, and change
neither the order of the random draws nor a kind's name, which becomes part of its workloads' names.
"""

import math
import random
from collections.abc import Callable
from typing import Any, TypeAlias

from tensor_ir.errors import WorkloadError
from tensor_ir.graph import build_graph
from tensor_ir.workload import Workload

_Description: TypeAlias = dict[str, Any]

_MAX_FLOPS, _MAX_BYTES = 1.2e9, 96 * 2**20  # so that a trial stays quick
_SINGLE_THREAD_SHARE = 0.08  # the others are tuned for two threads
_BENCHMARK_SIZE = 1024  # powers of two from here up are the sizes that benchmarks use

# The corpus opens with a mix of `_KINDS`. Each of these is the number at which a later section starts.
_FIRST_LARGE = 240  # about as large as a last-level cache, where streaming starts to pay
_FIRST_IMAGE = 270  # as large, with windows over images
_FIRST_REWRITTEN = 306  # another algorithm may pay
_FIRST_STRIDED = 350  # windows have strides, or weights outgrow the L2 caches
_FIRST_NARROW = 390  # factors are quantized


def corpus(count: int) -> list[tuple[Workload, int]]:
    """Gives the first `count` workloads, each with the most threads that it is tuned for.

    They are the same on every call. Each is drawn again until it has a suitable size.
    """
    entries = []
    kinds = [(kind, points) for kind, share, points in _KINDS for _ in range(share)]
    random.Random(0).shuffle(kinds)
    for number in range(count):
        rng = random.Random(number)
        kind, points = kinds[number % len(kinds)]
        points *= rng.choice([0.003, 0.2, 1, 1, 2, 3])
        if number >= _FIRST_LARGE:
            late = _LARGE_KINDS if number < _FIRST_IMAGE else _IMAGE_KINDS
            kind, points = late[number % len(late)], rng.choice([1.5e6, 3e6, 7e6])
        if number >= _FIRST_REWRITTEN:
            kind, points = (_small_window, 4e7) if number % 4 else (_narrow_rows, 5e5)
        if number >= _FIRST_STRIDED:
            kind, points = (_strided_window, 4e7) if number % 2 else (_heavy_weights, 1.5e6)
        if number >= _FIRST_NARROW:
            kind, points = _NARROW_KINDS[number % len(_NARROW_KINDS)]
        name = f"{kind.__name__.removeprefix('_')}_{number}"
        workload = None
        while workload is None:
            workload = _if_suitable({"name": name} | kind(rng), points)
        entries.append((workload, 1 if rng.random() < _SINGLE_THREAD_SHARE else 2))
    return entries


def _if_suitable(description: _Description, least_points: float) -> Workload | None:
    """Gives the workload if it is valid, within the limits, and has a stage of `least_points`."""
    try:
        workload = Workload.parse(description)
    except WorkloadError:  # a window larger than its image, for one
        return None
    graph, tensors = build_graph(workload.program), workload.inputs + workload.outputs
    is_small = graph.flops <= _MAX_FLOPS and sum(t.size_bytes for t in tensors) <= _MAX_BYTES
    main = max(graph.stages, key=lambda stage: stage.points)
    # Large powers of two on every axis are the shapes of benchmarks, which must stay unseen too.
    is_benchmark = all(
        size >= _BENCHMARK_SIZE and size.bit_count() == 1 for size in main.extents.values()
    )
    return workload if is_small and main.points >= least_points and not is_benchmark else None


def _size(rng: random.Random, least: int, most: int) -> int:
    """Draws a size on a logarithmic scale, and usually rounds it, as real sizes are round."""
    size = math.exp(rng.uniform(math.log(least), math.log(most)))
    unit = rng.choice([1, 4, 8, 16, 32, 64, 1 << int(math.log2(size))])
    return max(least, round(size / unit) * unit if size >= unit else round(size))


def _image(rng: random.Random) -> _Description:
    side = rng.choice(
        [5, 6, 7, 8, 9, 10, 12, 13, 14, 15, 18, 20, 24, 27, 28, 30, 36, 48, 54, 72, 100, 120]
    )
    return {"h": side, "w": side + rng.choice([0, 0, 0, 2, 9]), "n": rng.choice([1] * 7 + [2, 3])}


def _layer(rng: random.Random) -> _Description:
    window = {"layout": rng.choice(["nchw"] * 3 + ["nhwc"]), "bias": rng.random() < 0.7}
    return window | {"activation": rng.choice([None, "relu", "relu", "silu"])}


def _product(rng: random.Random) -> _Description:
    m = rng.choice([1, _size(rng, 2, 16)]) if rng.random() < 0.2 else _size(rng, 16, 3000)
    sizes = {"m": m, "n": _size(rng, 16, 5000), "k": _size(rng, 16, 5000)}
    if rng.random() < 0.3:
        return {"op": "dense", "activation": rng.choice([None, "relu", "gelu"])} | sizes
    return sizes | {
        "op": "matmul",
        "trans_a": rng.random() < 0.1,
        "trans_b": rng.random() < 0.2,
        "constants": ["B"] if rng.random() < 0.3 else [],
        "dtype": rng.choice(["float32"] * 12 + ["float64", "bfloat16"]),
    }


def _batched(rng: random.Random) -> _Description:
    sizes = {axis: _size(rng, 24, 400) for axis in "mnk"}
    return {"op": "matmul", "batch": rng.randint(2, 20), "trans_b": rng.random() < 0.3} | sizes


def _pointwise(rng: random.Random) -> _Description:
    channels = {"c": _size(rng, 16, 2000), "k": _size(rng, 16, 2000)}
    window = {"r": 1, "s": 1, "stride": rng.choice([1, 1, 1, 1, 2])}
    return {"op": "conv2d"} | channels | window | _image(rng) | _layer(rng)


def _convolution(rng: random.Random) -> _Description:
    r, s = rng.choice([(3, 3)] * 8 + [(5, 5), (1, 7), (7, 1), (3, 1), (1, 3)])
    groups, dilation = rng.choice([1] * 8 + [4, 16]), rng.choice([1] * 12 + [2])
    c, k = (groups * _size(rng, 16 // groups + 3, 700 // groups) for _ in range(2))
    pad = [r // 2 * dilation, s // 2 * dilation] if rng.random() < 0.85 else 0
    window = {"r": r, "s": s, "pad": pad, "stride": rng.choice([1, 1, 1, 2]), "dilation": dilation}
    return {"op": "conv2d", "c": c, "k": k, "groups": groups} | window | _image(rng) | _layer(rng)


def _small_window(rng: random.Random) -> _Description:
    """Draws a convolution with a small window and no stride, as Winograd's algorithm needs."""
    r, s = rng.choice([(3, 3)] * 12 + [(5, 5), (3, 1), (1, 3)])
    groups, side = rng.choice([1] * 7 + [8]), _size(rng, 6, 200)
    c, k = (groups * _size(rng, 16, 700 // groups) for _ in range(2))
    window = {
        "r": r,
        "s": s,
        "pad": [r // 2, s // 2] if rng.random() < 0.8 else 0,
        "groups": groups,
    }
    layout = {"layout": rng.choice(["nchw", "nhwc"])}
    return {"op": "conv2d", "c": c, "k": k, "h": side, "w": side} | window | _layer(rng) | layout


def _strided_window(rng: random.Random) -> _Description:
    size = rng.choice([5, 5, 7, 7, 9])
    window = {"r": size, "s": size, "pad": size // 2, "stride": 2, "groups": 1}
    return _small_window(rng) | window | {"c": _size(rng, 3, 130), "k": _size(rng, 16, 260)}


def _heavy_weights(rng: random.Random) -> _Description:
    """Draws a convolution or a product whose weights are much larger than its other tensors."""
    if rng.random() < 0.4:
        side, channels = rng.choice([3, 4, 5, 6, 9]), {axis: _size(rng, 300, 1100) for axis in "ck"}
        return _convolution(rng) | channels | {"h": side, "w": side, "n": 1, "groups": 1}
    sizes = {"m": _size(rng, 1, 60), "n": _size(rng, 900, 6000), "k": _size(rng, 900, 6000)}
    return {"op": "matmul", "constants": ["B"]} | sizes


def _narrow_rows(rng: random.Random) -> _Description:
    """Draws a convolution, channels first, over an image with short rows."""
    side, few = rng.choice([5, 6, 8, 9, 10, 17, 18, 20, 33]), {"k": rng.randint(2, 9)}
    layer = _depthwise(rng) if rng.random() < 0.6 else _small_window(rng) | few | {"groups": 1}
    return layer | {"h": side, "w": side, "stride": 1, "layout": "nchw"}


def _first_layer(rng: random.Random) -> _Description:
    """Draws a convolution over a large image of at most four channels, as a network starts with."""
    side, size = _size(rng, 60, 320), rng.choice([3, 3, 5, 7])
    window = {"r": size, "s": size, "pad": size // 2, "stride": rng.choice([1, 2, 2])}
    image = {"c": rng.choice([1, 3, 3, 4]), "h": side, "w": side, "k": _size(rng, 16, 96)}
    return {"op": "conv2d"} | image | window | _layer(rng)


def _large_image(rng: random.Random) -> _Description:
    """Draws a convolution with so few channels that moving the image takes as long as the arithmetic."""
    side, size = _size(rng, 90, 420), rng.choice([1, 1, 2, 3])
    window = {
        "r": size,
        "s": size,
        "pad": size // 3,
        "stride": 2 if size == 2 else rng.choice([1, 1, 2]),
    }
    image = {"c": _size(rng, 8, 100), "h": side, "w": side, "k": _size(rng, 8, 130)}
    return {"op": "conv2d"} | image | window | (_layer(rng) if rng.random() < 0.4 else {})


def _plain_depthwise(rng: random.Random) -> _Description:
    side = _size(rng, 14, 160)
    return _depthwise(rng) | {
        "h": side,
        "w": side,
        "bias": False,
        "activation": None,
        "layout": "nchw",
    }


def _depthwise(rng: random.Random) -> _Description:
    size = rng.choice([3, 3, 3, 5])
    window = {"r": size, "s": size, "pad": size // 2, "stride": rng.choice([1, 1, 2])}
    return (
        {"op": "depthwise_conv2d", "c": _size(rng, 16, 1200)} | window | _image(rng) | _layer(rng)
    )


def _pooling(rng: random.Random) -> _Description:
    size = rng.choice([2, 3])
    window = {"r": size, "s": size, "stride": rng.choice([1, 2]), "pad": size // 3}
    return (
        {"op": rng.choice(["max_pool2d", "avg_pool2d"]), "c": _size(rng, 16, 600)}
        | window
        | _image(rng)
    )


def _rows(rng: random.Random) -> _Description:
    """Draws a softmax or a normalisation of each row of a matrix."""
    op = rng.choice(["softmax", "softmax", "layer_norm", "layer_norm", "rms_norm"])
    return {"op": op, "m": _size(rng, 64, 9000), "n": _size(rng, 80, 5000)}


def _attention(rng: random.Random) -> _Description:
    tokens = _size(rng, 48, 700)
    sizes = {
        "m": rng.choice([tokens] * 5 + [1]),
        "n": tokens,
        "d": rng.choice([32, 48, 64, 80, 128]),
    }
    return {"op": "attention", "heads": rng.randint(2, 11), "causal": rng.random() < 0.2} | sizes


def _elementwise(rng: random.Random) -> _Description:
    body = rng.choice(["A[i,j] * B[i,j] + 1", "relu(A[i,j] - B[i,j])", "tanh(A[i,j]) * B[i,j]"])
    shape = [_size(rng, 500, 6000), _size(rng, 200, 4000)]
    if rng.random() < 0.3:
        return {"program": "Y[i,j] = A[i,j] * b[j]", "inputs": {"A": shape, "b": shape[1:]}}
    return {"program": f"Y[i,j] = {body}", "inputs": {"A": shape, "B": shape}}


def _reduction(rng: random.Random) -> _Description:
    head = rng.choice(["Y = {}[i,j]", "Y = {}[i,j]", "Y[i] = {}[j]", "Y[j] = {}[i]"])
    body = rng.choice(["X[i,j]", "abs(X[i,j])", "(X[i,j] - 1) ** 2"])
    program = f"{head.format(rng.choice(['sum', 'sum', 'sum', 'max']))}({body})"
    return {"program": program, "inputs": {"X": [_size(rng, 300, 8000), _size(rng, 200, 6000)]}}


def _transpose(rng: random.Random) -> _Description:
    if rng.random() < 0.7:
        return {"op": "transpose", "shape": [_size(rng, 400, 6000), _size(rng, 400, 4000)]}
    shape = [_size(rng, 8, 400) for _ in range(3)]
    return {
        "op": "transpose",
        "shape": shape,
        "perm": rng.choice([[0, 2, 1], [1, 0, 2], [2, 0, 1]]),
    }


def _stencils(rng: random.Random) -> _Description:
    """Draws a chain of two to six three-point stencils over an image."""
    shape = [_size(rng, 300, 3000), _size(rng, 400, 4000)]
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


def _quantization(rng: random.Random) -> _Description:
    dtypes = {
        "x_dtype": rng.choice(["uint8"] * 4 + ["int8"]),
        "y_dtype": rng.choice(["uint8", "float32"]),
    }
    return dtypes | {"reduce_range": rng.random() < 0.3, "activation": rng.choice([None, "relu"])}


def _byte_product(rng: random.Random) -> _Description:
    m = _size(rng, 1, 16) if rng.random() < 0.25 else _size(rng, 16, 3000)
    sizes = {"m": m, "n": _size(rng, 48, 5000), "k": _size(rng, 48, 5000)}
    return {"op": "quantized_dense"} | sizes | _quantization(rng)


def _byte_convolution(rng: random.Random) -> _Description:
    layer = rng.choice([_small_window, _convolution, _pointwise, _first_layer, _depthwise])(rng)
    if layer["op"] == "depthwise_conv2d":
        layer |= {"k": layer["c"], "groups": layer["c"]}
    del layer["bias"]
    return layer | {"op": "quantized_conv2d", "layout": "nhwc"} | _quantization(rng)


def _nibble_product(rng: random.Random) -> _Description:
    """Draws a few rows times 4-bit weights. Most quantize their own blocks first, as a model's layers do."""
    m, n, blocks = (
        rng.choice([1, 1, 1, _size(rng, 2, 200)]),
        _size(rng, 200, 9000),
        _size(rng, 12, 150),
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


def _other(rng: random.Random) -> _Description:
    m, n, k = _size(rng, 32, 1500), _size(rng, 32, 1500), _size(rng, 8, 300)
    equation = rng.choice(["abk,kcd->acbd", "akb,ckd->abcd", "abcd,dbk->kca"])
    return rng.choice([
        {"op": "einsum", "equation": equation, "sizes": {axis: _size(rng, 6, 70) for axis in "abcdk"}},
        {"op": "conv1d", "c": k, "w": m, "k": _size(rng, 16, 400), "s": 5, "pad": 2},
        {"program": "S[t,j] = 0.9 * pad(S[t-1,j], 0) + X[t,j]", "inputs": {"X": [m, n]}},
        {"program": "D[i,j] = sum[k](abs(P[i,k] - Q[j,k]))", "inputs": {"P": [m, k], "Q": [n, k]}},
        {
            "program": ["H[i,h] = relu(sum[k](X[i,k] * U[k,h]))", "Y[i,j] = sum[h](H[i,h] * V[h,j])"],
            "inputs": {"X": [m, k], "U": [k, n], "V": [n, k]},
            "constants": ["U", "V"],
        },
    ])  # fmt: skip


# Each entry has a kind, how many of every 60 workloads are of it, and the points that its main stage
# usually has at least.
_KINDS: list[tuple[Callable[[random.Random], _Description], int, float]] = [
    (_product, 13, 1e7), (_batched, 3, 5e6), (_pointwise, 8, 1e7), (_convolution, 11, 2e7),
    (_first_layer, 2, 1e7), (_depthwise, 4, 1e6), (_pooling, 1, 5e5), (_rows, 4, 1e6),
    (_attention, 3, 3e6), (_elementwise, 2, 2e6), (_reduction, 3, 3e6), (_transpose, 2, 2e6),
    (_stencils, 2, 1e6), (_other, 2, 1e6),
]  # fmt: skip
_LARGE_KINDS = [_transpose, _rows, _transpose, _rows, _elementwise, _reduction]
_NARROW_KINDS = [
    (_byte_product, 4e6), (_byte_convolution, 3e6), (_nibble_product, 2e5), (_byte_convolution, 2e7),
]  # fmt: skip
_IMAGE_KINDS = [
    _large_image,
    _plain_depthwise,
    _large_image,
    _stencils,
    _large_image,
    _plain_depthwise,
]
