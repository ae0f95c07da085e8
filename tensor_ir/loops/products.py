"""Finds the matrix products in a statement, and writes them as tensor programs for the generator.

    C[i, j] += alpha * A[i, k] * A[j, k]      becomes

    P[i:m, j:n] = sum[k:d](x0[900 * i + k] * x1[900 * j + k])      and then      C[i, j] += alpha * P[i, j]

The kernel's sizes come with each call, and its inputs start at a tile's corner, so one kernel serves every
tile.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tensor_ir.loops.affine import Affine
from tensor_ir.loops.dependences import Dependence
from tensor_ir.loops.statements import Statement
from tensor_ir.loops.values import Apply, Element, Number, Value, counters_in, elements, is_float
from tensor_ir.workload import Workload

# A kernel is made for tiles up to one of these sizes on every side, so that few are ever needed.
TILE_LIMITS = (64, 512)
DIM_NAMES = ("m", "n", "d")

_MOST_ADDENDS = 4
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


class Axes(NamedTuple):
    """The three counters of a statement that a product runs over."""

    row: int
    column: int
    term: int


class Addend(NamedTuple):
    """An addend is one part of a statement's term: `core` times the `scales`, which no term changes."""

    core: Value
    scales: tuple[Value, ...]


def product_axes(statement: Statement) -> Iterator[Axes]:
    """Gives each choice of counters over which a statement is a sum of products."""
    subscripts = statement.target.subscripts
    if (
        statement.reduction
        and statement.reduction.kind == "add"
        and is_float(statement.target.dtype)
    ):
        # A counter's last axis tells rows from columns.
        axis_of = {c: axis for axis, subscript in enumerate(subscripts) for c in subscript.counters}
        kept = sorted(axis_of, key=lambda counter: (axis_of[counter], counter))
        summed = [counter for counter in range(statement.depth) if counter not in axis_of]
        for (row, column), term in itertools.product(itertools.combinations(kept, 2), summed):
            is_linear = all(x.slope(c) is not None for x in subscripts for c in (row, column))
            if is_linear and addends_of(statement, Axes(row, column, term)):
                yield Axes(row, column, term)


def leaves_tiles(statement: Statement, axes: Axes, pending: Sequence[Dependence]) -> bool:
    """Tells whether some tiles are likely to be no pure products, as on the diagonal of a triangle."""
    uses = [constraint.counters & set(axes) for constraint in statement.domain]
    is_triangular = any(axes.term in used and len(used) > 1 for used in uses)
    return is_triangular or any(d.source is d.sink is statement for d in pending)


@functools.lru_cache(maxsize=1024)
def addends_of(statement: Statement, axes: Axes) -> list[Addend]:
    """Gives a statement's term as addends that kernels can sum, or none if it is not of that form."""
    assert statement.reduction
    addends = []
    for part in _split(statement.reduction.term, ("add", "sub")):
        factors = list(_split(part, ("mul",)))
        varying = [factor for factor in factors if axes.term in counters_in(factor)]
        if not varying:
            return []
        core = functools.reduce(
            lambda left, right: Apply("mul", (left, right), left.dtype), varying
        )
        addends.append(Addend(core, tuple(f for f in factors if f not in varying)))
    is_fit = len(addends) <= _MOST_ADDENDS and all(_is_product(a.core, axes) for a in addends)
    return addends if is_fit else []


def _split(value: Value, functions: Sequence[str]) -> Iterator[Value]:
    """Takes a value apart into its addends, or into its factors."""
    match value:
        case Apply("convert", (operand,)) if is_float(operand.dtype):
            yield from _split(operand, functions)
        case Apply("neg", (operand,)) if "mul" in functions:
            yield from (Number(-1.0, value.dtype), *_split(operand, functions))
        case Apply("neg", (operand,)):
            yield from (Apply("neg", (part,), part.dtype) for part in _split(operand, functions))
        case Apply(function, (left, right)) if function in functions:
            yield from _split(left, functions)
            yield from _split(
                Apply("neg", (right,), right.dtype) if function == "sub" else right, functions
            )
        case _:
            yield value


def _is_product(core: Value, axes: Axes) -> bool:
    """Tells whether rows and columns each reuse what they read, and the language can write the core."""
    read = elements(core)
    uses = [counters_in(element) & set(axes) for element in read]
    return (
        {axes.row, axes.term} in uses
        and {axes.column, axes.term} in uses
        and not any({axes.row, axes.column} <= used for used in uses)
        and len({element.dtype for element in read}) == 1
        and is_float(read[0].dtype)
        and all(
            (x.slope(c) or 0) >= 0 and x.slope(c) is not None
            for e in read
            for x in e.subscripts
            for c in axes
        )
        and _text(core, lambda _: "x") is not None
    )


def _text(value: Value, name: Callable[[Element], str]) -> str | None:
    """Writes a value in the language of tensor programs, if it is plain arithmetic."""
    if isinstance(value, Element):
        return name(value)
    if isinstance(value, Number):
        return f"({float(value.value)!r})" if math.isfinite(value.value) else None
    if not isinstance(value, Apply) or not is_float(value.dtype):
        return None
    parts = [_text(operand, name) for operand in value.operands]
    if None in parts:
        return None
    if value.function in _INFIX:
        return f"({parts[0]} {_INFIX[value.function]} {parts[1]})"
    prefixes = {"neg": "-", "convert": "", "abs": "abs", "sqrt": "sqrt"}
    return f"({prefixes[value.function]}({parts[0]}))" if value.function in prefixes else None


def kernel_workload(
    core: Value, axes: Axes, offset: Callable[[Element], Affine], limit: int
) -> Workload:
    """Gives the tensor program of a core. Its inputs are `x0, x1, ...`, in the order of its elements."""
    read = elements(core)
    strides = {element: tuple(offset(element).slope(c) or 0 for c in axes) for element in read}

    def spelled(element: Element) -> str:
        terms = (
            f"{stride} * {axis}"
            for stride, axis in zip(strides[element], "ijk", strict=True)
            if stride
        )
        return f"x{read.index(element)}[{' + '.join(terms) or 0}]"

    return _workload(f"{_text(core, spelled)}", tuple(strides.values()), read[0].dtype, limit)


@functools.lru_cache(maxsize=64)
def _workload(core: str, strides: tuple[tuple[int, ...], ...], dtype: str, limit: int) -> Workload:
    """Each input is declared to end at its last element that is used, so the kernel reads no further."""
    lengths = (
        " + ".join(
            [*(f"{s} * ({dim} - 1)" for s, dim in zip(own, DIM_NAMES, strict=True) if s), "1"]
        )
        for own in strides
    )
    return Workload.parse(
        {
            "program": [f"P[i:m, j:n] = sum[k:d]({core})"],
            "inputs": {f"x{number}": [length] for number, length in enumerate(lengths)},
            "dims": {dim: [1, limit] for dim in DIM_NAMES},
            "dtype": dtype,
        }
    )
