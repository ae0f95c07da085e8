"""The rule that makes the attention which exporters write as cheap as the attention operator."""

from model_graph.definitions import Elementwise, Softmax
from model_graph.nodes import Node, Value
from model_graph.passes.sweep import Sweep
from tensor_ir.expression import Expr, Read, call
from tensor_ir.ops.contractions import Contraction
from tensor_ir.ops.formulas import select
from tensor_ir.ops.integers import differs, truth

_ELEMENT: Expr = Read("x", ())
_IS_NAN = call("int8", truth(differs(_ELEMENT, _ELEMENT)))
_GUARD_READERS = 2  # of the softmax: the test, and the choice


def fold_softmax_guard(sweep: Sweep, node: Node) -> Value | None:
    """Takes the guard that exporters put after a softmax, for wholly masked rows, into the exponential.

    MatMul(Where(IsNaN(p), 0, p), v)   becomes   MatMul(e, v) / max(sum(e), tiny)

    Here p is Softmax(s), and e is `exp(s - max(s))` with 0 for NaN. So the division is made once for
    each result, and the weights need no second pass.
    """
    if not _is_product_of_rows(node) or not sweep.is_private(node.operands[0]):
        return None
    assert isinstance(node.definition, Contraction)
    (terms, result, _), (factor, values) = node.definition, node.operands
    weights = _guarded(sweep, factor)
    if not weights or not isinstance(weights.definition, Softmax) or weights.is_constant:
        return None
    scores, dimensions = weights.definition
    # A model with narrower floats rounds its weights, and their sums could overflow.
    if dimensions != [len(scores.shape) - 1] or weights.dtype not in ("float32", "float64"):
        return None
    net = sweep.network

    def product(exponentials: Value) -> Value:
        net.origin = node.origin
        return net.einsum(terms, result, exponentials, values)

    assert weights.producer
    net.origin = weights.producer.origin
    return net.weigh_quietly(scores, product)


def _is_product_of_rows(node: Node) -> bool:
    """Says whether a node is a product whose rows are those of its first factor, as in `matmul`."""
    if not isinstance(node.definition, Contraction) or len(node.operands) != 2:
        return False
    rows, result = list(node.definition.terms[0]), list(node.definition.result)
    return bool(rows) and node.definition.summed == rows[-1:] and rows[:-1] == result[:-1]


def _guarded(sweep: Sweep, value: Value) -> Value | None:
    """Gives p if a value is `Where(IsNaN(p), 0, p)`, and nothing else reads p."""
    if not isinstance(value.definition, Elementwise) or value.definition.formula is not select:
        return None
    test, zero, p = value.definition.arguments
    if not isinstance(test.definition, Elementwise) or list(test.definition.arguments) != [p]:
        return None
    is_guard = test.definition.formula(_ELEMENT) == _IS_NAN and zero.literal == 0
    is_private = sweep.is_private(test) and sweep.is_private(p, _GUARD_READERS)
    return p if is_guard and is_private and value.shape == p.shape else None
