"""The constants that NumPy works out from a model's own, each time that its weights are packed.

A blueprint is pickled with these, so each function stands at the top level of this module.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from model_graph.model import stored_value
from model_graph.nodes import Derivation, Value
from tensor_ir.errors import InputError

_Floats: TypeAlias = NDArray[np.float32]


def derived(
    shape: Sequence[int],
    function: Callable[..., NDArray[Any]],
    *operands: Value,
    dtype: str = "float32",
) -> Value:
    """Gives the constant that a function makes of stored constants, or of reshapes of such."""
    derivation = Derivation(function, tuple((stored_value(x), x.shape) for x in operands))
    return Value("", tuple(shape), dtype, is_constant=True, derivation=derivation)


def roots(value: Value) -> list[Value]:
    """Lists the model's own constants that a value is derived from, or else the value itself."""
    if not value.derivation:
        return [value]
    return [root for operand, _ in value.derivation.operands for root in roots(operand)]


def work_out(value: Value, elements: Callable[[Value], NDArray[Any]]) -> NDArray[Any]:
    """Gives a value's elements, from a function that gives those of its roots."""
    if not value.derivation:
        return elements(value)
    function, operands = value.derivation
    arrays = [work_out(operand, elements).reshape(shape) for operand, shape in operands]
    with np.errstate(all="ignore"):  # a kernel would give the same infinities and NaNs in silence
        return function(*arrays)


def channel_factor(epsilon: float, scale: _Floats, variance: _Floats) -> _Floats:
    """Gives what a batch norm multiplies each channel by."""
    deviation: _Floats = np.sqrt(variance.ravel() + np.float32(epsilon))
    return scale.ravel() / deviation


def channel_offset(
    factor: _Floats, shift: _Floats, mean: _Floats, bias: _Floats | None = None
) -> _Floats:
    """Gives what a batch norm then adds. It takes over the adding of a `bias` before it."""
    centred = -mean.ravel() if bias is None else bias.ravel() - mean.ravel()
    return shift.ravel() + centred * factor


def scaled_filters(axis: int, weights: _Floats, factor: _Floats) -> _Floats:
    """Multiplies each of the filters, which lie along `axis`, by its factor."""
    return weights * factor.reshape(-1, *[1] * (weights.ndim - 1 - axis))


def update_numbers(
    shape: Sequence[int], axis: int | None, indices: NDArray[Any]
) -> NDArray[np.int64]:
    """Gives, for each place in `shape`, the number of the update that a scatter writes there, or -1.

    With an `axis`, each index replaces that coordinate of its own place. Without one, the last
    dimension of `indices` has all coordinates.
    """
    if axis is None:
        coordinates = list(indices.reshape(-1, len(shape)).T)
    else:
        coordinates = list(np.indices(indices.shape).reshape(len(shape), -1))
        coordinates[axis] = indices.ravel()
    numbers = np.full(shape, -1, np.int64)
    try:
        numbers[*coordinates] = np.arange(len(coordinates[0]))
    except IndexError as error:
        raise InputError(f"a scatter of the model writes outside its tensor: {error}") from None
    return numbers
