"""Formulas: functions from one element of each operand to one element of the result.

With the language's functions from here and Python's operators, a formula is plain Python:

    lambda x: x * sigmoid(x)
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from tensor_ir.expression import CASTS, COMPARISONS, Call, Expr, IndexTest, Read, call, walk
from tensor_ir.index import Index

Formula: TypeAlias = Callable[..., Expr]


def function(name: str) -> Formula:
    """Gives the formula that applies one function of the language, or casts to one dtype."""
    return partial(call, name)


exp, log, sqrt, rsqrt = map(function, ("exp", "log", "sqrt", "rsqrt"))
tanh, erf, sigmoid, relu, floor = map(function, ("tanh", "erf", "sigmoid", "relu", "floor"))
maximum, minimum, where = map(function, ("maximum", "minimum", "where"))
less, both = function("lt"), function("and")


def is_below(index: Index, bound: Index | int) -> Expr:
    return IndexTest("lt", index - bound)


def is_at_most(index: Index, bound: Index | int) -> Expr:
    return IndexTest("le", index - bound)


def square(x: Expr) -> Expr:
    return x**2


def reciprocal(x: Expr) -> Expr:
    return 1 / x


def ceil(x: Expr) -> Expr:
    return -floor(-x)


def round_to_even(x: Expr) -> Expr:
    """Rounds to the nearest whole number, and to the even one where two are equally near."""
    below = floor(x)
    is_odd = call("ne", floor(below / 2) * 2, below)
    goes_up = call("or", less(0.5, x - below), both(call("eq", x - below, 0.5), is_odd))
    return where(goes_up, below + 1, below)


def sign(x: Expr) -> Expr:
    return where(less(0, x), 1, where(less(x, 0), -1, x))


def keep_triangle(x: Expr, row: Index, column: Index, is_upper: bool) -> Expr:
    """Gives `x` on and above the diagonal, or on and below it, and zero elsewhere."""
    return where(is_at_most(row, column) if is_upper else is_at_most(column, row), x, 0)


def select(mask: Expr, chosen: Expr, otherwise: Expr | float) -> Expr:
    """Gives `chosen` where the mask is not zero. A mask of booleans arrives as int8."""
    return where(call("ne", mask, 0), chosen, otherwise)


def mask_scores(scores: Expr, mask: Expr) -> Expr:
    """Hides the scores of attention where the mask is zero."""
    return select(mask, scores, -math.inf)


def mask_later_keys(score: Expr, query: Index, key: Index, lead: int = 0) -> Expr:
    """Hides the score of attention if its key is more than `lead` places after its query."""
    return where(is_at_most(key, query + lead), score, -math.inf)


def _placeholders(count: int) -> tuple[Read, ...]:
    return tuple(Read(str(number), ()) for number in range(count))


def operand_uses(formula: Formula, count: int) -> list[int]:
    """Gives the number of the operand at each read, from left to right: [0, 1, 0] for `a * b + a`."""
    nodes = walk(formula(*_placeholders(count)))
    return [int(node.tensor) for node in nodes if isinstance(node, Read)]


def casts_of(formula: Formula, count: int) -> list[str]:
    """Gives the dtypes that a formula casts to."""
    nodes = walk(formula(*_placeholders(count)))
    return [node.function for node in nodes if isinstance(node, Call) and node.function in CASTS]


def operation_count(formula: Formula, count: int) -> int:
    """Counts a formula's functions and `+ - * /`, as a rough measure of its work. It is at least 1."""
    calls = (node for node in walk(formula(*_placeholders(count))) if isinstance(node, Call))
    return max(1, sum(node.function not in ("neg", "pow", *COMPARISONS) for node in calls))
