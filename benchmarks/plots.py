"""Draws the results of `benchmarks.libraries`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_WIDTH_INCHES, _ROW_INCHES, _MARGIN_INCHES = 6.5, 0.2, 0.8
_AHEAD, _BEHIND = "tab:blue", "tab:red"


def draw_speedups(results: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Draws a bar for each workload, from 1 to its speed over the fastest peer."""
    ordered = sorted(results, key=lambda result: result["speedup"])
    speedups, rows = [result["speedup"] for result in ordered], range(len(ordered))
    size = _WIDTH_INCHES, _MARGIN_INCHES + _ROW_INCHES * len(ordered)
    axes = (figure := Figure(size, layout="constrained")).subplots()
    colours = [_AHEAD if speedup >= 1 else _BEHIND for speedup in speedups]
    bars = axes.barh(rows, [speedup - 1 for speedup in speedups], left=1, color=colours)
    axes.bar_label(bars, [f"{speedup:.2f}" for speedup in speedups], padding=2)
    axes.set_yticks(rows, [result["name"] for result in ordered], parse_math=False)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.25, y=0.01)
    axes.set_xlabel("speed over that of the fastest peer")
    figure.savefig(path)
