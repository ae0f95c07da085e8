"""A candidate that is built from kept routines is the kernel that one module would give."""

import random

import numpy as np
import pytest

from codegen.binary import build
from codegen.incremental import build_routines, routine_texts
from measure.testbench import Instance
from tensor_ir.task import Task
from tilewright_runtime.cpu.loader import Executable
from tuner.spaces import space_for

WORK = [
    {"op": "conv2d", "c": 24, "h": 22, "w": 18, "k": 32, "r": 3, "s": 3, "pad": 1, "bias": True},
    {"op": "attention", "heads": 2, "m": "1..70", "d": 32, "causal": True},
]


@pytest.mark.slow
@pytest.mark.parametrize("work", WORK, ids=lambda work: work["op"])
def test_relatives_share_routines_and_keep_their_own_bits(work):
    task, rng = Task.parse(work), random.Random(0)
    program = task.workload.program
    space, instance = space_for(program, task.target), Instance.of(program, program.sizing.largest)
    parent = space.seeds()[-1]
    seen, shared = set(), 0
    for schedule in [parent, *filter(None, (space.mutate(parent, rng) for _ in range(5)))]:
        plan = space.plan(schedule)
        texts, outputs = routine_texts(plan), []
        shared += len(seen.intersection(texts[1:]))
        seen.update(texts[1:])
        for binary in (build_routines(plan, texts), build(plan)):
            instance.check(Executable(program, binary))
            outputs.append(instance.outputs[0].bytes.copy())
        np.testing.assert_array_equal(*outputs)
    assert shared or len(space.plan(parent).run) == 1
