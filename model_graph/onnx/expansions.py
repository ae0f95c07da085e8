"""Replaces each QLinear operator by what it stands for: the plain operator between quantized tensors.

    y = QLinearAdd(a, sa, za, b, sb, zb, sy, zy)
    becomes   y = Quantize(Add(Dequantize(a, sa, za), Dequantize(b, sb, zb)), sy, zy)

So a file in that format is read like one in the QDQ format, and gets the same integer kernels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from onnx import helper

from model_graph.onnx.graphs import CONTRIBUTED, all_nodes, is_standard, subgraphs

QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
# A later opset's quantizers take all that an earlier one's do, and expansions need their axis.
QUANTIZER_OPSET = 21
_ONE_AXIS_SOFTMAX_OPSET = 13


class _Form(NamedTuple):
    """A form says where a QLinear operator's inputs lie. A scale and a zero point follow each operand."""

    operator: str
    operands: Sequence[int]
    output_scale: int
    axes: Sequence[int] = (1, 1)  # along which each operand's scales may lie
    bias: int | None = None  # it is of int32, at the product of the operands' scales
    plain: Sequence[int] = ()  # the inputs that come first, and are not quantized


_STANDARD = {
    "QLinearConv": _Form("Conv", (0, 3), 6, (1, 0), bias=8),
    "QLinearMatMul": _Form("MatMul", (0, 3), 6, (-2, -1)),
}
_CONTRIBUTED = {
    **{f"QLinear{name}": _Form(name, (0, 3), 6) for name in ("Add", "Mul")},
    **{
        f"QLinear{name}": _Form(name, (0,), 3)
        for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
    "QLinearWhere": _Form("Where", (1, 4), 7, plain=(0,)),
    "QLinearConcat": _Form("Concat", (), 0),
    "QGemm": _Form("Gemm", (0, 3), 7, bias=6),
}


def opset_for(operator: str, opset: int) -> int:
    """Gives the opset in which a standard operator of a model is read."""
    return max(opset, QUANTIZER_OPSET) if operator in QUANTIZERS else opset


def expand_quantized_operators(model: Any) -> None:
    """Replaces the operators in place. One in a form that has no expansion stays, and is refused later."""
    opset = max(
        (each.version for each in model.opset_import if is_standard(each.domain)), default=1
    )
    graphs = [model.graph, *(g for node in all_nodes(model.graph.node) for g in subgraphs(node))]
    for graph in reversed(graphs):
        expansions = [_expansion(node, opset) for node in graph.node]
        if any(expansions):
            pairs = zip(graph.node, expansions, strict=True)
            nodes = [new for node, expansion in pairs for new in expansion or [node]]
            graph.ClearField("node")
            graph.node.extend(nodes)


def _expansion(node: Any, opset: int) -> list[Any] | None:
    """Gives the nodes that take a node's place, or None if it stays."""
    if node.domain == CONTRIBUTED and node.op_type in QUANTIZERS:
        node.domain = ""
    forms = (
        _STANDARD
        if is_standard(node.domain)
        else _CONTRIBUTED
        if node.domain == CONTRIBUTED
        else {}
    )
    if (form := forms.get(node.op_type)) is None or len(node.output) != 1:
        return None
    attributes = {attribute.name: attribute for attribute in node.attribute}
    layout, own_opset = (attributes.pop(name, None) for name in ("channels_last", "opset"))
    is_along_one_axis = {
        n >= _ONE_AXIS_SOFTMAX_OPSET for n in (opset, own_opset.i if own_opset else opset)
    }
    if (layout and layout.i) or len(is_along_one_axis) > 1:
        return None
    if form.operator == "Concat":
        form = form._replace(operands=range(2, len(node.input), 3), axes=[1] * len(node.input))
    elif form.operator == "Gemm":
        is_turned = "transB" in attributes and attributes["transB"].i
        form = form._replace(axes=(0, 0 if is_turned else 1))
        attributes["beta"] = helper.make_attribute(
            "beta", attributes["alpha"].f if "alpha" in attributes else 1.0
        )
    return _nodes(node, form, list(attributes.values()))


def _nodes(node: Any, form: _Form, attributes: Sequence[Any]) -> list[Any] | None:
    nodes, (result,) = list[Any](), node.output

    def inputs(first: int, count: int) -> list[str]:
        return [*node.input[first : first + count], *[""] * count][:count]

    def add(operator: str, given: Sequence[str], **own: int) -> str:
        made = f"{result}/{operator}{len(nodes)}"
        nodes.append(helper.make_node(operator, given, [made], node.name or result, **own))
        return made

    given = [name for position in form.plain for name in inputs(position, 1)]
    for position, axis in zip(form.operands, form.axes, strict=False):
        given.append(add("DequantizeLinear", inputs(position, 3), axis=axis))
    if form.bias and (bias := inputs(form.bias, 1)[0]):
        scale = add("Mul", [inputs(position, 2)[1] for position in form.operands])
        given.append(add("DequantizeLinear", [bias, scale], axis=-1))
    real = add(form.operator, given)
    nodes[-1].attribute.extend(attributes)
    scale, zero = inputs(form.output_scale, 2)
    if scale and not zero:  # only the zero point would tell the output's dtype
        return None
    if scale:
        add("QuantizeLinear", [real, scale, zero])
    nodes[-1].output[0] = result
    return nodes
