"""Named ops against their definitions in NumPy and SciPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import softmax

from tensor_ir.errors import WorkloadError
from tensor_ir.workload import Workload
from tests.building import kernel_for, random_inputs


def windows(x, window, pad=0, stride=1, fill=0):
    rank = len(window)
    padded = np.pad(x, [(0, 0)] * 2 + [(pad, pad)] * rank, constant_values=fill)
    view = sliding_window_view(padded, window, tuple(range(2, 2 + rank)))
    return view[(slice(None),) * 2 + (slice(None, None, stride),) * rank]


def transposed_convolution(x, w):
    y = np.zeros((1, 5, 2 * 5 + 3 + 1, 3 * 6 + 4 + 1))
    for r, s in np.ndindex(3, 4):
        y[:, :, r : r + 12 : 2, s : s + 21 : 3] += np.einsum("ncyx,cf->nfyx", x, w[:, :, r, s])
    return y[:, :, 1:-1, 1:-1]


IMAGE = {"c": 4, "h": 6, "w": 7}
OPS = [
    ({"op": "softmax", "m": 3, "n": 21}, lambda x: softmax(x, 1)),
    (
        {"op": "layer_norm", "m": 3, "n": 21, "eps": 0.1},
        lambda x, g, b: (
            (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.1) * g + b
        ),
    ),
    (
        {"op": "rms_norm", "m": 3, "n": 21},
        lambda x, g: x / np.sqrt((x * x).mean(1, keepdims=True)) * g,
    ),
    ({"op": "transpose", "shape": [5, 18]}, np.transpose),
    (
        {"op": "transpose", "shape": [2, 5, 3, 9], "perm": [0, 3, 1, 2]},
        lambda a: a.transpose(0, 3, 1, 2),
    ),
    (
        {"op": "max_pool2d", **IMAGE, "r": 3, "s": 3, "stride": 2, "pad": 1},
        lambda x: windows(x, (3, 3), 1, 2, -np.inf).max((4, 5)),
    ),
    (
        {"op": "avg_pool2d", **IMAGE, "r": 2, "s": 2},
        lambda x: windows(x, (2, 2), 0, 2).mean((4, 5)),
    ),
    (
        {"op": "conv1d", "c": 3, "w": 40, "k": 5, "s": 4, "pad": 2},
        lambda x, w: np.einsum("ncxs,fcs->nfx", windows(x, (4,), 2), w),
    ),
    (
        {"op": "conv3d", **IMAGE, "d": 5, "k": 3, "t": 2, "r": 3, "s": 3, "stride": 2},
        lambda x, w: np.einsum("nczyxtrs,fctrs->nfzyx", windows(x, (2, 3, 3), 0, 2), w),
    ),
    (
        {"op": "depthwise_conv2d", **IMAGE, "r": 3, "s": 3, "pad": 1, "multiplier": 2},
        lambda x, w: np.einsum("nfyxrs,frs->nfyx", windows(x, (3, 3), 1).repeat(2, 1), w[:, 0]),
    ),
    (
        {
            "op": "conv_transpose2d",
            **IMAGE,
            "k": 5,
            "r": 3,
            "s": 4,
            "stride": [2, 3],
            "pad": 1,
            "output_pad": 1,
        },
        transposed_convolution,
    ),
]


@pytest.mark.parametrize(
    ("description", "expected"), OPS, ids=[description["op"] for description, _ in OPS]
)
def test_op(description, expected):
    inputs = random_inputs(description)
    np.testing.assert_allclose(kernel_for(description)(*inputs), expected(*inputs), atol=1e-4)


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ({"op": "transpose", "shape": [2, 3], "perm": [0, 0]}, "perm must list each"),
        ({"op": "rms_norm", "m": 1, "n": 2, "eps": "1) + (2"}, "eps must be a small number"),
        ({"op": "attention", "heads": 3, "kv_heads": 2, "m": 1, "d": 1}, "must divide"),
        ({"op": "attention", "heads": 1, "m": 5, "n": 4, "d": 1, "causal": True}, "at least m=5"),
        ({"op": "conv_transpose2d", **IMAGE, "k": 1, "r": 1, "s": 1, "pad": 9}, "leaves no output"),
    ],
)
def test_refusals(description, cause):
    with pytest.raises(WorkloadError, match=cause):
        Workload.parse(description)
