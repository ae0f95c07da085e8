"""Estimates a CPU plan's latency from its instructions, cache traffic and task balance.

A launch is a nest at the root of the plan, with all that is placed inside it. Launches run one
after another. Within each, arithmetic (`compute`) and the moving of data (`traffic`) partly
overlap. The shares and the costs of instructions are round values near a fit to the shipped trials.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cost_model import machine
from cost_model.compute import Compute, compute_cost
from cost_model.conditions import USUAL_CONDITIONS, Conditions
from cost_model.traffic import Traffic, executions
from tensor_ir.plan.nest import Nest, Plan, Storage
from tensor_ir.targets.cpu import CACHE_LINE_BYTES
from tilewright_runtime.caching import cached_property
from tilewright_runtime.tensors import DTYPE_BYTES

_UNHIDDEN = 0.4  # of the shorter of arithmetic and memory time, what the longer does not hide
_LEVEL_SHARE = 0.5  # of each cache level's time, what does not overlap that of the others
# A byte that is loaded again costs this share of its first load. Arithmetic hides most reloads, and
# a real cache keeps a part of what outgrows it.
_RELOAD_SHARE = 0.2
# Of two kernels that are otherwise equal, the shorter is kinder to the caches and the compiler.
_SLOWDOWN_PER_INSTRUCTION = 5e-6
_STRAGGLING = 0.12  # of one task: how long threads wait for the slowest, on a busy machine
_MOST_CLAIMS = 64  # of one thread, which claims several tasks at a time when there are many
_RESIDENT_SHARE = 0.8  # data that takes no more of a cache than this stays there between calls
_USABLE_L3_SHARE = 0.5
_STREAM_GAIN = 0.06  # in memory bandwidth, for each further stream
_MOST_STREAMS = 4
_DISTANT_ELEMENTS = 1024  # reads that lie this far apart are separate streams
_PARTIAL_LINE_COST = 6  # in whole lines, for each run of streaming stores


class NestCost(NamedTuple):
    """The cost of one nest's instructions within a launch."""

    nest: Nest
    compute: Compute  # of one run
    cycles: float  # of all its runs, added up over the threads


@dataclass(frozen=True)
class LaunchCost:
    """The cost of one launch, and the parts that it is made of."""

    nests: tuple[NestCost, ...]
    traffic: Traffic
    traffic_bytes: tuple[float, ...]  # into L1, L2 and L3
    cold_bytes: float  # of constants that it reads, if those come from memory on each call
    tasks: int
    threads: int
    speedup: float  # from threads
    compute_cycles: float  # these three are on the slowest thread
    memory_cycles: tuple[float, ...]  # to fill L1, L2 and L3
    fork_cycles: float

    @cached_property
    def cycles(self) -> float:
        """Gives the longer of arithmetic and memory time, with the part of the other that shows."""
        memory, unhidden = _LEVEL_SHARE * sum(self.memory_cycles), _UNHIDDEN
        stages = [cost for cost in self.nests if not cost.nest.is_pack]
        if len(stages) > 1:
            # Fused stages take turns, so memory idles during some of them, unless those prefetch.
            idle = sum(cost.cycles for cost in stages if not cost.nest.memory.prefetch_bytes)
            unhidden *= 1 + idle / sum(cost.cycles for cost in self.nests)
        overlapped = max(self.compute_cycles, memory) + unhidden * min(self.compute_cycles, memory)
        instructions = sum(cost.compute.instructions for cost in self.nests)
        return overlapped * (1 + _SLOWDOWN_PER_INSTRUCTION * instructions) + self.fork_cycles


@dataclass(frozen=True)
class Estimate:
    """An estimate is the cost of each launch of a CPU plan."""

    launches: tuple[LaunchCost, ...]
    rates: machine.Rates

    @property
    def latency_s(self) -> float:
        cycles = sum(launch.cycles for launch in self.launches) + machine.CALL_CYCLES
        return cycles / self.rates.cycles_per_s


def estimate(plan: Plan, conditions: Conditions = USUAL_CONDITIONS) -> Estimate:
    """Estimates a call that follows another, so that the constants are bound."""
    used = {
        access.tensor
        for launch in plan.run
        for nest in launch.walk()
        for access in (*nest.reads, nest.write)
    }
    buffers = [plan.buffers[name] for name in used]
    working_bytes = sum(b.size_bytes for b in buffers if b.storage is not Storage.LOCAL)
    rates = machine.rates_of(plan.target, conditions.calibration)
    cold = plan.graph.constants if conditions.has_cold_weights else frozenset()
    cold |= {b.name for b in buffers if cold and b.storage is Storage.PACKED}
    launches = (_launch_cost(plan, launch, working_bytes, rates, cold) for launch in plan.run)
    return Estimate(tuple(launches), rates)


def _nest_costs(plan: Plan, nest: Nest, runs: float, rates: machine.Rates) -> Iterator[NestCost]:
    """Yields the cost of a nest that runs `runs` times, and then those of the nests inside it."""
    compute, runs = compute_cost(plan, nest, rates), runs * nest.space.triangle_share
    yield NestCost(nest, compute, runs * compute.cycles)
    counts = executions(nest) if nest.children else []
    for depth, child in nest.children:
        yield from _nest_costs(plan, child, runs * counts[depth] * child.fresh_share, rates)


def _launch_cost(
    plan: Plan, launch: Nest, working_bytes: int, rates: machine.Rates, cold: frozenset[str]
) -> LaunchCost:
    """Estimates one launch.

    `working_bytes` is all that a call touches, but for local buffers. The `cold` ones are in no cache.
    """
    parallel = launch.space.parallel
    tasks = math.prod(loop.trips for loop in parallel)
    threads = min(tasks, plan.schedule.threads)
    speedup, fork_cycles = 1.0, 0.0
    if threads > 1:
        work = executions(launch)[len(parallel)]  # in whole tasks
        full_rounds, rest = divmod(work, threads)
        rounds = full_rounds + min(rest, 1)
        speedup = work / (rounds + _STRAGGLING)
        claims = min(tasks / threads, _MOST_CLAIMS)
        fork_cycles = rates.fork_cycles + machine.CLAIM_CYCLES * claims

    nests, traffic = tuple(_nest_costs(plan, launch, 1, rates)), Traffic(plan, launch)
    moved = _moved_bytes(plan, launch, traffic, working_bytes, threads, rates)
    first_loads = {
        name: min(footprint.moved_bytes, plan.buffers[name].size_bytes)
        for name, footprint in traffic.at(0).items()
        if plan.buffers[name].storage is not Storage.LOCAL
    }
    first_bytes = sum(first_loads.values())
    cold_bytes = sum(first_loads[name] for name in cold.intersection(first_loads))
    moved = tuple(max(size * launch.space.triangle_share, cold_bytes) for size in moved)
    stream_gain = 1 + _STREAM_GAIN * (read_streams(plan, launch) - 1)
    # Each core has its own L1 and L2, but all of them share the bandwidth of memory.
    speedups = (speedup, speedup, min(speedup * stream_gain, rates.cores_to_fill_memory))
    memory_cycles = tuple(
        (size - (1 - _RELOAD_SHARE) * max(size - first_bytes, 0)) / rate / cores
        for size, rate, cores in zip(moved, rates.bytes_per_cycle, speedups, strict=True)
    )
    compute_cycles = sum(cost.cycles for cost in nests) / speedup
    return LaunchCost(
        nests,
        traffic,
        moved,
        cold_bytes,
        tasks,
        threads,
        speedup,
        compute_cycles,
        memory_cycles,
        fork_cycles,
    )


def _moved_bytes(
    plan: Plan,
    launch: Nest,
    traffic: Traffic,
    working_bytes: int,
    threads: int,
    rates: machine.Rates,
) -> tuple[float, ...]:
    """Gives the bytes that a launch moves into L1, L2 and L3, over all its threads."""
    target = plan.target
    touched = traffic.at(0)
    between_cores = 0.0  # what fits stays from call to call, except what another core wrote
    if plan.schedule.threads > 1:
        between_cores = sum(
            footprint.moved_bytes
            for name, footprint in touched.items()
            if plan.buffers[name].storage is Storage.SHARED
        )
    thread_bytes = working_bytes / threads + plan.memory.local_bytes
    moved = []
    for cache_bytes in (target.l1_bytes, target.l2_bytes):
        stays = (
            thread_bytes <= _RESIDENT_SHARE * cache_bytes
            and traffic.occupied_bytes(0) <= cache_bytes * threads
        )
        moved.append(between_cores if stays else traffic.into(cache_bytes))
    last_level_bytes = max(target.l3_bytes * _USABLE_L3_SHARE, target.l2_bytes * threads)
    stays = working_bytes <= last_level_bytes
    moved.append(0 if stays else traffic.into(last_level_bytes / threads))
    if launch.memory.stream:  # the result goes straight to memory, and is not read first
        result_bytes = plan.buffers[launch.write.tensor].size_bytes
        moved = [max(0, size - 2 * result_bytes) for size in moved]
        moved[-1] += result_bytes * rates.streaming_cost * _streaming_cost(plan, launch)
    return tuple(moved)


def read_streams(plan: Plan, nest: Nest) -> int:
    """Counts the distant places that the innermost loop reads at once, up to the number that helps."""
    streams = 0
    for read in nest.formula.reads:
        buffer = plan.buffers[read.tensor]
        if buffer.size_bytes > plan.target.l2_bytes:
            slopes = ((loop, buffer.slope(read, loop.axis) or 0) for loop in nest.space.unrolled)
            streams += buffer.streams * math.prod(
                [loop.trips for loop, slope in slopes if slope * loop.step >= _DISTANT_ELEMENTS]
            )
    return min(max(streams, 1), _MOST_STREAMS)


def _streaming_cost(plan: Plan, launch: Nest) -> float:
    """Gives what a byte of streaming stores costs, relative to one in a whole line.

    Each run of consecutive stores starts and ends in a partial line, which is very slow.
    """
    space, buffer = launch.space, plan.buffers[launch.write.tensor]
    run = 1
    for loop in reversed(space.loops):
        if loop.trips > 1 and (buffer.slope(launch.write, loop.axis) or 0) * loop.step == run:
            run *= loop.trips
        elif loop.trips > 1:
            break
    return 1 + _PARTIAL_LINE_COST * CACHE_LINE_BYTES / (run * DTYPE_BYTES[buffer.dtype])
