"""Reads the equation of an Einsum node."""

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from model_graph.onnx.failures import MalformedError
from tensor_ir.ops.contractions import implicit_result

_TERM = re.compile(r"([A-Za-z]*+)(\.\.\.)?([A-Za-z]*+)")


class Equation(NamedTuple):
    """An equation gives each dimension a letter, or a negative number if an ellipsis stands for it."""

    terms: list[list[Hashable]]
    result: list[Hashable]
    shape: tuple[int, ...]  # of the result


def parse_equation(text: str, shapes: Sequence[Sequence[int]]) -> Equation:
    """Reads an equation like `...ij,...jk` for inputs of these shapes. Raises MalformedError."""
    left, arrow, right = text.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(shapes):
        raise MalformedError("its equation needs one term for each input")
    terms = [
        _letters(term, len(shape)) for term, shape in zip(left.split(","), shapes, strict=True)
    ]
    sizes: dict[Hashable, int] = {}
    for letters, shape in zip(terms, shapes, strict=True):
        own = dict(zip(letters, shape, strict=True))
        for letter, size in zip(letters, shape, strict=True):
            known = sizes.get(letter, 1)
            if size != own[letter] or (size != known and 1 not in (size, known)):
                raise MalformedError("its equation gives one letter two sizes")
            sizes[letter] = known if size == 1 else size
    if not arrow:
        right = "..." + implicit_result(left)
    unnamed = sum(isinstance(letter, int) for letter in sizes)
    result = _letters(right, len(right.replace("...", "")) + unnamed)
    if len(set(result)) < len(result) or not all(letter in sizes for letter in result):
        raise MalformedError("the result of its equation repeats a letter, or has a new one")
    return Equation(terms, result, tuple(sizes[letter] for letter in result))


def _letters(term: str, rank: int) -> list[Hashable]:
    """Gives the letters of one term: `a...b` at rank 4 is `["a", -2, -1, "b"]`."""
    if not (found := _TERM.fullmatch(term)):
        raise MalformedError("its equation may hold only letters, and one ellipsis in each term")
    first, ellipsis, last = found.groups()
    unnamed = rank - len(first + last)
    if unnamed < 0 or (unnamed and not ellipsis):
        raise MalformedError("a term of its equation does not fit its tensor's rank")
    return [*first, *range(-unnamed, 0), *last]
