"""The workloads of a batch, each weighted by how often a model runs it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tensor_ir import limits
from tensor_ir.errors import WorkloadError, shown
from tensor_ir.fields import listed, record, whole_number
from tensor_ir.workload import Workload, checked_name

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
            record("an entry with a workload", fields, ["workload"], ["name", "from_op", "twins"])
            named = {**inner, **({"name": fields["name"]} if fields.get("name") else {})}
            return Entry(_with_aliases(Workload.parse(named), fields), count)
        return Entry(Workload.parse(fields), count)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.workload.name,
            "count": self.weight,
            "workload": self.workload.to_json(),
        }

    def as_asked(self) -> dict[str, Any]:
        """Gives the JSON with all the names that it was asked under. `parse` reads that too."""
        return self.to_json() | self.aliases_json()

    def aliases_json(self) -> dict[str, Any]:
        """Gives the fields for what a workload's own JSON leaves out: its op and its twins."""
        own = self.workload
        description = json.dumps(own.to_json() | {"name": ""})
        twins: list[dict[str, Any]] = []
        for twin in own.twins:
            twins.append({"name": twin.name})
            if twin.from_op != own.from_op:
                twins[-1]["from_op"] = twin.from_op
            if json.dumps(twin.to_json() | {"name": ""}) != description:
                twins[-1]["workload"] = twin.to_json()
        return {key: value for key, value in (("from_op", own.from_op), ("twins", twins)) if value}


def _with_aliases(workload: Workload, fields: Mapping[str, Any]) -> Workload:
    """Reads what `Entry.aliases_json` wrote. A twin states only what differs from the workload."""
    if fields.keys().isdisjoint(("from_op", "twins")):
        return workload
    workload = replace(workload, from_op=_checked_op(fields.get("from_op", workload.from_op)))
    given, twins = listed("twins", fields.get("twins", [])), []
    if len(given) >= limits.ALIASES:
        raise WorkloadError(f"it has {len(given):,} twins; the limit is {limits.ALIASES - 1}")
    for item in given:
        own = record("a twin", item, ["name"], ["workload", "from_op"])
        twin = Workload.parse(own["workload"]) if "workload" in own else workload
        if twin.key != workload.key:
            raise WorkloadError(f"its twin {shown(own['name'])} computes something else")
        from_op = _checked_op(own.get("from_op", workload.from_op))
        twins.append(replace(twin, name=checked_name(own["name"]), from_op=from_op))
    return replace(workload, twins=tuple(twins))


def _checked_op(line: object) -> str:
    if not (
        isinstance(line, str) and len(line) <= limits.OP_LINE_CHARACTERS and line.isprintable()
    ):
        raise WorkloadError(f"from_op is one line, like 'softmax m=64 n=1000', not {shown(line)}")
    return line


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
    """Joins entries that compute the same, under the first one's names and the sum of their counts.

    Those with other names become its twins.
    """
    counts: dict[str, int] = {}
    aliases: dict[str, dict[object, Workload]] = {}
    for workload, weight in entries:
        counts[workload.key] = min(counts.get(workload.key, 0) + weight, MAX_COUNT)
        known = aliases.setdefault(workload.key, {})
        for own in (workload, *workload.twins):
            if len(known) < limits.ALIASES:
                known.setdefault((own.name, own.lines, *(x.name for x in own.inputs)), own)
    joined = []
    for key, count in counts.items():
        first, *twins = aliases[key].values()
        joined.append(Entry(replace(first, twins=tuple(twins)) if twins else first, count))
    return joined
