"""Describes a CPU plan to the trees, as a fixed list of numbers.

Most are shares, or ratios to the target's caches, lanes and registers, so that they mean the same
on other shapes and cores. Some describe the whole plan, and the rest its two costliest nests.
"""

import functools
import math
import struct
from typing import NamedTuple

from cost_model.accesses import access_features
from cost_model.conditions import USUAL_CONDITIONS, Conditions
from cost_model.estimate import Estimate, LaunchCost, NestCost, estimate, read_streams
from tensor_ir.plan.nest import Plan

# Raise it with any change to the features or the estimate, of a CPU or a GPU. Stored features are
# then worked out again, stored models are rebuilt, and the shipped one needs `make model`.
FEATURE_LAYOUT = 5

_NESTS = 2  # the costliest ones are described in detail


class Features(NamedTuple):
    """The features of one plan, with the analytical estimate that the trees correct."""

    estimate_s: float
    values: tuple[float, ...]

    def to_bytes(self) -> bytes:
        """Gives the stored form: the estimate and then the values, as little-endian float32."""
        return struct.pack(f"<{1 + len(self.values)}f", self.estimate_s, *self.values)


def extract(plan: Plan, conditions: Conditions = USUAL_CONDITIONS) -> Features:
    """Gives a CPU plan's estimate and features."""
    costs = estimate(plan, conditions)
    return Features(costs.latency_s, tuple(named_features(plan, costs).values()))


def named_features(plan: Plan, costs: Estimate) -> dict[str, float]:
    """Gives the features by name. They always come in the same order, with NaN where one does not
    apply.
    """
    target, launches = plan.target, costs.launches
    graph, lanes = plan.graph, target.lanes(plan.graph.lane_dtype)
    tensor_bytes = sum(tensor.size_bytes for tensor in graph.inputs + graph.outputs)
    total = sum(launch.cycles for launch in launches)
    main = max(launches, key=lambda launch: launch.cycles)
    nests = sorted((nest for launch in launches for nest in launch.nests), key=lambda n: -n.cycles)
    nest_cycles = sum(nest.cycles for nest in nests)
    cold_bytes = sum(launch.cold_bytes for launch in launches)
    features = {
        "cycles": math.log2(total),
        "cycles_per_vector_flop": math.log2(
            total * target.threads * lanes / (graph.lane_operations + 1)
        ),
        "flops_per_byte": math.log2((graph.lane_operations + 1) / tensor_bytes),
        "tensors_over_l2": math.log2(tensor_bytes / target.l2_bytes / target.threads),
        "tensors_over_l3": math.log2(tensor_bytes / target.l3_bytes),
        "packed_over_l2": plan.memory.packed_bytes / target.l2_bytes,
        "local_over_l1": plan.memory.local_bytes / target.l1_bytes,
        "code_size": math.log2(1 + sum(nest.compute.instructions for nest in nests)),
        "task_cycles": math.log2(main.cycles * main.threads / main.tasks),
        "launches": len(launches),
        "nests": len(nests),
        "thread_share": plan.schedule.threads / target.threads,
        "compute_share": sum(launch.compute_cycles for launch in launches) / total,
        "fork_share": sum(launch.fork_cycles for launch in launches) / total,
        "main_share": main.cycles / total,
        "pack_share": sum(nest.cycles for nest in nests if nest.nest.is_pack) / nest_cycles,
        "tasks_per_thread": math.log2(main.tasks / plan.schedule.threads),
        "balance": main.speedup / plan.schedule.threads,
        "local_over_l2": plan.memory.local_bytes / target.l2_bytes,
        "streams": any(nest.nest.memory.stream for nest in nests),
        "prefetching_share": sum(n.cycles for n in nests if n.nest.memory.prefetch_bytes)
        / nest_cycles,
        "rolling_share": sum(n.cycles for n in nests if n.nest.fresh_share < 1) / nest_cycles,
        "padded_share": sum(n.cycles for n in nests if n.nest.memory.pad_rows) / nest_cycles,
        "shared_over_l2": plan.memory.shared_bytes / target.l2_bytes,
        "packed_over_tensors": plan.memory.packed_bytes / tensor_bytes,
        "shared_over_tensors": plan.memory.shared_bytes / tensor_bytes,
        "cold_share": cold_bytes / costs.rates.bytes_per_cycle[-1] / total,
        "mean_balance": sum(o.cycles * o.speedup for o in launches) / total / plan.schedule.threads,
        "useful_per_cycle": graph.lane_operations / lanes / nest_cycles,
        **_mean_features(nests, nest_cycles),
    }
    for level in range(3):
        features[f"l{level + 1}_share"] = (
            sum(launch.memory_cycles[level] for launch in launches) / total
        )
        moved_bytes = sum(launch.traffic_bytes[level] for launch in launches)
        features[f"l{level + 1}_traffic"] = math.log2(1 + moved_bytes / tensor_bytes)
    space = main.nests[0].nest.space
    for name, depth in (
        ("task", len(space.parallel)),
        ("tile", space.tile_depth),
        ("tile_row", max(space.tile_depth - 1, 0)),
        ("tile_block", max(space.tile_depth - 2, 0)),
    ):
        features[f"{name}_over_l1"] = math.log2(
            main.traffic.occupied_bytes(depth) / target.l1_bytes
        )
    launch_of = {cost.nest: launch for launch in launches for cost in launch.nests}
    details = [
        _nest_features(plan, cost, nest_cycles) | _launch_features(launch_of[cost.nest], total)
        for cost in nests[:_NESTS]
    ]
    for number in range(_NESTS):
        names = _numbered(number, tuple(details[0]))
        values = details[number].values() if number < len(details) else [math.nan] * len(names)
        features.update(zip(names, values, strict=True))
    return features


def _mean_features(nests: list[NestCost], nest_cycles: float) -> dict[str, float]:
    """Averages some figures over all nests by their cycles, since only two are described in detail."""
    loads = shuffles = lane_use = step_share = 0.0
    for _, compute, cycles in nests:
        share = cycles / nest_cycles
        loads += share * compute.loads / (compute.operations + 1)
        shuffles += share * compute.shuffles / (compute.operations + 1)
        lane_use += share * compute.lane_use
        step_share += share * compute.step_share
    return {
        "mean_loads_per_operation": loads,
        "mean_shuffles_per_operation": shuffles,
        "mean_lane_use": lane_use,
        "mean_step_share": step_share,
    }


@functools.cache
def _numbered(number: int, names: tuple[str, ...]) -> list[str]:
    return [f"nest{number}_{name}" for name in names]


def _launch_features(launch: LaunchCost, total: float) -> dict[str, float]:
    """Describes the launch that a nest runs in. `total` is the cycles of all launches."""
    touched_bytes = sum(footprint.moved_bytes for footprint in launch.traffic.at(0).values())
    features = {
        "launch_share": launch.cycles / total,
        "launch_compute_share": launch.compute_cycles / launch.cycles,
        "launch_tasks": math.log2(launch.tasks),
    }
    for level, moved_bytes in enumerate(launch.traffic_bytes, 1):
        features[f"launch_l{level}_reloads"] = moved_bytes / touched_bytes
    return features


def _nest_features(plan: Plan, cost: NestCost, nest_cycles: float) -> dict[str, float]:
    """Describes one nest's register tile and accesses. `nest_cycles` is the total over all nests."""
    nest, space, compute = cost.nest, cost.nest.space, cost.compute
    vector = space.vector.axis if space.vector else ""
    rows = [loop for loop in space.unrolled if loop.axis != vector and not loop.reduces]
    return {
        "share": cost.cycles / nest_cycles,
        "is_pack": nest.is_pack,
        "reduces": bool(nest.reducer),
        "run_cycles": math.log2(compute.cycles),
        "step_operations": math.log2(1 + compute.operations),
        "rows": math.prod(loop.trips for loop in rows),
        "step_share": compute.step_share,
        "loads_per_operation": compute.loads / (compute.operations + 1),
        "shuffles_per_operation": compute.shuffles / (compute.operations + 1),
        "register_share": compute.accumulators / plan.target.vector_registers,
        "spilled": compute.spilled,
        "lane_use": compute.lane_use,
        "lane_share": space.lanes / plan.target.lanes(plan.graph.lane_dtype),
        "vectors": math.prod(loop.trips for loop in space.unrolled if loop.axis == vector),
        "vector_reduces": bool(space.vector and space.vector.reduces),
        "reduction_unroll": math.prod(loop.trips for loop in space.unrolled if loop.reduces),
        "variants": math.prod(map(len, space.tile_lengths.values())),
        "steps_per_tile": math.log2(compute.steps_per_tile),
        "passes": math.log2(compute.passes),
        "prefetch": math.log2(1 + nest.memory.prefetch_bytes),
        "read_streams": read_streams(plan, nest),
        **access_features(plan, nest),
    }
