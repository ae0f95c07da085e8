"""Times the kernels of a captured graph in both layouts, so that `model_graph.layouts` can choose."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from model_graph import layouts
from model_graph.nodes import Value
from tensor_ir.workload import Workload
from tilewright.pytorch.timing import latencies_s
from tilewright.pytorch.translation import Region
from tuner.kernels import Kernel

_KernelsFor: TypeAlias = Callable[[list[Workload]], list[Kernel]]


def choose_channels_last(regions: Sequence[Region], kernels_for: _KernelsFor) -> set[Value]:
    """Gives the images that are to have their channels last."""
    return layouts.choose_channels_last(
        [region.group for region in regions],
        _free_images(regions),
        lambda changes: sum(_gain_s(change, kernels_for) for change in changes),
    )


def _gain_s(change: layouts.Change, kernels_for: _KernelsFor) -> float:
    """Times both kernels, and gives the time that the change saves in all its regions."""
    kernels = kernels_for([change.before, change.after])
    timed_s = latencies_s([_call_on_ones(kernel) for kernel in kernels])
    before_s, after_s = (
        latency_s * layouts.TUNED_CREDIT if kernel.match == "exact" else latency_s
        for kernel, latency_s in zip(kernels, timed_s, strict=True)
    )
    return change.count * (before_s - after_s)


def _free_images(regions: Sequence[Region]) -> list[Value]:
    """Gives the images that a convolution's or a pool's kernel makes, and that only kernels read."""
    members = {node.origin for region in regions for node in region.group.nodes}
    return [
        value
        for region in regions
        if layouts.slides(region.group.nodes[0])
        for value, holder in zip(region.group.outputs, region.outputs, strict=True)
        if len(value.shape) == 4 and layouts.has_pixels(value) and members.issuperset(holder.users)
    ]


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
