"""Defines the result of reading a batch file."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tensor_ir.entries import Entry

if TYPE_CHECKING:  # ONNX is an optional dependency
    from model_graph.onnx.importing import Import


@dataclass
class Listing:
    """A listing is the workloads that a batch file holds, and what in it was left out."""

    entries: list[Entry] = field(default_factory=list)
    skipped: list[dict[str, Any]] = field(default_factory=list)  # each has a name and a reason
    ignored_columns: list[str] = field(default_factory=list)  # a table's headings, as written
    covered_flops: float | None = None  # the entries' share of a model's flops, if it is known

    @staticmethod
    def of_model(model: "Import") -> "Listing":
        """Lists a model's fused workloads, and the nodes that are left."""
        skipped, covered_flops = model.coverage()
        return Listing([Entry(fused.workload) for fused in model.fused], skipped, [], covered_flops)

    def to_json(self) -> dict[str, Any]:
        return {
            "workloads": [entry.as_asked() for entry in self.entries],
            "skipped": self.skipped,
            "ignored_columns": self.ignored_columns,
            "covered_flops": self.covered_flops,
        }
