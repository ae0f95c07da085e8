"""Reads constraints such as `block_x * block_y <= 1024`.

Their text may come over the network, so it never reaches `eval`. A small part of Python's syntax is
turned into nested functions, with limits on the work that they can ask for.
"""

import ast
import operator
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensor_ir.errors import InputError, alternatives, shown

_Term: TypeAlias = Callable[[Mapping[str, Any]], Any]

_MAX_CHARACTERS, _MAX_DEPTH, _MAX_BITS = 2000, 60, 4096


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and base.bit_length() * abs(exponent) > _MAX_BITS:
        raise OverflowError(f"the power is too large; the limit is {_MAX_BITS} bits")
    return base**exponent


def _product(left: Any, right: Any) -> Any:
    product = left * right
    if isinstance(product, int) and product.bit_length() > _MAX_BITS:
        raise OverflowError(f"the product is too large; the limit is {_MAX_BITS} bits")
    return product


_ARITHMETIC: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: _product, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: _power,
}  # fmt: skip
_COMPARISONS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.In: lambda item, items: item in items, ast.NotIn: lambda item, items: item not in items,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "abs": abs}


class Constraint(NamedTuple):
    """A parsed constraint, whose `term` works out its value for a configuration."""

    text: str
    names: frozenset[str]  # the parameters that it uses
    term: _Term
    operations: int  # the most that checking it takes

    def holds(self, config: Mapping[str, Any]) -> bool:
        """Tells whether the configuration meets it. One that makes it divide by zero does not."""
        try:
            return bool(self.term(config))
        except ZeroDivisionError:
            return False
        except (TypeError, ValueError, OverflowError) as error:
            used = {name: config[name] for name in sorted(self.names)}
            raise InputError(
                f"the constraint {shown(self.text)} makes no sense for {shown(used, 200)}: {error}"
            ) from None


def parse_constraint(text: object, parameters: Collection[str]) -> Constraint:
    """Parses a constraint on these parameters, or raises an InputError that says what is wrong."""
    if not isinstance(text, str) or len(text) > _MAX_CHARACTERS:
        raise InputError(
            f"a constraint is text of at most {_MAX_CHARACTERS} characters, like "
            f"'x * y <= 1024', not {shown(text)}"
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval").body
    except ValueError:
        raise InputError(f"the constraint {shown(text)} has a character that is not text") from None
    except (SyntaxError, RecursionError, MemoryError) as error:
        cause = getattr(error, "msg", "it nests too deeply")
        raise InputError(f"the constraint {shown(text)} cannot be read: {cause}") from None
    parser = _Parser(text, parameters)
    term = parser.term(tree, 0)
    return Constraint(text, frozenset(parser.names), term, parser.operations)


def _number(value: Any) -> Any:
    """Refuses an operand that is no number, since arithmetic on text could build a huge string."""
    if not isinstance(value, int | float):
        raise TypeError(f"{shown(value)} is not a number")
    return value


def _chain_holds(
    tests: Sequence[Callable[[Any, Any], Any]], operands: Sequence[_Term], config: Mapping[str, Any]
) -> bool:
    """Works out `a < x < b` as Python does: each operand once, and no further than needed."""
    left = operands[0](config)
    for test, operand in zip(tests, operands[1:], strict=True):
        right = operand(config)
        if not test(left, right):
            return False
        left = right
    return True


class _Parser:
    """Turns a syntax tree into a function, noting the parameters and operations that it uses."""

    def __init__(self, text: str, parameters: Collection[str]) -> None:
        self._text, self._parameters = text, parameters
        self.names: set[str] = set()
        self.operations = 0

    def term(self, node: ast.expr, depth: int) -> _Term:
        """Gives the function that works out this node's value from a configuration."""
        self.operations += 1
        if depth > _MAX_DEPTH:
            raise self._refusal(f"it nests more than {_MAX_DEPTH} deep")

        def terms(*nodes: ast.expr) -> list[_Term]:
            return [self.term(child, depth + 1) for child in nodes]

        match node:
            case ast.Constant(value) if value is None or isinstance(value, int | float | str):
                return lambda _: value
            case ast.Name(name):
                if name not in self._parameters:
                    raise self._refusal(
                        f"{name} is no parameter; {alternatives(name, self._parameters)}"
                    )
                self.names.add(name)
                return operator.itemgetter(name)
            case ast.Tuple(items) | ast.List(items):
                parts = terms(*items)
                return lambda config: tuple(part(config) for part in parts)
            case ast.UnaryOp(ast.Not() | ast.USub() as op, operand):
                (inner,) = terms(operand)
                change = operator.not_ if isinstance(op, ast.Not) else operator.neg
                return lambda config: change(inner(config))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                (first, second), function = terms(left, right), _ARITHMETIC[type(op)]
                return lambda config: function(_number(first(config)), _number(second(config)))
            case ast.BoolOp(op, values):
                parts, join = terms(*values), all if isinstance(op, ast.And) else any
                return lambda config: join(part(config) for part in parts)
            case ast.IfExp(test, body, orelse):
                condition, then, otherwise = terms(test, body, orelse)
                return lambda config: (then if condition(config) else otherwise)(config)
            case ast.Compare(left, ops, others) if all(type(op) in _COMPARISONS for op in ops):
                tests, parts = [_COMPARISONS[type(op)] for op in ops], terms(left, *others)
                return lambda config: _chain_holds(tests, parts, config)
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                parts = terms(*arguments)
                return lambda config: _FUNCTIONS[name](*(part(config) for part in parts))
        written = ast.get_source_segment(self._text.strip(), node)
        raise self._refusal(
            f"{shown(written)} is not allowed; use parameters, numbers, text, "
            f"+ - * / // % **, comparisons, in, and, or, not, if-else, min, max and abs"
        )

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"the constraint {shown(self._text)} is refused: {cause}")
