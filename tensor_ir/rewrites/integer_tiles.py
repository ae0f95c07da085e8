"""Winograd's transforms for tiles of 4, in whole numbers, so that an integer convolution stays exact.

They are those of `toom_cook` with the filter's doubled, so each dimension doubles the result too.
"""

from collections.abc import Sequence

from tensor_ir.expression import Expr

SIZE = 4


def of_inputs(values: Sequence[Expr]) -> list[Expr]:
    a, b, c, d = values
    return [a - c, b + c, c - b, b - d]


def of_filter(taps: Sequence[Expr]) -> list[Expr]:
    a, b, c = taps
    return [a + a, a + c + b, a + c - b, c + c]


def of_products(products: Sequence[Expr]) -> list[Expr]:
    a, b, c, d = products
    return [a + b + c, b - c - d]
