"""Sizes that are known only at run time, and arithmetic on them.

    tokens = Dim("tokens", 1, 512).size
    rows = 8 * tokens + 8          # a Size, which prints as 8*tokens+8
    rows // 8 - tokens             # the int 1
    rows > 8                       # True, since that holds all over the range
    rows > 64                      # raises VariableSizeError

A `Size` may stand wherever a shape has an int. It never passes for one number: whatever would need
that, such as `range(tokens)` or a comparison with two answers, raises an error. So code that was
written for fixed shapes is either right for the whole range, or refuses it.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

from tilewright_runtime.errors import VariableSizeError

# Shapes are annotated as ints, so the type checker takes a Size for one.
if TYPE_CHECKING:
    _Number = int
else:
    _Number = object

MOST_DIMS = 8  # of one workload or model; bounding a size visits each corner of their ranges
_MOST_TERMS, _MOST_FACTORS = 64, 8  # of one size, and of one of its terms


class Dim(NamedTuple):
    """A dim is a named whole number that each call chooses, from `least` to `most`."""

    name: str
    least: int
    most: int

    @property
    def size(self) -> Size:
        return Size((((self,), 1),))

    def __str__(self) -> str:
        return f"{self.name}={self.least}..{self.most}"


class Quotient(NamedTuple):
    """A quotient is a size divided by a positive number and rounded down, as a stride leaves it."""

    dividend: Size
    by: int


Factors: TypeAlias = tuple[Dim | Quotient, ...]
Point: TypeAlias = Mapping[str, int]  # a value for each dim, by its name


@dataclass(frozen=True, repr=False)
class Size(_Number):
    """A size is a sum of products of dims, with whole coefficients. One that is constant is an int.

    Two sizes are equal if they are the same sum, so none is equal to an int or counts as zero.
    """

    terms: tuple[tuple[Factors, int], ...]  # sorted, with no factors for the constant

    def __add__(self, other: int) -> int:
        return _total(self.terms + _terms(other)) if _is_whole(other) else NotImplemented

    def __mul__(self, other: int) -> int:
        if not _is_whole(other):
            if isinstance(other, float):
                self._as_number()
            return NotImplemented
        return _total((f + g, c * d) for f, c in self.terms for g, d in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + other * -1 if _is_whole(other) else NotImplemented

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, by: int) -> int:
        if isinstance(by, Size):
            exact = exact_quotient(self, by)
            return self._as_number() if exact is None else exact
        if by < 0:
            return -self // -by
        whole = _total((f, c // by) for f, c in self.terms if not f or c % by == 0)
        rest = self - whole * by
        return whole + Size((((Quotient(rest, by),), 1),)) if isinstance(rest, Size) else whole

    def __mod__(self, by: int) -> int:
        return self - self // by * by

    def __lt__(self, other: float) -> bool:
        low, high = span(self - other) if _is_whole(other) else (n - other for n in span(self))
        if low < 0 <= high:
            raise VariableSizeError(f"it depends on whether {self} is below {other}")
        return bool(high < 0)

    def __le__(self, other: float) -> bool:
        return self < other + 1

    def __gt__(self, other: float) -> bool:
        return not self <= other

    def __ge__(self, other: float) -> bool:
        return not self < other

    def _as_number(self, *_: object) -> NoReturn:
        raise VariableSizeError(f"it needs {self} to be one number, and not a range")

    __index__ = __int__ = __float__ = __truediv__ = __rtruediv__ = _as_number
    __rfloordiv__ = __rmod__ = __pow__ = _as_number

    @property
    def least(self) -> int:
        return span(self)[0]

    @property
    def most(self) -> int:
        return span(self)[1]

    @property
    def dim(self) -> Dim | None:
        """The dim that this size is, if it is one by itself."""
        match self.terms:
            case (((Dim() as dim,), 1),):
                return dim
        return None

    def text(self, label: Callable[[str], str] = str) -> str:
        """Writes the size as Python would read it, like `2*b*t+1`. Keys depend on this text."""
        parts = []
        for factors, coefficient in self.terms:
            words = [
                label(f.name) if isinstance(f, Dim) else f"(({f.dividend.text(label)})//{f.by})"
                for f in factors
            ]
            if abs(coefficient) != 1 or not words:
                words.insert(0, str(abs(coefficient)))
            parts.append(("-" if coefficient < 0 else "+") + "*".join(words))
        return "".join(parts).removeprefix("+")

    def __repr__(self) -> str:
        return self.text()


def _is_whole(value: object) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "shape", ())


def _terms(value: int) -> tuple[tuple[Factors, int], ...]:
    return value.terms if isinstance(value, Size) else (((), operator.index(value)),)


def _total(terms: Iterable[tuple[Factors, int]]) -> int:
    """Gives the sum of any terms in normal form."""
    merged: dict[Factors, int] = {}
    for factors, coefficient in terms:
        factors = tuple(sorted(factors, key=repr)) if len(factors) > 1 else factors
        merged[factors] = merged.get(factors, 0) + coefficient
    kept = [term for term in merged.items() if term[1]]
    if not any(factors for factors, _ in kept):
        return merged.get((), 0)
    if len(kept) > _MOST_TERMS or any(len(factors) > _MOST_FACTORS for factors, _ in kept):
        raise VariableSizeError(
            f"the limit for one size is {_MOST_TERMS} terms of {_MOST_FACTORS} factors each"
        )
    return Size(tuple(sorted(kept, key=lambda term: (-len(term[0]), repr(term[0])))))


def exact_quotient(dividend: int, divisor: int) -> int | None:
    """Divides as with polynomials, or gives None if that leaves a remainder."""
    (leading, scale), *_ = _terms(divisor)
    quotient = 0
    for _ in range(_MOST_TERMS):
        if dividend == 0:
            return quotient
        factors, coefficient = _terms(dividend)[0]
        if coefficient % scale or any(factors.count(f) < leading.count(f) for f in leading):
            return None
        others = list(factors)
        for factor in leading:
            others.remove(factor)
        term = _total([(tuple(others), coefficient // scale)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return None


def value_at(size: int, values: Point) -> int:
    """Replaces the dims that `values` has, by numbers or by other sizes."""
    if not isinstance(size, Size):
        return size
    total = 0
    for factors, product in size.terms:
        for factor in factors:
            if isinstance(factor, Quotient):
                product *= value_at(factor.dividend, values) // factor.by
            else:
                product *= factor.size if (value := values.get(factor.name)) is None else value
        total += product
    return total


def shape_at(shape: Iterable[int], values: Point) -> tuple[int, ...]:
    return tuple([value_at(size, values) for size in shape])


def dims_of(*sizes: int) -> list[Dim]:
    """Gives the dims that some sizes depend on, each once."""
    factors = (f for size in sizes if isinstance(size, Size) for own, _ in size.terms for f in own)
    nested = ([f] if isinstance(f, Dim) else dims_of(f.dividend) for f in factors)
    return list(dict.fromkeys(dim for dims in nested for dim in dims))


def is_ranged(sizes: Iterable[object]) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def least(size: int) -> int:
    return size.least if isinstance(size, Size) else size


def most(size: int) -> int:
    """Gives a size's *capacity*, which no value of it exceeds. Memory and loops are planned for that."""
    return size.most if isinstance(size, Size) else size


def capacities(shape: Iterable[int]) -> tuple[int, ...]:
    return tuple([size.most if isinstance(size, Size) else size for size in shape])


@functools.lru_cache(maxsize=4096)
def span(size: int) -> tuple[int, int]:
    """Gives inclusive bounds on a size. They are exact unless it has quotients or powers."""
    return (-_upper_bound(-size), _upper_bound(size)) if isinstance(size, Size) else (size, size)


def _upper_bound(size: int) -> int:
    """Bounds a size by its values at the corners of the ranges, where a sum of products peaks."""
    pending = [(factors, Fraction(coefficient)) for factors, coefficient in _terms(size)]
    linear: list[tuple[list[Dim], Fraction]] = []
    rest = Fraction()
    while pending:
        factors, scale = pending.pop()
        dims = [factor for factor in factors if isinstance(factor, Dim)]
        if len(set(dims)) == len(factors):
            linear.append((dims, scale))
        elif len(factors) == 1 and isinstance(quotient := factors[0], Quotient):
            # x // n lies between (x - n + 1) / n and x / n.
            pending += [(f, scale * c / quotient.by) for f, c in quotient.dividend.terms]
            rest += max(-scale, Fraction()) * (quotient.by - 1) / quotient.by
        else:
            rest += max(scale * math.prod(ends) for ends in itertools.product(*map(_ends, factors)))
    used = list({dim for dims, _ in linear for dim in dims})
    corners = (dict(zip(used, at, strict=True)) for at in itertools.product(*map(_ends, used)))
    peak = max(
        sum(scale * math.prod(map(at.__getitem__, dims)) for dims, scale in linear)
        for at in corners
    )
    return math.floor(peak + rest)


def _ends(factor: Dim | Quotient) -> tuple[int, int]:
    if isinstance(factor, Dim):
        return factor.least, factor.most
    return factor.dividend.least // factor.by, factor.dividend.most // factor.by


def written_shape(shape: Iterable[int]) -> list[int | str]:
    """Gives a shape for people and for descriptions, in which a run-time size is its formula."""
    return [str(size) if isinstance(size, Size) else size for size in shape]


def size_to_json(size: int) -> Any:
    """Gives an int as it is, and a size as its terms. Each is a coefficient and then its factors."""
    if not isinstance(size, Size):
        return size
    return [
        [scale, *(f.name if isinstance(f, Dim) else [size_to_json(f.dividend), f.by] for f in own)]
        for own, scale in size.terms
    ]


def size_from_json(document: Any, dims: Mapping[str, Dim]) -> int:
    if not isinstance(document, list):
        return operator.index(document)

    def factor(part: Any) -> int:
        return (
            dims[part].size if isinstance(part, str) else size_from_json(part[0], dims) // part[1]
        )

    return sum(math.prod(map(factor, factors), start=scale) for scale, *factors in document)
