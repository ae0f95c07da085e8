"""The final table of a batch."""

import csv
import io
from collections.abc import Iterable, Mapping
from typing import Any

from measure.breakdown import added

COLUMNS = ("name", "count", "match", "latency_s", "total_s", "share", "id", "error")


def summarize(results: Iterable[tuple[str, int, Mapping[str, Any] | None]]) -> dict[str, Any]:
    """Builds the table from each workload's name, count and result so far.

    Workloads that compute the same share one row. The total is of those that have a latency.
    """
    rows: dict[object, dict[str, Any]] = {}
    breakdowns = {}
    for position, (name, count, result) in enumerate(results):
        result = result or {}
        known = {column: result.get(column) for column in COLUMNS}
        known["disturbed"] = result.get("disturbed", False)
        key = result.get("workload_key", position)
        row = rows.setdefault(key, known | {"name": name})
        breakdowns[key] = result.get("breakdown_s", {})
        row["count"] = (row["count"] or 0) + count
        row["total_s"] = row["latency_s"] and row["latency_s"] * row["count"]
    total_s = sum(row["total_s"] or 0 for row in rows.values())
    for row in rows.values():
        row["share"] = row["total_s"] and row["total_s"] / total_s
    return {
        "rows": list(rows.values()),
        "total_s": total_s,
        "breakdown_s": added(breakdowns.values()),
    }


def as_csv(summary: Mapping[str, Any]) -> str:
    """Writes the rows of a summary as CSV, under a header."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows([_inert(row[column]) for column in COLUMNS] for row in summary["rows"])
    return text.getvalue()


def _inert(cell: object) -> object:
    """Puts a quote before text that starts like a formula, which a spreadsheet would run."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
