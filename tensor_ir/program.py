"""A checked program: tensors, and stages that each define one more tensor."""

from dataclasses import dataclass

from tensor_ir.expression import Axis, Expr
from tilewright_runtime.caching import cached_property
from tilewright_runtime.tensors import Tensor


@dataclass(frozen=True)
class Stage:
    """A stage defines a tensor: `name[axes] = body` at every point of its axes."""

    name: str
    axes: tuple[Axis, ...]
    body: Expr

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.axes)


@dataclass(frozen=True)
class Numerics:
    """Numerics says what a kernel may do to rounding, besides reordering sums and fusing multiply-adds."""

    tf32: bool = False  # a GPU may round the factors of float32 products
    rewrites: bool = True  # rewrites that round differently, such as Winograd's, may be used


@dataclass(frozen=True)
class Program:
    """A program is its inputs, its stages and its outputs.

    Each stage stands after everything that it reads, and each output has the name of its stage.
    """

    inputs: tuple[Tensor, ...]
    stages: tuple[Stage, ...]
    outputs: tuple[Tensor, ...]
    numerics: Numerics = Numerics()

    @cached_property
    def dtype(self) -> str:
        """Gives the type of all arithmetic and intermediates that are not integers."""
        deciding = self.inputs or self.outputs
        return "float64" if any(tensor.dtype == "float64" for tensor in deciding) else "float32"

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Gives the shape of every input and stage, by its name."""
        shapes = {tensor.name: tensor.shape for tensor in self.inputs}
        return shapes | {stage.name: stage.shape for stage in self.stages}
