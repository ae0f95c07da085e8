"""Makes the shipped CPU model. Run it from the root of a checkout, as `make model` does.

The measured trials are kept in an archive, so a change to the features needs no new measuring. A
change to the generator does; that takes an hour or more, and goes on where it was if stopped.
"""

import argparse
from pathlib import Path

from db.connection import Database
from db.results import Results
from tuner.training.archive import read_archive, write_archive
from tuner.training.collecting import collect
from tuner.training.corpus import corpus
from tuner.training.refreshing import load_examples
from tuner.training.shipping import write_model

ARCHIVE = Path("training/cpu-trials.jsonl.xz")
WORKLOADS, TRIALS = 438, 130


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
        write_archive(ARCHIVE, [(e.task, results.trials(e.task)) for e in examples])
    write_model("cpu", examples, read_archive(ARCHIVE))


if __name__ == "__main__":
    main()
