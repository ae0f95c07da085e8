"""Holds what is known about a tensor before the model runs: its type, and perhaps shape and elements."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from model_graph.onnx import limits
from tilewright_runtime.caching import cached_property
from tilewright_runtime.sizes import Size, is_ranged, most, size_to_json

UNKNOWN_DTYPE = "an unknown type"


class PastLimitError(Exception):
    """A tensor, or the work on it, is past a limit. The message goes on from the tensor's name."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor of a model has a type, and has its shape and elements where those are known.

    Sequences and optional values are tensors here too, with a type but never a shape.
    """

    type: Any  # a TypeProto
    shape: tuple[int, ...] | None  # None unless every size is known
    elements: np.ndarray[Any, Any] | None = None
    sizes: np.ndarray[Any, Any] | None = None  # its elements as objects, if some are run-time sizes

    @staticmethod
    def of_type(kind: Any, dimensions: Mapping[str, int]) -> Tensor:
        """Makes a tensor from a TypeProto, with symbolic sizes looked up in `dimensions`.

        The type is rebuilt without its texts, which would be copied for each node that reads it.
        """
        if kind.HasField("sequence_type"):
            inner = Tensor.of_type(kind.sequence_type.elem_type, dimensions)
            return Tensor(helper.make_sequence_type_proto(inner.type), None)
        if kind.HasField("optional_type"):
            inner = Tensor.of_type(kind.optional_type.elem_type, dimensions)
            return Tensor(helper.make_optional_type_proto(inner.type), None)
        sizes = [
            size.dim_value if size.HasField("dim_value") else dimensions.get(size.dim_param, -1)
            for size in kind.tensor_type.shape.dim
        ]
        has_rank = kind.tensor_type.HasField("shape")
        return Tensor.of_sizes(kind.tensor_type.elem_type, sizes if has_rank else None)

    @staticmethod
    def of_sizes(element_type: int, sizes: Sequence[int] | None) -> Tensor:
        """Makes a tensor with these sizes, or raises PastLimitError if it is too large.

        A negative size is unknown, and so is the rank if `sizes` is None.
        """
        if sizes is None:
            return Tensor(helper.make_tensor_type_proto(element_type, None), None)
        if len(sizes) > limits.RANK:
            raise PastLimitError(f"has rank {len(sizes):,}; the limit is {limits.RANK}")
        if span(sizes) > limits.ELEMENTS:
            raise PastLimitError(f"has more elements than the limit of {limits.ELEMENTS:,}")
        known = [symbol(n) if isinstance(n, Size) else n if n >= 0 else None for n in sizes]
        shape = None if None in known else tuple(sizes)
        return Tensor(helper.make_tensor_type_proto(element_type, known), shape)

    @staticmethod
    def of_constant(stored: Any) -> Tensor:
        """Makes a tensor from a TensorProto.

        Its elements are read only if they are numbers, are few, and lie in the file itself.
        """
        tensor = Tensor.of_sizes(stored.data_type, stored.dims)
        if (
            tensor.is_small
            and stored.data_type != onnx.TensorProto.STRING
            and not is_external(stored)
        ):
            with suppress(ValueError, TypeError, KeyError):  # data that does not fit the type
                return tensor.holding(numpy_helper.to_array(stored))
        return tensor

    def holding(self, elements: np.ndarray[Any, Any]) -> Tensor:
        """Gives this tensor with these elements, or unchanged if they do not fit its shape and type."""
        fits = elements.shape == self.shape and str(elements.dtype) == self.dtype
        return Tensor(self.type, self.shape, elements) if fits else self

    def holding_sizes(self, sizes: np.ndarray[Any, Any]) -> Tensor:
        """Does what `holding` does, for an array of objects among which may be run-time sizes."""
        if not is_ranged(sizes.flat):
            return self.holding(sizes.astype(self.array_dtype))
        return Tensor(self.type, self.shape, None, sizes) if sizes.shape == self.shape else self

    @property
    def known(self) -> np.ndarray[Any, Any] | None:
        return self.sizes if self.elements is None else self.elements

    @property
    def is_ranged(self) -> bool:
        return self.sizes is not None or is_ranged(self.shape or ())

    @property
    def is_small(self) -> bool:
        """Says whether it is known to have so few elements that they are worth keeping."""
        return (
            self.shape is not None
            and not is_ranged(self.shape)
            and span(self.shape) <= limits.KNOWN_ELEMENTS
        )

    @property
    def element_type(self) -> int:
        return int(self.type.tensor_type.elem_type)

    @property
    def array_dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = helper.tensor_dtype_to_np_dtype(self.element_type)
        return dtype

    @cached_property
    def dtype(self) -> str:
        try:
            return str(self.array_dtype)
        except KeyError:
            return UNKNOWN_DTYPE

    @cached_property
    def type_key(self) -> bytes:
        return bytes(self.type.SerializeToString())

    @cached_property
    def key(self) -> bytes:
        """Gives a key that is equal for two tensors about which the same is known."""
        if self.sizes is not None:
            return self.type_key + repr(list(map(size_to_json, self.sizes.flat))).encode()
        if self.elements is None:
            return self.type_key
        return self.type_key + hashlib.sha256(self.elements.tobytes()).digest()


def symbol(size: Size) -> str:
    """Gives the name under which ONNX's inference carries a run-time size."""
    return repr(size_to_json(size))


def span(sizes: Sequence[int]) -> int:
    """Counts elements with each empty dimension taken as 1, since work may run over the others."""
    return math.prod(max(most(size), 1) for size in sizes)


def is_external(stored: Any) -> bool:
    """Says whether a TensorProto keeps its data in another file."""
    return bool(stored.data_location == onnx.TensorProto.EXTERNAL or stored.external_data)
