"""Rounds the factors of a product as a lower precision does, so that the check can stay tight.

It follows the description in `model_graph.precision`, and shares no code with that.
"""

import numpy as np

from tuner.models.numpy_operators import Array

_BLOCK, _LARGEST_INT8, _LARGEST_UINT8 = 32, 127, 255
_NIBBLES = (-8, 7)


def rounded_factors(
    precision: str, x: Array, weights: Array, outputs_axis: int, is_image: bool
) -> tuple[Array, Array]:
    """Gives both factors as floats again. The tolerance for bfloat16 covers its rounding, so that stays."""
    rows = np.moveaxis(weights, outputs_axis, 0)
    flat = rows.reshape(len(rows), -1)
    if precision == "int8":
        flat = _on_steps(flat, np.abs(flat).max(1, keepdims=True) / _LARGEST_INT8)
        x = _in_uint8(x, tuple(range(1, x.ndim)) if is_image else (-1,))
    elif precision == "int4":
        blocks = np.pad(flat, [(0, 0), (0, -flat.shape[1] % _BLOCK)]).reshape(len(flat), -1, _BLOCK)
        low, high = blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True)
        steps = np.where(high > -low, high, low) / _NIBBLES[0]
        flat = _on_steps(blocks, steps, _NIBBLES).reshape(len(flat), -1)[:, : flat.shape[1]]
    return x, np.moveaxis(flat.reshape(rows.shape), 0, outputs_axis)


def _on_steps(x: Array, steps: Array, ends: tuple[object, object] = (None, None)) -> Array:
    return np.asarray(np.clip(np.rint(np.nan_to_num(x / steps)), *ends) * steps)  # type: ignore[call-overload]


def _in_uint8(x: Array, axes: tuple[int, ...]) -> Array:
    low, high = x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)
    steps = (high - low) / _LARGEST_UINT8
    zero = np.rint(np.nan_to_num(-low / steps))
    return _on_steps(x, steps, (-zero, _LARGEST_UINT8 - zero))
