"""Estimates a GPU plan's latency, a kernel at a time.

Each unit of the GPU is busy for some time with a kernel's blocks. Those times overlap, so the
kernel takes a little longer than the longest of them. A wave is the blocks that are resident at
once.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from cost_model.gpu import machine
from cost_model.gpu.patterns import footprint_bytes
from cost_model.gpu.work import GlobalUse, NestCounter, Work
from tensor_ir.plan.gpu.plan import Geometry, GpuPlan
from tensor_ir.plan.nest import Nest
from tensor_ir.rounding import ceil_div
from tilewright_runtime.tensors import DTYPE_BYTES

_BASE_REGISTERS = 22  # that a thread needs besides those which `Work` counts
_SCATTER = 0.15  # how much memory slows when a block uses only part of each burst
_SHARPNESS = 3  # the power of the norm over the units' times; close limits hinder each other
_SAFE_REGISTER_SHARE = 0.85  # of the limit; past it, spills become likely
_SPILL_SLOWDOWN = 6  # times the share of the limit by which the registers pass that
_KEPT_L2_SHARE = 0.25  # a tensor that takes no more of L2 than this is read from memory only once


@dataclass(frozen=True)
class KernelCost:
    """The cost of one CUDA kernel, and the parts that it is made of."""

    geometry: Geometry
    works: tuple[Work, ...]  # one for each nest, with the outermost first
    registers: int  # of one thread
    resident_blocks: int  # on one multiprocessor
    waves: float
    l2_bytes: float  # between L2 and the multiprocessors
    memory_bytes: float  # between memory and L2
    busy_s: Mapping[str, float]  # by unit; they overlap, so they do not add up
    seconds: float


@dataclass(frozen=True)
class GpuEstimate:
    """A GPU estimate is the cost of each kernel of a plan. They run one after another."""

    kernels: tuple[KernelCost, ...]

    @property
    def latency_s(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)


def estimate_gpu(plan: GpuPlan) -> GpuEstimate:
    """Estimates a call that follows another, so that L2 is warm and the constants are bound."""
    nests = (nest for launch in plan.run for nest in launch.walk())
    used = {plan.buffers[access.tensor] for nest in nests for access in (*nest.reads, nest.write)}
    working_bytes = sum(b.size_bytes for b in used if b.storage.is_global)
    # L2 keeps all the tensors if they fill at most half of it, and none once they fill it.
    missing = min(1, max(0, 2 * working_bytes / plan.target.l2_bytes - 1))
    return GpuEstimate(tuple(_kernel_cost(plan, launch, missing) for launch in plan.run))


def _counted(plan: GpuPlan, nest: Nest, outer: Mapping[str, int]) -> Iterator[NestCounter]:
    """Yields the counter of a nest, and then those of the producers and packs inside it.

    The first one's registers are raised to what the others need while they run inside it.
    """
    own = NestCounter(plan, nest, outer)
    yield own
    start, work = len(nest.space.parallel), own.work
    for depth, child in nest.children:
        around = {loop.counter: own.serial[loop.counter] for loop in nest.space.loops[start:depth]}
        producer, *inner = _counted(plan, child, {**outer, **around})
        needed = producer.work.registers
        if depth > nest.space.tile_depth:  # the consumer's accumulators are live meanwhile
            needed += plan.tiles[nest.name].results
        if child.is_pack:
            work.kept_registers += producer.work.kept_registers
        else:
            needed += producer.work.kept_registers
        work.registers = max(work.registers, needed)
        yield from (producer, *inner)


def _kernel_cost(plan: GpuPlan, launch: Nest, missing: float) -> KernelCost:
    """Estimates one kernel. `missing` is the share of the tensors that L2 loses between calls."""
    target, geometry = plan.target, plan.geometries[launch.name]
    counters = list(_counted(plan, launch, {}))
    works = tuple(counter.work for counter in counters)
    limit = target.register_limit(geometry.threads)
    wanted = _BASE_REGISTERS + works[0].registers + works[0].kept_registers
    registers = int(min(wanted, limit))
    resident = max(1, target.resident_blocks(geometry.threads, registers, geometry.shared_bytes))
    most_blocks = ceil_div(geometry.blocks, target.multiprocessors)  # on one multiprocessor
    waves = most_blocks / resident
    l2_bytes = geometry.blocks * sum(work.l2_bytes for work in works)
    uses = [use for counter in counters for use in counter.uses]
    memory_bytes = missing * _memory_bytes(plan, launch, uses, resident * target.multiprocessors)
    block_cycles = {
        "issuing instructions": sum(work.instructions for work in works) / machine.SCHEDULERS,
        "arithmetic": sum(work.arithmetic_cycles for work in works),
        "tensor cores": sum(work.matrix_instructions for work in works)
        / machine.matrix_instructions_per_cycle(target),
        "shared memory and L1": sum(work.access_cycles for work in works),
        "L2 bandwidth": l2_bytes / geometry.blocks / machine.L2_BYTES_PER_CYCLE,
        "starting blocks": machine.CYCLES_BETWEEN_BLOCKS,
    }
    busy_s = {unit: most_blocks * cycles / target.clock_hz for unit, cycles in block_cycles.items()}
    lone_block_cycles = machine.BLOCK_CYCLES + sum(
        work.waiting_cycles + machine.CYCLES_BETWEEN_INSTRUCTIONS * work.instructions / work.warps
        for work in works
    )
    busy_s["latency"] = math.ceil(waves) * lone_block_cycles / target.clock_hz
    busy_s["memory bandwidth"] = memory_bytes / (
        machine.MEMORY_EFFICIENCY * target.memory_bytes_per_s
    )
    seconds = _overlapped_s(busy_s)
    seconds *= 1 + _SPILL_SLOWDOWN * max(0, wanted / limit - _SAFE_REGISTER_SHARE)
    seconds += machine.LAUNCH_S
    return KernelCost(
        geometry, works, registers, resident, waves, l2_bytes, memory_bytes, busy_s, seconds
    )


def _overlapped_s(busy_s: Mapping[str, float]) -> float:
    """Gives a soft maximum of the units' times."""
    limits = dict(busy_s)
    # Arithmetic instructions are issued too, so only the larger of those two counts.
    arithmetic_s = limits.pop("arithmetic")
    limits["issuing instructions"] = max(limits["issuing instructions"], arithmetic_s)
    return float(sum(seconds**_SHARPNESS for seconds in limits.values()) ** (1 / _SHARPNESS))


def _memory_bytes(plan: GpuPlan, launch: Nest, uses: list[GlobalUse], concurrent: int) -> float:
    """Gives the bytes that a kernel moves between memory and an L2 that starts empty.

    The `concurrent` blocks of one wave share their reads in L2. A large tensor is gone by the next
    wave.
    """
    wave: dict[str, int] = {}  # the trips of each block loop that one wave covers
    for loop in reversed(launch.space.parallel):
        wave[loop.counter] = max(1, min(loop.trips, round(concurrent / math.prod(wave.values()))))
    waves = plan.geometries[launch.name].blocks / math.prod(wave.values())
    moved: dict[str, list[float]] = {}
    for use in uses:
        buffer = plan.buffers[use.tensor]
        element_bytes = DTYPE_BYTES[buffer.dtype]
        size = waves * footprint_bytes(use.slopes, {**use.trips, **wave}, element_bytes)
        in_bursts = footprint_bytes(use.slopes, use.trips, element_bytes, machine.BURST_BYTES)
        size *= (in_bursts / footprint_bytes(use.slopes, use.trips, element_bytes)) ** _SCATTER
        if buffer.size_bytes <= plan.target.l2_bytes * _KEPT_L2_SHARE:
            size = min(size, buffer.size_bytes)
        moved.setdefault(use.tensor, []).append(size)
    once = sum(map(max, moved.values()))
    # A second pass over a tensor finds it in L2 only if a whole wave's data fits there.
    lost = min(1, max(0, 2 * once / waves / plan.target.l2_bytes - 0.5))
    return once + lost * (sum(map(sum, moved.values())) - once)
