"""What was replaced, what was left and why, and the time of each."""

from collections import deque
from typing import NamedTuple

from tilewright.cli.reports import columns
from tilewright.units import format_seconds


class Row(NamedTuple):
    name: str
    reason: str | None = None  # why it is left to PyTorch; None if it is replaced
    match: str | None = None
    eager_s: float | None = None
    kernel_s: float | None = None


class GraphReport(NamedTuple):
    """Of one graph at one set of input shapes. Times are from its first call, with warm caches."""

    shapes: list[tuple[int, ...]]
    rows: list[Row]

    def __str__(self) -> str:
        alike: dict[tuple[object, ...], list[Row]] = {}
        for row in self.rows:
            alike.setdefault(
                (row.name.partition(" ")[2] or row.name, *row[1:3], row.kernel_s), []
            ).append(row)
        table: list[list[object]] = [["what", "count", "eager", "ours", ""]]
        for first, *others in alike.values():
            totals = (
                sum(getattr(row, field) or 0 for row in (first, *others))
                for field in ("eager_s", "kernel_s")
            )
            verdict = f"left: {first.reason}" if first.reason else f"replaced ({first.match})"
            table.append(
                [
                    first.name,
                    1 + len(others),
                    *(format_seconds(s) if s else "" for s in totals),
                    verdict,
                ]
            )
        return f"A graph with inputs {self.shapes}\n{columns(table, right=(1, 2, 3))}"


latest: deque[GraphReport] = deque(maxlen=64)


def torch_reports() -> list[GraphReport]:
    """Of the latest graphs that `torch.compile(backend="tilewright")` has run, the newest last."""
    return list(latest)
