"""Constants that a rewrite has marked, to allow the code generator a faster instruction.

Each is an ordinary `Const` to everything that does not ask, so ignoring a mark is always right.
"""

from dataclasses import dataclass

from tensor_ir.expression import Const


@dataclass(frozen=True, slots=True)
class Divisor(Const):
    """A constant by which a kernel may divide with two multiplications, if that rounds the same."""


@dataclass(frozen=True, slots=True)
class Coefficient(Const):
    """A weight in a rewrite's own arithmetic, whose product may be fused into the sum that takes it.

    The user's program has no such product, so nothing else can depend on its rounded value.
    """
