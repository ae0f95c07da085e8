"""The planner for GPUs: from a graph and a schedule to a `GpuPlan`, or a refusal with the reason."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tensor_ir.errors import ScheduleError
from tensor_ir.graph import Graph
from tensor_ir.index import Index
from tensor_ir.plan.assembly import Assembler
from tensor_ir.plan.fusion import Group
from tensor_ir.plan.gpu.handover import with_handover
from tensor_ir.plan.gpu.matrices import check_fragments, matrix_depth
from tensor_ir.plan.gpu.packs import plan_pack
from tensor_ir.plan.gpu.plan import Geometry, GpuPlan, exchange_buffer
from tensor_ir.plan.gpu.tile import Tile, share_tile
from tensor_ir.plan.in_place import check_in_place
from tensor_ir.plan.loops import Rules
from tensor_ir.plan.memory import lay_out
from tensor_ir.plan.nest import Buffer, Loops, Nest, Storage
from tensor_ir.rounding import round_up
from tensor_ir.schedule import LoopKind, MemoryChoices, Pack, Schedule
from tensor_ir.softmax import SOFTMAX_REDUCERS
from tensor_ir.targets.gpu import (
    ACCESS_BYTES,
    BANK_ROW_BYTES,
    MAX_BLOCK_THREADS,
    MAX_BLOCKS,
    WARP_THREADS,
    GpuTarget,
)
from tilewright_runtime.sizes import dims_of
from tilewright_runtime.tensors import DTYPE_BYTES

GPU_RULES = Rules(
    "GPU",
    {LoopKind.BLOCK: 0, LoopKind.SERIAL: 1, LoopKind.MATRIX: 3}
    | dict.fromkeys((LoopKind.WARP, LoopKind.THREAD, LoopKind.UNROLL), 2),
    "block, serial, then any mix of warp, thread and unroll, then matrix",
    ACCESS_BYTES,
    places_inside_accumulators=True,
)
MAX_EMITTED_STEPS = 24_000  # in one nest; more would take NVRTC many seconds
_WORKING_REGISTERS = 16  # that a thread needs beside its accumulators, at the very least
_REGISTER_BYTES = 4


def plan_gpu(graph: Graph, schedule: Schedule, target: GpuTarget) -> GpuPlan:
    """Gives the plan of a schedule. Raises ScheduleError if it is illegal or past the device's limits."""
    if schedule.threads != 1:
        raise ScheduleError("a GPU schedule has threads 1; its loops say how many a block has")
    if graph.is_for_cpus:
        raise ScheduleError(
            f"only a CPU has the rewrite {schedule.rewrites[-1]}; a GPU has matrix loops"
        )
    return _Planner(graph, schedule, target).plan()


class _Planner(Assembler):
    """The assembler for a GPU, which also shares tiles among threads and sizes each launch."""

    def __init__(self, graph: Graph, schedule: Schedule, target: GpuTarget) -> None:
        super().__init__(graph, schedule, GPU_RULES)
        self._target = target
        self._tiles: dict[str, Tile] = {}

    def plan(self) -> GpuPlan:
        bind, run = (tuple(map(self._handed_over, launches)) for launches in self._launches())
        check_in_place(self._graph, run, self._buffers)
        geometries = {launch.name: self._geometry(launch) for launch in bind + run}
        memory = lay_out(bind + run, self._buffers, kept=self._graph.fault)._replace(local_bytes=0)
        return GpuPlan(
            self._graph, self._schedule, self._buffers, bind, run, memory,
            self._target, self._tiles, geometries,
        )  # fmt: skip

    def _check_tile(self, group: Group, space: Loops) -> None:
        name, schedule = group.stage.name, self._stage_schedules[group.stage.name]
        if schedule.memory != MemoryChoices(pad_rows=schedule.memory.pad_rows):
            raise ScheduleError(f"{name}: of the memory choices, a GPU has only pad_rows")
        if space.passes > 1:
            raise ScheduleError(
                f"{name}: on a GPU all reducing loops lie inside the accumulators; to split a "
                f"reduction across blocks, use a split_in rewrite"
            )
        depth = matrix_depth(self._graph, group.stage, schedule, self._target)
        tile = self._tiles[name] = share_tile(name, space, depth)
        if tile.threads > MAX_BLOCK_THREADS:
            raise ScheduleError(
                f"{name}: its loops need {tile.threads:,} threads in a block, and the limit is "
                f"{MAX_BLOCK_THREADS:,}; make some of them serial"
            )
        if group.stage.reducer in SOFTMAX_REDUCERS and tile.reducing_bits:
            raise ScheduleError(f"{name}: threads cannot share the reduced axis of a softmax")
        points = math.prod(digit.trips for digit in tile.held)
        epilogue_steps = len(group.epilogue.steps) if group.epilogue else 0
        work = points * len(group.formula.steps) + tile.results * epilogue_steps
        if points > 1 and work > MAX_EMITTED_STEPS:
            raise ScheduleError(f"{name}: a thread's tile unrolls to {points} copies; unroll less")

    def _plan_pack(self, stage: str, pack: Pack, inlined: frozenset[str]) -> tuple[Nest, Buffer]:
        self._placement.check_depth(f"{stage}: a pack", stage, pack.depth)
        launch = self._placement.launch_of(stage)
        threads = self._block_threads(
            name for name in self._placed if self._placement.launch_of(name) == launch
        )
        copy, panel = plan_pack(self._graph, stage, pack, self._tiles[stage], inlined, threads)
        self._tiles[copy.name] = share_tile(copy.name, copy.space)
        return copy, panel

    def _handed_over(self, nest: Nest) -> Nest:
        """Gives a nest in which each product on tensor cores takes an unpacked read from registers."""
        if not nest.children:
            return nest
        nest = replace(nest, children=tuple((d, self._handed_over(c)) for d, c in nest.children))
        if self._tiles[nest.name].matrix:
            stage, packs = self._graph.stage[nest.name], self._stage_schedules[nest.name].packs
            for number, read in enumerate(stage.reads):
                if all(pack.read != number for pack in packs):
                    nest = with_handover(nest, read, self._tiles)
                    buffer = self._buffers[read.tensor]
                    self._buffers[read.tensor] = replace(buffer, storage=Storage.REGISTERS)
        return nest

    def _block_threads(self, nests: Iterator[str]) -> int:
        """Gives the size of a block that runs these nests: whole warps, enough for the widest."""
        return round_up(max(self._tiles[name].threads for name in nests), WARP_THREADS)

    def _geometry(self, launch: Nest) -> Geometry:
        """Checks a launch against the device's limits, and gives its blocks, threads and shared memory."""
        nests = list(launch.walk())
        threads = self._block_threads(nest.name for nest in nests)
        offsets, shared_bytes = {}, 0
        for nest in nests:
            self._check_registers(nest, threads)
            self._check_prefetching(nest)
            check_fragments(nest, self._tiles[nest.name], self._buffers)
            for buffer in self._shared_buffers(nest):
                offsets[buffer.name] = shared_bytes
                shared_bytes += round_up(buffer.size_bytes, BANK_ROW_BYTES)
        if shared_bytes > self._target.shared_bytes:
            raise ScheduleError(
                f"{launch.name}: a block needs {shared_bytes:,} bytes of shared memory, and "
                f"{self._target.name} has {self._target.shared_bytes:,}; use smaller steps"
            )
        blocks = math.prod(loop.trips for loop in launch.space.parallel)
        if blocks > MAX_BLOCKS:
            raise ScheduleError(f"{launch.name}: {blocks:,} blocks are too many; use larger steps")
        trips = tuple(self._block_trips(launch.space))
        return Geometry(blocks, threads, shared_bytes, offsets, trips)

    def _block_trips(self, space: Loops) -> Iterator[int]:
        """Gives the trips of each block loop. The first on an axis covers only a call's own length.

        Where that length depends on data, the host cannot know it, and spare blocks end at once.
        """
        known = {dim.name for dim in self._graph.dims}
        lengths = {
            axis: length
            for axis, covered in space.ranges.items()
            for length in (limit.as_size for limit in covered.limits)
            if length is not None and known.issuperset(dim.name for dim in dims_of(length))
        }
        for loop in space.parallel:
            if loop.trips > 1 and loop.axis in lengths:
                yield (lengths.pop(loop.axis) + loop.step - 1) // loop.step
            else:
                yield loop.trips

    def _shared_buffers(self, nest: Nest) -> Iterator[Buffer]:
        """Gives the buffers that a nest fills in shared memory.

        If the nest reduces across warps, this also adds the buffer in which they exchange their
        results.
        """
        tile, written = self._tiles[nest.name], self._buffers[nest.write.tensor]
        if written.storage is Storage.LOCAL:
            yield written
        if tile.reduces_across_warps:
            name, size = exchange_buffer(nest.name), (tile.results * tile.threads,)
            dtype = self._graph.dtypes[nest.name]
            self._buffers[name] = Buffer.box(name, Storage.LOCAL, dtype, (Index(),), size)
            yield self._buffers[name]

    def _check_registers(self, nest: Nest, threads: int) -> None:
        """Refuses a reduction whose accumulators leave a thread too few registers to work with."""
        if not nest.reducer:
            return
        result_bytes = DTYPE_BYTES[self._graph.dtypes[nest.name]]
        held = self._tiles[nest.name].results * result_bytes // _REGISTER_BYTES
        if held + _WORKING_REGISTERS > (limit := self._target.register_limit(threads)):
            raise ScheduleError(
                f"{nest.name}: the accumulators take {held} registers, and with {threads} threads "
                f"each has {limit} in all; unroll less"
            )

    def _check_prefetching(self, consumer: Nest) -> None:
        """Checks that each of a nest's packs that has several buffers can be fetched ahead."""
        for depth, pack in consumer.children:
            copies = self._buffers[pack.write.tensor].copies
            if copies == 1:
                continue
            if not depth or consumer.space.loops[depth - 1].kind is not LoopKind.SERIAL:
                raise ScheduleError(
                    f"{consumer.name}: a pack with several buffers lies directly inside a serial loop"
                )
            sources = {read.tensor for read in pack.reads}
            for other_depth, other in consumer.children:
                theirs = self._buffers[other.write.tensor].copies
                if other_depth == depth and theirs not in (1, copies):
                    raise ScheduleError(
                        f"{consumer.name}: packs at one depth have one buffer, or the same number"
                    )
                if other_depth >= depth and other.write.tensor in sources:
                    raise ScheduleError(
                        f"{consumer.name}: {other.name} is computed in the loop that would fetch it "
                        f"ahead; give its pack one buffer"
                    )
