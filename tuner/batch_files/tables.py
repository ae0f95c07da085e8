"""Reads batches in CSV and TSV, as people and spreadsheets save them.

A table may have title rows above its header, and comments, blank rows and repeated headers below
it.
"""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tensor_ir.entries import Entry
from tensor_ir.errors import InputError, shown
from tuner.batch_files.columns import (
    column_name,
    describe_row,
    foreign_columns,
    implied_op,
    known_columns,
    shows_decimal_comma,
)
from tuner.batch_files.listing import Listing

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 50  # the header is looked for in this many lines
_HEADER_CHARACTERS = 100_000  # the CSV reader refuses a cell that is much longer


class _Header(NamedTuple):
    line: int  # counted from 1
    delimiter: str
    headings: list[str]  # as they are written


def read_table(text: str, what: str, op: str | None) -> Listing:
    """Lists a workload for each row, except that a row with a count of 0 is listed as skipped."""
    header = _find_header(text, what)
    names = [column_name(heading) for heading in header.headings]
    foreign = foreign_columns(names)
    for name, count in Counter(names).items():
        if count > 1 and (name in known_columns() or name in foreign.values()):
            raise InputError(
                f"{what}, row {header.line}: there are two columns for {name}; keep one"
            )
    rows = _named_rows(text, what, header, names)
    for row in rows.values():
        row |= {own: row.get(name, "") for own, name in foreign.items()}
        for name in foreign.values():
            row.pop(name, None)
    op = op or implied_op([*names, *foreign])
    has_decimal_commas = any(map(shows_decimal_comma, rows.values()))
    listing = Listing()
    ignored = set(names) - known_columns() - {"", *foreign.values()}
    for line, row in rows.items():
        try:
            description, meaningless = describe_row(row, op, has_decimal_commas)
            ignored.update(foreign.get(name, name) for name in meaningless)
            if description.get("count") == 0:
                listing.skipped.append(
                    {"name": row.get("name") or f"row {line}", "reason": "its count is 0"}
                )
            else:
                listing.entries.append(Entry.parse(description))
        except (InputError, ValueError) as error:
            raise InputError(f"{what}, row {line}: {error}") from None
    columns = zip(header.headings, names, strict=True)
    listing.ignored_columns = [heading for heading, name in columns if name in ignored]
    return listing


def _named_rows(
    text: str, what: str, header: _Header, names: list[str]
) -> dict[int, dict[str, str]]:
    """Gives the rows by their line numbers, each with its cells by the names of their columns."""
    width = max(place for place, name in enumerate(names, 1) if name)
    rows = {}
    for line, cells in _rows(text, header.delimiter, what, header.line):
        if len(cells) < width or any(cells[len(names) :]):
            raise InputError(
                f"{what}, row {line}: it has {len(cells)} cell(s), and the header has {width}; "
                f"put a cell that contains {shown(header.delimiter)} in quotes"
            )
        if list(map(column_name, cells)) != names:  # tables that were joined repeat their header
            rows[line] = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    return rows


def _find_header(text: str, what: str) -> _Header:
    """Finds the line and the delimiter that give the most known columns, and at least two.

    A line that starts with `#` is the header only if no other is: NumPy writes `# m,n,k`, and a
    column of row numbers is often headed `#`.
    """
    best, best_rank = None, (False, 0)
    for line, content in enumerate(text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS], 1):
        for delimiter in _DELIMITERS:
            start = [content[:_HEADER_CHARACTERS]]
            cells = next(csv.reader(start, delimiter=delimiter, skipinitialspace=True), [])
            names = [*map(column_name, cells)]
            known = len(known_columns().intersection(names)) + len(
                {*foreign_columns(names).values()}
            )
            rank = not _is_comment(content), known
            if known > 1 and rank > best_rank:
                best, best_rank = _Header(line, delimiter, [cell.strip() for cell in cells]), rank
    if best is None:
        raise InputError(
            f"{what} has no header row that names an op's parameters, such as op,m,n,k"
        )
    return best


def _is_comment(line: str) -> bool:
    return line.lstrip(" \u00a0").startswith("#")


def _rows(text: str, delimiter: str, what: str, after: int) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the cells of each row below line `after`.

    Blank rows and comments are left out. A comment never reaches the CSV reader, where a quote in
    it would swallow the rows below.
    """
    lines = enumerate(io.StringIO(text), 1)

    def continued(number: int, first: str) -> Iterator[str]:
        """Yields a row's first line, and as many more as a quoted cell makes the reader ask for."""
        yield first
        for _, line in lines:
            yield line
        raise InputError(f"{what}, row {number}: a quote is opened here and never closed")

    for number, line in lines:
        if number <= after or _is_comment(line):
            continue
        try:
            reader = csv.reader(continued(number, line), delimiter=delimiter, skipinitialspace=True)
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error as error:
            raise InputError(f"{what}, row {number}: {error}") from None
        # A spreadsheet saves a comment as one cell, which it may quote.
        if any(cells[1:]) or (any(cells) and not _is_comment(cells[0])):
            yield number, cells
