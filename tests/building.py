"""Short ways to write workloads and schedules, and to run them."""

import importlib.util
import os
import shutil

import numpy as np
import pytest

from tensor_ir.graph import build_graph
from tensor_ir.plan.planner import plan
from tensor_ir.rewrites import rewrite_choices
from tensor_ir.schedule import (
    ROOT,
    Loop,
    LoopKind,
    Pack,
    Place,
    PlaceKind,
    Schedule,
    StageSchedule,
)
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tuner.answer import Answer
from tuner.backends.cpu.sized_kernel import cpu_kernel
from tuner.spaces import space_for

_KINDS = {kind[0]: kind for kind in LoopKind} | {"": "serial"}


def program(*lines, constants=(), **shapes):
    return Workload.parse({"program": lines, "inputs": shapes, "constants": constants})


def matmul(m, n, k, **more):
    return {"op": "matmul", "m": m, "n": n, "k": k, **more}


def stage(name, loops="", packs=(), place=ROOT, **more):
    """`loops` is like "a0:8p a1:4 | r0:1 a0:1u a1:1v", with the accumulators at the bar."""
    parsed, accumulate_at = [], 0
    for word in loops.split():
        if word == "|":
            accumulate_at = len(parsed)
            continue
        axis, rest = word.split(":")
        kind = rest.lstrip("0123456789")
        parsed.append(Loop(axis, int(rest.removesuffix(kind)), LoopKind(_KINDS[kind])))
    return StageSchedule(
        name, place, tuple(parsed), tuple(Pack(*p) for p in packs), accumulate_at, **more
    )


def at(host, depth):
    return Place(PlaceKind.AT, host, depth)


def epilogue(name, reduction):
    return StageSchedule(name, Place(PlaceKind.EPILOGUE, reduction))


def schedule(workload, *stages, threads=2):
    return Schedule(
        rewrite_choices(build_graph(Workload.parse(workload).program))[0], stages, threads
    )


def planned(workload, *stages, target=None):
    workload, target = Workload.parse(workload), (target or host_target()).with_threads(2)
    return plan(workload.program, schedule(workload, *stages), target)


def kernel_for(workload, *stages):
    """With the given schedule, or the space's first choice."""
    task = Task.parse(workload, threads=2)
    space = space_for(task.workload.program, task.target)
    chosen = schedule(workload, *stages) if stages else space.seeds()[0]
    return cpu_kernel(Answer(task, chosen, "predicted"))


def random_inputs(workload, seed=0):
    rng = np.random.default_rng(seed)
    tensors = Workload.parse(workload).inputs
    return [np.asarray(rng.standard_normal(tensor.shape), tensor.array_dtype) for tensor in tensors]


def require_program(name):
    """A missing tool skips the test on a laptop, and fails it in CI."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def require_module(name):
    """Like `require_program`, for the packages of the `peers` extra."""
    if importlib.util.find_spec(name) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
