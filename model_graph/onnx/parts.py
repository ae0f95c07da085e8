"""Joins a model's workloads into parts that begin and end at tensors which the model names.

Most workloads are a part by themselves. But one operator may take two kernels, as LRN does with one
for the squares and one for the window, and the model has no name for what passes between them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from model_graph.derivations import roots, work_out
from model_graph.nodes import Kind, Value
from model_graph.onnx.importing import Import
from model_graph.writing import Fused


@dataclass(eq=False)
class Part:
    """A part is one or more workloads whose inputs and outputs all have names in the model."""

    kernels: list[Fused] = field(default_factory=list)  # in an order in which they can run
    inputs: dict[str, Value] = field(default_factory=dict)  # by the model's names
    outputs: dict[str, Value] = field(default_factory=dict)
    is_whole: bool = True  # False if a step of one of its operators has no program

    def run(
        self, kernels: Sequence[Callable[..., Any]], feeds: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Runs a compiled kernel for each workload, and gives the outputs by their names."""
        arrays = {value: feeds[name] for name, value in self.inputs.items()}
        arrays = {_same_memory(value)[-1]: array for value, array in arrays.items()} | arrays

        def array_of(value: Value) -> Any:
            if value.table is not None:
                return value.table
            if (stored := _same_memory(value)[-1]).derivation:
                return work_out(stored, array_of).reshape(value.shape)
            holder = next(source for source in _same_memory(value) if source in arrays)
            return np.reshape(arrays[holder], value.shape)

        for kernel, fused in zip(kernels, self.kernels, strict=True):
            pairs = zip(fused.inputs, fused.workload.inputs, strict=True)
            found = kernel(*(np.asarray(array_of(v), t.array_dtype, order="C") for v, t in pairs))
            arrays.update(
                zip(fused.outputs, found if isinstance(found, tuple) else [found], strict=True)
            )
        return {name: array_of(value) for name, value in self.outputs.items()}


def parts_of(imported: Import) -> list[Part]:
    """Divides a model's workloads into parts. Two share one if an unnamed tensor passes between them."""
    # A kernel's output has no name of its own if its operator ends in a reshape.
    names = {_same_memory(v)[-1]: v for v in reversed(imported.values.values())}
    producers = {value: n for n, fused in enumerate(imported.fused) for value in fused.outputs}
    members = [[n] for n in range(len(imported.fused))]  # the same list for all in one part
    for number, fused in enumerate(imported.fused):
        for value in fused.inputs:
            stored = _same_memory(value)[-1]
            if stored not in names and stored in producers:
                smaller, larger = sorted((members[number], members[producers[stored]]), key=len)
                if smaller is not larger:
                    larger += smaller
                    for member in smaller:
                        members[member] = larger
    distinct = {id(numbers): numbers for numbers in members}.values()
    return [_part([imported.fused[n] for n in sorted(numbers)], names) for numbers in distinct]


def _part(kernels: list[Fused], names: Mapping[Value, Value]) -> Part:
    """Finds the named inputs and outputs of some workloads.

    `names` maps each stored value to a value in the same memory that the model names.
    """
    part, made, unread = Part(kernels), set[Value](), set[Value]()
    for fused in kernels:
        for value in _asked_for(fused):
            sources = _same_memory(value)
            if sources[-1] in made:
                unread.discard(sources[-1])
            elif named := next((x for x in sources if x.name), names.get(sources[-1])):
                part.inputs[named.name] = named
            elif value.table is None:
                part.is_whole = False
        made.update(fused.outputs)
        for value in fused.outputs:
            if value in names:
                part.outputs[names[value].name] = names[value]
            else:
                unread.add(value)
    if unread:  # the step that would read it has no program
        part.is_whole = False
    return part


def _asked_for(fused: Fused) -> Iterator[Value]:
    """Gives a workload's inputs, with the roots of each derived constant in its place."""
    for value in fused.inputs:
        stored = _same_memory(value)[-1]
        yield from roots(stored) if stored.derivation else [value]


def _same_memory(value: Value) -> list[Value]:
    """Lists the value, then what it is a reshape of, and so on to the one that is stored."""
    chain = [value]
    while (node := chain[-1].producer) and node.kind is Kind.RESHAPE:
        chain.append(node.operands[0])
    return chain
