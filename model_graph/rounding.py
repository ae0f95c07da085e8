"""Rounds and packs weights in NumPy. These are derivations, so they run when a model is packed.

Each takes the weights as they are stored, and an `order` of dimensions that puts the outputs first.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensor_ir.ops.quantization import MIDDLE_NIBBLE
from tilewright_runtime.tensors import INTEGER_RANGES, numpy_dtype

_Array: TypeAlias = NDArray[Any]

_LARGEST_INT8, _LARGEST_NIBBLE, _NIBBLE_BITS = INTEGER_RANGES["int8"][1], 15, 4


def in_bfloat16(weights: _Array) -> _Array:
    return weights.astype(numpy_dtype("bfloat16"))


def channel_scales(order: Sequence[int], weights: _Array) -> _Array:
    """Gives each output the scale at which its largest weight just fits int8."""
    largest = np.abs(weights.astype(np.float32, copy=False)).max(axis=tuple(order[1:]))
    return np.asarray(largest / np.float32(_LARGEST_INT8))


def in_int8(order: Sequence[int], weights: _Array) -> _Array:
    """Quantizes weights by their `channel_scales`, and gives them with the outputs first."""
    turned = weights.astype(np.float32, copy=False).transpose(order)
    scales = channel_scales(order, weights).reshape(-1, *[1] * (weights.ndim - 1))
    return np.asarray(np.rint(np.nan_to_num(turned / scales)), np.int8, order="C")


def _blocks(order: Sequence[int], block: int, weights: _Array) -> _Array:
    """Gives a matrix as outputs, blocks and the elements of a block. Zeros fill the last block."""
    rows = weights.transpose(order)
    if rest := -rows.shape[1] % block:
        rows = np.pad(rows, [(0, 0), (0, rest)])
    return rows.reshape(len(rows), -1, block)


def block_scales(order: Sequence[int], block: int, weights: _Array) -> _Array:
    """Gives each block the scale, of either sign, at which its largest weight is the nibble 0."""
    blocks = _blocks(order, block, weights.astype(np.float32, copy=False))
    low, high = blocks.min(axis=-1), blocks.max(axis=-1)
    return np.asarray(np.where(high > -low, high, low) / np.float32(-MIDDLE_NIBBLE))


def in_nibbles(order: Sequence[int], block: int, weights: _Array) -> _Array:
    """Quantizes weights by their `block_scales`, and packs them."""
    blocks = _blocks(order, block, weights.astype(np.float32, copy=False))
    levels = np.rint(np.nan_to_num(blocks / block_scales(order, block, weights)[..., None]))
    return _packed(np.clip(levels + MIDDLE_NIBBLE, 0, _LARGEST_NIBBLE).astype(np.uint8))


def packed_nibbles(order: Sequence[int], block: int, least: int, integers: _Array) -> _Array:
    """Packs 4-bit integers, of which `least` becomes the nibble 0."""
    return _packed(_blocks(order, block, (integers - least).astype(np.uint8)))


def _packed(nibbles: _Array) -> _Array:
    return np.asarray(nibbles[..., ::2] | nibbles[..., 1::2] << _NIBBLE_BITS, order="C")


def for_each_block(order: Sequence[int], shape: Sequence[int], shift: int, each: _Array) -> _Array:
    """Gives scales or zero points, less `shift`, with one for each block of each output."""
    rows = each.transpose(order) if each.ndim == len(order) else each.reshape(-1, 1)
    return np.asarray(np.broadcast_to(rows - each.dtype.type(shift), shape), order="C")
