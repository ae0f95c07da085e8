"""The analytical estimate: instructions, cache traffic and task balance, launch by launch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cost_model import machine
from cost_model.compute import Compute, compute_cost
from cost_model.traffic import Traffic, executions
from tensor_ir.plan.nest import Nest, Plan, Storage
from tensor_ir.targets.cpu import CACHE_LINE_BYTES
from tilewright_runtime.caching import cached_property
from tilewright_runtime.tensors import DTYPE_BYTES

_UNHIDDEN = 0.3  # of the shorter of arithmetic and memory time, what the longer does not hide
_BULK = (
    1.5e-5  # an instruction: of two equal kernels the shorter is kinder to caches and the compiler
)
_STREAM_GAIN = 0.06  # in memory bandwidth, for each further stream
_STRAGGLING = 0.12  # of one task: how long threads wait for the slowest, on a busy machine


class NestCost(NamedTuple):
    nest: Nest
    compute: Compute  # for one run
    cycles: float  # for all


@dataclass(frozen=True)
class LaunchCost:
    nests: tuple[NestCost, ...]
    traffic: Traffic
    traffic_bytes: tuple[float, ...]  # into L1, L2 and L3
    tasks: int
    threads: int
    speedup: float  # from threads
    compute_cycles: float  # these three on the slowest thread
    memory_cycles: tuple[float, ...]
    fork_cycles: float

    @cached_property
    def cycles(self) -> float:
        slowest = max(self.memory_cycles)
        memory = slowest + _UNHIDDEN * (sum(self.memory_cycles) - slowest)
        # Fused stages take turns, so memory idles during some of them, unless those prefetch.
        stages = [nest for nest in self.nests if not nest.nest.is_pack]
        blind = sum(nest.cycles for nest in stages if not nest.nest.memory.prefetch_bytes)
        unhidden = _UNHIDDEN * (
            1 + (len(stages) > 1) * blind / sum(nest.cycles for nest in self.nests)
        )
        overlapped = max(self.compute_cycles, memory) + unhidden * min(self.compute_cycles, memory)
        bulk = 1 + _BULK * sum(nest.compute.instructions for nest in self.nests)
        return overlapped * bulk + self.fork_cycles


@dataclass(frozen=True)
class Estimate:
    launches: tuple[LaunchCost, ...]

    @property
    def latency_s(self) -> float:
        return (sum(launch.cycles for launch in self.launches) + 600) / machine.CYCLES_PER_S


def estimate(plan: Plan) -> Estimate:
    """For a warm call with constants bound."""
    used = {
        access.tensor
        for launch in plan.run
        for nest in launch.walk()
        for access in (*nest.reads, nest.write)
    }
    buffers = [plan.buffers[name] for name in used]
    working_bytes = sum(b.size_bytes for b in buffers if b.storage is not Storage.LOCAL)
    return Estimate(tuple(_launch_cost(plan, launch, working_bytes) for launch in plan.run))


def _nest_costs(plan: Plan, nest: Nest, runs: float) -> Iterator[NestCost]:
    compute = compute_cost(plan, nest)
    yield NestCost(nest, compute, runs * compute.cycles)
    counts = executions(nest) if nest.children else []
    for depth, child in nest.children:
        yield from _nest_costs(plan, child, runs * counts[depth] * child.fresh_share)


def _launch_cost(plan: Plan, launch: Nest, working_bytes: int) -> LaunchCost:
    target, parallel = plan.target, launch.space.parallel
    tasks = math.prod(loop.trips for loop in parallel)
    threads = min(tasks, plan.schedule.threads)
    speedup, fork_cycles = 1.0, 0.0
    if threads > 1:
        work = executions(launch)[len(parallel)]  # in whole tasks
        full_rounds, rest = divmod(work, threads)
        rounds = full_rounds + min(rest, 1)
        speedup = work / (rounds + _STRAGGLING)
        fork_cycles = machine.FORK_CYCLES + machine.CLAIM_CYCLES * min(tasks / threads, 64)

    nests, traffic = tuple(_nest_costs(plan, launch, 1)), Traffic(plan, launch)
    touched = traffic.at(0)
    handed_over = sum(
        f.moved for name, f in touched.items() if plan.buffers[name].storage is Storage.SHARED
    )
    resident = working_bytes / threads + plan.memory.local_bytes
    moved = []
    for cache_bytes in (target.l1_bytes, target.l2_bytes):
        # What fits stays from call to call, except what another core wrote.
        stays = resident <= 0.8 * cache_bytes and traffic.room(0) <= cache_bytes * threads
        moved.append(
            handed_over * (plan.schedule.threads > 1) if stays else traffic.into(cache_bytes)
        )
    shared_bytes = max(target.l3_bytes / 2, target.l2_bytes * threads)
    moved.append(0 if working_bytes <= shared_bytes else traffic.into(shared_bytes / threads))
    if launch.memory.stream:  # the result goes straight to memory, and is not read first
        result_bytes = plan.buffers[launch.write.tensor].size_bytes
        moved = [max(0, size - 2 * result_bytes) for size in moved]
        moved[-1] += result_bytes * _streaming_cost(plan, launch)
    filling = min(
        speedup * (1 + _STREAM_GAIN * (read_streams(plan, launch) - 1)),
        machine.CORES_TO_FILL_MEMORY,
    )
    sharing = (speedup, speedup, filling)
    memory_cycles = tuple(
        size / rate / cores
        for size, rate, cores in zip(moved, machine.BYTES_PER_CYCLE, sharing, strict=True)
    )
    compute_cycles = sum(nest.cycles for nest in nests) / speedup
    return LaunchCost(
        nests,
        traffic,
        tuple(moved),
        tasks,
        threads,
        speedup,
        compute_cycles,
        memory_cycles,
        fork_cycles,
    )


def read_streams(plan: Plan, nest: Nest) -> int:
    """How many distant places the innermost loop reads at once, up to the number that helps."""
    streams = 0
    for read in nest.formula.reads:
        buffer = plan.buffers[read.tensor]
        if buffer.size_bytes > plan.target.l2_bytes:
            slopes = ((loop, buffer.slope(read, loop.axis) or 0) for loop in nest.space.unrolled)
            streams += buffer.streams * math.prod(
                [loop.trips for loop, slope in slopes if slope * loop.step >= 1024]
            )
    return min(max(streams, 1), 4)


def _streaming_cost(plan: Plan, launch: Nest) -> float:
    """Each run of consecutive stores starts and ends in a partial line, which is very slow."""
    space, buffer = launch.space, plan.buffers[launch.write.tensor]
    run = 1
    for loop in reversed(space.loops):
        if loop.trips > 1 and (buffer.slope(launch.write, loop.axis) or 0) * loop.step == run:
            run *= loop.trips
        elif loop.trips > 1:
            break
    return 1 + 6 * CACHE_LINE_BYTES / (run * DTYPE_BYTES[buffer.dtype])
