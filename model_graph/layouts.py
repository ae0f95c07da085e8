"""Chooses whether the images between neighbouring kernels have their channels first or last.

No kernel is added to convert. Where two layouts meet, the kernel there reads one and writes the other.
Tuning may go on to put channels that are last into blocks; see `blocking`.
"""

from collections.abc import Container, Iterable, Sequence

from model_graph.definitions import Convolution, Transposition
from model_graph.grouping import Group
from model_graph.model import ModelGraph
from model_graph.nodes import Kind, Node, Value, unaliased
from tensor_ir.ops.operands import channels_first
from tilewright_runtime.sizes import most

_FEWEST_LAST_CHANNELS = 8  # fewer would leave most of a vector empty
_LEAST_IMAGE_RANK = 3  # a batch, channels, and at least one dimension to slide along


def usual_channels_last(graph: ModelGraph, groups: Sequence[Group]) -> set[Value]:
    """Gives the images of a whole model that have their channels last: all that have enough of them.

    The rule needs no timing, so every compile of a model asks for the same workloads.
    """
    images = _free_images(groups, graph.network.nodes, graph.outputs.values())
    return {image for image in images if most(image.shape[1]) >= _FEWEST_LAST_CHANNELS}


def _free_images(
    groups: Sequence[Group], nodes: Iterable[Node], outputs: Iterable[Value]
) -> list[Value]:
    """Gives the images of a whole model whose layout is ours to choose.

    An image is what a convolution makes, or what is computed from one by a window or element by element.
    The model's outputs and whatever is reshaped must keep their elements in the usual order.
    """
    reshaped = (
        n.operands[0] for n in nodes if n.kind is Kind.RESHAPE and unaliased(n.output) is n.output
    )
    fixed = set(map(unaliased, (*outputs, *reshaped)))
    images: dict[Value, None] = {}
    for group in groups:
        head = group.nodes[0]
        operands = (x for node in group.nodes for x in node.operands)
        read_sizes = {x.shape[2:] for x in operands if _shows(x, images)}
        # A window over anything else may be a concatenation of tokens, which have no channels.
        reads_image = any(
            _shows(x, images) or _is_turned_image(unaliased(x)) for x in head.operands
        )
        makes_images = isinstance(head.definition, Convolution) or (
            head.kind in (Kind.WINDOW, Kind.VIEW) and reads_image
        )
        for node in group.nodes:
            value = node.output
            if isinstance(node.definition, Transposition):
                makes_images, read_sizes = _is_turned_image(value), set()
            if _has_pixels(value) and (makes_images or value.shape[2:] in read_sizes):
                images[value] = None
    return [value for value in images if value not in fixed]


def _shows(value: Value, images: Container[Value]) -> bool:
    """Says whether a value is an image, or a view of one that keeps each dimension in its place."""
    while (value := unaliased(value)) not in images:
        node = value.producer
        is_view = node and node.kind is Kind.VIEW and node.is_unstored
        if not is_view or isinstance(value.definition, Transposition):
            return False
        if len(value.source.shape) != len(value.shape):
            return False
        value = value.source
    return True


def _has_pixels(value: Value) -> bool:
    """Says whether a value has several places for each channel, so that its layout matters."""
    return len(value.shape) >= _LEAST_IMAGE_RANK and value.size != value.shape[0] * value.shape[1]


def _is_turned_image(value: Value) -> bool:
    """Says whether a value is a transpose that brings the last dimension to the channels' place."""
    rank = len(value.shape)
    return rank > _LEAST_IMAGE_RANK and value.definition == Transposition(
        channels_first(range(rank))
    )
