"""Estimates the cycles that a nest's instructions take when all of its data is in L1.

The unit of counting is a step: one run of the unrolled, vectorised body of the register tile. A
step takes as long as the busiest of the arithmetic units, the load ports and instruction issue. To
the steps are added the storing of each finished reduction, and the loops around the tile.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple, cast

from codegen.lowering.functions import LARGEST_MULTIPLIED_EXPONENT
from cost_model import machine
from cost_model.pricing import priced_as
from cost_model.words import later_parts, outer_steps, run_length, shift_steps, word_operations
from tensor_ir.expression import DISPLACED, WORD, Const, IndexTest, IndexValue, Read
from tensor_ir.instructions.costs import spare_registers, update_cost
from tensor_ir.instructions.table import WORD_BYTES
from tensor_ir.plan.formula import Apply, Formula
from tensor_ir.plan.nest import SHARED_PARTS, Nest, Plan, Storage, is_shuffled_slope
from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import LoopKind
from tilewright_runtime.caching import Memo
from tilewright_runtime.tensors import DTYPE_BYTES

# These count simple vector operations.
_INDEX_OPERATIONS = 2.0  # to compute or test an index
_MASKING_OPERATIONS, _EMULATED_MASKING_OPERATIONS = 3.0, 6.0  # for a read that may pass a border
_GATHER_ADDRESS_OPERATIONS = 8  # for an access whose lanes are not evenly spaced
_INTEGER_UPDATE_OPERATIONS = 1  # beyond one, to multiply int32 and add the product
_RESIZING_OPERATIONS = 2.5  # to make a word of neighbours that do not fill just one
_EXTREME_OPERATIONS = 3  # to update a maximum or a minimum

# These count aligned loads of a whole vector.
_BROADCAST_LOADS = 0.6
_LOADS_PER_STRIDE = 1.5  # of a strided vector that is loaded whole and shuffled
_GATHER_LOADS_PER_LANE = 2.0
_STORE_LOADS = 3  # what a store costs
_SPILL_LOADS = 3  # for each use of a register that has spilled

_ALIGNED_BYTES = 16  # a wider vector of a caller's array may straddle two cache lines
_STRADDLING_BYTES = 96  # such a vector costs one more load for each this many of its bytes
_TRANSPOSE_SHUFFLES_PER_LEVEL, _TRANSPOSE_SHUFFLES_PER_LOAD = 1.5, 0.5

_UNHIDDEN_SHARE = 0.15  # of the shorter of arithmetic and load time, what the longer does not hide
_SHUFFLE_SHARE = 0.5  # of an arithmetic unit's time, since shuffles have ports of their own too
_FORMULA_STEPS_PER_REGISTER = 8  # a longer formula needs more registers for its temporaries
_DRAINING_LATENCIES = 1  # of an FMA, waited for at the end of each pass of a reduction
_FORWARDING_LATENCIES = 2  # of an FMA, waited for when a recurrence passes through memory
_PREDICTED_TRIPS = 24  # the end of a longer loop is mispredicted
_TRIP_CYCLES = 0.5
_NEST_CYCLES = 5  # of any run of a nest
_EDGE_CODE_SHARE = 0.7  # the code of an edge tile, relative to that of the whole tile


class Compute(NamedTuple):
    """The cost of one run of a nest without its children, and the counts that it comes from."""

    cycles: float
    step_share: float  # of those cycles, the share that is spent in steps
    operations: float  # these three are of one step
    loads: float
    shuffles: float
    accumulators: float  # vectors; without a reduction, those that one step computes
    spilled: float  # registers
    lane_use: float  # the share of the vectors' lanes that hold an element
    steps_per_tile: float  # between starting a tile's accumulators and storing them
    passes: float  # into how many the outer loops split a reduction
    instructions: float  # in the nest's code


_recent = Memo[Compute](SHARED_PARTS)


class _Work(NamedTuple):
    """A count of vector instructions. `memory` is in loads, and covers stores too."""

    operations: float = 0
    memory: float = 0
    shuffles: float = 0

    def plus(self, other: "_Work", times: float = 1) -> "_Work":
        return _Work(
            self[0] + other[0] * times, self[1] + other[1] * times, self[2] + other[2] * times
        )


@functools.lru_cache(maxsize=4096)
def _operations(
    formula: Formula, whole: frozenset[str], block_steps: float
) -> tuple[tuple[frozenset[str], float], ...]:
    """Gives a formula's arithmetic in simple operations, summed by the axes that it depends on.

    A test of axes that the tile holds `whole` is decided by the compiler, so it costs nothing.
    Neither does a choice by such a test. What lies outside an inner sum is shared by `block_steps`.
    """
    costs: dict[frozenset[str], float] = {}
    decided, outer, shifts = set(), outer_steps(formula), shift_steps(formula)
    for number, (step, axes) in enumerate(zip(formula.steps, formula.axes, strict=True)):
        if isinstance(step, IndexTest) and axes <= whole:
            decided.add(number)
        if number in decided or (isinstance(step, Apply) and step.arguments[0] in decided):
            continue
        cost = 0.0
        if number in shifts:
            continue
        if isinstance(step, IndexValue | IndexTest):
            cost = _INDEX_OPERATIONS
        elif isinstance(step, Apply):
            cost = _function_operations(formula, step)
        costs[axes] = costs.get(axes, 0) + cost / (block_steps if number in outer else 1)
    return tuple(costs.items())


def _function_operations(formula: Formula, step: Apply) -> float:
    if step.function == WORD:
        return word_operations(formula, step)
    if step.function == "pow":
        exponent = formula.steps[step.arguments[-1]]
        if isinstance(exponent, Const):
            return _power_operations(exponent.value)
    return machine.FUNCTION_COSTS.get(priced_as(formula, step), 1)


def _power_operations(exponent: float) -> float:
    """Counts the operations of a power: squarings and a root if they will do, or else a logarithm."""
    costs, size = machine.FUNCTION_COSTS, abs(exponent)
    if size > LARGEST_MULTIPLIED_EXPONENT or 2 * size % 1:
        return costs["log"] + costs["exp"]
    return math.log2(max(size, 1)) + costs["sqrt"] * bool(size % 1) + costs["div"] * (exponent < 0)


@functools.lru_cache(maxsize=4096)
def _loads(formula: Formula) -> list[tuple[Read, frozenset[str], frozenset[str]]]:
    """Gives each read of a formula, the axes that it depends on, and those along which data moves it."""
    loads = []
    for number, (step, axes) in enumerate(zip(formula.steps, formula.axes, strict=True)):
        if isinstance(step, Read) and number not in formula.tables | later_parts(formula):
            loads.append((step, axes, frozenset[str]()))
        elif isinstance(step, Apply) and step.function == DISPLACED:
            table, offset = step.arguments
            loads.append((cast("Read", formula.steps[table]), axes, formula.axes[offset]))
    return loads


class _Tile:
    """A nest's register tile, with edge tiles averaged in. It counts and times the tile's work."""

    def __init__(self, plan: Plan, nest: Nest, rates: machine.Rates) -> None:
        self._plan, space = plan, nest.space
        self.vector, self.lanes = (space.vector.axis if space.vector else ""), space.lanes
        self.counts: dict[str, int] = {}  # how many tiles cover each axis
        self.copies: dict[str, float] = {}  # how many times an average tile is unrolled along each
        self.lane_use = 1.0
        for axis, size in space.spans[0].items():
            width = space.tile_lengths[axis][0] if axis in space.tile_lengths else 1
            units = size  # elements, or vectors along the vector axis
            if space.vector and axis == self.vector:
                units = ceil_div(size, space.vector.trips)
                self.lane_use = size / (units * self.lanes)
            self.counts[axis] = ceil_div(size, width)
            if units > self.counts[axis]:
                self.copies[axis] = units / self.counts[axis]
        self.reduced = {loop.axis for loop in space.loops if loop.reduces}
        self.result_copies = {a: n for a, n in self.copies.items() if a not in self.reduced}
        self.result_vector = "" if self.vector in self.reduced else self.vector
        self.results = math.prod(self.result_copies.values())  # vectors that one tile stores
        inner = () if nest.is_pack else plan.graph.stage[nest.name].inner_axes
        self._block_steps = math.prod(self.counts[axis] for axis in inner)
        cases = () if nest.is_pack else plan.graph.stage[nest.name].cases
        self._whole = frozenset(a for a in cases if self.counts[a] == 1 and a != self.vector)
        vector_bytes = self.lanes * DTYPE_BYTES[plan.graph.lane_dtype]
        self._operation_cycles, self._load_cycles = rates.operation_cycles, rates.load_cycles
        if (
            vector_bytes < plan.target.vector_bytes
        ):  # a core that halves its widest vectors takes these whole
            self._operation_cycles = self._load_cycles = min(
                machine.VECTOR_CYCLES, rates.operation_cycles
            )

    def cycles(self, work: _Work) -> float:
        """Gives the cycles that the busiest unit needs for some work."""
        arithmetic = (work.operations + _SHUFFLE_SHARE * work.shuffles) * self._operation_cycles
        memory = work.memory * self._load_cycles
        issue = sum(work) / machine.INSTRUCTIONS_PER_CYCLE
        return max(arithmetic, memory, issue) + _UNHIDDEN_SHARE * min(arithmetic, memory)

    def formula_work(
        self, formula: Formula, copies: Mapping[str, float], vector: str, skipped: str = ""
    ) -> _Work:
        """Counts one evaluation of a formula over the tile. Reads of `skipped` are in registers."""
        costs = _operations(formula, self._whole, self._block_steps)
        seldom = [formula.steps[number] for number in outer_steps(formula)]
        operations = sum([cost * _repeats(axes, copies) for axes, cost in costs])
        memory = shuffles = 0.0
        for read, axes, scattered in _loads(formula):
            if read.tensor != skipped:
                load = self._access_work(read, copies, vector, run_length(formula, read))
                times = _repeats(axes, copies) / (self._block_steps if read in seldom else 1)
                if vector in scattered:
                    load = self._gather_work(_GATHER_ADDRESS_OPERATIONS)
                operations += load.operations * times
                memory += load.memory * times
                shuffles += load.shuffles * times
        return _Work(operations, memory, shuffles)

    def store_work(self, write: Read) -> _Work:
        """Counts the storing of all the tile's results."""
        operations, memory, shuffles = self._access_work(
            write, self.result_copies, self.result_vector
        )
        results = self.results
        return _Work(operations * results, _STORE_LOADS * memory * results, shuffles * results)

    def _access_work(
        self, read: Read, copies: Mapping[str, float], vector: str, run: int = 1
    ) -> _Work:
        """Counts the load of one vector: a broadcast, a plain load, shuffles or a gather.

        `run` is the number of neighbours that each lane takes, for a word.
        """
        buffer, lanes = self._plan.buffers[read.tensor], self.lanes
        slope = buffer.slope(read, vector)
        masking = 0.0
        if read.border:
            has_masks = self._plan.target.has_masks
            masking = _MASKING_OPERATIONS if has_masks else _EMULATED_MASKING_OPERATIONS
        if (
            run > 1 and run * DTYPE_BYTES[buffer.dtype] != WORD_BYTES
        ):  # its parts change their width
            masking += _RESIZING_OPERATIONS
        if slope == 0:
            return _Work(masking, _BROADCAST_LOADS)
        if slope == run:  # the caller's arrays are seldom aligned, so wide vectors straddle lines
            vector_bytes = run * lanes * DTYPE_BYTES[buffer.dtype]
            if buffer.storage is Storage.ARGUMENT and vector_bytes > _ALIGNED_BYTES:
                return _Work(masking, 1 + vector_bytes / _STRADDLING_BYTES)
            return _Work(masking, 1.0)
        if slope is not None and is_shuffled_slope(slope):
            pieces = abs(slope)
            return _Work(masking * pieces, pieces * _LOADS_PER_STRIDE, pieces)
        if slope is not None and not read.border:
            for axis, count in copies.items():
                if axis != vector and buffer.slope(read, axis) == 1:  # the tile is transposed
                    width = min(count, lanes)
                    shuffles = _TRANSPOSE_SHUFFLES_PER_LEVEL * math.log2(width + 1)
                    shuffles += _TRANSPOSE_SHUFFLES_PER_LOAD * lanes / width
                    return _Work(0, lanes / width, shuffles)
        addressing = _GATHER_ADDRESS_OPERATIONS if slope is None else 0
        return _Work().plus(self._gather_work(masking + addressing), run)

    def _gather_work(self, operations: float) -> _Work:
        return _Work(operations, _GATHER_LOADS_PER_LANE * self.lanes, self.lanes)


def _repeats(axes: frozenset[str], copies: Mapping[str, float]) -> float:
    """Counts how often the unrolled tile computes a value that depends on these axes."""
    return math.prod([count for axis, count in copies.items() if axis in axes])


def compute_cost(plan: Plan, nest: Nest, rates: machine.Rates) -> Compute:
    """Estimates one run of a nest, without its children."""
    key = (plan.target, rates, nest.own_parts(plan.buffers))
    return _recent.get(key, lambda: _compute_cost(plan, nest, rates))


def _compute_cost(plan: Plan, nest: Nest, rates: machine.Rates) -> Compute:
    space, tile = nest.space, _Tile(plan, nest, rates)
    points = math.prod(tile.copies.values())  # vectors that one step computes
    steps = math.prod(tile.counts.values())
    result_tiles = math.prod(n for axis, n in tile.counts.items() if axis not in tile.reduced)
    body = tile.formula_work(nest.formula, tile.copies, tile.vector)
    storing = tile.store_work(nest.write)
    if nest.reducer:
        accumulators = tile.results
        if tile.vector in tile.reduced:
            accumulators *= tile.copies.get(tile.vector, 1)
        spilled = _spilled_registers(plan, nest, tile.vector)
        spill_loads = _SPILL_LOADS * spilled * points / accumulators
        body = body.plus(_Work(_update_operations(plan, nest) * points, spill_loads))
        # Each update of an accumulator has to wait for the one before.
        step_cycles = max(tile.cycles(body), machine.FMA_LATENCY * points / accumulators)
        finish_cycles = _finish_cycles(nest, tile, storing, accumulators)
    else:
        accumulators, spilled, finish_cycles = points, 0, 0.0
        step_cycles = max(tile.cycles(body.plus(storing)), _recurrence_cycles(plan, nest, tile))
    total = steps * step_cycles + result_tiles * finish_cycles + _loop_cycles(nest) + _NEST_CYCLES
    edge_tiles = math.prod(map(len, space.tile_lengths.values())) - 1
    return Compute(
        cycles=total,
        step_share=steps * step_cycles / total,
        operations=body.operations,
        loads=body.memory,
        shuffles=body.shuffles + storing.shuffles,
        accumulators=accumulators,
        spilled=spilled,
        lane_use=tile.lane_use,
        steps_per_tile=steps / result_tiles / space.passes,
        passes=space.passes,
        instructions=(sum(body) + sum(storing)) * (1 + _EDGE_CODE_SHARE * edge_tiles),
    )


def _update_operations(plan: Plan, nest: Nest) -> float:
    """Counts the operations that put one term into an accumulator."""
    if nest.reducer != "sum":
        return _EXTREME_OPERATIONS
    if (stage := plan.graph.stage[nest.name]).instruction:  # the formula has counted one for it
        return update_cost(stage, plan.target) - 1
    if stage.term != stage.body or plan.graph.dtypes[nest.name] == plan.graph.dtype:
        return 0 if nest.formula.factors else 1  # a product and its addition are one FMA
    return _INTEGER_UPDATE_OPERATIONS if nest.formula.factors else 1


def _spilled_registers(plan: Plan, nest: Nest, vector: str) -> int:
    """Counts the vector registers that a reduction's tile needs beyond those of the target."""
    trips = [loop.trips for loop in nest.space.unrolled if not loop.reduces or loop.axis == vector]
    operands = math.prod(trips[1:]) if len(trips) > 1 else 0  # held across the outer axis
    temporaries = 1 + len(nest.formula.steps) // _FORMULA_STEPS_PER_REGISTER
    if (stage := plan.graph.stage[nest.name]).instruction or stage.fields:
        temporaries = 1 + spare_registers(stage, plan.target)
    return max(0, math.prod(trips) + operands + temporaries - plan.target.vector_registers)


def _finish_cycles(nest: Nest, tile: _Tile, storing: _Work, accumulators: float) -> float:
    """Gives the cycles that one tile of a reduction takes outside its steps.

    Each pass combines and stores the accumulators, and each but the first also reads the partial
    results. The epilogue runs once.
    """
    passes, closing = nest.space.passes, storing.plus(_Work(accumulators))
    if tile.vector in tile.reduced:  # the lanes are combined by halving, with a shuffle each time
        halvings = tile.results * math.log2(tile.lanes)
        if nest.reducer != "sum":
            halvings *= 2  # a maximum or a minimum is dearer than an addition
        closing = closing.plus(_Work(operations=1, shuffles=1), halvings)
    cycles = passes * (tile.cycles(closing) + machine.FMA_LATENCY * _DRAINING_LATENCIES)
    cycles += (passes - 1) * tile.cycles(storing)
    if nest.epilogue:
        work = tile.formula_work(nest.epilogue, tile.result_copies, tile.result_vector, nest.name)
        cycles += tile.cycles(work)
    return cycles


def _recurrence_cycles(plan: Plan, nest: Nest, tile: _Tile) -> float:
    """Gives the least cycles of a step that reads what the step before has stored, or else 0."""
    carried = None if nest.is_pack else plan.graph.stage[nest.name].carried_axes
    if not carried:
        return 0
    outer = [loop for loop in nest.space.loops[: nest.space.tile_depth] if loop.trips > 1]
    if not outer or outer[-1].axis not in carried:
        return 0
    chain = math.prod(count for axis, count in tile.copies.items() if axis in carried)
    return machine.FMA_LATENCY * (chain + _FORWARDING_LATENCIES)


def _loop_cycles(nest: Nest) -> float:
    """Gives the cycles of entering, counting and leaving the loops that are not unrolled."""
    cycles, entries = 0.0, 1.0
    for loop in nest.space.loops:
        if loop.kind in (LoopKind.SERIAL, LoopKind.PARALLEL) and loop.trips > 1:
            leaving = machine.MISPREDICTION_CYCLES if loop.trips > _PREDICTED_TRIPS else 0
            cycles += entries * (machine.LOOP_ENTRY_CYCLES + leaving + _TRIP_CYCLES * loop.trips)
            entries *= loop.trips
    return cycles
