"""Operators that take indices from data, or give them: gathers, argmax and argmin."""

from tensor_ir.errors import WorkloadError
from tensor_ir.expression import Const, DataIndex, Expr, Gather, Read
from tensor_ir.index import Index
from tensor_ir.ops.contractions import reduction
from tensor_ir.ops.operands import At, Operand, Scope


def gather(scope: Scope, table: Operand, indices: Operand, axis: int, at: At) -> Expr:
    """Builds ONNX's Gather, in which the dimensions of `indices` take the place of `axis`.

    With an `axis` of 0 that is `table[indices[i], j]`. A negative index counts from the end.

    The table must be read as a plain element of an input, with `axis` as one whole dimension of it.
    Otherwise this raises WorkloadError, or `Workload.from_stages` does.
    """
    axis %= len(table.shape)
    extent, end = table.shape[axis], axis + len(indices.shape)
    index = indices.read(at[axis:end])
    if isinstance(index, Const):
        if not (float(index.value).is_integer() and -extent <= index.value < extent):
            raise WorkloadError(f"the index {index.value:g} is out of range for a size of {extent}")
        return table.read([*at[:axis], Index((), int(index.value) % extent), *at[end:]])
    # The table may be a view, so an axis stands in for the index to show where that ends up.
    (stand_in,), (place,) = scope.bind([extent])
    element = table.read([*at[:axis], place, *at[end:]])
    if isinstance(element, Read) and not element.border:
        moved = [d for d, i in enumerate(element.indices) if stand_in.name in i.variables()]
        if len(moved) == 1 and element.indices[moved[0]].variable == stand_in.name:
            first_row = tuple(Index() if d in moved else i for d, i in enumerate(element.indices))
            taken = DataIndex(moved[0], extent, index)
            return Gather(Read(element.tensor, first_row), (taken,)).as_call()
    raise WorkloadError(
        "only a stored tensor can be indexed by a tensor's values, along one of its own dimensions"
    )


def argmax(scope: Scope, x: Operand, axis: int, kept_at: At) -> Expr:
    """Builds the int64 place of the first maximum along `axis`, or of the first NaN.

    `kept_at` is the place in all the other dimensions.
    """
    return reduction(scope, "argmax", x, [axis % len(x.shape)], kept_at)


def argmin(scope: Scope, x: Operand, axis: int, kept_at: At) -> Expr:
    """Builds the place of the first minimum, as `argmax` does for the maximum."""
    return reduction(scope, "argmin", x, [axis % len(x.shape)], kept_at)
