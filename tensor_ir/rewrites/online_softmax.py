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
from collections.abc import Set
from dataclasses import replace

from tensor_ir.expression import (
    Axis,
    Call,
    Const,
    Expr,
    IndexTest,
    Read,
    read_at,
    substitute,
)
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.index import Index
from tensor_ir.rewrites.weighted_sums import WeightedSum, WeightedSums, is_row_maximum

LEAST_BLOCK, LARGEST_BLOCK = 32, 512  # elements of a row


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
        if not top or not is_row_maximum(graph, top):
            continue
        length = top.reduced[0].extent
        block = next((size for size in sizes if length % size == 0 and length > size), None)
        sums = [found for found in WeightedSums(graph, top) if found.is_unguarded]
        if block and any(found.extra for found in sums):
            graph = _rewritten(graph, top, sorted(sums, key=lambda found: not found.extra), block)
    return graph


def _rewritten(graph: Graph, top: FlatStage, sums: list[WeightedSum], size: int) -> Graph:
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
