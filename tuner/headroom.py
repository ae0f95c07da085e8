"""Decides whether a search has so little left to gain that it should end before its budget does.

Neither witness is enough alone. The model misses what it has never seen, and a roofline that was
measured in a slow moment is too low. So both must agree, and the search must have stopped gaining.
"""

from search_space.space import ScheduleSpace
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.trial import Roofline
from tuner.search import Search

_LEAST_STALLED_TRIALS = 36
# The best kernel's share of the roofline's speed. Above the second, the roofline is not to be trusted.
_NEAR_LIMIT, _PAST_LIMIT = 0.94, 1.05
_LEAST_EXPECTED_GAIN = 1.02  # of the most promising candidate, for a search to go on
_UNCACHED = 2  # tensors of so many times the last cache surely come from memory


def has_little_left(
    program: Program,
    space: ScheduleSpace,
    search: Search[Schedule],
    best_s: float,
    roofline: Roofline | None,
) -> bool:
    """Tells whether the best kernel is near the machine's limit, and no candidate promises more."""
    if not roofline or search.stalled < _LEAST_STALLED_TRIALS or program.is_loops:
        return False
    is_near = _NEAR_LIMIT <= least_latency_s(program, space, roofline) / best_s <= _PAST_LIMIT
    return is_near and search.expected_gain() < _LEAST_EXPECTED_GAIN


def least_latency_s(program: Program, space: ScheduleSpace, roofline: Roofline) -> float:
    """Gives the latency at the roofline, under the rewrites that leave the least work."""
    graphs = [part.graph for part in space.parts.values()]
    # The roofline has no peak for narrow lanes or dot products, which do several operations as one.
    has_plain_peak = not any(graph.is_for_cpus for graph in graphs)
    flops = min(graph.flops for graph in graphs) if has_plain_peak else 0
    moved_bytes = sum(tensor.size_bytes for tensor in program.inputs + program.outputs)
    # An update or a gather touches only a part of its tensors.
    is_streamed = moved_bytes > _UNCACHED * space.target.last_cache_bytes
    is_streamed &= not (program.updates or graphs[0].fault)
    memory_s = moved_bytes / roofline.memory_bytes_per_s if is_streamed else 0
    return max(flops / roofline.flops(program.dtype), memory_s)
