"""Walks over a graph's nodes, and into the subgraphs that branches and loops hold."""

from collections.abc import Iterable, Iterator
from typing import Any

CONTRIBUTED = "com.microsoft"  # the domain of ONNX Runtime's own operators


def is_standard(domain: str) -> bool:
    """Says whether a domain is that of ONNX's own operators."""
    return domain in ("", "ai.onnx")


def subgraphs(node: Any) -> list[Any]:
    """Gives the graphs in a node's attributes, such as the branches of an If."""
    found = []
    for attribute in node.attribute:
        if attribute.HasField("g"):
            found.append(attribute.g)
        found += attribute.graphs
    return found


def all_nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    """Yields these nodes, and those in their subgraphs at any depth."""
    pending = [nodes]
    while pending:
        for node in pending.pop():
            yield node
            pending += [graph.node for graph in subgraphs(node)]


def read_names(node: Any) -> list[str]:
    """Names the tensors that a node reads: its inputs, and what its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {name for inner in graph.node for name in inner.output}
        own.update(given.name for given in (*graph.input, *graph.initializer))
        read = [name for inner in graph.node for name in read_names(inner)]
        read += [info.name for info in graph.output]
        names += [name for name in dict.fromkeys(read) if name not in own]
    return names
