"""Collects the inputs and stages of a named op."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tensor_ir.expression import Axis, Const, Expr
from tensor_ir.fields import choice
from tensor_ir.index import Index
from tensor_ir.language.spelled import SpelledIndex
from tensor_ir.ops.activations import ACTIVATIONS
from tensor_ir.ops.formulas import operand_uses
from tensor_ir.ops.operands import Operand, stored_element
from tensor_ir.program import Stage


def place_of(axes: Sequence[Axis]) -> list[Index]:
    """Gives the place at which each index is one of the axes."""
    return [SpelledIndex.of_axis(axis.name) for axis in axes]


class NamedScope(NamedTuple):
    """A scope whose reduction gets these `names` for its axes. Its indices stay as they are written."""

    names: Sequence[str]

    def bind(self, extents: Sequence[int]) -> tuple[tuple[Axis, ...], list[Index]]:
        axes = tuple(Axis(name, extent) for name, extent in zip(self.names, extents, strict=True))
        return axes, place_of(axes)

    def simplified(self, index: Index) -> Index:
        return index


class ProgramBuilder:
    """A ProgramBuilder holds the program of a named op, which `Workload.from_stages` then checks."""

    def __init__(self) -> None:
        self.inputs: dict[str, tuple[int, ...]] = {}  # their shapes, in the order of a call
        self.constants: list[str] = []
        self.dtypes: dict[str, str] = {}  # of the inputs that do not have the workload's own
        self.outputs: dict[str, str] | None = None  # likewise
        self.stages: list[Stage] = []
        self.requires: list[str] = []  # of the sizes that are ranges, as in a workload

    def input(self, name: str, shape: Sequence[int], is_constant: bool = False) -> Operand:
        self.inputs[name] = tuple(shape)
        if is_constant:
            self.constants.append(name)
        return Operand(tuple(shape), partial(stored_element, name))

    def stage(self, name: str, axes: Sequence[Axis], body: Expr) -> Operand:
        """Adds `name[axes] = body`, and gives it as an operand for later stages."""
        self.stages.append(Stage(name, tuple(axes), body))
        return Operand(self.stages[-1].shape, partial(stored_element, name))

    def activated(self, axes: Sequence[Axis], value: Expr, activation: object) -> None:
        """Adds `Y[axes] = activation(value)`, where the activation is a name from a description.

        If the formula uses its argument twice, a stage Z holds the value so that it is computed once.
        """
        name = "none" if activation is None else activation
        if (name := choice("activation", name, ["none", *ACTIVATIONS])) != "none":
            formula = ACTIVATIONS[name].formula
            defaults = [Const(default) for default in ACTIVATIONS[name].parameters.values()]
            if operand_uses(formula, 1 + len(defaults)).count(0) > 1:
                value = self.stage("Z", axes, value).read(place_of(axes))
            value = formula(value, *defaults)
        self.stage("Y", axes, value)
