"""Calibrates the machine: measures its clock, arithmetic, bandwidths and barriers, in half a second."""

import math

from measure.contention import Period
from measure.probes import Probes
from measure.timing import seconds_for, turn_s
from tensor_ir.byte_sizes import MIB
from tensor_ir.targets.calibration import Calibration
from tensor_ir.targets.cpu import Target
from tensor_ir.trial import Roofline

_ROUNDS, _CALLS_PER_ROUND = 8, 2
_BARRIER_TURN_S = 0.001
# The data that comes from memory is so many times the last cache, within these limits.
_MEMORY_OVER_L3, _LEAST_MEMORY_BYTES, _MOST_MEMORY_BYTES = 4, 64 * MIB, 256 * MIB
_L3_OVER_L2 = 4  # a thread's data that comes from L3 is so many times its L2, if that fits


def measure_roofline(target: Target) -> Roofline:
    """Measures the limits of the target's threads. If other work competed, there is no calibration.

    Each figure is the best of several rounds, since a limit is what the machine can do at all.
    """
    size_bytes = min(
        max(_MEMORY_OVER_L3 * target.l3_bytes, _LEAST_MEMORY_BYTES), _MOST_MEMORY_BYTES
    )
    maker, own_bytes = Probes(target, size_bytes), size_bytes // target.threads
    in_l3_bytes = min(_L3_OVER_L2 * target.l2_bytes, target.l3_bytes // 2 // target.threads)
    levels = (
        target.l1_bytes // 2,
        target.l2_bytes // 2,
        max(in_l3_bytes, target.l2_bytes),
        own_bytes,
    )
    probes = [maker.cycles(), maker.multiply_adds()]
    probes += [maker.reads(min(level_bytes, own_bytes)) for level_bytes in levels]
    probes.append(maker.streaming_stores(own_bytes))
    barriers, barrier_s = maker.barriers(), math.inf
    period, rates = Period(), [0.0] * len(probes)
    for _ in range(_ROUNDS):
        for number, (call, work) in enumerate(probes):
            least_s = min(seconds_for(call) for _ in range(_CALLS_PER_ROUND))
            rates[number] = max(rates[number], work / least_s)
        barrier_s = min(barrier_s, turn_s(barriers.call, _BARRIER_TURN_S) / barriers.work)
    cycles_per_s, *others = rates
    per_cycle = (rate / cycles_per_s for rate in others)
    found = Calibration._make([target.threads, cycles_per_s, *per_cycle, barrier_s * cycles_per_s])
    cycles = cycles_per_s * target.threads
    flops = 2 * target.lanes("float32") * found.multiply_adds * cycles
    return Roofline(flops, found.memory_bytes * cycles, None if period.is_disturbed() else found)
