"""Stages that compute the same tensor are computed once."""

from collections.abc import Set
from dataclasses import replace

from tensor_ir.expression import Expr, Read, map_reads, substitute
from tensor_ir.graph import Graph
from tensor_ir.index import Index


def share_stages(graph: Graph, chosen: Set[str]) -> Graph:
    """`(X[i] - mean[j](X[j])) * (X[i] - mean[k](X[k]))` sums once. Within a body, formulas share."""
    first: dict[object, str] = {}
    twins: dict[str, str] = {}

    def redirected(read: Read) -> Expr:
        return replace(read, tensor=twins.get(read.tensor, read.tensor))

    stages = []
    for original in graph.stages:
        stage = replace(original, body=map_reads(original.body, redirected))
        numbered = {axis: Index.of(str(number)) for number, axis in enumerate(stage.extents)}
        meaning = (
            stage.shape,
            tuple(stage.extents.values()),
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
