"""Counts what one block does in one nest."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from cost_model.gpu import machine
from cost_model.gpu.patterns import bank_cycles, footprint_bytes, slopes_of, warp_access
from cost_model.pricing import priced_as
from tensor_ir.expression import IndexTest, IndexValue, Read
from tensor_ir.plan.formula import Apply, Formula
from tensor_ir.plan.gpu.access import Access, asynchronous_width, plan_access
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.plan.nest import Nest, Storage
from tensor_ir.rounding import ceil_div
from tensor_ir.targets.gpu import ACCESS_BYTES, WARP_THREADS
from tilewright_runtime.tensors import DTYPE_BYTES

_LOOP_INSTRUCTIONS = 3
_LOADS_IN_FLIGHT = 16  # of one thread, as far as the compiler moves them ahead


@dataclass
class Work:
    """Instructions are counted once for a whole warp."""

    instructions: float = 0
    arithmetic_cycles: float = 0
    matrix_instructions: float = 0
    access_cycles: float = 0  # in shared memory and L1
    conflict_cycles: float = 0  # the part of those that a better layout would save
    l2_bytes: float = 0
    waiting_cycles: float = 0  # of one warp, for memory and barriers
    warps: int = 0
    registers: float = 0  # while the nest runs
    kept_registers: float = 0  # while its host runs
    widest_bytes: int = 0


@dataclass(frozen=True)
class GlobalUse:
    """One read or write of global memory, and the counters that move it within a block."""

    tensor: str
    slopes: Mapping[str, float]
    trips: Mapping[str, int]


class NestCounter:
    """`outer` has the serial loops of the hosts that enclose the nest."""

    def __init__(self, plan: GpuPlan, nest: Nest, outer: Mapping[str, int]) -> None:
        self._plan, self._nest, self._tile = plan, nest, plan.tiles[nest.name]
        space = nest.space
        self._serial = {loop.counter: loop.trips for loop in space.walking[len(space.parallel) :]}
        self._digits = {d.counter: d.trips for d in self._tile.spread + self._tile.held}
        self._outer, self._runs = outer, math.prod(outer.values())
        self.work = Work(warps=ceil_div(self._tile.threads, WARP_THREADS))
        self.uses: list[GlobalUse] = []

        steps = self._runs * math.prod(self._serial.values())
        outside = space.loops[len(space.parallel) : space.tile_depth]
        tiles = self._runs * math.prod(loop.trips for loop in outside)
        self._issue(steps, _LOOP_INSTRUCTIONS / 2)
        if self._tile.matrix:
            self._count_matrices(steps)
        else:
            self._count_formula(nest.formula, steps, reduces=bool(nest.reducer))
        if nest.reducer:
            self._count_finish(tiles)
        self._count_store(tiles)
        if plan.buffers[nest.write.tensor].storage is Storage.LOCAL:
            barriers = 0.5 if plan.is_prefetched(nest) else 1.5
            self.work.waiting_cycles += self._runs * barriers * machine.BARRIER_CYCLES

    def _issue(self, times: float, instructions: float) -> None:
        self.work.instructions += times * instructions * self.work.warps

    def _points(self, axes: frozenset[str]) -> int:
        return math.prod(digit.trips for digit in self._tile.held if digit.axis in axes)

    def _count_formula(self, formula: Formula, times: float, reduces: bool) -> None:
        nest, work = self._nest, self.work
        operations, integer_operations = 0.0, 0.0
        for step, axes in zip(formula.steps, formula.axes, strict=True):
            if isinstance(step, Apply):
                cost = machine.FUNCTION_COSTS.get(priced_as(formula, step), 1)
                operations += cost * self._points(axes)
            elif isinstance(step, IndexTest | IndexValue) or getattr(step, "border", None):
                integer_operations += 2 * self._points(axes)
        if reduces:  # a product and its sum are one instruction
            fused = self._points(formula.axes[-1]) * bool(formula.factors and nest.reducer == "sum")
            operations += self._points(frozenset(nest.extents)) - fused
        graph = self._plan.graph
        is_integer = graph.dtypes.get(nest.name) == "int32"
        lanes = machine.arithmetic_lanes(self._plan.target, "int32" if is_integer else graph.dtype)
        work.arithmetic_cycles += times * operations * work.warps * WARP_THREADS / lanes
        self._issue(times, operations + integer_operations)
        self._count_loads([read for read in formula.reads if read in nest.reads], times)

    def _count_loads(self, reads: list[Read], times: float) -> None:
        plan, work, held = self._plan, self.work, self._tile.held
        seen: dict[object, set[float]] = {}
        far_loads, live_values, is_asynchronous = 0, 0.0, False
        for read in reads:
            access = plan_access(plan, self._nest, read)
            slopes = slopes_of(access.address)
            offsets: set[float] = {access.address.offset}
            for digit in (digit for digit in held if digit.counter in slopes):
                moves = [n * slopes[digit.counter] for n in range(digit.trips)]
                moves = moves[:: access.width] if digit.counter == access.counter else moves
                offsets = {offset + move for offset in offsets for move in moves}
            known = seen.setdefault((read.tensor, access.address.terms, access.width), set())
            loads, is_new = len(offsets - known), not known
            known |= offsets
            self._count_access(access, slopes, times * loads)
            size = DTYPE_BYTES[access.buffer.dtype]
            if (
                access.buffer.storage is Storage.LOCAL
            ):  # only one step's operands are needed at once
                stepping = (d.trips for d in held if d.reduces and d.counter in slopes)
                along = next(
                    (access.width for d in held if d.counter == access.counter and d.reduces), 1
                )
                live_values += (
                    1.5 * loads * access.width * along / math.prod(stepping) * max(size / 4, 1)
                )
                continue
            far_loads += loads
            live_values += min(loads, _LOADS_IN_FLIGHT) * max(access.width * size / 4, 1)
            if self._nest.is_pack:
                panel = plan_access(plan, self._nest, self._nest.write)
                is_asynchronous = bool(asynchronous_width(plan, self._nest, access, panel))
            if is_new:
                self._count_traffic(read, slopes, size, times)
        if plan.is_prefetched(self._nest):
            work.kept_registers += 2 * far_loads**0.7 + (0 if is_asynchronous else live_values)
            hidden = 0.1 / (plan.buffers[self._nest.name].copies - 1 if is_asynchronous else 1)
            work.waiting_cycles += times * hidden * machine.GLOBAL_LATENCY
            return
        work.registers = max(work.registers, min(live_values, 96))
        # Without a barrier in it, the compiler unrolls a loop and overlaps a few trips.
        overlap = 2 if self._serial and self._nest.reducer and not self._nest.children else 1
        latency = math.ceil(far_loads / _LOADS_IN_FLIGHT) * machine.GLOBAL_LATENCY
        work.waiting_cycles += times * (latency or machine.SHARED_LATENCY * bool(reads)) / overlap

    def _count_access(self, access: Access, slopes: Mapping[str, float], times: float) -> float:
        """Gives the bytes that it moves, in whole sectors."""
        work, cost = self.work, warp_access(self._tile, access, slopes)
        width_bytes = access.width * DTYPE_BYTES[access.buffer.dtype]
        least = max(ceil_div(cost.wanted_bytes, machine.LINE_BYTES), width_bytes // 8)
        is_guarded = any(self._has_edge(axis) for axis in access.guarded)
        extra = 0.3 * (access.buffer.storage is not Storage.LOCAL) + 0.7 * is_guarded
        self._issue(times, 1 + extra + 4 * (not access.address.is_affine))
        work.access_cycles += times * cost.cycles * work.warps
        work.conflict_cycles += times * (cost.cycles - least) * work.warps
        work.widest_bytes = max(work.widest_bytes, width_bytes)
        return times * cost.moved_bytes * work.warps

    def _has_edge(self, axis: str) -> bool:
        last = self._tile.offsets[axis].bounds(self._tile.trips)[1]
        return last >= self._nest.space.ranges[axis].lengths[-1]

    def _count_traffic(
        self, read: Read, slopes: Mapping[str, float], size: int, times: float
    ) -> None:
        in_run = footprint_bytes(slopes, self._digits | self._serial, size)
        by_step = times * footprint_bytes(slopes, self._digits, size)
        self.work.l2_bytes += self._runs * in_run if in_run <= machine.L1_SHARE_BYTES else by_step
        self.uses.append(
            GlobalUse(read.tensor, slopes, {**self._outer, **self._serial, **self._digits})
        )

    def _count_matrices(self, steps: float) -> None:
        tile, work, matrix = self._tile, self.work, self._tile.matrix
        assert matrix is not None
        held = tile.held[:-2]
        products = math.prod(digit.trips for digit in held)
        work.matrix_instructions += steps * products * work.warps
        self._issue(steps, products)
        work.waiting_cycles += steps * machine.SHARED_LATENCY
        for read in self._nest.formula.reads:
            panel, used = self._plan.buffers[read.tensor], read.variables()
            size = DTYPE_BYTES[panel.dtype]
            each = 4 if matrix.row in used else 2
            registers = each * math.prod(digit.trips for digit in held if digit.axis in used)
            own, inner = (
                (panel.slope(read, axis) or 0) * size
                for axis in (matrix.row if each == 4 else matrix.column, matrix.inner)
            )
            if size == 2:  # eight rows of 16 bytes make one register of each lane
                starts, width = [row * max(own, inner) for row in range(8)], ACCESS_BYTES
            else:
                starts, width = [g * own + t * inner for g in range(8) for t in range(4)], size
            cycles = bank_cycles(starts, width, panel.swizzle * size)
            self._issue(steps, registers * ((0.25 if size == 2 else 2) + 0.1 * bool(panel.swizzle)))
            work.access_cycles += steps * registers * cycles * work.warps
            work.conflict_cycles += steps * registers * (cycles - 1) * work.warps
            work.registers += 1.3 * registers / math.prod(d.trips for d in held if d.reduces)
        work.widest_bytes = ACCESS_BYTES

    def _count_finish(self, tiles: float) -> None:
        tile, work, nest = self._tile, self.work, self._nest
        shuffles = sum(bit < WARP_THREADS for bit in tile.reducing_bits)
        partners = 2 ** (len(tile.reducing_bits) - shuffles) - 1
        self._issue(tiles, tile.results * (2 * shuffles + bool(partners)))
        work.access_cycles += tiles * tile.results * (shuffles * work.warps + partners)
        exchange = bool(partners) * 2 * machine.BARRIER_CYCLES + 4 * partners * tile.results
        work.waiting_cycles += tiles * (shuffles * machine.SHARED_LATENCY + exchange)
        operands = work.registers
        if nest.epilogue:
            self._count_formula(nest.epilogue, tiles, reduces=False)
        accumulators = tile.results * DTYPE_BYTES[self._plan.graph.dtypes[nest.name]] / 4
        work.registers = accumulators + max(operands, work.registers / 2)

    def _count_store(self, tiles: float) -> None:
        access = plan_access(self._plan, self._nest, self._nest.write)
        slopes = slopes_of(access.address)
        moved = self._count_access(access, slopes, tiles * self._tile.results / access.width)
        if access.buffer.storage is not Storage.LOCAL:
            self.work.l2_bytes += moved
            trips = {**self._outer, **self._serial, **self._digits}
            self.uses.append(GlobalUse(access.buffer.name, slopes, trips))
