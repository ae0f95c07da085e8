"""The canonical form of a program, in which names, spacing and declaration order do not matter.

Inputs become `in0, in1, ...` and stages `s0, s1, ...` in the order in which the outputs need them.
A stage's axes become `a0, a1, ...`, and the axes of its reductions `r0, r1, ...`. Dims become
`n0, n1, ...`:

    C[i,j] = sum[k](A[i,k] * B[k,j])   becomes   s0[a0:3,a1:4] = sum[r0:5](in0[a0,r0] * in1[r0,a1])
"""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tensor_ir.expression import (
    Axis,
    Call,
    Expr,
    Read,
    Reduce,
    reads,
    substitute,
    text,
    variables,
)
from tensor_ir.index import Index
from tensor_ir.program import Program, Stage
from tilewright_runtime.sizes import capacities, dims_of, written_shape
from tilewright_runtime.sizing import Sizing


@dataclass(frozen=True)
class Labels:
    """Labels are the caller's names for canonical ids, and for ids that rewrites derive from them."""

    tensors: Mapping[str, str]  # and dims
    axes: Mapping[str, Mapping[str, str]]  # for each stage

    def tensor(self, name: str) -> str:
        """Gives the label of a tensor, keeping a suffix: `s0.sum0` may become `Y.sum0`."""
        base, dot, suffix = name.partition(".")
        return self.tensors.get(base, base) + dot + suffix

    def within(self, stage: str, name: str) -> str:
        """Gives the label of an axis or a tensor that appears in `stage`."""
        if name.partition(".")[0] in self.tensors:
            return self.tensor(name)
        known = self.axes.get(stage.partition(".")[0], {})
        return re.sub(r"[ar]\d+", lambda found: known.get(found[0], found[0]), name)


def canonicalize(program: Program) -> tuple[Program, Labels]:
    """Renames and reorders the program, and drops the stages that no output needs."""
    stages = {stage.name: stage for stage in program.stages}
    inputs = {tensor.name: tensor for tensor in program.inputs}
    sources = {name: [read.tensor for read in reads(stage.body)] for name, stage in stages.items()}
    order = needed_order([tensor.name for tensor in program.outputs], sources)
    used_inputs = dict.fromkeys([*(name for name in order if name in inputs), *inputs])
    used_stages = [name for name in order if name in stages]
    ids = {name: f"in{number}" for number, name in enumerate(used_inputs)}
    ids |= {name: f"s{number}" for number, name in enumerate(used_stages)}
    renamed = {ids[name]: _StageRenamer(stages[name], ids) for name in used_stages}
    canonical = Program(
        tuple(replace(inputs[name], name=ids[name]) for name in used_inputs),
        tuple(renamer.stage for renamer in renamed.values()),
        tuple(replace(tensor, name=ids[tensor.name]) for tensor in program.outputs),
        program.numerics,
        program.sizing,
        tuple(sorted((ids[output], ids[source]) for output, source in program.updates)),
    )
    if program.sizing:
        canonical, dim_ids = _with_numbered_dims(canonical)
        ids |= dim_ids
    axis_labels = {name: renamer.labels for name, renamer in renamed.items()}
    return canonical, Labels({new: old for old, new in ids.items()}, axis_labels)


def _with_numbered_dims(program: Program) -> tuple[Program, dict[str, str]]:
    """Renames the dims in the order in which they are used, and gives their ids."""
    sizes = (size for tensor in program.inputs for size in tensor.shape)
    used = [*dims_of(*sizes), *(dim for stage in program.stages for dim in stage.dims())]
    numbered = {
        dim.name: dim._replace(name=f"n{number}")
        for number, dim in enumerate(dict.fromkeys([*used, *program.sizing.dims]))
    }
    program = program.resized({name: dim.size for name, dim in numbered.items()})
    # A reason would bring the caller's names along.
    conditions = {condition._replace(reason="") for condition in program.sizing.conditions}
    sizing = Sizing(tuple(numbered.values()), tuple(sorted(conditions, key=str)))
    return replace(program, sizing=sizing), {name: dim.name for name, dim in numbered.items()}


def needed_order(outputs: list[str], sources: Mapping[str, list[str]]) -> list[str]:
    """Gives the tensors that the outputs need, each after its sources."""
    order: dict[str, None] = {}
    pending = [(name, False) for name in reversed(outputs)]
    while pending:
        name, expanded = pending.pop()
        if expanded or name not in sources:
            order.setdefault(name)
        elif name not in order:
            pending.append((name, True))
            pending += [(source, False) for source in reversed(sources[name]) if source != name]
    return list(order)


class _StageRenamer:
    """Gives one stage canonical names. The result is `stage`, and `labels` has its axes' old names."""

    def __init__(self, stage: Stage, tensor_ids: Mapping[str, str]) -> None:
        self._tensor_ids = tensor_ids
        self.labels: dict[str, str] = {}
        axes, scope = self._bind(stage.axes, "a")
        self.stage = Stage(tensor_ids[stage.name], axes, self._rename(stage.body, scope))

    def _bind(
        self, axes: tuple[Axis, ...], prefix: str
    ) -> tuple[tuple[Axis, ...], dict[str, Index]]:
        """Numbers new axes on from those with this prefix. Gives them, and what replaces each old name."""
        first = sum(name.startswith(prefix) for name in self.labels)
        ids = {axis.name: f"{prefix}{first + number}" for number, axis in enumerate(axes)}
        self.labels |= {new: old for old, new in ids.items()}
        renamed = tuple(Axis(ids[axis.name], axis.extent) for axis in axes)
        return renamed, {old: Index.of(new) for old, new in ids.items()}

    def _rename(self, expr: Expr, scope: Mapping[str, Index]) -> Expr:
        if isinstance(expr, Call):
            return Call(
                expr.function, tuple([self._rename(part, scope) for part in expr.arguments])
            )
        if isinstance(expr, Reduce):
            axes, inner = self._bind(_reduction_order(expr), "r")
            return Reduce(expr.kind, axes, self._rename(expr.body, {**scope, **inner}))
        if isinstance(expr, Read):
            expr = replace(expr, tensor=self._tensor_ids[expr.tensor])
        return substitute(expr, scope)


def _reduction_order(reduction: Reduce) -> tuple[Axis, ...]:
    """Orders axes by where they are used, so that `sum[c,r,s]` and `sum[r,s,c]` come out the same."""
    indices = [index for read in reads(reduction.body) for index in read.indices]
    used = variables(reduction.body)

    def uses(axis: Axis) -> tuple[list[int], bool]:
        slopes = [index.slope(axis.name) for index in indices]
        return [-1 if slope is None else -abs(slope) for slope in slopes], axis.name not in used

    return tuple(sorted(reduction.axes, key=uses))


def describe(program: Program) -> dict[str, Any]:
    """Gives a canonical program as JSON. Keys are digests of this, so its form must never change.

    `inputs` has each shape at its capacity, and `shapes` has those with run-time sizes again.
    """
    if own := program.described():
        return own
    lines = []
    for stage in program.stages:
        axes = ",".join(axis.text() for axis in stage.axes)
        lines.append(f"{stage.name}{f'[{axes}]' if axes else ''} = {text(stage.body)}")
    description = {
        "program": lines,
        "inputs": [
            [t.name, list(capacities(t.shape)), t.dtype, t.constant] for t in program.inputs
        ],
        "outputs": [[tensor.name, tensor.dtype] for tensor in program.outputs],
        "numerics": dict(vars(program.numerics)),
    }
    later = {
        "dims": {name: [first, last] for name, first, last in program.sizing.dims},
        "shapes": {t.name: written_shape(t.shape) for t in program.inputs if dims_of(*t.shape)},
        "requires": list(map(str, program.sizing.conditions)),
        "updates": dict(program.updates),
    }
    return description | {key: value for key, value in later.items() if value}


def describe_family(program: Program) -> dict[str, Any]:
    """Gives the description without its sizes and numbers, which programs of other shapes share."""
    description = describe(program.at({dim.name: dim.most for dim in program.sizing.dims}))
    number = r"(?<![\w.])\d[\d.]*(e[-+]?\d+)?"
    description["program"] = [re.sub(number, "#", line) for line in description["program"]]
    description["inputs"] = [[len(t.shape), t.dtype, t.constant] for t in program.inputs]
    return description


def describe_outline(program: Program) -> list[object]:
    """Gives what a program with ranges has in common with each of its instances, at any sizes."""
    inputs = [[t.shape if t.constant else len(t.shape), t.dtype] for t in program.inputs]
    return [inputs, [len(stage.axes) for stage in program.stages], len(program.outputs)]


def digest(value: object) -> str:
    """Gives a stable key for a JSON value."""
    encoded = json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
    return hashlib.sha256(encoded).hexdigest()[:32]
