"""The rule that moves arithmetic in front of transposes and reshapes, into the kernel before them."""

from model_graph.builder import Network
from model_graph.definitions import Elementwise, Transposition
from model_graph.nodes import VIEWS, Kind, Node, Value
from model_graph.passes.sweep import Sweep
from tensor_ir.ops.contractions import Contraction

_MOST_VIEWS = 4  # that one node is moved past
_LARGEST_RESHAPED_RANK = 3  # a tensor of a higher rank may be an image with its channels last


def hoist_above_views(sweep: Sweep, node: Node) -> Value | None:
    """Applies a formula before the views of its latest operand, so that it becomes an epilogue.

    Mul(Transpose(Reshape(MatMul(x, w))), 0.5)   becomes   Transpose(Reshape(Mul(MatMul(x, w), 0.5)))

    The other operands are read through the opposite views.
    """
    if not isinstance(node.definition, Elementwise) or node.output.is_constant:
        return None
    if any(_is_better_left_for(reader, node.output) for reader in sweep.readers(node.output)):
        return None
    net, (formula, arguments) = sweep.network, node.definition
    latest = max(arguments, key=lambda x: -1 if x.is_constant else sweep.position(_viewed(x)[-1]))
    *views, source = _viewed(latest)
    if latest.shape != node.output.shape or not _is_worth_passing(views, source):
        return None
    for view in views:
        undone = [_undone(net, view, argument) for argument in arguments]
        if None in undone:
            return None
        arguments = list(filter(None, undone))
    result = net.map(formula, *arguments, dtype=node.output.dtype)
    for view in reversed(views):
        if isinstance(view.definition, Transposition):
            result = net.transpose(result, view.definition.order)
        else:
            result = net.reshape(result, view.shape)
    return result


def _is_better_left_for(reader: Node, value: Value) -> bool:
    """Says whether a reader is faster if the formula that makes this value stays next to it.

    A reduction computes the formula on the way. And where the formula stores a transposed right
    factor, such as attention's keys, the product finds whole vectors of it.
    """
    if isinstance(reader.definition, Contraction) and reader.operands[-1] is value:
        assert value.producer
        views = (view.definition for x in value.producer.operands for view in _viewed(x))
        return any(
            isinstance(v, Transposition) and v.order[-1:] != sorted(v.order)[-1:] for v in views
        )
    return reader.kind is Kind.REDUCE


def _viewed(value: Value) -> list[Value]:
    """Lists a value, then what it is a transpose or a reshape of, and so on."""
    chain = [value]
    while len(chain) <= _MOST_VIEWS and (node := chain[-1].producer):
        if node.kind is not Kind.RESHAPE and not isinstance(node.definition, Transposition):
            break
        if node.operands[0].dtype != value.dtype:
            break
        chain.append(node.operands[0])
    return chain


def _is_worth_passing(views: list[Value], source: Value) -> bool:
    """Says whether only these views keep a formula out of the kernel that computes their source."""
    if not source.producer or source.producer.kind in (*VIEWS, Kind.OPAQUE) or source.is_constant:
        return False
    # Grouping sees by itself through the reshapes that only add or drop dimensions of size 1.
    return any(
        view.definition or [n for n in view.shape if n != 1] != [n for n in source.shape if n != 1]
        for view in views
    )


def _undone(net: Network, view: Value, x: Value) -> Value | None:
    """Gives what lines up with a view's source as `x` does with the view, if that needs no copy."""
    source, rank = view.source, len(view.shape)
    if not x.shape:
        return x
    if x.size == 1:
        return net.reshape(x, ())
    is_same_view = len(_viewed(x)) > 1 and (x.definition, x.shape) == (view.definition, view.shape)
    if is_same_view and x.source.shape == source.shape:
        return x.source
    if isinstance(view.definition, Transposition):
        if len(x.shape) < rank:
            if not x.is_constant:
                return None
            x = net.reshape(x, (1,) * (rank - len(x.shape)) + x.shape)
        return net.transpose(x, view.definition.inverse)
    if x.shape == view.shape[-len(x.shape) :] == source.shape[-len(x.shape) :]:
        return x  # it runs along the last dimensions, which the reshape leaves alone
    is_in_order = rank <= _LARGEST_RESHAPED_RANK and not (
        x.producer and x.producer.kind is Kind.VIEW
    )
    return net.reshape(x, source.shape) if x.shape == view.shape and is_in_order else None
