"""Describes a GPU plan to the trees, mostly as shares and ratios that mean the same on other shapes."""

import math

from cost_model.features import Features
from cost_model.gpu.estimate import GpuEstimate, estimate_gpu
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.targets.gpu import WARP_THREADS

_PICOSECONDS_PER_S = 1e12


def extract_gpu(plan: GpuPlan) -> Features:
    """Gives a GPU plan's estimate and features."""
    costs = estimate_gpu(plan)
    return Features(costs.latency_s, tuple(named_features(plan, costs).values()))


def named_features(plan: GpuPlan, costs: GpuEstimate) -> dict[str, float]:
    """Gives the features by name, always in the same order. Most describe the costliest kernel."""
    target = plan.target
    kernel, launch = max(
        zip(costs.kernels, plan.run, strict=True), key=lambda pair: pair[0].seconds
    )
    geometry, works, nests = kernel.geometry, kernel.works, list(launch.walk())
    busiest = max(works, key=lambda work: work.instructions)
    instructions = sum(work.instructions for work in works)
    main = max(nests, key=lambda nest: 0 if nest.is_pack else math.prod(nest.extents.values()))
    tile = plan.tiles[main.name]
    panels = [plan.buffers[child.name] for _, child in main.children if child.is_pack]
    chunk_depth = max([main.space.tile_depth, *(depth for depth, _ in main.children)])
    features = {
        "estimate_per_flop": math.log2(
            costs.latency_s * _PICOSECONDS_PER_S / (plan.graph.flops + 1)
        ),
        "kernels": len(costs.kernels),
        "nests": len(nests),
        "main_share": kernel.seconds / costs.latency_s,
        "warps": geometry.threads / WARP_THREADS,
        "busy_warp_share": busiest.warps * WARP_THREADS / geometry.threads,
        "blocks_per_multiprocessor": math.log2(geometry.blocks / target.multiprocessors),
        "block_levels": len(launch.space.parallel),
        "resident_blocks": kernel.resident_blocks,
        "occupancy": kernel.resident_blocks * geometry.threads / target.resident_threads,
        "last_wave": kernel.waves % 1,
        "registers": kernel.registers,
        "shared_share": geometry.shared_bytes / target.shared_bytes,
        "conflict_share": sum(w.conflict_cycles for w in works)
        / sum(w.access_cycles for w in works),
        "busiest_share": busiest.instructions / instructions,
        "widest_bytes": busiest.widest_bytes,
        "narrowest_bytes": min(work.widest_bytes for work in works),
        "results": math.log2(tile.results),
        "reduction_unroll": math.prod(digit.trips for digit in tile.held if digit.reduces),
        "reducing_threads": len(tile.reducing_bits),
        "rounds": math.log2(math.prod(loop.trips for loop in main.space.walking[chunk_depth:])),
        "last_threads": tile.spread[-1].trips if tile.spread else 1,
        "uses_matrices": tile.matrix is not None,
        "panels": len(panels),
        "buffers": max([panel.copies for panel in panels], default=0),
        "swizzled": sum(bool(panel.swizzle) for panel in panels),
        "staged_registers": works[0].kept_registers,
    }
    return features | {f"{unit} share": s / kernel.seconds for unit, s in kernel.busy_s.items()}
