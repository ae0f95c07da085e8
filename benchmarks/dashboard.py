"""Times the dashboard on a large store: searches of the results, and drawing a long job and study.

    python -m benchmarks.dashboard [--db URL]

The store is that of `benchmarks.service`, with a made-up job and study. A page counts as drawn when
Chromium has painted its chart, from the start of a navigation in a new tab with an empty cache.
"""

import argparse
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import httpx
import sqlalchemy as sa
from playwright.sync_api import Browser, sync_playwright

from benchmarks.serving import TARGET, fill, running_server, stored_workload
from db import tables
from db.connection import Database
from db.jobs import JobOrder, JobQueue
from db.pruning import count_rows
from db.studies import Result, Studies
from tensor_ir.entries import parse_entries
from tensor_ir.targets.kinds import resolve_target

_RESULTS, _TRIALS, _LAYERS, _PARAMETERS, _ROUNDS = 100_000, 50_000, 50, 8, 7
_SEARCHES = (
    "proj",
    "conv2d",
    "Model_3.layer_14",
    "matmul 64x128",
    "conv2d k=64 28",
    "no such name",
)
_PAINTED = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def _long_job(database: Database) -> str:
    """Stores an ended job with a progress event for each trial, and about 50 gains for each layer."""
    entries, queue = parse_entries(map(stored_workload, range(_LAYERS))), JobQueue(database)
    job = queue.submit(JobOrder(entries, resolve_target(TARGET, None), 3600))
    queue.cancel(job.id)
    events, reported_s = [], dict[int, float]()
    for n in range(_TRIALS):
        position, best_s = n // 20 % _LAYERS, 1e-3 + 1 / (1000 + n // 200)
        data = {"position": position, "name": "layer", "phase": "evolution", "elapsed_s": n / 14}
        event = {"job_id": job.id, "number": 10 + n, "kind": "progress"}
        event |= {"data": data | {"trials": n, "best_s": best_s}}
        events.append(event | {"is_repeat": reported_s.get(position) == best_s})
        reported_s[position] = best_s
    trials = tables.trials.c
    figures = {
        "latency_s": 1e-3 + trials.id % 97 * 1e-5,
        "predicted_s": 1e-3 + trials.id % 89 * 1e-5,
    }
    with database.writing() as connection:
        connection.execute(sa.insert(tables.job_events), events)
        own = sa.update(tables.trials).where(trials.id <= _TRIALS)
        connection.execute(own.values(job_id=job.id, **figures))
    return job.id


def _long_study(database: Database) -> None:
    rng = random.Random(0)
    for _ in range(_TRIALS // 1000):
        configs = [{f"P{n}": rng.randrange(16) for n in range(_PARAMETERS)} for _ in range(1000)]
        results = (Result(c, (1 + c["P0"] + rng.random() * c["P1"]) * 1e-3) for c in configs)
        Studies(database).add_all("long", "made-up", results)


def _draw(browser: Browser, address: str) -> float:
    with browser.new_context() as context:
        page = context.new_page()
        started = time.perf_counter()
        page.goto(address, wait_until="commit")
        page.wait_for_function("() => document.querySelector('svg.chart')")
        page.evaluate(_PAINTED)
        return time.perf_counter() - started


def _search(client: httpx.Client, words: str) -> float:
    response = client.get("/v1/schedules", params={"q": words, "limit": 25})
    return response.raise_for_status().elapsed.total_seconds()


def _report(what: str, timed: Callable[[], float]) -> None:
    taken_ms = [1e3 * timed() for _ in range(_ROUNDS)]
    print(f"| {what} | {statistics.median(taken_ms):.0f} ms | {max(taken_ms):.0f} ms |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", help="Kept for the next run. Default: a temporary file.")
    with tempfile.TemporaryDirectory() as folder:
        with Database(location := parser.parse_args().db or f"{folder}/large.db") as database:
            fill(database, range(count_rows(database)["schedules"], _RESULTS))
            job_id = _long_job(database)
            _long_study(database)
        with running_server(location) as (port, _), sync_playwright() as playwright:
            url = f"http://127.0.0.1:{port}"
            print("| what | median | slowest |\n|---|---|---|")
            with httpx.Client(base_url=url, trust_env=False) as client:
                client.get("/v1/workers")  # the first request of all starts a child
                for words in _SEARCHES:
                    _report(f"a search for `{words}`", partial(_search, client, words))
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            _report("drawing the job", partial(_draw, browser, f"{url}/#jobs/{job_id}"))
            study = f"{url}/#study?key=long&device=made-up"
            _report("drawing the study", partial(_draw, browser, study))


if __name__ == "__main__":
    main()
