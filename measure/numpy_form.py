"""Runs a program in NumPy, one operation at a time, to give users a latency to compare with."""

import math
from collections.abc import Mapping

import numpy as np

from measure.reference.functions import EXTREMES, FIRST_PLACES, FUNCTIONS, cast, factors
from measure.reference.grids import (
    Array,
    Grid,
    contract,
    gather_on,
    index_on,
    points,
    read_on,
    whole,
)
from measure.reference.recurrence import dependences_of
from tensor_ir.expression import Call, Const, Expr, Gather, IndexTest, IndexValue, Read, variables
from tensor_ir.program import Program

MAX_TEMPORARY_POINTS = 1 << 27


def run_in_numpy(program: Program, inputs: Mapping[str, Array]) -> list[Array]:
    """Gives the program's outputs, computed in its own dtype. Sums of products go to BLAS.

    It raises MemoryError rather than make a huge temporary, and NotImplementedError for a
    recurrence.
    """
    if any(map(dependences_of, program.stages)):
        raise NotImplementedError("NumPy has no form for a recurrence in general")
    if max(math.prod(stage.shape) for stage in program.stages) > MAX_TEMPORARY_POINTS:
        raise MemoryError("the NumPy form holds every stage whole, and one is too large")
    tensors = {name: array.astype(program.dtype, copy=False) for name, array in inputs.items()}

    def value(expr: Expr, grid: Grid) -> Array:
        match expr:
            case Const(number):
                return np.array(number, program.dtype)
            case IndexValue(index):
                return index_on(index, grid).astype(program.dtype)
            case IndexTest(comparison, index):
                return np.asarray(FUNCTIONS[comparison](index_on(index, grid), 0))
            case Read(name):
                data = tensors[name]
                return read_on(
                    data, [range(n) for n in data.shape], data.shape, expr, grid, expr.fill
                )
            case Call() if gather := Gather.of(expr):
                places = [value(index.value, grid) for index in gather.indices]
                return gather_on(tensors[gather.table.tensor], gather, places, grid)
            case Call(function, arguments):
                return np.asarray(FUNCTIONS[function](*(value(a, grid) for a in arguments)))
        # What is left is a reduction.
        inner = {**grid, **whole(expr.axes)}
        is_sum = expr.kind in ("sum", "mean")
        parts = factors(expr.body) if is_sum else [expr.body]
        if max(points(inner, variables(part)) for part in parts) > MAX_TEMPORARY_POINTS:
            raise MemoryError("the NumPy form needs too large a temporary")
        operands = [value(part, inner) for part in parts]
        if not is_sum:
            terms = operands[0].reshape(operands[0].shape or [1] * len(inner))
            if expr.kind in FIRST_PLACES:
                return np.asarray(FIRST_PLACES[expr.kind](terms, axis=-1), program.dtype)
            return np.asarray(
                EXTREMES[expr.kind].reduce(terms, tuple(range(len(grid), len(inner))))
            )
        reduced, used = [axis.name for axis in expr.axes], variables(expr.body)
        repeats = points(inner, set(reduced) - set(used))  # from axes that the body does not use
        scale = repeats / (points(inner, reduced) if expr.kind == "mean" else 1)
        total = contract(operands, len(inner), len(grid))
        return total if scale == 1 else total * scale

    with np.errstate(all="ignore"):
        for stage in program.stages:
            tensors[stage.name] = np.broadcast_to(value(stage.body, whole(stage.axes)), stage.shape)
    return [
        np.asarray(cast(tensors[tensor.name], tensor.dtype), order="C")
        for tensor in program.outputs
    ]
