"""The workloads of a batch, each weighted by how often a model runs it."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tensor_ir.errors import WorkloadError
from tensor_ir.fields import record, whole_number
from tensor_ir.workload import Workload

MAX_COUNT = 10**9


class Entry(NamedTuple):
    """One workload of a batch, and how often it runs."""

    workload: Workload
    weight: int = 1  # users know it as `count`

    @staticmethod
    def parse(description: object) -> "Entry":
        """Reads a workload that may have a `count`, or the form that `to_json` gives."""
        if isinstance(description, Entry):
            return description
        if not isinstance(description, Mapping):
            return Entry(Workload.parse(description))
        fields = {key: value for key, value in description.items() if key != "count"}
        count = description.get("count")
        count = 1 if count is None else whole_number("count", count, 1, MAX_COUNT)
        if isinstance(inner := fields.get("workload"), Mapping):
            record("an entry with a workload", fields, ["workload"], ["name"])
            fields = {**inner, **({"name": fields["name"]} if fields.get("name") else {})}
        return Entry(Workload.parse(fields), count)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.workload.name,
            "count": self.weight,
            "workload": self.workload.to_json(),
        }


def parse_entries(descriptions: Iterable[object]) -> list[Entry]:
    """Reads a list of entries. A refusal gives the position of the one at fault."""
    entries = []
    for position, description in enumerate(descriptions):
        try:
            entries.append(Entry.parse(description))
        except WorkloadError as error:
            raise WorkloadError(f"workloads[{position}]: {error}") from None
    return entries


def merged(entries: Iterable[Entry]) -> list[Entry]:
    """Joins entries that compute the same, under the first one's names and the sum of their counts."""
    found: dict[str, Entry] = {}
    for workload, weight in entries:
        first, earlier = found.get(workload.key, (workload, 0))
        found[workload.key] = Entry(first, min(earlier + weight, MAX_COUNT))
    return list(found.values())
