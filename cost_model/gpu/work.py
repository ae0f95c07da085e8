"""Counts what one block does in one nest: its instructions, accesses, waits and registers.

A step is one trip of the innermost serial loop, in which each thread runs its unrolled elements.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from cost_model.gpu import machine
from cost_model.gpu.patterns import bank_cycles, footprint_bytes, slopes_of, warp_access
from cost_model.pricing import priced_as
from tensor_ir.expression import IndexTest, IndexValue, Read
from tensor_ir.plan.formula import Apply, Formula
from tensor_ir.plan.gpu.access import Access, asynchronous_width, plan_access, trading_lanes
from tensor_ir.plan.gpu.masks import visible_trips
from tensor_ir.plan.gpu.matrices import is_loadable
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.plan.gpu.tile import Tile
from tensor_ir.plan.nest import Nest, Storage
from tensor_ir.rounding import ceil_div
from tensor_ir.softmax import SOFTMAX_REDUCERS
from tensor_ir.targets.gpu import ACCESS_BYTES, WARP_THREADS
from tilewright_runtime.tensors import DTYPE_BYTES

# These count instructions.
_LOOP_INSTRUCTIONS = 1.5  # for each step
_INDEX_INSTRUCTIONS = 2  # to compute or test an index
_GLOBAL_ADDRESS_INSTRUCTIONS = 0.3  # these three come on top of a load or a store
_GUARD_INSTRUCTIONS = 0.7
_NON_AFFINE_ADDRESS_INSTRUCTIONS = 4
_LDMATRIX_INSTRUCTIONS = 0.25  # for each register of a fragment; one ldmatrix fills four
_TF32_ROUNDING_INSTRUCTIONS = 1
_SWIZZLE_INSTRUCTIONS = 0.1
_SCORE_INSTRUCTIONS = (
    6  # of a softmax: its share of the maximum, its weight, and the weight's total
)
_ROW_INSTRUCTIONS, _ROW_SHUFFLES = 10, 2  # in each step of a softmax
_TRADE_INSTRUCTIONS = 2  # for each result, in each round in which lanes trade them

# These say how long a warp waits.
_LOADS_IN_FLIGHT = 16  # of one thread, as far as the compiler moves them ahead
_OVERLAPPED_TRIPS = 2  # of a loop that the compiler unrolls
_BARRIERS, _PREFETCHED_BARRIERS = 1.5, 0.5  # for each filling of a buffer in shared memory
_UNHIDDEN_LATENCY_SHARE = 0.1  # of a load that runs ahead of its use
_PARTIAL_RESULT_CYCLES = 4  # to take in one value from another warp

# These say how many registers a thread needs.
_REGISTERS_PER_OPERAND = 1.5  # for each register that one step loads from shared memory
_REGISTERS_PER_FRAGMENT = 1.3  # for each register of one step's tensor-core fragments
_MOST_OPERAND_REGISTERS = 96
_PREFETCH_REGISTERS = 2  # that a prefetch keeps besides its values, times a power of its loads
_PREFETCH_EXPONENT = 0.7

# The fragments of a tensor-core instruction: a warp's lanes form 8 groups of 4.
_ROW_OPERAND_REGISTERS, _COLUMN_OPERAND_REGISTERS = 4, 2
_GROUPS, _GROUP_LANES = 8, 4


@dataclass
class Work:
    """The work of one block in one nest. An instruction counts once for a whole warp."""

    instructions: float = 0
    arithmetic_cycles: float = 0
    matrix_instructions: float = 0
    access_cycles: float = 0  # in shared memory and L1
    conflict_cycles: float = 0  # the part of those that a better layout would save
    l2_bytes: float = 0
    waiting_cycles: float = 0  # of one warp, for memory and barriers
    warps: int = 0
    registers: float = 0  # of one thread, while the nest runs
    kept_registers: float = 0  # that a prefetching pack keeps while its consumer runs
    widest_bytes: int = 0  # of one thread's loads and stores


@dataclass(frozen=True)
class GlobalUse:
    """One read or write of global memory, and the counters that move it within a block."""

    tensor: str
    slopes: Mapping[str, float]
    trips: Mapping[str, int]


class NestCounter:
    """Counts one nest into `work`, and lists its `uses` of global memory.

    `outer` has the trips of the serial loops that enclose the nest in its consumers, and `serial` gets
    those of its own.
    """

    def __init__(self, plan: GpuPlan, nest: Nest, outer: Mapping[str, int]) -> None:
        self._plan, self._nest, self._tile = plan, nest, plan.tiles[nest.name]
        space = nest.space
        serial = range(len(space.parallel), len(space.walking))
        self.serial = {space.loops[n].counter: visible_trips(plan.graph, nest, n) for n in serial}
        self._digits = {d.counter: d.trips for d in self._tile.spread + self._tile.held}
        self._outer, self._runs = outer, math.prod(outer.values())
        self.work = Work(warps=ceil_div(self._tile.threads, WARP_THREADS))
        self.uses: list[GlobalUse] = []

        steps = self._runs * math.prod(self.serial.values())
        outside = space.loops[len(space.parallel) : space.tile_depth]
        tiles = self._runs * math.prod(loop.trips for loop in outside)
        self._issue(steps, _LOOP_INSTRUCTIONS)
        if self._tile.matrix:
            self._count_matrices(steps)
        else:
            self._count_formula(nest.formula, steps, reduces=bool(nest.reducer))
        if nest.reducer in SOFTMAX_REDUCERS:
            self._count_softmax(steps)
        if nest.reducer:
            self._count_finish(tiles)
        if plan.buffers[nest.write.tensor].storage is not Storage.REGISTERS:
            self._count_store(tiles)
        if plan.buffers[nest.write.tensor].storage is Storage.LOCAL:
            barriers = _PREFETCHED_BARRIERS if plan.is_prefetched(nest) else _BARRIERS
            self.work.waiting_cycles += self._runs * barriers * machine.BARRIER_CYCLES

    def _issue(self, times: float, instructions: float) -> None:
        """Counts some instructions that every warp runs `times` times."""
        self.work.instructions += times * instructions * self.work.warps

    def _points(self, axes: frozenset[str]) -> int:
        """Counts how many values a thread computes in one step, of one that depends on these axes."""
        return math.prod(digit.trips for digit in self._tile.held if digit.axis in axes)

    def _count_formula(self, formula: Formula, times: float, reduces: bool) -> None:
        """Counts the arithmetic and the loads of a formula that runs `times` times."""
        nest, work = self._nest, self.work
        operations, integer_operations = 0.0, 0.0
        for step, axes in zip(formula.steps, formula.axes, strict=True):
            if isinstance(step, Apply):
                cost = machine.FUNCTION_COSTS.get(priced_as(formula, step), 1)
                operations += cost * self._points(axes)
            elif isinstance(step, IndexTest | IndexValue) or getattr(step, "border", None):
                integer_operations += _INDEX_INSTRUCTIONS * self._points(axes)
        if reduces:
            operations += self._points(frozenset(nest.extents))
            if formula.factors and nest.reducer == "sum":  # a product and its addition are one FMA
                operations -= self._points(formula.axes[-1])
        graph = self._plan.graph
        is_integer = graph.dtypes.get(nest.name) == "int32"
        lanes = machine.arithmetic_lanes(self._plan.target, "int32" if is_integer else graph.dtype)
        work.arithmetic_cycles += times * operations * work.warps * WARP_THREADS / lanes
        self._issue(times, operations + integer_operations)
        self._count_loads([read for read in formula.reads if read in nest.reads], times)

    def _count_loads(self, reads: list[Read], times: float) -> None:
        """Counts a formula's loads, with the registers that they fill and the wait for them."""
        plan, nest, work = self._plan, self._nest, self.work
        loaded: dict[object, set[float]] = {}  # reads that differ only by an offset share loads
        global_loads, live_registers, is_asynchronous = 0, 0.0, False
        for read in reads:
            access = plan_access(plan, nest, read)
            slopes = slopes_of(access.address)
            offsets = self._offsets(access, slopes)
            known = loaded.setdefault((read.tensor, access.address.terms, access.width), set())
            loads, is_new = len(offsets - known), not known
            known |= offsets
            self._count_access(self._tile, access, slopes, times * loads)
            if access.buffer.storage is Storage.LOCAL:
                live_registers += self._operand_registers(access, slopes, loads)
                continue
            size = DTYPE_BYTES[access.buffer.dtype]
            global_loads += loads
            registers_per_load = max(access.width * size / machine.REGISTER_BYTES, 1)
            live_registers += min(loads, _LOADS_IN_FLIGHT) * registers_per_load
            if nest.is_pack:
                panel = plan_access(plan, nest, nest.write)
                is_asynchronous = bool(asynchronous_width(plan, nest, access, panel))
            if is_new:
                self._count_traffic(read, slopes, size, times)
        if plan.is_prefetched(nest):
            self._count_prefetch(times, global_loads, live_registers, is_asynchronous)
            return
        work.registers = max(work.registers, min(live_registers, _MOST_OPERAND_REGISTERS))
        # Without a barrier in it, the compiler unrolls a loop and overlaps a few trips.
        overlap = _OVERLAPPED_TRIPS if self.serial and nest.reducer and not nest.children else 1
        if global_loads:
            latency = ceil_div(global_loads, _LOADS_IN_FLIGHT) * machine.GLOBAL_LATENCY
        else:
            latency = machine.SHARED_LATENCY if reads else 0
        work.waiting_cycles += times * latency / overlap

    def _offsets(self, access: Access, slopes: Mapping[str, float]) -> set[float]:
        """Gives the distinct offsets at which one thread starts a load in one step."""
        offsets: set[float] = {access.address.offset}
        for digit in self._tile.held:
            if digit.counter in slopes:
                span = access.span if digit.counter == access.counter else 1
                moves = [n * slopes[digit.counter] for n in range(0, digit.trips, span)]
                offsets = {offset + move for offset in offsets for move in moves}
        return offsets

    def _operand_registers(self, access: Access, slopes: Mapping[str, float], loads: int) -> float:
        """Gives the registers that loads from shared memory occupy.

        Of an unrolled reduction only one term's operands are needed at once, unless one wide load
        brings in several terms.
        """
        reducing = [digit for digit in self._tile.held if digit.reduces]
        terms = math.prod(digit.trips for digit in reducing if digit.counter in slopes)
        is_wide_along_terms = any(digit.counter == access.counter for digit in reducing)
        terms_at_once = access.width if is_wide_along_terms else 1
        per_element = max(DTYPE_BYTES[access.buffer.dtype] / machine.REGISTER_BYTES, 1)
        return _REGISTERS_PER_OPERAND * loads * access.width * terms_at_once / terms * per_element

    def _count_prefetch(
        self, times: float, global_loads: int, live_registers: float, is_asynchronous: bool
    ) -> None:
        """Counts the registers and the wait of a pack that runs ahead of its consumer.

        An asynchronous copy passes through no registers, and runs further ahead with more copies of
        its panel.
        """
        kept = _PREFETCH_REGISTERS * global_loads**_PREFETCH_EXPONENT
        unhidden = _UNHIDDEN_LATENCY_SHARE
        if is_asynchronous:
            unhidden /= self._plan.buffers[self._nest.name].copies - 1
        else:
            kept += live_registers
        self.work.kept_registers += kept
        self.work.waiting_cycles += times * unhidden * machine.GLOBAL_LATENCY

    def _count_access(
        self, tile: Tile, access: Access, slopes: Mapping[str, float], times: float
    ) -> float:
        """Counts a load or store that runs `times` times, and gives the bytes that it moves."""
        work, cost = self.work, warp_access(tile, access, slopes)
        width_bytes = access.width * DTYPE_BYTES[access.buffer.dtype]
        least = max(
            ceil_div(cost.wanted_bytes, machine.LINE_BYTES),
            width_bytes // machine.LANE_BYTES_PER_CYCLE,
        )
        instructions = 1.0
        if access.buffer.storage.is_global:
            instructions += _GLOBAL_ADDRESS_INSTRUCTIONS
        if any(self._has_edge(axis) for axis in access.guarded):
            instructions += _GUARD_INSTRUCTIONS
        if not access.address.is_affine and access.repeats == 1:
            instructions += _NON_AFFINE_ADDRESS_INSTRUCTIONS
        self._issue(times, instructions)
        work.access_cycles += times * cost.cycles * work.warps
        work.conflict_cycles += times * (cost.cycles - least) * work.warps
        work.widest_bytes = max(work.widest_bytes, width_bytes)
        return times * cost.moved_bytes * work.warps

    def _has_edge(self, axis: str) -> bool:
        """Says whether the tile can reach past the end of an axis, so that accesses need a guard."""
        last = self._tile.offsets[axis].bounds(self._tile.trips)[1]
        space = self._nest.space
        return last >= space.ranges[axis].lengths[-1] or axis in space.ranged

    def _count_traffic(
        self, read: Read, slopes: Mapping[str, float], size: int, times: float
    ) -> None:
        """Counts a read's bytes from L2: once for each run of the nest if they fit in L1, else each
        step.
        """
        in_run = footprint_bytes(slopes, self._digits | self.serial, size)
        by_step = times * footprint_bytes(slopes, self._digits, size)
        self.work.l2_bytes += self._runs * in_run if in_run <= machine.L1_SHARE_BYTES else by_step
        self.uses.append(
            GlobalUse(read.tensor, slopes, {**self._outer, **self.serial, **self._digits})
        )

    def _count_matrices(self, steps: float) -> None:
        """Counts a nest's tensor-core instructions, and the loads of their fragments from shared
        memory.
        """
        tile, work, matrix = self._tile, self.work, self._tile.matrix
        assert matrix is not None
        held = tile.instructions
        products = math.prod(digit.trips for digit in held)
        work.matrix_instructions += steps * products * work.warps
        self._issue(steps, products)
        work.waiting_cycles += steps * machine.SHARED_LATENCY
        for read in self._nest.formula.reads:
            panel, used = self._plan.buffers[read.tensor], read.variables()
            size = DTYPE_BYTES[panel.dtype]
            if matrix.row in used:
                own_axis, registers = matrix.row, _ROW_OPERAND_REGISTERS
            else:
                own_axis, registers = matrix.column, _COLUMN_OPERAND_REGISTERS
            registers *= math.prod(digit.trips for digit in held if digit.axis in used)
            if panel.storage is Storage.REGISTERS:  # each register is one conversion
                self._issue(steps, registers)
                work.registers += registers
                continue
            own = (panel.slope(read, own_axis) or 0) * size
            inner = (panel.slope(read, matrix.inner) or 0) * size
            if is_loadable(
                matrix, read, panel
            ):  # eight rows of 16 bytes make one register of each lane
                starts = [row * max(own, inner) for row in range(_GROUPS)]
                width, instructions = ACCESS_BYTES, _LDMATRIX_INSTRUCTIONS
            else:
                starts = [g * own + t * inner for g in range(_GROUPS) for t in range(_GROUP_LANES)]
                width, instructions = size, 1
            if panel.dtype == "float32":
                instructions += _TF32_ROUNDING_INSTRUCTIONS
            if panel.swizzle:
                instructions += _SWIZZLE_INSTRUCTIONS
            cycles = bank_cycles(starts, width, panel.swizzle * size)
            self._issue(steps, registers * instructions)
            work.access_cycles += steps * registers * cycles * work.warps
            work.conflict_cycles += steps * registers * (cycles - 1) * work.warps
            terms = math.prod(digit.trips for digit in held if digit.reduces)
            work.registers += _REGISTERS_PER_FRAGMENT * registers / terms
        work.widest_bytes = ACCESS_BYTES

    def _count_softmax(self, steps: float) -> None:
        """Counts the fading of the accumulators in each step, and on tensor cores the weights too."""
        tile, instructions = self._tile, float(self._tile.results)
        if tile.matrix:
            axes = self._plan.graph.stage[self._nest.name].reads[0].variables()
            held = tile.as_row_operand(axes).held
            rows = math.prod(digit.trips for digit in held if digit.axis != tile.matrix.inner)
            instructions += _SCORE_INSTRUCTIONS * math.prod(digit.trips for digit in held)
            instructions += _ROW_INSTRUCTIONS * rows
            self.work.waiting_cycles += steps * _ROW_SHUFFLES * machine.SHARED_LATENCY
        self._issue(steps, instructions)

    def _count_finish(self, tiles: float) -> None:
        """Counts the end of each tile of a reduction: combining the threads' results, and the
        epilogue.

        Threads of one warp combine by shuffles, and partners in other warps through shared memory.
        """
        tile, work, nest = self._tile, self.work, self._nest
        shuffles = sum(bit < WARP_THREADS for bit in tile.reducing_bits)
        partners = 2 ** (len(tile.reducing_bits) - shuffles) - 1
        instructions, exchange = 2 * shuffles, 0  # each shuffle is followed by an update
        if partners:
            instructions += 1
            exchange = 2 * machine.BARRIER_CYCLES + _PARTIAL_RESULT_CYCLES * partners * tile.results
        self._issue(tiles, tile.results * instructions)
        work.access_cycles += tiles * tile.results * (shuffles * work.warps + partners)
        work.waiting_cycles += tiles * (shuffles * machine.SHARED_LATENCY + exchange)
        operands = work.registers
        if nest.epilogue:
            self._count_formula(nest.epilogue, tiles, reduces=False)
        result_bytes = tile.results * DTYPE_BYTES[self._plan.graph.dtypes[nest.name]]
        accumulators = result_bytes / machine.REGISTER_BYTES
        work.registers = accumulators + max(operands, work.registers / 2)

    def _count_store(self, tiles: float) -> None:
        """Counts the storing of each tile's results."""
        tile, lanes = self._tile, trading_lanes(self._plan, self._nest)
        if lanes > 1:
            tile = tile.as_stored(lanes)
            self._issue(tiles, _TRADE_INSTRUCTIONS * math.log2(lanes) * tile.results)
        access = plan_access(self._plan, self._nest, self._nest.write, tile)
        slopes = slopes_of(access.address)
        moved = self._count_access(tile, access, slopes, tiles * tile.results / access.width)
        if access.buffer.storage.is_global:
            self.work.l2_bytes += moved
            digits = {digit.counter: digit.trips for digit in tile.spread + tile.held}
            trips = {**self._outer, **self.serial, **digits}
            self.uses.append(GlobalUse(access.buffer.name, slopes, trips))
