"""Whether the images between neighbouring kernels have their channels first or last.

All images of one height and width get one layout: the one in which their heaviest kernels run faster.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from model_graph.nodes import Kind, Node, Value
from tensor_ir.plan.planner import graph_for
from tensor_ir.workload import Workload
from tilewright.pytorch.timing import latencies_s
from tilewright.pytorch.translation import Region
from tuner.kernels import Kernel

_TUNED_CREDIT = 0.9  # so that noise does not turn a model away from the layout that it was tuned in
_TIMED = 3  # kernels for each size; each costs two lookups
_FLOPS_PER_BYTE = 10


def choose_turned(
    regions: Sequence[Region], kernels_for: Callable[[list[Workload]], list[Kernel]]
) -> set[Value]:
    classes: dict[tuple[int, ...], set[Value]] = defaultdict(set)
    for value in _free_images(regions):
        classes[value.shape[2:]].add(value)
    turned: set[Value] = set()
    for images in classes.values():
        pairs: dict[str, tuple[Workload, Workload, int]] = {}
        for region in regions:
            first, last = (region.written(choice).workload for choice in (turned, turned | images))
            if first.key != last.key:
                pairs[first.key] = (
                    first,
                    last,
                    1 + (pairs[first.key][2] if first.key in pairs else 0),
                )
        gain_s = 0.0
        for first, last, count in heapq.nlargest(_TIMED, pairs.values(), key=_weight):
            kernels = kernels_for([first, last])
            credits = (_TUNED_CREDIT if kernel.match == "exact" else 1 for kernel in kernels)
            before_s, after_s = (
                c * s for c, s in zip(credits, latencies_s(list(map(_trial, kernels))), strict=True)
            )
            gain_s += count * (before_s - after_s)
        turned |= images if gain_s > 0 else set()
    return turned


def _weight(pair: tuple[Workload, Workload, int]) -> float:
    workload, _, count = pair
    moved = sum(tensor.size_bytes for tensor in workload.inputs + workload.outputs)
    return count * (graph_for(workload.program, ()).flops + _FLOPS_PER_BYTE * moved)


def _free_images(regions: Sequence[Region]) -> list[Value]:
    """Those that a convolution's kernel makes, and that only kernels read, as they are."""
    members = {node.origin for region in regions for node in region.group.nodes}
    return [
        value
        for region in regions
        if _slides(region.group.nodes[0])
        for value, holder in zip(region.group.outputs, region.outputs, strict=True)
        if len(value.shape) == 4
        and value.size > value.shape[0] * value.shape[1]
        and members.issuperset(holder.users)
    ]


def _slides(node: Node) -> bool:
    weights = node.operands[-1]
    return node.kind is Kind.WINDOW or (
        node.kind is Kind.PRODUCT and weights.is_constant and len(weights.shape) == 4
    )


def _trial(kernel: Kernel) -> Callable[[], object]:
    device, workload = kernel.target.kind, kernel.workload
    ones = {
        t.name: torch.ones(t.shape, dtype=getattr(torch, t.dtype), device=device)
        for t in workload.inputs + workload.outputs
    }
    bound = kernel.borrow(**{t.name: ones[t.name] for t in workload.inputs if t.constant})
    inputs, outputs = (
        [ones[t.name] for t in workload.inputs if not t.constant],
        [ones[t.name] for t in workload.outputs],
    )
    return lambda: bound(*inputs, out=outputs)
