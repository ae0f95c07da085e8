"""Checks one node against its operator's schema, and works out the types and shapes of its outputs.

ONNX's own inference does most of this. It is native code that trusts its input, so it never sees a
subgraph, or a size that it would allocate or loop over.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import onnx
from onnx import helper, numpy_helper, shape_inference

from model_graph.nodes import UnsupportedError
from model_graph.onnx import limits, windows
from model_graph.onnx.attributes import Attributes
from model_graph.onnx.equations import parse_equation
from model_graph.onnx.expansions import opset_for
from model_graph.onnx.failures import MalformedError, first_line
from model_graph.onnx.ranged import SHAPE_RULES, RangedNode
from model_graph.onnx.tensors import Tensor, symbol
from tensor_ir.errors import VariableSizeError
from tilewright_runtime.sizes import Size
from tilewright_runtime.sizing import Condition

Shape: TypeAlias = tuple[int, ...]
# A node's inputs or outputs. None stands for one that is left out or unknown.
Tensors: TypeAlias = Sequence[Tensor | None]

_LONGEST_LIST = 2 * limits.RANK  # of sizes, axes, pads or scales; pads have two for each dimension

# ONNX has no rule for these operators, whose output has the type and shape of their first input.
_LIKE_THEIR_INPUT = ("GroupNormalization", "MeanVarianceNormalization")
# Operators whose shape is worked out here, from the attributes and the shapes of the given inputs.
_OWN_RULES: dict[str, Callable[[Attributes, list[Shape]], Shape]] = {
    **dict.fromkeys(
        ("AveragePool", "LpPool", "MaxPool"), lambda a, shapes: windows.of_pool(a, shapes[0]).shape
    ),
    **dict.fromkeys(
        ("Conv", "ConvInteger"), lambda a, shapes: windows.of_convolution(a, *shapes[:2]).shape
    ),
    "ConvTranspose": lambda a, shapes: windows.of_transposed_convolution(a, *shapes[:2]).shape,
    "Einsum": lambda a, shapes: parse_equation(a.get("equation"), shapes).shape,
}


class Inferred(NamedTuple):
    """The outputs that inference found for one node."""

    outputs: Tensors
    problem: str | None = None  # why the node can have no program


class Inference:
    """Infers the nodes of one model. It caches its results, since each layer repeats the same nodes."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._cache: dict[Hashable, Inferred] = {}
        self.conditions: list[Condition] = []  # on the run-time sizes, under which its shapes hold

    def infer(self, node: Any, inputs: Tensors) -> Inferred:
        """Gives a node's outputs or, if it is malformed or unsupported, unknown ones and why."""
        key = (form_of(node), tuple(_input_key(x) if x else None for x in inputs))
        if key not in self._cache:
            try:
                self._cache[key] = Inferred(self._outputs(node, inputs))
            except (UnsupportedError, VariableSizeError) as error:
                self._cache[key] = Inferred([None] * len(node.output), str(error))
        return self._cache[key]

    def _outputs(self, node: Any, inputs: Tensors) -> Tensors:
        """Infers types with ONNX, and shapes too unless the operator has a rule of our own."""
        if (schema := _schema(node.op_type, opset_for(node.op_type, self._opset))) is None:
            raise UnsupportedError("there is no program for it")
        _check_attributes(node)
        if node.op_type in _LIKE_THEIR_INPUT and inputs and inputs[0]:
            return [Tensor(inputs[0].type, inputs[0].shape) for _ in node.output]
        if node.op_type in SHAPE_RULES and any(x.is_ranged for x in inputs if x):
            return self._ranged_outputs(schema, node, inputs)
        if (rule := _OWN_RULES.get(node.op_type)) is None:
            return self._ask_onnx(schema, node, _without_long_lists(schema, inputs))
        outputs = self._ask_onnx(schema, node, [_without_shape(x) if x else None for x in inputs])
        given = [x for x in inputs if x]
        shapes = [x.shape for x in given if x.shape is not None]
        shape = rule(Attributes(node), shapes) if len(shapes) == len(given) else None
        return [Tensor.of_sizes(y.element_type, shape) if y else None for y in outputs]

    def _ranged_outputs(self, schema: Any, node: Any, inputs: Tensors) -> Tensors:
        """Infers an operator that computes with a run-time size. ONNX gives only its types."""
        outputs = self._ask_onnx(schema, node, [_without_shape(x) if x else None for x in inputs])
        if any(x.shape is None for x in inputs if x):
            return outputs
        try:
            shapes = SHAPE_RULES[node.op_type](RangedNode(node, inputs, self.conditions.append))
            return [
                y and Tensor.of_sizes(y.element_type, s)
                for y, s in zip(outputs, shapes, strict=True)
            ]
        except VariableSizeError:
            raise
        except (ArithmeticError, IndexError, TypeError, ValueError):
            raise MalformedError("its attributes and inputs do not fit each other") from None

    def _ask_onnx(self, schema: Any, node: Any, inputs: Tensors) -> Tensors:
        """Runs ONNX's check and inference on one node, and raises UnsupportedError if they fail."""
        plain = with_plain_names(node)
        named = {name: x for name, x in zip(plain.input, inputs, strict=True) if x}
        types = {name: x.type for name, x in named.items()}
        data = {
            name: numpy_helper.from_array(x.elements, name)
            for name, x in named.items()
            if _may_set_a_shape(x)
        }
        sizes = {symbol(n): n for x in named.values() for n in x.shape or () if isinstance(n, Size)}
        opsets = [helper.make_opsetid("", max(self._opset, schema.since_version))]
        try:
            found = shape_inference.infer_node_outputs(schema, plain, types, data, None, opsets)
        except Exception as error:  # each kind of C++ exception arrives as another class
            if schema.since_version > self._opset:
                raise UnsupportedError(f"its form in opset {self._opset} has no program") from None
            raise MalformedError(first_line(error)) from None
        return [
            Tensor.of_type(found[name], sizes) if name in found and found[name].ByteSize() else None
            for name in plain.output
        ]


def form_of(node: Any) -> Hashable:
    """Gives a key that is equal for nodes which differ only in their names and inputs."""
    attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
    return node.op_type, attributes, tuple(map(bool, node.output))


def with_plain_names(node: Any) -> Any:
    """Copies a standard node, and names its inputs and outputs by their positions."""
    plain = helper.make_node(
        node.op_type,
        [f"input{number}" if name else "" for number, name in enumerate(node.input)],
        [f"output{number}" if name else "" for number, name in enumerate(node.output)],
    )
    # Opset 1 had `consumed_inputs` as a hint about memory.
    plain.attribute.extend(a for a in node.attribute if a.name != "consumed_inputs")
    return plain


def _schema(operator: str, opset: int) -> Any:
    """Finds an operator's schema at this opset or, if that has no inference, the first later one
    that has.

    The later schema accepts the node only if its inputs and attributes have kept their form. This
    also finds operators that ONNX Runtime wrote before they were standard, such as layer norm.
    """
    versions = _schemas().get(operator, [])
    current = sum(schema.since_version <= opset for schema in versions) - 1
    later = versions[max(current, 0) :]
    inferring = (schema for schema in later if schema.has_type_and_shape_inference_function)
    return next(inferring, later[0] if later else None)


@functools.cache
def _schemas() -> dict[str, list[Any]]:
    """Gives the versions of each standard operator, oldest first."""
    found: dict[str, list[Any]] = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        if not schema.domain:
            found.setdefault(schema.name, []).append(schema)
    return found


def _check_attributes(node: Any) -> None:
    """Refuses a node whose attributes are not safe to hand to ONNX's inference."""
    for attribute in node.attribute:
        if attribute.ref_attr_name:
            raise MalformedError("it refers to an attribute of a function outside any function")
        if attribute.name == "num_outputs" and attribute.i != len(node.output):
            raise MalformedError("its num_outputs is not the number of its outputs")


def _may_set_a_shape(tensor: Tensor) -> bool:
    """Says whether inference may need a tensor's elements. It never needs those of weights."""
    elements = tensor.elements
    return elements is not None and (elements.dtype.kind == "i" or elements.size <= _LONGEST_LIST)


def _input_key(tensor: Tensor) -> bytes:
    """Gives a key for all that inference may look at in an input."""
    return tensor.key if _may_set_a_shape(tensor) or tensor.sizes is not None else tensor.type_key


def _without_shape(tensor: Tensor) -> Tensor:
    return Tensor.of_sizes(tensor.element_type, None)


def _without_long_lists(schema: Any, inputs: Tensors) -> Tensors:
    """Hides the length of any list of sizes that is too long to be one.

    Given a `shape` of a billion unknown numbers, ONNX would build a billion unknown dimensions.
    """
    hidden = list(inputs)
    for position, (formal, x) in enumerate(zip(schema.inputs, inputs, strict=False)):
        if x and x.elements is None and formal.types == {"tensor(int64)"}:
            sizes = x.type.tensor_type.shape.dim
            if len(sizes) == 1 and sizes[0].dim_value > _LONGEST_LIST:
                hidden[position] = _without_shape(x)
    return hidden
