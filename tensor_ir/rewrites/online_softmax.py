"""Takes sums weighted by `exp(x - max x)` a block at a time, in one pass: online softmax.

Each block is weighted against its own maximum. A recurrence over the blocks carries the maximum so
far and every sum in the columns of one tensor, and rescales them whenever the maximum grows:

    top[i] = max over j of x               top.local[i,b] = max over j in block b of x
    total[i] = sum over j of e             top.weight[i,b,j] = exp(x - top.local[i,b])
    O[i,d] = sum over j of e * V[j,d]      total.local[i,b], O.local[i,b,d] = the block's sums
    with e = exp(x - top[i])               top.state[i,b,column] = those, merged with block b-1

So no whole row of x is ever needed, and the block sums are still plain register-tiled products.
"""

import functools
import math
from collections.abc import Iterator, Set
from dataclasses import replace
from typing import NamedTuple

from tensor_ir.dtypes import is_integer
from tensor_ir.expression import (
    Axis,
    Call,
    Const,
    Expr,
    IndexTest,
    Read,
    map_reads,
    read_at,
    reads,
    substitute,
    variables,
)
from tensor_ir.graph import FlatStage, Graph
from tensor_ir.index import Index

LEAST_BLOCK, LARGEST_BLOCK = 32, 512  # elements of a row
# Definitions are followed only while fewer stages than this depend on the maximum, since each one
# that is written out can multiply the size of the expression.
_MAX_DEPENDENT_STAGES = 24


class _Sum(NamedTuple):
    """A stage that has the form `outside * sum over j of exp(x - max x) * inside`."""

    stage: FlatStage
    rows: tuple[Index, ...]  # the axes of the stage that index the maximum
    inside: list[Expr]  # factors over the maximum's axes, with `extra` renamed to "column"
    outside: list[tuple[str, Expr]]  # factors that do not vary with j, each after "mul" or "div"
    extra: Axis | None  # an axis of the stage that the maximum lacks, like attention's d


def online_softmax(graph: Graph, chosen: Set[str], largest_block: int) -> Graph:
    """Rewrites each chosen stage that is the maximum of a softmax, and the sums that it weights.

    The block is the largest, up to `largest_block`, that cuts the row into two or more equal parts.
    One of the sums must have an axis that the maximum lacks, so a plain softmax is left alone.
    """
    if not graph.may_round:
        return graph
    sizes = range(largest_block, LEAST_BLOCK - 1, -1)
    for name in [name for name in graph.stage if name in chosen]:
        top = graph.stage.get(name)  # an earlier round may have dropped it
        if not top or top.reducer != "max" or len(top.reduced) != 1:
            continue
        if is_integer(top.body, graph.dtypes):
            continue
        length = top.reduced[0].extent
        block = next((size for size in sizes if length % size == 0 and length > size), None)
        sums = list(_weighted_sums(graph, top))
        if block and any(found.extra for found in sums):
            graph = _rewritten(graph, top, sorted(sums, key=lambda found: not found.extra), block)
    return graph


def _weighted_sums(graph: Graph, top: FlatStage) -> Iterator[_Sum]:
    """Finds the sums that are weighted by `exp(x - top)`, where `top` is the maximum of x."""
    dependents = {top.name}
    for stage in graph.stages:
        if any(read.tensor in dependents for read in stage.reads):
            dependents.add(stage.name)

    def expanded(read: Read) -> Expr:
        """Writes out a read of an element-wise stage that depends on the maximum."""
        if read.tensor not in dependents or read.border or len(dependents) >= _MAX_DEPENDENT_STAGES:
            return read
        source = graph.stage[read.tensor]
        if source.reducer or source.dependences:
            return read
        at = dict(zip(source.extents, read.indices, strict=True))
        return map_reads(substitute(source.body, at), expanded)

    for stage in graph.stages:
        is_alike = [axis.extent for axis in stage.reduced] == [top.reduced[0].extent]
        if stage.reducer == "sum" and is_alike and stage.name in dependents:
            found = _match(top, stage, _factors(map_reads(stage.body, expanded), "mul"), dependents)
            if found:
                yield found


def _factors(expr: Expr, how: str) -> list[tuple[str, Expr]]:
    """Splits a product or quotient into its factors, each with "mul" or "div" for how it enters."""
    if isinstance(expr, Call) and expr.function in ("mul", "div") and how == "mul":
        return _factors(expr.arguments[0], "mul") + _factors(expr.arguments[1], expr.function)
    return [(how, expr)]


def _match(
    top: FlatStage, stage: FlatStage, factors: list[tuple[str, Expr]], dependents: set[str]
) -> _Sum | None:
    """Takes a sum's factors apart, or gives None unless just one is a weight `exp(x - top)`.

    No other factor that varies along the sum may read any of `dependents`, the tensors that depend
    on the maximum, since a block is summed before that is known.
    """
    along = stage.reduced[0].name
    varying = [factor for factor in factors if along in variables(factor[1])]
    weights = [
        factor for factor in varying if any(read.tensor in dependents for read in reads(factor[1]))
    ]
    match weights:
        case [("mul", Call("exp", (Call("sub", (score, Read(top.name, rows, None))),)))]:
            names = [index.variable or "" for index in rows]
        case _:
            return None
    others = [axis for axis in stage.axes if axis.name not in names]
    if [stage.extents.get(name) for name in names] != list(top.shape) or len(others) > 1:
        return None
    if len(names) + len(others) != len(stage.axes):
        return None
    renamed = {old: Index.of(new) for old, new in zip([*names, along], top.extents, strict=True)}
    renamed |= {axis.name: Index.of("column") for axis in others}
    if substitute(score, renamed) != top.body:
        return None
    inside = [
        substitute(factor if how == "mul" else Call("div", (Const(1.0), factor)), renamed)
        for how, factor in varying
        if (how, factor) not in weights
    ]
    outside = [factor for factor in factors if factor not in varying]
    return _Sum(stage, rows, inside, outside, others[0] if others else None)


def _rewritten(graph: Graph, top: FlatStage, sums: list[_Sum], size: int) -> Graph:
    """Gives the graph with `top` and its weighted sums computed in blocks of `size` elements."""
    along = top.reduced[0]
    block, within = Axis("block", along.extent // size), replace(along, extent=size)
    in_block = {along.name: Index.of(block.name, size) + Index.of(along.name)}
    blocks, score = (*top.axes, block), substitute(top.body, in_block)
    local = FlatStage(f"{top.name}.local", blocks, score, "max", (within,))
    local_top = read_at(local.name, blocks)
    weight = FlatStage(f"{top.name}.weight", (*blocks, within), _exp_of_gap(score, local_top))
    added = [local, weight]

    # Each sum takes one column of the state, or one for each value of its extra axis.
    column, starts, width = Index.of("column"), [], 0
    contributions: list[Expr] = []
    for found in sums:
        extra = (Axis("column", found.extra.extent),) if found.extra else ()
        terms = [
            read_at(weight.name, weight.axes),
            *(substitute(f, in_block) for f in found.inside),
        ]
        added.append(
            FlatStage(
                f"{found.stage.name}.local", blocks + extra, _joined("mul", terms), "sum", (within,)
            )
        )
        part = read_at(added[-1].name, blocks)
        if extra:
            contributions.append(Read(part.tensor, (*part.indices, column - width), "pad"))
        else:
            contributions.append(Call("where", (IndexTest("eq", column - width), part, Const(0.0))))
        starts.append(width)
        width += math.prod(axis.extent for axis in extra)

    # The state's last column, at `width`, holds the maximum so far.
    state, before = f"{top.name}.state", (*local_top.indices[:-1], Index.of(block.name) - 1)
    old_top = Read(state, (*before, Index((), width)), "pad", -math.inf)
    new_top = Call("maximum", (old_top, local_top))
    kept = Call("mul", (Read(state, (*before, column), "pad"), _exp_of_gap(old_top, new_top)))
    fresh = Call("mul", (_joined("add", contributions), _exp_of_gap(local_top, new_top)))
    merged = Call("where", (IndexTest("eq", column - width), new_top, Call("add", (kept, fresh))))
    added.append(FlatStage(state, (*blocks, Axis("column", width + 1)), merged))

    def final(rows: tuple[Index, ...], at: Index) -> Read:
        return Read(state, (*rows, Index((), block.extent - 1), at))

    added.append(
        FlatStage(top.name, top.axes, final(read_at("", top.axes).indices, Index((), width)))
    )
    for found, start in zip(sums, starts, strict=True):
        maximum = final(found.rows, Index((), width))
        total = final(found.rows, (Index.of(found.extra.name) if found.extra else Index()) + start)
        # This adds zero, or the NaN that a row gives when all of it is masked.
        value: Expr = Call("add", (total, Call("sub", (maximum, maximum))))
        for how, factor in found.outside:
            value = Call(how, (value, factor))
        added.append(FlatStage(found.stage.name, found.stage.axes, value))
    return graph.with_stages(graph.stage | {stage.name: stage for stage in added})


def _exp_of_gap(value: Expr, maximum: Expr) -> Expr:
    """Gives `exp(value - maximum)`, but 0 and not NaN where both are -inf, as in a masked block."""
    finite = Call("where", (Call("eq", (maximum, Const(-math.inf))), Const(0.0), maximum))
    return Call("exp", (Call("sub", (value, finite)),))


def _joined(function: str, parts: list[Expr]) -> Expr:
    return functools.reduce(lambda left, right: Call(function, (left, right)), parts)
