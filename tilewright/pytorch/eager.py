"""Lets PyTorch run nodes of a captured graph."""

from collections.abc import Container, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias

import torch
from torch.fx.node import map_aggregate, map_arg

from tilewright.pytorch.capture import facts, layout_of, sizes_in
from tilewright_runtime.sizes import value_at

Tensors: TypeAlias = dict[Any, Any]  # by node
POINT = "point"  # the key in `Tensors` for the value of each dim in the call


def filled_in(arguments: Any, tensors: Tensors, has_sizes: bool) -> Any:
    """Replaces the nodes in some arguments by their tensors, and any run-time sizes by their values."""
    if has_sizes:
        arguments = map_aggregate(arguments, lambda each: value_at(each, tensors[POINT]))
    return map_arg(arguments, tensors.__getitem__)


class NodeStep:
    """A NodeStep is one node, as a step of a program."""

    def __init__(self, node: Any) -> None:
        self.node, self.inputs, self.outputs = node, node.all_input_nodes, [node]
        self._layout = layout_of(node) if facts(node).is_rewritten else None
        self._has_sizes = bool(sizes_in(node))
        self._guard = torch._C._DisableAutocast if facts(node).is_cast_already else nullcontext

    def run(self, tensors: Tensors) -> None:
        """Adds the node's result to `tensors`."""
        args, kwargs = filled_in((self.node.args, self.node.kwargs), tensors, self._has_sizes)
        with self._guard():
            result = self.node.target(*args, **kwargs)
        if self._layout:
            result = self._layout.at(tensors.get(POINT, {})).imposed_on(result)
        tensors[self.node] = result


class Eager:
    """An Eager computes some nodes from given ones, and frees what lies between as early as it can."""

    def __init__(self, given: Container[Any], results: Sequence[Any]) -> None:
        self._steps = list(map(NodeStep, nodes_between(given, results)))
        self._dead, self._results = dead_after(self._steps, set(results)), results

    def run(self, tensors: Mapping[Any, Any]) -> list[Any]:
        """Gives the results. `tensors` has the given nodes."""
        own = dict(tensors)
        for step, dead in zip(self._steps, self._dead, strict=True):
            step.run(own)
            for node in dead:
                del own[node]
        return [own[node] for node in self._results]


def nodes_between(given: Container[Any], results: Sequence[Any]) -> list[Any]:
    """Gives the nodes that compute `results` from the `given` ones, in the graph's order."""
    found, pending = set(), list(results)
    while pending:
        if (node := pending.pop()) not in found and node not in given:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)  # nodes compare by their place in the graph


def dead_after(steps: Sequence[Any], kept: Container[Any]) -> list[list[Any]]:
    """Lists for each step the calls whose results no later one reads, except those that are `kept`."""
    last_use = {node: n for n, step in enumerate(steps) for node in (*step.outputs, *step.inputs)}
    dead: list[list[Any]] = [[] for _ in steps]
    for node, number in last_use.items():
        if node.op == "call_function" and node not in kept:
            dead[number].append(node)
    return dead
