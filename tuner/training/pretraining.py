"""Makes the shipped CPU model. Run it from the root of a checkout, as `make model` does.

The measured trials are kept in an archive, so a change to the features needs no new measuring. A
change to the generator does; that takes an hour or more, and goes on where it was if stopped.
"""

import argparse
import json
import lzma
import math
from pathlib import Path

from codegen import GENERATOR_VERSION
from cost_model.prior import ANALYTICAL, describe_layer
from db.connection import Database
from db.results import Results
from tensor_ir.canonical import describe
from tensor_ir.schedule import Schedule
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.kinds import resolve_target
from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tensor_ir.workload import Workload
from tuner.exemplars import exemplars_file, file_name
from tuner.training.collecting import collect
from tuner.training.corpus import corpus
from tuner.training.refreshing import Examples, extended, load_examples

ARCHIVE = Path("training/cpu-trials.jsonl.xz")
WORKLOADS, TRIALS = 390, 130
_LATENCY_DIGITS = 4  # that the archive keeps
_MODEL = Path("cost_model/pretrained/cpu")


def read_archive(path: Path) -> list[tuple[Task, list[Trial]]]:
    """Reads the archived tasks and their trials, except those that another generator measured."""
    tasks = []
    for line in lzma.decompress(path.read_bytes()).splitlines() if path.exists() else []:
        entry = json.loads(line)
        if entry["generator_version"] == GENERATOR_VERSION:
            workload = Workload.from_definition(entry["name"], entry["definition"])
            trials = [
                Trial(Schedule.from_json(schedule), Status(status), latency_s)
                for schedule, status, latency_s in entry["trials"]
            ]
            tasks.append((Task(workload, resolve_target(entry["target"])), trials))
    return tasks


def write_archive(path: Path, results: Results, examples: list[Examples]) -> None:
    """Writes these tasks and their trials as compressed JSON Lines, with one task on each line."""
    lines = []
    for task in sorted((entry.task for entry in examples), key=lambda task: task.workload.name):
        trials = [
            [trial.schedule.to_json(), trial.status, _rounded_s(trial.latency_s)]
            for trial in results.trials(task)
            if trial.status is not Status.DUPLICATE
        ]
        entry = {
            "name": task.workload.name,
            "definition": describe(task.workload.program),
            "target": task.target.to_json(),
            "generator_version": GENERATOR_VERSION,
            "trials": trials,
        }
        lines.append(json.dumps(entry, separators=(",", ":")) + "\n")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(lzma.compress("".join(lines).encode()))


def _rounded_s(latency_s: float | None) -> float | None:
    return None if latency_s is None else float(f"{latency_s:.{_LATENCY_DIGITS}g}")


def main() -> None:
    """Measures what the archive lacks, updates it, and trains the shipped model from it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", default="build/corpus.db", help="where trials go as they finish")
    parser.add_argument(
        "--workloads", type=int, default=WORKLOADS, help="measure only the last so many"
    )
    parser.add_argument("--trials", type=int, default=TRIALS, help="for each workload")
    parser.add_argument("--here", action="store_true", help="also measure what other hardware has")
    options = parser.parse_args()
    wanted = corpus(WORKLOADS)
    with Database(options.db) as database:
        results, archived = Results(database), read_archive(ARCHIVE)
        for task, trials in archived:
            results.register(task)
            results.add_trials(task, trials)
        done = set() if options.here else {task.workload.key for task, _ in archived}
        missing = [entry for entry in wanted[::-1][: options.workloads] if entry[0].key not in done]
        for number, (task, count) in enumerate(collect(results, missing, options.trials), 1):
            print(f"{number} of {len(missing)}: {task.workload.name}, {count} trials", flush=True)
        keys = {workload.key for workload, _ in wanted}
        examples = [
            e for e in load_examples(results.learning, "cpu") if e.task.workload.key in keys
        ]
        write_archive(ARCHIVE, results, examples)
    _write_model(examples)


def _write_model(examples: list[Examples]) -> None:
    """Trains the shipped layer, and writes it with its description and each task's best schedule."""
    (layer,) = extended(ANALYTICAL, "pretrained", examples, host_target().cores).layers
    _MODEL.parent.mkdir(exist_ok=True)
    _MODEL.with_suffix(".ubj").write_bytes(layer.ubjson)
    winners = (
        (task, min(trials, key=lambda trial: trial.latency_s or math.inf).schedule)
        for task, trials in read_archive(ARCHIVE)
    )
    _MODEL.with_name(file_name("cpu")).write_bytes(exemplars_file(winners))
    description = describe_layer(layer, ANALYTICAL.assumptions)
    _MODEL.with_suffix(".json").write_text(json.dumps(description, indent=2) + "\n")
    print(f"{layer.trials:,} trials of {len(examples)} tasks gave {len(layer.ubjson):,} bytes")


if __name__ == "__main__":
    main()
