"""Turns what a caller passes into arrays that a kernel can use, or says what is wrong with it."""

import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright_runtime.cpu.loader import Array
from tilewright_runtime.errors import ArgumentError, alternatives
from tilewright_runtime.integers import integer_in_range
from tilewright_runtime.tensors import INTEGERS, Tensor, numpy_dtype


def in_order(
    tensors: Sequence[Tensor], positional: Sequence[Any], named: Mapping[str, Any]
) -> list[Any]:
    names = [tensor.name for tensor in tensors]
    if len(positional) > len(names):
        raise ArgumentError(
            f"the kernel takes {len(names)} input(s) ({', '.join(names)}), not {len(positional)}; "
            f"pass an output buffer as out="
        )
    given = dict(zip(names, positional, strict=False))
    for name, value in named.items():
        if name not in names:
            raise ArgumentError(
                f"the kernel has no unbound input {name}; {alternatives(name, names)}"
            )
        if name in given:
            raise ArgumentError(f"input {name} was given both by position and by name")
        given[name] = value
    if missing := [name for name in names if name not in given]:
        raise ArgumentError(f"missing input(s): {', '.join(missing)}")
    return [given[name] for name in names]


def as_input(tensor: Tensor, value: Any) -> Array:
    """A contiguous array; a copy only where the caller's is not. Values are never converted."""
    if not tensor.shape and isinstance(value, numbers.Real):
        if tensor.dtype in INTEGERS:
            limits = np.iinfo(tensor.dtype)
            value = integer_in_range(
                f"input {tensor.name}", value, limits.min, limits.max, ArgumentError
            )
        return np.array(value, tensor.array_dtype)
    return np.require(_viewed(f"input {tensor.name}", tensor, value), requirements=["C", "A"]).view(
        tensor.array_dtype
    )


def as_output(tensor: Tensor, value: Any) -> Array:
    """A view of the caller's memory, in whatever layout it has."""
    array = _viewed(f"out for {tensor.name}", tensor, value)
    if not array.flags.writeable:
        raise ArgumentError(f"out for {tensor.name} is read-only")
    return array.view(tensor.array_dtype)


def _viewed(what: str, tensor: Tensor, value: Any) -> Array:
    if isinstance(value, np.ndarray):
        array = np.asarray(value)
    elif hasattr(value, "__dlpack__"):
        # PyTorch can hold a pending negation, which DLPack has no way to express.
        if getattr(value, "is_neg", bool)():
            raise ArgumentError(f"{what} is a lazily negated view; call resolve_neg() on it")
        try:
            if str(getattr(value, "dtype", "")) == "torch.bfloat16":  # NumPy cannot import these
                bits = np.from_dlpack(value.view(sys.modules["torch"].int16))
                array = bits.view(numpy_dtype("bfloat16"))
            else:
                array = np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentError(f"{what} cannot be used in place on the CPU: {error}") from None
    else:
        raise ArgumentError(
            f"{what} must be a NumPy array or a DLPack tensor, not a {type(value).__name__}"
        )
    is_same = array.dtype == tensor.array_dtype
    require_match(what, tensor, array.shape, tensor.dtype if is_same else str(array.dtype))
    return array


def require_match(what: str, tensor: Tensor, shape: tuple[int, ...], dtype: str) -> None:
    if shape != tensor.shape:
        raise ArgumentError(f"{what} must have shape {tensor.shape}, not {shape}")
    if dtype != tensor.dtype:
        raise ArgumentError(f"{what} must have dtype {tensor.dtype}, not {dtype}; convert it first")
