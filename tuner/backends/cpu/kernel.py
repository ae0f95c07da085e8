"""Kernels on a CPU: NumPy arrays and DLPack tensors, checked natively."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from codegen.binary import build
from tensor_ir.errors import ArgumentError, TuningError
from tensor_ir.plan.nest import Plan
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.kinds import require_runnable
from tilewright_runtime.arguments import as_input, as_output, in_order
from tilewright_runtime.caching import cached_property
from tilewright_runtime.cpu.loader import Array, Caller, Executable, Frame, aligned_bytes
from tilewright_runtime.forks import postponing_forks
from tilewright_runtime.machine import available_memory_bytes
from tilewright_runtime.tensors import Tensor
from tuner.answer import Answer
from tuner.backends.faults import fault_message
from tuner.kernels import Kernel

_FAULT = struct.Struct("i")  # the int32 at `Binary.fault_offset`


class CpuKernel(Kernel):
    """A kernel that runs in this process. Each call in progress has a frame with its own scratch."""

    def __init__(self, answer: Answer, fixed: Mapping[str, Array] | None = None) -> None:
        super().__init__(answer, fixed)
        self._idle_frames: list[Frame] = []

    def __call__(self, /, *inputs: Any, out: Any = None, **named: Any) -> Any:
        if named:
            rest = self._names[len(inputs) :]
            if tuple(named) == rest:
                inputs += tuple(named.values())
            else:
                inputs = tuple(in_order(self._inputs, inputs, named))
        if out is None:
            fresh = tuple([np.empty(tensor.shape, tensor.array_dtype) for tensor in self._outputs])
            out = fresh if len(fresh) > 1 else fresh[0]
        outputs = out if isinstance(out, tuple | list) else (out,)
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            frame = self._caller.new_frame()
        try:
            # The native call checks every tensor, and declines any that is not exactly right.
            if len(inputs) != len(self._names) or not self._run(frame, *inputs, *outputs):
                self._call_converted(frame, inputs, outputs)
        finally:
            self._idle_frames.append(frame)
        return out

    def _call_converted(self, frame: Frame, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Makes a call that the native check declined: it converts the tensors, or says what is wrong."""
        arrays = list(map(as_input, self._inputs, in_order(self._inputs, inputs, {})))
        self._require_all_outputs(outputs)
        wanted = list(map(as_output, self._outputs, outputs))
        if self._run(frame, *arrays, *wanted):
            return
        if any(np.shares_memory(a, b) for n, a in enumerate(wanted) for b in wanted[:n]):
            raise ArgumentError("two arrays of out overlap; give each output its own")
        # An output is strided, or overlaps an input: compute beside it, then copy.
        fresh = [np.empty(tensor.shape, tensor.array_dtype) for tensor in self._outputs]
        if not self._run(frame, *arrays, *fresh):
            raise TuningError(
                "this NumPy lays out its arrays in a way that Tilewright does not know"
            )
        for destination, result in zip(wanted, fresh, strict=True):
            destination[...] = result

    def bind(self, /, **inputs: Any) -> Kernel:
        copies = {}
        for name, value in inputs.items():
            tensor = self._to_bind(name, value)
            given = as_input(tensor, value)
            copies[name] = (
                aligned_bytes(tensor.size_bytes).view(tensor.array_dtype).reshape(tensor.shape)
            )
            copies[name][...] = given
        return self.borrow(**copies)

    def borrow(self, /, **inputs: Any) -> Kernel:
        arrays = {name: as_input(self._to_bind(name, x), x) for name, x in inputs.items()}
        bound = type(self)(self._answer, self._fixed | arrays)
        bound._executable = self._executable
        bound._idle_frames.append(bound._caller.new_frame())
        return bound

    def _to_bind(self, name: str, value: Any) -> Tensor:
        """Gives the tensor that a value must be in order to be bound to this name."""
        return self._unbound(name)

    @cached_property
    @postponing_forks()
    def _executable(self) -> Executable:
        require_runnable(self.target, host_target(), "run a kernel")
        plan = cast(Plan, self._answer.plan)
        needed, available = plan.scratch_bytes + plan.memory.packed_bytes, available_memory_bytes()
        if needed > available:
            raise TuningError(
                f"the kernel needs {needed:,} bytes of scratch, and {available:,} are available"
            )
        return Executable(self.workload.program, build(plan))

    @cached_property
    def _caller(self) -> Caller:
        ids = {label: name for name, label in self.workload.labels.tensors.items()}
        canonical = {tensor.name: tensor for tensor in self.workload.program.inputs}
        free = tuple(canonical[ids[tensor.name]] for tensor in self._inputs)
        return Caller(self._executable, {ids[name]: a for name, a in self._fixed.items()}, free)

    @cached_property
    def _run(self) -> Callable[..., bool]:
        """The native call. If indices come from data, it is wrapped to raise an error for a bad one."""
        call, offset = self._caller.call, self._executable.binary.fault_offset
        if offset is None:
            return call
        message = fault_message(self.workload)

        def checked_call(frame: Frame, *arrays: Any) -> bool:
            was_run = call(frame, *arrays)
            if was_run and _FAULT.unpack_from(frame.scratch.data, offset)[0]:
                raise ArgumentError(message)
            return was_run

        return checked_call
