"""What a schedule does, where it stands on the roofline, and what limits it."""

import random
from typing import Any

from cost_model import machine
from cost_model.estimate import Estimate, estimate
from cost_model.gpu.estimate import estimate_gpu
from search_space.gpu.rules import GpuSpace
from search_space.space import ScheduleSpace
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.plan.nest import Plan, Storage
from tensor_ir.trial import Roofline
from tuner.answer import Answer

_UNFUSED_DRAWS = 150
_LEVELS = ("L1", "L2", "L3")
_SOURCES = ("L2 bandwidth", "L3 bandwidth", "memory bandwidth")


def explanation(answer: Answer, roofline: Roofline | None) -> dict[str, Any]:
    """Everything under "estimated" comes from the analytical model, not from a measurement."""
    plan = answer.plan
    tensor_bytes = sum(tensor.size_bytes for tensor in plan.graph.inputs + plan.graph.outputs)
    placed = None
    if roofline and isinstance(plan, Plan):
        placed = _on_roofline(plan, tensor_bytes, answer.latency_s, roofline)
    return {
        "loop_nest": answer.loop_nest,
        "flops": plan.graph.flops,
        "tensor_bytes": tensor_bytes,
        "scratch_bytes": plan.scratch_bytes,
        "packed_bytes": plan.memory.packed_bytes,
        "buffers": _buffers(answer),
        "roofline": placed,
        "estimated": _on_cpu(answer, plan) if isinstance(plan, Plan) else _on_gpu(answer, plan),
    }


def _on_cpu(answer: Answer, plan: Plan) -> dict[str, Any]:
    costs = estimate(plan)
    traffic = [sum(launch.traffic_bytes[level] for launch in costs.launches) for level in range(3)]
    return {
        "latency_s": costs.latency_s,
        "bytes_into": {level: round(size) for level, size in zip(_LEVELS, traffic, strict=True)},
        "limits": _limits(costs),
        "gain_over_unfused": _gain_over_unfused(answer, plan, costs),
    }


def _on_gpu(answer: Answer, plan: GpuPlan) -> dict[str, Any]:
    costs, space = estimate_gpu(plan), GpuSpace(answer.task.workload.program, plan.target)
    kernels, rng = costs.kernels, random.Random(0)
    busy_s = {unit: sum(k.busy_s[unit] for k in kernels) for unit in kernels[0].busy_s}
    draws = int(_UNFUSED_DRAWS / space.effort) * (len(space.graph.stages) > 1)
    drawn = filter(None, (space.unfused(rng) for _ in range(draws)))
    unfused = [estimate_gpu(space.plan(schedule)).latency_s for schedule in drawn]
    return {
        "latency_s": costs.latency_s,
        "bytes_into": {
            "multiprocessors": round(sum(kernel.l2_bytes for kernel in kernels)),
            "L2": round(sum(kernel.memory_bytes for kernel in kernels)),
        },
        "limits": dict(sorted(busy_s.items(), key=lambda item: -item[1])),
        "gain_over_unfused": min(unfused) / costs.latency_s if unfused else None,
        "kernels": [
            {"registers": k.registers, "resident_blocks": k.resident_blocks, "waves": k.waves}
            for k in kernels
        ],
    }


def _buffers(answer: Answer) -> list[dict[str, Any]]:
    label = answer.task.workload.labels.tensor
    return [
        {"name": label(buffer.name), "storage": buffer.storage.value, "bytes": buffer.size_bytes}
        for buffer in answer.plan.buffers.values()
        if buffer.storage is not Storage.ARGUMENT
    ]


def _gain_over_unfused(answer: Answer, plan: Plan, costs: Estimate) -> float | None:
    """Against the best of some schedules that give each stage its own nest; None with one stage."""
    program, target = answer.task.workload.program, plan.target
    space, rng = next(iter(ScheduleSpace(program, target).parts.values())), random.Random(0)
    if len(space.graph.stages) == 1:
        return None
    drawn = (
        space.unfused(rng, daring) for daring in [0, *[0.7] * int(_UNFUSED_DRAWS / space.effort)]
    )
    latencies = [estimate(space.plan(schedule)).latency_s for schedule in drawn if schedule]
    return min(latencies) / costs.latency_s if latencies else None


def _on_roofline(
    plan: Plan, tensor_bytes: int, latency_s: float | None, roofline: Roofline
) -> dict[str, Any]:
    peak = roofline.flops(plan.graph.dtype)
    arithmetic_s = plan.graph.flops / peak
    # Tensors that fit in the last cache stay there between calls, so memory is no limit on them.
    memory_s = (
        tensor_bytes / roofline.memory_bytes_per_s if tensor_bytes > plan.target.l3_bytes else 0
    )
    least_s = max(arithmetic_s, memory_s)
    return {
        "peak_flops": peak,
        "memory_bytes_per_s": roofline.memory_bytes_per_s,
        "bound": "memory" if memory_s > arithmetic_s else "arithmetic",
        "least_latency_s": least_s,
        "share": least_s / latency_s if latency_s else None,
    }


def _limits(costs: Estimate) -> dict[str, float]:
    """Seconds that each resource is busy, largest first. They overlap, so they do not add up."""
    cycles = dict.fromkeys(
        ("arithmetic and loads", "packing", "idle threads", "starting threads", *_SOURCES), 0.0
    )
    for launch in costs.launches:
        for nest in launch.nests:
            cycles["packing" if nest.nest.is_pack else "arithmetic and loads"] += (
                nest.cycles / launch.threads
            )
        cycles["idle threads"] += launch.compute_cycles * (1 - launch.speedup / launch.threads)
        cycles["starting threads"] += launch.fork_cycles
        for source, memory_cycles in zip(_SOURCES, launch.memory_cycles, strict=True):
            cycles[source] += memory_cycles
    ranked = sorted(cycles.items(), key=lambda item: -item[1])
    return {name: count / machine.CYCLES_PER_S for name, count in ranked if count}
