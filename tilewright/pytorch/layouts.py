"""Chooses whether the images between neighbouring kernels have their channels first or last.

All images of one height and width get one layout: the one in which their heaviest kernels run faster.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from model_graph.nodes import Kind, Node, Value
from tensor_ir.plan.planner import graph_for
from tensor_ir.workload import Workload
from tilewright.pytorch.timing import latencies_s
from tilewright.pytorch.translation import Region
from tuner.kernels import Kernel

# A tuned kernel's time counts for this much, so that noise does not move a model away from the layout
# that it was tuned in.
_TUNED_CREDIT = 0.9
# The kernels that are timed for each size. Others rarely change the answer, and each costs two lookups.
_TIMED_KERNELS = 3
_FLOPS_PER_BYTE = 10  # what moving a byte counts for, when the heaviest kernels are chosen

_KernelsFor: TypeAlias = Callable[[list[Workload]], list[Kernel]]


@dataclass
class _Change:
    """A change is a workload before and after some images get their channels last."""

    before: Workload
    after: Workload
    count: int  # of the regions that have this workload

    def weight(self) -> float:
        """Estimates how much of the model's time these regions take, in operations."""
        workload = self.before
        moved_bytes = sum(tensor.size_bytes for tensor in workload.inputs + workload.outputs)
        return self.count * (graph_for(workload.program, ()).flops + _FLOPS_PER_BYTE * moved_bytes)

    def gain_s(self, kernels_for: _KernelsFor) -> float:
        """Times both kernels, and gives the time that the change saves in all its regions."""
        kernels = kernels_for([self.before, self.after])
        timed_s = latencies_s([_call_on_ones(kernel) for kernel in kernels])
        before_s, after_s = (
            latency_s * _TUNED_CREDIT if kernel.match == "exact" else latency_s
            for kernel, latency_s in zip(kernels, timed_s, strict=True)
        )
        return self.count * (before_s - after_s)


def choose_channels_last(regions: Sequence[Region], kernels_for: _KernelsFor) -> set[Value]:
    """Gives the images that are to have their channels last. Each size is decided in turn."""
    by_size: dict[tuple[int, ...], set[Value]] = defaultdict(set)
    for value in _free_images(regions):
        by_size[value.shape[2:]].add(value)
    chosen: set[Value] = set()
    for images in by_size.values():
        changes = _changes(regions, chosen, chosen | images)
        heaviest = heapq.nlargest(_TIMED_KERNELS, changes, key=_Change.weight)
        if sum(change.gain_s(kernels_for) for change in heaviest) > 0:
            chosen |= images
    return chosen


def _changes(regions: Sequence[Region], chosen: set[Value], proposed: set[Value]) -> list[_Change]:
    """Gives the distinct workloads that differ between two choices of images with channels last."""
    changes: dict[str, _Change] = {}
    for region in regions:
        before, after = region.written(chosen).workload, region.written(proposed).workload
        if before.key != after.key:
            earlier = changes[before.key].count if before.key in changes else 0
            changes[before.key] = _Change(before, after, earlier + 1)
    return list(changes.values())


def _free_images(regions: Sequence[Region]) -> list[Value]:
    """Gives the images that a convolution's or a pool's kernel makes, and that only kernels read."""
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
    """Says whether a node is a window, or a product that looks like a 2-D convolution."""
    weights = node.operands[-1]
    return node.kind is Kind.WINDOW or (
        node.kind is Kind.PRODUCT and weights.is_constant and len(weights.shape) == 4
    )


def _call_on_ones(kernel: Kernel) -> Callable[[], object]:
    """Gives a call of the kernel on tensors of ones, with its constants bound, for timing."""
    device, workload = kernel.target.kind, kernel.workload
    ones = {
        t.name: torch.ones(t.shape, dtype=getattr(torch, t.dtype), device=device)
        for t in workload.inputs + workload.outputs
    }
    bound = kernel.borrow(**{t.name: ones[t.name] for t in workload.inputs if t.constant})
    inputs = [ones[t.name] for t in workload.inputs if not t.constant]
    outputs = [ones[t.name] for t in workload.outputs]
    return lambda: bound(*inputs, out=outputs)
