"""The programs of `programs.json`, as one would write them in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np


def harris(image: Any) -> Any:
    across, down = image[:, 2:] - image[:, :-2], image[2:] - image[:-2]
    ix = (across[:-2] + 2 * across[1:-1] + across[2:]) / 12
    iy = (down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]) / 12

    def box(x: Any) -> Any:
        rows = x[:-2] + x[1:-1] + x[2:]
        return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]

    a, b, c = box(ix * ix), box(ix * iy), box(iy * iy)
    return a * c - b * b - 0.04 * (a + c) ** 2


def gated_mlp(x: Any, gate: Any, up: Any, down: Any) -> Any:
    g = x @ gate
    with np.errstate(over="ignore"):
        return (g / (1 + np.exp(-g)) * (x @ up)) @ down


def distances(p: Any, q: Any) -> Any:
    """By the usual expansion, which puts the work in BLAS."""
    return np.sqrt(np.maximum((p * p).sum(1)[:, None] + (q * q).sum(1) - 2 * p @ q.T, 0))


def heat_3d(u: Any) -> Any:
    mid = slice(1, -1)
    around = u[:-2, mid, mid] + u[2:, mid, mid] + u[mid, :-2, mid] + u[mid, 2:, mid]
    return 0.4 * u[mid, mid, mid] + 0.1 * (around + u[mid, mid, :-2] + u[mid, mid, 2:])


def log_sum_exp(x: Any) -> Any:
    top = x.max(1)
    return top + np.log(np.exp(x - top[:, None]).sum(1))


def prefix_sum(x: Any) -> Any:
    return np.cumsum(x, 1)


def standardize(x: Any) -> Any:
    return (x - x.mean(0)) / x.std(0)


def n_body(p: Any, m: Any) -> Any:
    gaps = p[:, None, :] - p[:, :, None]
    squares = (gaps * gaps).sum(0) + 0.01
    return (gaps * (m / (squares * np.sqrt(squares)))).sum(2)


def min_plus(a: Any, b: Any) -> Any:
    return (a[:, :, None] + b).min(1)


def quantize_rows(x: Any) -> Any:
    return np.rint(x * (127 / np.abs(x).max(1, keepdims=True))).astype(np.int8)


def gram(x: Any) -> Any:
    """NumPy sees that both factors are one array, and has BLAS compute half of the result."""
    return x @ x.T


def covariance(x: Any) -> Any:
    return np.cov(x, rowvar=False)


def complex_fir(x: Any, h: Any) -> Any:
    signal, taps = (pairs.view(np.complex64)[:, 0] for pairs in (x, h))
    return np.convolve(signal, taps[::-1], "valid").view(np.float32).reshape(-1, 2)


def nearest_centre(x: Any, c: Any) -> Any:
    return ((c * c).sum(1) - 2 * x @ c.T).argmin(1)


def rotary(x: Any, cosines: Any, sines: Any) -> Any:
    return (x.view(np.complex64) * (cosines + 1j * sines)[:, None]).view(np.float32)


def moving_mean(x: Any) -> Any:
    """By the difference of running sums, whose work does not grow with the window."""
    sums = np.pad(x, ((0, 0), (1, 0))).cumsum(1)
    return (sums[:, 401:] - sums[:, :-401]) / 401


def small_products(a: Any, b: Any) -> Any:
    return a @ b


def channels_first(x: Any, mean: Any, deviation: Any) -> Any:
    return (np.ascontiguousarray(x.transpose(2, 0, 1)) - mean[:, None, None]) / deviation[
        :, None, None
    ]


def group_norm(x: Any, gain: Any) -> Any:
    groups = x.reshape(32, -1)
    centred = groups - groups.mean(1, keepdims=True)
    scaled = centred / np.sqrt((centred * centred).mean(1, keepdims=True) + 1e-5)
    return scaled.reshape(x.shape) * gain[:, None]


def autocorrelation(x: Any) -> Any:
    return np.correlate(x, x[:500_000], "valid")


def dilation(x: Any) -> Any:
    """One dimension at a time, as the maximum allows."""
    rows = np.maximum.reduce([x[r : r + 1072] for r in range(9)])
    return np.maximum.reduce([rows[:, s : s + 1912] for s in range(9)])


def bilinear_form(u: Any, w: Any, v: Any) -> Any:
    return ((u @ w) * v).sum(1)


def upsampling(x: Any) -> Any:
    wide = np.repeat(x, 2, 1)
    tall = np.repeat((wide[:, :-2] + wide[:, 1:-1]) / 2, 2, 0)
    return (tall[:-2] + tall[1:-1]) / 2


def product_chain(a: Any, b: Any, c: Any) -> Any:
    return a @ b @ c


FORMS: dict[str, Callable[..., Any]] = {
    form.__name__: form
    for form in (
        harris, gated_mlp, distances, heat_3d, log_sum_exp, prefix_sum, standardize, n_body,
        min_plus, quantize_rows, gram, covariance, complex_fir, nearest_centre, rotary, moving_mean,
        small_products, channels_first, group_norm, autocorrelation, dilation, bilinear_form,
        upsampling, product_chain,
    )
}  # fmt: skip
