"""Translates all nodes of an ONNX model that are not constant into the operator graph.

A node that has no program becomes an opaque node there, and its reason is kept.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from onnx import numpy_helper

from model_graph.arithmetic import EXACT_WHOLE_NUMBERS, kernel_dtype
from model_graph.builder import Network
from model_graph.nodes import VIEWS, Node, UnsupportedError, Value
from model_graph.onnx.attributes import Attributes
from model_graph.onnx.calls import Call
from model_graph.onnx.graphs import is_standard, read_names
from model_graph.onnx.operators import has_translation, translate
from model_graph.onnx.quantized import constant_form
from model_graph.onnx.shapes import Shapes
from model_graph.onnx.tensors import is_external
from model_graph.origins import Origin, label
from tensor_ir.errors import VariableSizeError

UNKNOWN_SHAPES = "its shapes are not known"

_NARROW_FLOATS = ("float16", "bfloat16")
_NUMBER_KINDS = "fiubV"  # NumPy's kinds of dtype; ml_dtypes gives bfloat16 the kind V
_WITHOUT_EMPTY_INPUTS = ("Concat", "Resize")  # to these, an empty input is one that is left out
_FEW_OUTPUTS = 8  # no standard operator has more, unless it takes any number


class Translation:
    """A translation is a model's graph as a network, with the reasons for the nodes that it lacks."""

    def __init__(self, graph: Any, shapes: Shapes, is_for_cpus: bool) -> None:
        self.network = Network(is_for_cpus)
        self.nodes = list(graph.node)
        self.values: dict[str, Value] = {}  # by the model's names
        self.reasons: dict[int, str] = {}  # why the node at this position has no program
        self._shapes, self._stored = shapes, {tensor.name: tensor for tensor in graph.initializer}
        outputs = [info.name for info in graph.output]
        self._read = {name for node in self.nodes for name in read_names(node)}.union(outputs)
        self.inputs = {
            info.name: self._input(info.name)
            for info in graph.input
            if info.name not in shapes.constants
        }
        for number, node in enumerate(self.nodes):
            if not all(map(self._is_known, filter(None, node.output))):
                self._translate(number, node)
            elif node.op_type == "DequantizeLinear" and is_standard(node.domain):
                with suppress(
                    UnsupportedError, VariableSizeError
                ):  # it then stays a constant of floats
                    self._value(node.output[0]).quantization = constant_form(self.call(number))
        self.network.origin = None
        self.outputs = {name: self._output(name) for name in outputs}
        self.network.outputs += self.outputs.values()

    def _is_known(self, name: str) -> bool:
        """Says whether a tensor is a constant, or holds only what follows from the run-time sizes."""
        return name in self._shapes.constants or self._shapes.known(name) is not None

    def _input(self, name: str) -> Value:
        """Gives an input in the model's own dtype. Nodes read a boolean one's memory as int8."""
        if self._shapes.dtype(name) != "bool":
            return self._value(name)
        given = Value(name, self._shapes.shape(name) or (), "bool")
        self.values[name] = self.network.reinterpret(given, "int8")
        return given

    def _output(self, name: str) -> Value:
        """Gives an output in the model's own dtype."""
        value = self._value(name)
        if self._shapes.dtype(name) != "bool":
            return value
        if value.is_constant and not value.producer:
            return replace(value, dtype="bool")
        return self.network.reinterpret(value, "bool")

    def _value(self, name: str) -> Value:
        """Gives the operator graph's value for a tensor of the model, and makes it on first use."""
        if name not in self.values and self._is_known(name) and name not in self._shapes.constants:
            self.values[name] = self._sizes(self._shapes.known(name), self._dtype(name))
        if name not in self.values:
            literal = _literal(self._shapes.values.get(name))
            shape, is_constant = self._shapes.shape(name) or (), name in self._shapes.constants
            self.values[name] = Value(name, shape, self._dtype(name), is_constant, literal)
        return self.values[name]

    def _sizes(self, known: Any, dtype: str) -> Value:
        """Gives the value of a small tensor that holds run-time sizes."""
        net = self.network
        parts = [net.reshape(net.size(size, dtype), [1]) for size in known.flat]
        return (
            net.reshape(net.concatenate(parts, 0), known.shape)
            if known.shape
            else net.size(known.item(), dtype)
        )

    def _dtype(self, name: str) -> str:
        return kernel_dtype(self._shapes.dtype(name))

    def _translate(self, number: int, node: Any) -> None:
        """Adds a node to the operator graph, as an opaque one if it has no program."""
        self.network.origin = Origin(number, node.name or node.output[0], node.op_type)
        kept = len(self.network.nodes)
        try:
            made = self._outputs_of(number, node)
        except (UnsupportedError, VariableSizeError) as error:
            del self.network.nodes[kept:]
            self.reasons[number] = str(error)
            self._add_opaque(node)
            return
        _widen_steps(self.network.nodes[kept:], list(made.values()))
        for name, value in made.items():
            # A node that does nothing may give its input back, which keeps its own name.
            value.name, self.values[name] = value.name or name, value

    def _add_opaque(self, node: Any) -> None:
        """Adds a node that no workload computes, so that the graph still has its dependences."""
        operands = [self._value(name) for name in read_names(node)]
        if len(node.output) > _FEW_OUTPUTS:
            # One value between them links many inputs to many outputs without a link for each pair.
            self.network.opaque(operands, between := Value("", (), "nothing"))
            operands = [between]
        for name in filter(None, node.output):
            self.network.opaque(operands, self._value(name))

    def _outputs_of(self, number: int, node: Any) -> dict[str, Value]:
        """Translates a node and gives its results by name, or raises UnsupportedError with the reason."""
        if not has_translation(node.domain, node.op_type):
            raise UnsupportedError("there is no program for it")
        values = translate(node.op_type, self.call(number))
        if self._read.intersection(filter(None, node.output[len(values) :])):
            raise UnsupportedError("its further outputs are used")
        named = {name: value for name, value in zip(node.output, values, strict=False) if name}
        for name, value in named.items():
            self._conform(value, name)
        return named

    def call(self, number: int) -> Call:
        """Collects what is known about the node at a position, or raises UnsupportedError."""
        node = self.nodes[number]
        inputs, outputs = list(node.input), [name for name in node.output if name]
        if not outputs:
            raise UnsupportedError("it has no output")
        dtypes = [self._shapes.dtype(name) for name in inputs]
        if problem := self._shapes.problems.get(number):
            raise UnsupportedError(problem)
        if node.op_type == "CastLike":  # only the type of its second input matters
            del inputs[1:]
        if node.op_type in _WITHOUT_EMPTY_INPUTS:
            inputs = [name if 0 not in (self._shapes.shape(name) or ()) else "" for name in inputs]
        needed = [self._shapes.shape(name) for name in (*inputs, outputs[0]) if name]
        if None in needed:
            raise UnsupportedError(UNKNOWN_SHAPES)
        if any(0 in (shape or ()) for shape in needed):
            raise UnsupportedError("a tensor is empty")
        return Call(
            self.network,
            self._shapes.opset,
            [self._value(name) if name else None for name in inputs],
            [self._shapes.known(name) for name in inputs],
            Attributes(node),
            [self._shapes.shape(name) or () for name in outputs],
            dtypes,
            self._shapes.dtype(outputs[0]),
            lambda position: self._elements(inputs[position]),
        )

    def _elements(self, name: str) -> Any:
        """Gives a constant's array, unless that would have to be computed or read from another file."""
        stored = self._stored.get(name)
        if name in self._shapes.values or stored is None or is_external(stored):
            return self._shapes.values.get(name)
        with suppress(ValueError, TypeError, KeyError):  # reading it as a weight reports that
            return numpy_helper.to_array(stored)
        return None

    def _conform(self, value: Value, name: str) -> None:
        """Gives a node's result the model's type, which is not always that of its widest input."""
        if value.shape != self._shapes.shape(name):
            raise UnsupportedError("its shapes do not agree")
        if (dtype := self._dtype(name)) != value.dtype:
            is_computed = value.producer is not None and value.producer.kind not in VIEWS
            if not is_computed or dtype not in ("float32", "float64", *_NARROW_FLOATS):
                raise UnsupportedError(f"it turns {value.dtype} into {dtype}")
            value.dtype = dtype


def operator_name(node: Any) -> str:
    """Names a node's operator for a message, with its domain unless that is ONNX's own."""
    return label(node.op_type if is_standard(node.domain) else f"{node.domain}.{node.op_type}")


def _literal(known: Any) -> float | None:
    """Gives the one element of a known array, if it can be written into a program as a number."""
    if known is None or known.size != 1 or known.dtype.kind not in _NUMBER_KINDS:
        return None
    is_large = known.dtype.kind in "iu" and abs(known.item()) > EXACT_WHOLE_NUMBERS
    return None if is_large else float(known.item())


def _widen_steps(nodes: Sequence[Node], results: Sequence[Value]) -> None:
    """Keeps the steps within one operator in float32, where its tensors have 16 bits.

    An operator may be spread over two kernels, and a square that passes between them overflows
    float16 from 256 on. The operator's results, and what they are views of, keep the model's type.
    """
    narrow = set(results)
    for node in reversed(nodes):
        if node.kind in VIEWS and node.output in narrow:
            narrow.add(node.operands[0])
    for node in nodes:
        if node.output not in narrow and node.output.dtype in _NARROW_FLOATS:
            node.output.dtype = node.operands[0].dtype if node.kind in VIEWS else "float32"
