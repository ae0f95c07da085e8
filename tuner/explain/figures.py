"""Puts into sentences where a schedule comes from, how fast it is, and what limits it."""

from collections.abc import Mapping
from typing import Any

from tensor_ir.byte_sizes import format_bytes
from tuner.answer import Answer
from tuner.explain.quantities import written_flops
from tuner.units import format_flops, format_seconds

_LEAST_RATE = 1e8  # operations a second; a lower rate says nothing about a kernel
_SAME_COUNT = 0.03  # two counts of operations that are this close are not told apart
_LIMITS_SHOWN = 3


def figures(answer: Answer, counted: Mapping[str, Any]) -> dict[str, str]:
    """Gives the rows of an explanation's table of figures, from its `quantities`."""
    roofline, estimated = counted["roofline"], counted["estimated"]
    scratch, packed = (format_bytes(counted[key]) for key in ("scratch_bytes", "packed_bytes"))
    limits = [f"{name} {format_seconds(seconds)}" for name, seconds in estimated["limits"].items()]
    traffic = [f"{format_bytes(n)} into {level}" for level, n in estimated["bytes_into"].items()]
    has_roofline = "kernels" not in estimated and counted["flops"] is not None
    rows = {
        "match": match_line(answer),
        "latency": speed(answer, roofline and roofline["peak_flops"]),
        "work": _work(counted),
        "memory": f"{scratch} of scratch, {packed} packed",
        **(_roofline_rows(roofline) if has_roofline else {}),
        "estimate": f"{format_seconds(estimated['latency_s'])} by the analytical model, "
        f"as are the next lines",
        "limited by": ", then ".join(limits[:_LIMITS_SHOWN]),
        **({"traffic": ", ".join(traffic)} if traffic else {}),
    }
    if kernels := estimated.get("kernels"):
        rows["occupancy"] = "; ".join(
            f"{k['registers']} registers, {k['resident_blocks']} block(s) on each multiprocessor, "
            f"{k['waves']:.2g} wave(s)"
            for k in kernels
        )
    if gain := estimated["gain_over_unfused"]:
        rows["fusion gain"] = f"{gain:.2f} times as fast as with every stage in a nest of its own"
    if sizing := answer.task.workload.sizing:
        ranges = ", ".join(map(str, [*sizing.dims, *sizing.conditions]))
        rows["sizes"] = f"{ranges}; the figures and the choices are for the largest"
    return rows


def match_line(answer: Answer) -> str:
    """Says where a schedule comes from, and whether its code was checked."""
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


def speed(answer: Answer, peak_flops: float | None = None) -> str:
    """Gives a latency with its rate of operations, or with both rates if a rewrite changed the count."""
    if answer.latency_s is None:
        return "not measured"
    latency = format_seconds(answer.latency_s)
    if answer.is_disturbed:
        return f"{latency}, but disturbed and perhaps far too high"
    if answer.schedule.loops:
        return latency
    written, done = written_flops(answer), answer.plan.graph.flops
    if (rate := done / answer.latency_s) < _LEAST_RATE:
        return latency
    of_peak = f", {rate / peak_flops:.0%} of peak" if peak_flops else ""
    if not _differ(written, done):
        return f"{latency}, {format_flops(rate)}{of_peak}"
    return (
        f"{latency}, {format_flops(written / answer.latency_s)} of the program as written; "
        f"as rewritten it does {format_flops(rate)}{of_peak}"
    )


def _differ(written: int, done: int) -> bool:
    return abs(written - done) > _SAME_COUNT * written


def _work(counted: Mapping[str, Any]) -> str:
    """Describes a workload's size. A loop nest's operations are not counted."""
    written, done, size = counted["written_flops"], counted["flops"], counted["tensor_bytes"]
    if done is None:
        return f"{format_bytes(size)} of tensors"
    work = f"{done:,} operations on {format_bytes(size)} of tensors, {done / size:.3g} per byte"
    return f"{work}; as written, the program has {written:,}" if _differ(written, done) else work


def _roofline_rows(roofline: Mapping[str, Any] | None) -> dict[str, str]:
    if roofline is None:
        return {"roofline": "not measured yet; tuning anything on this target measures it"}
    bandwidth, gain = f"{roofline['memory_bytes_per_s'] / 1e9:.1f} GB/s", roofline["peak_gain"]
    scaled = f"; the first is {gain:.2g} times that of floats, by the instructions' widths"
    how = "measured" if gain == 1 else f"measured{scaled}"
    peaks = f"{format_flops(roofline['peak_flops'])}, {bandwidth} ({how})"
    return {"peaks": peaks, "roofline": _roofline_line(roofline)}


def _roofline_line(roofline: Mapping[str, Any]) -> str:
    cached = "the tensors fit in the cache, so memory sets no limit"
    if not roofline["least_latency_s"]:
        return f"none applies: it does no arithmetic, and {cached}"
    line = f"{roofline['bound']} allows {format_seconds(roofline['least_latency_s'])} at best"
    if share := roofline["share"]:
        line += f", and this reaches {share:.0%} of that"
        line += " (the peaks were measured in a slower moment)" if share > 1 else ""
    return f"{line}; {cached}" if roofline["fits_in_cache"] else line
