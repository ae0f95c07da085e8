"""Writes a group of nodes as a workload.

A node becomes a stage, or a part of the one expression that reads it:

    MatMul, Add, Relu   becomes   Y0[i0,i1] = relu(sum[k0](X0[i0,k0] * W1[k0,i1]) + W2[i1])

Inputs are called X, or W if they are constant. Outputs are called Y, other stages T, and dims n.
"""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from model_graph.definitions import Transposition
from model_graph.grouping import Group
from model_graph.image_layout import ImageLayout
from model_graph.nodes import VIEWS, Kind, Node, Value, underneath
from tensor_ir.errors import VariableSizeError, WorkloadError
from tensor_ir.expression import Axis, Const, Expr, extents_of
from tensor_ir.index import Index
from tensor_ir.ops.operands import At, Operand, stored_element
from tensor_ir.program import Stage
from tensor_ir.workload import Workload
from tilewright_runtime.sizes import Dim, dims_of
from tilewright_runtime.tensors import Tensor

# Each reshape writes its whole index into every dimension of its source, so indices can double with
# each one. A node that is read at indices past these sizes gets a stage, where they start afresh.
_MAX_INLINED_TERMS = 128
_MAX_INLINED_NESTING = 12
# The most nodes that are written inside one another. Grouping stays below it, except along a chain
# of constants.
_MAX_DEPTH = 128


class Fused(NamedTuple):
    """A Fused is a group's workload, with the network's values that it reads and writes."""

    workload: Workload
    inputs: list[Value]  # in the workload's order
    outputs: list[Value]
    origins: list[Hashable]  # the framework's operators that it does the work of
    dims: Mapping[str, str]  # the model's name for each of the workload's dims


def write_group(
    group: Group,
    name: str,
    layouts: Mapping[Value, ImageLayout] | None = None,
    may_use_tf32: bool = False,
) -> Fused:
    """Gives a group's workload. `layouts` has the images that do not have their channels first.

    Raises WorkloadError if the program is past one of the language's limits.
    """
    writer = _Writer(group, layouts or {})
    try:
        outputs = tuple((writer.stage_name(value), value.dtype) for value in group.outputs)
    except VariableSizeError as error:
        raise WorkloadError(str(error)) from None
    inputs = tuple(
        Tensor(key, writer.stored_shape(value), value.dtype, value.is_constant)
        for value, key in writer.inputs.items()
    )
    stages = tuple(writer.stages)
    used = [*dims_of(*(n for t in inputs for n in t.shape)), *(d for s in stages for d in s.dims())]
    dims = {dim.name: dim._replace(name=f"n{n}") for n, dim in enumerate(dict.fromkeys(used))}
    if renamed := {name: dim.size for name, dim in dims.items()}:
        stages = tuple(stage.resized(renamed) for stage in stages)
        inputs = tuple(tensor.resized(renamed) for tensor in inputs)
    workload = replace(
        _workload(stages, inputs, outputs, tuple(dims.values()), may_use_tf32), name=name
    )
    origins = list(dict.fromkeys(node.origin for node in group.nodes))
    return Fused(
        workload, list(writer.inputs), group.outputs, origins, {d.name: n for n, d in dims.items()}
    )


def check_precision(fused: Fused) -> None:
    """Refuses a workload that gives float64 but reads none, since it would compute in float32."""
    inputs, outputs = ({value.dtype for value in own} for own in (fused.inputs, fused.outputs))
    if "float64" in outputs - inputs:
        raise WorkloadError("it gives float64 but reads none, so it would be computed in float32")


@functools.lru_cache(maxsize=256)
def _workload(
    stages: tuple[Stage, ...],
    inputs: tuple[Tensor, ...],
    outputs: tuple[tuple[str, str], ...],
    dims: tuple[Dim, ...],
    may_use_tf32: bool,
) -> Workload:
    """Checks a program. A model repeats the same few in each layer, so the results are kept."""
    return Workload.from_stages(stages, {
        "inputs": {tensor.name: {"shape": tensor.shape, "dtype": tensor.dtype} for tensor in inputs},
        "constants": [tensor.name for tensor in inputs if tensor.constant],
        "outputs": dict(outputs),
        "dims": {dim.name: dim.size for dim in dims},
        "numerics": {"tf32": may_use_tf32},
    })  # fmt: skip


class _Writer:
    """Builds a group's stages by recursion from its outputs. It is the `GroupScope` of its nodes."""

    def __init__(self, group: Group, layouts: Mapping[Value, ImageLayout]) -> None:
        self._layouts = layouts
        self._group, self._members = group, set(group.nodes)
        self._uses = Counter(
            underneath(operand) for node in group.nodes for operand in node.operands
        )
        self._extents: dict[str, int] = {}  # of the axes in the stage that is being built
        self._stage_names: dict[Value, str] = {}
        self._readers: list[Node] = []  # whose elements are being built, the innermost last
        self.inputs: dict[Value, str] = {}
        self.stages: list[Stage] = []

    def stage_name(self, value: Value) -> str:
        """Gives the name of the stage that holds a value, and builds that stage if it is new."""
        if value not in self._stage_names:
            assert value.producer
            outer, self._extents = self._extents, {}
            axes, at = self._declare("i", self.stored_shape(value))
            if layout := self._layouts.get(value):
                at = layout.element(at)
            body = self._element(value.producer, at)
            self._extents = outer
            prefix = "Y" if value in self._group.outputs else "T"
            self._stage_names[value] = name = f"{prefix}{len(self.stages)}"
            self.stages.append(Stage(name, axes, body))
        return self._stage_names[value]

    def is_channels_last(self, value: Value) -> bool:
        return value in self._layouts

    def stored_shape(self, value: Value) -> tuple[int, ...]:
        layout = self._layouts.get(value)
        return tuple(layout.shape(value.shape)) if layout else value.shape

    def _stored_place(self, value: Value, at: At) -> At:
        if not (layout := self._layouts.get(value)):
            return at
        return list(map(self.simplified, layout.place(at))) if layout.block else layout.place(at)

    def bind(self, extents: Sequence[int]) -> tuple[tuple[Axis, ...], list[Index]]:
        return self._declare("k", extents)

    def simplified(self, index: Index) -> Index:
        return index.simplified(self._extents)

    def operand(self, value: Value) -> Operand:
        return Operand(value.shape, functools.partial(self._read, value))

    def stored(self, value: Value) -> Operand:
        return Operand(value.shape, functools.partial(self._read_input, value))

    def _read(self, value: Value, at: At, fill: float | None = None) -> Expr:
        """Gives an element as a number, a read of an input or a stage, or its node's own expression."""
        node = value.producer
        if value.literal is not None and not math.isnan(value.literal) and fill is None:
            return Const(value.literal)
        if node is None or not self._is_computed_here(node):
            return self._read_input(value, at, fill)
        if fill is not None and node.is_unstored and (order := _order_of(node)) is not None:
            return self._read(value.source, [at[dimension] for dimension in order], fill)
        if fill is None and self._is_inlined(node) and _is_short(at):
            return self._element(node, at)
        return stored_element(self.stage_name(value), self._stored_place(value, at), fill)

    def _read_input(self, value: Value, at: At, fill: float | None = None) -> Expr:
        prefix = "W" if value.is_constant else "X"
        name = self.inputs.setdefault(value, f"{prefix}{len(self.inputs)}")
        return stored_element(name, self._stored_place(value, at), fill)

    def _declare(self, letter: str, extents: Sequence[int]) -> tuple[tuple[Axis, ...], list[Index]]:
        """Gives new axes, numbered on from the stage's others with this letter, and their indices."""
        first = sum(name.startswith(letter) for name in self._extents)
        axes = tuple(Axis(f"{letter}{n}", extent) for n, extent in enumerate(extents, first))
        self._extents |= extents_of(axes)
        return axes, [Index.of(axis.name) for axis in axes]

    def _element(self, node: Node, at: At) -> Expr:
        assert node.element
        if len(self._readers) >= _MAX_DEPTH:
            raise WorkloadError(f"its chain of operations is longer than the limit of {_MAX_DEPTH}")
        # A view from outside the group is transparent: its reader counts as reading what it reads.
        is_view = node.kind in VIEWS and node not in self._members
        self._readers.append(self._readers[-1] if is_view and self._readers else node)
        expr = node.element(self, at)
        self._readers.pop()
        return expr

    def _is_computed_here(self, node: Node) -> bool:
        """Says whether this workload computes a node's output, which is an input otherwise.

        A reshape of what is stored elsewhere is the same memory, so it is an input by itself, unless
        that memory has its channels last.
        """
        if node in self._members:
            return True
        if node.kind is Kind.RESHAPE:
            source = node.operands[0]
            is_unnamed = not node.output.name and _squeezed(source) == _squeezed(node.output)
            return (
                is_unnamed
                or source.literal is not None
                or self.is_channels_last(source)
                or bool(source.producer and self._is_computed_here(source.producer))
            )
        return node.is_unstored

    def _is_inlined(self, node: Node) -> bool:
        """Says whether a node's expression takes the place of its read, so that it needs no stage."""
        if node.kind in VIEWS and node not in self._members:
            return True
        reader, value = self._readers[-1], node.output
        if value.is_constant or self._uses[value] > 1 or value in self._group.outputs:
            return False
        if reader.kind is Kind.REDUCE:
            return node.kind is Kind.MAP
        return reader.kind in (Kind.MAP, Kind.VIEW) and reader.output.size == value.size


def _order_of(node: Node) -> Sequence[int] | None:
    """Gives the node's dimension for each of its operand's, if it does no more than reorder them."""
    if isinstance(node.definition, Transposition):
        return node.definition.inverse
    is_alias = node.kind is Kind.RESHAPE and node.operands[0].shape == node.output.shape
    return range(len(node.output.shape)) if is_alias else None


def _is_short(at: At) -> bool:
    terms = sum(index.size for index in at)
    return terms <= _MAX_INLINED_TERMS and all(i.nesting <= _MAX_INLINED_NESTING for i in at)


def _squeezed(value: Value) -> list[int]:
    return [size for size in value.shape if size != 1]
