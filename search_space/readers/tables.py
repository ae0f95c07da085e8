"""CSV and TSV, as people and spreadsheets save them."""

import csv
import io
from collections.abc import Iterator

from search_space.entries import Entry
from search_space.errors import InputError, shown
from search_space.readers.columns import (
    column_name,
    describe_row,
    known_columns,
    shows_decimal_comma,
)
from search_space.readers.listing import Listing

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 50  # at most, above the header


def read_table(text: str, what: str, op: str | None) -> Listing:
    delimiter, header_line, headings = _header(text, what)
    names = [column_name(heading) for heading in headings]
    if twice := [name for name in names if names.count(name) > 1 and name in known_columns()]:
        raise InputError(
            f"{what}, row {header_line}: there are two columns for {twice[0]}; keep one"
        )
    width = max(place for place, name in enumerate(names, 1) if name)
    rows = {}
    for line, cells in _rows(text, delimiter, what, header_line):
        if len(cells) < width or any(cells[len(names) :]):
            raise InputError(
                f"{what}, row {line}: it has {len(cells)} cell(s), and the header has {width}; "
                f"put a cell that contains {shown(delimiter)} in quotes"
            )
        if list(map(column_name, cells)) != names:  # tables that were joined repeat their header
            rows[line] = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    listing, unused = Listing(), set[str]()
    has_decimal_commas = any(map(shows_decimal_comma, rows.values()))
    for line, row in rows.items():
        try:
            description, meaningless = describe_row(row, op, has_decimal_commas)
            unused.update(meaningless)
            if description.get("count") == 0:
                listing.skipped.append(
                    {"name": row.get("name") or f"row {line}", "reason": "its count is 0"}
                )
            else:
                listing.entries.append(Entry.parse(description))
        except (InputError, ValueError) as error:
            raise InputError(f"{what}, row {line}: {error}") from None
    unused |= set(names) - known_columns() - {""}
    listing.ignored_columns = [h for h, name in zip(headings, names, strict=True) if name in unused]
    return listing


def _header(text: str, what: str) -> tuple[str, int, list[str]]:
    """The delimiter and the row that give the most known columns."""
    best: tuple[int, str, int, list[str]] = (1, "", 0, [])
    for line, content in enumerate(text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS], 1):
        for delimiter in _DELIMITERS:
            cells = next(
                csv.reader([content[:100_000]], delimiter=delimiter, skipinitialspace=True), []
            )
            known = len(known_columns().intersection(map(column_name, cells)))
            if known > best[0]:
                best = known, delimiter, line, [cell.strip() for cell in cells]
    if not best[1]:
        raise InputError(
            f"{what} has no header row that names an op's parameters, such as op,m,n,k"
        )
    return best[1:]


def _rows(text: str, delimiter: str, what: str, after: int) -> Iterator[tuple[int, list[str]]]:
    """Each with the number of its line. Blank rows and comments are left out."""
    body = "\n".join(text.split("\n")[after:])
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not (cells[0].startswith("#") and not any(cells[1:])):
                yield after + reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{what}, row {after + reader.line_num}: {error}") from None
