"""Gathers: reads of an input, the *table*, at indices that come from data.

A graph restates a program's gather as a plain read of the table's first row, which is moved by an
offset in elements. With E of shape [1000, 64]:

    Y[i,j] = E[ids[i], j]   becomes   Y[i,j] = displaced(E[0,j], position(ids[i], 1000) * 64)
                                      Y.fault0 = max over i of (ids[i] < -1000 or 1000 <= ids[i])

`position` counts a negative index from the end, and clamps any other, so the read is safe wherever a
schedule computes it, even in padding or in idle lanes. The *fault* stage checks the indices that the
program itself uses, so whether a call fails does not depend on the schedule.

Rewrites never move an input's elements, so the offset stays right under all of them. The read that
is displaced must stay a read of the table, and so it is never packed.
"""

from collections.abc import Iterator

from tensor_ir.errors import WorkloadError
from tensor_ir.expression import (
    DISPLACED,
    POSITION,
    Call,
    Const,
    Expr,
    Gather,
    Read,
    float_number,
    size_of,
    walk,
)
from tensor_ir.program import Program


def gathers_in(program: Program) -> Iterator[Gather]:
    nodes = (node for stage in program.stages for node in walk(stage.body))
    return filter(None, map(Gather.of, nodes))


def require_inputs_as_tables(program: Program) -> None:
    """Raises WorkloadError if a gather reads a stage, whose layout would be the schedule's choice."""
    inputs = {tensor.name for tensor in program.inputs}
    for gather in gathers_in(program):
        if (name := gather.table.tensor) not in inputs:
            raise WorkloadError(
                f"{name} is a stage, and only an input can be indexed by a tensor's values; "
                f"compute {name} in a workload of its own"
            )


def displaced_read(table: Read, moves: list[tuple[Expr, int, int]]) -> Expr:
    """Gives a gather as a graph has it. Each move is an int64 index, an extent and a stride."""
    offset, *others = (
        Call("mul", (Call(POSITION, (index, float_number(extent))), _int64(stride)))
        for index, extent, stride in moves
    )
    for other in others:
        offset = Call("add", (offset, other))
    return Call(DISPLACED, (table, offset))


def is_out_of_range(position: Call) -> Expr:
    """Gives an int32 that is 1 where the index of a `position` lies outside its dimension, or else 0."""
    index, extent = position.arguments
    before = Call("lt", (index, _int64(-size_of(extent))))
    after = Call("le", (_int64(size_of(extent)), index))
    one, zero = (Call("int32", (Const(number),)) for number in (1.0, 0.0))
    return Call("where", (Call("or", (before, after)), one, zero))


def _int64(number: int) -> Expr:
    return Call("int64", (float_number(number),))
