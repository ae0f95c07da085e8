"""Reports what was replaced, what was left and why, and the time of each."""

import textwrap
from collections import deque
from typing import NamedTuple

from tilewright.cli.reports import columns
from tilewright.pytorch import background
from tuner.units import format_seconds

_KEPT_REPORTS = 64
_LONGEST_NAME = 80  # characters in the table; a row has its whole name


class Row(NamedTuple):
    """A row reports on one region, or on one operator that has no kernel."""

    name: str
    reason: str | None = None  # why it is left to PyTorch; None if it is replaced
    match: str | None = None  # how the least sure of its kernels was found; None if it has none
    eager_s: float | None = None
    kernel_s: float | None = None
    error: float | None = (
        None  # in a lower precision: against eager, as a share of that result's length
    )
    instructions: tuple[str, ...] = ()  # for dot products


class GraphReport(NamedTuple):
    """A GraphReport covers one graph at one set of input shapes, or for the ranges around those.

    Its times are from when it was compiled. Printed, rows that are alike share a line.
    """

    shapes: list[tuple[int, ...]]
    rows: list[Row]

    def __str__(self) -> str:
        alike: dict[tuple[object, ...], list[Row]] = {}
        for row in self.rows:
            # A region's name is that of its first node, a space, and then its operators.
            operators = row.name.partition(" ")[2] or row.name
            alike.setdefault((operators, row.reason, row.match, row.kernel_s), []).append(row)
        table: list[list[object]] = [["what", "count", "eager", "ours", ""]]
        table += map(_table_line, alike.values())
        return f"A graph with inputs {self.shapes}\n{columns(table, right=(1, 2, 3))}"


def _table_line(rows: list[Row]) -> list[object]:
    """Gives one line of the table for rows that are alike, with their times added up."""
    first = rows[0]
    totals_s = sum(row.eager_s or 0 for row in rows), sum(row.kernel_s or 0 for row in rows)
    times = [format_seconds(total_s) if total_s else "" for total_s in totals_s]
    verdict = f"left: {first.reason}" if first.reason else f"replaced ({first.match})"
    if not first.reason and (first.instructions or first.error):
        verdict += f" with {', '.join(first.instructions) or 'float32 arithmetic'}"
    if errors := [row.error for row in rows if row.error and not row.reason]:
        verdict += f", error {max(errors):.2%}"
    name = textwrap.shorten(first.name.replace("+", " +"), _LONGEST_NAME, placeholder=" ...)")
    return [name.replace(" +", "+"), len(rows), *times, verdict]


latest: deque[GraphReport] = deque(maxlen=_KEPT_REPORTS)


def torch_reports() -> list[GraphReport]:
    """Gives the reports on the latest graphs of `torch.compile(backend="tilewright")`, newest last.

    It first waits for the graphs that are being compiled in the background.
    """
    background.wait_for_all()
    return list(latest)
