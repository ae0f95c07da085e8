"""ONNX's products of quantized tensors in NumPy, in the manner of `numpy_operators`.

Integers are multiplied as float64, which holds their sums exactly and lets BLAS do the work.
"""

from typing import Any

import numpy as np

from tuner.models.numpy_operators import OPERATORS, Array

_INT8_ACCURACY_LEVEL, _LARGEST_INT8 = 4, 127


def _centred(x: Array, zero: Array | None, trailing: int = 0) -> Array:
    """Takes off the zero points. A list of them lies along the dimension that has `trailing` after it."""
    if zero is None:
        return x.astype(np.float64)
    is_list = zero.ndim == 1 and zero.size > 1
    return x.astype(np.float64) - (zero.reshape(-1, *[1] * trailing) if is_list else zero)


def _matmul(a: Array, b: Array, a_zero: Any = None, b_zero: Any = None, **_: Any) -> Any:
    return (_centred(a, a_zero, 1) @ _centred(b, b_zero)).astype(np.int64)


def _conv(x: Array, w: Array, x_zero: Any = None, w_zero: Any = None, **attributes: Any) -> Any:
    factors = _centred(x, x_zero), _centred(w, w_zero, w.ndim - 1)
    return OPERATORS["Conv"](*factors, **attributes).astype(np.int64)


def _unpacked(rows: Array, bits: int) -> Array:
    return np.stack([rows % 16, rows // 16], -1).reshape(len(rows), -1) if bits == 4 else rows


def block_matmul(
    x: Array,
    weights: Array,
    scales: Array,
    zeros: Any = None,
    _: Any = None,
    bias: Any = None,
    **given: int,
) -> Any:
    """Computes MatMulNBits. At the accuracy level of int8, each block of the input is rounded to that."""
    outputs, depth, block, bits = given["N"], given["K"], given["block_size"], given.get("bits", 4)
    levels = _unpacked(weights.reshape(outputs, -1), bits).reshape(outputs, -1, block)
    blocks, middle = levels.shape[1], np.array(1 << bits - 1, np.float32)
    may_round = given.get("accuracy_level") == _INT8_ACCURACY_LEVEL
    if zeros is not None:
        is_packed = zeros.dtype == np.uint8
        may_round &= is_packed
        rows = zeros.reshape(outputs, -1)
        middle = (_unpacked(rows, bits) if is_packed else rows)[:, :blocks, None].astype(np.float32)
    real = ((levels - middle) * scales.reshape(outputs, blocks, 1)).reshape(outputs, -1)
    x = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, blocks * block - depth)])
    if may_round:
        cut = x.reshape(*x.shape[:-1], blocks, block)
        steps = np.abs(cut).max(-1, keepdims=True) / _LARGEST_INT8
        x = (np.rint(np.nan_to_num(cut / steps)) * steps).reshape(x.shape)
    return x @ real.T + (0 if bias is None else bias)


INTEGER_OPERATORS: dict[str, Any] = {"MatMulInteger": _matmul, "ConvInteger": _conv}
