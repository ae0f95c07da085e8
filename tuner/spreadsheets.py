"""Writes CSV in which users' text stays text when a spreadsheet opens it."""

import csv
import io
from collections.abc import Iterable


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: object) -> object:
    """Puts a quote before text that starts like a formula, which a spreadsheet would run."""
    if not isinstance(cell, str):
        return cell
    cell = cell.replace("\r", " ")  # the writer would not quote it, and it would start a new row
    cell = cell.encode(errors="replace").decode()  # JSON can spell half a surrogate pair
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
