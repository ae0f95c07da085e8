"""Turns what a caller passes into arrays that a kernel can use, or says what is wrong with it."""

import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright_runtime.cpu.loader import Array
from tilewright_runtime.errors import ArgumentError, alternatives
from tilewright_runtime.integers import integer_in_range
from tilewright_runtime.tensors import INTEGER_RANGES, Tensor, numpy_dtype


def in_order(
    tensors: Sequence[Tensor], positional: Sequence[Any], named: Mapping[str, Any]
) -> list[Any]:
    """Matches a call's positional and named inputs to `tensors`, and gives them in that order."""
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
    """Gives `value` as a contiguous, aligned array, which is a copy only if the caller's is not one.

    An array of another dtype is refused, never converted. A scalar input may be a plain number.
    """
    if not tensor.shape and tensor.dtype == "bool" and isinstance(value, bool | np.bool_):
        return np.array(value)
    if not tensor.shape and isinstance(value, numbers.Real):
        if tensor.dtype in INTEGER_RANGES:
            least, most = INTEGER_RANGES[tensor.dtype]
            value = integer_in_range(f"input {tensor.name}", value, least, most, ArgumentError)
        return np.array(value, tensor.array_dtype)
    array = _checked_view(f"input {tensor.name}", tensor, value)
    if not array.size:  # it may have no address, and a masked read still touches a first element
        return np.empty(tensor.shape, tensor.array_dtype)
    return np.require(array, requirements=["C", "A"]).view(tensor.array_dtype)


def is_ready(value: Any, shape: tuple[int, ...], dtype: "np.dtype[Any]") -> bool:
    """Says quickly whether a value is an array that a kernel can read just as it is."""
    is_array = type(value) is np.ndarray and value.dtype is dtype and value.shape == shape
    return bool(is_array and value.size and value.flags.carray)


def shape_of(tensor: Tensor, value: Any) -> tuple[int, ...]:
    """Gives the shape of what a caller passed for an input, which may be a plain number."""
    if isinstance(value, np.ndarray):
        return tuple(value.shape)
    if isinstance(value, numbers.Real | np.bool_):
        return ()
    return tuple(_viewed(f"input {tensor.name}", value).shape)


def as_output(tensor: Tensor, value: Any, what: str | None = None) -> Array:
    """Gives a writeable view of the caller's memory, in whatever layout it has."""
    what = what or f"out for {tensor.name}"
    array = _checked_view(what, tensor, value)
    if not array.flags.writeable:
        raise ArgumentError(f"{what} is read-only")
    return array.view(tensor.array_dtype)


def _checked_view(what: str, tensor: Tensor, value: Any) -> Array:
    """Views `value` as a NumPy array without copying it, and checks its shape and dtype."""
    array = _viewed(what, value)
    is_same = array.dtype == tensor.array_dtype
    require_match(what, tensor, array.shape, tensor.dtype if is_same else str(array.dtype))
    return array


def _viewed(what: str, value: Any) -> Array:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(what, value)
    raise ArgumentError(
        f"{what} must be a NumPy array or a DLPack tensor, not a {type(value).__name__}"
    )


def _from_dlpack(what: str, value: Any) -> Array:
    """Views another library's tensor, such as PyTorch's, as a NumPy array."""
    # PyTorch can hold a pending negation, which DLPack has no way to express.
    if hasattr(value, "is_neg") and value.is_neg():
        raise ArgumentError(f"{what} is a lazily negated view; call resolve_neg() on it")
    try:
        if str(getattr(value, "dtype", "")) == "torch.bfloat16":  # NumPy cannot import these
            bits = np.from_dlpack(value.view(sys.modules["torch"].int16))
            return bits.view(numpy_dtype("bfloat16"))
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{what} cannot be used in place on the CPU: {error}") from None


def require_match(what: str, tensor: Tensor, shape: tuple[int, ...], dtype: str) -> None:
    """Raises ArgumentError about `what` unless this shape and dtype are those of `tensor`."""
    if shape != tensor.shape:
        raise ArgumentError(f"{what} must have shape {tensor.shape}, not {shape}")
    if dtype != tensor.dtype:
        raise ArgumentError(f"{what} must have dtype {tensor.dtype}, not {dtype}; convert it first")
