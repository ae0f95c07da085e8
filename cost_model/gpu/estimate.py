"""The analytical estimate for a GPU: each kernel's busiest unit, its latency, and its waves."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from cost_model.gpu import machine
from cost_model.gpu.patterns import footprint_bytes
from cost_model.gpu.work import GlobalUse, NestCounter, Work
from tensor_ir.plan.gpu.plan import Geometry, GpuPlan
from tensor_ir.plan.nest import Nest, Storage
from tensor_ir.rounding import ceil_div
from tilewright_runtime.tensors import DTYPE_BYTES

_BASE_REGISTERS = 22
_SCATTER = 0.15  # how much memory slows when a block uses only part of each burst
_SHARPNESS = 3  # limits that are close together hinder each other
_SAFE_REGISTER_SHARE = 0.85  # of the limit; past it, spills become likely


@dataclass(frozen=True)
class KernelCost:
    geometry: Geometry
    works: tuple[Work, ...]
    registers: int
    resident_blocks: int  # on one multiprocessor
    waves: float
    l2_bytes: float
    memory_bytes: float
    busy_s: Mapping[str, float]  # by unit; they overlap, so they do not add up
    seconds: float


@dataclass(frozen=True)
class GpuEstimate:
    kernels: tuple[KernelCost, ...]

    @property
    def latency_s(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)


def estimate_gpu(plan: GpuPlan) -> GpuEstimate:
    """For a call that follows another, with constants bound."""
    nests = (nest for launch in plan.run for nest in launch.walk())
    used = {plan.buffers[access.tensor] for nest in nests for access in (*nest.reads, nest.write)}
    working_bytes = sum(b.size_bytes for b in used if b.storage is not Storage.LOCAL)
    missing = min(1, max(0, 2 * working_bytes / plan.target.l2_bytes - 1))
    return GpuEstimate(tuple(_kernel_cost(plan, launch, missing) for launch in plan.run))


def _counted(plan: GpuPlan, nest: Nest, outer: Mapping[str, int]) -> Iterator[NestCounter]:
    """The nest comes first, with the registers that its guests need on top of its own."""
    own = NestCounter(plan, nest, outer)
    yield own
    start, work = len(nest.space.parallel), own.work
    for depth, child in nest.children:
        around = {loop.counter: loop.trips for loop in nest.space.loops[start:depth]}
        guest, *inner = _counted(plan, child, {**outer, **around})
        needed = guest.work.registers + plan.tiles[nest.name].results * (
            depth > nest.space.tile_depth
        )
        if child.is_pack:
            work.kept_registers += guest.work.kept_registers
        else:
            needed += guest.work.kept_registers
        work.registers = max(work.registers, needed)
        yield from (guest, *inner)


def _kernel_cost(plan: GpuPlan, launch: Nest, missing: float) -> KernelCost:
    """`missing` is the share of the tensors that L2 does not keep from call to call."""
    target, geometry = plan.target, plan.geometries[launch.name]
    counters = list(_counted(plan, launch, {}))
    works = tuple(counter.work for counter in counters)
    limit = target.register_limit(geometry.threads)
    wanted = _BASE_REGISTERS + works[0].registers + works[0].kept_registers
    registers = int(min(wanted, limit))
    resident = max(1, target.resident_blocks(geometry.threads, registers, geometry.shared_bytes))
    each = ceil_div(geometry.blocks, target.multiprocessors)  # blocks on the busiest multiprocessor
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
    busy_s = {unit: each * cycles / target.clock_hz for unit, cycles in block_cycles.items()}
    alone = machine.BLOCK_CYCLES + sum(
        work.waiting_cycles + machine.CYCLES_BETWEEN_INSTRUCTIONS * work.instructions / work.warps
        for work in works
    )
    busy_s["latency"] = math.ceil(each / resident) * alone / target.clock_hz
    busy_s["memory bandwidth"] = memory_bytes / (
        machine.MEMORY_EFFICIENCY * target.memory_bytes_per_s
    )
    # Arithmetic instructions are issued too, so only the larger of those two counts.
    apart = [seconds for unit, seconds in busy_s.items() if unit != "arithmetic"]
    apart[0] = max(apart[0], busy_s["arithmetic"])
    seconds = sum(part**_SHARPNESS for part in apart) ** (1 / _SHARPNESS)
    seconds *= 1 + 6 * max(0, wanted / limit - _SAFE_REGISTER_SHARE)
    return KernelCost(
        geometry, works, registers, resident, each / resident, l2_bytes, memory_bytes, busy_s,
        seconds + machine.LAUNCH_S,
    )  # fmt: skip


def _memory_bytes(plan: GpuPlan, launch: Nest, uses: list[GlobalUse], concurrent: int) -> float:
    """Blocks that run at the same time share their reads in L2; a large tensor is gone by the next."""
    wave: dict[str, int] = {}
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
        if buffer.size_bytes <= plan.target.l2_bytes / 4:
            size = min(size, buffer.size_bytes)
        moved.setdefault(use.tensor, []).append(size)
    once = sum(map(max, moved.values()))
    # A second pass over a tensor finds it in L2 only if a whole wave's data fits there.
    lost = min(1, max(0, 2 * once / waves / plan.target.l2_bytes - 0.5))
    return once + lost * (sum(map(sum, moved.values())) - once)
