"""Turns the symbols in Dynamo's shapes into dims, whose ranges grow with the calls that are seen.

Symbols that have been equal in every call share a dim. So the caches of thirty layers, each with a
symbol of its own, have one length.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
from torch.utils._sympy import functions

from tensor_ir.errors import VariableSizeError
from tilewright_runtime.sizes import MOST_DIMS, Dim, Point, least
from tilewright_runtime.sizing import Sizing

# A range ends at a power of two that is at least twice the size that was seen. A small size gets
# more room than that: this factor for one dim, two, three or more, as long as it stays this small.
_HEADROOMS, _SMALL_SIZE = (64, 16, 8, 4), 512
_TINY_SIZE = 4  # any below this gets the same room
_ANY_STRIDE = 2**48


class Symbol(NamedTuple):
    """A symbol is one of Dynamo's, with the place among a graph's arguments that tells its value."""

    symbol: Any  # SymPy's
    least: int
    most: float  # as far as Dynamo's guards allow, which may be infinite
    place: int
    dimension: int | None = None  # of that argument, unless it is a number itself
    is_stride: bool = False  # of that dimension; no kernel ever depends on one

    def value_in(self, arguments: Sequence[Any]) -> int:
        value = arguments[self.place]
        if self.dimension is not None:
            value = value.stride(self.dimension) if self.is_stride else value.shape[self.dimension]
        return int(value)


class Ranges(NamedTuple):
    """Ranges are the dim that stands for each symbol of a graph. A graph with fixed shapes has none."""

    dims: tuple[tuple[Symbol, Dim], ...] = ()

    @property
    def sizing(self) -> Sizing:
        """The dims that kernels may depend on."""
        return Sizing(tuple(dict.fromkeys(dim for own, dim in self.dims if not own.is_stride)))

    def point(self, arguments: Sequence[Any]) -> Point | None:
        """Gives each dim's value in a call, or None if these ranges do not cover that call."""
        point: dict[str, int] = {}
        for symbol, (name, first, last) in self.dims:
            value = symbol.value_in(arguments)
            if point.setdefault(name, value) != value or not first <= value <= last:
                return None
        return point

    def grown(self, symbols: Sequence[Symbol], arguments: Sequence[Any]) -> "Ranges":
        """Gives ranges that cover a call and all that these do, or raises VariableSizeError."""
        earlier, groups = dict(self.dims), dict[object, list[Symbol]]()
        for symbol in symbols:
            kind = symbol if symbol.is_stride else (earlier.get(symbol), symbol.value_in(arguments))
            groups.setdefault(kind, []).append(symbol)
        count = sum(not members[0].is_stride for members in groups.values())
        dims: list[tuple[Symbol, Dim]] = []
        for number, members in enumerate(groups.values()):
            value, before = members[0].value_in(arguments), earlier.get(members[0])
            last = _ANY_STRIDE if members[0].is_stride else _capacity(value, count)
            if before and value <= before.most:
                last = before.most
            first = max(member.least for member in members)
            dim = Dim(f"n{number}", first, int(min(last, *(member.most for member in members))))
            dims += [(member, dim) for member in members]
        if count > MOST_DIMS or Ranges(tuple(dims)).point(arguments) is None:
            raise VariableSizeError(f"a size is negative, or more than {MOST_DIMS} of them vary")
        return Ranges(tuple(dims))

    def converter(self) -> Callable[[Any], int]:
        """Gives the function from SymPy's formulas to sizes, which may raise VariableSizeError."""
        return functools.cache(functools.partial(_size, {s.symbol: d.size for s, d in self.dims}))


def _capacity(size: int, dim_count: int) -> int:
    headroom = _HEADROOMS[min(dim_count, len(_HEADROOMS)) - 1]
    return 1 << (max(2 * size, min(headroom * max(size, _TINY_SIZE), _SMALL_SIZE)) - 1).bit_length()


_OPERATIONS: dict[Any, Callable[..., int]] = {
    sympy.Add: lambda *terms: sum(terms),
    sympy.Mul: lambda *factors: math.prod(factors),
    sympy.Pow: lambda base, exponent: math.prod([base] * exponent),
    functions.FloorDiv: operator.floordiv,
    functions.CleanDiv: operator.floordiv,
    functions.Mod: operator.mod,
    functions.PythonMod: operator.mod,
    functions.Max: lambda *sizes: functools.reduce(lambda a, b: a if _covers(a, b) else b, sizes),
    functions.Min: lambda *sizes: functools.reduce(lambda a, b: b if _covers(a, b) else a, sizes),
}


def _covers(size: int, other: int) -> bool:
    """Says whether a size is never below another, or else never above. It raises if neither holds."""
    return least(size - other) >= 0 or size > other


def _size(sizes: Mapping[Any, int], formula: Any) -> int:
    if formula.is_Integer or formula in sizes:
        return int(formula) if formula.is_Integer else sizes[formula]
    if formula.func not in _OPERATIONS or (formula.is_Pow and not formula.exp.is_positive):
        raise VariableSizeError(f"no range stands for {formula}")
    return _OPERATIONS[formula.func](*(_size(sizes, part) for part in formula.args))
