"""Slides a window along a whole image as one line (implicit GEMM), so that short rows fill vectors.

    Y[y:7,x:7] = sum over r:3, s:3 of P[y+r,x+s] * W[r,s]   becomes, as the rows of P are 9 long,

    Y.flat[p:61] = sum over r, s of P[r + (p+s) // 9, (p+s) % 9] * W[r,s]
    Y[y,x] = Y.flat[9*y + x]

That read is contiguous in `p`. The results between the rows are computed, and never used.
"""

from collections.abc import Set
from dataclasses import replace

from tensor_ir.expression import Axis, Expr, Read, indices_of, map_reads, substitute
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.index import Index
from tensor_ir.rounding import round_up

_LANES = 16  # of the widest vectors; an axis that fills those fills narrower ones too
_LEAST_GAIN = 1.25  # the factor by which the line must fill them better than any other axis does


def flatten_pixels(graph: Graph, chosen: Set[str]) -> Graph:
    """Rewrites each chosen reduction whose last two axes slide over an image with a stride of 1."""
    return graph.with_replaced_stages(chosen, lambda stage: _flattened(graph, stage))


def _flattened(graph: Graph, stage: FlatStage) -> list[FlatStage] | None:
    """Gives the flat reduction and the stage that picks its results, or None if that cannot pay."""
    if not stage.reducer or len(stage.axes) < 2:
        return None
    *outer, row, column = stage.axes
    sides = {row.name, column.name}
    # The last two axes may appear only in one read, where they walk its last two dimensions.
    users = {n for n in stage.nodes if any(sides & set(i.variables()) for i in indices_of(n))}
    image = users.pop() if len(users) == 1 else None
    if not isinstance(image, Read) or image.border or len(image.indices) < 2:
        return None
    *leading, down, across = image.indices
    moves = image.slopes.get(row.name), image.slopes.get(column.name)
    if moves != (((len(leading), 1),), ((len(leading) + 1, 1),)):
        return None
    pitch = graph.shapes[image.tensor][-1]
    pixel = Axis(f"{row.name}_{column.name}", (row.extent - 1) * pitch + column.extent)
    useful_share = row.extent * column.extent / _in_whole_vectors(pixel.extent)
    # Without the rewrite, vectors would run along a row or along the filters.
    for axis in (column, *(axis for axis in outer if axis.name not in image.variables())):
        if useful_share < _LEAST_GAIN * axis.extent / _in_whole_vectors(axis.extent):
            return None
    along = across - Index.of(column.name) + Index.of(pixel.name)
    moved = Read(
        image.tensor, (*leading, down - Index.of(row.name) + along // pitch, along % pitch)
    )

    def flat_read(read: Read) -> Expr:
        return moved if read == image else read

    flat = replace(
        stage,
        name=f"{stage.name}.flat",
        axes=(*outer, pixel),
        body=map_reads(stage.body, flat_read),
    )
    place = Index.of(row.name, pitch) + Index.of(column.name)
    return [flat, FlatStage(stage.name, stage.axes, substitute(flat.write, {pixel.name: place}))]


def _in_whole_vectors(count: int) -> int:
    return round_up(count, _LANES)
