"""Writes stages as a person would type them. The parser reads the text back as the same stages.

Only the brackets and extents that the parser needs are written:

    canonical:  s0[a0:3,a1:4] = relu(sum[r0:5](in0[a0,r0] * in1[r0,a1]) + (2 * in2[a1]))
    printed:    Y[i,j] = relu(sum[k](X[i,k] * W[k,j]) + 2 * bias[j])
"""

from collections import defaultdict
from collections.abc import Mapping
from enum import IntEnum, auto
from typing import NamedTuple

from tensor_ir.expression import (
    CASTS,
    COMPARISONS,
    INFIX,
    Axis,
    Call,
    Const,
    Expr,
    Gather,
    IndexTest,
    IndexValue,
    Read,
    Reduce,
)
from tensor_ir.index import Index
from tensor_ir.language.indices import Shapes
from tensor_ir.language.spelled import spelling_of
from tensor_ir.program import Stage
from tilewright_runtime.sizes import Size


class _Binding(IntEnum):
    """How tightly an operator holds its operands in Python's grammar, the loosest first."""

    LOGIC = auto()
    COMPARISON = auto()
    SUM = auto()
    PRODUCT = auto()
    SIGN = auto()
    POWER = auto()
    ATOM = auto()


_BINDINGS = {
    **dict.fromkeys(("and", "or"), _Binding.LOGIC),
    **dict.fromkeys(COMPARISONS.values(), _Binding.COMPARISON),
    **dict.fromkeys(("+", "-"), _Binding.SUM),
    **dict.fromkeys(("*", "/", "//", "%"), _Binding.PRODUCT),
    "**": _Binding.POWER,
}


class _Text(NamedTuple):
    """A piece of text, with the binding of its outermost operator."""

    text: str
    binding: _Binding = _Binding.ATOM

    def as_operand(self, least: int) -> str:
        """Gives the text, in brackets if it binds less tightly than `least`."""
        return self.text if self.binding >= least else f"({self.text})"


def print_stage(stage: Stage, shapes: Shapes) -> str:
    """Gives the stage's line. `shapes` has the inputs and the stages before it."""
    declared, body = _Printer(shapes).bound(stage.axes, stage.body)
    return f"{stage.name}[{declared}] = {body}" if stage.axes else f"{stage.name} = {body}"


class _Printer:
    """Prints one stage, and keeps track of which extents the parser could infer."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        # For each index as it is printed, the sizes of the dimensions that it has been used in.
        self._sizes: dict[str, set[int]] = defaultdict(set)

    def bound(self, axes: tuple[Axis, ...], body: Expr) -> tuple[str, str]:
        """Gives the declaration of the axes, like `y:56,x`, and the body in which they are bound."""
        text = self._value(body).text
        declared = []
        for axis in axes:
            is_inferred = self._sizes.pop(axis.name, None) == {axis.extent}
            declared.append(axis.name if is_inferred else axis.text())
        return ",".join(declared), text

    def _value(self, expr: Expr) -> _Text:
        match expr:
            case Const(value):
                return _number(value)
            case IndexValue(index):
                return _index(index)
            case IndexTest():
                return _index_test(expr)
            case Read():
                return _Text(self._read(expr, {}))
            case Reduce(kind, axes, body):
                declared, term = self.bound(axes, body)
                return _Text(f"{kind}[{declared}]({term})")
            case Call() if gather := Gather.of(expr):
                taken = {index.dimension: self._value(index.value).text for index in gather.indices}
                return _Text(self._read(gather.table, taken))
            case Call(function, arguments):
                return _call(function, [self._value(argument) for argument in arguments])

    def _read(self, read: Read, taken: Mapping[int, str]) -> str:
        """Writes a read. `taken` has the text of any indices that come from data, by dimension."""
        indices = [taken.get(d) or _index(index).text for d, index in enumerate(read.indices)]
        for index, size in zip(indices, self._shapes.get(read.tensor, ()), strict=False):
            self._sizes[index].add(size)
        element = f"{read.tensor}[{','.join(indices)}]" if indices else read.tensor
        if read.border == "pad":
            return f"pad({element}, {read.fill!r})"
        return f"clamp({element})" if read.border else element


def _number(value: float) -> _Text:
    """Writes an int as an int and a float as a float: to the parser, only an int is an index."""
    text = repr(value)
    return _Text(text, _Binding.SIGN) if text.startswith("-") else _Text(text)


def _call(function: str, arguments: list[_Text]) -> _Text:
    if function in INFIX:
        return _infix(arguments[0], INFIX[function], arguments[1])
    if function == "neg":
        return _Text(f"-{arguments[0].as_operand(_Binding.POWER)}", _Binding.SIGN)
    if function == "not":
        return _Text(f"not {arguments[0].as_operand(_Binding.COMPARISON)}", _Binding.LOGIC)
    listed = ", ".join(argument.text for argument in arguments)
    return _Text(f"cast({listed}, {function})" if function in CASTS else f"{function}({listed})")


def _infix(left: _Text, operator: str, right: _Text) -> _Text:
    binding = _BINDINGS[operator]
    groups_from_left = binding in (_Binding.SUM, _Binding.PRODUCT)
    first = left.as_operand(binding if groups_from_left else binding + 1)
    return _Text(f"{first} {operator} {right.as_operand(binding + 1)}", binding)


def _index(index: Index | int) -> _Text:
    if isinstance(index, Size):
        return _Text(index.text(), _Binding.ATOM if index.dim else _Binding.SUM)
    if isinstance(index, int):
        return _number(index)
    if (spelling := spelling_of(index)) is None:
        return _Text(name) if (name := index.variable) else _Text(index.text(), _Binding.SUM)
    left, operator, right = spelling
    if isinstance(left, int):  # a coefficient stands close to its axis, as in `2*y + 1`
        return _Text(f"{left}*{_index(right).as_operand(_Binding.ATOM)}", _Binding.PRODUCT)
    return _infix(_index(left), operator, _index(right))


def _index_test(test: IndexTest) -> _Text:
    """Writes `a - b <= 0` as `a <= b`, if the index is spelled as such a difference."""
    spelling = spelling_of(test.index)
    if spelling and spelling.operator == "-":
        return _infix(_index(spelling.left), COMPARISONS[test.comparison], _index(spelling.right))
    return _infix(_index(test.index), COMPARISONS[test.comparison], _number(0))
