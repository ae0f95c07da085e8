"""Draws the workloads that the shipped GPU model learns from.

They combine the sizes of real transformers and image networks at random. Kinds take turns, so any
first part of the corpus has all of them. A workload depends only on its number and its kind.
"""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from tensor_ir.graph import build_graph
from tensor_ir.workload import Workload

_Description: TypeAlias = dict[str, Any]

# Trials stay quick within these.
_MOST_FLOPS, _MOST_BYTES = {"float32": 4e10, "float16": 2e11}, 96 * 2**20
# A workload reaches one of these, or its trials would measure little but the launch.
_LEAST_FLOPS, _LEAST_BYTES = 1e9, 6 * 2**20

_TOKENS = (128, 128, 197, 256, 384, 512, 577, 1024, 1500, 2048, 3072, 4096, 8192)
_FEW_TOKENS = (1, 1, 4, 16, 32, 64)  # of a decoding step
_WIDTHS = (384, 512, 768, 768, 1024, 1280, 1536, 2048, 2560, 3072, 4096, 5120)
_STAGES = (
    (56, 64),
    (28, 128),
    (14, 256),
    (7, 512),
    (64, 320),
    (40, 192),
    (20, 384),
)  # side, channels
_BATCHES = (1, 1, 4, 8, 16, 32, 64)


def gpu_corpus() -> Iterator[Workload]:
    """Yields the workloads, without end. Each is drawn again until it has a suitable size."""
    for number, (kind, dtype) in enumerate(itertools.cycle(_KINDS)):
        rng, name = random.Random(number), f"{kind.__name__.removeprefix('_')}_{number}"
        drawn = (kind(rng) | {"name": name, "dtype": dtype} for _ in itertools.count())
        yield next(w for w in map(Workload.parse, drawn) if _is_suitable(w, dtype))


def _is_suitable(workload: Workload, dtype: str) -> bool:
    size_bytes = sum(tensor.size_bytes for tensor in workload.inputs + workload.outputs)
    flops = build_graph(workload.program).flops
    is_quick = flops <= _MOST_FLOPS[dtype] and size_bytes <= _MOST_BYTES
    return is_quick and (flops >= _LEAST_FLOPS or size_bytes >= _LEAST_BYTES)


def _product(rng: random.Random, tokens: tuple[int, ...] = _TOKENS) -> _Description:
    width = rng.choice(_WIDTHS)
    n, k = rng.sample([width, width * rng.choice([1, 3, 4])], 2)
    sizes = {"m": rng.choice(tokens), "n": n, "k": k}
    if rng.random() < 0.4:
        return {"op": "dense", "activation": rng.choice([None, "relu", "gelu"])} | sizes
    return {"op": "matmul", "trans_a": rng.random() < 0.1, "trans_b": rng.random() < 0.5} | sizes


def _skinny_product(rng: random.Random) -> _Description:
    return _product(rng, _FEW_TOKENS)


def _batched(rng: random.Random) -> _Description:
    """Draws one of the two products of an attention that is not fused."""
    tokens, width = rng.choice(_TOKENS), rng.choice([64, 64, 128])
    n, k = rng.sample([tokens, width], 2)
    sizes = {"batch": rng.choice([12, 16, 32, 96]), "m": tokens, "n": n, "k": k}
    return {"op": "matmul", "trans_b": k == width} | sizes


def _image(rng: random.Random) -> _Description:
    side, channels = rng.choice(_STAGES)
    sizes = {"n": rng.choice(_BATCHES), "c": channels, "h": side, "w": side}
    ending = {"bias": rng.random() < 0.7, "activation": rng.choice([None, "relu", "silu"])}
    return sizes | ending | {"layout": rng.choice(["nchw", "nhwc"])}


def _convolution(rng: random.Random) -> _Description:
    image, window = _image(rng), rng.choice([1, 3, 3])
    filters = image["c"] * rng.choice([1, 1, 2] if window > 1 else [2, 4])
    sizes = {"k": filters, "r": window, "s": window, "pad": window // 2}
    return {"op": "conv2d", "stride": rng.choice([1, 1, 1, 2])} | image | sizes


def _depthwise(rng: random.Random) -> _Description:
    window = rng.choice([3, 3, 5, 7])
    return {"op": "depthwise_conv2d", "r": window, "s": window, "pad": window // 2} | _image(rng)


def _attention(rng: random.Random) -> _Description:
    tokens, heads = rng.choice(_TOKENS), rng.choice([8, 12, 16, 24, 32, 96])
    sizes = {"heads": heads, "m": tokens, "d": rng.choice([64, 64, 80, 128, 128])}
    return {"op": "attention", "causal": rng.random() < 0.5} | sizes


def _decoding_attention(rng: random.Random) -> _Description:
    heads = rng.choice([16, 32, 64])
    sizes = {"m": 1, "n": rng.choice(_TOKENS), "d": rng.choice([64, 128])}
    return {"op": "attention", "heads": heads, "kv_heads": heads // rng.choice([1, 4])} | sizes


def _matrix_shape(rng: random.Random) -> list[int]:
    return [rng.choice(_TOKENS) * rng.choice([1, 2, 8]), rng.choice(_WIDTHS)]


def _rows(rng: random.Random) -> _Description:
    m, n = _matrix_shape(rng)
    op = rng.choice(["softmax", "layer_norm", "rms_norm"])
    return {"op": op, "m": m, "n": rng.choice(_TOKENS) if op == "softmax" else n}


def _reduction(rng: random.Random) -> _Description:
    lines = ["Y[i] = sum[j](X[i,j])", "Y[j] = sum[i](X[i,j])", "Y[i] = max[j](abs(X[i,j]))"]
    return {"program": rng.choice(lines), "inputs": {"X": _matrix_shape(rng)}}


def _elementwise(rng: random.Random) -> _Description:
    m, n = _matrix_shape(rng)
    body, other = rng.choice(
        [
            ("A[i,j] + B[i,j]", [m, n]),
            ("A[i,j] * sigmoid(A[i,j]) * B[i,j]", [m, n]),
            ("tanh(A[i,j] + B[j])", [n]),
            ("A[i,j] + B[j,i]", [n, m]),
        ]
    )
    return {"program": f"Y[i,j] = {body}", "inputs": {"A": [m, n], "B": other}}


_KINDS: tuple[tuple[Callable[[random.Random], _Description], str], ...] = (
    (_product, "float16"),
    (_product, "float32"),
    (_attention, "float16"),
    (_rows, "float32"),
    (_convolution, "float16"),
    (_skinny_product, "float16"),
    (_elementwise, "float32"),
    (_convolution, "float32"),
    (_product, "float16"),
    (_reduction, "float32"),
    (_attention, "float32"),
    (_rows, "float16"),
    (_product, "float32"),
    (_decoding_attention, "float16"),
    (_batched, "float16"),
    (_depthwise, "float32"),
    (_attention, "float16"),
    (_skinny_product, "float32"),
    (_elementwise, "float16"),
    (_batched, "float32"),
)
