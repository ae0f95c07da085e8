"""NumPy, with its OpenBLAS."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from scipy.special import erf, expit

from benchmarks.cases import Case
from benchmarks.contenders import Variants, plain_numpy
from measure.numpy_form import run_in_numpy
from tilewright_runtime.cpu.loader import Array


def variants(case: Case, threads: int, source: str) -> Variants:
    inputs = case.inputs()
    if form := _FORMS.get(case.peer["form"]):
        yield partial(form, case.peer, case.new_output(), *inputs.values())
    if plain := plain_numpy.FORMS.get(case.peer["form"]):
        yield partial(plain, *inputs.values())
        return
    labels = case.workload.labels.tensors
    by_id = {tensor.name: inputs[labels[tensor.name]] for tensor in case.workload.program.inputs}
    with suppress(MemoryError):  # a convolution goes by im2col, which may not fit
        run_in_numpy(case.workload.program, by_id)
        yield lambda: run_in_numpy(case.workload.program, by_id)[0]


def _matmul(peer: Any, out: Array, a: Array, b: Array) -> Any:
    return np.matmul(
        a.mT if peer.get("trans_a") else a, b.mT if peer.get("trans_b") else b, out=out
    )


def _dense(peer: Any, out: Array, x: Array, w: Array, bias: Array) -> Array:
    np.matmul(x, w, out=out)
    out += bias
    match peer.get("activation"):
        case "relu":
            np.maximum(out, 0, out=out)
        case "gelu":
            out *= 0.5 + 0.5 * erf(out * 0.5**0.5)
        case "silu":
            out *= expit(out)
    return out


def _softmax(peer: Any, out: Array, x: Array) -> Array:
    np.exp(np.subtract(x, x.max(-1, keepdims=True), out=out), out=out)
    out /= out.sum(-1, keepdims=True)
    return out


def _add_scale(peer: Any, out: Array, a: Array, b: Array) -> Any:
    return np.multiply(np.add(a, b, out=out), 0.5, out=out)


def _transpose(peer: Any, out: Array, a: Array) -> Array:
    out[...] = a.T
    return out


_FORMS: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "dense": _dense,
    "einsum": lambda peer, out, *inputs: np.einsum(
        peer["equation"], *inputs, out=out, optimize=True
    ),
    "softmax": _softmax,
    "add_scale": _add_scale,
    "transpose": _transpose,
    "sum_squares": lambda peer, out, x: np.dot(x, x),
}
