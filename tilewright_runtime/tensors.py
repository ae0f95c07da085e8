"""Defines the element types, and the description of a tensor that a kernel takes or gives."""

import importlib
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilewright_runtime.caching import cached_property
from tilewright_runtime.sizes import Point, capacities, shape_at

if TYPE_CHECKING:
    import numpy as np

DTYPE_BYTES = {
    "float32": 4, "float64": 8, "float16": 2, "bfloat16": 2, "int8": 1, "int32": 4,
    "int64": 8, "int16": 2, "uint8": 1, "uint16": 2, "bool": 1,
}  # fmt: skip
# The least and the greatest value of each dtype of whole numbers. A boolean counts as 0 or 1.
INTEGER_RANGES = {
    "int8": (-(2**7), 2**7 - 1),
    "int32": (-(2**31), 2**31 - 1),
    "int64": (-(2**63), 2**63 - 1),
    "int16": (-(2**15), 2**15 - 1),
    "uint8": (0, 2**8 - 1),
    "uint16": (0, 2**16 - 1),
    "bool": (0, 1),
}
INTEGERS = tuple(INTEGER_RANGES)
MAX_RANK = 16  # the native call has space for this many sizes of each tensor


def numpy_dtype(dtype: str) -> "np.dtype[Any]":
    """Gives NumPy's dtype for one of our names.

    The imports wait until here: ml_dtypes takes most of a second, and few programs need it.
    """
    import numpy as np

    return np.dtype(importlib.import_module("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype)


@dataclass(frozen=True)
class Tensor:
    """A tensor describes a named row-major array, and holds no data.

    A constant one, such as a weight, may be packed ahead of the calls. The shape may hold a `Size`
    that each call chooses.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    constant: bool = False

    @property
    def size_bytes(self) -> int:
        """The bytes that it takes at its largest."""
        return math.prod(capacities(self.shape)) * DTYPE_BYTES[self.dtype]

    def resized(self, values: Point) -> "Tensor":
        """Gives the tensor with these values for its dims."""
        return Tensor(self.name, shape_at(self.shape, values), self.dtype, self.constant)

    @cached_property
    def array_dtype(self) -> "np.dtype[Any]":
        return numpy_dtype(self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the fields without the cached dtype.

        The native call recognises a dtype by its address, and an unpickled copy would have another.
        """
        return Tensor, (self.name, self.shape, self.dtype, self.constant)
