"""What `explain` says about a CPU plan: what limits it, and where it stands on the roofline."""

from typing import Any

from cost_model.estimate import Estimate, estimate
from tensor_ir.plan.nest import Plan
from tensor_ir.trial import Roofline

_LEVELS = ("L1", "L2", "L3")
_SOURCES = ("L2 bandwidth", "L3 bandwidth", "memory bandwidth")  # that fill each of those levels


def estimate_report(plan: Plan) -> dict[str, Any]:
    """Gives the estimated latency, the traffic into each cache, and how long each resource is busy."""
    costs = estimate(plan)
    bytes_into = {
        name: round(sum(launch.traffic_bytes[level] for launch in costs.launches))
        for level, name in enumerate(_LEVELS)
    }
    return {"latency_s": costs.latency_s, "bytes_into": bytes_into, "limits": _limits(costs)}


def roofline_report(plan: Plan, latency_s: float | None, roofline: Roofline) -> dict[str, Any]:
    """Gives the least latency that the machine's peaks allow, and how near a measured one comes."""
    tensor_bytes = sum(tensor.size_bytes for tensor in plan.graph.inputs + plan.graph.outputs)
    peak = roofline.flops(plan.graph.dtype) * plan.peak_gain
    arithmetic_s = plan.graph.flops / peak
    # Tensors that fit in the last cache stay there between calls, so memory is no limit on them.
    fits_in_cache = tensor_bytes <= plan.target.l3_bytes
    memory_s = 0 if fits_in_cache else tensor_bytes / roofline.memory_bytes_per_s
    least_s = max(arithmetic_s, memory_s)
    return {
        "peak_flops": peak,
        "peak_gain": plan.peak_gain,
        "memory_bytes_per_s": roofline.memory_bytes_per_s,
        "fits_in_cache": fits_in_cache,
        "bound": "memory" if memory_s > arithmetic_s else "arithmetic",
        "least_latency_s": least_s,
        "share": least_s / latency_s if latency_s else None,
    }


def _limits(costs: Estimate) -> dict[str, float]:
    """Gives the seconds that each resource is busy, largest first. They overlap in time."""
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
    return {name: count / costs.rates.cycles_per_s for name, count in ranked if count}
