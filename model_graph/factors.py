"""The factors of a product node, which may be integers with zero points."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from model_graph.nodes import GroupScope, UnsupportedError, Value
from tensor_ir.ops.operands import Operand, broadcast
from tensor_ir.ops.quantization import centred
from tilewright_runtime.tensors import INTEGERS

# For each factor, what is subtracted from it or None. A product of floats has none at all.
ZeroPoints: TypeAlias = Sequence[Value | None]


class Factors(NamedTuple):
    """Factors are the values that a product multiplies, each with a zero point that broadcasts to it."""

    values: Sequence[Value]
    zero_points: ZeroPoints
    dtype: str | None  # of the product, unless that follows from its floats

    @staticmethod
    def of(values: Sequence[Value], zero_points: ZeroPoints) -> Factors:
        for value, zero in zip(values, zero_points, strict=False):
            sizes = zip(zero.shape[::-1], value.shape[::-1], strict=False) if zero else ()
            if (zero and len(zero.shape) > len(value.shape)) or any(
                n not in (1, m) for n, m in sizes
            ):
                raise UnsupportedError("its zero points do not broadcast to their tensor")
        is_of_integers = bool(zero_points) and all(value.dtype in INTEGERS for value in values)
        return Factors(
            values, zero_points or [None] * len(values), "int32" if is_of_integers else None
        )

    @property
    def read(self) -> list[Value]:
        """All that the product reads, with the factors first."""
        return [*self.values, *filter(None, self.zero_points)]

    def operands(self, scope: GroupScope) -> list[Operand]:
        """Gives each factor less its zero point."""

        def stretched(zero: Value, shape: tuple[int, ...]) -> Operand:
            own = scope.operand(zero)
            return Operand(shape, lambda at, _=None: own.read(broadcast(at, shape, zero.shape)))

        pairs = zip(self.values, self.zero_points, strict=True)
        return [
            centred(scope.operand(x), stretched(zero, x.shape) if zero else None)
            for x, zero in pairs
        ]
