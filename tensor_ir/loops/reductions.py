"""Recognizes statements that fold terms into their target, so that the terms may come in any order."""

from typing import NamedTuple

from tensor_ir.loops.values import (
    Apply,
    Element,
    Number,
    Value,
    common_dtype,
    elements,
    is_float,
    where,
)


class Reduction(NamedTuple):
    """A reduction does `target = combined(kind, target, term)`, and its term does not read the target."""

    kind: str  # "add", "mul", "max" or "min"
    term: Value  # of the target's dtype


def identity(kind: str, dtype: str) -> Number:
    """Gives the term that changes nothing."""
    if kind in ("add", "mul"):
        return Number(int(kind == "mul"), dtype)
    if is_float(dtype):
        return Number(float("-inf" if kind == "max" else "inf"), dtype)
    limit = 2 ** (int(dtype.removeprefix("int")) - 1)
    return Number(-limit if kind == "max" else limit - 1, dtype)


def combined(kind: str, total: Value, term: Value) -> Value:
    """Gives a total with one more term in it. As in Python's `max`, a term that is NaN is passed over."""
    if kind in ("add", "mul"):
        return Apply(kind, (total, term), total.dtype)
    is_further = Apply("lt", (total, term) if kind == "max" else (term, total), "bool")
    return where(is_further, term, total)


def reduction_of(target: Element, value: Value) -> Reduction | None:
    """Gives the reduction that `target = value` is, if it is one."""
    if target.dtype == "bool" or not (found := _folded(target, value)) or found[1] is None:
        return None
    return Reduction(found[0], found[1])


def _folded(target: Element, value: Value) -> tuple[str, Value | None] | None:
    """Gives the kind and the term, in the target's dtype. The target alone has neither."""
    if value == target:
        return "", None
    if not isinstance(value, Apply):
        return None
    holding = [target in elements(operand) for operand in value.operands]
    if value.function == "convert":
        # A sum that is kept in fewer bits differs only in rounding, or wraps around just the same.
        is_alike = is_float(value.dtype) == is_float(value.operands[0].dtype)
        keeps_bits = common_dtype(value.dtype, target.dtype) == value.dtype
        return _folded(target, value.operands[0]) if is_alike and keeps_bits else None
    if value.function == "where":
        return _extreme(target, value) if holding[0] else _conditional(target, value)
    if value.function not in ("add", "sub", "mul") or sum(holding) != 1:
        return None
    if value.function == "sub" and holding[1]:
        return None
    total, term = value.operands if holding[0] else value.operands[::-1]
    if value.function == "sub":
        term = Apply("neg", (term,), term.dtype)
    if term.dtype != target.dtype:
        term = Apply("convert", (term,), target.dtype)
    kind, inner = "mul" if value.function == "mul" else "add", _folded(target, total)
    if inner is None or inner[0] not in ("", kind):
        return None
    return kind, term if inner[1] is None else combined(kind, inner[1], term)


def _conditional(target: Element, value: Apply) -> tuple[str, Value | None] | None:
    """Reads `where(c, target + a, target)` as the sum of `where(c, a, 0)`."""
    first, second = (_folded(target, arm) for arm in value.operands[1:])
    if not (first and second) or len(kinds := {first[0], second[0]} - {""}) != 1:
        return None
    nothing = identity(kind := kinds.pop(), target.dtype)
    return kind, where(value.operands[0], first[1] or nothing, second[1] or nothing)


def _extreme(target: Element, value: Apply) -> tuple[str, Value] | None:
    """Recognizes `where(target < term, term, target)`, and its other spellings that mean the same."""
    test, if_true, if_false = value.operands
    if not (isinstance(test, Apply) and test.function in ("lt", "le")):
        return None
    if target == if_false:
        term, is_taken_if_true = if_true, True
    elif target == if_true and not is_float(target.dtype):  # a float's NaN would come through
        term, is_taken_if_true = if_false, False
    else:
        return None
    if target in elements(term) or set(map(_unwidened, test.operands)) != {
        target,
        _unwidened(term),
    }:
        return None
    is_target_less = _unwidened(test.operands[0]) == target
    return ("max" if is_target_less == is_taken_if_true else "min"), term


def _unwidened(value: Value) -> Value:
    """Takes off a conversion to 64 bits, which changes no comparison."""
    if isinstance(value, Apply) and value.function == "convert" and value.dtype.endswith("64"):
        operand = value.operands[0]
        return operand if is_float(operand.dtype) == is_float(value.dtype) else value
    return value
