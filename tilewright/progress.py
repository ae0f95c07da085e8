"""Shows a tuning run's progress on stderr: live in a terminal, else a line every two seconds."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tensor_ir.task import Task
from tuner.outcome import Progress
from tuner.units import format_seconds

_REDRAW_S, _LOG_S = 0.1, 2.0


def describe_progress(progress: Progress) -> str:
    """Gives one line, such as `8 s left, 40 trials (1 failed), best 1.2 ms`, and the phase."""
    parts = [] if progress.remaining_s is None else [f"{progress.remaining_s:.0f} s left"]
    parts.append(
        f"{progress.trials} trials"
        + (f" ({progress.failures} failed)" if progress.failures else "")
    )
    if progress.best_s:
        parts.append(f"best {format_seconds(progress.best_s)}")
    if progress.peak_share:
        parts.append(f"{progress.peak_share:.0%} of peak")
    return ", ".join([*parts, progress.phase])


def result_line(elapsed_s: float, trials: int, result: Mapping[str, Any]) -> str:
    """Gives the line that reports a workload's result after each slice of a batch."""
    if result.get("error"):
        what = f"failed: {result['error']}"
    else:
        what = format_seconds(result["latency_s"]) if result["latency_s"] else result["match"]
        what += " (disturbed)" if result.get("disturbed") else ""
    return f"{elapsed_s:5.0f} s, {trials} trials: {result['name']} {what}"


@contextmanager
def live_line(title: str, is_quiet: bool = False) -> Iterator[Callable[..., None]]:
    """Opens a display, and yields the function to call with the time, the share done and a text."""
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, quiet=is_quiet)
    console.print(title, soft_wrap=True)
    next_s = 0.0
    # Drawing happens between trials. A refresh thread would run while a kernel is being timed.
    with Live(
        Text("starting"), console=console, auto_refresh=False, transient=True, redirect_stdout=False
    ) as live:

        def show(elapsed_s: float, fraction: float, text: str, is_due: bool = False) -> None:
            nonlocal next_s
            if elapsed_s < next_s and not is_due:
                return
            next_s = elapsed_s + (_REDRAW_S if console.is_terminal else _LOG_S)
            if not console.is_terminal:
                console.print(text, soft_wrap=True)
                return
            row = Table.grid(padding=(0, 1))
            row.add_row(ProgressBar(1, fraction, width=14), Text(text))
            live.update(row, refresh=True)

        yield show


@contextmanager
def progress_display(task: Task) -> Iterator[Callable[[Progress], None]]:
    """Opens the display, and yields the function to call with each report of progress."""
    with live_line(f"Tuning {task.workload.name} on {task.target}") as show:

        def show_progress(progress: Progress) -> None:
            text = describe_progress(progress)
            show(progress.elapsed_s, progress.fraction, text, is_due=progress.phase == "finals")

        yield show_progress
