"""Reports on a study's trials: as a summary that does not grow with their number, or whole as CSV."""

import heapq
import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from db.studies import Studies
from tuner.parameters.effects import effects, shown_value
from tuner.spreadsheets import csv_text

_MOST_DOTS, _MOST_ROWS = 1000, 10
_MOST_FITTED = 2000  # of a longer study, so many evenly spread trials give the effects


def report(studies: Studies, key: str, device: str) -> dict[str, Any] | None:
    """Gives a study's progress, its fastest and its latest failed trials, and each parameter's effect.

    Trials are numbered from 1, and `records` are those that beat all before them. It gives None if
    there is no trial.
    """
    if not (latencies := studies.latencies(key, device)):
        return None
    ids = list(latencies)
    timed = [(n, s) for n, s in enumerate(latencies.values(), 1) if s is not None]
    failed = [n for n, s in enumerate(latencies.values(), 1) if s is None]
    records, least_s = [], math.inf
    for number, latency_s in timed:
        if latency_s < least_s:
            records.append((number, least_s := latency_s))
    fastest = [n for n, _ in heapq.nsmallest(_MOST_ROWS, timed, key=itemgetter(1))]

    def rows(numbers: Sequence[int]) -> list[dict[str, Any]]:
        found = studies.results([ids[n - 1] for n in numbers])
        return [{"number": n} | own._asdict() for n in numbers if (own := found.get(ids[n - 1]))]

    fitted = studies.results(ids[:: -math.ceil(len(ids) / _MOST_FITTED)])
    return {
        "key": key,
        "device": device,
        "trials": len(ids),
        "failures": len(failed),
        "awaited": len(studies.asked(key, device, is_held=True)),
        "records": records[: -1 : len(records) // _MOST_DOTS + 1] + records[-1:],
        "sample": timed[:: len(timed) // _MOST_DOTS + 1],
        "fastest": rows(fastest),
        "failed": rows(failed[: -_MOST_ROWS - 1 : -1]),
        "fitted": len(fitted),
        "parameters": effects(list(fitted.values())),
    }


def as_csv(studies: Studies, key: str, device: str) -> str | None:
    """Writes a row for each trial, with a column for each parameter that any of them has."""
    if not (results := studies.results(list(studies.latencies(key, device))).values()):
        return None
    names = list(dict.fromkeys(name for result in results for name in result.config))
    rows = (
        [number, *(_cell(config.get(name, "")) for name in names), latency_s, detail]
        for number, (config, latency_s, detail) in enumerate(results, 1)
    )
    return csv_text([["trial", *names, "latency_s", "failure"], *rows])


def _cell(value: object) -> object:
    """Leaves a number as it is, so that a negative one is not taken for a formula."""
    return value if type(value) in (int, float) else shown_value(value)
