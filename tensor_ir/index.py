"""Integer index expressions: affine in named variables, with floor division, modulo and clamp."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias


@dataclass(frozen=True, slots=True)
class Wrapped:
    """A wrapped term is one that is not affine: `inner // by`, `inner % by`, or a clamp to [0, by)."""

    op: Literal["div", "mod", "clamp"]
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
        inner = self.inner.text(label)
        if self.op == "clamp":
            return f"clamp({inner}, {self.by})"
        inner = inner if self.inner.variable else f"({inner})"
        return f"({inner} {'//' if self.op == 'div' else '%'} {self.by})"

    def bounds(self, extents: Mapping[str, int]) -> tuple[int, int]:
        low, high = self.inner.bounds(extents)
        if self.op == "div":
            return low // self.by, high // self.by
        if self.op == "clamp":
            return min(max(low, 0), self.by - 1), min(max(high, 0), self.by - 1)
        if low // self.by == high // self.by:
            return low % self.by, high % self.by
        return 0, self.by - 1


Atom: TypeAlias = str | Wrapped


@dataclass(frozen=True, slots=True)
class Index:
    """An index is `offset + sum(coefficient * atom)`, where an atom is a variable or a wrapped term.

    Its terms are sorted and none is zero, so equal sums compare equal.
    """

    terms: tuple[tuple[Atom, int], ...] = ()
    offset: int = 0

    @staticmethod
    def of(atom: Atom, coefficient: int = 1) -> Index:
        return Index(((atom, coefficient),))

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

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        if not self.terms or not other.terms:
            return Index(self.terms or other.terms, self.offset + other.offset)
        return Index.total(self.terms + other.terms, self.offset + other.offset)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        if factor == 0:
            return Index()
        return Index(tuple((atom, c * factor) for atom, c in self.terms), self.offset * factor)

    def __rmul__(self, factor: int) -> Index:
        return self * factor

    def __floordiv__(self, by: int) -> Index:
        if by < 0:
            return (self * -1) // -by
        whole, rest = self._divided(by)
        return whole + Index.of(Wrapped("div", rest, by)) if rest.terms else whole

    def __mod__(self, by: int) -> Index:
        if by < 0:
            return ((self * -1) % -by) * -1
        _, rest = self._divided(by)
        return Index.of(Wrapped("mod", rest, by)) if rest.terms else rest

    def _divided(self, by: int) -> tuple[Index, Index]:
        """Gives `(whole, rest)` with `self == whole * by + rest`, taking out all multiples of `by`."""
        whole = tuple((atom, c // by) for atom, c in self.terms if c % by == 0)
        rest = tuple((atom, c) for atom, c in self.terms if c % by)
        return Index(whole, self.offset // by), Index(rest, self.offset % by)

    def clamped(self, extent: int) -> Index:
        if not self.terms:
            return Index((), min(max(self.offset, 0), extent - 1))
        return Index.of(Wrapped("clamp", self, extent))

    def wrapped(self, op: str, by: int) -> Index:
        """Applies the operation that a `Wrapped` with this `op` and `by` stands for."""
        if op == "div":
            return self // by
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
    def is_affine(self) -> bool:
        return all(isinstance(atom, str) for atom, _ in self.terms)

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
            found += [atom] if isinstance(atom, str) else atom.inner.variables()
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
            elif atom in values:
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
            least, most = (0, extents[atom] - 1) if isinstance(atom, str) else atom.bounds(extents)
            if coefficient < 0:
                least, most = most, least
            low += coefficient * least
            high += coefficient * most
        return low, high

    def within(self, extent: int, extents: Mapping[str, int]) -> bool:
        """Says whether its bounds show that it stays in `range(extent)`."""
        low, high = self.bounds(extents)
        return low >= 0 and high < extent

    def simplified(self, extents: Mapping[str, int]) -> Index:
        """Drops variables of extent 1, and wrappers that do nothing over these extents."""
        if all(isinstance(atom, str) and extents[atom] > 1 for atom, _ in self.terms):
            return self
        result = Index((), self.offset)
        for atom, coefficient in self.terms:
            if isinstance(atom, str):
                value = Index.of(atom) if extents[atom] > 1 else Index()
            else:
                inner = atom.inner.simplified(extents)
                block, last_block = (end // atom.by for end in inner.bounds(extents))
                if block != last_block or (atom.op == "clamp" and block != 0):
                    value = inner.wrapped(atom.op, atom.by)
                else:
                    value = Index((), block) if atom.op == "div" else inner - block * atom.by
            result += value * coefficient
        return result

    def rejoined(self) -> Index:
        """Turns `n * (x // n) + x % n` back into `x`, as in the address of a reshaped element."""
        for atom, coefficient in self.terms:
            if isinstance(atom, Wrapped) and atom.op == "mod":
                quotient = Wrapped("div", atom.inner, atom.by), coefficient * atom.by
                if quotient in self.terms:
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
