"""Chooses whether the images between neighbouring kernels have their channels first or last.

No kernel is added to convert. Where two layouts meet, the kernel there reads one and writes the other.
A whole model follows the rule of `usual_channels_last`. The PyTorch backend, whose kernels have
PyTorch's own operators between them, times both layouts with `choose_channels_last`.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from model_graph.grouping import Group
from model_graph.model import ModelGraph
from model_graph.nodes import Kind, Node, Value
from model_graph.writing import write_group
from tensor_ir.plan.planner import graph_for
from tensor_ir.workload import Workload

# A tuned kernel's time counts for this much, so that noise does not move a model away from the layout
# that it was tuned in.
TUNED_CREDIT = 0.9
# The kernels that are timed for each size. Others rarely change the answer, and each costs two lookups.
_TIMED_KERNELS = 3
_FLOPS_PER_BYTE = 10  # what moving a byte counts for, when the heaviest kernels are chosen
_FEWEST_LAST_CHANNELS = 8  # fewer would leave most of a vector empty
_LEAST_IMAGE_RANK = 3  # a batch, channels, and at least one dimension to slide along


@dataclass
class Change:
    """A change is a workload before and after some images get their channels last."""

    before: Workload
    after: Workload
    count: int  # of the groups that have this workload

    def weight(self) -> float:
        """Estimates how much of the model's time these groups take, in operations."""
        workload = self.before
        moved_bytes = sum(tensor.size_bytes for tensor in workload.inputs + workload.outputs)
        return self.count * (graph_for(workload.program, ()).flops + _FLOPS_PER_BYTE * moved_bytes)


def choose_channels_last(
    groups: Sequence[Group], images: Iterable[Value], gain_s: Callable[[list[Change]], float]
) -> set[Value]:
    """Gives those of the `images` that are to have their channels last.

    All images of one height and width get one layout: the one in which their heaviest kernels run faster.
    `gain_s` says how much time some changes save together.
    """
    by_size: dict[tuple[int, ...], set[Value]] = defaultdict(set)
    for value in images:
        by_size[value.shape[2:]].add(value)
    chosen: set[Value] = set()
    for alike in by_size.values():
        changes = _changes(groups, chosen, chosen | alike)
        if gain_s(heapq.nlargest(_TIMED_KERNELS, changes, key=Change.weight)) > 0:
            chosen |= alike
    return chosen


def usual_channels_last(graph: ModelGraph, groups: Sequence[Group]) -> set[Value]:
    """Gives the images of a whole model that have their channels last: all that have enough of them.

    The rule needs no timing, so every compile of a model asks for the same workloads.
    """
    images = _free_images(groups, graph.network.nodes, graph.outputs.values())
    return {image for image in images if image.shape[1] >= _FEWEST_LAST_CHANNELS}


def _free_images(
    groups: Sequence[Group], nodes: Iterable[Node], outputs: Iterable[Value]
) -> list[Value]:
    """Gives the images of a whole model whose layout is ours to choose.

    An image is what a convolution makes, or what is computed from one by a window or element by element.
    The model's outputs and whatever is reshaped must keep their elements in the usual order.
    """
    reshaped = (
        n.operands[0] for n in nodes if n.kind is Kind.RESHAPE and _unaliased(n.output) is n.output
    )
    fixed = set(map(_unaliased, (*outputs, *reshaped)))
    images: dict[Value, None] = {}
    for group in groups:
        head = group.nodes[0]
        operands = (_unaliased(x) for node in group.nodes for x in node.operands)
        read_sizes = {x.shape[2:] for x in operands if x in images}
        # A window over anything else may be a concatenation of tokens, which have no channels.
        reads_image = any(_unaliased(x) in images for x in head.operands)
        makes_images = slides(head) and (head.kind is Kind.PRODUCT or reads_image)
        for node in group.nodes:
            value = node.output
            if has_pixels(value) and (makes_images or value.shape[2:] in read_sizes):
                images[value] = None
    return [value for value in images if value not in fixed]


def _unaliased(value: Value) -> Value:
    """Looks through reshapes that change nothing, as an Identity or a Pad of no width leaves."""
    while (
        (node := value.producer)
        and node.kind is Kind.RESHAPE
        and node.operands[0].shape == value.shape
    ):
        value = node.operands[0]
    return value


def has_pixels(value: Value) -> bool:
    """Says whether a value has several places for each channel, so that its layout matters."""
    return len(value.shape) >= _LEAST_IMAGE_RANK and value.size > value.shape[0] * value.shape[1]


def slides(node: Node) -> bool:
    """Says whether a node is a window, or a product whose constant operand looks like filters."""
    weights = node.operands[-1]
    has_filters = weights.is_constant and len(weights.shape) == len(node.output.shape)
    return node.kind is Kind.WINDOW or (node.kind is Kind.PRODUCT and has_filters)


def _changes(groups: Sequence[Group], chosen: set[Value], proposed: set[Value]) -> list[Change]:
    """Gives the distinct workloads that differ between two choices of images with channels last."""
    changes: dict[str, Change] = {}
    for group in groups:
        before, after = (write_group(group, "layer", last).workload for last in (chosen, proposed))
        if before.key != after.key:
            earlier = changes[before.key].count if before.key in changes else 0
            changes[before.key] = Change(before, after, earlier + 1)
    return list(changes.values())
