"""Estimates the cycles of innermost loops and of products, with all their data in the first cache."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tensor_ir.loops.legality import distances
from tensor_ir.loops.sites import Site
from tensor_ir.loops.statements import Body, Statement
from tensor_ir.loops.structure import widths_of
from tensor_ir.loops.tree import Kind, Loop
from tensor_ir.loops.values import LIBRARY_FUNCTIONS, Apply, Element, Number, Value, walk
from tensor_ir.targets.cpu import Target

# What a core does in a cycle.
_LOADS, _STORES, _OPERATIONS, _INSTRUCTIONS = 2, 1, 2.5, 3
_UNALIGNED = 1.1  # the cost of a vector access, since some straddle two lines
_GATHERED = 1.5  # the cost of each lane of a strided one
_WORKING_REGISTERS = 4
_DIVIDE_CYCLES = 5  # for a scalar or a vector alike
_LIBRARY_OPERATIONS = 40
# Latencies in cycles.
_ADD_LATENCY, _DIVIDE_LATENCY, _FORWARDING_LATENCY = 3.5, 14, 6
_LOOP_START_CYCLES, _ACCUMULATOR_CYCLES, _GUARD_CYCLES = 14, 8, 2
_TRIP_CYCLES = 0.25
_PER_COPY = (
    0.006  # of a loop's time, for each vector in its body: for the code's size, and for spills
)
_STALLED_LOAD_LATENCY, _NEAR_TRIPS = (
    16,
    16,
)  # a load that overlaps part of a recent store waits for it
_CHAINED_COPIES = 0.5
_SPILL_PER_REGISTER = 0.5  # loads a trip, for each value beyond the registers

# A kernel's share of the peak, and how many rows, columns and terms its overheads are worth.
_KERNEL_EFFICIENCY = 0.9
_KERNEL_OVERHEADS = (14, 5, 12)
_FUSED_PER_CYCLE = 2


class _Work(NamedTuple):
    """The work of one instance of a statement, apart from its loads and its store."""

    operations: float
    divisions: int


@functools.lru_cache(maxsize=1024)
def _work(statement: Statement) -> _Work:
    nodes = [node for node in dict.fromkeys(walk(statement.value)) if isinstance(node, Apply)]
    divisions = sum(map(_is_division, nodes))
    library = sum(node.function in LIBRARY_FUNCTIONS for node in nodes)
    return _Work(len(nodes) - divisions + library * _LIBRARY_OPERATIONS, divisions)


def _is_division(node: Apply) -> bool:
    return node.function == "sqrt" or (
        node.function == "div" and not isinstance(node.operands[1], Number)
    )


def _latency(value: Value, arrays: frozenset[str]) -> float:
    """Gives the longest path to a value from an element of these arrays, or -inf if there is none."""
    if not isinstance(value, Apply):
        return (
            _FORWARDING_LATENCY
            if isinstance(value, Element) and value.array in arrays
            else -math.inf
        )
    own = _DIVIDE_LATENCY if _is_division(value) else _ADD_LATENCY
    return own + max(_latency(operand, arrays) for operand in value.operands)


def instance_cycles(statement: Statement) -> float:
    """Gives the cycles of a statement that stands in no innermost loop."""
    work = _work(statement)
    return (
        _GUARD_CYCLES + len(statement.accesses) + work.operations + work.divisions * _DIVIDE_CYCLES
    )


def pass_cycles(body: Body, loop: Loop, site: Site, target: Target) -> float:
    """Gives the cycles of one pass through an innermost loop, with all its jammed copies."""
    copies, peeled = math.prod(own.unroll for own in site.jammed), _peeled_share(body, site)
    together = _pass_cycles(body, loop, site, site.jammed, target)
    if not peeled:
        return together
    alone = copies * (_pass_cycles(body, loop, site, [], target) + 2 * _LOOP_START_CYCLES)
    return (1 - peeled) * together + peeled * alone + 2 * copies * _LOOP_START_CYCLES


def _peeled_share(body: Body, site: Site) -> float:
    """Gives the share of the instances that jammed copies run alone, since their inner bounds differ."""
    name = max(site.tiles, key=lambda own: site.tiles[own].size)
    statement, shared = body.named[name], 1.0
    for place, jam in ((n, loop) for n, loop in enumerate(site.loops) if loop.is_jammed):
        moved = jam.row_of[name].affine.counters
        for tiles in (loop for loop in site.loops[:place] if loop.step > 1):
            row = tiles.row_of[name].affine
            slide = sum(abs(row.slope(c) or 0) for c in moved) if row.counters - moved else 0
            shared *= max(0, 1 - slide * (jam.unroll - 1) / tiles.step)
        if any(x.counters & moved and x.counters - moved for x in statement.domain):
            shared *= max(0, 1 - jam.unroll / max(site.tiles[name].sides))
    return 1 - shared


def _pass_cycles(
    body: Body, loop: Loop, site: Site, jammed: Sequence[Loop], target: Target
) -> float:
    statements = [body.named[name] for name in loop.row_of]
    counters = {name: site.tiles[name].counter_of(row) for name, row in loop.rows}
    left = float(max(1 if c is None else site.tiles[name].sides[c] for name, c in counters.items()))
    widths, copies = widths_of(loop, body, target), math.prod(own.unroll for own in jammed)
    is_aligned = bool(widths) or site.are_aligned(body, loop.row_of)
    guards = 0 if is_aligned else _GUARD_CYCLES * copies * len(statements)
    latency, cycles = _trip_latency(loop, site, statements, bool(jammed)), float(_LOOP_START_CYCLES)
    if widths and latency:
        cycles += _ACCUMULATOR_CYCLES * copies * len(statements) * loop.unroll
    for width in (*widths, 1):
        lanes = min(width, widths[-1]) if widths else 1
        busy = _trip_cycles(body, statements, counters, jammed, lanes, target) * width / lanes
        count = left if width == 1 else (left - (width - 1) / 2) / width if left >= width else 0
        cycles += count * max(busy + guards + _TRIP_CYCLES, latency)
        left -= count * width
    return cycles * (1 + _PER_COPY * copies * loop.unroll)


def _trip_latency(
    loop: Loop, site: Site, statements: Sequence[Statement], is_jammed: bool
) -> float:
    """Gives the least cycles that a trip takes because it waits for earlier results."""
    carried = site.pending.carried(loop.row_of)
    between_copies = [
        d for d in site.pending.jammed if is_jammed and d.verbs == ("writes", "reads")
    ]
    if loop.kind is Kind.VECTOR:
        flows = [d for d in (*carried, *between_copies) if d.verbs == ("writes", "reads")]
        if any(0 < distances(d, loop.row_of)[1] < _NEAR_TRIPS for d in flows):
            return (
                _STALLED_LOAD_LATENCY * len(statements) * math.prod(o.unroll for o in site.jammed)
            )
        return _ADD_LATENCY if any(d.is_reduction and d.source is d.sink for d in carried) else 0
    written = frozenset(d.source.target.array for d in carried if d.verbs[0] == "writes")
    own = max(0, *(_latency(statement.value, written) for statement in statements))
    # Copies that wait for each other overlap only as far as the processor looks ahead.
    copies = math.prod(o.unroll for o in site.jammed) if between_copies else 1
    return own * math.pow(copies, _CHAINED_COPIES)


def _trip_cycles(
    body: Body,
    statements: Sequence[Statement],
    counters: dict[str, int | None],
    jammed: Sequence[Loop],
    lanes: int,
    target: Target,
) -> float:
    """Gives the cycles that one vector of every copy keeps the busiest unit of a core."""
    loads, stores, held = dict[Hashable, float](), dict[Hashable, float](), set[Hashable]()
    written = {statement.target.array for statement in statements}
    for statement in statements:
        jams = tuple(
            (max(own.row_of[statement.name].affine.counters, default=-1), own.unroll)
            for own in jammed
        )
        for element, slope, places in _accesses(body, statement, counters[statement.name], jams):
            is_target = element == statement.target
            cost = (
                1
                if lanes == 1 or slope == 0
                else _UNALIGNED
                if slope in (1, -1)
                else _GATHERED * lanes
            )
            if slope == 0 and (element.array not in written or (is_target and lanes > 1)):
                held.update(places)
                continue
            loads |= dict.fromkeys(places if element in statement.reads else (), cost)
            stores |= dict.fromkeys(places if is_target else (), cost)
    copies = math.prod(own.unroll for own in jammed)
    operations, divisions = (
        copies * sum(column) for column in zip(*map(_work, statements), strict=True)
    )
    spilled = max(0, len(held) + _WORKING_REGISTERS - target.vector_registers)
    loaded, stored = sum(loads.values()) + _SPILL_PER_REGISTER * spilled, sum(stores.values())
    busiest = max(
        loaded / _LOADS, stored / _STORES, operations / _OPERATIONS, divisions * _DIVIDE_CYCLES
    )
    return float(max(busiest, (loaded + stored + operations) / _INSTRUCTIONS))


@functools.lru_cache(maxsize=4096)
def _accesses(
    body: Body, statement: Statement, counter: int | None, jams: tuple[tuple[int, int], ...]
) -> list[tuple[Element, int | None, frozenset[Hashable]]]:
    """Gives each access with its stride in the loop, and the addresses that the copies have for it."""
    found = []
    for element in statement.accesses:
        offset = body.offset(element)
        shifts = itertools.product(
            *([n * (offset.slope(c) or 0) for n in range(count)] for c, count in jams)
        )
        stream = hash((element.array, offset.terms))
        places: frozenset[Hashable] = frozenset(
            (stream, offset.constant + sum(own)) for own in shifts
        )
        found.append((element, 0 if counter is None else offset.slope(counter), places))
    return found


def term_cycles(sides: Sequence[int], dtype: str, target: Target) -> float:
    """Gives the cycles for each term of a product's tile, with packing and adding to the target."""
    overhead = sum(worth / side for worth, side in zip(_KERNEL_OVERHEADS, sides, strict=True))
    return (1 + overhead) / (_KERNEL_EFFICIENCY * _FUSED_PER_CYCLE * target.lanes(dtype))
