"""Workloads: parsing, keys, the graph, and the plans that the rules choose.

An input is a workload in JSON, or else the text of a program over the tensors of `_SHAPES`.
"""

import json
import random
import re

from fuzz.mutations import with_changed_json, with_other_number, with_wrapped_operand
from tensor_ir.canonical import describe
from tensor_ir.errors import TilewrightError
from tensor_ir.expression import BINARY_FUNCTIONS, CASTS, REDUCTIONS, UNARY_FUNCTIONS
from tensor_ir.graph import build_graph
from tensor_ir.ops import OPS
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.workload import Workload
from tuner.batch_files.text import parse_json
from tuner.spaces import space_for

_SHAPES = {
    "X": [60], "A": [6, 8], "B": [8, 6], "T": [2, 6, 8], "U": [1, 6], "c": [],
    "N": {"shape": [6, 8], "dtype": "int8"}, "D": {"shape": [60], "dtype": "float64"},
}  # fmt: skip
_PROGRAMS = (
    "Y[i] = X[i] * c + D[i]",
    "Y[i,j] = relu(sum[k](A[i,k] * B[k,j]) + U[0,j])",
    "m[i] = max[j](A[i,j])\nE[i,j] = exp(A[i,j] - m[i])\nY[i,j] = E[i,j] / sum[k](E[i,k])",
    "Y[i:60] = X[(i % 3) * 20 + i // 3] + 1",
    "Y[i:6,j:8] = sum[r:3,s:3](pad(A[i+r-1,j+s-1], 0) * B[r,s])",
    "Y[i:64] = clamp(X[i - 2]) ** 2 + pad(X[2*i - 7], -inf)",
    "Y[i] = where(0 < X[i] < 2 and not i % 2 == 0 or i >= 7, X[i], pi)",
    "S[i,t] = pad(S[i,t-1], 0) + N[i,t]",
    "H[t:6,i:6] = tanh(sum[j:6](pad(H[t-1,j], 0) * B[j,i]) + A[t,i])",
    "Y[b,i] = cast(mean[k](T[b,i,k] * N[i,k]), int8) + pad(N[i-1,b+1], 0.5)",
    "# a comment\ntotal = min[i](X[i]) / 3",
)
_OPS = (
    {"op": "matmul", "m": 5, "n": 6, "k": 7, "batch": 2, "dtype": "int8", "outputs": {"C": "int32"}},
    {"op": "dense", "m": 4, "n": 8, "k": 8, "activation": "gelu", "numerics": {"rewrites": False}},
    {"op": "einsum", "equation": "bik,kj->bij", "sizes": {"b": 2, "i": 3, "k": 4, "j": 5}},
    {"op": "transpose", "shape": [2, 3, 4], "perm": [2, 0, 1], "name": "turn"},
    {"op": "conv2d", "c": 4, "h": 6, "w": 6, "k": 4, "r": 3, "s": 3, "pad": [1, 0], "groups": 2},
    {"op": "conv_transpose2d", "c": 2, "h": 3, "w": 3, "k": 2, "r": 3, "s": 3, "stride": 2},
    {"op": "max_pool2d", "c": 2, "h": 6, "w": 6, "r": 2, "s": 2, "layout": "nhwc", "dilation": 2},
    {"op": "layer_norm", "m": 3, "n": 8, "eps": 0.1, "constants": ["gamma"]},
    {"op": "attention", "heads": 2, "m": 4, "d": 4, "kv_heads": 1, "causal": True},
    {"program": ["Y[i] = X[i] + 1"], "inputs": {"X": {"shape": [4], "dtype": "float16"}}},
)  # fmt: skip
_TEMPLATES = (
    "exp(@)", "(@ + ?)", "(? * @)", "(@ / ?)", "(-@)", "(@ ** 3)", "(@ ** 0.5)", "maximum(@, ?)",
    "where(0 < @ < 2, 1, ?)", "where(? > 0, @, 0)", "cast(@, int32)", "pad(@, 0)", "clamp(@)",
    "sum[q:3](@)", "mean[p:32](@ + p)", "max[v:2,w:2](@ * v)", "(@ // 2)", "(@ % 5)", "(@ - 1)",
    "(@ % 3 * 2 + @ // 3)", "(2 * @)",
)  # fmt: skip
_FOLLOWERS = (
    "@[i] + 1", "@[i] * @[i]", "@[(i % 3) * 20 + i // 3]", "pad(@[i-1], 0) + pad(@[i+1], 0)",
    "clamp(@[2*i]) - clamp(@[2*i+1])", "@[i] - mean[j](@[j])", "@[59 - i] / 3",
)  # fmt: skip
_PLANNED_SHARE = 4  # the space costs far more than the parser, so one program in this many gets it
WORDS = [
    *UNARY_FUNCTIONS, *BINARY_FUNCTIONS, *CASTS, *REDUCTIONS, *OPS, *_SHAPES,
    *sorted({key for op in _OPS for key in op}),
    "where(", "pad(", "clamp(", "cast(", " and ", " or ", "not ", "inf", "**", "//", "<=", "[i]",
]  # fmt: skip


def seeds() -> list[bytes]:
    return [text.encode() for text in (*_PROGRAMS, *map(json.dumps, _OPS))]


def mutate(data: bytes, rng: random.Random) -> bytes:
    text = data.decode(errors="replace")
    if text.startswith("{"):
        return with_changed_json(text, WORDS, rng).encode()
    changes = (
        lambda: with_wrapped_operand(text, _TEMPLATES, rng),
        lambda: with_other_number(text, rng),
        lambda: _with_chain(text, rng),
    )
    return rng.choices(changes, weights=(6, 3, 1))[0]().encode()


def _with_chain(text: str, rng: random.Random) -> str:
    """Adds stages that each read the one before, which is what inlining multiplies."""
    previous, follower = "X", rng.choice(_FOLLOWERS)
    first = text.count("\n")
    for number in range(first, first + rng.choice([1, 2, 3, 5, 24])):
        text += f"\nS{number}[i:60] = {follower.replace('@', previous)}"
        previous = f"S{number}"
    return text


def check(data: bytes) -> None:
    text = data.decode(errors="replace")
    if text.startswith("{"):
        description = parse_json(text, "the workload")
    else:
        names = set(re.findall(r"\w+", text))
        description = {"program": text, "inputs": {n: s for n, s in _SHAPES.items() if n in names}}
    workload = Workload.parse(description)
    try:
        _check_accepted(workload)
    except TilewrightError as error:
        raise AssertionError(f"an accepted workload is refused later: {error}") from error


def _check_accepted(workload: Workload) -> None:
    assert Workload.parse(workload.to_json()).key == workload.key
    stored = Workload.from_definition(workload.name, describe(workload.program))
    assert stored.program.shapes == workload.program.shapes
    assert workload.family_key
    assert build_graph(workload.program).flops >= 0
    if int(workload.key, 16) % _PLANNED_SHARE == 0:
        space = space_for(workload.program, PRESETS["cpu:avx2"])
        assert [space.plan(seed) for seed in space.seeds()]
