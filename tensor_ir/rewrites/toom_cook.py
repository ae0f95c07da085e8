"""The three linear maps of Winograd's minimal filtering, as expressions.

A tile of `size` inputs and a filter are each evaluated at `size` points, the last at infinity. The
products of those values then give `size - taps + 1` outputs.
"""

import functools
import math
from collections.abc import Sequence

from tensor_ir.constants import Coefficient
from tensor_ir.expression import Call, Expr

# The finite points, by the size of a tile.
# Pairs of opposite points share their even and odd parts. These round less than the usual 1 and 2.
_POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}
SIZES = tuple(_POINTS)


def of_inputs(values: Sequence[Expr]) -> list[Expr]:
    """Gives the transform of a tile of inputs: one value for each point."""
    points = _POINTS[len(values)]
    roots = [[other for other in points if other != point] for point in points] + [list(points)]
    return [_even_plus_odd(_polynomial(own), values) for own in roots]


def of_filter(size: int, taps: Sequence[Expr]) -> list[Expr]:
    """Gives the transform of a filter's taps: one value for each of `size` points."""
    values: list[Expr] = []
    for point in _POINTS[size]:
        scale = 1 / math.prod(point - other for other in _POINTS[size] if other != point)
        values.append(_scaled(scale, _even_plus_odd([point**n for n in range(len(taps))], taps)))
    return [*values, taps[-1]]


def of_products(count: int, products: Sequence[Expr]) -> list[Expr]:
    """Gives a tile's `count` outputs, from the product of the two transforms at each point."""
    outputs = []
    for power in range(count):
        weights = [point**power for point in _POINTS[len(products)]]
        weight_at_infinity = 1 if power == count - 1 else 0
        outputs.append(_weighted([*weights, weight_at_infinity], products))
    return outputs


def _polynomial(roots: Sequence[float]) -> list[float]:
    """Gives the coefficients of the polynomial with these roots, the lowest power first."""
    weights = [1.0]
    for root in roots:
        weights = [a - root * b for a, b in zip([0, *weights], [*weights, 0], strict=True)]
    return weights


def _even_plus_odd(weights: Sequence[float], values: Sequence[Expr]) -> Expr:
    """Gives a weighted sum of the values, as that of the even terms plus that of the odd terms.

    Each part is scaled last, so that opposite points differ only in their last step.
    """
    leads, parts = [], []
    for first in (0, 1):
        if lead := next((weight for weight in weights[first::2][::-1] if weight), 0):
            leads.append(lead)
            parts.append(_weighted([w / lead for w in weights[first::2]], values[first::2]))
    return _weighted(leads, parts)


def _weighted(weights: Sequence[float], values: Sequence[Expr]) -> Expr:
    """Gives a weighted sum of the values. Those with weights of one size are added, and then scaled."""
    alike: dict[float, list[tuple[float, Expr]]] = {}
    for weight, value in zip(weights, values, strict=False):
        if weight:
            alike.setdefault(abs(weight), []).append((weight, value))
    terms = [functools.reduce(_joined, alike[size]) for size in sorted(alike, key=lambda s: s != 1)]
    signed = [(math.copysign(1, weight), _scaled(abs(weight), value)) for weight, value in terms]
    return _scaled(*functools.reduce(_joined, sorted(signed, key=lambda term: -term[0])))


def _joined(first: tuple[float, Expr], second: tuple[float, Expr]) -> tuple[float, Expr]:
    """Adds two `(weight, value)` terms whose weights differ at most in sign, under the first weight."""
    return first[0], Call("add" if first[0] == second[0] else "sub", (first[1], second[1]))


def _scaled(factor: float, value: Expr) -> Expr:
    return value if factor == 1 else Call("mul", (Coefficient(float(factor)), value))
