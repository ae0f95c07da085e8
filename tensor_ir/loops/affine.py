"""Affine expressions: whole multiples of counters, plus a constant.

A term may also be a quotient by a constant, or the least or the greatest of several expressions. isl
decides questions about all of these exactly.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, slots=True)
class Quotient:
    """A quotient is rounded down, as by Python's `//`. Its divisor is above 1."""

    dividend: Affine
    divisor: int


@dataclass(frozen=True, slots=True)
class Extreme:
    """An extreme is the "min" or the "max" of its operands."""

    function: str
    operands: tuple[Affine, ...]


# A number stands for the counter of the loop at that depth, the outermost being 0.
Atom: TypeAlias = int | Quotient | Extreme


@dataclass(frozen=True, slots=True)
class Affine:
    """An affine expression. Equal ones have equal fields, since the terms are sorted and never zero."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    @staticmethod
    def of(atom: Atom) -> Affine:
        return Affine(((atom, 1),))

    @staticmethod
    def linear(coefficients: Iterable[int], constant: int = 0) -> Affine:
        """Makes an expression from the coefficient of each counter in turn."""
        return Affine(tuple((n, c) for n, c in enumerate(coefficients) if c), constant)

    @staticmethod
    def extreme(function: str, operands: Iterable[Affine]) -> Affine:
        """Gives the "min" or the "max". Of operands that differ by a constant, only one is kept."""
        pick, constants = (min if function == "min" else max), dict[Affine, int]()
        for operand in operands:
            varying = Affine(operand.terms)
            constants[varying] = pick(constants.get(varying, operand.constant), operand.constant)
        kept = tuple(varying + constant for varying, constant in constants.items())
        return kept[0] if len(kept) == 1 else Affine.of(Extreme(function, kept))

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other)
        sums = dict(self.terms)
        for atom, coefficient in other.terms:
            sums[atom] = sums.get(atom, 0) + coefficient
        terms = sorted((term for term in sums.items() if term[1]), key=_rank)
        return Affine(tuple(terms), self.constant + other.constant)

    def __mul__(self, factor: int) -> Affine:
        terms = tuple((atom, c * factor) for atom, c in self.terms if factor)
        return Affine(terms, self.constant * factor)

    def __neg__(self) -> Affine:
        return self * -1

    def __sub__(self, other: Affine | int) -> Affine:
        return self + -other

    def __floordiv__(self, divisor: int) -> Affine:
        if divisor < 0:
            return -self // -divisor
        whole = tuple((atom, c // divisor) for atom, c in self.terms if c % divisor == 0)
        rest = tuple((atom, c) for atom, c in self.terms if c % divisor)
        if not rest:
            return Affine(whole, self.constant // divisor)
        return Affine(whole) + Affine.of(Quotient(Affine(rest, self.constant), divisor))

    def __mod__(self, divisor: int) -> Affine:
        return self - (self // divisor) * divisor

    def atoms(self) -> Iterator[Atom]:
        """Gives every atom, each after those inside it."""
        for atom, _ in self.terms:
            for operand in _operands(atom):
                yield from operand.atoms()
            yield atom

    @property
    def counters(self) -> frozenset[int]:
        return frozenset(atom for atom in self.atoms() if isinstance(atom, int))

    def slope(self, counter: int) -> int | None:
        """Gives the change for each step of a counter, or None if that is not constant."""
        slope = 0
        for atom, coefficient in self.terms:
            if atom == counter:
                slope = coefficient
            elif any(counter in operand.counters for operand in _operands(atom)):
                return None
        return slope

    def replaced(self, values: Mapping[Atom, Affine]) -> Affine:
        """Gives the expression with these values in place of their atoms."""
        total = Affine((), self.constant)
        for atom, coefficient in self.terms:
            if atom in values:
                value = values[atom]
            elif isinstance(atom, Quotient):
                value = atom.dividend.replaced(values) // atom.divisor
            elif isinstance(atom, Extreme):
                value = Affine.extreme(atom.function, (x.replaced(values) for x in atom.operands))
            else:
                value = Affine.of(atom)
            total += value * coefficient
        return total

    def at(self, point: Sequence[int]) -> int:
        """Gives the value for these counters."""
        total = self.constant
        for atom, coefficient in self.terms:
            if isinstance(atom, Quotient):
                value = atom.dividend.at(point) // atom.divisor
            elif isinstance(atom, Extreme):
                value = (min if atom.function == "min" else max)(x.at(point) for x in atom.operands)
            else:
                value = point[atom]
            total += value * coefficient
        return total

    def text(self, names: Sequence[str], quotient: str = "({}) // {}") -> str:
        """Writes it with these names for the counters, by default as Python."""
        written = ""
        for atom, coefficient in sorted(self.terms, key=lambda term: term[1] < 0):
            if isinstance(atom, Quotient):
                term = quotient.format(atom.dividend.text(names, quotient), atom.divisor)
                term = term if coefficient == 1 else f"({term})"
            elif isinstance(atom, Extreme):
                listed = ", ".join(operand.text(names, quotient) for operand in atom.operands)
                term = f"{atom.function}({listed})"
            else:
                term = names[atom]
            scaled = term if abs(coefficient) == 1 else f"{abs(coefficient)} * {term}"
            written += f" {'-' if coefficient < 0 else '+'} {scaled}"
        if self.constant > 0 and written.startswith(" -"):
            written = f" + {self.constant}{written}"
        elif self.constant or not written:
            written += f" {'-' if self.constant < 0 else '+'} {abs(self.constant)}"
        return written[3:] if written.startswith(" +") else f"-{written[3:]}"


def constant(value: int) -> Affine:
    return Affine((), value)


def _operands(atom: Atom) -> tuple[Affine, ...]:
    if isinstance(atom, int):
        return ()
    return (atom.dividend,) if isinstance(atom, Quotient) else atom.operands


def _rank(term: tuple[Atom, int]) -> tuple[int, str]:
    return (term[0], "") if isinstance(term[0], int) else (2**31, repr(term[0]))
