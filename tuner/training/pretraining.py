"""Makes the shipped CPU model. Run it from the root of a checkout, as `make model` does.

The measured trials are kept in an archive, so a change to the features needs no new measuring. A
change to the generator does; that takes up to three hours, and goes on where it was if stopped.
"""

import argparse
import sys
from pathlib import Path

from cost_model.xgboost_import import claim_process
from tensor_ir.trial import Status
from tuner.training.archive import append_to_archive, read_archive, write_archive
from tuner.training.collecting import collect, task_of
from tuner.training.corpus import corpus
from tuner.training.examples import examples_of
from tuner.training.shipping import write_model

ARCHIVE = Path("training/cpu-trials.jsonl.xz")
TRIALS = 54


def main() -> None:
    """Measures what the archive lacks, updates it, and trains the shipped model from it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--journal", type=Path, default=Path("build/corpus.jsonl.xz"),
        help="where each workload's trials go as it finishes",
    )  # fmt: skip
    parser.add_argument("--first", type=int, default=0, help="the first workload to measure")
    parser.add_argument("--every", type=int, default=1, help="measure only one in so many")
    parser.add_argument("--trials", type=int, default=TRIALS, help="for each workload")
    parser.add_argument("--here", action="store_true", help="also measure what other hardware has")
    options = parser.parse_args()
    claim_process()
    entries = corpus()
    keys = {entry.workload.key for entry in entries}
    found = read_archive(ARCHIVE) + read_archive(options.journal)
    measured = [one for one in found if one.task.workload.key in keys]
    done = {one.task.key if options.here else one.task.workload.key for one in measured}
    missing = [
        entry
        for entry in entries[options.first :: options.every]
        if done.isdisjoint([entry.workload.key, task_of(entry).key])
    ]
    missing.sort(key=lambda entry: -entry.threads)
    for number, one in enumerate(collect(missing, options.trials), 1):
        append_to_archive(options.journal, one)
        measured.append(one)
        print(
            f"{number} of {len(missing)}: {one.task.workload.name}, {len(one.trials)} trials",
            flush=True,
        )
        for trial in (trial for trial in one.trials if trial.status is not Status.OK):
            print(f"  {trial.status}: {trial.detail}", file=sys.stderr)
    write_archive(ARCHIVE, measured)
    options.journal.unlink(missing_ok=True)
    measured = read_archive(ARCHIVE)
    write_model("cpu", examples_of(measured), measured)


if __name__ == "__main__":
    main()
