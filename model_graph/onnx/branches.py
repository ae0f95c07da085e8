"""Replaces an If whose condition follows from shapes by the branch that it takes.

An exporter writes one for `x.squeeze(0)` if the size is symbolic:

    y = If(Equal(Shape(x)[0], 1), then: Squeeze(x, 0), else: x)   becomes   y = Squeeze(x, 0)
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper

from model_graph.onnx.graphs import all_nodes, is_standard, subgraphs
from model_graph.onnx.tensors import is_external


def with_branches_taken(graph: Any, values: Mapping[str, NDArray[Any]]) -> Iterator[Any]:
    """Yields a graph's nodes, with a branch's in place of each If whose condition is in `values`.

    The caller adds to `values` as the nodes come. After the last one, the graph itself has these nodes.
    """
    pending, nodes, names = list(graph.node)[::-1], [], _FreshNames(graph)
    while pending:
        node = pending.pop()
        if (branch := _taken_branch(node, values)) is None:
            nodes.append(node)
            yield node
        else:
            pending += _inlined(branch, node, names)[::-1]
    if names.is_used:
        graph.ClearField("node")
        graph.node.extend(nodes)


class _FreshNames:
    """Makes up names that a graph has nowhere, since two branches may use the same ones."""

    def __init__(self, graph: Any) -> None:
        self._graph, self._numbers, self._taken = graph, itertools.count(), set[str]()

    @property
    def is_used(self) -> bool:
        return bool(self._taken)

    def for_branch(self, branch: Any) -> dict[str, str]:
        """Gives a new name for each that a branch defines."""
        self._taken = self._taken or {
            *_defined(self._graph),
            *(name for node in all_nodes(self._graph.node) for name in (*node.input, *node.output)),
        }
        return {name: self._like(name) for name in _defined(branch) if name}

    def _like(self, name: str) -> str:
        candidates = (f"{name}#{number}" for number in self._numbers)
        return next(fresh for fresh in candidates if fresh not in self._taken)


def _defined(graph: Any) -> list[str]:
    given = [tensor.name for tensor in (*graph.input, *graph.initializer)]
    return given + [name for node in graph.node for name in node.output]


def _taken_branch(node: Any, values: Mapping[str, NDArray[Any]]) -> Any:
    """Gives the branch that a node is known to take, or None."""
    if node.op_type != "If" or not is_standard(node.domain) or len(node.input) != 1:
        return None
    if (condition := values.get(node.input[0])) is None or condition.size != 1:
        return None
    wanted = "then_branch" if condition.item() else "else_branch"
    branch = next((one.g for one in node.attribute if one.name == wanted), None)
    if branch is None or branch.input or len(branch.output) != len(node.output):
        return None
    return None if _has_external_tensors(node) else branch


def _has_external_tensors(choice: Any) -> bool:
    """Says whether an If names other files, which ONNX's evaluator would open when it checks the model."""
    for node in all_nodes([choice]):
        stored = [tensor for graph in subgraphs(node) for tensor in graph.initializer]
        if any(map(is_external, [*stored, *(attribute.t for attribute in node.attribute)])):
            return True
    return False


def _inlined(branch: Any, choice: Any, names: _FreshNames) -> list[Any]:
    """Gives nodes that compute what a branch does, into the outputs of its If."""
    own, new_names = onnx.GraphProto(), names.for_branch(branch)
    own.CopyFrom(branch)
    graphs = [own]
    for node in all_nodes(own.node):
        for listed in (node.input, node.output):
            listed[:] = [new_names.get(name, name) for name in listed]
        graphs += subgraphs(node)
    for graph in graphs:
        for tensor in (*graph.input, *graph.output, *graph.initializer):
            tensor.name = new_names.get(tensor.name, tensor.name)
    constants = [helper.make_node("Constant", [], [t.name], value=t) for t in own.initializer]
    results = zip(own.output, choice.output, strict=True)
    copies = [helper.make_node("Identity", [info.name], [name]) for info, name in results if name]
    return [*constants, *own.node, *copies]
