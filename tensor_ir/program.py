"""A checked program: tensors, and stages that each define one more tensor."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensor_ir.dtypes import DTYPE_BYTES, numpy_dtype
from tensor_ir.expression import Axis, Expr
from tilewright_runtime.caching import cached_property

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    constant: bool = False

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]

    @cached_property
    def array_dtype(self) -> "np.dtype[Any]":
        return numpy_dtype(self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves the cached dtype behind: a native call knows it by address, and a copy has another."""
        return Tensor, (self.name, self.shape, self.dtype, self.constant)


@dataclass(frozen=True)
class Stage:
    name: str
    axes: tuple[Axis, ...]
    body: Expr

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.axes)


@dataclass(frozen=True)
class Numerics:
    """What a kernel may do to rounding, beyond reordering a reduction and fusing multiply-adds."""

    tf32: bool = False
    rewrites: bool = True


@dataclass(frozen=True)
class Program:
    """Stages stand after everything that they read. Each output is named after its stage."""

    inputs: tuple[Tensor, ...]
    stages: tuple[Stage, ...]
    outputs: tuple[Tensor, ...]
    numerics: Numerics = Numerics()

    @cached_property
    def dtype(self) -> str:
        """The type of all arithmetic and intermediates that are not integers."""
        deciding = self.inputs or self.outputs
        return "float64" if any(tensor.dtype == "float64" for tensor in deciding) else "float32"

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {tensor.name: tensor.shape for tensor in self.inputs}
        return shapes | {stage.name: stage.shape for stage in self.stages}
