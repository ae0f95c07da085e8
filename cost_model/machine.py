"""Holds round figures for a modern core, and puts measured ones in their place where there are any.

They only have to rank plans; XGBoost corrects the rest.
"""

import functools
from typing import NamedTuple

from tensor_ir.targets.calibration import Calibration
from tensor_ir.targets.cpu import Target

CYCLES_PER_S = 3e9
FMA_LATENCY = 4  # cycles
INSTRUCTIONS_PER_CYCLE = 3  # of vector instructions; addresses and counters take the other slots
CALL_CYCLES = 600  # of any call of a kernel
CLAIM_CYCLES = 30  # for a thread to claim its next tasks
LOOP_ENTRY_CYCLES = 1
MISPREDICTION_CYCLES = 4  # that show, since the work before the branch goes on

# What each function costs, in simple vector operations. Those that are not listed take one.
FUNCTION_COSTS = {
    "div": 10, "sqrt": 12, "rsqrt": 22, "exp": 15, "log": 36, "tanh": 28, "erf": 30,
    "sigmoid": 27, "sin": 28, "cos": 28, "maximum": 3, "minimum": 3,
    "int8": 8, "int16": 8, "uint8": 8, "uint16": 8, "bool": 2, "bfloat16": 6, "position": 5,
    "halved": 0, "signed": 0, "unsigned": 0,  # these mostly cancel, or become part of a load
    "signed_nibble": 0.5, "nibble": 0.5, "nibbles": 0.5,  # shifts and masks leave the multipliers free
}  # fmt: skip

VECTOR_CYCLES = 0.5  # of one operation or one load, on a core that starts two of each in a cycle

_HALF_WIDTH_CORES = ("znver1", "znver4")  # these run their widest vectors as two halves
_CORES_TO_FILL_MEMORY = 8  # more get no more bandwidth from memory, unless that was measured
# A calibration's kernels do nothing else. A real one gets these shares of their bandwidth from L2, L3
# and memory, and pays so many times their barrier, since data changes cores there too.
_REACHED_SHARES, _BARRIER_FACTOR = (0.7, 0.7, 0.9), 1.5
_MOST_SURPRISE = 4  # a figure further than this factor from the round one is taken for a mishap
_CLOCK_ERROR = 1.25  # a clock that was measured too slow can make a core look so much faster


class Rates(NamedTuple):
    """The speeds that the estimate takes a core to have."""

    cycles_per_s: float = CYCLES_PER_S
    operation_cycles: float = VECTOR_CYCLES  # these two are for one of the widest vectors
    load_cycles: float = VECTOR_CYCLES
    bytes_per_cycle: tuple[float, ...] = (28.0, 14.0, 6.0)  # into L1, L2 and L3
    streaming_cost: float = 1  # of a byte written past the caches, over one that is read
    fork_cycles: float = 4500  # to start and join the threads of a parallel loop
    cores_to_fill_memory: float = _CORES_TO_FILL_MEMORY


@functools.lru_cache(maxsize=64)
def rates_of(target: Target, measured: Calibration | None) -> Rates:
    """Gives a target's rates: those of a calibration, or else round ones for what is described."""
    usual = Rates()
    if measured is None:
        cycles = VECTOR_CYCLES * (2 if target.cpu in _HALF_WIDTH_CORES else 1)
        return usual._replace(operation_cycles=cycles, load_cycles=cycles)
    levels = (measured.l2_bytes, measured.l3_bytes, measured.memory_bytes)
    reached = zip(levels, _REACHED_SHARES, usual.bytes_per_cycle, strict=True)
    barrier = (
        _BARRIER_FACTOR * measured.barrier_cycles if measured.threads > 1 else usual.fork_cycles
    )
    operation_cycles = _whole_ports(1 / measured.multiply_adds)
    # The probe of L1 stays well under its peak on some cores, and cores load as fast as they multiply.
    load_cycles = min(_whole_ports(target.vector_bytes / measured.l1_bytes), operation_cycles)
    return Rates(
        _near(measured.cycles_per_s, usual.cycles_per_s),
        operation_cycles,
        load_cycles,
        tuple(_near(rate * share, round_figure) for rate, share, round_figure in reached),
        _near(measured.memory_bytes / measured.streamed_bytes, usual.streaming_cost),
        _near(barrier, usual.fork_cycles),
        max(measured.threads, _CORES_TO_FILL_MEMORY),
    )


def _near(figure: float, round_figure: float) -> float:
    return min(max(figure, round_figure / _MOST_SURPRISE), round_figure * _MOST_SURPRISE)


def _whole_ports(cycles: float) -> float:
    """Rounds the cycles of an instruction to what a whole number of ports, or a shared one, would give.

    It rounds towards more ports, since a busy sibling thread makes a core look slower than it is.
    """
    possible = [VECTOR_CYCLES * 2.0**power for power in range(-1, 3)]
    return max((own for own in possible if own <= _CLOCK_ERROR * cycles), default=possible[0])
