"""Exports a contraction's block sizes as hints, in the form of configurations for a Triton kernel."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from codegen.exports.subject import Subject
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.plan.nest import BasePlan, Nest
from tensor_ir.targets.gpu import WARP_THREADS
from tilewright_runtime.tensors import DTYPE_BYTES

_USAGE = """
These are HINTS for @triton.autotune(configs=CONFIGS, ...). Triton lays threads and shared memory out
itself, so none was measured in Triton. The first is closest to the schedule, and the others are its
neighbours. M walks {m}, N walks {n}, and K walks {k}.
"""
_LOST = [
    "the tile of each thread, the layout of shared memory, and any fused stage or split of the sum"
]
_MOST_CONFIGS = 5
_LEAST_BLOCK, _MOST_BLOCK = 16, 256  # elements along M, N or K
_MOST_WARPS = 16
_MOST_ACCUMULATORS = 256  # in one thread


class _Config(NamedTuple):
    """A configuration has a block's three sizes, its warps, and the stages of its pipeline."""

    m: int
    n: int
    k: int
    warps: int
    stages: int


def _contraction(plan: BasePlan) -> tuple[Nest, list[list[str]]] | None:
    """Finds the largest product of two matrices, if there is one, and its axes for M, N and K.

    Those are the axes of only its first factor, of only its second, and of its sum.
    """
    found = []
    for nest in (nest for launch in plan.run for nest in launch.walk()):
        if nest.reducer == "sum" and nest.formula.factors:
            stage = plan.graph.stage[nest.name]
            first, second = (nest.formula.axes[step] for step in nest.formula.factors)
            own = [
                [a.name for a in stage.axes if a.name in one - other]
                for one, other in ((first, second), (second, first))
            ]
            if all(own):
                found.append((nest, [*own, [axis.name for axis in stage.reduced]]))
    return max(found, key=lambda pair: math.prod(pair[0].extents.values()), default=None)


def obstacle(plan: BasePlan) -> str | None:
    """Gives the reason why there are no configurations for this plan, or None if there are."""
    if _contraction(plan):
        return None
    return "it has no product of two matrices, which the configurations are for"


def as_module(subject: Subject[GpuPlan]) -> str:
    """Writes a Python module whose `CONFIGS` are for `triton.autotune`."""
    plan = subject.plan
    found = _contraction(plan)
    assert found
    nest, axes = found
    m, n, k = (
        " and ".join(ascii(subject.workload.labels.within(nest.name, a)) for a in own)
        for own in axes
    )
    lines = [
        f'    triton.Config({{"BLOCK_M": {c.m}, "BLOCK_N": {c.n}, "BLOCK_K": {c.k}}}, '
        f"num_warps={c.warps}, num_stages={c.stages}),\n"
        for c in list(dict.fromkeys(_configs(plan, nest, axes)))[:_MOST_CONFIGS]
    ]
    return (
        f"{subject.heading('#', _USAGE.format(m=m, n=n, k=k), _LOST)}\n"
        f"import triton\n\nCONFIGS = [\n{''.join(lines)}]\n"
    )


def _power_of_two(size: float, least: int, most: int) -> int:
    return min(max(2 ** round(math.log2(size)), least), most)


def _configs(plan: GpuPlan, nest: Nest, axes: list[list[str]]) -> Iterator[_Config]:
    """Yields the schedule's own configuration, its neighbours and two small ones, as far as they fit."""
    spans = nest.space.spans[len(nest.space.walking)]
    m, n, k = (
        _power_of_two(math.prod(spans[a] for a in own), _LEAST_BLOCK, _MOST_BLOCK) for own in axes
    )
    (launch,) = (launch for launch in plan.run if nest in launch.walk())
    warps = _power_of_two(plan.geometries[launch.name].threads / WARP_THREADS, 1, _MOST_WARPS)
    stages = max([2, *(plan.buffers[child.write.tensor].copies for _, child in nest.children)])
    own = _Config(m, n, k, warps, stages)
    item_bytes = max(DTYPE_BYTES[tensor.dtype] for tensor in plan.graph.inputs)
    for config in (
        own, own._replace(stages=stages + 1), own._replace(k=2 * k), own._replace(m=m // 2),
        own._replace(n=n // 2), own._replace(k=k // 2), _Config(64, 64, 16, 4, 2), _Config(16, 16, 16, 1, 1),
    ):  # fmt: skip
        shared_bytes = config.stages * config.k * (config.m + config.n) * item_bytes
        fits = config.m * config.n <= _MOST_ACCUMULATORS * config.warps * WARP_THREADS
        if (
            fits
            and min(config.m, config.n, config.k) >= _LEAST_BLOCK
            and shared_bytes <= plan.target.shared_bytes
        ):
            yield config
