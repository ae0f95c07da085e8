"""The final table of a batch."""

from collections.abc import Iterable, Mapping
from typing import Any

from measure.breakdown import added
from tuner.spreadsheets import csv_text

COLUMNS = ("name", "count", "match", "latency_s", "total_s", "share", "id", "error")


def summarize(results: Iterable[tuple[str, int, Mapping[str, Any] | None]]) -> dict[str, Any]:
    """Builds the table from each workload's name, count and result so far.

    Workloads that compute the same share one row. The total is of those that have a latency, and
    is `partial` unless all do.
    """
    rows: dict[object, dict[str, Any]] = {}
    breakdowns = {}
    for position, (name, count, result) in enumerate(results):
        result = result or {}
        known = {column: result.get(column) for column in COLUMNS}
        known |= {"name": name, "disturbed": result.get("disturbed", False), "positions": []}
        key = result.get("workload_key", position)
        row = rows.setdefault(key, known)
        breakdowns[key] = result.get("breakdown_s", {})
        row["positions"].append(position)
        row["count"] = (row["count"] or 0) + count
        row["total_s"] = row["latency_s"] and row["latency_s"] * row["count"]
    total_s = sum(row["total_s"] or 0 for row in rows.values())
    for row in rows.values():
        row["share"] = row["total_s"] and row["total_s"] / total_s
    return {
        "rows": list(rows.values()),
        "total_s": total_s,
        "partial": not all(row["latency_s"] for row in rows.values()),
        "breakdown_s": added(breakdowns.values()),
    }


def as_csv(summary: Mapping[str, Any]) -> str:
    """Writes the rows of a summary as CSV, under a header."""
    return csv_text([COLUMNS, *([row[column] for column in COLUMNS] for row in summary["rows"])])
