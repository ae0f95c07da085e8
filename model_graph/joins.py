"""Lists the pairs of groups that could share a kernel.

    a chain     [Conv, Clip] -> [Conv, Clip]         the tensor between them can stay in cache
    siblings    [MatMul] <- x -> [MatMul]            their input is read once

No rule says whether that is faster, since a joined kernel may also compute halos twice or need more
weights at a time. So the tuner measures it.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from model_graph.changes import Change
from model_graph.grouping import MAX_NODES, Group
from model_graph.nodes import Kind, Node, Value, underneath
from tilewright_runtime.tensors import DTYPE_BYTES

_DTYPE = "float32"  # others would change the arithmetic of a neighbour, or lose a rounding


def possible_joins(groups: Sequence[Group], outputs: Iterable[Value]) -> list[Change]:
    """Gives the chains and then the siblings among a model's groups, which are in running order."""
    readers: dict[Value, set[int | None]] = {underneath(value): {None} for value in outputs}
    for place, group in enumerate(groups):
        for value in _activations(group.nodes):
            readers.setdefault(value, set()).add(place)
    joins = (*_chains(groups, readers), *_siblings(groups))
    return [
        join
        for join in joins
        for joined in join.groups.values()
        if len(joined.nodes) <= MAX_NODES
        and all(node.output.dtype == _DTYPE for node in joined.nodes)
    ]


def _activations(nodes: Sequence[Node]) -> set[Value]:
    """Gives the stored values that some nodes read, other than constants and their own results."""
    read = {underneath(value) for node in nodes for value in node.operands if not value.is_constant}
    return read - {node.output for node in nodes}


def _chains(groups: Sequence[Group], readers: dict[Value, set[int | None]]) -> Iterator[Change]:
    """Yields each group with its consumer, if nothing else reads it. None stands for the model's caller."""
    for place, first in enumerate(groups):
        match list({reader for value in first.outputs for reader in readers.get(value, {None})}):
            case [int(reader)]:
                joined = Group(first.nodes + groups[reader].nodes, groups[reader].outputs)
                yield Change({(place, reader): joined}, _bytes(first.outputs))


def _siblings(groups: Sequence[Group]) -> Iterator[Change]:
    """Yields the neighbours that start with products of the same input."""
    for place, (first, second) in enumerate(itertools.pairwise(groups)):
        heads = first.nodes[0], second.nodes[0]
        shared = _activations(heads[:1]) & _activations(heads[1:])
        is_independent = _activations(second.nodes).isdisjoint(first.outputs)
        if shared and is_independent and all(head.kind is Kind.PRODUCT for head in heads):
            joined = Group(first.nodes + second.nodes, first.outputs + second.outputs)
            yield Change({(place, place + 1): joined}, _bytes(shared))


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.size for value in values) * DTYPE_BYTES[_DTYPE]
