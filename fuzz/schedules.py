"""Schedules: parsing, and planning for a few workloads and targets.

An input's first line is the number of a task, and the rest is a schedule in JSON.
"""

import json
import random

from fuzz.mutations import with_changed_json, with_other_number
from tensor_ir.rewrites import REWRITES
from tensor_ir.schedule import LoopKind, MemoryChoices, Pack, PlaceKind, Schedule
from tensor_ir.task import Task
from tuner.batch_files.text import parse_json
from tuner.spaces import space_for

_WORKLOADS = (
    {"op": "dense", "m": 24, "n": 40, "k": 17, "activation": "gelu"},
    {"op": "conv2d", "c": 8, "h": 10, "w": 10, "k": 8, "r": 3, "s": 3, "pad": 1},
    {"op": "softmax", "m": 12, "n": 50},
    {
        "program": [
            "S[y,x] = pad(S[y-1,x], 0) + X[y,x]",
            "B[y:30,x] = S[y,x] + S[y+2,x]",
            "Y[y:60,x] = B[y // 2,x] * 2",
        ],
        "inputs": {"X": [32, 20]},
    },
)
_TASKS = [Task.parse(w, target) for target in ("cpu:avx2", "cuda:h100") for w in _WORKLOADS]
_DRAWS = 2  # random schedules of each task, beside those that the rules choose
WORDS = [
    *map(str, LoopKind), *map(str, PlaceKind), *REWRITES, *Pack._fields, *MemoryChoices._fields,
    "stage", "place", "kind", "loops", "packs", "accumulate_at", "s0", "s1", "a0", "a1", "r0",
    "winograd_6@s0", "split_in_3", "online_softmax_256",
]  # fmt: skip


def seeds() -> list[bytes]:
    found = []
    for number, task in enumerate(_TASKS):
        program, target, rng = task.workload.program, task.target, random.Random(number)
        space = space_for(program, target)
        schedules = [space.seeds()[0], *(space.sample(rng) for _ in range(_DRAWS))]
        found += [f"{number}\n{json.dumps(one.to_json())}".encode() for one in schedules if one]
    return found


def mutate(data: bytes, rng: random.Random) -> bytes:
    number, _, text = data.decode(errors="replace").partition("\n")
    if rng.random() < 0.3:
        return f"{number}\n{with_other_number(text, rng)}".encode()
    return f"{number}\n{with_changed_json(text, WORDS, rng)}".encode()


def check(data: bytes) -> None:
    number, _, text = data.partition(b"\n")
    task = _TASKS[sum(number) % len(_TASKS)]  # the digit 0 is byte 48, a multiple of their count
    schedule = Schedule.from_json(parse_json(text, "the schedule"))
    assert Schedule.from_json(schedule.to_json()).key == schedule.key
    assert task.plan(schedule).scratch_bytes >= 0
