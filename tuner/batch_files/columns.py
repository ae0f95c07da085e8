"""From one row of a table, by its columns' names, to a workload's description."""

import difflib
import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

from tensor_ir.errors import WorkloadError, shown
from tensor_ir.fields import choice
from tensor_ir.ops import OPS
from tuner.batch_files.text import TEXT_PARAMETERS, parse_value

_SHARED = ("name", "count", "dtype", "constants", "outputs", "numerics")
_ALIASES = {
    "operator": "op", "padding": "pad", "pads": "pad", "paddings": "pad", "strides": "stride",
    "dilations": "dilation", "group": "groups", "batch_size": "batch",
}  # fmt: skip
_LISTS = (
    "stride",
    "dilation",
    "pad",
    "output_pad",
    "shape",
    "perm",
    "sizes",
    "constants",
    "outputs",
)
_PAD_SIDES = {"d": ("front", "back"), "h": ("top", "bottom"), "w": ("left", "right")}
_PER_SIDE = ("stride", "dilation", "pad", "output_pad")
_WORDS = {"yes": "true", "no": "false"}
_ABSENT = ("", "-", "na", "n/a", "nan", "null", "none")


def column_name(heading: str) -> str:
    """`Stride H`, `stride-h` and `strides_h` are all `stride_h`."""
    name = "_".join(re.findall(r"[^\W_]+", heading.lower()))
    stem, bar, side = name.rpartition("_")
    return _ALIASES.get(name) or _ALIASES.get(stem, stem) + bar + side


@functools.cache
def _parameters(op: str) -> list[str]:
    return [*inspect.signature(OPS[op]).parameters, *_SHARED]


@functools.cache
def known_columns() -> frozenset[str]:
    sides = [*_PAD_SIDES, *(side for pair in _PAD_SIDES.values() for side in pair)]
    per_side = (f"{name}_{side}" for name in _PER_SIDE for side in sides)
    return frozenset(["op", *per_side, *(name for op in OPS for name in _parameters(op))])


def describe_row(
    cells: Mapping[str, str], op: str | None, has_decimal_commas: bool
) -> tuple[dict[str, Any], list[str]]:
    """Gives the description, and the columns that are filled in but mean nothing to its op."""
    left = {name: text for name, text in cells.items() if text.lower() not in _ABSENT}
    if not (op := left.pop("op", op)):
        raise WorkloadError("it has no op; fill in the op column, or give --op")
    op = choice("op", op.lower(), OPS)
    described: dict[str, Any] = {"op": op}
    for name in _parameters(op):
        if name in left:
            described[name] = _cell_value(name, left.pop(name), has_decimal_commas)
    dimensions = [dimension for dimension in "dhw" if dimension in _parameters(op)]
    for name in (name for name in _PER_SIDE if name in _parameters(op)):
        sides = {
            column: _cell_value(column, left.pop(column), has_decimal_commas)
            for column in _side_columns(name, dimensions)
            if column in left
        }
        if sides:
            described[name] = _joined(name, sides, dimensions, described.get(name))
    if "batch" in left and "n" not in described and "n" in _parameters(op) and "w" in dimensions:
        described["n"] = _cell_value("n", left.pop("batch"), has_decimal_commas)
    unset = tuple(name for name in _parameters(op) if name not in described and len(name) > 3)
    for name in (name for name in left if name not in known_columns()):
        if meant := _resembled(name, unset):
            raise WorkloadError(
                f"the column {shown(name)} looks like a misspelt {meant[0]}; rename it"
            )
    return described, list(left)


@functools.lru_cache(maxsize=4096)  # every row asks about the same columns
def _resembled(column: str, parameters: tuple[str, ...]) -> list[str]:
    return difflib.get_close_matches(column, parameters, 1, 0.82)


def _side_columns(name: str, dimensions: list[str]) -> list[str]:
    ends = [end for dimension in dimensions for end in _PAD_SIDES[dimension] if name == "pad"]
    return [f"{name}_{side}" for side in (*dimensions, *ends)]


def _joined(name: str, sides: Mapping[str, Any], dimensions: list[str], whole: object) -> list[Any]:
    """A side's own column comes first, then its dimension's, then the column for all."""
    if isinstance(whole, list):
        raise WorkloadError(f"it gives both a list in {name} and {next(iter(sides))}; keep one")
    usual = whole if whole is not None else 0 if name.endswith("pad") else 1
    each = [sides.get(f"{name}_{dimension}", usual) for dimension in dimensions]
    if name != "pad":
        return each
    pairs = list(zip(dimensions, each, strict=True))
    return [sides.get(f"pad_{_PAD_SIDES[d][end]}", both) for end in (0, 1) for d, both in pairs]


def _cell_value(name: str, text: str, has_decimal_commas: bool) -> Any:
    if name in TEXT_PARAMETERS:
        return text
    if re.fullmatch(
        r"[1-9]\d{0,2}\.000" if not has_decimal_commas else r"[1-9]\d{0,2}[.,]000", text
    ):
        raise WorkloadError(
            f"{name} is {text}, which may mean {text[:-4]} or {text[:-4]}000; write one"
        )
    if has_decimal_commas and re.fullmatch(r"\d+,0+", text):
        return int(text.partition(",")[0])
    if name not in _LISTS and re.fullmatch(r"[1-9]\d{0,2}([, '\u00a0\u202f]\d{3})+(\.0+)?", text):
        return int(re.sub(r"\D", "", text.partition(".")[0]))
    if name in _LISTS and re.fullmatch(r"[(\[]?\d+((\s*[,;x]\s*|\s+)\d+)+[)\]]?", text):
        return [int(number) for number in re.findall(r"\d+", text)]
    return parse_value(name, text if name in _LISTS else _WORDS.get(text.lower(), text.lower()))


def shows_decimal_comma(cells: Mapping[str, str]) -> bool:
    """In a column that cannot hold a list, `512,0` can only be a number."""
    plain = (text for name, text in cells.items() if name in known_columns() and name not in _LISTS)
    return any(re.fullmatch(r"\d+,(0{1,2}|0{4,})", text) for text in plain)
