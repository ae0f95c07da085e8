"""Runs a compiled region beside eager, and says whether it is right and worth using."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from tensor_ir.errors import ArgumentError
from tilewright.pytorch import background
from tilewright.pytorch.aliasing import storages_at_barriers
from tilewright.pytorch.aten.operators import GATHERS
from tilewright.pytorch.capture import facts
from tilewright.pytorch.eager import POINT, NodeStep, Tensors, dead_after, nodes_between
from tilewright.pytorch.program import Compilation, Given
from tilewright.pytorch.recording import operator_name
from tilewright.pytorch.report import Row
from tilewright.pytorch.steps import RegionStep

UNCHECKED = "it could not be checked"
# How far a region's result may be from eager's, as a share of eager's largest value.
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 5e-2, torch.float32: 1e-4, torch.float64: 1e-9}
# In a lower precision, how far it may be as a share of the length of eager's, before it is halved.
_LOWERED_ERRORS = {"bfloat16": 0.05, "int8": 0.3, "int4": 0.6}
_SLOWEST_KEPT_RATIO = 1.03  # to eager's time
_MOST_ROUNDS = 5
_ENOUGH_TIMING_S = 0.5  # no further round starts after so long


class Rehearsal:
    """A rehearsal runs part of a graph again after its first call, to get tensors to judge regions on.

    The graph's effects have already happened once, so barriers are skipped and their results are
    made up. No operator that might take such values for indices is run on them.
    """

    def __init__(self, graph: Any, given: Tensors, wanted: Sequence[Any]) -> None:
        self.tensors = dict(given)  # it ends with all that are `wanted`
        self.latencies_s: dict[Any, float] = {}  # of the nodes that are left to PyTorch and ran
        steps = list(map(NodeStep, nodes_between(given, wanted)))
        written, made_up = storages_at_barriers(graph), set[Any]()
        for step, dead in zip(steps, dead_after(steps, set(wanted)), strict=True):
            node, own = step.node, facts(step.node)
            if own.is_barrier or any(
                n in made_up or written & facts(n).storages for n in step.inputs
            ):
                made_up.add(node)
            if node in made_up and (own.reason or operator_name(node) in GATHERS):
                self.tensors[node] = own.layout and own.layout.at(given[POINT]).stand_in()
            elif own.reason:
                (self.latencies_s[node],) = latencies_s([partial(step.run, self.tensors)])
            else:
                step.run(self.tensors)
            for done in dead:
                del self.tensors[done]


class Verdict(NamedTuple):
    """A verdict says why a region's results cannot be trusted, or else what a lower precision cost it."""

    fault: str | None
    error: float | None = None  # the largest among its outputs, as a share of the length of eager's


def verdict(step: RegionStep, tensors: Tensors, precision: str) -> Verdict:
    """Compares a region's results with eager's."""
    try:
        found = step.compiled_results(tensors)
    except ArgumentError:  # on a GPU, PyTorch could not go on after meeting that index itself
        return Verdict(f"{UNCHECKED}, for want of indices that are in range")
    if found is None:
        return Verdict(f"{UNCHECKED}, for want of finite values")
    if precision in _LOWERED_ERRORS:
        error = max(map(_relative_error, found, step.eager_results(tensors)), default=0)
        is_explained = error <= _LOWERED_ERRORS[precision]
        return Verdict(None if is_explained else f"it differs by {error:.2g} of its length", error)
    least = _TOLERANCES[torch.float16] if precision == "tf32" else 0  # they have the same 11 bits
    differences = map(partial(_difference, least), found, step.eager_results(tensors))
    return Verdict(next(filter(None, differences), None))


def _relative_error(found: Any, expected: Any) -> float:
    """Gives the length of the difference as a share of eager's. It is infinite if they differ in kind."""
    if not expected.is_floating_point():
        return 0 if torch.equal(found, expected) else math.inf
    ours, theirs = found.double(), expected.double()
    is_finite = theirs.isfinite()
    if not torch.equal(ours.isfinite(), is_finite):
        return math.inf
    return float((ours - theirs)[is_finite].norm() / (theirs[is_finite].norm() or 1))


def timed(row: Row, step: RegionStep, tensors: Tensors) -> Row:
    """Adds to a region's row its time and eager's, and a reason to leave it if it is slower."""
    eager_s, kernel_s = latencies_s(
        [partial(step.eager_results, tensors), partial(step.compiled_results, tensors)]
    )
    reason = "it is slower" if kernel_s > _SLOWEST_KEPT_RATIO * eager_s else None
    return row._replace(reason=reason, eager_s=eager_s, kernel_s=kernel_s)


def timed_again(
    compilation: Compilation, graph: Any, arguments: Sequence[Any], precision: str
) -> Compilation:
    """Gives another chance to the regions that were slower, since the machine may have been busy."""
    nodes = {node.name: node for node in graph.nodes}
    steps = [RegionStep(compiled, nodes) for compiled, _ in compilation.slower]
    wanted = [node for step in steps for node in step.inputs]
    tensors = Rehearsal(graph, Given(graph).tensors(arguments), wanted).tensors
    regions, rows, slower = list(compilation.regions), list(compilation.rows), []
    for step, (compiled, place) in zip(steps, compilation.slower, strict=True):
        if not verdict(step, tensors, precision).fault:
            rows[place] = timed(rows[place], step, tensors)
        if rows[place].reason:
            slower.append((compiled, place))
        else:
            regions.append(compiled)
    return compilation._replace(regions=regions, rows=rows, slower=slower)


def latencies_s(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Gives each call's median time over a few alternating rounds.

    In the background each call has one thread, which waits while the parent serves. Waiting does not count.
    """

    clock = time.thread_time if background.is_building() else time.perf_counter

    def seconds_for(call: Callable[[], object]) -> float:
        started = clock()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return clock() - started

    rounds: list[list[float]] = []
    while len(rounds) < _MOST_ROUNDS and sum(map(sum, rounds)) < _ENOUGH_TIMING_S:
        rounds.append(list(map(seconds_for, calls)))
    return [statistics.median_low(own) for own in zip(*rounds, strict=True)]


def _difference(least_tolerance: float, found: Any, expected: Any) -> str | None:
    """Says in words how two tensors differ, or gives None if rounding explains it."""
    if not expected.is_floating_point():
        return None if torch.equal(found, expected) else "its integers or booleans differ"
    if not expected.numel():
        return None
    ours, theirs = found.double(), expected.double()
    is_finite = theirs.isfinite()
    if not torch.equal(ours[~is_finite].nan_to_num(), theirs[~is_finite].nan_to_num()):
        return "its infinities or NaNs differ"
    scale = theirs.where(is_finite, 0).abs().max().item()
    error = (ours - theirs).where(is_finite, 0).abs().max().item()
    if error <= max(least_tolerance, _TOLERANCES[expected.dtype]) * scale:
        return None
    return f"it differs by {error / scale if scale else math.inf:.2g} of the largest value"
