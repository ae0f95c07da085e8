"""Fusion, which decides the stages that share a nest: inlined producers, and epilogues.

An inlined stage is recomputed in each body that reads it. An epilogue is applied to a reduction's
finished accumulators. Neither the inlined stage nor the reduction is stored:

    P[i,k] = exp(X[i,k])           (inline)
    S[i] = sum over k of P[i,k]                  becomes   Y[i] = relu(sum over k of exp(X[i,k]))
    Y[i] = relu(S[i])              (epilogue)
"""

import functools
from dataclasses import dataclass, field

from tensor_ir.errors import ScheduleError
from tensor_ir.expression import Read, substitute
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.index import Index, Wrapped
from tensor_ir.plan.bounds import Extremes
from tensor_ir.plan.formula import MAX_WORK, Formula, build_formula
from tilewright_runtime.caching import cached_property
from tilewright_runtime.sizes import most


@dataclass(frozen=True)
class Group:
    """The stages that become one nest, all over the axes of `stage`.

    `formula` is the body of `stage` with its producers inlined. With an epilogue, `write` is an
    element of the epilogue's tensor.
    """

    stage: FlatStage = field(compare=False)  # the formula's identity already tells it
    formula: Formula
    write: Read
    epilogue: Formula | None = None

    @cached_property
    def written_axes(self) -> list[str]:
        """The axis that indexes each dimension of the tensor that the group writes."""
        return [str(index) for index in self.write.indices]

    @cached_property
    def reads(self) -> tuple[Read, ...]:
        """The reads that the group loads from buffers, with those of its epilogue."""
        late = self.epilogue.reads if self.epilogue else ()
        return self.formula.reads + tuple(r for r in late if r.tensor != self.stage.name)

    @cached_property
    def extremes(self) -> dict[str, Extremes]:
        """A summary of the group's reads of each tensor, for bounds inference."""
        by_tensor: dict[str, list[Read]] = {}
        for read in self.reads:
            by_tensor.setdefault(read.tensor, []).append(read)
        return {name: Extremes.of(reads) for name, reads in by_tensor.items()}

    @cached_property
    def grains(self) -> dict[str, int]:
        """The divisor of each axis that the group reads under `//`.

        A producer that is placed in the nest can follow only steps that are whole multiples of it.
        """
        atoms = (atom for read in self.reads for index in read.indices for atom, _ in index.terms)
        divided = (atom for atom in atoms if isinstance(atom, Wrapped) and atom.op == "div")
        return {atom.inner.variable: most(atom.by) for atom in divided if atom.inner.variable}


def can_inline(graph: Graph, stage: FlatStage) -> bool:
    return not (stage.reducer or stage.dependences or stage.name in graph.output_names)


@functools.lru_cache(maxsize=512)
def fuse(
    graph: Graph, inlined: frozenset[str], epilogues: frozenset[tuple[str, str]]
) -> tuple[Group, ...]:
    """Gives the groups in execution order, or raises ScheduleError if the stages cannot fuse so.

    `epilogues` holds `(reduction, its epilogue)` pairs.
    """
    for name in inlined:
        if not can_inline(graph, graph.stage[name]):
            raise ScheduleError(
                f"{name}: a reduction, a recurrence or an output cannot be inlined; use root"
            )
    groups, readers = _groups_and_readers(graph, inlined)
    groups = dict(groups)
    for reduction, name in sorted(epilogues):
        if (
            reduction not in groups
            or not groups[reduction].stage.reducer
            or groups[reduction].epilogue
        ):
            raise ScheduleError(
                f"{name}: an epilogue needs a reduction, and {reduction} is not a free one"
            )
        if readers.get(reduction) != [name] or reduction in graph.output_names:
            raise ScheduleError(
                f"{name}: an epilogue must be the only use of {reduction}; use root"
            )
        # The group takes the epilogue's position in the order, where all that the epilogue reads is ready.
        reaching = inlined_into(graph, name, inlined)
        groups[name] = _with_epilogue(graph, groups.pop(reduction), groups[name], reaching)
    return tuple(groups.values())


@functools.lru_cache(maxsize=128)
def _groups_and_readers(
    graph: Graph, inlined: frozenset[str]
) -> tuple[dict[str, Group], dict[str, list[str]]]:
    """Gives the group of each stored stage before epilogues join, and the readers of each tensor."""
    groups: dict[str, Group] = {}
    readers: dict[str, list[str]] = {}
    work = 0
    for stage in graph.stages:
        if stage.name in inlined:
            continue
        formula = stage_formula(graph, stage.name, inlined)
        if (work := work + formula.inlining_work) > MAX_WORK:
            raise ScheduleError(
                f"{stage.name}: up to here, inlining copies more than the limit of {MAX_WORK:,} "
                f"terms; place a producer at the root"
            )
        groups[stage.name] = Group(stage, formula, stage.write)
        for read in formula.reads:
            readers.setdefault(read.tensor, []).append(stage.name)
    return groups, readers


def stage_formula(graph: Graph, name: str, inlined: frozenset[str]) -> Formula:
    """Gives the formula of the stage `name`, with those of its producers that are in `inlined`."""
    return _formula(graph, name, inlined_into(graph, name, inlined))


def inlined_into(graph: Graph, name: str, inlined: frozenset[str]) -> frozenset[str]:
    """Gives the part of `inlined` that reaches the stage `name`, which is a sharper key for caches."""
    reached: set[str] = set()
    pending = [name]
    while pending:
        fresh = {read.tensor for read in graph.stage[pending.pop()].reads} & inlined - reached
        reached |= fresh
        pending += fresh
    return frozenset(reached)


@functools.lru_cache(maxsize=2048)
def _formula(graph: Graph, name: str, inlined: frozenset[str]) -> Formula:
    return build_formula(graph, graph.stage[name], graph.stage[name].body, inlined)


@functools.lru_cache(maxsize=512)
def _with_epilogue(
    graph: Graph, reduction: Group, consumer: Group, inlined: frozenset[str]
) -> Group:
    """Gives the reduction's group with `consumer` as its epilogue, rewritten over the same axes."""
    stage, last = reduction.stage, consumer.stage
    (read,) = (read for read in consumer.reads if read.tensor == stage.name)
    used = [index.variable or "" for index in read.indices]
    if (
        last.reducer
        or last.dependences
        or sorted(used) != sorted(last.extents)
        or tuple(last.lengths[axis] for axis in used) != graph.sized_shapes[stage.name]
        or last.region
    ):
        raise ScheduleError(
            f"{last.name}: an epilogue must use each element of {stage.name} exactly once, "
            f"without reducing; use root"
        )
    renamed = {own: Index.of(axis.name) for own, axis in zip(used, stage.axes, strict=True)}
    epilogue = build_formula(graph, stage, substitute(last.body, renamed), inlined)
    write = Read(last.name, tuple(renamed[axis.name] for axis in last.axes))
    return Group(stage, reduction.formula, write, epilogue)
