"""A workload of plain loops: `{"loops": "def f(A, n): ...", "inputs": {"A": [100, 100], "n": 100}}`."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensor_ir import limits
from tensor_ir.canonical import Labels, digest
from tensor_ir.errors import WorkloadError, shown
from tensor_ir.fields import choice, record, whole_number
from tensor_ir.loops.program import LoopNest
from tensor_ir.loops.source import parse_source
from tensor_ir.loops.values import DTYPES
from tensor_ir.workload import Workload, checked_dtype, checked_input, checked_name
from tilewright_runtime.caching import cached_property
from tilewright_runtime.tensors import Tensor


@dataclass(frozen=True, eq=False)
class LoopWorkload(Workload):
    """A workload whose program is a loop nest. Its `inputs` are the function's arrays and scalars."""

    program: LoopNest = field(repr=False)

    @staticmethod
    def of(name: str, nest: LoopNest) -> LoopWorkload:
        lines = tuple(nest.source.splitlines())
        return LoopWorkload(name, nest.arguments, nest.outputs, lines, nest, Labels({}, {}))

    @staticmethod
    def from_fields(fields: Mapping[str, Any]) -> LoopWorkload:
        """Checks a description. Its source is parsed and analysed, and never run."""
        record("a workload of loops", fields, ["loops"], ["inputs", "name", "dtype"])
        function = parse_source(fields["loops"])
        arguments, fixed = _arguments(function, fields)
        nest = LoopNest.read(function, arguments, fixed)
        nest.dependences()  # so that a nest whose analysis takes too long is refused now
        return LoopWorkload.of(checked_name(fields.get("name") or function.name), nest)

    @staticmethod
    def from_definition(name: str, definition: Mapping[str, Any]) -> LoopWorkload:
        inputs = {
            x: {"shape": shape, "dtype": dtype} for x, shape, dtype, _ in definition["inputs"]
        }
        fields = {
            "name": name,
            "loops": definition["loops"],
            "inputs": inputs | definition["fixed"],
        }
        return LoopWorkload.from_fields(fields)

    @cached_property
    def family_key(self) -> str:
        described = self.program.described()
        return digest(
            [
                described["loops"],
                [[x, len(shape), kind] for x, shape, kind, _ in described["inputs"]],
            ]
        )

    def to_json(self) -> dict[str, Any]:
        given = {t.name: {"shape": list(t.shape), "dtype": t.dtype} for t in self.inputs}
        inputs = given | dict(self.program.fixed)
        ordered = {name: inputs[name] for name in self.program.parameters}
        return {"name": self.name, "loops": self.program.source, "inputs": ordered}


def _arguments(
    function: ast.FunctionDef, fields: Mapping[str, Any]
) -> tuple[list[Tensor], dict[str, int]]:
    """Gives the arrays and run-time scalars, and the whole numbers that are fixed."""
    parameters, declared = (
        [argument.arg for argument in function.args.args],
        fields.get("inputs") or {},
    )
    if len(parameters) > limits.INPUTS:
        raise WorkloadError(f"there are {len(parameters)} inputs; the limit is {limits.INPUTS}")
    record(f"inputs, for the function {function.name},", declared, parameters)
    dtype, tensors, fixed = checked_dtype(fields.get("dtype") or "float32"), [], {}
    for name in parameters:
        value = declared[name]
        if isinstance(value, bool):
            tensors.append(Tensor(name, (), "bool"))
        elif isinstance(value, int):
            fixed[name] = whole_number(name, value, -limits.INDEX_MAGNITUDE, limits.INDEX_MAGNITUDE)
        elif isinstance(value, float):
            tensors.append(Tensor(name, (), "float64"))
        elif isinstance(value, Mapping | list | tuple):
            tensors.append(checked_input(name, value, dtype, {}))
            choice(f"dtype for {name} in a loop nest:", tensors[-1].dtype, DTYPES)
            if not all(type(size) is int for size in tensors[-1].shape):
                raise WorkloadError(
                    f"the sizes of {name} must be numbers; a loop nest takes no ranges"
                )
        else:
            raise WorkloadError(f"input {name} must be a shape or a number, not {shown(value)}")
    return tensors, fixed
