"""The graph that schedules refer to: a program with every reduction hoisted into its own stage.

`build_graph` makes it from a canonical program. Rewrites then turn one graph into another.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from tensor_ir.canonical import needed_order
from tensor_ir.dependence import Dependence, dependences
from tensor_ir.dtypes import computed_dtype, is_integer, with_conversions
from tensor_ir.errors import WorkloadError
from tensor_ir.expression import (
    ARG_REDUCTIONS,
    CASTS,
    COMBINERS,
    DISPLACED,
    INNER_SUM,
    NIBBLE,
    NIBBLES,
    POSITION,
    SHIFTED,
    SIGNED_NIBBLE,
    WORD,
    Axis,
    Call,
    Expr,
    IndexTest,
    IndexValue,
    Read,
    Reduce,
    capacities_of,
    extents_of,
    float_number,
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
from tensor_ir.gathers import is_out_of_range
from tensor_ir.index import Index
from tensor_ir.instructions.table import CPU_INSTRUCTIONS, NIBBLES_PER_WORD, Instruction
from tensor_ir.program import Program, Stage
from tensor_ir.updates import Interval, changed_region
from tilewright_runtime.caching import cached_property
from tilewright_runtime.sizes import Dim, capacities, is_ranged, most
from tilewright_runtime.tensors import DTYPE_BYTES, INTEGER_RANGES, INTEGERS, Tensor

_MOST_CASES = 8  # along one axis that chooses between expressions; see `FlatStage.cases`


@dataclass(frozen=True)
class FlatStage:
    """A stage whose body holds no reduction: `name[axes] = reducer over reduced of body`."""

    name: str
    axes: tuple[Axis, ...]
    body: Expr
    reducer: str | None = None  # "sum", "max", "min", or one of `tensor_ir.softmax`
    reduced: tuple[Axis, ...] = ()
    is_partial: bool = False  # one part of a reduction that threads share
    stored_as: str | None = (
        None  # a dtype that is narrower than its arithmetic, yet holds it exactly
    )
    region: tuple[
        Interval, ...
    ] = ()  # of an update: all that it may change; see `tensor_ir.updates`
    inner_axes: tuple[
        str, ...
    ] = ()  # the last reduced ones, if the body's INNER_SUM runs over them

    @cached_property
    def term(self) -> Expr:
        """What is computed for each point: the argument of the inner sum, or else the body."""
        sums = (n for n in self.nodes if isinstance(n, Call) and n.function == INNER_SUM)
        return next(sums).arguments[0] if self.inner_axes else self.body

    @cached_property
    def makes_words(self) -> bool:
        """Whether its elements are words for an instruction, or of packed nibbles."""
        return isinstance(self.body, Call) and self.body.function == WORD

    @cached_property
    def fields(self) -> dict[str, int]:
        """The extents of the reduced axes that count a word's nibbles. Unrolled, each shift is a constant."""
        calls = (node for node in self.nodes if isinstance(node, Call))
        numbers = (c.arguments[1] for c in calls if c.function in (NIBBLE, NIBBLES, SIGNED_NIBBLE))
        used = {name for number in numbers for name in variables(number)}
        last = {axis.name: self.extents[axis.name] for axis in self.reduced[-1:]}
        return {name: n for name, n in last.items() if name in used and n <= NIBBLES_PER_WORD}

    @cached_property
    def instruction(self) -> Instruction | None:
        """The CPU's instruction that computes its terms, if a rewrite has chosen one."""
        return CPU_INSTRUCTIONS.get(self.term.function) if isinstance(self.term, Call) else None

    @property
    def further_operations(self) -> int:
        """The multiplications and additions that its instruction does for one point, besides one of each."""
        return 2 * (self.instruction.depth - 1) if self.instruction else 0

    @cached_property
    def extents(self) -> dict[str, int]:
        """The extent of each axis, the reduced ones last. For a run-time size it is the capacity."""
        return capacities_of(self.axes + self.reduced)

    @cached_property
    def lengths(self) -> dict[str, int]:
        """The same with the run-time sizes themselves, for whatever must hold in every call."""
        return extents_of(self.axes + self.reduced)

    @cached_property
    def is_ranged(self) -> bool:
        """Whether any of its extents or indices depends on a run-time size."""
        indices = (index for node in self.nodes for index in indices_of(node))
        return is_ranged(self.lengths.values()) or any(index.sizes() for index in indices)

    @cached_property
    def reads(self) -> list[Read]:
        """The body's distinct reads, left to right. A pack names a read by its position here."""
        return reads(self.body)

    @cached_property
    def tables(self) -> frozenset[Expr]:
        """The reads that a gather displaces. They cannot be packed."""
        calls = (node for node in self.nodes if isinstance(node, Call))
        return frozenset(call.arguments[0] for call in calls if call.function == DISPLACED)

    @cached_property
    def write(self) -> Read:
        """The element that the stage computes, written as a read of it."""
        return read_at(self.name, self.axes)

    @cached_property
    def dependences(self) -> list[Dependence]:
        """The stage's dependences on its own earlier elements. Only a recurrence has any."""
        return dependences(self.name, self.axes, self.reads, self.extents)

    @cached_property
    def carried_axes(self) -> frozenset[str]:
        """The axes along which an element may depend on one at another position."""
        gaps = (item for dependence in self.dependences for item in dependence.distances.items())
        return frozenset(axis for axis, distance in gaps if distance != (0, 0))

    @cached_property
    def nodes(self) -> list[Expr]:
        """The nodes of the body. An object that is used in several places is listed once."""
        found, pending = {}, [self.body]
        while pending:
            if id(node := pending.pop()) not in found:
                found[id(node)] = node
                if isinstance(node, Call):
                    pending += node.arguments
        return list(found.values())

    @cached_property
    def depth(self) -> int:
        """The number of functions that lie inside one another in the body, at the deepest."""
        depth, level = -1, [self.body]
        while level:
            parts = (part for node in level if isinstance(node, Call) for part in node.arguments)
            depth, level = depth + 1, list({id(part): part for part in parts}.values())
        return depth

    @cached_property
    def index_growth(self) -> tuple[int, int]:
        """The most uses of axes in one index, and the most `//`, `%` and clamps in one.

        They bound how much longer an index gets when this stage is inlined.
        """
        uses = wrapped = 0
        for node in self.nodes:
            clamps = 1 if isinstance(node, Read) and node.border == "clamp" else 0
            for index in indices_of(node):
                count = len(index.variables())
                uses = max(uses, count)
                wrapped = max(wrapped, index.size - count + clamps)
        return uses, wrapped

    @cached_property
    def cases(self) -> dict[str, int]:
        """The extents of the short axes that only choose between expressions.

        Such an axis appears only in tests like `where(a == 2, ...)`, as in Winograd's transforms.
        When it is unrolled the tests vanish, and the expressions share their common parts.
        """
        if self.reducer or self.dependences:
            return {}
        tested: set[str] = set()
        used_otherwise: set[str] = set()
        for node in self.nodes:
            is_equality = isinstance(node, IndexTest) and node.comparison == "eq"
            for index in indices_of(node):
                found = tested if is_equality and len(index.terms) == 1 else used_otherwise
                found.update(index.variables())
        choosing = {a for a in tested - used_otherwise if not is_ranged([self.lengths[a]])}
        cases = {
            a.name: a.extent for a in self.axes if a.name in choosing and a.extent <= _MOST_CASES
        }
        return cases if math.prod(cases.values()) <= _MOST_CASES**2 else {}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.extents[axis.name] for axis in self.axes)

    @property
    def points(self) -> int:
        """The number of times that the body is evaluated."""
        written = {
            axis: min(most(stop - start), self.extents[axis]) for axis, start, stop in self.region
        }
        return max(math.prod((self.extents | written).values()), 1)

    @cached_property
    def is_simplified(self) -> bool:
        indices = (index for node in self.nodes for index in indices_of(node))
        return all(index.simplified(self.lengths) == index for index in indices)

    def with_reads(self, change: Callable[[Read], Expr]) -> FlatStage:
        """Gives the stage with each read changed and its indices simplified; itself if none changes."""
        if self.is_simplified and all(change(read) == read for read in self.reads):
            return self
        return replace(self, body=map_reads(self.body, change)).simplified()

    def simplified(self) -> FlatStage:
        """Gives the stage without the parts of indices that do nothing over its extents."""
        body = map_indices(self.body, lambda index: index.simplified(self.lengths))
        return replace(self, body=body)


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
        body = _typed_body(program, stage, dtypes)
        # Readers and partial sums need the value before it is converted to the output's dtype.
        if declared.get(stage.name, dtypes[stage.name]) != dtypes[stage.name]:
            wide[stage.name] = f"{stage.name}.wide"
            dtypes[wide[stage.name]] = dtypes[stage.name]
        name = wide.get(stage.name, stage.name)
        body = map_reads(
            body, lambda r: Read(wide.get(r.tensor, r.tensor), r.indices, r.border, r.fill)
        )
        stages += _Hoister(stage.name, dtypes).flatten(name, stage.axes, body)
        if name != stage.name:
            stages.append(FlatStage(stage.name, stage.axes, read_at(name, stage.axes)))
    numerics, checks = program.numerics, _fault_stages(stages)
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


def _fault_stages(stages: Sequence[FlatStage]) -> list[FlatStage]:
    """Gives the stages that check every index from data. The last of them is 1 if any is out of range."""
    checks: list[FlatStage] = []
    for stage in stages:
        by_axes: dict[tuple[Axis, ...], dict[Expr, None]] = {}
        for node in stage.nodes:
            if isinstance(node, Call) and node.function == POSITION:
                used = variables(node)
                axes = tuple(axis for axis in stage.axes + stage.reduced if axis.name in used)
                by_axes.setdefault(axes, {})[is_out_of_range(node)] = None
        for axes, tests in by_axes.items():
            name, body = f"{stage.name}.fault{len(checks)}", _balanced("maximum", list(tests))
            checks.append(FlatStage(name, (), body, "max" if axes else None, axes))
    if len(checks) > 1:
        body = _balanced("maximum", [check.write for check in checks])
        checks.append(FlatStage(f"{stages[-1].name}.fault", (), body))
    return checks


def _typed_body(program: Program, stage: Stage, dtypes: dict[str, str]) -> Expr:
    """Gives a stage's body with its conversions of dtype, and adds the stage's own dtype to `dtypes`."""

    # A recurrence is in integers if it would be with integer earlier elements, and has a source of them.
    dtypes[stage.name] = "int32"
    body = with_conversions(stage.body, dtypes, program.shapes, program.dtype)
    has_source = any(dtypes[r.tensor] in INTEGERS and r.tensor != stage.name for r in reads(body))
    has_source |= any(
        (isinstance(node, Call) and node.function in INTEGERS) or _is_arg_reduction(node)
        for node in walk(stage.body)
    )
    dtype = computed_dtype(body, dtypes, program.dtype) if has_source else program.dtype
    if dtype != dtypes[stage.name]:
        dtypes[stage.name] = dtype
        body = with_conversions(stage.body, dtypes, program.shapes, program.dtype)
    if dtype in INTEGERS and any(read.tensor == stage.name for read in reads(body)):
        body = Call(dtype, (body,))  # so that its dtype shows without knowing that of its reads
    return transform(body, lambda node: _written_out(node, stage.name))


def _written_out(node: Expr, stage: str) -> Expr:
    """Writes a reduction that reads `stage` as a balanced tree of its terms; leaves all else alone.

    A reduction over a stage's own elements cannot be hoisted into a stage before it.
    """
    if not isinstance(node, Reduce) or all(read.tensor != stage for read in reads(node)):
        return node
    places = itertools.product(
        *([(a.name, Index((), n)) for n in range(a.extent)] for a in node.axes)
    )
    terms = [substitute(node.body, dict(place)) for place in places]
    return _balanced(COMBINERS[node.kind], terms)


def _balanced(function: str, terms: list[Expr]) -> Expr:
    """Combines the terms two at a time, in a tree that is as shallow as can be."""
    while len(terms) > 1:
        pairs = [Call(function, pair) for pair in zip(terms[::2], terms[1::2], strict=False)]
        terms = [*pairs, *terms[2 * len(pairs) :]]
    return terms[0]


def _is_arg_reduction(expr: Expr) -> bool:
    return isinstance(expr, Reduce) and expr.kind in ARG_REDUCTIONS


class _Hoister:
    """Turns one stage of a program into flat stages, with ids like `s0.sum0` for its reductions."""

    def __init__(self, base: str, dtypes: Mapping[str, str]) -> None:
        self._base, self._dtypes = base, dtypes
        self._stages: list[FlatStage] = []
        self._count = 0

    def flatten(self, name: str, axes: tuple[Axis, ...], body: Expr) -> list[FlatStage]:
        """Adds the stage `name` after the reductions inside it, and gives all the stages so far."""
        if isinstance(body, Reduce) and not _is_arg_reduction(body):
            inner = self._hoist(body.body, axes + body.axes)
            self._stages.append(FlatStage(name, axes, inner, body.kind, body.axes))
        else:
            inner = self._hoist(body, axes)
            self._stages.append(FlatStage(name, axes, inner))
        return self._stages

    def _hoist(self, expr: Expr, scope: tuple[Axis, ...]) -> Expr:
        """Gives `expr` with each reduction replaced by a read of a new stage over the axes that it
        uses.
        """
        if isinstance(expr, Call):
            return Call(expr.function, tuple([self._hoist(part, scope) for part in expr.arguments]))
        if not isinstance(expr, Reduce):
            return expr
        used = variables(expr)
        axes = tuple(axis for axis in scope if axis.name in used)
        name = f"{self._base}.{expr.kind}{self._count}"
        self._count += 1
        if _is_arg_reduction(expr):
            return self._first_place(name, axes, expr)
        self.flatten(name, axes, expr)
        return read_at(name, axes)

    def _first_place(self, name: str, axes: tuple[Axis, ...], reduction: Reduce) -> Expr:
        """Adds the two stages of an argmax or an argmin, and gives its value.

            argmax[k](e)   becomes   best = max over k of e
                                     min over k of where(e == best or e != e, k, the last k)

        Both read the same stages for any reductions inside `e`, so `e` has the same bits in both.
        """
        (along,) = reduction.axes
        term = self._hoist(reduction.body, (*axes, along))
        best = FlatStage(f"{name}.best", axes, term, ARG_REDUCTIONS[reduction.kind], (along,))
        is_found = Call("eq", (term, best.write))
        if not is_integer(reduction.body, self._dtypes):  # a NaN is the best, and equals nothing
            is_found = Call("or", (is_found, Call("ne", (term, term))))
        dtype = "int32" if most(along.extent) <= INTEGER_RANGES["int32"][1] else "int64"
        places = IndexValue(Index.of(along.name)), float_number(along.extent - 1)
        place = Call("where", (is_found, *(Call(dtype, (each,)) for each in places)))
        first = FlatStage(name, axes, place, "min", (along,))
        self._stages += [best, first]
        return Call("int64", (first.write,))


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
