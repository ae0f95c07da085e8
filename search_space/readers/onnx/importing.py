"""From an ONNX model to its fused workloads, and to the list of what is left."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import helper

from search_space import limits
from search_space.entries import Entry
from search_space.errors import InputError, WorkloadError
from search_space.network.builder import Network
from search_space.network.grouping import Group, group_nodes
from search_space.network.nodes import Kind, UnsupportedError, Value
from search_space.network.writing import Fused, write_group
from search_space.readers.listing import Listing
from search_space.readers.onnx.operators import OPERATORS, Call
from search_space.readers.onnx.shapes import Shapes, is_standard, load_model

# For an unsupported product: the input that holds its weights, and their dimensions that it sums over.
_SUMMED = {
    "Conv": (1, slice(1, None)), "ConvInteger": (1, slice(1, None)), "QLinearConv": (3, slice(1, None)),
    "ConvTranspose": (1, slice(0, 1)), "DeformConv": (1, slice(1, None)), "FusedConv": (1, slice(1, None)),
    "MatMul": (0, slice(-1, None)), "MatMulInteger": (0, slice(-1, None)), "Gemm": (0, slice(-1, None)),
    "QLinearMatMul": (0, slice(-1, None)), "MatMulNBits": (0, slice(-1, None)),
}  # fmt: skip
_MALFORMED = (IndexError, KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError)


class Import:
    def __init__(self, data: bytes, what: str, dimensions: Mapping[str, int]) -> None:
        self.model = load_model(data, what)
        try:
            self.shapes, self._nodes = (
                Shapes(self.model, dimensions, what),
                list(self.model.graph.node),
            )
        except InputError:
            raise
        except _MALFORMED as error:
            raise InputError(
                f"{what} is damaged: {_label(str(error).partition(chr(10))[0])}"
            ) from None
        self._network, self._values = Network(), dict[str, Value]()
        self._read = {name for node in self._nodes for name in node.input}
        self._read |= {info.name for info in self.model.graph.output}
        self._reasons: dict[int, str] = {}
        for number, node in enumerate(self._nodes):
            if not self.shapes.constants.issuperset(filter(None, node.output)):
                self._network.origin = number
                self._translate(number, node)
        self._network.outputs += [self._value(info.name) for info in self.model.graph.output]
        self.fused: list[Fused] = []
        self._covered_flops = 0
        for group in group_nodes(self._network):
            if not group.is_opaque:
                self._write(group)

    def listing(self) -> Listing:
        skipped: dict[tuple[str, str], dict[str, Any]] = {}
        for number, reason in self._reasons.items():
            node = self._nodes[number]
            name = _label(
                node.op_type if is_standard(node.domain) else f"{node.domain}.{node.op_type}"
            )
            entry = skipped.setdefault(
                (name, reason), {"name": name, "reason": reason, "nodes": [], "flops": 0}
            )
            entry["nodes"].append(_label(node.name or "".join(node.output[:1])))
            entry["flops"] += self._rough_flops(node)
        total = self._covered_flops + sum(entry["flops"] for entry in skipped.values())
        is_known = all(
            self.shapes.shape(self._nodes[n].output[0]) is not None
            for n in self._reasons
            if self._nodes[n].op_type in _SUMMED
        )
        share = self._covered_flops / total if total and is_known else None
        return Listing(
            [Entry(fused.workload) for fused in self.fused], list(skipped.values()), [], share
        )

    def _value(self, name: str) -> Value:
        if name not in self._values:
            shape, dtype, known = (
                self.shapes.shape(name),
                self.shapes.dtype(name),
                self.shapes.values.get(name),
            )
            is_number = known is not None and known.size == 1 and known.dtype.kind in "fiubV"
            self._values[name] = Value(
                name, shape or (), "int8" if dtype == "bool" else dtype, name in self.shapes.constants,
                float(np.asarray(known).astype(float).item()) if is_number else None,
            )  # fmt: skip
        return self._values[name]

    def _translate(self, number: int, node: Any) -> None:
        kept = len(self._network.nodes)
        try:
            made = self._outputs_of(node)
        except (UnsupportedError, *_MALFORMED) as error:
            del self._network.nodes[kept:]
            self._reasons[number] = (
                str(error) if isinstance(error, UnsupportedError) else "it is malformed"
            )
            # A branch or a loop may read any tensor of the graph around it.
            operands = [self._value(name) for name in (*node.input, *_captured(node)) if name]
            for name in filter(None, node.output):
                if name not in self._values:
                    self._network.opaque(operands, self._value(name))
            return
        for name, value in zip(node.output, made, strict=False):
            value.name, self._values[name] = name, value

    def _outputs_of(self, node: Any) -> list[Value]:
        is_cast = node.op_type == "Cast" and self.shapes.dtype(node.input[0]) == self.shapes.dtype(
            node.output[0]
        )
        operator = OPERATORS.get("Identity" if is_cast else node.op_type)
        if operator is None or not is_standard(node.domain):
            raise UnsupportedError("there is no program for it")
        names = [name for name in node.input if name]
        shapes = [self.shapes.shape(name) for name in node.output if name]
        if shapes[0] is None or any(self.shapes.shape(name) is None for name in names):
            raise UnsupportedError("its shapes are not known")
        attributes = {
            attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute
        }
        made = operator(Call(
            self._network, self.shapes.opset, [self._value(name) if name else None for name in node.input],
            [self.shapes.values.get(name) for name in node.input], attributes,
            [shape or () for shape in shapes],
        ))  # fmt: skip
        values = made if isinstance(made, list) else [made]
        if self._read.intersection(filter(None, node.output[len(values) :])):
            raise UnsupportedError("its further outputs are used")
        if [value.shape for value in values] != shapes[: len(values)]:
            raise UnsupportedError("its shapes do not agree")
        return values

    def _write(self, group: Group) -> None:
        origins = [
            self._nodes[n]
            for n in dict.fromkeys(node.origin for node in group.nodes)
            if isinstance(n, int)
        ]
        kinds = "+".join(
            op + f"*{n}" * (n > 1) for op, n in Counter(node.op_type for node in origins).items()
        )
        name = _label(f"{(origins[0].name or origins[0].output[0])[-80:]} ({kinds})")
        try:
            self.fused.append(write_group(group, name))
            self._covered_flops += sum(node.flops for node in group.nodes)
        except (WorkloadError, *_MALFORMED) as error:
            numbers = (node.origin for node in group.nodes if node.kind is not Kind.OPAQUE)
            self._reasons |= {
                n: str(error).partition("\n")[0] for n in numbers if isinstance(n, int)
            }

    def _rough_flops(self, node: Any) -> int:
        """One for each element of its output, unless it is known to do more."""

        def shape(names: Any, number: int) -> tuple[int, ...]:
            return (self.shapes.shape(names[number]) if number < len(names) else None) or ()

        size = math.prod(shape(node.output, 0))
        if node.op_type in _SUMMED:
            weights, summed = _SUMMED[node.op_type]
            return 2 * size * math.prod(shape(node.input, weights)[summed])
        if node.op_type in ("GRU", "LSTM", "RNN"):
            return (
                2
                * math.prod(shape(node.input, 0)[:2])
                * sum(math.prod(shape(node.input, n)) for n in (1, 2))
            )
        if "Attention" in node.op_type:
            return 4 * size * math.prod(shape(node.input, 1)[-2:-1])
        return size


def _captured(node: Any) -> list[str]:
    inner = (inner for attribute in node.attribute for inner in attribute.g.node)
    return [name for one in inner for name in (*one.input, *_captured(one))]


def _label(text: str | bytes) -> str:
    decoded = text.decode(errors="replace") if isinstance(text, bytes) else text
    return "".join(c if c.isprintable() else "?" for c in decoded[: limits.NAME_CHARACTERS])
