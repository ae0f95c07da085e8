"""Estimates the cycles of innermost loops and of products, with all their data in the first cache."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tensor_ir.loops.sites import Site
from tensor_ir.loops.statements import Body, Statement
from tensor_ir.loops.structure import widths_of
from tensor_ir.loops.tree import Loop
from tensor_ir.loops.values import LIBRARY_FUNCTIONS, Apply, Element, Number, Value, walk
from tensor_ir.targets.cpu import Target

# What a core does in a cycle.
_LOADS, _STORES, _OPERATIONS, _INSTRUCTIONS = 2, 1, 2.5, 4
_UNALIGNED = 1.3  # the cost of a vector access, since some straddle two lines
_DIVIDE_CYCLES = 5  # for a scalar or a vector alike
_LIBRARY_OPERATIONS = 40
# Latencies in cycles.
_ADD_LATENCY, _DIVIDE_LATENCY, _FORWARDING_LATENCY = 3.5, 14, 6
_LOOP_START_CYCLES, _ACCUMULATOR_CYCLES, _GUARD_CYCLES = 14, 8, 2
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
    statements = [body.named[name] for name in loop.row_of]
    counters = {name: site.tiles[name].counter_of(row) for name, row in loop.rows}
    trips = max(site.tiles[name].sides[c] if c is not None else 1 for name, c in counters.items())
    is_uniform = len({(frozenset(s.domain), loop.row_of[s.name].shift) for s in statements}) == 1
    has_holes = any(
        c is not None and x.slope(c) is None
        for s in statements
        for x in s.domain
        for c in [counters[s.name]]
    )
    widths = widths_of(loop, body, target) if is_uniform and not has_holes else ()
    carried = site.pending.carried(loop.row_of)
    if widths:
        latency = (
            _ADD_LATENCY if any(d.is_reduction and d.source is d.sink for d in carried) else 0.0
        )
    else:
        written = frozenset(d.source.target.array for d in carried if d.verbs[0] == "writes")
        latency = max(0, *(_latency(statement.value, written) for statement in statements))
    copies = math.prod(own.unroll for own in site.jammed)
    cycles = _LOOP_START_CYCLES + (
        _ACCUMULATOR_CYCLES * copies * len(statements) if widths and latency else 0
    )
    left = float(trips)
    for width in (*widths, 1):
        lanes = min(width, widths[-1]) if widths else 1
        busy = _trip_cycles(body, statements, counters, site, lanes, target) * width / lanes
        guards = 0 if is_uniform else _GUARD_CYCLES * copies * len(statements)
        count = (
            left if width == 1 else max(0, (left - (width - 1) / 2) / width) if left >= width else 0
        )
        cycles += count * max(busy + guards + 0.25, latency)
        left -= count * width
    return cycles


def _trip_cycles(
    body: Body,
    statements: Sequence[Statement],
    counters: dict[str, int | None],
    site: Site,
    lanes: int,
    target: Target,
) -> float:
    """Gives the cycles that one vector of every copy keeps the busiest unit of a core."""
    loads, stores, operations, divisions, held = dict[Element, float](), 0.0, 0.0, 0.0, 0.0
    written = {statement.target.array for statement in statements}
    for statement in statements:
        jams = [(own.row_of[statement.name].affine.counters, own.unroll) for own in site.jammed]
        counter, copies = counters[statement.name], math.prod(unroll for _, unroll in jams)
        for element in statement.accesses:
            offset = body.arrays[element.array].offset(element.subscripts)
            slope = 0 if counter is None else offset.slope(counter)
            distinct = math.prod(unroll for moved, unroll in jams if moved & offset.counters)
            cost = distinct * (
                1 if lanes == 1 or slope == 0 else _UNALIGNED if slope in (1, -1) else 1.5 * lanes
            )
            if slope == 0 and (
                element.array not in written or (element == statement.target and lanes > 1)
            ):
                held += distinct
                continue
            stores += cost if element == statement.target else 0
            if element in statement.reads:
                loads[element] = cost
        operations += copies * _work(statement).operations
        divisions += copies * _work(statement).divisions
    loaded = sum(loads.values()) + _SPILL_PER_REGISTER * max(0, held + 4 - target.vector_registers)
    busiest = max(
        loaded / _LOADS, stores / _STORES, operations / _OPERATIONS, divisions * _DIVIDE_CYCLES
    )
    return max(busiest, (loaded + stores + operations) / _INSTRUCTIONS)


def term_cycles(sides: Sequence[int], dtype: str, target: Target) -> float:
    """Gives the cycles for each term of a product's tile, with packing and adding to the target."""
    overhead = sum(worth / side for worth, side in zip(_KERNEL_OVERHEADS, sides, strict=True))
    return (1 + overhead) / (_KERNEL_EFFICIENCY * _FUSED_PER_CYCLE * target.lanes(dtype))
