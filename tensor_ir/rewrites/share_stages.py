"""Computes equal stages once.

    a = sum over j of X[j]                   a = sum over j of X[j]
    b = sum over k of X[k]       becomes     Y[i] = (X[i] - a) * (X[i] - a)
    Y[i] = (X[i] - a) * (X[i] - b)

Repeats within one body need no rewrite, since a plan's formula computes those once anyway.
"""

from collections.abc import Set
from dataclasses import replace

from tensor_ir.expression import Expr, Read, map_reads, substitute
from tensor_ir.graph import Graph
from tensor_ir.index import Index


def share_stages(graph: Graph, chosen: Set[str]) -> Graph:
    """Drops each chosen stage that equals an earlier one, unless either is an output."""
    first: dict[object, str] = {}  # for each meaning, the earliest stage that has it
    twins: dict[str, str] = {}  # for each dropped stage, the one that is read in its place

    def redirected(read: Read) -> Expr:
        return replace(read, tensor=twins.get(read.tensor, read.tensor))

    stages = []
    for original in graph.stages:
        stage = replace(original, body=map_reads(original.body, redirected))
        numbered = {axis: Index.of(str(number)) for number, axis in enumerate(stage.extents)}
        meaning = (
            len(stage.axes),
            stage.region,
            tuple(stage.lengths.values()),
            stage.reducer,
            substitute(stage.body, numbered),
        )
        is_output = stage.name in graph.output_names
        earliest = stage.name if is_output else first.setdefault(meaning, stage.name)
        if earliest != stage.name and stage.name in chosen:
            twins[stage.name] = earliest
        else:
            stages.append(stage)
    return replace(graph, stages=tuple(stages))
