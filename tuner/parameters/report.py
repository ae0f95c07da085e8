"""Reports on a study's trials: as a summary that does not grow with their number, or whole as CSV."""

import heapq
import math
from collections.abc import Sequence
from typing import Any

from db.studies import Result
from tuner.parameters.effects import effects, shown_value
from tuner.spreadsheets import csv_text

_MOST_DOTS, _MOST_ROWS = 1000, 10


def report(results: Sequence[Result]) -> dict[str, Any]:
    """Gives a study's progress, its fastest and its latest failed trials, and each parameter's effect.

    Trials are numbered from 1. `records` are those that beat all before them.
    """
    timed = [(n, r.latency_s) for n, r in enumerate(results, 1) if r.latency_s is not None]
    failed = [n for n, result in enumerate(results, 1) if result.latency_s is None]
    records, least_s = [], math.inf
    for number, latency_s in timed:
        if latency_s < least_s:
            records.append((number, least_s := latency_s))
    fastest = [n for n, _ in heapq.nsmallest(_MOST_ROWS, timed, key=lambda pair: pair[1])]

    def rows(numbers: Sequence[int]) -> list[dict[str, Any]]:
        return [{"number": n} | results[n - 1]._asdict() for n in numbers]

    return {
        "trials": len(results),
        "failures": len(failed),
        "records": records[: -1 : len(records) // _MOST_DOTS + 1] + records[-1:],
        "sample": timed[:: len(timed) // _MOST_DOTS + 1],
        "fastest": rows(fastest),
        "failed": rows(failed[: -_MOST_ROWS - 1 : -1]),
        "parameters": effects(results),
    }


def as_csv(results: Sequence[Result]) -> str:
    """Writes a row for each trial, with a column for each parameter that any of them has."""
    names = list(dict.fromkeys(name for result in results for name in result.config))
    rows = (
        [number, *(_cell(config.get(name, "")) for name in names), latency_s, detail]
        for number, (config, latency_s, detail) in enumerate(results, 1)
    )
    return csv_text([["trial", *names, "latency_s", "failure"], *rows])


def _cell(value: object) -> object:
    """Leaves a number as it is, so that a negative one is not taken for a formula."""
    return value if type(value) in (int, float) else shown_value(value)
