"""Recognises the recurrences whose steps can be composed before their state is known.

Any run of such steps turns a state `s` into `gain * s + local`, or into `maximum(s, local)` or the like.
`parallel_scan` finds the gains and local results of many runs at once.
"""

from collections.abc import Callable
from typing import NamedTuple

from tensor_ir.expression import Call, Const, Expr, Read, call, reads
from tilewright_runtime.tensors import INTEGERS


class Linear(NamedTuple):
    """How the steps of one recurrence compose."""

    # The part of a step that is a multiple of the earlier element, or None if the gain is always 1.
    scaled: Expr | None
    combine: Callable[[Expr, Expr, Expr], Expr]  # from a state, a gain and a local result
    start: float  # the state from which a local result is computed
    is_exact: bool  # whether the results keep their bits


class _NotLinearError(Exception):
    pass


def linear_form(body: Expr, earlier: Read, dtype: str) -> Linear | None:
    """Says how the steps of `body`, which reads its own stage as `earlier`, compose; None if they do not."""
    for extreme, combine in (("maximum", _greater), ("minimum", _lesser)):
        if _only_passes_through(body, earlier, {extreme, dtype}):
            return Linear(None, combine, earlier.fill, is_exact=True)
    splitter, is_exact = _Splitter(earlier, dtype), dtype in INTEGERS
    try:
        scaled = splitter.scaled(body)
    except _NotLinearError:
        return None
    if scaled == earlier:
        return Linear(None, _added, 0.0, is_exact)
    if is_exact:
        return Linear(scaled, _scaled, 0.0, is_exact)
    if not splitter.resets:
        return Linear(scaled, _scaled_unless_zero, 0.0, is_exact)
    # A gain of 0 could then mean a reset, which forgets a NaN, or a product, which keeps it.
    return None if splitter.scales else Linear(scaled, _added_unless_reset, 0.0, is_exact)


def _greater(state: Expr, gain: Expr, local: Expr) -> Expr:
    return call("maximum", state, local)


def _lesser(state: Expr, gain: Expr, local: Expr) -> Expr:
    return call("minimum", state, local)


def _added(state: Expr, gain: Expr, local: Expr) -> Expr:
    return state + local


def _scaled(state: Expr, gain: Expr, local: Expr) -> Expr:
    return gain * state + local


def _scaled_unless_zero(state: Expr, gain: Expr, local: Expr) -> Expr:
    """A state of 0 stays 0 under any finite factors, even if their product overflows."""
    return call("where", call("eq", state, 0.0), local, gain * state + local)


def _added_unless_reset(state: Expr, gain: Expr, local: Expr) -> Expr:
    return call("where", call("eq", gain, 0.0), local, state + local)


def _only_passes_through(expr: Expr, earlier: Read, functions: set[str]) -> bool:
    """Says whether only these functions lie between an expression and its uses of `earlier`."""
    if not isinstance(expr, Call) or earlier not in reads(expr):
        return True
    parts = (_only_passes_through(part, earlier, functions) for part in expr.arguments)
    return expr.function in functions and all(parts)


class _Splitter:
    """Takes from a step its multiple of the earlier element, and notes how that comes about."""

    def __init__(self, earlier: Read, dtype: str) -> None:
        self._earlier, self._dtype = earlier, dtype
        self.scales = False  # whether the multiple can be other than 0 and 1
        self.resets = False  # whether a `where` can discard the earlier element

    def scaled(self, expr: Expr) -> Expr | None:
        """Gives an expression without its terms that are free of the earlier element; None if all are."""
        if not isinstance(expr, Call):
            return expr if expr == self._earlier else None
        parts = [self.scaled(argument) for argument in expr.arguments]
        if not any(parts):
            return None
        first, last = expr.arguments[0], expr.arguments[-1]
        match expr.function, parts:
            case self._dtype, [part]:  # a cast that changes nothing
                return part
            case ("add" | "sub", [part, None]) | ("add", [None, part]):
                return part
            case "where", [None, *branches]:
                self.resets |= not all(branches)
                zero = Call(self._dtype, (Const(0.0),))
                return call("where", first, *(branch or zero for branch in branches))
        self.scales = True
        match expr.function, parts:
            case ("neg", [part]) | ("sub", [None, part]) if part:
                return -part
            case "add" | "sub", [one, other] if one and other:
                return call(expr.function, one, other)
            case "mul" | "div", [part, None] if part:
                return call(expr.function, part, last)
            case "mul", [None, part] if part:
                return first * part
        raise _NotLinearError
