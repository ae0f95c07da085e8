"""Operators that are built on `indexing.gather`: its two variants, and interpolation."""

from tensor_ir.expression import Expr, Gather, Reduce
from tensor_ir.index import Index
from tensor_ir.ops.formulas import select
from tensor_ir.ops.indexing import gather
from tensor_ir.ops.operands import At, Operand, Scope


def gather_elements(scope: Scope, table: Operand, indices: Operand, axis: int, at: At) -> Expr:
    """Builds `table[indices[i,j], j]` for an `axis` of 0, so each element has an index of its own."""
    return gather(scope, table, _one_element(indices, at), axis, [*at[:axis], *at[axis + 1 :]])


def gather_points(scope: Scope, table: Operand, points: Operand, batch_rank: int, at: At) -> Expr:
    """Builds ONNX's GatherND: `table[b, points[b,i,0], points[b,i,1], j]` for a `batch_rank` of 1.

    The last dimension of `points` lists the coordinates of each.
    """
    rank, coordinates = len(points.shape) - 1, points.shape[-1]
    others = [*at[:batch_rank], *[Index()] * (coordinates - 1), *at[rank:]]
    each = [
        gather(
            scope, table, _one_element(points, [*at[:rank], Index((), n)]), batch_rank + n, others
        )
        for n in range(coordinates)
    ]
    if coordinates == 1:
        return each[0]
    # All start from the same element of the table, and each moves along another dimension.
    gathers = list(filter(None, map(Gather.of, each)))
    return Gather(gathers[0].table, tuple(one.indices[0] for one in gathers)).as_call()


def interpolation(
    scope: Scope, x: Operand, places: Operand, weights: Operand, axis: int, at: At
) -> Expr:
    """Builds `sum[k](X[places[i,k], j] * weights[i,k])` for an `axis` of 0."""
    axes, (tap,) = scope.bind(places.shape[1:])
    pixel = gather(scope, x, places, axis, [*at[: axis + 1], tap, *at[axis + 1 :]])
    return Reduce("sum", axes, pixel * weights.read([at[axis], tap]))


def row_blend(scope: Scope, x: Operand, places: Operand, weights: Operand, at: At) -> Expr:
    """Builds `sum[k](X[b, places[b,i,k], j] * weights[b,i,k])`. A weight of zero hides even NaN."""
    (batch, point, column), (axes, (tap,)) = at, scope.bind(places.shape[2:])
    element = gather(scope, x, _one_element(places, [batch, point, tap]), 1, [batch, column])
    weight = weights.read([batch, point, tap])
    return Reduce("sum", axes, select(weight, element * weight, 0.0))


def _one_element(x: Operand, at: At) -> Operand:
    """Gives one element of an operand as an operand of rank 0."""

    def read(_: At, fill: float | None = None) -> Expr:
        return x.read(at)

    return Operand((), read)
