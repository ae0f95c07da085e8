"""The rule that folds a batch norm into the weights of the convolution before it."""

import operator
from functools import partial

from model_graph.builder import Network
from model_graph.definitions import BatchNorm, Convolution, Elementwise, Transposition
from model_graph.derivations import channel_factor, channel_offset, derived, scaled_filters
from model_graph.model import stored_value
from model_graph.nodes import Node, Value
from model_graph.passes.sweep import Sweep

_DTYPE = "float32"  # narrower weights would be rounded noticeably a second time


def fold_batch_norm(sweep: Sweep, node: Node) -> Value | None:
    """Makes a batch norm a part of the convolution before it, if nothing else reads that.

        BatchNorm(Conv(x, w) + b)   becomes   Conv(x, w * factor) + (b * factor + offset)

    That is the form in which exporters write it, so its layer is the same workload from any source.
    """
    if not isinstance(norm := node.definition, BatchNorm):
        return None
    net, x = sweep.network, norm.x
    scale, shift, mean, variance = norm.terms
    if x.dtype != _DTYPE or not all(map(_is_stored, norm.terms)):
        return None
    channels = mean.size
    factor = derived([channels], partial(channel_factor, norm.epsilon), scale, variance)
    product, bias = _without_bias(sweep, x, channels)
    if not (sweep.is_private(product) and (scaled := _scaled_convolution(net, product, factor))):
        return None
    net.origin = node.origin
    offset = derived([channels], channel_offset, factor, shift, mean, *filter(None, [bias]))
    return net.scale_and_shift(scaled, None, net.along_channels(offset, x))


def _without_bias(sweep: Sweep, x: Value, channels: int) -> tuple[Value, Value | None]:
    """Splits a value that only the norm reads into the rest, and a constant added to each channel."""
    match x.definition:
        case Elementwise(operator.add, [rest, bias]) if sweep.is_private(x):
            if _is_stored(bias) and bias.shape == (channels, *[1] * (len(x.shape) - 2)):
                return (rest, bias) if rest.shape == x.shape else (x, None)
    return x, None


def _scaled_convolution(net: Network, product: Value, factor: Value) -> Value | None:
    """Adds a convolution like this one with each filter times its factor, if its weights are stored."""
    if not isinstance(how := product.definition, Convolution) or how.is_transposed:
        return None
    assert product.producer
    image, weights = product.producer.operands
    turn = weights.definition if isinstance(weights.definition, Transposition) else None
    stored = weights.source if turn else weights
    if not _is_stored(stored):
        return None
    net.origin = product.producer.origin
    scaling = partial(scaled_filters, turn.order[0] if turn else 0)
    scaled = derived(stored.shape, scaling, stored, factor)
    filters = net.transpose(scaled, turn.order) if turn else scaled
    return net.convolve(image, filters, how.sides, how.groups, product.shape)


def _is_stored(value: Value) -> bool:
    """Says whether a value is a float32 constant that no node computes, or a reshape of one."""
    return value.is_constant and value.dtype == _DTYPE and stored_value(value).producer is None
