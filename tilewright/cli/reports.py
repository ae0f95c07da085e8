"""Results as text for people."""

from __future__ import annotations

import json
import time
from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensor_ir.byte_sizes import format_bytes
from tensor_ir.targets.base import BaseTarget
from tilewright.units import format_flops, format_seconds

if TYPE_CHECKING:
    from tuner.answer import Answer
    from tuner.outcome import Outcome

_ENDINGS = {
    "budget": "",
    "plateau": "; stopped early, as nothing faster was turning up",
    "exhausted": "; stopped early, as every candidate has been tried",
    "stopped": "; stopped",
    "interrupted": "; interrupted, so this is the best so far",
}


def as_json(document: object) -> str:
    return json.dumps(document, indent=2)


def table(rows: Mapping[str, str]) -> str:
    width = max(map(len, rows)) + 2
    return "\n".join(f"{name:<{width}}{text}" for name, text in rows.items())


def columns(rows: Sequence[Sequence[object]], right: Container[int] = ()) -> str:
    """The first row is the header. The columns with these numbers are aligned to the right."""
    texts = [["" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    padded = (
        [(cell.rjust if n in right else cell.ljust)(widths[n]) for n, cell in enumerate(row)]
        for row in texts
    )
    return "\n".join("  ".join(row).rstrip() for row in padded)


def moment(seconds: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds)) if seconds else ""


def match_line(answer: Answer) -> str:
    if answer.is_stale:
        return "exact, but stale: tuned with another code generator; tune again to refresh it"
    if answer.match == "exact" and answer.origin:
        return f"exact, but not the best: in that one {answer.origin['passed_over']}"
    if answer.is_disturbed:
        return "exact and checked, but timed on a busy machine; tune again when it is quiet"
    if answer.match == "exact":
        return "exact: tuned for this workload and target, and checked against the reference"
    origin = answer.origin or {}
    how = f"chosen by the {origin['model']} model"
    if source := origin.get("adapted_from"):
        shapes = ", ".join(
            "x".join(map(str, shape)) or "scalar" for shape in source["input_shapes"]
        )
        how = f"adapted from {source['name']} ({shapes}) on {source['target']}, and {how}"
    if not origin["has_trials_from_hardware"]:
        how += ", which has no trials from this hardware"
    return f"{answer.match}: {how}; neither measured nor checked"


def _speed(answer: Answer, peak_flops: float | None = None) -> str:
    if answer.latency_s is None:
        return "not measured"
    if answer.is_disturbed:
        return f"{format_seconds(answer.latency_s)}, but disturbed and perhaps far too high"
    rate = 0 if answer.schedule.loops else answer.plan.graph.flops / answer.latency_s
    parts = [format_seconds(answer.latency_s), *([format_flops(rate)] if rate >= 1e8 else [])]
    return ", ".join(
        parts + ([f"{rate / peak_flops:.0%} of peak"] if peak_flops and rate >= 1e8 else [])
    )


def _headed(answer: Answer, rows: Mapping[str, str]) -> str:
    task = answer.task
    if not answer.schedule.loops and (used := answer.plan.instructions):
        rows = {"instructions": ", ".join(used), **rows}
    return f"{task.workload.name} on {task.target}\n\n{answer.loop_nest}\n\n{table(rows)}"


def tuning_report(outcome: Outcome, database: str) -> str:
    answer, comparison = outcome.answer, outcome.comparison
    roofline, plan = None if answer.schedule.loops else outcome.roofline, answer.plan
    peak = roofline.flops(plan.graph.dtype) * plan.peak_gain if roofline else None
    rows = {"latency": f"{_speed(answer, peak)} (re-timed median)"}
    if comparison:
        rows["NumPy"] = (
            f"{format_seconds(comparison.numpy_s)} against our {format_seconds(comparison.kernel_s)} "
            f"in alternating rounds: {comparison.numpy_s / comparison.kernel_s:.2f} times as long"
            + (", on the same busy machine" if answer.is_disturbed else "")
        )
    counts = ", ".join(f"{count} {status}" for status, count in outcome.statuses.most_common())
    earlier = f", after {outcome.earlier_trials} stored earlier" if outcome.earlier_trials else ""
    rows["trials"] = (
        f"{outcome.statuses.total()} in {outcome.elapsed_s:.1f} s"
        f"{f' ({counts})' if counts else ''}{earlier}{_ENDINGS[outcome.ending]}"
    )
    rows["time"] = breakdown_line(outcome.breakdown_s)
    return _headed(answer, rows | {"stored": f"{database} as {answer.task.key}"})


def breakdown_line(seconds: Mapping[str, float]) -> str:
    total_s = sum(seconds.values())
    return ", ".join(
        f"{name} {s / total_s:.0%}" for name, s in seconds.items() if s > total_s / 100
    )


def lookup_report(answer: Answer) -> str:
    return _headed(answer, {"match": match_line(answer), "latency": _speed(answer)})


def explain_report(answer: Answer, details: Mapping[str, Any]) -> str:
    roofline, estimated = details["roofline"], details["estimated"]
    flops, tensor_bytes = details["flops"], details["tensor_bytes"]
    scratch, packed = (format_bytes(details[key]) for key in ("scratch_bytes", "packed_bytes"))
    limits = [f"{name} {format_seconds(seconds)}" for name, seconds in estimated["limits"].items()]
    traffic = [f"{format_bytes(n)} into {level}" for level, n in estimated["bytes_into"].items()]
    rows = {
        "match": match_line(answer),
        "latency": _speed(answer, roofline and roofline["peak_flops"]),
        "work": _work(flops, tensor_bytes),
        "memory": f"{scratch} of scratch, {packed} packed",
        **({} if "kernels" in estimated or flops is None else _roofline_rows(roofline)),
        "estimate": f"{format_seconds(estimated['latency_s'])} by the analytical model, "
        f"as are the next lines",
        "limited by": ", then ".join(limits[:3]),
        **({"traffic": ", ".join(traffic)} if traffic else {}),
    }
    if sizing := answer.task.workload.sizing:
        ranges = ", ".join(map(str, [*sizing.dims, *sizing.conditions]))
        rows["sizes"] = f"{ranges}; the figures above are for the largest"
    if kernels := estimated.get("kernels"):
        rows["occupancy"] = "; ".join(
            f"{k['registers']} registers, {k['resident_blocks']} block(s) on each multiprocessor, "
            f"{k['waves']:.2g} wave(s)"
            for k in kernels
        )
    if gain := estimated["gain_over_unfused"]:
        rows["fusion"] = f"{gain:.2f} times as fast as with every stage in a nest of its own"
    return _headed(answer, rows)


def _work(flops: int | None, tensor_bytes: int) -> str:
    """Describes a workload's size. A loop nest's operations are not counted."""
    tensors = f"{format_bytes(tensor_bytes)} of tensors"
    return (
        tensors
        if flops is None
        else f"{flops:,} operations on {tensors}, {flops / tensor_bytes:.3g} per byte"
    )


def _roofline_rows(roofline: Mapping[str, Any] | None) -> dict[str, str]:
    if roofline is None:
        return {"roofline": "not measured yet; tuning anything on this target measures it"}
    bandwidth = f"{roofline['memory_bytes_per_s'] / 1e9:.1f} GB/s"
    gain = roofline.get("peak_gain", 1)
    scaled = (
        f"; the first is {gain:.2g} times that of floats, by the instructions' widths"
        if gain != 1
        else ""
    )
    least = format_seconds(roofline["least_latency_s"])
    share = f", and this reaches {roofline['share']:.0%} of that" if roofline["share"] else ""
    return {
        "peaks": f"{format_flops(roofline['peak_flops'])}, {bandwidth} (measured{scaled})",
        "roofline": f"{roofline['bound']} allows {least} at best{share}",
    }


def target_report(target: BaseTarget) -> str:
    return table({"name": target.name, "id": target.key} | target.facts())
