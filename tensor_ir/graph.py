"""The graph that schedules refer to: a program with every reduction hoisted into its own stage."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from tensor_ir.canonical import needed_order
from tensor_ir.dependence import Dependence, dependences
from tensor_ir.dtypes import is_integer, with_conversions
from tensor_ir.expression import (
    COMBINERS,
    Axis,
    Call,
    Expr,
    IndexTest,
    Read,
    Reduce,
    extents_of,
    indices_of,
    map_indices,
    map_reads,
    read_at,
    reads,
    substitute,
    transform,
    variables,
    walk,
)
from tensor_ir.index import Index
from tensor_ir.program import Program, Stage
from tilewright_runtime.caching import cached_property
from tilewright_runtime.tensors import DTYPE_BYTES, INTEGERS, Tensor

_MOST_CASES = 8


@dataclass(frozen=True)
class FlatStage:
    """`name[axes] = reducer over reduced of body`, where the body holds no reduction."""

    name: str
    axes: tuple[Axis, ...]
    body: Expr
    reducer: str | None = None  # "sum", "max" or "min"
    reduced: tuple[Axis, ...] = ()
    is_partial: bool = False  # one part of a reduction that threads share

    @cached_property
    def extents(self) -> dict[str, int]:
        return extents_of(self.axes + self.reduced)

    @cached_property
    def reads(self) -> list[Read]:
        return reads(self.body)

    @cached_property
    def write(self) -> Read:
        return read_at(self.name, self.axes)

    @cached_property
    def dependences(self) -> list[Dependence]:
        """On its own earlier elements, if it is a recurrence."""
        return dependences(self.name, self.axes, self.reads, self.extents)

    @cached_property
    def carried_axes(self) -> frozenset[str]:
        gaps = (item for dependence in self.dependences for item in dependence.distances.items())
        return frozenset(axis for axis, distance in gaps if distance != (0, 0))

    @cached_property
    def nodes(self) -> list[Expr]:
        """Of its body. One that is built into several places is listed once."""
        found, pending = {}, [self.body]
        while pending:
            if id(node := pending.pop()) not in found:
                found[id(node)] = node
                pending += node.arguments if isinstance(node, Call) else ()
        return list(found.values())

    @cached_property
    def depth(self) -> int:
        """How many functions lie inside one another in its body."""
        depth, level = -1, [self.body]
        while level:
            parts = (part for node in level if isinstance(node, Call) for part in node.arguments)
            depth, level = depth + 1, list({id(part): part for part in parts}.values())
        return depth

    @cached_property
    def index_growth(self) -> tuple[int, int]:
        """The most uses of axes in one of its indices, and the most wrapped terms in one."""
        uses = wrapped = 0
        for node in self.nodes:
            is_clamped = isinstance(node, Read) and node.border == "clamp"
            for index in indices_of(node):
                count = len(index.variables())
                uses, wrapped = max(uses, count), max(wrapped, index.size - count + is_clamped)
        return uses, wrapped

    @cached_property
    def cases(self) -> dict[str, int]:
        """Short axes that only choose between expressions. Unrolled, all of them share their work."""
        used = {
            name
            for node in self.nodes
            for index in indices_of(node)
            for name in index.variables()
            if not (
                isinstance(node, IndexTest) and node.comparison == "eq" and len(index.terms) == 1
            )
        }
        tested = {n for node in self.nodes for index in indices_of(node) for n in index.variables()}
        short = (a for a in self.axes if a.extent <= _MOST_CASES and not self.dependences)
        cases = {axis.name: axis.extent for axis in short if axis.name in tested - used}
        return cases if math.prod(cases.values()) <= _MOST_CASES**2 and not self.reducer else {}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.axes)

    @property
    def points(self) -> int:
        return math.prod(self.extents.values())

    @cached_property
    def is_simplified(self) -> bool:
        indices = (index for node in self.nodes for index in indices_of(node))
        return all(index.simplified(self.extents) == index for index in indices)

    def with_reads(self, change: Callable[[Read], Expr]) -> FlatStage:
        """With each read changed, and its indices simplified. If nothing changes, it is not copied."""
        if self.is_simplified and all(change(read) == read for read in self.reads):
            return self
        return replace(self, body=map_reads(self.body, change)).simplified()

    def simplified(self) -> FlatStage:
        body = map_indices(self.body, lambda index: index.simplified(self.extents))
        return replace(self, body=body)


@dataclass(frozen=True, eq=False)
class Graph:
    """Rewrites may reshape a tensor, but never move an element of an input or an output."""

    inputs: tuple[Tensor, ...]
    stages: tuple[FlatStage, ...]
    outputs: tuple[Tensor, ...]  # with the program's shapes; their stages have today's
    dtype: str
    may_round: bool
    may_use_tf32: bool

    @cached_property
    def stage(self) -> dict[str, FlatStage]:
        return {stage.name: stage for stage in self.stages}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {tensor.name: tensor.shape for tensor in self.inputs}
        return shapes | {stage.name: stage.shape for stage in self.stages}

    @cached_property
    def dtypes(self) -> dict[str, str]:
        dtypes = {tensor.name: tensor.dtype for tensor in self.inputs}
        for stage in self.stages:
            dtypes[stage.name] = "int32" if is_integer(stage.body, dtypes) else self.dtype
        return dtypes | {tensor.name: tensor.dtype for tensor in self.outputs}

    @cached_property
    def output_names(self) -> frozenset[str]:
        return frozenset(tensor.name for tensor in self.outputs)

    @cached_property
    def constants(self) -> frozenset[str]:
        """The constant inputs, and the intermediates that depend on nothing else."""
        fixed = {tensor.name for tensor in self.inputs if tensor.constant}
        for stage in self.stages:
            sources = {read.tensor for read in stage.reads} - {stage.name}
            if stage.name not in self.output_names and sources <= fixed:
                fixed.add(stage.name)
        return frozenset(fixed)

    @cached_property
    def flops(self) -> int:
        """Operations in one call with constants bound. A function such as exp counts as one."""
        total = 0
        for stage in self.stages:
            if stage.name not in self.constants:
                calls = {node for node in stage.nodes if isinstance(node, Call)}
                calls -= {call for call in calls if stage.cases and call.function == "where"}
                shared = stage.points // math.prod(stage.cases.values())
                total += shared * (len(calls) + bool(stage.reducer))
        return total

    def slope(self, read: Read, axis: str) -> int | None:
        """How far a row-major read moves for one step of `axis`; None if that varies."""
        return read.flat_slope(self._strides[read.tensor], axis)

    @cached_property
    def _strides(self) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))
            for name, shape in self.shapes.items()
        }

    def size_bytes(self, tensor: str) -> int:
        return math.prod(self.shapes[tensor]) * DTYPE_BYTES[self.dtypes[tensor]]

    def with_stages(self, stages: Mapping[str, FlatStage]) -> Graph:
        """With those of `stages` that the outputs need, each after all that it reads."""
        sources = {name: [read.tensor for read in stage.reads] for name, stage in stages.items()}
        order = needed_order([tensor.name for tensor in self.outputs], sources)
        return replace(self, stages=tuple(stages[name] for name in order if name in stages))

    def with_replaced_stages(
        self, chosen: Container[str], replacement: Callable[[FlatStage], Sequence[FlatStage] | None]
    ) -> Graph:
        """Gives the graph with each chosen stage replaced by the stages that `replacement` gives.

        The last of those takes over the stage's name. If there are none, the stage stays.
        """
        stages: list[FlatStage] = []
        for stage in self.stages:
            replaced = replacement(stage) if stage.name in chosen else None
            stages += replaced or [stage]
        return replace(self, stages=tuple(stages))

    def with_reads(self, change: Callable[[Read], Expr]) -> Graph:
        return replace(self, stages=tuple(stage.with_reads(change) for stage in self.stages))


def unused_id(wanted: str, taken: Container[str]) -> str:
    """Gives an id for a new stage or axis: `wanted` if it is free, else `wanted_2` and so on."""
    name, number = wanted, 1
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    return name


@lru_cache(maxsize=16)  # each list of rewrites starts from the same graph
def build_graph(program: Program) -> Graph:
    """Hoists reductions, and leaves out every axis and dimension of extent 1.

    Y[i] = relu(mean[k](X[i,k]))   becomes   Y.sum0[i] = sum over k of X[i,k]
                                             Y[i] = relu(Y.sum0[i] / K)
    """
    dtypes = {tensor.name: tensor.dtype for tensor in program.inputs}
    declared = {tensor.name: tensor.dtype for tensor in program.outputs}
    wide: dict[str, str] = {}
    stages: list[FlatStage] = []
    for stage in program.stages:
        body = _typed_body(program, stage, dtypes)
        # Readers and partial sums need the value before it is converted to the output's dtype.
        if declared.get(stage.name, dtypes[stage.name]) != dtypes[stage.name]:
            wide[stage.name] = f"{stage.name}.wide"
        name = wide.get(stage.name, stage.name)
        body = map_reads(
            body, lambda r: Read(wide.get(r.tensor, r.tensor), r.indices, r.border, r.fill)
        )
        stages += _Hoister(stage.name).flatten(name, stage.axes, body)
        if name != stage.name:
            stages.append(FlatStage(stage.name, stage.axes, read_at(name, stage.axes)))
    numerics = program.numerics
    graph = Graph(
        program.inputs, tuple(stages), program.outputs, program.dtype,
        numerics.rewrites, numerics.tf32,
    )  # fmt: skip
    return _without_unit_axes(graph)


def _typed_body(program: Program, stage: Stage, dtypes: dict[str, str]) -> Expr:
    """The body with its conversions. It adds the stage's own dtype to `dtypes`."""

    def written_out(node: Expr) -> Expr:
        """A reduction over the stage's own elements cannot be a stage before it."""
        if not isinstance(node, Reduce) or all(read.tensor != stage.name for read in reads(node)):
            return node
        places = itertools.product(
            *([(a.name, Index((), n)) for n in range(a.extent)] for a in node.axes)
        )
        terms = [substitute(node.body, dict(place)) for place in places]
        while len(terms) > 1:
            pairs = [
                Call(COMBINERS[node.kind], pair)
                for pair in zip(terms[::2], terms[1::2], strict=False)
            ]
            terms = [*pairs, *terms[2 * len(pairs) :]]
        return terms[0]

    # A recurrence is in integers if it would be with integer earlier elements, and has a source of them.
    dtypes[stage.name] = "int32"
    body = with_conversions(stage.body, dtypes, program.shapes, program.dtype)
    has_source = any(dtypes[r.tensor] in INTEGERS and r.tensor != stage.name for r in reads(body))
    has_source |= any(
        isinstance(node, Call) and node.function in INTEGERS for node in walk(stage.body)
    )
    if not (has_source and is_integer(body, dtypes)):
        dtypes[stage.name] = program.dtype
        body = with_conversions(stage.body, dtypes, program.shapes, program.dtype)
    elif any(read.tensor == stage.name for read in reads(body)):
        body = Call("int32", (body,))  # so that its dtype shows without knowing that of its reads
    return transform(body, written_out)


class _Hoister:
    def __init__(self, base: str) -> None:
        self._base = base
        self._stages: list[FlatStage] = []
        self._count = 0

    def flatten(self, name: str, axes: tuple[Axis, ...], body: Expr) -> list[FlatStage]:
        if isinstance(body, Reduce):
            inner = self._hoist(body.body, axes + body.axes)
            self._stages.append(FlatStage(name, axes, inner, body.kind, body.axes))
        else:
            inner = self._hoist(body, axes)
            self._stages.append(FlatStage(name, axes, inner))
        return self._stages

    def _hoist(self, expr: Expr, scope: tuple[Axis, ...]) -> Expr:
        if isinstance(expr, Call):
            return Call(expr.function, tuple([self._hoist(part, scope) for part in expr.arguments]))
        if not isinstance(expr, Reduce):
            return expr
        used = variables(expr)
        axes = tuple(axis for axis in scope if axis.name in used)
        name = f"{self._base}.{expr.kind}{self._count}"
        self._count += 1
        self.flatten(name, axes, expr)
        return read_at(name, axes)


def _without_unit_axes(graph: Graph) -> Graph:
    graph = graph.with_reads(lambda read: read)
    # A padded read can miss a dimension of extent 1, so such a dimension has to stay.
    padded = {
        (read.tensor, dimension)
        for stage in graph.stages
        for read in stage.reads
        for dimension, index in enumerate(read.indices)
        if read.border == "pad" and (index.terms or index.offset)
    }
    kept = {
        name: [d for d, extent in enumerate(shape) if extent > 1 or (name, d) in padded]
        for name, shape in graph.shapes.items()
    }
    inputs = (replace(t, shape=tuple(t.shape[d] for d in kept[t.name])) for t in graph.inputs)
    graph = graph.with_reads(
        lambda r: Read(r.tensor, tuple([r.indices[d] for d in kept[r.tensor]]), r.border, r.fill)
    )
    stages = []
    for stage in graph.stages:
        axes = tuple(stage.axes[d] for d in kept[stage.name])
        reduced = tuple(axis for axis in stage.reduced if axis.extent > 1)
        stages.append(
            FlatStage(stage.name, axes, stage.body, stage.reducer if reduced else None, reduced)
        )
    return replace(graph, inputs=tuple(inputs), stages=tuple(stages))
