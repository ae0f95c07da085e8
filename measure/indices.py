"""Finds the inputs whose values become indices, so that test cases can keep them in range."""

from collections.abc import Iterator

from tensor_ir.expression import Call, Expr, Gather, Read
from tensor_ir.gathers import gathers_in
from tensor_ir.program import Program
from tensor_ir.updates import room_conditions
from tilewright_runtime.sizes import dims_of
from tilewright_runtime.sizing import Sizing
from tilewright_runtime.tensors import INTEGER_RANGES


def index_ranges(program: Program) -> dict[str, tuple[int, int]]:
    """Gives the least and the greatest valid value of each integer input that an index is made of.

    Arithmetic on the way can still take an index out of range. A kernel then reads the nearest
    element, and so does the reference.
    """
    bodies = {stage.name: stage.body for stage in program.stages}
    ranges = {t.name: INTEGER_RANGES[t.dtype] for t in program.inputs if t.dtype in INTEGER_RANGES}
    found: dict[str, tuple[int, int]] = {}
    for taken in (taken for gather in gathers_in(program) for taken in gather.indices):
        pending, seen = [taken.value], set[str]()
        while pending:
            for name in set(_sources(pending.pop())) - seen:
                seen.add(name)
                if name in bodies:
                    pending.append(bodies[name])
                elif name in ranges:
                    least, most = found.get(name, ranges[name])
                    found[name] = max(least, -taken.extent), min(most, taken.extent - 1)
    for condition in room_conditions(program):  # a position keeps its region inside the tensor
        for dim in dims_of(*condition[:2]):
            first, last = found.get(dim.name, ranges[dim.name])
            sizing = Sizing((dim._replace(least=first, most=last),), (condition,))
            if len(dims_of(*condition[:2])) == 1 and (high := sizing.nearest({})):
                low = sizing.nearest({dim.name: first}) or high
                found[dim.name] = low[dim.name], high[dim.name]
    return found


def _sources(expr: Expr) -> Iterator[str]:
    """Names the tensors whose elements may become an expression's value, not those that choose it."""
    if isinstance(expr, Read):
        yield expr.tensor
    elif gather := Gather.of(expr):
        yield gather.table.tensor
    elif isinstance(expr, Call):
        for argument in expr.arguments[1:] if expr.function == "where" else expr.arguments:
            yield from _sources(argument)
