"""Turns one row of a table into a workload's description, by the names of its columns.

    op      Stride H  stride_w  padding  batch  ...
    conv2d  2         1         1        8      ...

becomes `{"op": "conv2d", "stride": [2, 1], "pad": 1, "n": 8, ...}`.
"""

import difflib
import functools
import inspect
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tensor_ir.errors import WorkloadError, shown
from tensor_ir.fields import choice
from tensor_ir.ops import OPS
from tuner.batch_files.text import LISTS, PER_SIDE, TEXT_PARAMETERS, parse_value

_FIELDS_OF_EVERY_OP = ("name", "count", "dtype", "constants", "outputs", "numerics")
_ALIASES = {
    "operator": "op", "padding": "pad", "pads": "pad", "paddings": "pad", "strides": "stride",
    "dilations": "dilation", "group": "groups", "batch_size": "batch",
}  # fmt: skip
# The headings of other tools, such as SCALE-Sim, Timeloop and DeepBench, without their underscores.
# Each counts only if no other column has the same meaning.
_FOREIGN = {
    "name": ("layername", "layer"),
    "h": ("ifmapheight", "ifmaph", "inputheight", "inputh", "inheight", "inh", "height"),
    "w": ("ifmapwidth", "ifmapw", "inputwidth", "inputw", "inwidth", "inw", "width"),
    "c": ("inchannels", "inputchannels", "ifmapchannels", "numchannels", "channels", "cin"),
    "k": ("numfilter", "numfilters", "outchannels", "outputchannels", "filters", "cout"),
    "r": ("filterheight", "filterh", "kernelheight", "kernelh", "kh", "kernelsize", "filtersize"),
    "s": ("filterwidth", "filterw", "kernelwidth", "kernelw", "kw", "kernelsize", "filtersize"),
    "stride_h": ("hstride", "strideheight"),
    "stride_w": ("wstride", "stridewidth"),
    "dilation_h": ("hdilation",),
    "dilation_w": ("wdilation",),
}
_OF_A_CONVOLUTION = frozenset("chwkrs")  # a table with these columns needs no op
# Those in `PER_SIDE` may be spread over a column for each dimension, and `pad` over one for each side.
_PAD_SIDES = {"d": ("front", "back"), "h": ("top", "bottom"), "w": ("left", "right")}
_WORDS = {"yes": "true", "no": "false"}
_ABSENT = ("", "-", "na", "n/a", "nan", "null", "none")  # cells that mean the default

# An unknown column is a misspelling if difflib finds it this similar to a parameter of this length.
_LEAST_SIMILARITY = 0.82
_SHORTEST_MISSPELT = 4

# 2.000 is 2 in some countries and 2000 in others.
_POINT_THEN_000 = re.compile(r"[1-9]\d{0,2}\.000")
_POINT_OR_COMMA_THEN_000 = re.compile(r"[1-9]\d{0,2}[.,]000")
_WHOLE_WITH_DECIMAL_COMMA = re.compile(r"\d+,0+")  # 512,0
_SURELY_DECIMAL_COMMA = re.compile(r"\d+,(0{1,2}|0{4,})")  # three zeros could be thousands
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}([, '\u00a0\u202f]\d{3})+(\.0+)?")  # 1,024 or 1 024
_FRACTION_WITH_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+(e[+-]?\d+)?", re.I)  # 0,001 or 1,00E-05
_LIST_OF_NUMBERS = re.compile(r"[(\[]?\d+((\s*[,;x]\s*|\s+)\d+)+[)\]]?")  # 2x1, (2, 1) or 2 1


def column_name(heading: str) -> str:
    """Gives a heading's standard spelling: `Stride H`, `stride-h` and `strides_h` are `stride_h`."""
    name = "_".join(re.findall(r"[^\W_]+", heading.lower()))
    if name in _ALIASES:
        return _ALIASES[name]
    stem, underscore, side = name.rpartition("_")
    return _ALIASES.get(stem, stem) + underscore + side


def foreign_columns(names: Sequence[str]) -> dict[str, str]:
    """Gives, for each of our columns that a table lacks, the column that another tool's heading is."""
    squeezed = {name.replace("_", ""): name for name in reversed(names)}
    found = {
        own: next((squeezed[heading] for heading in headings if heading in squeezed), None)
        for own, headings in _FOREIGN.items()
        if own not in names
    }
    return {own: name for own, name in found.items() if name}


def implied_op(names: Collection[str]) -> str | None:
    """Gives the op of a table that has no column for it, if its other columns leave no doubt."""
    is_convolution = set(names) >= _OF_A_CONVOLUTION and not {"op", "d", "t"} & set(names)
    return "conv2d" if is_convolution else None


@functools.cache
def _parameters(op: str) -> list[str]:
    return [*inspect.signature(OPS[op]).parameters, *_FIELDS_OF_EVERY_OP]


@functools.cache
def known_columns() -> frozenset[str]:
    """Gives every column name that means something to at least one op."""
    sides = [*_PAD_SIDES, *(side for pair in _PAD_SIDES.values() for side in pair)]
    per_side = (f"{name}_{side}" for name in PER_SIDE for side in sides)
    return frozenset(["op", *per_side, *(name for op in OPS for name in _parameters(op))])


def describe_row(
    cells: Mapping[str, str], op: str | None, has_decimal_commas: bool
) -> tuple[dict[str, Any], list[str]]:
    """Gives a row's description, and the columns that are filled in but mean nothing to its op.

    `op` is for a row that names none. `has_decimal_commas` is a fact about the whole table.
    """
    unused = {name: text for name, text in cells.items() if text.lower() not in _ABSENT}
    if not (op := unused.pop("op", op)):
        raise WorkloadError("it has no op; fill in the op column, or give --op")
    op = choice("op", op.lower(), OPS)
    parameters = _parameters(op)
    described: dict[str, Any] = {"op": op}
    for name in parameters:
        if name in unused:
            described[name] = _cell_value(name, unused.pop(name), has_decimal_commas)
    dimensions = [dimension for dimension in _PAD_SIDES if dimension in parameters]
    for name in PER_SIDE:
        if name not in parameters:
            continue
        sides = {
            column: _cell_value(column, unused.pop(column), has_decimal_commas)
            for column in _side_columns(name, dimensions)
            if column in unused
        }
        if sides:
            described[name] = _joined(name, sides, dimensions, described.get(name))
    n_is_batch = "n" in parameters and "w" in dimensions  # as in a convolution or a pool
    if n_is_batch and "batch" in unused and "n" not in described:
        described["n"] = _cell_value("n", unused.pop("batch"), has_decimal_commas)
    _refuse_misspellings(unused, [name for name in parameters if name not in described])
    return described, list(unused)


def _refuse_misspellings(columns: Iterable[str], unset: list[str]) -> None:
    """Raises WorkloadError for an unknown column that resembles a parameter which is unset."""
    parameters = tuple(name for name in unset if len(name) >= _SHORTEST_MISSPELT)
    for column in columns:
        if column not in known_columns() and (meant := _resembled(column, parameters)):
            raise WorkloadError(
                f"the column {shown(column)} looks like a misspelt {meant[0]}; rename it"
            )


@functools.lru_cache(maxsize=4096)  # every row asks about the same columns
def _resembled(column: str, parameters: tuple[str, ...]) -> list[str]:
    return difflib.get_close_matches(column, parameters, n=1, cutoff=_LEAST_SIMILARITY)


def _side_columns(name: str, dimensions: list[str]) -> list[str]:
    """Names the columns that may each set a part of a parameter, like `pad_h` and `pad_top`."""
    parts = list(dimensions)
    if name == "pad":
        parts += [side for dimension in dimensions for side in _PAD_SIDES[dimension]]
    return [f"{name}_{part}" for part in parts]


def _joined(name: str, sides: Mapping[str, Any], dimensions: list[str], whole: object) -> list[Any]:
    """Joins the columns for the parts of a parameter into its list.

    A side's own column (`pad_top`) wins over its dimension's (`pad_h`), and that over `whole`, the
    value in the parameter's own column. A list of pads has all the starts and then all the ends.
    """
    if isinstance(whole, list):
        raise WorkloadError(f"it gives both a list in {name} and {next(iter(sides))}; keep one")
    if whole is None:
        whole = 0 if name in ("pad", "output_pad") else 1
    by_dimension = {d: sides.get(f"{name}_{d}", whole) for d in dimensions}
    if name != "pad":
        return list(by_dimension.values())
    starts, ends = [], []
    for dimension, both in by_dimension.items():
        start, end = _PAD_SIDES[dimension]
        starts.append(sides.get(f"pad_{start}", both))
        ends.append(sides.get(f"pad_{end}", both))
    return starts + ends


def _cell_value(name: str, text: str, has_decimal_commas: bool) -> Any:
    """Reads the cell of the column `name`, and refuses a number that could be read in two ways."""
    if name in TEXT_PARAMETERS:
        return text
    ambiguous = _POINT_OR_COMMA_THEN_000 if has_decimal_commas else _POINT_THEN_000
    if ambiguous.fullmatch(text):
        digits = text[: -len(".000")]
        raise WorkloadError(f"{name} is {text}, which may mean {digits} or {digits}000; write one")
    if has_decimal_commas and _WHOLE_WITH_DECIMAL_COMMA.fullmatch(text):
        return int(text.partition(",")[0])
    if name in LISTS:
        if _LIST_OF_NUMBERS.fullmatch(text):
            return [int(number) for number in re.findall(r"\d+", text)]
        return parse_value(name, text)
    if _GROUPED_THOUSANDS.fullmatch(text):
        return int(re.sub(r"\D", "", text.partition(".")[0]))
    if _FRACTION_WITH_DECIMAL_COMMA.fullmatch(text):  # this column holds no lists
        return float(text.replace(",", "."))
    word = text.lower()
    return parse_value(name, _WORDS.get(word, word))


def shows_decimal_comma(cells: Mapping[str, str]) -> bool:
    """Says whether a row proves that its table uses decimal commas.

    In a column that cannot hold a list, `512,0` can only be a number.
    """
    plain = (text for name, text in cells.items() if name in known_columns() and name not in LISTS)
    return any(_SURELY_DECIMAL_COMMA.fullmatch(text) for text in plain)
