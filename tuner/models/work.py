"""Counts the work of a model's layer, and places it on the roofline, for the model's profile."""

import math
from collections import Counter

from tensor_ir.graph import Graph
from tensor_ir.plan.nest import BasePlan
from tensor_ir.targets.base import BaseTarget
from tensor_ir.trial import Roofline
from tilewright_runtime.model.manifest import Work
from tilewright_runtime.sizes import Point, is_ranged, value_at
from tilewright_runtime.tensors import DTYPE_BYTES, Tensor


def layer_work(
    plan: BasePlan,
    target: BaseTarget,
    all_weights_bytes: int,
    roofline: Roofline | None,
    sizes: Point,
) -> Work:
    """Gives a layer's operations and bytes, in a model whose weights take `all_weights_bytes`.

    `sizes` has the model's run-time size for each of the plan's dims.
    """
    graph = plan.graph
    read_bytes = _read_bytes(graph)
    weights_bytes = sum(read_bytes[tensor.name] for tensor in graph.inputs if tensor.constant)
    moved_bytes = sum(read_bytes.values()) + sum(tensor.size_bytes for tensor in graph.outputs)
    flops = graph.flops
    if sizes:
        ranged = (t for t in graph.inputs + graph.outputs if is_ranged(t.shape))
        moved = moved_bytes + sum(
            _sized_bytes(t) - read_bytes.get(t.name, t.size_bytes) for t in ranged
        )
        flops, moved_bytes = value_at(graph.sized_flops, sizes), value_at(moved, sizes)
    if roofline is None:
        return Work(flops, moved_bytes)
    peak = roofline.flops(graph.dtype) * plan.peak_gain
    # Weights stay in the last cache only if the whole model's fit. Activations were just written,
    # so they are there if this layer's fit.
    activations_bytes = moved_bytes - weights_bytes
    uncached_bytes = weights_bytes if all_weights_bytes > target.last_cache_bytes else 0
    if sizes:
        weights_s = uncached_bytes / roofline.memory_bytes_per_s
        return Work(flops, moved_bytes, peak_flops=peak, weights_s=weights_s)
    if activations_bytes > target.last_cache_bytes:
        uncached_bytes += activations_bytes
    arithmetic_s = graph.flops / peak
    memory_s = uncached_bytes / roofline.memory_bytes_per_s
    bound = "memory" if memory_s > arithmetic_s else "arithmetic"
    return Work(graph.flops, moved_bytes, max(arithmetic_s, memory_s), bound)


def _sized_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * DTYPE_BYTES[tensor.dtype]


def _read_bytes(graph: Graph) -> dict[str, int]:
    """Gives at most how many bytes of each input are read. A lookup reads little of its table."""
    loads: Counter[str] = Counter()
    for stage in graph.stages:
        for read in stage.reads:
            loads[read.tensor] += stage.points
    return {
        tensor.name: min(tensor.size_bytes, loads[tensor.name] * DTYPE_BYTES[tensor.dtype])
        for tensor in graph.inputs
    }
