"""Which nests share a kernel, and so pass their results through shared memory."""

import random
from collections.abc import Mapping

from search_space.fusion import possible_consumers
from search_space.gpu.draft import Attachment
from tensor_ir.graph import Graph
from tensor_ir.plan.fusion import Group
from tensor_ir.schedule import PlaceKind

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
            attachments[producer.stage.name] = Attachment(consumer, kind, is_late)
    return attachments


def whole_axes(
    consumer: Group, groups: tuple[Group, ...], attachments: Mapping[str, Attachment]
) -> set[str]:
    """Gives the axes that one block must cover whole, or every block would repeat a costly producer."""
    costly = {
        group.write.tensor
        for group in groups
        if (attachment := attachments.get(group.stage.name))
        and attachment.consumer == consumer.stage.name
        and (group.stage.reducer or group.stage.dependences)
    }
    reads = [read for read in consumer.reads if read.tensor in costly]
    return {
        a.name for a in consumer.stage.axes if any(a.name not in read.variables() for read in reads)
    }
