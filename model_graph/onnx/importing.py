"""Turns an ONNX model into fused workloads, and lists the nodes that no workload computes.

Each node that is not constant is translated into the operator graph. One that has no program
becomes an opaque node there, and its reason is kept. The graph is then grouped, and each group is
written as one workload.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from model_graph.builder import Network
from model_graph.grouping import Group, group_nodes
from model_graph.nodes import VIEWS, Kind, Node, UnsupportedError, Value
from model_graph.onnx.attributes import Attributes
from model_graph.onnx.calls import Call
from model_graph.onnx.failures import first_line, label, owning_bugs
from model_graph.onnx.graphs import is_standard, read_names
from model_graph.onnx.loading import load_model
from model_graph.onnx.operators import OPERATORS, translate
from model_graph.onnx.shapes import Shapes
from model_graph.writing import Fused, write_group
from tensor_ir.errors import WorkloadError

# To count the flops of a product that is skipped: the number of one of its inputs, and the dimensions
# of that input which each output element sums over.
_SUMMED = {
    "Conv": (1, slice(1, None)), "ConvInteger": (1, slice(1, None)), "QLinearConv": (3, slice(1, None)),
    "ConvTranspose": (1, slice(0, 1)), "DeformConv": (1, slice(1, None)), "FusedConv": (1, slice(1, None)),
    "MatMul": (0, slice(-1, None)), "MatMulInteger": (0, slice(-1, None)), "Gemm": (0, slice(-1, None)),
    "QLinearMatMul": (0, slice(-1, None)), "MatMulNBits": (0, slice(-1, None)),
}  # fmt: skip
_NARROW_FLOATS = ("float16", "bfloat16")
_NUMBER_KINDS = "fiubV"  # NumPy's kinds of dtype; ml_dtypes gives bfloat16 the kind V
_FEW_OUTPUTS = 8  # no standard operator has more, unless it takes any number
_NODE_NAME_CHARACTERS = 80  # a workload's name keeps this many from the end of its first node's


class Coverage(NamedTuple):
    """Coverage says how much of a model its workloads compute."""

    skipped: list[dict[str, Any]]  # one for each operator and reason, with its nodes and flops
    covered_flops: float | None  # the share of all flops, or None if unknown shapes hide the total


class Import:
    """An import is a model that has been read: its workloads (`fused`), its shapes and its values.

    Making one raises InputError if the file is at fault, and OwnBugError if the reader is.
    `dimensions` has a number for each of the model's symbolic sizes.
    """

    def __init__(self, data: bytes, what: str, dimensions: Mapping[str, int]) -> None:
        self._what = what
        self.fused: list[Fused] = []  # in an order in which they can run
        self.values: dict[str, Value] = {}  # by the model's names
        self._network = Network()
        self._reasons: dict[int, str] = {}  # why the node at this position is in no workload
        self._covered_flops = 0
        with owning_bugs(f"reading {what}"):
            self.model = load_model(data, what)
            self.shapes = Shapes(self.model, dimensions, what)
            self._nodes = list(self.model.graph.node)
            outputs = [info.name for info in self.model.graph.output]
            self._read = {name for node in self._nodes for name in read_names(node)}.union(outputs)
            for number, node in enumerate(self._nodes):
                if not self.shapes.constants.issuperset(filter(None, node.output)):
                    self._translate(number, node)
            self._network.outputs += map(self._value, outputs)
            for group in group_nodes(self._network):
                if not group.is_opaque:
                    self._write(group)

    def coverage(self) -> Coverage:
        """Says which nodes no workload computes, and how much of the model's work that leaves."""
        with owning_bugs(f"reading {self._what}"):
            skipped = self._skipped()
            total = self._covered_flops + sum(entry["flops"] for entry in skipped)
            is_known = all(
                self.shapes.shape(self._nodes[n].output[0]) is not None
                for n in self._reasons
                if self._nodes[n].op_type in _SUMMED
            )
            return Coverage(skipped, self._covered_flops / total if total and is_known else None)

    def _skipped(self) -> list[dict[str, Any]]:
        """Lists the nodes that are in no workload, with one entry for each operator and reason."""
        skipped: dict[tuple[str, str], dict[str, Any]] = {}
        for number, reason in self._reasons.items():
            node = self._nodes[number]
            name = label(
                node.op_type if is_standard(node.domain) else f"{node.domain}.{node.op_type}"
            )
            entry = skipped.setdefault(
                (name, reason), {"name": name, "reason": reason, "nodes": [], "flops": 0}
            )
            entry["nodes"].append(label(node.name or node.output[0]))
            entry["flops"] += self._rough_flops(node)
        return list(skipped.values())

    def _value(self, name: str) -> Value:
        """Gives the operator graph's value for a tensor of the model, and makes it on first use."""
        if name not in self.values:
            known = self.shapes.values.get(name)
            literal = None
            if known is not None and known.size == 1 and known.dtype.kind in _NUMBER_KINDS:
                literal = float(known.item())
            shape, is_constant = self.shapes.shape(name) or (), name in self.shapes.constants
            self.values[name] = Value(name, shape, self._dtype(name), is_constant, literal)
        return self.values[name]

    def _dtype(self, name: str) -> str:
        """Gives the dtype that a kernel takes the tensor in. Booleans are passed as int8."""
        dtype = self.shapes.dtype(name)
        return "int8" if dtype == "bool" else dtype

    def _translate(self, number: int, node: Any) -> None:
        """Adds a node to the operator graph, as an opaque one if it has no program."""
        self._network.origin, kept = number, len(self._network.nodes)
        try:
            made = self._outputs_of(number, node)
        except UnsupportedError as error:
            del self._network.nodes[kept:]
            self._reasons[number] = str(error)
            self._add_opaque(node)
            return
        _widen_steps(self._network.nodes[kept:], made)
        for name, value in zip(node.output, made, strict=False):
            value.name, self.values[name] = name, value

    def _add_opaque(self, node: Any) -> None:
        """Adds a node that no workload computes, so that the graph still has its dependences."""
        operands = [self._value(name) for name in read_names(node)]
        if len(node.output) > _FEW_OUTPUTS:
            # One value between them links many inputs to many outputs without a link for each pair.
            self._network.opaque(operands, between := Value("", (), "nothing"))
            operands = [between]
        for name in filter(None, node.output):
            self._network.opaque(operands, self._value(name))

    def _outputs_of(self, number: int, node: Any) -> list[Value]:
        """Translates a node and gives its results, or raises UnsupportedError with the reason."""
        if node.op_type not in OPERATORS or not is_standard(node.domain):
            raise UnsupportedError("there is no program for it")
        inputs, outputs = list(node.input), [name for name in node.output if name]
        dtypes = [self.shapes.dtype(name) for name in inputs]
        if node.op_type == "Cast" and dtypes[:1] != [self.shapes.dtype(outputs[0])]:
            raise UnsupportedError("there is no program for it")
        if problem := self.shapes.problems.get(number):
            raise UnsupportedError(problem)
        needed = [self.shapes.shape(name) for name in (*inputs, outputs[0]) if name]
        if None in needed:
            raise UnsupportedError("its shapes are not known")
        if any(0 in (shape or ()) for shape in needed):
            raise UnsupportedError("a tensor is empty")
        call = Call(
            self._network,
            self.shapes.opset,
            [self._value(name) if name else None for name in inputs],
            [self.shapes.values.get(name) for name in inputs],
            Attributes(node),
            [self.shapes.shape(name) or () for name in outputs],
            dtypes,
        )
        values = translate(node.op_type, call)
        if self._read.intersection(filter(None, node.output[len(values) :])):
            raise UnsupportedError("its further outputs are used")
        for name, value in zip(node.output, values, strict=False):
            self._conform(value, name)
        return values

    def _conform(self, value: Value, name: str) -> None:
        """Gives a node's result the model's type, which is not always that of its widest input."""
        if value.shape != self.shapes.shape(name):
            raise UnsupportedError("its shapes do not agree")
        if (dtype := self._dtype(name)) != value.dtype:
            is_computed = value.producer is not None and value.producer.kind not in VIEWS
            if not is_computed or dtype not in ("float32", "float64", *_NARROW_FLOATS):
                raise UnsupportedError(f"it turns {value.dtype} into {dtype}")
            value.dtype = dtype

    def _write(self, group: Group) -> None:
        """Writes a group as a workload or, if it cannot be one, keeps the reason for its nodes."""
        positions = dict.fromkeys(node.origin for node in group.nodes)
        name = _workload_name([self._nodes[n] for n in positions if isinstance(n, int)])
        try:
            fused = write_group(group, name)
            _check_precision(fused)
        except WorkloadError as error:
            numbers = (node.origin for node in group.nodes if node.kind is not Kind.OPAQUE)
            self._reasons |= {n: first_line(error) for n in numbers if isinstance(n, int)}
            return
        self.fused.append(fused)
        self._covered_flops += sum(node.flops for node in group.nodes)

    def _rough_flops(self, node: Any) -> int:
        """Estimates a skipped node's flops: one for each output element, unless it is a product."""

        def shape(names: Any, number: int) -> tuple[int, ...]:
            return (self.shapes.shape(names[number]) if number < len(names) else None) or ()

        size = math.prod(shape(node.output, 0))
        if node.op_type in _SUMMED:
            operand, summed = _SUMMED[node.op_type]
            return 2 * size * math.prod(shape(node.input, operand)[summed])
        if node.op_type in ("GRU", "LSTM", "RNN"):
            steps_times_batch = math.prod(shape(node.input, 0)[:2])
            weights = math.prod(shape(node.input, 1)) + math.prod(shape(node.input, 2))
            return 2 * steps_times_batch * weights
        if "Attention" in node.op_type:  # two products, each of two flops for each key
            keys = math.prod(shape(node.input, 1)[-2:-1])
            return 4 * size * keys
        return size


def _workload_name(nodes: Sequence[Any]) -> str:
    """Names a workload after its first ONNX node and its operators, like "fc (MatMul+Add*2)"."""
    counts = Counter(node.op_type for node in nodes)
    operators = "+".join(op if count == 1 else f"{op}*{count}" for op, count in counts.items())
    first = nodes[0].name or nodes[0].output[0]
    return label(f"{first[-_NODE_NAME_CHARACTERS:]} ({operators})")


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


def _check_precision(fused: Fused) -> None:
    """Refuses a workload that gives float64 but reads none, since it would compute in float32."""
    inputs, outputs = ({value.dtype for value in own} for own in (fused.inputs, fused.outputs))
    if "float64" in outputs - inputs:
        raise WorkloadError("it gives float64 but reads none, so it would be computed in float32")
