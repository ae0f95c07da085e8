"""Tuning and calling kernels with ranges and updates, on a real GPU or on the stand-in."""

import numpy as np
import pytest

import tilewright as tw
from tests.gpu.test_device import plain_kernel

SCALED = {
    "program": ["scale[j] = sum[k](W[k,j])", "Y[i,j] = X[i,j] * scale[j]"],
    "inputs": {"X": ["m", 8], "W": [5, 8]},
    "constants": ["W"],
    "dims": {"m": [0, 40]},
}
APPEND = {
    "program": [
        "Y[j,d] = where(p <= j < p + t, pad(new[j-p,d], 0), cache[j,d])",
        "O[d] = sum[j](Y[j,d])",
    ],
    "inputs": {"cache": [16, 8], "new": ["t", 8]},
    "outputs": ["Y", "O"],
    "dims": {"p": [0, 15], "t": [1, 4]},
    "updates": {"Y": "cache"},
}
COUNT = {
    "program": "Y[j] = where(j == at, counts[j] + 1, counts[j])",
    "inputs": {"counts": [8], "at": {"shape": [], "dtype": "int32"}},
    "updates": {"Y": "counts"},
}


def test_one_kernel_serves_every_size_and_refuses_others(cupy):
    w = np.arange(40, dtype=np.float32).reshape(5, 8)
    kernel = plain_kernel(SCALED).bind(W=w)
    for rows in (7, 40, 0, 7):
        x = np.random.default_rng(rows).standard_normal((rows, 8), np.float32)
        np.testing.assert_array_equal(kernel(cupy.asarray(x)).get(), x * w.sum(0))
    with pytest.raises(tw.ArgumentError, match="the size m is 41 in input X"):
        kernel(cupy.empty((41, 8), np.float32))
    with pytest.raises(tw.ArgumentError, match=r"out for Y must have shape \(7, 8\)"):
        kernel(cupy.asarray(x), out=cupy.empty((8, 8), np.float32))


def test_an_update_writes_its_rows_into_the_callers_array(cupy):
    append, rows = plain_kernel(APPEND), cupy.asarray(np.ones((3, 8), np.float32))
    expected = np.full((16, 8), 2, np.float32)
    plain, strided = cupy.asarray(expected), cupy.asarray(np.repeat(expected, 2, 1))[:, ::2]
    expected[5:8] = 1
    for cache in (plain, strided):
        updated, totals = append(cache, rows, p=5)
        assert updated is cache and totals.get().tolist() == [29] * 8
        with pytest.raises(tw.ArgumentError, match="cache is full"):
            append(cache, rows, p=14)
        np.testing.assert_array_equal(cache.get(), expected)
    with pytest.raises(tw.ArgumentError, match="cache is updated in place"):
        append.bind(cache=plain)


def test_a_position_may_lie_on_the_gpu(cupy):
    count, counts = plain_kernel(COUNT), cupy.asarray(np.zeros(8, np.float32))
    for at in (3, cupy.asarray(np.int32(3)), cupy.asarray(np.int32(7))):
        count(counts, at)
    for at in (8, cupy.asarray(np.int32(-1))):
        with pytest.raises(tw.ArgumentError, match=r"counts is (full|written before its start)"):
            count(counts, at)
    assert counts.get().tolist() == [0, 0, 0, 2, 0, 0, 0, 1]


@pytest.mark.slow
def test_a_range_with_an_update_is_tuned_and_checked(cupy):
    work = APPEND | {"program": APPEND["program"][0], "outputs": ["Y"]}
    kernel, cache = (
        tw.tune(work, trials=2, target="cuda"),
        cupy.asarray(np.zeros((16, 8), np.float32)),
    )
    assert (kernel.match, kernel.checked) == ("exact", True)
    for p, t in ((0, 1), (12, 4)):
        kernel(cache, cupy.asarray(np.ones((t, 8), np.float32)), p=p)
    assert cache.get()[:, 0].tolist() == [1, *[0] * 11, 1, 1, 1, 1]
