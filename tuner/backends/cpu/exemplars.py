"""The fastest CPU schedules of the shipped model's corpus, as donors for any program.

They are filed by the form of their main stage. Each graph of a space takes those that lie nearest in
sizes, layout, other stages and hardware, and `search_space.cpu.grafting` carries them over.
"""

import functools
import heapq
import json
import lzma
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, cast

from cost_model.conditions import Conditions
from search_space.cpu.grafting import Donor, Outline, outlines_of
from search_space.space import ScheduleSpace
from tensor_ir.graph import Graph
from tensor_ir.plan.planner import graph_for
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import Target
from tuner.exemplars import Winner, shipped_file

_DONORS = 12  # for a space of one simple graph
_LEAST_DONORS = 2  # for each graph
# What these differences count as, where a size that differs by a factor of two counts as 1.
_OTHER_READ, _OTHER_STAGE, _OTHER_DTYPE, _OTHER_DESIGN, _OTHER_CACHING = 0.7, 0.4, 1.5, 1.5, 1.0

_Entry = dict[str, Any]


def exemplars_file(winners: Iterable[Winner]) -> bytes:
    """Writes the winners of a corpus as the file that is shipped.

    The entries of each form are JSON within JSON, so that a lookup parses only those it needs.
    """
    filed: dict[str, list[_Entry]] = {}
    for task, schedule, conditions in winners:
        graph = graph_for(task.workload.program, schedule.rewrites)
        form, entry = _described(graph, cast("Target", task.target), conditions)
        filed.setdefault(form, []).append(
            entry | {"target": task.target.to_json(), "schedule": schedule.to_json()}
        )
    texts = {form: json.dumps(entries, separators=(",", ":")) for form, entries in filed.items()}
    return lzma.compress(json.dumps(texts).encode())


def exemplars(space: ScheduleSpace, conditions: Conditions, left_out: str = "") -> list[Schedule]:
    """Gives legal schedules for each graph of the space, from hardware of any design but `left_out`."""
    count = max(_LEAST_DONORS, round(_DONORS / len(space.parts) / math.sqrt(space.effort)))
    found: list[Schedule] = []
    for rewrites, part in space.parts.items():
        form, own = _described(part.graph, cast("Target", space.target), conditions)
        donors = (entry for entry in _entries(form) if entry["design"] != left_out)
        for entry in heapq.nsmallest(count, donors, functools.partial(_distance, own)):
            outlines = [Outline(*fields) for fields in entry["outlines"]]
            schedule, target = (
                Schedule.from_json(entry["schedule"]),
                Target.from_json(entry["target"]),
            )
            found += space.grafted(
                rewrites, Donor(outlines, entry["main"], entry["dtype"], schedule, target)
            )
    return list(dict.fromkeys(found))


def _described(graph: Graph, target: Target, conditions: Conditions) -> tuple[str, _Entry]:
    """Gives the form that a graph is filed under, and all that distances are worked out from."""
    outlines, main = outlines_of(graph)
    stage, moved = graph.stages[main], sum(t.size_bytes for t in graph.inputs + graph.outputs)
    point = [*map(math.log2, [*stage.extents.values(), moved]), *target.coordinates]
    return outlines[main].form, {
        "point": [round(value, 2) for value in point],
        "outlines": outlines,
        "main": main,
        "dtype": graph.lane_dtype,
        "instruction": stage.term.function if stage.instruction else "",  # type: ignore[union-attr]
        "design": target.design,
        "is_cold": conditions.has_cold_weights,
    }


def _distance(own: _Entry, other: _Entry) -> float:
    reads, other_reads = (set(Outline(*e["outlines"][e["main"]]).reads) for e in (own, other))
    forms = Counter(form for _, form, *_ in own["outlines"])
    forms.subtract(form for _, form, *_ in other["outlines"])
    return float(
        math.dist(own["point"], other["point"])
        + _OTHER_READ * len(reads ^ other_reads)
        + _OTHER_STAGE * sum(map(abs, forms.values()))
        + _OTHER_DTYPE * any(own[key] != other[key] for key in ("dtype", "instruction"))
        + _OTHER_DESIGN * (own["design"] != other["design"])
        + _OTHER_CACHING * (own["is_cold"] != other["is_cold"])
    )


@functools.cache
def _entries(form: str) -> list[_Entry]:
    return list(json.loads(shipped_file(Target.kind).get(form, "[]")))
