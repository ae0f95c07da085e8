"""Kernels on a GPU: CuPy arrays and PyTorch tensors, used in place, on the caller's stream."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from codegen.cuda.compiler import build_gpu
from tensor_ir.errors import ArgumentError
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.targets.gpu import ACCESS_BYTES
from tensor_ir.targets.host_gpu import host_gpu
from tensor_ir.targets.kinds import require_runnable
from tilewright_runtime.arguments import as_input, in_order, require_match
from tilewright_runtime.caching import cached_property
from tilewright_runtime.gpu.arrays import CuPy, Library, Torch, View, is_torch_cuda
from tilewright_runtime.gpu.binary import GpuBinary
from tilewright_runtime.gpu.device import import_cupy
from tilewright_runtime.gpu.loader import GpuExecutable
from tilewright_runtime.tensors import Tensor
from tuner.answer import Answer
from tuner.kernels import Kernel

_DLPACK_CUDA = (2, 13)  # device memory, and managed memory


class GpuKernel(Kernel):
    """A kernel that runs on a GPU. A call only queues work, and gives PyTorch tensors if it is given any."""

    def __init__(self, answer: Answer, fixed: Mapping[str, Any] | None = None) -> None:
        super().__init__(answer, fixed)
        self._executables: dict[int, GpuExecutable] = {}  # by device
        self._packed: Any = None

    def __call__(self, /, *inputs: Any, out: Any = None, **named: Any) -> Any:
        given = in_order(self._inputs, inputs, named)
        wanted = [] if out is None else list(out) if isinstance(out, tuple | list) else [out]
        if out is not None:
            self._require_all_outputs(wanted)
        library, device = self._place([*given, *wanted])
        with import_cupy().cuda.Device(device):
            arrays = self._fixed | {
                tensor.name: _as_input(tensor, value, library)
                for tensor, value in zip(self._inputs, given, strict=True)
            }
            destinations = [
                _on_gpu(f"out for {tensor.name}", tensor, value)
                for tensor, value in zip(self._outputs, wanted, strict=False)
            ]
            results = self._results(arrays, destinations, library)
            self._launch(arrays, results, library, device)
            for destination, result in zip(destinations, results, strict=False):
                if result is not destination:
                    destination[...] = result
        if out is not None:
            return out
        return tuple(results) if len(results) > 1 else results[0]

    def bind(self, /, **inputs: Any) -> Kernel:
        """Fixes inputs, which may also be NumPy arrays. It waits for its stream, so any may call next."""
        library, device = self._place(list(inputs.values()))
        fixed = dict(self._fixed)
        with import_cupy().cuda.Device(device):
            for name, value in inputs.items():
                tensor = self._unbound(name)
                if isinstance(value, np.ndarray | numbers.Real):
                    fixed[name] = library.uploaded(as_input(tensor, value))
                else:
                    array = _on_gpu(f"input {name}", tensor, value)
                    fixed[name] = library.copied(array)
            bound = GpuKernel(self._answer, fixed)
            bound._executables, bound._binary = self._executables, self._binary
            bound._pack(library, device)
            library.stream().synchronize()
        return bound

    def _place(self, values: Sequence[Any]) -> tuple[Library, int]:
        """Gives the library whose stream and allocator to use, and the one device of all tensors."""
        own = [value for value in values if _device_of(value) is not None]
        if len(set(map(is_torch_cuda, own))) > 1:
            raise ArgumentError(
                "PyTorch tensors and other arrays have different streams; give all as one kind, "
                "as with torch.from_dlpack"
            )
        arrays = [*own, *self._fixed.values()]
        devices = {_device_of(array) or 0 for array in arrays}
        if len(devices) > 1:
            raise ArgumentError(f"the tensors are on GPUs {sorted(devices)}; move them to one")
        if not self._executables:
            require_runnable(self.target, host_gpu(min(devices, default=0)), "run a kernel")
        device = devices.pop() if devices else import_cupy().cuda.Device().id
        return _library_of(arrays[0]) if arrays else CuPy(), device

    def _results(self, inputs: Mapping[str, Any], wanted: list[Any], library: Library) -> list[Any]:
        """Gives the arrays to write: the caller's own where that works, and else new ones."""
        if not wanted:
            return [library.empty(tensor.shape, tensor.dtype) for tensor in self._outputs]
        read = [_span(tensor, _view(inputs[tensor.name])) for tensor in self._inputs]
        written: list[range] = []
        results = []
        for tensor, array in zip(self._outputs, wanted, strict=True):
            view = _view(array)
            span = _span(tensor, view)
            if view.is_contiguous and _overlaps(span, written):
                raise ArgumentError("two arrays of out overlap; give each output its own")
            written += [span] if view.is_contiguous else []
            is_usable = _is_usable(view) and not _overlaps(span, read)
            results.append(array if is_usable else library.empty(tensor.shape, tensor.dtype))
        return results

    def _launch(
        self, inputs: Mapping[str, Any], outputs: list[Any], library: Library, device: int
    ) -> None:
        executable, stream, packed = self._executable(device), library.stream(), self._packed
        if packed is None:  # some constant comes with each call, so each call packs
            packed = _workspace(library, executable.binary.packed_bytes)
        scratch = _workspace(library, executable.binary.scratch_bytes)
        table = self._table(inputs, [*outputs, packed, scratch])
        if self._packed is None:
            executable.bind(table, stream)
        executable.run(table, stream)

    def _pack(self, library: Library, device: int) -> None:
        """Packs the constants now, if all that packing reads is bound."""
        executable, label = self._executable(device), self.workload.labels.tensor
        if all(label(name) in self._fixed for name in executable.binary.bind_inputs):
            self._packed = _workspace(library, executable.binary.packed_bytes)
            rest = [*[None] * len(self._outputs), self._packed, None]
            executable.bind(self._table(self._fixed, rest), library.stream())

    def _table(self, inputs: Mapping[str, Any], rest: list[Any]) -> list[int]:
        """Lists the device addresses that a launch takes, with 0 for one that it does not use."""
        label = self.workload.labels.tensor
        arrays = [inputs.get(label(tensor.name)) for tensor in self.workload.program.inputs]
        return [0 if array is None else _view(array).address for array in arrays + rest]

    def _executable(self, device: int) -> GpuExecutable:
        if device not in self._executables:
            require_runnable(self.target, host_gpu(device), "run a kernel")
            self._executables.setdefault(device, GpuExecutable(self._binary))
        return self._executables[device]

    @cached_property
    def _binary(self) -> GpuBinary:
        return build_gpu(cast(GpuPlan, self._answer.plan))


def _library_of(array: Any) -> Library:
    return Torch(array.device) if is_torch_cuda(array) else CuPy()


def _view(array: Any) -> View:
    return _library_of(array).view(array)


def _device_of(value: Any) -> int | None:
    if is_torch_cuda(value):
        return _view(value).device
    kind, device = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (0, 0)
    return int(device) if kind in _DLPACK_CUDA else None


def _on_gpu(what: str, tensor: Tensor, value: Any) -> Any:
    """Gives the caller's own memory as a PyTorch tensor or a CuPy array, after checking its type."""
    if _device_of(value) is None:
        raise ArgumentError(
            f"{what} must be on the GPU, as a CuPy array or a CUDA tensor; this "
            f"{type(value).__name__} is not"
        )
    cupy = import_cupy()
    array = (
        value
        if is_torch_cuda(value) or isinstance(value, cupy.ndarray)
        else cupy.from_dlpack(value)
    )
    view = _view(array)
    require_match(what, tensor, view.shape, view.dtype)
    return array


def _as_input(tensor: Tensor, value: Any, library: Library) -> Any:
    if not tensor.shape and isinstance(value, numbers.Real):
        return library.uploaded(as_input(tensor, value))
    array = _on_gpu(f"input {tensor.name}", tensor, value)
    return array if _is_usable(_view(array)) else library.copied(array)


def _is_usable(view: View) -> bool:
    return view.is_contiguous and view.address % ACCESS_BYTES == 0


def _span(tensor: Tensor, view: View) -> range:
    return range(view.address, view.address + tensor.size_bytes)


def _overlaps(span: range, others: Sequence[range]) -> bool:
    return any(span.start < other.stop and other.start < span.stop for other in others)


def _workspace(library: Library, size_bytes: int) -> Any:
    return library.empty((size_bytes,), "int8") if size_bytes else None
