"""Which nests share a kernel, and so pass their results through shared memory."""

import random
from collections.abc import Mapping

from search_space.fusion import possible_consumers
from search_space.gpu.context import NestContext
from search_space.gpu.draft import Attachment
from tensor_ir.graph import Graph
from tensor_ir.plan.fusion import Group
from tensor_ir.plan.gpu.matrices import matrix_dtype
from tensor_ir.schedule import PlaceKind
from tensor_ir.softmax import SOFTMAX_REDUCERS

_CHUNKED_CHANCE = 0.4


def sample_attachments(
    graph: Graph, groups: tuple[Group, ...], rng: random.Random, fusing: float
) -> dict[str, Attachment]:
    """Draws which producers join a consumer's kernel. Each that can does so with the chance `fusing`."""
    attachments: dict[str, Attachment] = {}
    for number, producer in reversed(list(enumerate(groups))):
        consumer_of = {name: attachment.consumer for name, attachment in attachments.items()}
        found = next(possible_consumers(graph, producer, groups[number + 1 :], consumer_of), None)
        if found is None:
            continue
        consumer, kind = found
        is_output = producer.write.tensor in graph.output_names
        if (kind is PlaceKind.AT or is_output) and rng.random() < fusing:
            # What only feeds its consumer's reduction can be computed a chunk at a time.
            may_be_chunked = bool(graph.stage[consumer].reducer) and not producer.stage.reducer
            is_late = may_be_chunked and rng.random() < _CHUNKED_CHANCE
            is_late |= graph.stage[consumer].reducer in SOFTMAX_REDUCERS  # its rows may be long
            attachments[producer.stage.name] = Attachment(consumer, kind, is_late)
    return attachments


def whole_axes(
    consumer: Group, groups: tuple[Group, ...], attachments: Mapping[str, Attachment]
) -> set[str]:
    """Gives the axes that one block must cover whole, or every block would repeat a costly producer."""
    producers = _producers(consumer.stage.name, groups, attachments)
    costly = {g.write.tensor for g in producers if g.stage.reducer or g.stage.dependences}
    reads = [read for read in consumer.reads if read.tensor in costly]
    return {
        a.name for a in consumer.stage.axes if any(a.name not in read.variables() for read in reads)
    }


def late_results(
    consumer: str, groups: tuple[Group, ...], attachments: Mapping[str, Attachment]
) -> set[str]:
    """Gives the tensors that are computed once for each chunk of a consumer's reduction."""
    producers = _producers(consumer, groups, attachments)
    return {group.write.tensor for group in producers if attachments[group.stage.name].is_late}


def may_take_over(
    context: NestContext, groups: tuple[Group, ...], attachments: Mapping[str, Attachment]
) -> bool:
    """Tells whether a product's rows are the result of another on tensor cores, in the same kernel."""
    if context.matrix_dtype in (None, "int8"):
        return False
    stage = context.group.stage
    rows = stage.reads[next(iter(context.sides))].tensor
    return any(
        group.write.tensor == rows and matrix_dtype(context.graph, group.stage)
        for group in _producers(stage.name, groups, attachments)
    )


def _producers(
    consumer: str, groups: tuple[Group, ...], attachments: Mapping[str, Attachment]
) -> list[Group]:
    """Gives the nests that run directly inside a consumer."""
    names = {name for name, attachment in attachments.items() if attachment.consumer == consumer}
    return [group for group in groups if group.stage.name in names]
