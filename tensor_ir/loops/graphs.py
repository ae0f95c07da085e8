"""Finds the strongly connected components of a small graph."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

_Node = TypeVar("_Node", bound=Hashable)


def components(
    nodes: Sequence[_Node], successors: Mapping[_Node, Iterable[_Node]]
) -> list[list[_Node]]:
    """Gives the groups of nodes that reach each other, each before those that it reaches.

    Where the edges allow, the groups and their nodes keep the given order.
    """
    bits = {node: 1 << number for number, node in enumerate(nodes)}
    reach = {node: bits[node] | sum({bits[n] for n in successors.get(node, ())}) for node in nodes}
    for middle in nodes:  # Warshall's closure, with a set as the bits of a number
        for node in nodes:
            if reach[node] & bits[middle]:
                reach[node] |= reach[middle]
    groups: dict[int, list[_Node]] = {}
    for node in nodes:
        groups.setdefault(reach[node], []).append(node)
    ordered = []
    while groups:
        first = next(
            own
            for own, members in groups.items()
            if not any(other != own and other & bits[members[0]] for other in groups)
        )
        ordered.append(groups.pop(first))
    return ordered
