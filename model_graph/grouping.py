"""Decides which nodes share a kernel.

    Conv, Add, Relu, MaxPool   becomes   [Conv, Add, Relu], [MaxPool]

The rules look only at kinds and shapes, so it makes no difference whether an exporter has kept layer
norm, GELU, softmax or attention whole.

- A product or a window starts a group, and maps of its result join it.
- A reduction starts one too, or joins one that has only maps and like reductions.
- A product, such a group and a second product become one, if nothing else needs what lies between.
- Views, and what follows from constants alone, are written into each group that reads them.

The work for one node is bounded, so the time is linear in the size of the network.
"""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from model_graph.builder import Network
from model_graph.definitions import Concatenation, Slicing, Transposition
from model_graph.image_layout import ImageLayout
from model_graph.nodes import VIEWS, Kind, Node, Value

MAX_NODES = 40  # a group with this many takes no further node
# A program is written by recursion through a group's nodes and the views that they read. These two
# limits keep that shallow: a longer run of views is stored, and a deeper group is ended.
_MAX_VIEWS = 32
_MAX_DEPTH = 100
# The search for a path between two groups gives up after this many links, and keeps them apart.
_MAX_LINKS_SEARCHED = 512


@dataclass(eq=False)
class Group:
    """A group is the nodes that become one kernel, in the network's order."""

    nodes: list[Node]
    outputs: list[Value] = field(default_factory=list)  # what anything outside it reads
    # The images for which tuning has chosen another layout than the rules did.
    layouts: dict[Value, ImageLayout] = field(default_factory=dict)

    @property
    def is_opaque(self) -> bool:
        return self.nodes[0].kind is Kind.OPAQUE

    @property
    def has_head(self) -> bool:
        """Says whether it has a product, a window or an unsupported node. These only start groups."""
        return any(node.kind in (Kind.PRODUCT, Kind.WINDOW, Kind.OPAQUE) for node in self.nodes)


def group_nodes(network: Network) -> list[Group]:
    """Gives the groups in an order in which they can run. An unsupported node is a group of its own."""
    return _Grouping(network).groups()


def _needs_stored(view: Node, reader: Node) -> bool:
    """Says whether a reshape, a padded read or the framework needs a view's elements in order."""
    if isinstance(reader.definition, Concatenation):
        can_overrun = isinstance(view.definition, Slicing | Transposition)
        return not (reader.definition.is_in_blocks or can_overrun)
    if view.output.quantization and reader.kind is Kind.PRODUCT:
        return True  # or it would be worked out for every term
    return reader.kind in (Kind.RESHAPE, Kind.WINDOW, Kind.OPAQUE)


class _Source(NamedTuple):
    """A source is the stored value that another is a view of."""

    stored: Value
    views: int = 0  # how many lie between the two
    is_reshaped_only: bool = True


class _Grouping:
    """Holds the state of one run of the grouping. Nodes that no output needs are left out."""

    def __init__(self, network: Network) -> None:
        self._outputs = set(network.outputs)
        nodes = network.needed_nodes()
        self._position = {node: number for number, node in enumerate(nodes)}
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        for node in self._position:
            for operand in dict.fromkeys(node.operands):
                self._readers[operand].append(node)
        self._feeds_reduction: set[Node] = set()  # through maps alone, and nothing else
        for node in reversed(nodes):
            readers = self._readers[node.output]
            is_link = node.kind is Kind.MAP and len(readers) == 1
            if node.kind is Kind.REDUCE or (is_link and readers[0] in self._feeds_reduction):
                self._feeds_reduction.add(node)
        self._group: dict[Node, Group] = {}
        self._sources: dict[Value, _Source] = {}  # of the views that are not stored
        # The nodes in groups that read a stored value, as it is or through views. None is the caller.
        self._final_readers: dict[Value, dict[Node | None, None]] = defaultdict(dict)
        self._depth: dict[Group, int] = defaultdict(int)
        # The other groups that read each one. Merging, which comes last, does not keep this up.
        self._followers: dict[Group, dict[Group, None]] = defaultdict(dict)

    def groups(self) -> list[Group]:
        """Places each node in turn, merges the groups of attention, and orders the result."""
        for node in self._position:
            self._place(node)
        for output in self._outputs:
            self._final_readers[self._source(output).stored][None] = None
        for group in dict.fromkeys(self._group.values()):
            self._merge_around(group)
        groups = list(dict.fromkeys(self._group.values()))
        for group in groups:
            group.outputs = [
                node.output
                for node in group.nodes
                if any(consumer is not group for consumer in self._consumers(node.output))
            ]
        sorter = graphlib.TopologicalSorter(
            {group: list(self._producers(group)) for group in groups}
        )
        return list(sorter.static_order())

    def _place(self, node: Node) -> None:
        """Puts a node in a group, or leaves it to each group that reads it."""
        node.is_unstored = node.kind is not Kind.OPAQUE and (
            node.output.is_constant or self._is_written_in(node)
        )
        if node.is_unstored:
            if node.kind in VIEWS:
                stored, views, is_reshaped_only = self._source(node.operands[0])
                is_reshaped_only &= node.kind is Kind.RESHAPE or bool(node.output.quantization)
                self._sources[node.output] = _Source(stored, views + 1, is_reshaped_only)
            return
        self._group[node] = group = self._group_to_join(node) or Group([])
        group.nodes.append(node)
        self._depth[group] += self._added_depth(node)
        for operand in node.operands:
            self._final_readers[self._source(operand).stored][node] = None
            if (producer := self._producer(operand)) and producer is not group:
                self._followers[producer][group] = None

    def _is_written_in(self, node: Node) -> bool:
        """Says whether a node is a view that can be written into each group that reads it."""
        if node.kind is Kind.RESHAPE:
            return True
        return node.kind is Kind.VIEW and not (
            node.output in self._outputs
            or any(_needs_stored(node, reader) for reader in self._readers[node.output])
            or self._source(node.operands[0]).views >= _MAX_VIEWS
        )

    def _source(self, value: Value) -> _Source:
        return self._sources.get(value) or _Source(value)

    def _added_depth(self, node: Node) -> int:
        """Gives the levels that a node adds to its group's recursion: itself, and the views it reads."""
        return 1 + max((self._source(operand).views for operand in node.operands), default=0)

    def _producer(self, value: Value) -> Group | None:
        """Gives the group that computes a value, or the value that it is a view of."""
        node = self._source(value).stored.producer
        return self._group.get(node) if node else None

    def _producers(self, group: Group) -> Iterator[Group]:
        """Gives the other groups whose results a group reads, each once."""
        producers = (self._producer(operand) for node in group.nodes for operand in node.operands)
        return (
            producer for producer in dict.fromkeys(producers) if producer and producer is not group
        )

    def _consumers(self, value: Value) -> Iterator[Group | None]:
        """Gives the groups that read a stored value, some more than once. None is the model's caller."""
        return (self._group[reader] if reader else None for reader in self._final_readers[value])

    def _may_depend(self, group: Group, ancestor: Group) -> bool:
        """Says whether `group` may need the results of `ancestor`, directly or through other groups.

        It searches forwards, since the ancestor is mostly a recent group with few descendants.
        """
        pending, seen, links = [ancestor], {ancestor}, 0
        while pending:
            followers = self._followers[pending.pop()]
            links += len(followers)
            if group in followers or links > _MAX_LINKS_SEARCHED:
                return True
            fresh = [follower for follower in followers if follower not in seen]
            pending += fresh
            seen.update(fresh)
        return False

    def _group_to_join(self, node: Node) -> Group | None:
        """Gives the group of one of the node's operands that it can join, if there is one.

        It prefers an operand that no other node reads, and then the latest. It cannot join a group
        that another of its operands' groups waits for, since that would make a cycle.
        """

        def preference(operand: Value) -> tuple[bool, int]:
            stored = self._source(operand).stored
            position = self._position[stored.producer] if stored.producer else 0
            return len(self._readers[stored]) == 1, position

        if node.kind not in (Kind.REDUCE, Kind.MAP, Kind.VIEW):
            return None
        producers = {
            operand: producer for operand in node.operands if (producer := self._producer(operand))
        }
        for operand in sorted(producers, key=preference, reverse=True):
            group = producers[operand]
            others = (other for other in producers.values() if other is not group)
            if self._fits(node, operand, group) and not any(
                self._may_depend(other, group) for other in others
            ):
                return group
        return None

    def _fits(self, node: Node, operand: Value, group: Group) -> bool:
        """Says whether the rules let a node join the group that computes this operand."""
        is_full = (
            len(group.nodes) >= MAX_NODES
            or self._depth[group] + self._added_depth(node) > _MAX_DEPTH
        )
        if group.is_opaque or is_full or not self._is_in_order(operand):
            return False
        if node.kind is Kind.REDUCE:
            reductions = (other for other in group.nodes if other.kind is Kind.REDUCE)
            return not group.has_head and all(other.reduced == node.reduced for other in reductions)
        if not group.has_head and node.kind is Kind.MAP:
            return True
        is_shared = len(self._readers[operand]) > 1
        return node.output.size == operand.size and not (
            is_shared and node in self._feeds_reduction
        )

    def _is_in_order(self, value: Value) -> bool:
        """Says whether a value differs from what is stored by dimensions of size 1 at most."""
        stored, _, is_reshaped_only = self._source(value)
        same = [n for n in value.shape if n != 1] == [n for n in stored.shape if n != 1]
        return same and is_reshaped_only

    def _merge_around(self, rows: Group) -> None:
        """Merges a group of reductions with the products before and after it, as in attention."""
        reductions = [node for node in rows.nodes if node.kind is Kind.REDUCE]
        if rows.has_head or not reductions:
            return
        first, last = self._source_of_scores(rows), self._only_consumer(rows)
        if not (first and last and self._only_consumer(first) is rows):
            return
        products = first.nodes[0], last.nodes[0]
        # The queries may be constant, as learned ones are.
        is_of_activations = all(
            node.kind is Kind.PRODUCT and not node.operands[-1].is_constant for node in products
        )
        depth = sum(self._depth[group] for group in (first, rows, last))
        if (
            is_of_activations
            and self._producer(products[1].operands[0]) is rows
            and depth <= _MAX_DEPTH
        ):
            last.nodes = sorted(
                first.nodes + rows.nodes + last.nodes, key=self._position.__getitem__
            )
            self._group |= dict.fromkeys(last.nodes, last)
            self._depth[last] = depth

    def _source_of_scores(self, rows: Group) -> Group | None:
        """Gives the product that a group of reductions starts from, after any nodes that make a mask."""
        reduced = next(node.operands[0] for node in rows.nodes if node.kind is Kind.REDUCE)
        operands = (x for node in rows.nodes for x in node.operands if x.size == reduced.size)
        for group in filter(None, map(self._producer, (rows.nodes[0].operands[0], *operands))):
            if group.nodes[0].kind is Kind.PRODUCT:
                return group
        return None

    def _only_consumer(self, group: Group) -> Group | None:
        """Gives the one group that reads this one, if nothing else does."""
        others: set[Group | None] = set()
        for node in group.nodes:
            for consumer in self._consumers(node.output):
                if consumer is not group:
                    others.add(consumer)
                if len(others) > 1:
                    return None
        return others.pop() if others else None
