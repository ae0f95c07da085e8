"""What a batch file turns out to hold."""

from dataclasses import dataclass, field
from typing import Any

from tensor_ir.entries import Entry


@dataclass
class Listing:
    entries: list[Entry] = field(default_factory=list)
    skipped: list[dict[str, Any]] = field(default_factory=list)  # each has a name and a reason
    ignored_columns: list[str] = field(default_factory=list)
    covered_flops: float | None = (
        None  # of a model: the share that the entries do, if that is known
    )

    def to_json(self) -> dict[str, Any]:
        return {
            "workloads": [entry.to_json() for entry in self.entries],
            "skipped": self.skipped,
            "ignored_columns": self.ignored_columns,
            "covered_flops": self.covered_flops,
        }
