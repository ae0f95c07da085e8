"""Splits an axis that is under `//` or `%` in two, which makes grouped reads affine.

Y[f:8] = X[f // 4] * W[f]   becomes   Y[f.hi:2, f.lo:4] = X[f.hi] * W[4*f.hi + f.lo]
"""

from collections.abc import Iterator, Set
from dataclasses import replace

from tensor_ir.expression import NIBBLE, Axis, Call, Expr, Read, indices_of, substitute, walk
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.index import Index, Wrapped
from tilewright_runtime.sizes import is_ranged


def split_axes(graph: Graph, chosen: Set[str]) -> Graph:
    """Splits the chosen stages' axes wherever the divisor divides the extent. Readers follow suit."""
    for name in [name for name in graph.stage if name in chosen]:
        while found := _divided_axis(graph, graph.stage[name]):
            graph = _split(graph, graph.stage[name], *found)
    return graph


def _divided_axis(graph: Graph, stage: FlatStage) -> tuple[str, int] | None:
    """Finds an axis of the stage to split, and its divisor.

    If some read of the stage has a border, the stage keeps its shape, so only reduced axes split.
    """
    bordered = any(r.border and r.tensor == stage.name for s in graph.stages for r in s.reads)
    indices = (index for node in _outside_nibbles(stage.body) for index in indices_of(node))
    for atom in (atom for index in indices for atom, _ in index.terms):
        if not isinstance(atom, Wrapped) or atom.op not in ("div", "mod"):
            continue
        axis = Index(atom.inner.terms).variable  # with any offset
        if axis is None or (bordered and any(axis == own.name for own in stage.axes)):
            continue
        if (
            is_ranged([stage.lengths[axis], atom.by])
            or stage.region
            or stage.name in dict(graph.updates)
        ):
            continue
        if stage.extents[axis] % atom.by == 0 and stage.extents[axis] > atom.by:
            return axis, atom.by
    return None


def _outside_nibbles(expr: Expr) -> Iterator[Expr]:
    """Walks an expression, but not the arguments of `nibble`. `pack_nibbles` needs their axis whole."""
    nibbles = (node for node in walk(expr) if isinstance(node, Call) and node.function == NIBBLE)
    inside = {id(node) for call in nibbles for node in walk(call)}
    return (node for node in walk(expr) if id(node) not in inside)


def _split(graph: Graph, stage: FlatStage, name: str, by: int) -> Graph:
    """Gives the graph with the axis `name` of a stage split into `.hi`, and `.lo` of extent `by`."""
    high, low = Axis(f"{name}.hi", stage.extents[name] // by), Axis(f"{name}.lo", by)

    def split_in(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(
            new for axis in axes for new in ((high, low) if axis.name == name else (axis,))
        )

    def reshaped(read: Read) -> Expr:
        if read.tensor != stage.name:
            return read
        indices: list[Index] = []
        for axis, index in zip(stage.axes, read.indices, strict=True):
            indices += [index // by, index % by] if axis.name == name else [index]
        return replace(read, indices=tuple(indices))

    body = substitute(stage.body, {name: Index.of(high.name, by) + Index.of(low.name)})
    split = replace(stage, axes=split_in(stage.axes), reduced=split_in(stage.reduced), body=body)
    stages = tuple(split if other is stage else other for other in graph.stages)
    return replace(graph, stages=stages).with_reads(reshaped)
