"""Filters reject schedules that are legal but not worth a trial. Each rejection is counted by name."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from tensor_ir.byte_sizes import MIB
from tensor_ir.plan.nest import BasePlan, Nest
from tensor_ir.schedule import LoopKind

Filter: TypeAlias = Callable[[BasePlan], bool]  # it gives True to reject

ILLEGAL = "illegal"  # the name under which the planner's own refusals are counted
MAX_CHAIN = 1 << 14  # additions in a row into one float32 accumulator; more lose too much

_CHAIN_ROOTS = 8  # a huge sum may have chains of this many times the square root of its terms
_PACKED_GROWTH = 5  # packing constants is free at run time, so only this limit holds it back
_FREE_PACKED_BYTES = MIB
_FREE_SCRATCH_BYTES = 48 * MIB
_SCRATCH_GROWTH = 2  # over the leanest seed


def has_oversized_packs(plan: BasePlan) -> bool:
    """Says whether the packed constants are many times as large as the constants themselves."""
    constant_bytes = sum(tensor.size_bytes for tensor in plan.graph.inputs if tensor.constant)
    packed_bytes = sum(plan.buffers[nest.name].size_bytes for nest in plan.bind if nest.is_pack)
    return packed_bytes > _PACKED_GROWTH * constant_bytes + _FREE_PACKED_BYTES


def has_inaccurate_sum(plan: BasePlan) -> bool:
    """Says whether some sum adds so many terms in a row into one accumulator that it loses accuracy."""
    nests = (nest for launch in plan.bind + plan.run for nest in launch.walk())
    return any(nest.reducer == "sum" and _has_long_chain(nest) for nest in nests)


def _has_long_chain(nest: Nest) -> bool:
    space = nest.space
    # Lanes and threads have accumulators of their own, and so have copies along the vector's axis.
    lane_axis = space.vector.axis if space.vector else None
    chain = math.prod(
        loop.trips
        for loop in space.loops[space.tile_depth :]
        if loop.reduces
        and (
            loop.kind is LoopKind.SERIAL
            or (loop.kind is LoopKind.UNROLL and loop.axis != lane_axis)
        )
    )
    limit = max(MAX_CHAIN, _CHAIN_ROOTS * math.sqrt(chain * space.passes))
    return max(chain, space.passes) > limit


FILTERS: Mapping[str, Filter] = {
    "oversized_packs": has_oversized_packs,
    "inaccurate_sum": has_inaccurate_sum,
}


def relative_filters(seeds: Iterable[BasePlan]) -> Mapping[str, Filter]:
    """Gives the filters that judge a plan against the seeds, which show what is unavoidable.

    Scratch is needless if it outgrows the caches, the tensors themselves and the leanest seed's.
    """
    leanest = min(seeds, key=lambda plan: plan.scratch_bytes)
    tensor_bytes = sum(tensor.size_bytes for tensor in leanest.graph.inputs + leanest.graph.outputs)
    limit_bytes = max(_FREE_SCRATCH_BYTES, tensor_bytes, _SCRATCH_GROWTH * leanest.scratch_bytes)
    return {"needless_scratch": lambda plan: plan.scratch_bytes > limit_bytes}


def first_rejecting(filters: Mapping[str, Filter], plan: BasePlan) -> str | None:
    """Names the first filter that rejects a plan, if any does."""
    return next((name for name, rejects in filters.items() if rejects(plan)), None)
