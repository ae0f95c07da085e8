"""Lists the pairs of groups that could share a kernel, and joins those that are chosen.

    a chain     [Conv, Clip] -> [Conv, Clip]         the tensor between them can stay in cache
    siblings    [MatMul] <- x -> [MatMul]            their input is read once

No rule says whether that is faster, since a joined kernel may also compute halos twice or need more
weights at a time. So the tuner measures it.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from model_graph.grouping import MAX_NODES, Group
from model_graph.nodes import Kind, Node, Value, underneath
from tilewright_runtime.tensors import DTYPE_BYTES

_DTYPE = "float32"  # others would change the arithmetic of a neighbour, or lose a rounding


class Join(NamedTuple):
    """A join is two groups of a list, by their places in it, and the one group that they can become."""

    places: tuple[int, int]
    group: Group
    shared_bytes: int  # that pass from the first to the second, or that both read


def possible_joins(groups: Sequence[Group], outputs: Iterable[Value]) -> list[Join]:
    """Gives the chains and then the siblings among a model's groups, which are in running order."""
    readers: dict[Value, set[int | None]] = {underneath(value): {None} for value in outputs}
    for place, group in enumerate(groups):
        for value in _activations(group.nodes):
            readers.setdefault(value, set()).add(place)
    joins = (*_chains(groups, readers), *_siblings(groups))
    return [
        join
        for join in joins
        if len(join.group.nodes) <= MAX_NODES
        and all(node.output.dtype == _DTYPE for node in join.group.nodes)
    ]


def _activations(nodes: Sequence[Node]) -> set[Value]:
    """Gives the stored values that some nodes read, other than constants and their own results."""
    read = {underneath(value) for node in nodes for value in node.operands if not value.is_constant}
    return read - {node.output for node in nodes}


def _chains(groups: Sequence[Group], readers: dict[Value, set[int | None]]) -> Iterator[Join]:
    """Yields each group with its consumer, if nothing else reads it. None stands for the model's caller."""
    for place, first in enumerate(groups):
        match list({reader for value in first.outputs for reader in readers.get(value, {None})}):
            case [int(reader)]:
                joined = Group(first.nodes + groups[reader].nodes, groups[reader].outputs)
                yield Join((place, reader), joined, _bytes(first.outputs))


def _siblings(groups: Sequence[Group]) -> Iterator[Join]:
    """Yields the neighbours that start with products of the same input."""
    for place, (first, second) in enumerate(itertools.pairwise(groups)):
        heads = first.nodes[0], second.nodes[0]
        shared = _activations(heads[:1]) & _activations(heads[1:])
        is_independent = _activations(second.nodes).isdisjoint(first.outputs)
        if shared and is_independent and all(head.kind is Kind.PRODUCT for head in heads):
            joined = Group(first.nodes + second.nodes, first.outputs + second.outputs)
            yield Join((place, place + 1), joined, _bytes(shared))


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.size for value in values) * DTYPE_BYTES[_DTYPE]


def apart(joins: Iterable[Join]) -> list[Join]:
    """Keeps each join that shares no group with an earlier one that is kept."""
    kept, taken = [], set[int]()
    for join in joins:
        if taken.isdisjoint(join.places):
            kept.append(join)
            taken.update(join.places)
    return kept


def with_joins(groups: Sequence[Group], joins: Iterable[Join]) -> dict[tuple[int, ...], Group]:
    """Makes joins that are `apart`. It gives the groups in running order, by the places that each had."""
    joining = {place: join for join in joins for place in join.places}
    result: dict[tuple[int, ...], Group] = {}
    for place, group in enumerate(groups):
        if place not in joining:
            result[place,] = group
        elif place == joining[place].places[-1]:
            result[joining[place].places] = joining[place].group
    return result
