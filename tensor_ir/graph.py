"""The graph that schedules refer to: a program with every reduction hoisted into its own stage.

`build_graph` makes it from a canonical program. Rewrites then turn one graph into another.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from tensor_ir.canonical import needed_order
from tensor_ir.dtypes import computed_dtype
from tensor_ir.errors import WorkloadError
from tensor_ir.expression import (
    CASTS,
    INNER_SUM,
    SHIFTED,
    WORD,
    Call,
    Expr,
    Read,
    map_reads,
    read_at,
)
from tensor_ir.flat_stage import FlatStage
from tensor_ir.hoisting import Hoister, fault_stages, typed_body
from tensor_ir.program import Program
from tensor_ir.updates import changed_region
from tilewright_runtime.caching import cached_property
from tilewright_runtime.sizes import Dim, capacities
from tilewright_runtime.tensors import DTYPE_BYTES, Tensor


@dataclass(frozen=True, eq=False)
class Graph:
    """The inputs, stages and outputs of a program, with each stage after all that it reads.

    Rewrites may reshape a tensor, but never move an element of an input or an output. Graphs are
    compared by identity, which makes them cheap keys for caches.
    """

    inputs: tuple[Tensor, ...]
    stages: tuple[FlatStage, ...]
    outputs: tuple[Tensor, ...]  # with the program's shapes; their stages have the rewritten ones
    dtype: str  # of floating-point arithmetic
    may_round: bool  # `numerics.rewrites`: whether a rewrite may change how results round
    may_use_tf32: bool  # `numerics.tf32`
    fault: str | None = None  # the scalar stage that is 1 if an index from data is out of range
    dims: tuple[Dim, ...] = ()  # each call gives their values
    updates: tuple[tuple[str, str], ...] = ()  # as in `Program`
    narrow_dtype: str | None = None  # of most of its arithmetic, after the rewrite `narrow_lanes`

    @property
    def lane_dtype(self) -> str:
        """The dtype of which a vector holds as many elements as fit a register."""
        return self.narrow_dtype or self.dtype

    @cached_property
    def stage(self) -> dict[str, FlatStage]:
        return {stage.name: stage for stage in self.stages}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor at its capacity."""
        return {name: capacities(shape) for name, shape in self.sized_shapes.items()}

    @cached_property
    def sized_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor, with its run-time sizes."""
        shapes = {tensor.name: tensor.shape for tensor in self.inputs}
        return shapes | {s.name: tuple(axis.extent for axis in s.axes) for s in self.stages}

    @cached_property
    def dtypes(self) -> dict[str, str]:
        """The dtype in which each tensor is stored."""
        dtypes = {tensor.name: tensor.dtype for tensor in self.inputs}
        for stage in self.stages:
            dtypes[stage.name] = stage.stored_as or computed_dtype(stage.body, dtypes, self.dtype)
        return dtypes | {tensor.name: tensor.dtype for tensor in self.outputs}

    @cached_property
    def used_dtypes(self) -> frozenset[str]:
        """Every dtype that a tensor is stored in, or that a value is cast to."""
        calls = (node for stage in self.stages for node in stage.nodes if isinstance(node, Call))
        casts = (call.function for call in calls if call.function in CASTS)
        return frozenset([*self.dtypes.values(), *casts])

    @cached_property
    def output_names(self) -> frozenset[str]:
        """The stages that are read after a call: the outputs, and any fault stage."""
        return frozenset(self._results)

    @property
    def _results(self) -> list[str]:
        names = [tensor.name for tensor in self.outputs]
        return [*names, self.fault] if self.fault else names

    @cached_property
    def constants(self) -> frozenset[str]:
        """The names of the constant inputs, and of the intermediates that depend on nothing else."""
        fixed = {tensor.name for tensor in self.inputs if tensor.constant}
        for stage in self.stages:
            sources = {read.tensor for read in stage.reads} - {stage.name}
            is_sized = bool(self.dims) and (stage.is_ranged)
            if stage.name not in self.output_names and sources <= fixed and not is_sized:
                fixed.add(stage.name)
        return frozenset(fixed)

    @cached_property
    def flops(self) -> int:
        """The number of operations in one call with constants bound. A function like exp counts as one."""
        return self.lane_operations + sum(
            s.points * s.further_operations for s, *_ in self._operations()
        )

    @cached_property
    def lane_operations(self) -> int:
        """The same with an instruction's dot product counted as one multiplication and one addition."""
        return sum(stage.points // cases * count for stage, cases, count in self._operations())

    @cached_property
    def is_for_cpus(self) -> bool:
        """Whether a rewrite has given it functions that only a CPU's own lowering has."""
        calls = (node for stage in self.stages for node in stage.nodes if isinstance(node, Call))
        return bool(self.narrow_dtype) or any(
            c.function in (WORD, INNER_SUM, SHIFTED) for c in calls
        )

    @cached_property
    def sized_flops(self) -> int:
        """The same in terms of the run-time sizes. Copying an element counts as one, too."""
        return sum(
            math.prod(stage.lengths.values()) // cases * (max(count, 1) + stage.further_operations)
            for stage, cases, count in self._operations()
        )

    def _operations(self) -> Iterator[tuple[FlatStage, int, int]]:
        """Yields each stage of a call, how many points share their operations, and the count of those."""
        for stage in self.stages:
            if stage.name not in self.constants:
                calls = {node for node in stage.nodes if isinstance(node, Call)}
                if stage.cases:  # unrolled, the choice between them costs nothing
                    calls = {call for call in calls if call.function != "where"}
                if stage.inner_axes or stage.instruction:  # unpacking and scaling do not count
                    calls = {node for node in [stage.term] if isinstance(node, Call)}
                yield stage, math.prod(stage.cases.values()), len(calls) + bool(stage.reducer)

    def slope(self, read: Read, axis: str) -> int | None:
        """Gives how many elements a row-major read moves for one step of `axis`; None if that varies."""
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
        """Gives the graph of those `stages` that the outputs need, each after all that it reads."""
        sources = {name: [read.tensor for read in stage.reads] for name, stage in stages.items()}
        for output, source in self.updates:  # it follows all else that needs the old elements
            sources[output] += [name for name in stages if source in sources[name]]
        order = needed_order(self._results, sources)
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
    if fixed := {name: first for name, first, last in program.sizing.dims if first == last}:
        program = program.resized(fixed)
    dtypes = {tensor.name: tensor.dtype for tensor in program.inputs}
    declared = {tensor.name: tensor.dtype for tensor in program.outputs}
    wide: dict[str, str] = {}
    stages: list[FlatStage] = []
    for stage in program.stages:
        body = typed_body(program, stage, dtypes)
        # Readers and partial sums need the value before it is converted to the output's dtype.
        if declared.get(stage.name, dtypes[stage.name]) != dtypes[stage.name]:
            wide[stage.name] = f"{stage.name}.wide"
            dtypes[wide[stage.name]] = dtypes[stage.name]
        name = wide.get(stage.name, stage.name)
        body = map_reads(
            body, lambda r: Read(wide.get(r.tensor, r.tensor), r.indices, r.border, r.fill)
        )
        stages += Hoister(stage.name, dtypes).flatten(name, stage.axes, body)
        if name != stage.name:
            stages.append(FlatStage(stage.name, stage.axes, read_at(name, stage.axes)))
    numerics, checks = program.numerics, fault_stages(stages)
    graph = Graph(
        program.inputs, (*stages, *checks), program.outputs, program.dtype,
        numerics.rewrites, numerics.tf32, checks[-1].name if checks else None,
        program.sizing.dims, program.updates,
    )  # fmt: skip
    graph = _without_unit_axes(graph)
    return _with_regions(graph, program) if program.updates else graph


def _with_regions(graph: Graph, program: Program) -> Graph:
    """Gives each update its region and its place in the order, or raises WorkloadError if it has none."""
    stages = dict(graph.stage)
    for stage in program.stages:
        own = [stage.name]
        readers = [
            s.name for s in graph.stages for r in s.reads if r.tensor == f"{stage.name}.wide"
        ]
        own += [f"{stage.name}.wide"] if readers == own else []
        for name in own:
            stages[name] = replace(stages[name], region=changed_region(program, stage))
    for output, source in graph.updates:
        later = {output}
        for flat in graph.stages:
            later |= {flat.name} if any(read.tensor in later for read in flat.reads) else set()
        for name in later | {other for other, _ in graph.updates if _is_swap(graph, output, other)}:
            own_element = replace(stages[name].write, tensor=source) if name == output else None
            if any(read.tensor == source and read != own_element for read in stages[name].reads):
                raise WorkloadError(
                    f"{name} needs elements of {source} that {output} may have overwritten by then; "
                    f"copy those into a stage of their own, or leave out updates"
                )
    return graph.with_stages(stages)


def _is_swap(graph: Graph, output: str, other: str) -> bool:
    """Tells whether `other` is an update that must come after `output`, since that reads its input."""
    return other != output and any(
        read.tensor == dict(graph.updates)[other] for read in graph.stage[output].reads
    )


def _without_unit_axes(graph: Graph) -> Graph:
    """Gives the graph without its axes and dimensions of extent 1."""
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
        name: [d for d, extent in enumerate(shape) if extent != 1 or (name, d) in padded]
        for name, shape in graph.sized_shapes.items()
    }
    inputs = (replace(t, shape=tuple(t.shape[d] for d in kept[t.name])) for t in graph.inputs)
    graph = graph.with_reads(
        lambda r: Read(r.tensor, tuple([r.indices[d] for d in kept[r.tensor]]), r.border, r.fill)
    )
    stages = []
    for stage in graph.stages:
        axes = tuple(stage.axes[d] for d in kept[stage.name])
        reduced = tuple(axis for axis in stage.reduced if axis.extent != 1)
        stages.append(
            FlatStage(stage.name, axes, stage.body, stage.reducer if reduced else None, reduced)
        )
    return replace(graph, inputs=tuple(inputs), stages=tuple(stages))
