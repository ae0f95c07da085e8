"""CSV and TSV, as people and spreadsheets save them."""

import csv
import io
from collections import Counter
from collections.abc import Iterator

from tensor_ir.entries import Entry
from tensor_ir.errors import InputError, shown
from tuner.batch_files.columns import (
    column_name,
    describe_row,
    known_columns,
    shows_decimal_comma,
)
from tuner.batch_files.listing import Listing

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 50  # at most, above the header
_HEADER_CHARACTERS = 100_000  # the CSV reader refuses a cell that is much longer


def read_table(text: str, what: str, op: str | None) -> Listing:
    delimiter, header_line, headings = _header(text, what)
    names = [column_name(heading) for heading in headings]
    if twice := [name for name, n in Counter(names).items() if n > 1 and name in known_columns()]:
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
    """The delimiter and the row that give the most known columns.

    A row that starts with `#` is the header only if no other is: NumPy writes `# m,n,k`, and a
    column of row numbers is often headed `#`.
    """
    found = []
    for line, content in enumerate(text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS], 1):
        for delimiter in _DELIMITERS:
            start = [content[:_HEADER_CHARACTERS]]
            cells = next(csv.reader(start, delimiter=delimiter, skipinitialspace=True), [])
            known = len(known_columns().intersection(map(column_name, cells)))
            if known > 1:
                rank = not _is_comment(content), known
                found.append((rank, (delimiter, line, [cell.strip() for cell in cells])))
    if not found:
        raise InputError(
            f"{what} has no header row that names an op's parameters, such as op,m,n,k"
        )
    return max(found, key=lambda candidate: candidate[0])[1]


def _is_comment(line: str) -> bool:
    return line.lstrip(" \u00a0").startswith("#")


def _rows(text: str, delimiter: str, what: str, after: int) -> Iterator[tuple[int, list[str]]]:
    """Each with the number of its line. Blank rows and comments are left out.

    A comment never reaches the CSV reader, where a quote in it would swallow the rows below.
    """
    lines = enumerate(io.StringIO(text), 1)

    def continued(number: int, first: str) -> Iterator[str]:
        """The row's first line, and as many more as a quoted cell makes the reader ask for."""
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
