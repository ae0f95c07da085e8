"""Reads the fields that make a workload's sizes vary: `dims`, `requires` and `expected`."""

import ast
import keyword
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tensor_ir import limits
from tensor_ir.errors import InputError, WorkloadError, alternatives, shown
from tensor_ir.fields import listed, whole_number
from tensor_ir.language.indices import as_index
from tensor_ir.language.source import Line
from tilewright_runtime.sizes import MOST_DIMS, Dim, Size, least, most
from tilewright_runtime.sizing import Condition

Dims: TypeAlias = Mapping[str, int]  # a number or a `Size`, by its name
Expected: TypeAlias = Mapping[str, tuple[int, ...]]  # samples of some dims' values, by their names

_RANGE = re.compile(r"\s*(\d{1,15})\s*(?:\.\.|…)\s*(\d{1,15})\s*", re.ASCII)
_NAME = re.compile(r"[^\W\d]")
_Error = type[InputError]


def is_identifier(name: object) -> bool:
    return (
        isinstance(name, str)
        and name.isidentifier()
        and unicodedata.is_normalized("NFKC", name)  # as Python's parser spells it
        and not keyword.iskeyword(name)
    )


def size_or_range(
    name: str, value: object, what: str = "", lowest: int = 1, error: _Error = WorkloadError
) -> int:
    """Gives a whole number as it is, and a range such as "1..512" or [1, 512] as the size `name`."""
    what = what or name
    if isinstance(value, Size):
        if value.least < lowest:
            raise error(f"{what} must be at least {lowest}, but {value} may be {value.least}")
        return value
    if isinstance(value, str) and (found := _RANGE.fullmatch(value)):
        value = [int(end) for end in found.groups()]
    elif isinstance(value, str) and ".." in value:
        raise error(f"{what} must be a whole number or a range like 1..512, not {shown(value)}")
    if not (isinstance(value, list | tuple) and len(value) == 2):
        return whole_number(what, value, lowest, error=error)
    first = whole_number(f"the start of the range of {what}", value[0], lowest, error=error)
    last = whole_number(f"the end of the range of {what}", value[1], max(first, 1), error=error)
    return Dim(name, first, last).size


def parse_dims(declared: object, error: _Error = WorkloadError) -> dict[str, int]:
    """Checks a mapping from names to numbers and ranges. A dim may be 0, as an empty cache's length is."""
    if not isinstance(declared, Mapping):
        raise error(f"dims must map each name to a number or a range, not {shown(declared)}")
    dims = {
        name: size_or_range(str(name), value, f"the size {shown(name)}", 0, error)
        for name, value in declared.items()
    }
    if (count := sum(isinstance(size, Size) for size in dims.values())) > MOST_DIMS:
        raise error(f"{count} sizes are ranges; the limit is {MOST_DIMS}")
    return dims


def model_dims(declared: object) -> dict[str, int]:
    """Checks the `dims` of a model, in which a size may also be a formula of the others."""
    if not isinstance(declared := {} if declared is None else declared, Mapping):
        raise InputError(
            f"dims must map each symbolic size to a number or a range, not {shown(declared)}"
        )
    formulas = {n: v for n, v in declared.items() if isinstance(v, str) and _NAME.search(v)}
    own = parse_dims({n: v for n, v in declared.items() if n not in formulas}, InputError)
    dims = own | {name: formula_of(text, own) for name, text in formulas.items()}
    for name, size in dims.items():
        if size is None or most(size) < 1 or least(size) < 0:
            raise InputError(
                f"the size {shown(name)} must be a whole number from 1, a range like 1..512 or a "
                f"formula of the other sizes, not {shown(declared[name])}"
            )
    return {name: size for name in declared if (size := dims[name]) is not None}


def parse_size(what: str, value: object, dims: Dims) -> int:
    """Checks one size of a shape, which is a number or a formula of the `dims`, such as "p + t"."""
    if isinstance(value, str) and _RANGE.fullmatch(value):
        raise WorkloadError(f'{what} is a range, which needs a name: "dims": {{"t": "{value}"}}')
    if not (isinstance(value, Size) or (isinstance(value, str) and dims)):
        return whole_number(what, value)
    size = value if isinstance(value, Size) else _formula(what, _syntax(what, value), dims)
    if least(size) < (0 if isinstance(size, Size) else 1) or most(size) < 1:
        raise WorkloadError(f"{what} must be positive, but {value} may be {least(size)}")
    return size


def formula_of(text: str, dims: Dims) -> int | None:
    """Gives the size that a text such as "past + 1" is in terms of the dims, or None if it is no formula."""
    try:
        return _formula("a size", _syntax("a size", text), dims)
    except InputError:
        return None


def parse_conditions(requires: object, dims: Dims) -> list[Condition]:
    """Checks a list of comparisons of the dims, such as "m <= n"."""
    texts = listed("requires", requires)
    if len(texts) > limits.CONDITIONS:
        raise WorkloadError(f"requires has {len(texts)} entries; the limit is {limits.CONDITIONS}")
    conditions = []
    for text in texts:
        match _syntax("each of requires", text):
            case ast.Compare(left, [ast.LtE() | ast.Lt() | ast.GtE() | ast.Gt() as sign], [right]):
                sides = [_formula("each side in requires", side, dims) for side in (left, right)]
                lesser, greater = sides if isinstance(sign, ast.Lt | ast.LtE) else sides[::-1]
                conditions.append(Condition(lesser + isinstance(sign, ast.Lt | ast.Gt), greater))
            case _:
                raise WorkloadError(f'requires takes comparisons like "m <= n", not {shown(text)}')
    return conditions


def parse_expected(
    given: object, dims: Sequence[Dim], error: _Error = WorkloadError
) -> dict[str, tuple[int, ...]]:
    """Checks the values that each dim is expected to have. One that is listed twice counts twice."""
    if not isinstance(given, Mapping):
        raise error(f"expected must map sizes to lists of their values, not {shown(given)}")
    named, expected = {dim.name: dim for dim in dims}, {}
    for name, values in given.items():
        if name not in named:
            raise error(
                f"expected names {shown(name)}, which is no range; {alternatives(name, named)}"
            )
        samples = values if isinstance(values, list | tuple | range) else [values]
        if not 1 <= len(samples) <= limits.EXPECTED_VALUES:
            raise error(f"expected takes from 1 to {limits.EXPECTED_VALUES:,} values of {name}")
        _, first, last = named[name]
        expected[name] = tuple(
            sorted(whole_number(f"an expected {name}", n, first, last, error) for n in samples)
        )
    return expected


def _syntax(what: str, text: object) -> ast.expr:
    """Parses a formula, with the limits of a program's line."""
    if isinstance(text, str) and len(text) <= limits.SIZE_CHARACTERS and text.isprintable():
        try:
            return Line(1, f"_ = {text}").assignment(limits.NESTING).value
        except WorkloadError:
            pass
    raise WorkloadError(f"{what} must be a short formula of the dims, not {shown(text)}")


def _formula(what: str, node: ast.expr, dims: Dims) -> int:
    for part in ast.walk(node):
        if isinstance(part, ast.Name) and part.id not in dims:
            raise WorkloadError(
                f"{what} uses the unknown size {part.id}; {alternatives(part.id, dims)}"
            )
    index = as_index(Line(1, f"_ = {ast.unparse(node)}", dims), node, {})
    if index is None or (size := index.as_size) is None:
        raise WorkloadError(
            f"{what} may use + - * on sizes, and // by a number, unlike {shown(ast.unparse(node))}"
        )
    return size
