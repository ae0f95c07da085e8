"""Links compiled layers into a `Model`: it gives every tensor an address, and has the weights packed.

| a tensor that is | lies in |
|---|---|
| an input or an output of the model | the caller's array |
| written by a layer, or a kernel's scratch | the arena, for as long as it is needed |
| a constant that a kernel reads on each run | the weights, once however many read it |
| a constant that a kernel only packs | the weights, in its packed form alone |
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from measure.building import AnyBinary
from model_graph.image_layout import ImageLayout
from model_graph.memory import Lifetime, plan_arena
from model_graph.model import ModelGraph, stored_value
from model_graph.nodes import Kind, Value
from tensor_ir.errors import TuningError
from tensor_ir.plan.nest import BasePlan
from tensor_ir.rounding import round_up
from tensor_ir.targets.base import BaseTarget
from tensor_ir.trial import Roofline
from tilewright_runtime.cpu.sequence import Address
from tilewright_runtime.model import Model
from tilewright_runtime.model.manifest import (
    ARENA,
    FIRST_ARGUMENT,
    NOWHERE,
    WEIGHTS,
    Manifest,
    Placed,
    Step,
)
from tilewright_runtime.sizes import most
from tilewright_runtime.sizing import Sizing
from tilewright_runtime.tensors import Tensor, numpy_dtype
from tuner.backends import backend_for
from tuner.models.blueprint import Blueprint, Computing, Constant, Image, Packing, Source
from tuner.models.layers import Layer
from tuner.models.work import layer_work

_DIM_BYTES = 8


def link(
    graph: ModelGraph, layers: Sequence[Layer], target: BaseTarget, roofline: Roofline | None = None
) -> Model:
    """Joins layers, which are in running order, into a model. Its profile uses the `roofline`."""
    return blueprint(graph, layers, target, roofline).model(graph.elements)


def blueprint(
    graph: ModelGraph, layers: Sequence[Layer], target: BaseTarget, roofline: Roofline | None = None
) -> Blueprint:
    """Does all of `link` that does not depend on the elements of the weights."""
    linker = backend_for(target).linker(target)
    kernels = _distinct_kernels(layers)
    owners = _Owners(graph, layers)
    calls = [_call(layer, kernels[layer.binary], owners) for layer in layers]
    results = [owners.buffer(value) for value in graph.outputs.values()]

    arguments = _place_arguments(graph, results, owners)
    waves = _waves(calls, linker.most_at_once)
    in_arena, scratch, arena_bytes = _place_in_arena(
        calls, waves, arguments, linker.alignment_bytes
    )
    weights = _Weights(calls, results, owners, linker.alignment_bytes)
    addresses = weights.raw | in_arena | arguments

    sizes_region = FIRST_ARGUMENT + len(graph.inputs) + len(graph.outputs)
    dims = {
        dim.name: Address(sizes_region, _DIM_BYTES * n) for n, dim in enumerate(graph.sizing.dims)
    }
    steps = []
    for call, own_scratch, wave in zip(calls, scratch, waves, strict=True):
        layer, workload = call.layer, call.layer.answer.task.workload
        sizes = _model_sizes(graph, layer, workload.dim_ids)
        table = [
            addresses[buffer] if slot not in call.kernel.packed_only else Address(NOWHERE)
            for slot, buffer in enumerate(call.inputs + call.outputs)
        ]
        table += [*(dims[name] for name in layer.dims), weights.packed[call.packing], own_scratch]
        outputs = tuple(
            Placed(tensor.resized(sizes), addresses[owners.buffer(value)])
            for tensor, value in zip(workload.outputs, layer.outputs, strict=True)
        )
        work = layer_work(
            call.kernel.plan,
            target,
            weights.size_bytes,
            roofline,
            _model_sizes(graph, layer, workload.dim_ids.values()),
        )
        fault_offset, match = layer.binary.fault_offset, layer.answer.match
        number = call.kernel.number
        steps.append(
            Step(workload.name, number, tuple(table), fault_offset, outputs, match, work, wave)
        )

    manifest = Manifest(
        graph.name,
        linker.processor,
        tuple(_tensors(graph.inputs)),
        tuple(map(Placed, _tensors(graph.outputs), (addresses[buffer] for buffer in results))),
        tuple(steps),
        arena_bytes,
        _sizing(graph, layers),
    )
    raw = [(_constant(buffer), address.offset_bytes) for buffer, address in weights.raw.items()]
    return Blueprint(linker, manifest, list(kernels), weights.size_bytes, raw, weights.steps())


def _model_sizes(graph: ModelGraph, layer: Layer, names: Iterable[str]) -> dict[str, int]:
    """Gives the model's dim for each of a layer's, which go by these names in its table's order."""
    dims = {dim.name: dim for dim in graph.sizing.dims}
    return {own: dims[name].size for own, name in zip(names, layer.dims, strict=True)}


def _sizing(graph: ModelGraph, layers: Sequence[Layer]) -> Sizing:
    """Gives the graph's sizing, with all that its kernels need in order to stay inside their tensors."""
    conditions = list(graph.sizing.conditions)
    for layer in layers:
        workload = layer.answer.task.workload
        sizes = _model_sizes(graph, layer, workload.dim_ids)
        reason = f"layer {workload.name} would read outside a tensor"
        conditions += (c.resized(sizes)._replace(reason=reason) for c in workload.sizing.conditions)
    return Sizing.of(graph.sizing.dims, conditions)


def _tensors(values: Mapping[str, Value]) -> list[Tensor]:
    return [Tensor(name, value.shape, value.dtype) for name, value in values.items()]


class _Kernel(NamedTuple):
    """What is known of a binary, for all the layers that use it."""

    number: int
    plan: BasePlan
    packed: frozenset[int]  # the slots of the inputs that packing reads
    packed_only: frozenset[int]  # those of them that a run does not read


def _distinct_kernels(layers: Sequence[Layer]) -> dict[AnyBinary, _Kernel]:
    kernels: dict[AnyBinary, _Kernel] = {}
    for layer in layers:
        if (binary := layer.binary) in kernels:
            continue
        plan = layer.answer.plan
        slots = {tensor.name: slot for slot, tensor in enumerate(plan.graph.inputs)}
        nests = (nest for own in plan.with_pieces for launch in own.run for nest in launch.walk())
        read_by_run = {read.tensor for nest in nests for read in nest.reads}
        kernels[binary] = _Kernel(
            len(kernels),
            plan,
            packed=frozenset(slots[name] for name in binary.bind_inputs),
            packed_only=frozenset(slots[name] for name in binary.bind_inputs - read_by_run),
        )
    return kernels


class _Buffer(NamedTuple):
    """A buffer is the memory of a value, which all of its reshapes share."""

    value: Value
    image: Image | None = None  # for a constant that a layer wants in another layout

    @property
    def size_bytes(self) -> int:
        return most(self.value.size) * numpy_dtype(self.value.dtype).itemsize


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
            for value in layer.layouts.keys() & arguments:
                if _has_two_layouts(value) and not self.is_weight(value):
                    raise TuningError(
                        f"layer {layer.answer.task.workload.name} has {value.name} with its "
                        f"channels last, but a model's inputs and outputs keep their layout"
                    )

    def buffer(self, value: Value, layout: ImageLayout | None = None) -> _Buffer:
        owner = value
        while owner not in self.written and (node := owner.producer) and node.kind is Kind.RESHAPE:
            owner = node.operands[0]
        if self.is_weight(owner):
            return _Buffer(owner, (value.shape, layout) if layout else None)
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
    return len(value.shape) > 2 and 1 not in (value.shape[1], math.prod(value.shape[2:]))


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
        return [owners.buffer(value, layer.layouts.get(value)) for value in ordered]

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


def _waves(calls: Sequence[_Call], most_at_once: int) -> list[int]:
    """Numbers the runs of neighbouring calls that need none of each other's results, from 0."""
    numbers, wave, members = [], 0, list[_Call]()
    for call in calls:
        is_dependent = any(buffer in call.inputs for other in members for buffer in other.outputs)
        if is_dependent or len(members) == most_at_once:
            wave, members = wave + 1, []
        members.append(call)
        numbers.append(wave)
    return numbers


def _place_in_arena(
    calls: Sequence[_Call],
    waves: Sequence[int],
    arguments: Mapping[_Buffer, Address],
    alignment_bytes: int,
) -> tuple[dict[_Buffer, Address], list[Address], int]:
    """Gives the address of each activation and of each layer's scratch, and the arena's bytes."""
    lifetimes: dict[_Buffer, Lifetime] = {}
    for wave, call in zip(waves, calls, strict=True):
        for buffer in call.inputs:
            if buffer in lifetimes:
                lifetimes[buffer] = lifetimes[buffer]._replace(last=wave)
        for buffer in call.outputs:
            if buffer not in arguments:
                lifetimes.setdefault(buffer, Lifetime(buffer.size_bytes, wave, wave))
    scratch = [
        Lifetime(call.layer.binary.scratch_bytes, wave, wave)
        for wave, call in zip(waves, calls, strict=True)
    ]
    arena = plan_arena(
        [
            lifetime._replace(size_bytes=round_up(lifetime.size_bytes, alignment_bytes))
            for lifetime in (*scratch, *lifetimes.values())
        ]
    )
    addresses = [Address(ARENA, offset) for offset in arena.offsets]
    activations = dict(zip(lifetimes, addresses[len(calls) :], strict=True))
    return activations, addresses[: len(calls)], arena.size_bytes


class _Weights:
    """Lays a model's weights out in the order in which they are read, and says how to fill them in."""

    def __init__(
        self,
        calls: Sequence[_Call],
        results: Sequence[_Buffer],
        owners: _Owners,
        alignment_bytes: int,
    ) -> None:
        self._calls, self._owners, self._alignment_bytes = calls, owners, alignment_bytes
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
        self.size_bytes += round_up(size_bytes, self._alignment_bytes)
        return address

    def steps(self) -> list[Packing | Computing]:
        """Lists the calls of kernels that fill in the packed data."""
        steps, computed = list[Packing | Computing](), list[_Buffer]()
        to_compute, unpacked = self._constants_to_compute(), set(self.packed)

        def source(buffer: _Buffer) -> Source:
            return computed.index(buffer) if buffer in computed else _constant(buffer)

        for call in self._calls:
            kernel, start = call.kernel, self.packed[call.packing].offset_bytes
            if call.layer.binary.packed_bytes and call.packing in unpacked:
                unpacked.remove(call.packing)
                read = [
                    source(b) if n in kernel.packed else None for n, b in enumerate(call.inputs)
                ]
                steps.append(
                    Packing(kernel.number, start, read, len(call.outputs) + len(call.layer.dims))
                )
            if not to_compute.isdisjoint(call.outputs):
                assert not call.layer.dims, "nothing that depends on a run-time size is constant"
                read = [source(b) if b.value.is_constant else None for b in call.inputs]
                sizes = ([b.size_bytes for b in own] for own in (call.inputs, call.outputs))
                steps.append(Computing(kernel.number, start, read, *sizes))
                computed += call.outputs
        return steps

    def _constants_to_compute(self) -> set[_Buffer]:
        """Finds the constants that must be known now, because packing depends on them."""
        needed: set[_Buffer] = set()
        for call in reversed(self._calls):
            needed.update(call.inputs[slot] for slot in call.kernel.packed)
            if not needed.isdisjoint(call.outputs):
                needed.update(buffer for buffer in call.inputs if buffer.value.is_constant)
        return needed


def _constant(buffer: _Buffer) -> Constant:
    return Constant(buffer.value, buffer.image)
