"""Which nodes share a kernel. The rules look only at kinds and shapes, so it makes no difference
whether an exporter has kept layer norm, GELU, softmax or attention whole.

- A product or a window starts a group, and maps of its result join it.
- A reduction starts one too, or joins one that has only maps and like reductions.
- A product, such a group and a second product become one, if nothing else needs what lies between.
- Views, and what follows from constants alone, are written into each group that reads them.
"""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from search_space.network.builder import Network
from search_space.network.nodes import Kind, Node, Value

_MAX_NODES = 40
_VIEWS = (Kind.VIEW, Kind.RESHAPE)


@dataclass(eq=False)
class Group:
    nodes: list[Node]
    outputs: list[Value] = field(default_factory=list)  # what anything outside it reads

    @property
    def is_opaque(self) -> bool:
        return self.nodes[0].kind is Kind.OPAQUE

    @property
    def is_anchored(self) -> bool:
        return any(node.kind in (Kind.PRODUCT, Kind.WINDOW, Kind.OPAQUE) for node in self.nodes)


def group_nodes(network: Network) -> list[Group]:
    """In an order in which they can run. An unsupported node is a group of its own."""
    return _Grouping(network).groups()


class _Grouping:
    def __init__(self, network: Network) -> None:
        self._outputs = set(network.outputs)
        needed, nodes = set(network.outputs), []
        for node in reversed(network.nodes):
            if node.output in needed:
                nodes.append(node)
                needed.update(node.operands)
        self._position = {node: number for number, node in enumerate(reversed(nodes))}
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        for node in self._position:
            for operand in dict.fromkeys(node.operands):
                self._readers[operand].append(node)
        self._group: dict[Node, Group] = {}

    def groups(self) -> list[Group]:
        for node in self._position:
            node.is_unstored = node.kind is not Kind.OPAQUE and (
                node.output.is_constant or self._is_written_in(node)
            )
            if not node.is_unstored:
                self._group[node] = group = self._host(node) or Group([])
                group.nodes.append(node)
        for group in dict.fromkeys(self._group.values()):
            self._merge_around(group)
        groups = list(dict.fromkeys(self._group.values()))
        for group in groups:
            group.outputs = [
                node.output for node in group.nodes if self._takers(node.output) - {group}
            ]
        sorter = graphlib.TopologicalSorter({group: list(self._givers(group)) for group in groups})
        return list(sorter.static_order())

    def _is_written_in(self, node: Node) -> bool:
        """A view must be stored if a reshape, a padded read or the framework needs its elements in order."""
        if node.kind is Kind.RESHAPE:
            return True
        needs_order = (Kind.RESHAPE, Kind.WINDOW, Kind.OPAQUE)
        return node.kind is Kind.VIEW and not (
            node.output in self._outputs
            or any(r.kind in needs_order for r in self._readers[node.output])
        )

    def _stored(self, value: Value) -> Value:
        """What it is a view of."""
        while (node := value.producer) and node.kind in _VIEWS and node not in self._group:
            value = node.operands[0]
        return value

    def _giver(self, value: Value) -> Group | None:
        node = self._stored(value).producer
        return self._group.get(node) if node else None

    def _givers(self, group: Group) -> Iterator[Group]:
        givers = (self._giver(operand) for node in group.nodes for operand in node.operands)
        return (giver for giver in dict.fromkeys(givers) if giver and giver is not group)

    def _takers(self, value: Value) -> set[Group | None]:
        """None stands for the model's caller."""
        takers: set[Group | None] = {None} if value in self._outputs else set()
        for reader in self._readers[value]:
            takers |= (
                {self._group[reader]} if reader in self._group else self._takers(reader.output)
            )
        return takers

    def _depends(self, group: Group, ancestor: Group) -> bool:
        pending, seen = [group], {group}
        while pending and ancestor not in seen:
            fresh = [giver for giver in self._givers(pending.pop()) if giver not in seen]
            pending += fresh
            seen.update(fresh)
        return ancestor in seen

    def _host(self, node: Node) -> Group | None:
        """Of its operands' groups, first one whose value only it reads, then the latest."""

        def preference(operand: Value) -> tuple[bool, int]:
            stored = self._stored(operand)
            return len(self._readers[stored]) == 1, self._position[
                stored.producer
            ] if stored.producer else 0

        givers = {operand: giver for operand in node.operands if (giver := self._giver(operand))}
        for operand in sorted(givers, key=preference, reverse=True):
            group = givers[operand]
            others = (other for other in givers.values() if other is not group)
            if self._fits(node, operand, group) and not any(
                self._depends(o, group) for o in others
            ):
                return group
        return None

    def _fits(self, node: Node, operand: Value, group: Group) -> bool:
        if group.is_opaque or len(group.nodes) >= _MAX_NODES or not self._is_in_order(operand):
            return False
        if node.kind is Kind.REDUCE:
            reductions = (other for other in group.nodes if other.kind is Kind.REDUCE)
            return not group.is_anchored and all(
                other.reduced == node.reduced for other in reductions
            )
        if node.kind not in (Kind.MAP, Kind.VIEW):
            return False
        if not group.is_anchored and node.kind is Kind.MAP:
            return True
        is_shared = len(self._readers[operand]) > 1
        return node.output.size == operand.size and not (
            is_shared and self._only_feeds_reduction(node)
        )

    def _is_in_order(self, value: Value) -> bool:
        """Whether it differs from what is stored by dimensions of size 1 at most."""
        stored, node = self._stored(value), value.producer
        while node and node.output is not stored and node.kind is Kind.RESHAPE:
            node = node.operands[0].producer
        same = [n for n in value.shape if n > 1] == [n for n in stored.shape if n > 1]
        return same and node is stored.producer

    def _only_feeds_reduction(self, node: Node) -> bool:
        while node.kind is Kind.MAP and len(readers := self._readers[node.output]) == 1:
            node = readers[0]
        return node.kind is Kind.REDUCE

    def _merge_around(self, rows: Group) -> None:
        reductions = [node for node in rows.nodes if node.kind is Kind.REDUCE]
        if rows.is_anchored or not reductions:
            return
        first, last = self._giver(rows.nodes[0].operands[0]), self._only_taker(rows)
        if not (first and last and self._only_taker(first) is rows):
            return
        products = first.nodes[0], last.nodes[0]
        is_of_activations = all(
            node.kind is Kind.PRODUCT and not any(operand.is_constant for operand in node.operands)
            for node in products
        )
        if is_of_activations and self._giver(products[1].operands[0]) is rows:
            last.nodes = sorted(
                first.nodes + rows.nodes + last.nodes, key=self._position.__getitem__
            )
            self._group |= dict.fromkeys(last.nodes, last)

    def _only_taker(self, group: Group) -> Group | None:
        takers = {taker for node in group.nodes for taker in self._takers(node.output)} - {group}
        return takers.pop() if len(takers) == 1 else None
