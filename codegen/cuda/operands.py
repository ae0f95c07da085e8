"""Gives a product on tensor cores the elements of its row operand that another left in registers."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from codegen.cuda.memory import ThreadMemory, Values
from codegen.ir import Literal, Type, Value
from codegen.lowering.evaluator import Point
from tensor_ir.index import Index
from tensor_ir.plan.gpu.handover import handed_read


class Handed(NamedTuple):
    """The elements of a row operand that a thread holds: a value for each of `memory.points`."""

    memory: ThreadMemory  # with the operand's own tile
    values: Values


def handed_values(memory: ThreadMemory, fill: float, masks: Sequence[Index] = ()) -> Handed | None:
    """Gives what was handed over to a nest, or None if both its operands are panels.

    An element is `fill` past the end of the reduction, and where any of `masks` is above 0.
    """
    read = handed_read(memory.nest, memory.plan.buffers)
    if read is None:
        return None
    b, axes = memory.b, [str(index) for index in read.indices]
    operand = memory.for_tile(memory.tile.as_row_operand(axes))
    kept, filled = memory.registers[read.tensor], Literal(Type("float32"), fill)
    values = [kept.get(operand.tile.held_offsets(axes, p), filled) for p in operand.points]
    reduced = [axis.name for axis in memory.plan.graph.stage[memory.nest.name].reduced]
    placed = [mask.substitute(operand.tile.positions) for mask in masks]

    def passes(mask: Index, point: Point) -> Value:
        return b.op("le", operand.integers.value(mask, point), 0)

    def masked() -> Values:
        tests = (
            b.all_of([operand.inside(reduced, p), *(passes(mask, p) for mask in placed)])
            for p in operand.points
        )
        pairs = zip(tests, values, strict=True)
        return [x if test is None else b.op("select", test, x, filled) for test, x in pairs]

    # Most chunks lie clear of every mask and edge, which their worst elements show at once.
    worst = [max(operand.points, key=functools.partial(_held_part, mask)) for mask in placed]
    clear = b.all_of([operand.inside(reduced, operand.points[-1]), *map(passes, placed, worst)])
    return Handed(operand, b.branch(clear, lambda: values, masked))


def _held_part(index: Index, point: Point) -> int:
    """Gives the part of an index that a point's counters contribute."""
    return sum(scale * point.get(str(atom), 0) for atom, scale in index.terms)
