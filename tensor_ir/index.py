"""Integer index expressions: affine in named variables, with floor division, modulo and clamp.

An index may also depend on run-time sizes: it may add one, or be multiplied or divided by one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from tilewright_runtime.sizes import Point, Size, exact_quotient, least, most, span, value_at

_SIGNS = {"div": "//", "mod": "%", "mul": "*"}


@dataclass(frozen=True, slots=True)
class Wrapped:
    """A wrapped term is one that is not affine: `inner // by`, `inner % by`, or a clamp to [0, by).

    `by` may be a `Size`, and only then is there also the product `inner * by`.
    """

    op: Literal["div", "mod", "clamp", "mul"]
    inner: Index
    by: int
    # Substituting shares parts, so measuring by a walk could cost far more than building did.
    size: int = field(init=False, repr=False, compare=False)
    nesting: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", self.inner.size + 1)
        object.__setattr__(self, "nesting", self.inner.nesting + 1)

    def __str__(self) -> str:
        return self.text(str)

    def text(self, label: Callable[[str], str]) -> str:
        inner, by = self.inner.text(label), str(self.by)
        if isinstance(self.by, Size):
            by = self.by.text(label) if self.by.dim else f"({self.by.text(label)})"
        if self.op == "clamp":
            return f"clamp({inner}, {by})"
        inner = inner if self.inner.variable else f"({inner})"
        return f"({inner} {_SIGNS[self.op]} {by})"

    def bounds(self, extents: Mapping[str, int]) -> tuple[int, int]:
        low, high = self.inner.bounds(extents)
        if isinstance(self.by, Size):
            return self._bounds_by_size(low, high)
        if self.op == "div":
            return low // self.by, high // self.by
        if self.op == "clamp":
            return min(max(low, 0), self.by - 1), min(max(high, 0), self.by - 1)
        if low // self.by == high // self.by:
            return low % self.by, high % self.by
        return 0, self.by - 1

    def _bounds_by_size(self, low: int, high: int) -> tuple[int, int]:
        if self.op == "mul":
            ends = [end * by for end in (low, high) for by in span(self.by)]
        elif self.op == "div":
            ends = [end // max(by, 1) for end in (low, high) for by in span(self.by)]
        else:
            ends = [0, most(self.by) - 1]
        return min(ends), max(ends)

    def reach(self, extents: Mapping[str, int]) -> tuple[int, int]:
        """Gives the term's part of `Index.reach`."""
        low, high = self.inner.reach(extents)
        if not any(isinstance(number, Size) for number in (low, high, self.by)):
            return self.bounds({name: most(extent) for name, extent in extents.items()})
        if self.op == "mul":
            return (
                (low * self.by, high * self.by)
                if least(self.by) >= 0
                else self._bounds_by_size(least(low), most(high))
            )
        if self.op != "div":
            return 0, self.by - 1
        if not isinstance(self.by, Size):
            return low // self.by, high // self.by
        if least(low) >= 0 and (blocks := exact_quotient(high + 1, self.by)) is not None:
            return 0, blocks - 1
        return self._bounds_by_size(least(low), most(high))


@dataclass(frozen=True, slots=True)
class Given:
    """A given term is a product of run-time sizes, which no axis moves."""

    value: Size
    size: ClassVar[int] = 1  # as in `Wrapped`

    def __str__(self) -> str:
        return self.text(str)

    def text(self, label: Callable[[str], str]) -> str:
        return self.value.text(label)

    def bounds(self, _: Mapping[str, int]) -> tuple[int, int]:
        return span(self.value)

    def reach(self, _: Mapping[str, int]) -> tuple[int, int]:
        return self.value, self.value


Atom: TypeAlias = str | Wrapped | Given


class Index(NamedTuple):
    """An index is `offset + sum(coefficient * atom)`, where an atom is a variable or another term.

    Its terms are sorted and none is zero, so equal sums compare equal. It is a tuple only because
    planning makes and hashes so many.
    """

    terms: tuple[tuple[Atom, int], ...] = ()
    offset: int = 0

    @staticmethod
    def of(atom: Atom, coefficient: int = 1) -> Index:
        return Index(((atom, coefficient),))

    @staticmethod
    def of_size(size: int) -> Index:
        """Gives the index that is a number or a `Size` everywhere."""
        if not isinstance(size, Size):
            return Index((), size)
        terms = ((Given(Size(((factors, 1),))), scale) for factors, scale in size.terms if factors)
        return Index.total(terms, sum(scale for factors, scale in size.terms if not factors))

    @staticmethod
    def total(terms: Iterable[tuple[Atom, int]], offset: int = 0) -> Index:
        """Gives the sum of any terms, with those of the same atom merged."""
        merged: dict[Atom, int] = {}
        for atom, coefficient in terms:
            merged[atom] = merged.get(atom, 0) + coefficient
        kept = [term for term in merged.items() if term[1]]
        if len(kept) > 1:
            kept.sort(key=lambda term: str(term[0]))
        return Index(tuple(kept), offset)

    def __add__(self, other: Index | int) -> Index:  # type: ignore[override]
        if isinstance(other, Size):
            other = Index.of_size(other)
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        if not self.terms or not other.terms:
            return Index(self.terms or other.terms, self.offset + other.offset)
        return Index.total(self.terms + other.terms, self.offset + other.offset)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:  # type: ignore[override]
        if factor == 0:
            return Index()
        if isinstance(factor, Size):
            products = (_times(atom, factor * c) for atom, c in self.terms)
            return sum(products, Index.of_size(factor * self.offset))
        return Index(tuple((atom, c * factor) for atom, c in self.terms), self.offset * factor)

    def __rmul__(self, factor: int) -> Index:  # type: ignore[override]
        return self * factor

    def __floordiv__(self, by: int) -> Index:
        if by < 0:
            return (self * -1) // -by
        if not isinstance(by, Size) and isinstance(size := self.as_size, Size):
            return Index.of_size(size // by)
        whole, rest = self._divided(by)
        return whole + Index.of(Wrapped("div", rest, by)) if rest._is_left_to_divide(by) else whole

    def __mod__(self, by: int) -> Index:
        if by < 0:
            return ((self * -1) % -by) * -1
        _, rest = self._divided(by)
        return Index.of(Wrapped("mod", rest, by)) if rest._is_left_to_divide(by) else rest

    def _is_left_to_divide(self, by: int) -> bool:
        return bool(self.terms or (self.offset and isinstance(by, Size)))

    def _divided(self, by: int) -> tuple[Index, Index]:
        """Gives `(whole, rest)` with `self == whole * by + rest`, taking out all multiples of `by`."""
        if isinstance(by, Size):
            return self._divided_by_size(by)
        whole = tuple((atom, c // by) for atom, c in self.terms if c % by == 0)
        rest = tuple((atom, c) for atom, c in self.terms if c % by)
        return Index(whole, self.offset // by), Index(rest, self.offset % by)

    def _divided_by_size(self, by: Size) -> tuple[Index, Index]:
        whole, rest = Index(), Index((), self.offset)
        for atom, scale in self.terms:
            is_product = isinstance(atom, Wrapped) and atom.op == "mul"
            if is_product and (factor := exact_quotient(atom.by * scale, by)) is not None:  # type: ignore[union-attr]
                whole += atom.inner * factor  # type: ignore[union-attr]
            else:
                rest += Index.of(atom, scale)
        return whole, rest

    def clamped(self, extent: int) -> Index:
        if not self.terms and not isinstance(extent, Size):
            return Index((), min(max(self.offset, 0), extent - 1))
        return Index.of(Wrapped("clamp", self, extent))

    def wrapped(self, op: str, by: int) -> Index:
        """Applies the operation that a `Wrapped` with this `op` and `by` stands for."""
        if op == "div":
            return self // by
        if op == "mul":
            return self * by
        return self % by if op == "mod" else self.clamped(by)

    @property
    def variable(self) -> str | None:
        """Gives the variable's name, if the index is one variable and nothing else."""
        if self.offset == 0 and len(self.terms) == 1:
            atom, coefficient = self.terms[0]
            if coefficient == 1 and isinstance(atom, str):
                return atom
        return None

    @property
    def as_size(self) -> int | None:
        """Gives the number or the `Size` that the index is, unless some variable moves it."""
        total = self.offset
        for atom, coefficient in self.terms:
            if not isinstance(atom, Given):
                return None
            total += atom.value * coefficient
        return total

    @property
    def is_affine(self) -> bool:
        return not any(isinstance(atom, Wrapped) for atom, _ in self.terms)

    def sizes(self) -> list[Size]:
        """Gives every run-time size in it, inside wrapped terms too."""
        found = []
        for atom, _ in self.terms:
            if isinstance(atom, Given):
                found.append(atom.value)
            elif isinstance(atom, Wrapped):
                found += atom.inner.sizes() + ([atom.by] if isinstance(atom.by, Size) else [])
        return found

    def resized(self, values: Point) -> Index:
        """Replaces the dims that `values` has, by numbers or by other sizes."""
        result = Index((), self.offset)
        for atom, coefficient in self.terms:
            if isinstance(atom, Wrapped):
                term = atom.inner.resized(values).wrapped(atom.op, value_at(atom.by, values))
            elif isinstance(atom, Given):
                term = Index.of_size(value_at(atom.value, values))
            else:
                term = Index.of(atom)
            result += term * coefficient
        return result

    @property
    def size(self) -> int:
        """Counts the variables and wrapped terms that it has when it is written out."""
        return sum([1 if isinstance(atom, str) else atom.size for atom, _ in self.terms])

    @property
    def nesting(self) -> int:
        """Gives how deep wrapped terms lie inside one another, or 0 if it is affine."""
        return max([atom.nesting for atom, _ in self.terms if isinstance(atom, Wrapped)], default=0)

    def magnitude(self, extents: Mapping[str, int]) -> int:
        """Gives the largest absolute value among its bounds and its coefficients."""
        return max(map(abs, [*self.bounds(extents), *(c for _, c in self.terms)]))

    def variables(self) -> list[str]:
        """Gives every variable, inside wrapped terms too. One may be listed twice."""
        found: list[str] = []
        for atom, _ in self.terms:
            if isinstance(atom, str):
                found.append(atom)
            elif isinstance(atom, Wrapped):
                found += atom.inner.variables()
        return found

    def slope(self, variable: str) -> int | None:
        """Gives the change for one step of `variable`, or None if it is not the same at every step."""
        slope = 0
        for atom, coefficient in self.terms:
            if atom == variable:
                slope = coefficient
            elif isinstance(atom, Wrapped) and variable in atom.inner.variables():
                return None
        return slope

    def substitute(self, values: Mapping[str, Index]) -> Index:
        """Replaces the variables that `values` has, all at once."""
        if name := self.variable:
            return values.get(name, self)
        terms: list[tuple[Atom, int]] = []
        offset = self.offset
        for atom, coefficient in self.terms:
            if isinstance(atom, Wrapped):
                value = atom.inner.substitute(values).wrapped(atom.op, atom.by)
            elif isinstance(atom, str) and atom in values:
                value = values[atom]
            else:
                value = Index.of(atom)
            terms += [(inner, c * coefficient) for inner, c in value.terms]
            offset += value.offset * coefficient
        return Index.total(terms, offset)

    def bounds(self, extents: Mapping[str, int]) -> tuple[int, int]:
        """Gives an inclusive range that holds every value, with each variable in `range(extent)`."""
        low = high = self.offset
        for atom, coefficient in self.terms:
            first, last = (0, extents[atom] - 1) if isinstance(atom, str) else atom.bounds(extents)
            if coefficient < 0:
                first, last = last, first
            low += coefficient * first
            high += coefficient * last
        return low, high

    def reach(self, extents: Mapping[str, int]) -> tuple[int, int]:
        """Gives the bounds for one call: with `i` in `range(t)`, `i + p` reaches from p to p + t - 1.

        Unlike those of `bounds`, both the extents and the results may be run-time sizes.
        """
        low = high = self.offset
        for atom, coefficient in self.terms:
            first, last = (0, extents[atom] - 1) if isinstance(atom, str) else atom.reach(extents)
            if coefficient < 0:
                first, last = last, first
            low += coefficient * first
            high += coefficient * last
        return low, high

    def within(self, extent: int, extents: Mapping[str, int]) -> bool:
        """Says whether its bounds show that it stays in `range(extent)`, in every call."""
        low, high = self.reach(extents)
        return least(low) >= 0 and most(high - extent) < 0

    def simplified(self, extents: Mapping[str, int]) -> Index:
        """Drops variables of extent 1, and wrappers that do nothing over these extents."""
        if all(isinstance(atom, str) and extents[atom] != 1 for atom, _ in self.terms):
            return self
        result = Index((), self.offset)
        for atom, coefficient in self.terms:
            if isinstance(atom, str):
                value = Index.of(atom) if extents[atom] != 1 else Index()
            elif isinstance(atom, Given):
                value = Index.of(atom)
            else:
                inner = atom.inner.simplified(extents)
                block = None if atom.op == "mul" else inner._only_block(atom.by, extents)
                if block is None or (atom.op == "clamp" and block != 0):
                    value = inner.wrapped(atom.op, atom.by)
                else:
                    value = Index((), block) if atom.op == "div" else inner - block * atom.by
            result += value * coefficient
        return result

    def _only_block(self, by: int, extents: Mapping[str, int]) -> int | None:
        """Gives the value of `self // by` if that is always the same."""
        if isinstance(by, Size):
            return 0 if self.within(by, extents) else None
        low, high = self.reach(extents)
        return least(low) // by if least(low) // by == most(high) // by else None

    def rejoined(self) -> Index:
        """Turns `n * (x // n) + x % n` back into `x`, as in the address of a reshaped element."""
        for atom, coefficient in self.terms:
            if isinstance(atom, Wrapped) and atom.op == "mod":
                whole = Index.of(Wrapped("div", atom.inner, atom.by), coefficient) * atom.by
                if (quotient := whole.terms[0]) in self.terms:
                    rest = tuple(t for t in self.terms if t not in (quotient, (atom, coefficient)))
                    return (Index(rest, self.offset) + atom.inner * coefficient).rejoined()
        return self

    def text(self, label: Callable[[str], str] = str) -> str:
        """Writes the index in the canonical spelling, like `2*a0+r0-1`. Keys depend on this text."""
        parts = []
        for atom, coefficient in self.terms:
            name = label(atom) if isinstance(atom, str) else atom.text(label)
            scaled = name if abs(coefficient) == 1 else f"{abs(coefficient)}*{name}"
            parts.append(("-" if coefficient < 0 else "+") + scaled)
        if self.offset or not parts:
            parts.append(f"{self.offset:+d}")
        return "".join(parts).removeprefix("+")

    def __str__(self) -> str:
        return self.text()


def _times(atom: Atom, factor: int) -> Index:
    """Multiplies one atom by a size. The size's common divisor becomes the term's coefficient."""
    if isinstance(atom, Given):
        return Index.of_size(atom.value * factor)
    if isinstance(atom, Wrapped) and atom.op == "mul":
        return atom.inner * (atom.by * factor)
    assert isinstance(factor, Size)
    scale = math.gcd(*(c for _, c in factor.terms)) * (-1 if factor.terms[0][1] < 0 else 1)
    return Index.of(Wrapped("mul", Index.of(atom), factor // scale), scale)
