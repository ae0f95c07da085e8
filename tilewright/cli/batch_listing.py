"""Reads a batch file, and says what is in it."""

import sys

from model_graph.writing import Fused
from tensor_ir.errors import InputError, TuningError
from tensor_ir.graph import build_graph
from tilewright.cli import inputs, reports
from tilewright_runtime.sizes import dims_of
from tuner.batch_files.batch_file import is_model, parse_sizes, read_batch
from tuner.batch_files.listing import Listing

_MAX_MODEL_BYTES = 2**31  # of any protocol buffer


def read(file: str, op: str | None, sizes: list[str], must_check: bool) -> Listing:
    data, name = inputs.read_bytes(file, _MAX_MODEL_BYTES), inputs.file_label(file)
    listing = read_batch(data, name, op, sizes)
    if listing.ignored_columns:
        _say(f"Ignored columns: {', '.join(listing.ignored_columns)}")
    for skipped in listing.skipped:
        times = f" ({len(skipped['nodes'])} node(s))" if "nodes" in skipped else ""
        _say(f"Skipped {skipped['name']}{times}: {skipped['reason']}")
    if is_model(data, name):
        share = (
            "an unknown share" if listing.covered_flops is None else f"{listing.covered_flops:.2%}"
        )
        _say(f"{len(listing.entries)} workload(s) cover {share} of the model's FLOPs.")
    if must_check:
        _check(data, name, sizes)
    return listing


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _check(data: bytes, name: str, sizes: list[str]) -> None:
    if not is_model(data, name):
        raise InputError(f"--check is for ONNX models, and {name} is none")
    from model_graph.onnx.importing import Import
    from tuner.onnx_check import check_import

    unchecked = []

    def pass_over(fused: Fused, reason: str) -> None:
        unchecked.append(fused)
        _say(f"Not checked: {fused.workload.name}: {reason}")

    matches, given = 0, parse_sizes(sizes)
    if dims_of(*given.values()):
        raise InputError("--check needs one number for each size; `compile` checks a whole range")
    for fused, problem in check_import(Import(data, name, given), pass_over):
        if problem:
            raise TuningError(f"{fused.workload.name} does not match ONNX Runtime: {problem}")
        matches += 1
    if unchecked:
        _say(
            f"{matches} match ONNX Runtime on random weights; {len(unchecked)} could not be checked."
        )
    else:
        _say("Each matches ONNX Runtime on random weights.")


def report(listing: Listing, as_json: bool) -> str:
    if as_json:
        return reports.as_json(listing.to_json())
    rows: list[list[object]] = [["name", "count", "MFLOP", "inputs"]]
    for workload, count in listing.entries:
        shapes = ", ".join(
            "x".join(map(str, tensor.shape)) or "scalar" for tensor in workload.inputs
        )
        work = (
            "" if workload.program.is_loops else f"{build_graph(workload.program).flops / 1e6:,.1f}"
        )
        rows.append([workload.name, count, work, shapes])
    return reports.columns(rows, right=(1, 2))
