"""A checked program: tensors, and stages that each define one more tensor."""

from dataclasses import dataclass

from tensor_ir.expression import Axis, Expr
from tilewright_runtime.caching import cached_property
from tilewright_runtime.tensors import Tensor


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
