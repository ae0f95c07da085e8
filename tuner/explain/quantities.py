"""Counts the work and the memory of a tensor program's plan, and places it on the roofline."""

import math
import random
from typing import Any

from tensor_ir.plan.nest import BasePlan, Nest, Storage
from tensor_ir.plan.planner import graph_for
from tensor_ir.trial import Roofline
from tuner.answer import Answer
from tuner.backends import backend_for
from tuner.spaces import features_of, space_for

_UNFUSED_DRAWS = 150  # for a graph that is as quick to plan as a lone nest


def quantities(answer: Answer, roofline: Roofline | None) -> dict[str, Any]:
    """Gives an explanation's numbers. `flops` are those that the kernel does, after its rewrites."""
    plan, backend = answer.plan, backend_for(answer.task.target)
    estimated = backend.estimate_report(plan)
    return {
        "instructions": plan.instructions,
        "flops": plan.graph.flops,
        "written_flops": written_flops(answer),
        "threads_used": max(threads_of(plan, launch) for launch in plan.run),
        "tensor_bytes": sum(tensor.size_bytes for tensor in plan.graph.inputs + plan.graph.outputs),
        "scratch_bytes": plan.scratch_bytes,
        "packed_bytes": plan.memory.packed_bytes,
        "buffers": _buffers(answer),
        "roofline": backend.roofline_report(plan, answer.latency_s, roofline) if roofline else None,
        "estimated": estimated
        | {"gain_over_unfused": _gain_over_unfused(answer, estimated["latency_s"])},
    }


def written_flops(answer: Answer) -> int:
    """Counts the operations of the program as it is written, before any rewrite."""
    return graph_for(answer.task.workload.program, ()).flops


def threads_of(plan: BasePlan, launch: Nest) -> int:
    """Counts the processor's threads that a launch keeps busy. It has no more than parallel trips."""
    return min(math.prod(loop.trips for loop in launch.space.parallel), plan.schedule.threads)


def _buffers(answer: Answer) -> list[dict[str, Any]]:
    label = answer.task.workload.labels.tensor
    return [
        {"name": label(buffer.name), "storage": buffer.storage.value, "bytes": buffer.size_bytes}
        for buffer in answer.plan.buffers.values()
        if buffer.storage is not Storage.ARGUMENT
    ]


def _gain_over_unfused(answer: Answer, estimate_s: float) -> float | None:
    """Compares with the best of some schedules that give each stage its own nest, if there are several."""
    space = space_for(answer.task.workload.program, answer.task.target).usual
    if len(space.graph.stages) == 1:
        return None
    drawn = space.unfused(random.Random(0), int(_UNFUSED_DRAWS / space.effort))
    unfused_s = [features_of(space.plan(schedule)).estimate_s for schedule in drawn]
    return min(unfused_s) / estimate_s if unfused_s else None
