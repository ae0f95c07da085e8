"""The rule that folds a pad into the convolution that reads it."""

from model_graph.definitions import Convolution, Padding
from model_graph.nodes import Node, Value, unaliased
from model_graph.passes.sweep import Sweep


def fold_pad(sweep: Sweep, node: Node) -> Value | None:
    """Makes zeros around an image the padding of its convolution. A pad of no width is passed over.

    Conv(Pad(x, 1), pads=0)   becomes   Conv(x, pads=1)
    """
    if not isinstance(node.definition, Convolution) or node.definition.is_transposed:
        return None
    if node.output.dtype == "int32":  # its padding is a zero point
        return None
    (image, weights), (sides, groups, _) = node.operands, node.definition
    if not isinstance((padded := unaliased(image)).definition, Padding):
        if padded is image:
            return None
        return sweep.network.convolve(padded, weights, sides, groups, node.output.shape)
    x, (before, fill) = padded.source, padded.definition
    after = [new - old - n for new, old, n in zip(padded.shape, x.shape, before, strict=True)]
    if fill != 0 or min(*before, *after) < 0 or padded.shape[:2] != x.shape[:2]:
        return None
    sides = [
        side._replace(before=side.before + first, after=side.after + last)
        for side, first, last in zip(sides, before[2:], after[2:], strict=True)
    ]
    return sweep.network.convolve(x, weights, sides, groups, node.output.shape)
