"""Turns an ONNX model into fused workloads, and lists the nodes that no workload computes.

The model is translated into the operator graph, which is then grouped, and each group is written as
one workload. Only shapes matter here, so no weight is read.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from model_graph.grouping import Group
from model_graph.onnx.failures import first_line, owning_bugs
from model_graph.onnx.loading import load_model
from model_graph.onnx.shapes import Shapes
from model_graph.onnx.translation import Translation, operator_name
from model_graph.origins import label, layer_name, origins_of
from model_graph.passes import simplified_groups
from model_graph.writing import Fused, check_precision, write_group
from tensor_ir.errors import WorkloadError
from tilewright_runtime.sizes import capacities, most

# To count the flops of a product that is skipped: the number of one of its inputs, and the dimensions
# of that input which each output element sums over.
_SUMMED = {
    "Conv": (1, slice(1, None)), "ConvInteger": (1, slice(1, None)), "QLinearConv": (3, slice(1, None)),
    "ConvTranspose": (1, slice(0, 1)), "DeformConv": (1, slice(1, None)), "FusedConv": (1, slice(1, None)),
    "MatMul": (0, slice(-1, None)), "MatMulInteger": (0, slice(-1, None)), "Gemm": (0, slice(-1, None)),
    "QLinearMatMul": (0, slice(-1, None)), "MatMulNBits": (0, slice(-1, None)),
}  # fmt: skip


class Coverage(NamedTuple):
    """Coverage says how much of a model its workloads compute."""

    skipped: list[dict[str, Any]]  # one for each operator and reason, with its nodes and flops
    covered_flops: float | None  # the share of all flops, or None if unknown shapes hide the total


class Import:
    """An import is a model that has been read: its workloads (`fused`), its shapes and its values.

    Making one raises InputError if the file is at fault, and OwnBugError if the reader is.
    `dimensions` has a number or a range for each symbolic size. Workloads without ranges suit every target,
    unless the import `is_for_cpus`, whose kernels have more dtypes and take indices from tensors.
    """

    def __init__(
        self, data: bytes, what: str, dimensions: Mapping[str, int], is_for_cpus: bool = False
    ) -> None:
        self._what = what
        self.fused: list[Fused] = []  # in an order in which they can run
        self._covered_flops = 0
        with owning_bugs(f"reading {what}"):
            self.model = load_model(data, what)
            self.shapes = Shapes(self.model, dimensions, what)
            translation = Translation(self.model.graph, self.shapes, is_for_cpus)
            self.values = translation.values
            self._nodes, self._reasons = translation.nodes, translation.reasons
            for group in simplified_groups(translation.network):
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
            name = operator_name(node)
            entry = skipped.setdefault(
                (name, reason), {"name": name, "reason": reason, "nodes": [], "flops": 0}
            )
            entry["nodes"].append(label(node.name or node.output[0]))
            entry["flops"] += self._rough_flops(node)
        return list(skipped.values())

    def _write(self, group: Group) -> None:
        """Writes a group as a workload or, if it cannot be one, keeps the reason for its nodes."""
        try:
            fused = write_group(group, layer_name(group))
            check_precision(fused)
        except WorkloadError as error:
            self._reasons |= {origin.position: first_line(error) for origin in origins_of(group)}
            return
        self.fused.append(fused)
        self._covered_flops += sum(most(node.flops) for node in group.nodes)

    def _rough_flops(self, node: Any) -> int:
        """Estimates a skipped node's flops: one for each output element, unless it is a product."""

        def shape(names: Any, number: int) -> tuple[int, ...]:
            return capacities(
                (self.shapes.shape(names[number]) if number < len(names) else None) or ()
            )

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
