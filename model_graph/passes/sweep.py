"""Applies one rule to each node of a network."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from model_graph.builder import Network
from model_graph.nodes import Node, UnsupportedError, Value
from tensor_ir.errors import VariableSizeError

# A rule adds nodes to `sweep.network`, the last of which computes the same as the given node, and
# gives that one's output. It gives None to leave the node as it is.
Rule: TypeAlias = Callable[["Sweep", Node], Value | None]


class Sweep:
    """A sweep is one pass over a network, with what its rule may ask about the nodes so far.

    A rewritten value stays the same object and only gets another producer. So its readers, the
    model's outputs and the names that the check goes by need no update.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self._outputs = set(network.outputs)
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        self._positions: dict[Value, int] = {}

    def apply(self, rule: Rule) -> None:
        """Rewrites the nodes in their order, and drops those that no output needs."""
        network = self.network
        nodes, network.nodes = network.needed_nodes(), []
        for node in nodes:
            for operand in dict.fromkeys(node.operands):
                self._readers[operand].append(node)
        for node in nodes:
            first = len(network.nodes)
            if self._is_rewritten(rule, node):
                node.output.producer = network.nodes[-1]
                node.output.producer.output = node.output
            else:
                network.nodes[first:] = [node]
            for position, added in enumerate(network.nodes[first:], first):
                self._positions[added.output] = position
        network.origin, network.nodes = None, network.needed_nodes()

    def _is_rewritten(self, rule: Rule, node: Node) -> bool:
        self.network.origin = node.origin
        with suppress(UnsupportedError, VariableSizeError):  # the other form has no program
            if equal := rule(self, node):
                assert equal is self.network.nodes[-1].output and equal.shape == node.output.shape
                return equal.dtype == node.output.dtype
        return False

    def readers(self, value: Value) -> list[Node]:
        """Gives the nodes that read a value when the sweep began."""
        return self._readers[value]

    def is_private(self, value: Value, readers: int = 1) -> bool:
        """Says whether a value has no more than so many readers, and is no output of the model."""
        return len(self._readers[value]) <= readers and value not in self._outputs

    def position(self, value: Value) -> int:
        """Gives the place of a value's node among those so far, or -1 if it has none."""
        return self._positions.get(value, -1)
