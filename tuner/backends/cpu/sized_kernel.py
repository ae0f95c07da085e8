"""Kernels on a CPU whose calls choose their sizes, or update an input in place."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensor_ir.errors import ArgumentError, TuningError
from tilewright_runtime.arguments import as_input, as_output, in_order, shape_of
from tilewright_runtime.cpu.loader import Array
from tilewright_runtime.sizes import dims_of
from tilewright_runtime.tensors import Tensor
from tuner.answer import Answer
from tuner.backends.cpu.kernel import CpuKernel
from tuner.backends.sized_calls import MOST_KNOWN_CALLS, SizedCalls
from tuner.kernels import Kernel


class _Call(NamedTuple):
    """All that follows from the shapes of a call's arguments."""

    point: Mapping[str, int]  # by the canonical ids
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    slots: Array  # as `Caller.slots_at` gives them


class SizedKernel(CpuKernel):
    """A kernel that reads its sizes from its arguments' shapes. One that no shape tells is a keyword.

    An output that updates an input is that very input.
    """

    def __init__(self, answer: Answer, fixed: Mapping[str, Array] | None = None) -> None:
        super().__init__(answer, fixed)
        self._calls = calls = SizedCalls(self.workload, self._names, self._fixed)
        self._updates, self._dims, self._only_read = (
            self.workload.updates,
            calls.dim_ids,
            calls.only_read,
        )
        self._known: dict[Hashable, _Call] = {}
        # Once a call has needed no keyword, this is how many inputs tell all there is to check.
        self._telling_count: int | None = None

    def __call__(self, /, *inputs: Any, out: Any = None, **named: Any) -> Any:
        if out is None or named or len(inputs) != self._telling_count:
            return self._call_at_any_size(inputs, out, named)
        outputs = out if isinstance(out, tuple | list) else (out,)
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            frame = self._caller.new_frame()
        try:  # the frame has an earlier call's sizes, and the native check declines any others
            was_run = self._run(frame, *inputs, *outputs)
        finally:
            self._idle_frames.append(frame)
        return out if was_run else self._call_at_any_size(inputs, out, named)

    def _call_at_any_size(self, inputs: Sequence[Any], out: Any, named: dict[str, Any]) -> Any:
        sizes = {name: named.pop(name) for name in self._dims if name in named} if named else named
        if named or len(inputs) != len(self._names):
            inputs = tuple(in_order(self._inputs, inputs, named))
        try:
            call = self._known[(*[x.shape for x in inputs], *sizes.items())]
        except (KeyError, AttributeError, TypeError):
            call = self._call_for(inputs, sizes)
        read: Sequence[Any] = inputs
        outputs: Sequence[Any]
        if self._updates:
            if self._calls.position_conditions:
                self._calls.require_room(call.point, partial(self._position, call, inputs))
            read, outputs = [inputs[n] for n in self._only_read], self._in_place(call, inputs, out)
        elif out is None:
            outputs = [np.empty(tensor.shape, tensor.array_dtype) for tensor in call.outputs]
        else:
            outputs = out if isinstance(out, tuple | list) else [out]
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            frame = self._caller.new_frame()
        try:
            if frame.source is not call.slots:
                frame.turn_to(call.slots)
            if not self._run(frame, *read, *outputs):
                self._call_with_copies(frame, call, read, outputs)
        finally:
            self._idle_frames.append(frame)
        if out is not None and not self._updates:
            return out
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def _call_for(self, inputs: Sequence[Any], sizes: Mapping[str, Any]) -> _Call:
        """Checks the shapes and sizes of a call, and remembers what follows from them."""
        shapes = list(map(shape_of, self._inputs, inputs))
        named = self._calls.sizes_of(shapes, sizes)
        key = (*shapes, *((name, named[name]) for name in sizes))
        if (call := self._known.get(key)) is None:
            point = self._calls.point_of(named)
            own = (tuple(t.resized(named) for t in side) for side in (self._inputs, self._outputs))
            call = _Call(point, next(own), next(own), self._caller.slots_at(point))
            if len(self._known) >= MOST_KNOWN_CALLS:
                self._known.clear()
            self._known[key] = call
        # A new frame is for the largest sizes, which a bound input's shape may rule out.
        bound = (tensor for tensor in self.workload.inputs if tensor.name in self._fixed)
        is_free = not dims_of(*(size for tensor in bound for size in tensor.shape))
        if is_free and not (sizes or self._updates):
            self._telling_count = len(self._names)
        return call

    def _in_place(self, call: _Call, inputs: Sequence[Any], out: Any) -> list[Any]:
        """Gives the array for each output, which is the input itself for an update."""
        given = [None] * len(self._outputs) if out is None else out
        given = given if isinstance(given, tuple | list) else [given]
        self._require_all_outputs(given)
        outputs = zip(call.outputs, self._calls.in_place(inputs, given), strict=True)
        return [np.empty(y.shape, y.array_dtype) if own is None else own for y, own in outputs]

    def _position(self, call: _Call, inputs: Sequence[Any], name: str) -> int:
        """Reads an input that says where an update lies."""
        if (value := self._fixed.get(name)) is None:
            place = self._names.index(name)
            value = as_input(call.inputs[place], inputs[place])
        return int(value.item())

    def _call_with_copies(
        self, frame: Any, call: _Call, read: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        """Makes a call that the native check declined: it converts the tensors, or says what is wrong."""
        arrays = [as_input(call.inputs[n], x) for n, x in zip(self._only_read, read, strict=True)]
        self._require_all_outputs(outputs)
        wanted = [
            as_output(tensor, y, None if source is None else f"input {self._names[source]}")
            for tensor, y, source in zip(call.outputs, outputs, self._calls.sources, strict=True)
        ]
        if self._run(frame, *arrays, *wanted):
            return
        if any(np.shares_memory(a, b) for n, a in enumerate(wanted) for b in wanted[:n]):
            raise ArgumentError("two outputs overlap; give each its own array")
        # An output is strided, or overlaps an input: compute beside it, then copy.
        copies = [np.array(array, order="C") for array in wanted]
        if not self._run(frame, *arrays, *copies):
            raise TuningError(
                "this NumPy lays out its arrays in a way that Tilewright does not know"
            )
        for destination, result in zip(wanted, copies, strict=True):
            destination[...] = result

    def _to_bind(self, name: str, value: Any) -> Tensor:
        tensor = self._unbound(name)
        return self._calls.to_bind(tensor, shape_of(tensor, value))


def cpu_kernel(answer: Answer) -> Kernel:
    workload = answer.task.workload
    return SizedKernel(answer) if workload.sizing or workload.updates else CpuKernel(answer)
