"""Loads the elements that a gather picks, in wide accesses where it picks whole rows.

A thread that holds four neighbouring `j` of `E[ids[i], j]` loads `ids[i]` once, and then 16 bytes of
that row. `tensor_ir.gathers` says how a gather is written, and why its offset is always safe.
"""

import math

from codegen.cuda.memory import ThreadMemory
from codegen.ir import Value
from codegen.lowering.evaluator import Point
from tensor_ir.expression import DISPLACED, Const, Read
from tensor_ir.plan.formula import Apply, Formula


def load_displaced(
    memory: ThreadMemory, formula: Formula, table: Read, point: Point, offset: Value
) -> Value:
    """Gives the stored element that lies `offset` after a read's own, or 0 where that is not readable."""
    b, access = memory.b, memory.access(table)
    width = _width(memory, formula, table)
    lane = point[access.counter] % width if width > 1 else 0
    first = point | {access.counter: point[access.counter] - lane} if lane else point
    address = memory.address(access.buffer, access.address, first)
    address = address._replace(base=b.op("add", address.base, offset))
    loaded = b.load(address, width, memory.readable(table, first))
    return b.shuffle([loaded], [lane]) if width > 1 else loaded


def _width(memory: ThreadMemory, formula: Formula, table: Read) -> int:
    """Gives how many elements move at once: they must share their offset, and stay aligned under it."""
    access = memory.access(table)
    if access.width == 1 or access.repeats > 1:
        return 1
    held = memory.plan.tiles[memory.nest.name].held
    (along,) = (digit.axis for digit in held if digit.counter == access.counter)
    offsets = [
        step.arguments[1]
        for step in formula.steps
        if isinstance(step, Apply)
        and step.function == DISPLACED
        and formula.steps[step.arguments[0]] == table
    ]
    if any(along in formula.axes[offset] for offset in offsets):
        return 1
    return math.gcd(access.width, *(_known_factor(formula, offset) for offset in offsets))


def _known_factor(formula: Formula, number: int) -> int:
    """Gives a number that divides every value of an offset's step, which is a sum of strided positions."""
    match formula.steps[number]:
        case Apply("add", terms):
            return math.gcd(*(_known_factor(formula, term) for term in terms))
        case Apply("mul", factors):
            return math.prod(_known_factor(formula, factor) for factor in factors)
        case Apply("int64", (argument,)) if isinstance(stride := formula.steps[argument], Const):
            return int(stride.value)
    return 1
