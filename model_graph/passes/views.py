"""The rules that reorder transposes, slices and reshapes, so that fewer of them need a copy.

A reshape is the same memory as its operand. So a view that is reshaped must be stored first, and an
image that is reshaped cannot have its channels last.
"""

import math
from collections.abc import Sequence

from model_graph.definitions import Transposition
from model_graph.nodes import Kind, Node, Value
from model_graph.passes.sweep import Sweep
from tensor_ir.ops.operands import channels_last
from tilewright_runtime.sizes import most


def compose_transposes(sweep: Sweep, node: Node) -> Value | None:
    """Makes two transposes in a row one, or none if they cancel.

    Transpose(Transpose(x, [1,0,2]), [0,2,1])   becomes   Transpose(x, [1,2,0])
    """
    if not isinstance(node.definition, Transposition):
        return None
    x, order = node.operands[0], node.definition.order
    if isinstance(x.definition, Transposition):
        first = x.definition.order
        x, order = x.source, [first[dimension] for dimension in order]
    if list(order) == sorted(order):
        return sweep.network.reshape(x, x.shape)
    return None if x is node.operands[0] else sweep.network.transpose(x, order)


def split_view(sweep: Sweep, node: Node) -> Value | None:
    """Splits the dimensions of a view without storing it.

    Reshape(Transpose(x[n,hw,c]), [n,c,h,w])   becomes   Transpose(Reshape(x, [n,h,w,c]))

    The split of any other view, such as a slice, becomes a view itself.
    """
    if node.kind is not Kind.RESHAPE:
        return None
    net, view, shape = sweep.network, node.operands[0], node.output.shape
    if not view.producer or view.producer.kind is not Kind.VIEW:
        return None
    if (parts := _parts(view.shape, shape)) is None:
        return None
    if not isinstance(view.definition, Transposition) or _is_view(view.source):
        return net.reshape(view, shape, Kind.VIEW)
    stored = [part for dimension in view.definition.inverse for part in parts[dimension]]
    x = view.source
    if x.shape != (split := tuple(shape[part] for part in stored)):
        x = net.reshape(x, split)
    return net.transpose(x, Transposition(stored).inverse)


def transpose_before_flattening(sweep: Sweep, node: Node) -> Value | None:
    """Turns an image into tokens by a transpose that the image's own kernel can do.

    Transpose(Reshape(x[n,c,h,w], [n,c,hw]))   becomes   Reshape(Transpose(x), [n,hw,c])
    """
    if node.definition != Transposition([0, 2, 1]):
        return None
    flat = node.operands[0]
    if not flat.producer or flat.producer.kind is not Kind.RESHAPE or not sweep.is_private(flat):
        return None
    image, net = flat.source, sweep.network
    if len(image.shape) <= len(flat.shape) or image.shape[:2] != flat.shape[:2]:
        return None
    if not image.producer or image.producer.kind is Kind.RESHAPE or image.is_constant:
        return None
    turned = net.transpose(image, channels_last(range(len(image.shape))))
    return net.reshape(turned, node.output.shape)


def _is_view(value: Value) -> bool:
    return value.producer is not None and value.producer.kind is Kind.VIEW


def _parts(old: Sequence[int], new: Sequence[int]) -> list[range] | None:
    """Gives the new dimensions that each old one is split into, or None if any are merged."""
    parts, start = [], 0
    for size in old:
        end = start + 1 if start < len(new) and most(new[start]) <= most(size) else start
        while end < len(new) and most(math.prod(new[start:end])) < most(size):
            end += 1
        if math.prod(new[start:end]) != size:
            return None
        parts.append(range(start, end))
        start = end
    # Any new dimensions that are left have the size 1.
    return [*parts[:-1], range(parts[-1].start, len(new))] if parts else None
