"""The final table of a batch."""

import csv
import io
from collections.abc import Iterable, Mapping
from typing import Any

from measure.breakdown import added

COLUMNS = ("name", "count", "match", "latency_s", "total_s", "share", "id", "error")


def summarize(results: Iterable[tuple[str, int, Mapping[str, Any] | None]]) -> dict[str, Any]:
    """From each workload's name, count and result so far. The total is of those with a latency."""
    rows: dict[object, dict[str, Any]] = {}
    breakdowns = {}
    for position, (name, count, result) in enumerate(results):
        known = {column: (result or {}).get(column) for column in COLUMNS}
        key = (result or {}).get("workload_key", position)
        known["disturbed"] = (result or {}).get("disturbed", False)
        row = rows.setdefault(key, known | {"name": name})
        breakdowns[key] = (result or {}).get("breakdown_s", {})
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
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows([_inert(row[column]) for column in COLUMNS] for row in summary["rows"])
    return text.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
