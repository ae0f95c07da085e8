"""The final table of a batch, for people or for programs."""

from collections.abc import Mapping
from typing import Any, Literal

from db.jobs import ACTIVE
from tensor_ir.errors import InputError
from tilewright.cli import reports
from tuner.summary import as_csv
from tuner.units import format_seconds

Style = Literal["text", "json", "csv"]


def style(as_json: bool, as_csv: bool) -> Style:
    if as_json and as_csv:
        raise InputError("--json and --csv exclude each other")
    return "json" if as_json else "csv" if as_csv else "text"


def report(summary: Mapping[str, Any], chosen: Style, document: Mapping[str, Any]) -> str:
    """As JSON, the summary comes with the fields of `document`."""
    if chosen != "text":
        return (
            reports.as_json({**document, **summary})
            if chosen == "json"
            else as_csv(summary).rstrip("\n")
        )
    rows: list[list[object]] = [["name", "count", "latency", "total", "share", ""]]
    missing = "no result yet" if document.get("state") in ACTIVE else "never reached"
    for row in summary["rows"]:
        figures = [""] * 3
        if row["latency_s"]:
            figures = [
                *map(format_seconds, (row["latency_s"], row["total_s"])),
                f"{row['share']:.1%}",
            ]
        note = f"not tuned; {row['match'] or missing}" * (not row["latency_s"])
        if row.get("disturbed"):
            note = "disturbed: timed on a busy machine"
        rows.append(
            [
                row["name"],
                row["count"],
                *figures,
                f"failed: {row['error']}" if row["error"] else note,
            ]
        )
    count = sum(row["count"] for row in summary["rows"] if row["latency_s"])
    total = format_seconds(summary["total_s"]) if count else None
    measured = sum(bool(row["latency_s"]) for row in summary["rows"])
    covered = f"partial: only {measured} of {len(summary['rows'])} workloads have a latency"
    rows.append(["total", count, None, total, None, covered if measured < len(rows) - 1 else None])
    spent = reports.breakdown_line(summary["breakdown_s"])
    return reports.columns(rows, right=(1, 2, 3, 4)) + f"\n\ntuning time: {spent}" * bool(spent)
