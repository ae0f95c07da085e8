"""A formula as assignments in a language with infix operators. A dialect spells what differs."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tensor_ir.expression import Const, IndexTest, IndexValue, Read
from tensor_ir.index import Index, Wrapped
from tensor_ir.plan.formula import Apply, Formula

INFIX = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}", "neg": "-{0}",
    "lt": "{0} < {1}", "le": "{0} <= {1}", "eq": "{0} == {1}", "ne": "{0} != {1}",
}  # fmt: skip


def identifier(name: str) -> str:
    """For a canonical id of a tensor or an axis."""
    return name.replace(".", "_")


class Dialect(NamedTuple):
    functions: Mapping[
        str, str
    ]  # with "index" for an index as a number, and the wrappers of indices
    number: Callable[[float], str]
    assignment: str

    def position(self, index: Index) -> str:
        def term(atom: str | Wrapped, factor: int) -> str:
            text = identifier(atom) if isinstance(atom, str) else ""
            if isinstance(atom, Wrapped):
                text = self.functions[f"index_{atom.op}"].format(
                    self.position(atom.inner), atom.by, atom.by - 1
                )
            return text if factor == 1 else f"{text} * {factor}"

        parts = [term(*pair) for pair in index.terms] + [str(index.offset)] * bool(
            index.offset or not index.terms
        )
        return " + ".join(parts).replace("+ -", "- ")

    def lines(
        self,
        formula: Formula,
        shapes: Mapping[str, tuple[int, ...]],
        load: Callable[[str, list[str]], str],
    ) -> list[str]:
        """The last assigns the result, to `v` and its number. `load` gets a tensor and its indices."""
        lines = []
        for number, step in enumerate(formula.steps):
            match step:
                case Const(value):
                    text = self.number(value)
                case IndexValue(index):
                    text = self.functions["index"].format(self.position(index))
                case IndexTest(comparison, index):
                    text = self.functions[comparison].format(
                        self.functions["integer"].format(self.position(index)), 0
                    )
                case Read():
                    text = self._read(step, shapes.get(step.tensor, ()), load)
                case Apply("pow", (base, exponent)) if isinstance(
                    power := formula.steps[exponent], Const
                ) and power.value in (2, 3, 4):
                    text = " * ".join([f"v{base}"] * int(power.value))
                case Apply(function, arguments):
                    text = self.functions[function].format(
                        *(f"v{argument}" for argument in arguments)
                    )
            lines.append(self.assignment.format(f"v{number}", text))
        return lines

    def _read(
        self, read: Read, shape: tuple[int, ...], load: Callable[[str, list[str]], str]
    ) -> str:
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


def python_number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def result_of(formula: Formula) -> str:
    return f"v{len(formula.steps) - 1}"
