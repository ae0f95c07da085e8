"""A checked program: tensors, and stages that each define one more tensor."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tensor_ir.expression import (
    Axis,
    Call,
    Const,
    Expr,
    IndexValue,
    Reduce,
    map_indices,
    sizes_in,
    transform,
)
from tensor_ir.language.folding import folded_call
from tilewright_runtime.caching import cached_property
from tilewright_runtime.sizes import Dim, Point, dims_of
from tilewright_runtime.sizing import Sizing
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

    def dims(self) -> list[Dim]:
        """Gives the dims that its extents and indices depend on, in order of appearance."""
        return dims_of(*self.shape, *sizes_in(self.body))

    def resized(self, values: Point) -> "Stage":
        """Replaces the dims that `values` has, and folds what then is constant."""

        def change(node: Expr) -> Expr:
            if isinstance(node, Reduce):
                return replace(node, axes=tuple(axis.resized(values) for axis in node.axes))
            if isinstance(node, IndexValue) and not node.index.terms:
                return Const(float(node.index.offset))
            return folded_call(node.function, node.arguments) if isinstance(node, Call) else node

        body = transform(map_indices(self.body, lambda index: index.resized(values)), change)
        return Stage(self.name, tuple(axis.resized(values) for axis in self.axes), body)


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
    sizing: Sizing = Sizing()  # noqa: RUF009 (it is frozen)
    updates: tuple[
        tuple[str, str], ...
    ] = ()  # outputs, each with the input that it is written into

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

    @property
    def is_loops(self) -> bool:
        """Whether it is a `LoopNest`. Asking this does not import isl."""
        return not self.stages

    def described(self) -> dict[str, Any] | None:
        """Gives the JSON that identifies a program with no stages, and None for any other."""
        return None

    def at(self, point: Point) -> "Program":
        """Gives the program with fixed sizes that this one is at a point."""
        return replace(self.resized(point), sizing=Sizing()) if self.sizing else self

    def narrowed(self, dims: Iterable[Dim]) -> "Program":
        """Gives the program with other ranges for these of its dims."""
        changed = list(dims)
        program = self.resized({dim.name: dim.size for dim in changed})
        return replace(program, sizing=self.sizing.narrowed(changed))

    def resized(self, values: Point) -> "Program":
        """Replaces dims wherever they are used, but leaves the list of them as it is."""
        conditions = tuple(condition.resized(values) for condition in self.sizing.conditions)
        return replace(
            self,
            inputs=tuple(tensor.resized(values) for tensor in self.inputs),
            stages=tuple(stage.resized(values) for stage in self.stages),
            outputs=tuple(tensor.resized(values) for tensor in self.outputs),
            sizing=replace(self.sizing, conditions=conditions),
        )
