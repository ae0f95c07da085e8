"""What a compiled graph does on each call: PyTorch's own nodes, and kernels in place of regions."""

import math
from collections.abc import Container, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx.node import map_arg

from search_space.network.nodes import Value
from search_space.network.writing import channels_last
from tilewright.pytorch.translation import Region
from tuner.kernels import Kernel

Tensors: TypeAlias = dict[Any, Any]  # by node

_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 5e-2, torch.float64: 1e-9}
_USUAL_TOLERANCE = 1e-4  # of the largest value
_TURN, _TURN_BACK = (0, 2, 3, 1), (0, 3, 1, 2)


class NodeStep:
    def __init__(self, node: Any) -> None:
        self.node, self.inputs, self.outputs = node, node.all_input_nodes, [node]

    def run(self, tensors: Tensors, room: object = None) -> None:
        node, find = self.node, tensors.__getitem__
        tensors[node] = node.target(*map_arg(node.args, find), **map_arg(node.kwargs, find))


class KernelStep:
    def __init__(self, region: Region, turned: Container[Value], kernel: Kernel) -> None:
        self.region, self.kernel, self.inputs, self.outputs = (
            region,
            kernel,
            region.inputs,
            region.outputs,
        )
        own, values, *_ = region.written(turned)
        # The kernel may be that of another region, whose tensors are declared in another order.
        ids = {label: key for key, label in own.labels.tensors.items()}
        given = {
            kernel.workload.labels.tensor(ids[tensor.name]): (holder, value, value in turned)
            for tensor, holder, value in zip(own.inputs, region.inputs, values, strict=True)
        }
        self._constants = {t.name: given[t.name] for t in kernel.workload.inputs if t.constant}
        self._free = [given[t.name] for t in kernel.workload.inputs if not t.constant]
        self._results = [
            (holder, v, v in turned)
            for holder, v in zip(region.outputs, region.group.outputs, strict=True)
        ]
        self.eager = [NodeStep(node) for node in _between(region.inputs, region.outputs)]
        self._bound: Kernel | None = None

    @property
    def constants(self) -> list[Any]:
        return [holder for holder, _, _ in self._constants.values()]

    def output_bytes(self) -> list[int]:
        return [tensor.size_bytes for tensor in self.kernel.workload.outputs]

    def unbind(self) -> None:
        self._bound = None

    def run(self, tensors: Tensors, room: Sequence[Any] | None = None) -> None:
        """`room` has, for each output, bytes that may hold it, or None."""
        if (bound := self._bound) is None:
            constants = {
                name: _argument(tensors[holder], value, is_turned)
                for name, (holder, value, is_turned) in self._constants.items()
            }
            bound = self._bound = self.kernel.borrow(**constants)
        inputs = [
            _argument(tensors[holder], value, is_turned) for holder, value, is_turned in self._free
        ]
        outputs = []
        for number, (holder, value, is_turned) in enumerate(self._results):
            example, shape = (
                holder.meta["val"],
                channels_last(value.shape) if is_turned else value.shape,
            )
            if room and room[number] is not None:
                result = (
                    room[number][: value.size * example.itemsize].view(example.dtype).view(shape)
                )
            else:
                result = torch.empty(shape, dtype=example.dtype, device=example.device)
            outputs.append(_array(result))
            tensors[holder] = (
                result.permute(_TURN_BACK) if is_turned else result.view(example.shape)
            )
        bound(*inputs, out=outputs)

    def ready(self, tensors: Tensors) -> Tensors:
        """With its images laid out as the kernels before it would leave them."""
        turned = (holder for holder, _, is_turned in self._free if is_turned)
        return tensors | {
            node: tensors[node].contiguous(memory_format=torch.channels_last) for node in turned
        }

    def run_eagerly(self, tensors: Tensors) -> None:
        own = {holder: tensors[holder] for holder in self.inputs}
        for step in self.eager:
            step.run(own)
        tensors.update((holder, own[holder]) for holder in self.outputs)


def _between(inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    found, pending = set(), list(outputs)
    while pending:
        if (node := pending.pop()) not in found and node not in inputs:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)  # nodes compare by their place in the graph


def _argument(tensor: Any, value: Value, is_turned: bool) -> Any:
    return _array(
        (tensor.permute(_TURN) if is_turned else tensor.reshape(value.shape)).contiguous()
    )


def _array(tensor: Any) -> Any:
    """In the form that a kernel takes fastest."""
    tensor = tensor.view(torch.int8) if tensor.dtype is torch.bool else tensor
    return (
        tensor.numpy(force=True)
        if tensor.is_cpu and tensor.dtype is not torch.bfloat16
        else tensor.detach()
    )


def difference(found: Any, expected: Any) -> str | None:
    """In words, if it is more than rounding explains."""
    ours, theirs = found.double(), expected.double()
    is_finite = theirs.isfinite()
    if not torch.equal(ours[~is_finite].nan_to_num(), theirs[~is_finite].nan_to_num()):
        return "its infinities or NaNs differ"
    scale = theirs.where(is_finite, 0).abs().max().item()
    error = (ours - theirs).where(is_finite, 0).abs().max().item()
    if error <= _TOLERANCES.get(expected.dtype, _USUAL_TOLERANCE) * scale:
        return None
    return f"it differs by {error / scale if scale else math.inf:.2g} of the largest value"
