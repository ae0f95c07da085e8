"""Prints digests of the keys, the generated code and the features of fixed workloads and schedules.

Stored results and the shipped cost model stay valid for as long as these stay the same, so a change
that is only meant to restructure the code must not move them. Nothing is compiled or timed.

    python -m benchmarks.digest --each > before.txt
    python -m benchmarks.digest --each | diff before.txt -
"""

import argparse
import hashlib
import itertools
import json
import lzma
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from codegen.exports import FORMATS, obstacle
from tensor_ir.schedule import Schedule
from tensor_ir.task import Task
from tuner.answer import Answer
from tuner.spaces import features_of, space_for

# One JSON object a line, with a `workload`, a `target` and some `schedules`. Between them they use
# every named op, every rewrite and every field of a schedule.
CASES = Path(__file__).with_name("digest_cases.jsonl.xz")

_COMPILED_FORMATS = {
    "cpu": "llvm",
    "cuda": "cuda",
}  # the exports that hold the text which is compiled
_SHOWN_DIGITS = 16
_DRAWS = 6  # of each kind from each space, with --search


class Case(NamedTuple):
    """A task, and the schedules whose code and features are digested."""

    task: Task
    schedules: list[Schedule]


class Part(NamedTuple):
    """One piece of text that goes into a digest."""

    aspect: str  # such as "keys" or "code"
    text: str


def read_cases(path: Path = CASES) -> Iterator[Case]:
    """Reads the fixed workloads and schedules."""
    for line in lzma.decompress(path.read_bytes()).splitlines():
        fields: dict[str, Any] = json.loads(line)
        task = Task.parse(fields["workload"], fields["target"])
        yield Case(task, [Schedule.from_json(schedule) for schedule in fields["schedules"]])


def stored_parts(case: Case) -> Iterator[Part]:
    """Gives what stored results and trained models rely on."""
    task, workload = case.task, case.task.workload
    yield Part("keys", f"{workload.key} {workload.family_key} {task.target.key} {task.key}")
    for schedule in case.schedules:
        answer = Answer(task, schedule, "given")
        yield Part("keys", schedule.key)
        yield Part("code", answer.export(_COMPILED_FORMATS[task.target.kind]))
        yield Part("features", features_of(answer.plan).to_bytes().hex())
        yield Part("loop nests", answer.loop_nest)
    for name, export_format in FORMATS.items():
        if task.target.kind in export_format.kinds and not obstacle(name, answer.plan):
            yield Part("exports", answer.export(name))


def search_parts(case: Case) -> Iterator[Part]:
    """Gives what the space draws from a fixed seed. A new mutator or rule is meant to change this."""
    space, rng = space_for(case.task.workload.program, case.task.target), random.Random(0)
    seeds = space.seeds()
    drawn: dict[str, Sequence[Schedule | None]] = {
        "seeds": seeds,
        "samples": [space.sample(rng) for _ in range(_DRAWS)],
        "neighbours": list(itertools.islice(space.neighbours(seeds[0], rng), _DRAWS)),
        "mutations": [space.mutate(rng.choice(seeds), rng) for _ in range(4 * _DRAWS)],
    }
    for aspect, schedules in drawn.items():
        yield Part(aspect, " ".join(schedule.key if schedule else "-" for schedule in schedules))


def digests(parts: Iterable[Part]) -> dict[str, str]:
    """Gives one digest for each aspect."""
    hashes: dict[str, Any] = defaultdict(hashlib.sha256)
    for aspect, text in parts:
        hashes[aspect].update(text.encode() + b"\0")
    return {aspect: total.hexdigest()[:_SHOWN_DIGITS] for aspect, total in hashes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints digests of keys, code and features.")
    parser.add_argument("--each", action="store_true", help="print each case's digests too")
    parser.add_argument("--search", action="store_true", help="digest the space's draws instead")
    options = parser.parse_args()
    totals = []
    for number, case in enumerate(read_cases()):
        target = case.task.target
        for aspect, value in digests(
            (search_parts if options.search else stored_parts)(case)
        ).items():
            totals.append(Part(f"{target.kind} {aspect}", value))
            if options.each:
                print(
                    f"{value}  {aspect} of case {number}, {case.task.workload.name} on {target.name}"
                )
    for aspect, value in digests(totals).items():
        print(f"{value}  {aspect}")


if __name__ == "__main__":
    main()
