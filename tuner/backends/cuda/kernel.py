"""Kernels on a GPU: CuPy arrays and PyTorch tensors, used in place, on the caller's stream."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from codegen.cuda.compiler import build_gpu
from tensor_ir.errors import ArgumentError
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.targets.host_gpu import host_gpu
from tensor_ir.targets.kinds import require_runnable
from tilewright_runtime.arguments import as_input, in_order
from tilewright_runtime.caching import cached_property
from tilewright_runtime.gpu.arguments import as_gpu_input, common_library, on_gpu, view_of
from tilewright_runtime.gpu.arrays import CuPy, Library, View, workspace
from tilewright_runtime.gpu.binary import GpuBinary
from tilewright_runtime.gpu.calling import GpuCaller, KeptWorkspace, Signature
from tilewright_runtime.gpu.device import OnDevice, import_cupy
from tilewright_runtime.gpu.loader import GpuExecutable
from tilewright_runtime.sizes import Point
from tilewright_runtime.tensors import Tensor
from tuner.answer import Answer
from tuner.backends.faults import fault_message
from tuner.kernels import Kernel


class GpuKernel(Kernel):
    """A kernel that runs on a GPU. A call only queues work, and gives PyTorch tensors if it is given any."""

    def __init__(self, answer: Answer, fixed: Mapping[str, Any] | None = None) -> None:
        super().__init__(answer, fixed)
        self._executables: dict[int, GpuExecutable] = {}  # by device
        self._callers: dict[tuple[type, int], GpuCaller] = {}  # by library and device
        self._latest_caller: GpuCaller | None = None
        self._packed: tuple[Any, int] | None = None  # its owner and its address
        self._workspaces: dict[tuple[type, int], KeptWorkspace] = {}  # as the callers are
        self._point: Point = {}  # the run-time sizes, by their canonical ids

    def __call__(self, /, *inputs: Any, out: Any = None, **named: Any) -> Any:
        if named or len(inputs) != len(self._inputs):
            inputs = tuple(in_order(self._inputs, inputs, named))
        wanted: Sequence[Any] = ()
        if out is not None:
            wanted = out if isinstance(out, (tuple, list)) else (out,)
            self._require_all_outputs(wanted)
        # Arrays like those of the latest call need only a quick comparison.
        caller = self._latest_caller
        results = caller.call(inputs, wanted) if caller else None
        if results is None:
            results = self._call_converted(inputs, wanted)
        if out is not None:
            return out
        return tuple(results) if len(results) > 1 else results[0]

    def _call_converted(self, inputs: Sequence[Any], wanted: Sequence[Any]) -> list[Any]:
        """Makes a call that was declined: it converts the tensors, or says what is wrong."""
        library = self._library([*inputs, *wanted])
        with OnDevice(import_cupy().cuda.runtime, library.device):
            arrays = [
                as_gpu_input(tensor, value, library)
                for tensor, value in zip(self._inputs, inputs, strict=True)
            ]
            destinations = [
                on_gpu(self._destination(tensor), tensor, value)
                for tensor, value in zip(self._outputs, wanted, strict=False)
            ]
            results = self._results(arrays, destinations, library)
            caller = self._latest_caller = self._caller(library)
            caller.launch([library.view(array).address for array in arrays + results])
            for destination, result in zip(destinations, results, strict=False):
                if result is not destination:
                    destination[...] = result
        return results

    def _destination(self, output: Tensor) -> str:
        source = self.workload.updates.get(output.name)
        return f"input {source}" if source else f"out for {output.name}"

    def bind(self, /, **inputs: Any) -> Kernel:
        """Fixes inputs, which may also be NumPy arrays. It waits for its stream, so any may call next."""
        library, fixed = self._library(list(inputs.values())), dict(self._fixed)
        runtime = import_cupy().cuda.runtime
        with OnDevice(runtime, library.device):
            for name, value in inputs.items():
                tensor = self._to_bind(name, value)
                if isinstance(value, np.ndarray | numbers.Real):
                    fixed[name] = library.uploaded(as_input(tensor, value))
                else:
                    fixed[name] = library.copied(on_gpu(f"input {name}", tensor, value))
            bound = type(self)(self._answer, fixed)
            bound._executables, bound._binary = self._executables, self._binary
            bound._pack(library)
            runtime.streamSynchronize(library.stream())
        return bound

    def _to_bind(self, name: str, value: Any) -> Tensor:
        return self._unbound(name)

    def _library(self, values: Sequence[Any]) -> Library:
        """Gives the library whose stream and allocator to use, on the one device of all tensors."""
        library = common_library(values, self._fixed.values())
        if not self._executables:
            device = library.device if library else 0
            require_runnable(self.target, host_gpu(device), "run a kernel")
        return library or CuPy(import_cupy().cuda.runtime.getDevice())

    def _results(self, inputs: list[Any], wanted: list[Any], library: Library) -> list[Any]:
        """Gives the arrays to write: the caller's own where that works, and else new ones."""

        def fresh(tensor: Tensor) -> Any:
            array, _ = library.empty(library.form(tensor.shape, tensor.dtype))
            return array

        if not wanted:
            return list(map(fresh, self._outputs))
        read = list(map(_span, self._inputs, map(library.view, inputs)))
        written: list[range] = []
        results = []
        for tensor, array in zip(self._outputs, wanted, strict=True):
            view = library.view(array)
            span = _span(tensor, view)
            if view.is_contiguous and _overlaps(span, written):
                raise ArgumentError("two arrays of out overlap; give each output its own")
            written += [span] if view.is_contiguous else []
            if view.is_usable and not _overlaps(span, read):
                results.append(array)
            else:  # an update keeps what it does not write
                is_update = tensor.name in self.workload.updates
                results.append(library.copied(array) if is_update else fresh(tensor))
        return results

    def _caller(self, library: Library) -> GpuCaller:
        key = type(library), library.device
        if key not in self._callers:
            signature = Signature(
                self._slots,
                self._inputs,
                self._outputs,
                {name: view_of(array).address for name, array in self._fixed.items()},
                self._packed[1] if self._packed else None,
                fault_message(self.workload),
                self._point,
                self.workload.updates,
            )
            kept = self._workspaces.setdefault(key, KeptWorkspace())
            self._callers[key] = GpuCaller(
                self._executable(library.device), library, signature, kept
            )
        return self._callers[key]

    def _pack(self, library: Library) -> None:
        """Packs the constants now, if all that packing reads is bound."""
        executable, label = self._executable(library.device), self.workload.labels.tensor
        if all(label(name) in self._fixed for name in executable.binary.bind_inputs):
            self._packed = _, packed = workspace(library, executable.binary.packed_bytes)
            fixed = self._fixed
            table = [view_of(fixed[name]).address if name in fixed else 0 for name in self._slots]
            table += [*[0] * (len(self._outputs) + len(self.workload.sizing.dims)), packed, 0]
            executable.binding.start(table, library.stream())

    def _executable(self, device: int) -> GpuExecutable:
        if device not in self._executables:
            require_runnable(self.target, host_gpu(device), "run a kernel")
            self._executables.setdefault(device, GpuExecutable(self._binary))
        return self._executables[device]

    @property
    def _slots(self) -> list[str]:
        """The names of all inputs, in the order of the table that a launch takes."""
        return [self.workload.labels.tensor(tensor.name) for tensor in self.workload.program.inputs]

    @cached_property
    def _binary(self) -> GpuBinary:
        return build_gpu(cast(GpuPlan, self._answer.plan))


def _span(tensor: Tensor, view: View) -> range:
    return range(view.address, view.address + tensor.size_bytes)


def _overlaps(span: range, others: Sequence[range]) -> bool:
    return any(span.start < other.stop and other.start < span.stop for other in others)
