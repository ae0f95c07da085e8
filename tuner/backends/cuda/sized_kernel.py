"""Kernels on a GPU whose calls choose their sizes, or update an input in place."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright_runtime.arguments import as_input, in_order, shape_of
from tilewright_runtime.gpu.arguments import device_of, on_gpu, view_of
from tilewright_runtime.gpu.arrays import Library
from tilewright_runtime.gpu.device import OnDevice, import_cupy
from tilewright_runtime.gpu.memory import copy_now
from tilewright_runtime.tensors import Tensor
from tuner.answer import Answer
from tuner.backends.cuda.kernel import GpuKernel
from tuner.backends.sized_calls import MOST_KNOWN_CALLS, SizedCalls


class SizedGpuKernel(GpuKernel):
    """A kernel that reads its sizes from its arguments' shapes. One that no shape tells is a keyword.

    For each set of sizes it keeps a plain `GpuKernel`, and all of those share its code and its memory.
    """

    def __init__(self, answer: Answer, fixed: Mapping[str, Any] | None = None) -> None:
        super().__init__(answer, fixed)
        self._calls = SizedCalls(self.workload, self._names, self._fixed)
        self._updates = self.workload.updates
        self._known: dict[Hashable, GpuKernel] = {}

    def __call__(self, /, *inputs: Any, out: Any = None, **named: Any) -> Any:
        sizes = {name: named.pop(name) for name in self._calls.dim_ids if name in named}
        if named or len(inputs) != len(self._names):
            inputs = tuple(in_order(self._inputs, inputs, named))
        try:
            kernel = self._known[(*[x.shape for x in inputs], *sizes.items())]
        except (KeyError, AttributeError, TypeError):
            kernel = self._kernel_for(inputs, sizes)
        if not self._updates:
            return kernel(*inputs, out=out)
        outputs = self._in_place(kernel, inputs, out)
        if self._calls.position_conditions:
            self._require_room(kernel, inputs)
        kernel(*[inputs[place] for place in self._calls.only_read], out=outputs)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def _kernel_for(self, inputs: Sequence[Any], sizes: Mapping[str, Any]) -> GpuKernel:
        """Checks the shapes and sizes of a call, and gives the kernel for them."""
        shapes = list(map(_shape_of, self._inputs, inputs))
        named = self._calls.sizes_of(shapes, sizes)
        key = (*shapes, *((name, named[name]) for name in sizes))
        if (kernel := self._known.get(key)) is None:
            kernel, point = GpuKernel(self._answer, self._fixed), self._calls.point_of(named)
            kernel._inputs = tuple(self._inputs[n].resized(named) for n in self._calls.only_read)
            kernel._outputs = tuple(tensor.resized(named) for tensor in self._outputs)
            kernel._point, kernel._packed, kernel._workspaces = (
                point,
                self._packed,
                self._workspaces,
            )
            kernel._executables, kernel._binary = self._executables, self._binary
            if len(self._known) >= MOST_KNOWN_CALLS:
                self._known.clear()
            self._known[key] = kernel
        return kernel

    def _in_place(self, kernel: GpuKernel, inputs: Sequence[Any], out: Any) -> list[Any]:
        """Gives the array for each output, which is the input itself for an update."""
        given = [None] * len(self._outputs) if out is None else out
        given = given if isinstance(given, tuple | list) else [given]
        self._require_all_outputs(given)
        outputs = self._calls.in_place(inputs, given)
        for place, tensor in enumerate(kernel._outputs):
            if outputs[place] is None:
                library = self._library(inputs)
                with OnDevice(import_cupy().cuda.runtime, library.device):
                    outputs[place], _ = library.empty(library.form(tensor.shape, tensor.dtype))
        return outputs

    def _require_room(self, kernel: GpuKernel, inputs: Sequence[Any]) -> None:
        """Checks the positions of updates, except in a capture, which cannot wait for them.

        Whatever they are, a kernel writes nothing outside its tensors.
        """
        library, runtime = self._library(inputs), import_cupy().cuda.runtime
        with OnDevice(runtime, library.device):
            if not runtime.streamIsCapturing(library.stream()):
                self._calls.require_room(kernel._point, partial(self._position, library, inputs))

    def _position(self, library: Library, inputs: Sequence[Any], name: str) -> int:
        """Reads an input that says where an update lies. One on the GPU costs a wait for the stream."""
        (tensor,) = (own for own in self.workload.inputs if own.name == name)
        value = self._fixed[name] if name in self._fixed else inputs[self._names.index(name)]
        if isinstance(value, numbers.Real):
            return int(as_input(tensor, value).item())
        source, host = (
            view_of(on_gpu(f"input {name}", tensor, value)),
            np.empty(1, tensor.array_dtype),
        )
        copy_now(
            import_cupy().cuda.runtime,
            host.ctypes.data,
            source.address,
            host.nbytes,
            library.stream(),
        )
        return int(host.item())

    def _to_bind(self, name: str, value: Any) -> Tensor:
        tensor = self._unbound(name)
        return self._calls.to_bind(tensor, _shape_of(tensor, value))


def _shape_of(tensor: Tensor, value: Any) -> tuple[int, ...]:
    if device_of(value) is None:
        return shape_of(tensor, value)
    return tuple((value if hasattr(value, "shape") else import_cupy().from_dlpack(value)).shape)


def gpu_kernel(answer: Answer) -> GpuKernel:
    workload = answer.task.workload
    return SizedGpuKernel(answer) if workload.sizing or workload.updates else GpuKernel(answer)
