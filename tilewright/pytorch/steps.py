"""What a compiled graph does on each call: PyTorch's own nodes, and kernels in place of regions."""

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.fx.node import map_arg

from model_graph.nodes import Value
from tilewright.pytorch.capture import facts
from tilewright.pytorch.tensors import Layout, dense_strides, kernel_argument
from tilewright.pytorch.translation import Region
from tilewright.pytorch.weights import Bindings
from tilewright_runtime.tensors import Tensor
from tuner.kernels import Kernel

Tensors: TypeAlias = dict[Any, Any]  # by node

# How far a kernel's result may be from eager's, as a share of eager's largest value.
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 5e-2, torch.float64: 1e-9}
_USUAL_TOLERANCE = 1e-4
_CHANNELS_LAST = (0, 2, 3, 1)


def layout_of(node: Any) -> Layout:
    """Gives the layout that eager gives a node, which must be a plain tensor."""
    layout = facts(node).layout
    assert layout
    return layout


class NodeStep:
    """A NodeStep lets PyTorch run one node of the graph."""

    def __init__(self, node: Any) -> None:
        self.node, self.inputs, self.outputs = node, node.all_input_nodes, [node]
        # An update keeps its operand's strides, which the operator that replaced it need not do.
        self._layout = layout_of(node) if node.meta.get("was_in_place") else None

    def run(self, tensors: Tensors, buffers: object = None) -> None:
        """Adds the node's result to `tensors`. PyTorch allocates it, so `buffers` is not used."""
        node, find = self.node, tensors.__getitem__
        result = node.target(*map_arg(node.args, find), **map_arg(node.kwargs, find))
        tensors[node] = self._layout.imposed_on(result) if self._layout else result


class _Port(NamedTuple):
    """A port is one of a kernel's tensors, with the graph's node that holds it."""

    holder: Any
    declared: Tensor
    is_channels_last: bool  # in the kernel

    def in_kernel_order(self, tensor: Any) -> Any:
        """Gives the tensor with its elements in the kernel's order. It copies only if it must."""
        return (tensor.permute(_CHANNELS_LAST) if self.is_channels_last else tensor).contiguous()

    def written_layout(self) -> Layout:
        """Gives how the kernel lays out this result, in eager's own strides if they say the same."""
        eager = layout_of(self.holder)
        order = _CHANNELS_LAST if self.is_channels_last else range(len(eager.shape))
        strides = dense_strides(eager.shape, order)
        steps = zip(eager.shape, strides, eager.strides, strict=True)
        is_same = all(ours == theirs for size, ours, theirs in steps if size > 1)
        return eager if is_same else eager._replace(strides=strides)


class KernelStep:
    """A KernelStep runs one kernel in place of a region's nodes."""

    def __init__(
        self, region: Region, with_channels_last: Container[Value], kernel: Kernel
    ) -> None:
        self.region, self.kernel = region, kernel
        self.inputs, self.outputs = region.inputs, region.outputs
        self.seen: Container[Any] = ()  # the nodes that PyTorch or the caller reads
        own, values, *_ = region.written(with_channels_last)
        # The kernel may be that of another region, whose tensors are declared in another order.
        ids = {label: key for key, label in own.labels.tensors.items()}
        given = {
            kernel.workload.labels.tensor(ids[tensor.name]): (holder, value in with_channels_last)
            for tensor, holder, value in zip(own.inputs, region.inputs, values, strict=True)
        }
        ports = [_Port(given[t.name][0], t, given[t.name][1]) for t in kernel.workload.inputs]
        self._constants = [port for port in ports if port.declared.constant]
        self._free = [port for port in ports if not port.declared.constant]
        results = zip(region.outputs, kernel.workload.outputs, region.group.outputs, strict=True)
        self._results = [
            _Port(holder, t, value in with_channels_last) for holder, t, value in results
        ]
        self._layouts = [port.written_layout() for port in self._results]
        self._eager = [NodeStep(node) for node in _between(region.inputs, region.outputs)]
        self._bindings = Bindings()
        # Winograd's transforms would carry an infinity or NaN to outputs that do not depend on it.
        self._needs_finite = any("winograd" in name for name in kernel.schedule.rewrites)

    def output_bytes(self) -> list[int]:
        return [tensor.size_bytes for tensor in self.kernel.workload.outputs]

    def run(self, tensors: Tensors, buffers: Sequence[Any] | None = None) -> None:
        """Adds the region's outputs to `tensors`.

        `buffers` has, for each output, the bytes to write it to, or None to have it allocated.
        """
        inputs = [port.in_kernel_order(tensors[port.holder]) for port in self._free]
        if self._needs_finite and not all(math.isfinite(tensor.sum()) for tensor in inputs):
            self.run_eagerly(tensors)
            return
        weights = [tensors[port.holder] for port in self._constants]
        bound = self._bindings.kernel_for(weights, self._bind)
        buffers = buffers or [None] * len(self.outputs)
        results = [
            layout.empty()
            if buffer is None
            else buffer.view(layout.dtype).as_strided(layout.shape, layout.strides)
            for layout, buffer in zip(self._layouts, buffers, strict=True)
        ]
        bound(
            *[kernel_argument(t, p.declared) for t, p in zip(inputs, self._free, strict=True)],
            out=[
                kernel_argument(port.in_kernel_order(result), port.declared)
                for result, port in zip(results, self._results, strict=True)
            ],
        )
        for holder, result in zip(self.outputs, results, strict=True):
            # What PyTorch does next, such as whether a reshape is a view, depends on the strides.
            tensors[holder] = (
                layout_of(holder).imposed_on(result) if holder in self.seen else result
            )

    def _bind(self, weights: Sequence[Any]) -> tuple[Kernel, object]:
        """Packs the weights. Gives the bound kernel, and the copies of weights that it borrows."""
        arguments, copies = {}, []
        for port, weight in zip(self._constants, weights, strict=True):
            ordered = weight if weight.is_contiguous() else weight.detach().contiguous()
            if ordered is not weight:
                copies.append(ordered)
            arguments[port.declared.name] = kernel_argument(ordered, port.declared)
        return self.kernel.borrow(**arguments), copies

    def as_between_kernels(self, tensors: Tensors) -> Tensors:
        """Gives `tensors` with this step's images laid out as the kernels before it would leave them."""
        images = (port.holder for port in self._free if port.is_channels_last)
        return tensors | {
            node: tensors[node].contiguous(memory_format=torch.channels_last) for node in images
        }

    def run_eagerly(self, tensors: Tensors) -> None:
        """Adds the region's outputs to `tensors` as PyTorch's own operators compute them."""
        own = {holder: layout_of(holder).imposed_on(tensors[holder]) for holder in self.inputs}
        for step in self._eager:
            step.run(own)
        tensors.update((holder, own[holder]) for holder in self.outputs)


def _between(inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """Gives the nodes that compute `outputs` from `inputs`, in the graph's order."""
    found, pending = set(), list(outputs)
    while pending:
        if (node := pending.pop()) not in found and node not in inputs:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)  # nodes compare by their place in the graph


def difference(found: Any, expected: Any) -> str | None:
    """Says in words how two tensors differ, or gives None if rounding explains it."""
    ours, theirs = found.double(), expected.double()
    is_finite = theirs.isfinite()
    if not torch.equal(ours[~is_finite].nan_to_num(), theirs[~is_finite].nan_to_num()):
        return "its infinities or NaNs differ"
    scale = theirs.where(is_finite, 0).abs().max().item()
    error = (ours - theirs).where(is_finite, 0).abs().max().item()
    if error <= _TOLERANCES.get(expected.dtype, _USUAL_TOLERANCE) * scale:
        return None
    return f"it differs by {error / scale if scale else math.inf:.2g} of the largest value"
