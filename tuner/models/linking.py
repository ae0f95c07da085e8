"""Links compiled layers into a `Model`: it gives every tensor an address, and packs the weights.

| a tensor that is | lies in |
|---|---|
| an input or an output of the model | the caller's array |
| written by a layer, or a kernel's scratch | the arena, for as long as it is needed |
| a constant that a kernel reads on each run | the weights, once however many read it |
| a constant that a kernel only packs | the weights, in its packed form alone |
"""

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from model_graph.memory import Lifetime, plan_arena
from model_graph.model import ModelGraph, stored_value
from model_graph.nodes import Kind, Value
from tensor_ir.errors import InputError, TuningError
from tensor_ir.ops.operands import channels_last
from tensor_ir.plan.nest import BasePlan
from tensor_ir.rounding import round_up
from tensor_ir.targets.cpu import CACHE_LINE_BYTES, Target
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.kinds import require_runnable
from tensor_ir.trial import Roofline
from tilewright_runtime.cpu.binary import BIND_SYMBOL, RUN_SYMBOL, Binary
from tilewright_runtime.cpu.loader import Array, aligned_bytes
from tilewright_runtime.cpu.native import LoadedObject
from tilewright_runtime.cpu.sequence import Address, Entry, KernelSequence
from tilewright_runtime.forks import postponing_forks
from tilewright_runtime.machine import available_memory_bytes, usable_cores
from tilewright_runtime.model import Model
from tilewright_runtime.model.manifest import (
    ARENA,
    FIRST_ARGUMENT,
    NOWHERE,
    WEIGHTS,
    Manifest,
    Placed,
    Processor,
    Step,
)
from tilewright_runtime.tensors import Tensor, numpy_dtype
from tuner.models.layers import Layer
from tuner.models.work import layer_work


def link(
    graph: ModelGraph, layers: Sequence[Layer], target: Target, roofline: Roofline | None = None
) -> Model:
    """Joins layers, which are in running order, into a model. Its profile uses the `roofline`."""
    require_runnable(target, host_target(), "compile a model")
    kernels = _load_kernels(layers)
    owners = _Owners(graph, layers)
    calls = [_call(layer, kernels[layer.binary], owners) for layer in layers]
    results = [owners.buffer(value) for value in graph.outputs.values()]

    arguments = _place_arguments(graph, results, owners)
    in_arena, scratch, arena_bytes = _place_in_arena(calls, arguments)
    weights = _Weights(graph, calls, results, owners)
    _require_memory(weights.size_bytes + arena_bytes)
    addresses = weights.raw | in_arena | arguments

    steps = []
    for call, own_scratch in zip(calls, scratch, strict=True):
        layer, workload = call.layer, call.layer.answer.task.workload
        table = [
            addresses[buffer] if slot not in call.kernel.packed_only else Address(NOWHERE)
            for slot, buffer in enumerate(call.inputs + call.outputs)
        ]
        table += [weights.packed[call.packing], own_scratch]
        outputs = tuple(
            Placed(tensor, addresses[owners.buffer(value)])
            for tensor, value in zip(workload.outputs, layer.outputs, strict=True)
        )
        work = layer_work(call.kernel.plan, target, weights.size_bytes, roofline)
        fault_offset, match = layer.binary.fault_offset, layer.answer.match
        number = call.kernel.number
        steps.append(Step(workload.name, number, tuple(table), fault_offset, outputs, match, work))

    manifest = Manifest(
        graph.name,
        Processor(target.name, sys.platform, target.architecture, target.features, target.threads),
        tuple(_tensors(graph.inputs)),
        tuple(map(Placed, _tensors(graph.outputs), (addresses[buffer] for buffer in results))),
        tuple(steps),
        arena_bytes,
    )
    return Model(manifest, [kernel.code for kernel in kernels.values()], weights.filled())


def _tensors(values: Mapping[str, Value]) -> list[Tensor]:
    return [Tensor(name, value.shape, value.dtype) for name, value in values.items()]


def _require_memory(needed_bytes: int) -> None:
    if needed_bytes > (available_bytes := available_memory_bytes()):
        raise TuningError(
            f"the model needs {needed_bytes:,} bytes for its weights and activations, and "
            f"{available_bytes:,} are available"
        )


class _Kernel(NamedTuple):
    """A binary that is loaded into this process, for all the layers that use it."""

    number: int
    code: LoadedObject
    plan: BasePlan
    packed: frozenset[int]  # the slots of the inputs that `tw_bind` reads
    packed_only: frozenset[int]  # those of them that `tw_run` does not read


@postponing_forks()
def _load_kernels(layers: Sequence[Layer]) -> dict[Binary, _Kernel]:
    kernels: dict[Binary, _Kernel] = {}
    for layer in layers:
        if (binary := layer.binary) in kernels:
            continue
        plan = layer.answer.plan
        slots = {tensor.name: slot for slot, tensor in enumerate(plan.graph.inputs)}
        nests = (nest for launch in plan.run for nest in launch.walk())
        read_by_run = {read.tensor for nest in nests for read in nest.reads}
        kernels[binary] = _Kernel(
            len(kernels),
            LoadedObject(binary.code, (BIND_SYMBOL, RUN_SYMBOL)),
            plan,
            packed=frozenset(slots[name] for name in binary.bind_inputs),
            packed_only=frozenset(slots[name] for name in binary.bind_inputs - read_by_run),
        )
    return kernels


class _Buffer(NamedTuple):
    """A buffer is the memory of a value, which all of its reshapes share."""

    value: Value
    # Set for a constant that a layer wants with its channels last: the shape that it is read in.
    image_shape: tuple[int, ...] | None = None

    @property
    def size_bytes(self) -> int:
        return self.value.size * numpy_dtype(self.value.dtype).itemsize


class _Owners:
    """Finds the buffer that holds each value."""

    def __init__(self, graph: ModelGraph, layers: Sequence[Layer]) -> None:
        self._inputs = set(graph.inputs.values())
        self.written = {value for layer in layers for value in layer.outputs}
        # A layer may write only a reshape of what it computes, which then stands for the rest.
        self._written_as = {
            stored_value(value): value for layer in reversed(layers) for value in layer.outputs
        }
        arguments = self._inputs | {self.buffer(value).value for value in graph.outputs.values()}
        for layer in layers:
            for value in layer.channels_last & arguments:
                if _has_two_layouts(value) and not self.is_weight(value):
                    raise TuningError(
                        f"layer {layer.answer.task.workload.name} has {value.name} with its "
                        f"channels last, but a model's inputs and outputs keep their layout"
                    )

    def buffer(self, value: Value, is_channels_last: bool = False) -> _Buffer:
        owner = value
        while owner not in self.written and (node := owner.producer) and node.kind is Kind.RESHAPE:
            owner = node.operands[0]
        if self.is_weight(owner):
            return _Buffer(owner, value.shape if is_channels_last else None)
        if owner in self.written or owner in self._inputs:
            return _Buffer(owner)
        if owner not in self._written_as:
            raise TuningError(f"no layer computes {value.name or 'a value that the model needs'}")
        return _Buffer(self._written_as[owner])

    def is_weight(self, value: Value) -> bool:
        """Says whether a value's elements come from the model's file."""
        return value.is_constant and value.producer is None and value not in self.written


def _has_two_layouts(value: Value) -> bool:
    """Says whether putting a value's channels last would move any of its elements."""
    return len(value.shape) > 2 and 1 < value.shape[1] < value.size // value.shape[0]


_Packing = tuple[int, tuple[_Buffer, ...]]  # a kernel's number, and the constants that it packs


class _Call(NamedTuple):
    """A layer, with its buffers in the order of its kernel's table."""

    layer: Layer
    kernel: _Kernel
    inputs: list[_Buffer]
    outputs: list[_Buffer]

    @property
    def packing(self) -> _Packing:
        """What the packed data depends on. Layers that agree in this share it."""
        return self.kernel.number, tuple(self.inputs[slot] for slot in sorted(self.kernel.packed))


def _call(layer: Layer, kernel: _Kernel, owners: _Owners) -> _Call:
    """Reorders a layer's values from its workload's order to that of the canonical program."""
    workload = layer.answer.task.workload
    names = (tensor.name for tensor in workload.inputs + workload.outputs)
    values = dict(zip(names, layer.inputs + layer.outputs, strict=True))

    def buffers(tensors: Sequence[Tensor]) -> list[_Buffer]:
        ordered = (values[workload.labels.tensors[tensor.name]] for tensor in tensors)
        return [owners.buffer(value, value in layer.channels_last) for value in ordered]

    return _Call(layer, kernel, buffers(workload.program.inputs), buffers(workload.program.outputs))


def _place_arguments(
    graph: ModelGraph, results: Sequence[_Buffer], owners: _Owners
) -> dict[_Buffer, Address]:
    """Places the buffers that lie in the caller's arrays.

    An output that is an input, a weight or an earlier output has its place already, and is copied.
    """
    addresses: dict[_Buffer, Address] = {}
    for region, value in enumerate(graph.inputs.values(), FIRST_ARGUMENT):
        addresses[_Buffer(value)] = Address(region)
    for region, buffer in enumerate(results, FIRST_ARGUMENT + len(graph.inputs)):
        if buffer.value in owners.written:
            addresses.setdefault(buffer, Address(region))
    return addresses


def _place_in_arena(
    calls: Sequence[_Call], arguments: Mapping[_Buffer, Address]
) -> tuple[dict[_Buffer, Address], list[Address], int]:
    """Gives the address of each activation and of each layer's scratch, and the arena's bytes."""
    lifetimes: dict[_Buffer, Lifetime] = {}
    for number, call in enumerate(calls):
        for buffer in call.inputs:
            if buffer in lifetimes:
                lifetimes[buffer] = lifetimes[buffer]._replace(last=number)
        for buffer in call.outputs:
            if buffer not in arguments:
                lifetimes.setdefault(buffer, Lifetime(buffer.size_bytes, number, number))
    scratch = [Lifetime(call.layer.binary.scratch_bytes, n, n) for n, call in enumerate(calls)]
    arena = plan_arena([*scratch, *lifetimes.values()])
    addresses = [Address(ARENA, offset) for offset in arena.offsets]
    activations = dict(zip(lifetimes, addresses[len(calls) :], strict=True))
    return activations, addresses[: len(calls)], arena.size_bytes


class _Weights:
    """Lays a model's weights out in the order in which they are read, and then fills them in."""

    def __init__(
        self, graph: ModelGraph, calls: Sequence[_Call], results: Sequence[_Buffer], owners: _Owners
    ) -> None:
        self._graph, self._calls, self._owners = graph, calls, owners
        self._threads = usable_cores()
        self._computed: dict[_Buffer, Array] = {}  # constants that layers write, and others pack
        self.size_bytes = 0
        self.raw: dict[_Buffer, Address] = {}
        self.packed: dict[_Packing, Address] = {}
        for call in calls:
            if call.packing not in self.packed:
                self.packed[call.packing] = self._reserve(call.layer.binary.packed_bytes)
            for slot, buffer in enumerate(call.inputs):
                if slot not in call.kernel.packed_only:
                    self._keep_if_weight(buffer)
        for buffer in results:
            self._keep_if_weight(buffer)

    def _keep_if_weight(self, buffer: _Buffer) -> None:
        if self._owners.is_weight(buffer.value) and buffer not in self.raw:
            self.raw[buffer] = self._reserve(buffer.size_bytes)

    def _reserve(self, size_bytes: int) -> Address:
        address = Address(WEIGHTS, self.size_bytes)
        self.size_bytes += round_up(size_bytes, CACHE_LINE_BYTES)
        return address

    def filled(self) -> Array:
        """Gives the weights as bytes. Only one layer's unpacked constants are held at a time."""
        weights = aligned_bytes(self.size_bytes)
        for buffer, (_, start) in self.raw.items():
            elements = self._elements(buffer).reshape(-1).view(np.uint8)
            weights[start : start + buffer.size_bytes] = elements
        to_compute, unpacked = self._constants_to_compute(), set(self.packed)
        for call in self._calls:
            packed = weights[self.packed[call.packing].offset_bytes :]
            if call.layer.binary.packed_bytes and call.packing in unpacked:
                unpacked.remove(call.packing)
                inputs = [
                    self._elements(buffer) if slot in call.kernel.packed else None
                    for slot, buffer in enumerate(call.inputs)
                ]
                self._run(call, BIND_SYMBOL, [*inputs, *[None] * len(call.outputs), packed])
            if not to_compute.isdisjoint(call.outputs):
                self._compute(call, packed)
        return weights

    def _constants_to_compute(self) -> set[_Buffer]:
        """Finds the constants that must be known now, because packing depends on them."""
        needed: set[_Buffer] = set()
        for call in reversed(self._calls):
            needed.update(call.inputs[slot] for slot in call.kernel.packed)
            if not needed.isdisjoint(call.outputs):
                needed.update(buffer for buffer in call.inputs if buffer.value.is_constant)
        return needed

    def _compute(self, call: _Call, packed: Array) -> None:
        """Runs a layer for its constant outputs. Its other inputs cannot change those, and are zeros."""
        inputs = [
            self._elements(buffer) if buffer.value.is_constant else aligned_bytes(buffer.size_bytes)
            for buffer in call.inputs
        ]
        outputs = [aligned_bytes(buffer.size_bytes) for buffer in call.outputs]
        self._run(call, RUN_SYMBOL, [*inputs, *outputs, packed])
        self._computed.update(zip(call.outputs, outputs, strict=True))

    def _run(self, call: _Call, symbol: str, arrays: Sequence[Array | None]) -> None:
        """Calls an entry point. `arrays` is its table without the scratch.

        An index that is out of range is left for the model's runs to report.
        """
        arrays = [*arrays, aligned_bytes(call.layer.binary.scratch_bytes)]
        table = [Address(region) for region in range(len(arrays))]
        entry = Entry(call.kernel.code.address(symbol), table, fault_offset=None)
        starts = [0 if array is None else array.ctypes.data for array in arrays]
        KernelSequence([entry], self._threads).run(starts)

    def _elements(self, buffer: _Buffer) -> Array:
        """Gives a constant's elements as a contiguous array, in the order that its readers expect."""
        if buffer in self._computed:
            return self._computed[buffer]
        value, dtype = buffer.value, numpy_dtype(buffer.value.dtype)
        if value.literal is not None and not value.name:  # a number that an operator brought in
            return np.full(value.shape, value.literal, dtype)
        elements = np.asarray(self._graph.elements(value))
        if elements.size != value.size or elements.dtype != dtype:
            raise InputError(
                f"the constant {value.name} should be {value.dtype} of shape {value.shape}, but "
                f"its elements are {elements.dtype} of shape {elements.shape}"
            )
        if shape := buffer.image_shape:
            elements = elements.reshape(shape).transpose(channels_last(range(len(shape))))
        return np.require(elements, requirements=["C", "A"])
