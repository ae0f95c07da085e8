"""Writes a formula as assignments in a language with infix operators, one for each step.

relu(X[i] + 1)   becomes   v0 = X[i];  v1 = 1.0;  v2 = v0 + v1;  v3 = max(v2, 0)
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from tensor_ir.expression import DISPLACED, Const, IndexTest, IndexValue, Read
from tensor_ir.index import Atom, Index, Wrapped
from tensor_ir.plan.formula import Apply, Formula, Step

INFIX = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}", "neg": "-{0}",
    "lt": "{0} < {1}", "le": "{0} <= {1}", "eq": "{0} == {1}", "ne": "{0} != {1}",
}  # fmt: skip
_MULTIPLIED_POWERS = (2, 3, 4)  # these are written as products

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
Load: TypeAlias = Callable[[str, list[str]], str]  # spells a read, given the tensor and its indices


def identifier(name: str) -> str:
    """Makes an identifier from the canonical id of a tensor or an axis."""
    return name.replace(".", "_")


class Dialect(NamedTuple):
    """A dialect spells what differs between the languages.

    `functions` has a pattern for each function of Tilewright's language, and for these:

        index                               an index as a float
        integer                             an index as something that can be compared
        within                              whether 0 <= {0} < {1}
        index_div, index_mod, index_clamp   an index, a divisor or size, and that less one
        pad                                 the choice of a padded read, if `where` will not do
        whole                               for `integers`: the constant {0} of the dtype {1}
    """

    functions: Mapping[str, str]
    number: Callable[[float], str]
    assignment: str  # a pattern for a name and its value

    def position(self, index: Index) -> str:
        """Spells an index."""

        def term(atom: Atom, factor: int) -> str:
            if isinstance(atom, Wrapped):
                pattern = self.functions[f"index_{atom.op}"]
                text = pattern.format(self.position(atom.inner), atom.by, atom.by - 1)
            else:
                text = identifier(str(atom))
            return text if factor == 1 else f"{text} * {factor}"

        parts = [term(*pair) for pair in index.terms]
        if index.offset or not parts:
            parts.append(str(index.offset))
        return " + ".join(parts).replace("+ -", "- ")

    def lines(self, formula: Formula, shapes: Shapes, load: Load) -> list[str]:
        """Gives an assignment for each step, the last of them to `result_of(formula)`."""
        numbers = (n for n in range(len(formula.steps)) if n not in formula.tables)
        return [
            self.assignment.format(f"v{n}", self.step(formula, n, shapes, load)) for n in numbers
        ]

    def step(self, formula: Formula, number: int, shapes: Shapes, load: Load) -> str:
        """Spells the value of one step, in terms of the earlier steps' variables."""
        match step := formula.steps[number]:
            case Read():
                return self._read(step, shapes.get(step.tensor, ()), load)
            case Const(value):
                return self.number(value)
            case IndexValue(index):
                return self.functions["index"].format(self.position(index))
            case IndexTest(comparison, index):
                tested = self.functions["integer"].format(self.position(index))
                return self.functions[comparison].format(tested, 0)
            case Apply(function, (table, offset)) if function == DISPLACED:
                element = self.step(formula, table, shapes, load)
                return self.functions[function].format(element, f"v{offset}")
            case Apply("pow", (base, exponent)) if count := _factor_count(formula.steps[exponent]):
                return " * ".join([f"v{base}"] * count)
        return self.functions[step.function].format(*(f"v{n}" for n in step.arguments))

    def _read(self, read: Read, shape: tuple[int, ...], load: Load) -> str:
        """Spells a read. A padded one loads from clamped indices, and chooses between that and its fill."""
        if not read.border:
            return load(read.tensor, [self.position(index) for index in read.indices])
        pairs = list(zip(read.indices, shape, strict=True))
        inside = load(read.tensor, [self.position(index.clamped(size)) for index, size in pairs])
        tests = [
            self.functions["within"].format(self.functions["integer"].format(self.position(i)), n)
            for i, n in pairs
        ]
        test = tests[0]
        for other in tests[1:]:
            test = self.functions["and"].format(test, other)
        choice = self.functions.get("pad", self.functions["where"])
        return choice.format(test, inside, self.number(read.fill))


def _factor_count(exponent: Step) -> int:
    """Gives how many factors a power is written with, or 0 if it stays a power."""
    if isinstance(exponent, Const) and exponent.value in _MULTIPLIED_POWERS:
        return int(exponent.value)
    return 0


def python_number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def result_of(formula: Formula) -> str:
    """Gives the variable to which `Dialect.lines` assigns a formula's result."""
    return f"v{len(formula.steps) - 1}"
