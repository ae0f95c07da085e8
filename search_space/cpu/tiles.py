"""Ranks the register tiles that suit a nest, by what they load, reuse and waste.

A tile is some vectors along one axis, repeated along one more, its partner. The classic tile of a
matrix product is 2 vectors along the columns with 6 rows as the partner.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from search_space.cpu.draft import Tile
from search_space.cpu.ranges import unsuited_vector_axes
from tensor_ir.expression import Read
from tensor_ir.instructions.costs import spare_registers
from tensor_ir.plan.nest import is_shuffled_slope
from tensor_ir.rounding import ceil_div

if TYPE_CHECKING:
    from search_space.cpu.context import NestContext

FEWEST_LANES = 4  # that a vector is ever narrowed to

_VECTOR_COPIES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
_VECTOR_COPIES_WITHOUT_REDUCTION = (1, 2, 4)
_LONGEST_PARTNERS = 4  # how many axes are tried as the partner, besides the last
_MOST_UNEVEN_COPIES = 16  # more along the partner must divide it
_KEPT_TILES = 24  # for each vector axis
_SCALAR_STEPS, _SCALAR_COST = (8, 4, 1), 6.0  # of a recurrence that is not vectorised

# Costs are in half-cycles, on a core that starts two operations and two loads a cycle.
_BUSY_ACCUMULATORS = 8  # two FMA units, four cycles deep
_LOAD_OVERHEAD, _LOOP_OVERHEAD = 0.25, 1
_SPILL_SLOWDOWN = 2
_STORE_COST = 2
_MOST_UNPACKED_VECTORS = 6  # unpacking hides the latency, and more would spill
_UNPACKING_COST = 1.5  # for each vector of nibbles
_GATHER_COST = 3  # for each lane
_SHUFFLE_COST = 2  # for each vector that a strided or transposed access loads
_TRANSPOSE_COST = 4  # for each copy along the partner
_LANE_SUM_COST, _VECTOR_SUM_COST = 4, 2  # of finishing a reduction along the vector's own axis
_CODE_SIZE_COST = 0.01  # for each vector of a tile that has nothing to reuse


class RankedTile(NamedTuple):
    cost: float  # for one element
    tile: Tile


Ranking: TypeAlias = list[RankedTile]  # the cheapest first


class _Access(NamedTuple):
    """One read, or the write, of the nest."""

    slopes: dict[str, int | None]  # how far its address moves along each axis; None if that varies
    is_packable: bool
    is_masked: bool


class TileRanker:
    """Lists the plausible tiles of one nest, and prices each."""

    def __init__(self, nest: NestContext) -> None:
        self._nest, formula = nest, nest.formula
        # What an inner sum leaves out is done once for a whole block, and hardly counts.
        self._term_steps: Sequence[int] = range(len(formula.steps))
        if formula.inner_sum is not None:
            self._term_steps = formula.needed_for((formula.term,))
        *self._reads, write = (
            _Access(
                {axis: nest.slope(access, axis) for axis in access.variables()},
                nest.repays_packing(access),
                bool(access.border),
            )
            for access in (*self._term_reads(), nest.group.write)
        )
        self._write = _Access(write.slopes, is_packable=False, is_masked=False)

    def _term_reads(self) -> list[Read]:
        steps = (self._nest.formula.steps[number] for number in self._term_steps)
        return [step for step in steps if isinstance(step, Read)]

    def rankings(self) -> list[Ranking]:
        """Gives one ranking for each axis that can be the vector's, with the best axis first."""
        nest, stage = self._nest, self._nest.group.stage
        axes = [axis for axis in nest.spatial + nest.reduced if nest.sizes[axis] > 1]
        carriers = [dependence.carrier for dependence in stage.dependences]
        ruled_out = unsuited_vector_axes(stage, nest.graph).union(carriers)
        ruled_out.update(nest.reduced if stage.inner_axes else stage.fields)
        rankings = [self._tiles_along(axis) for axis in axes if axis not in ruled_out]
        if carriers:
            # Scalar steps are unrolled, so that each takes the last one's result from a register.
            counts = (n for n in _SCALAR_STEPS if n <= nest.max_copies)
            last = stage.axes[-1].name
            rankings.append([RankedTile(_SCALAR_COST, Tile().with_copies(last, n)) for n in counts])
        rankings = sorted(rankings, key=lambda ranking: ranking[0].cost) or [
            [RankedTile(1.0, Tile())]
        ]
        for axis, count in stage.cases.items():
            rankings = [
                [RankedTile(c, tile.with_copies(axis, count)) for c, tile in r] for r in rankings
            ]
        return rankings

    def _tiles_along(self, vector: str) -> Ranking:
        nest = self._nest
        partners = {"": [1]} | {axis: self._copy_counts(axis) for axis in self._partners(vector)}
        found: list[tuple[float, int, int, str, int]] = []
        for lanes in self._lane_counts(vector):
            for vectors in _VECTOR_COPIES if nest.reduced else _VECTOR_COPIES_WITHOUT_REDUCTION:
                is_too_wide = nest.group.stage.fields and vectors > _MOST_UNPACKED_VECTORS
                if is_too_wide or (vectors - 1) * lanes >= nest.sizes[vector]:
                    continue
                most = nest.max_copies // vectors
                for partner, counts in partners.items():
                    if fitting := [n for n in counts if n <= most]:
                        costs = self._costs(vector, lanes, vectors, partner, fitting)
                        found += [(cost, lanes, vectors, partner, n) for n, cost in costs]
        return [
            RankedTile(
                cost, Tile(vector, lanes).with_copies(vector, vectors).with_copies(partner, copies)
            )
            for cost, lanes, vectors, partner, copies in sorted(found)[:_KEPT_TILES]
        ]

    def _lane_counts(self, axis: str) -> list[int]:
        """Gives the full width of a vector, and also half of it where that wastes fewer lanes."""
        nest = self._nest
        size = nest.sizes[axis]
        lanes = min(nest.target.lanes(nest.graph.lane_dtype), 1 << (size - 1).bit_length())
        return (
            [lanes, lanes // 2]
            if lanes > FEWEST_LANES and 0 < size % lanes <= lanes // 2
            else [lanes]
        )

    def _partners(self, vector: str) -> list[str]:
        """Lists the axes along which repeating the vectors might pay."""
        nest = self._nest
        others = sorted((a for a in nest.spatial if a != vector), key=lambda a: -nest.sizes[a])
        partners = others[:_LONGEST_PARTNERS]
        partners += [axis for axis in nest.spatial[-1:] if axis not in (vector, *partners)]
        if not nest.reduced:  # a partner then only helps to transpose, or to share a stencil's rows
            accesses = (*self._reads, self._write)
            contiguous = {
                a for access in accesses for a, slope in access.slopes.items() if slope == 1
            }
            partners = [a for a in partners if a in nest.spatial[-2:] or a in contiguous]
        # A tile runs inside all other loops, which a carrier of a backward dependence must enclose.
        backward = [d for d in nest.group.stage.dependences if min(d.distances.values())[0] < 0]
        return [a for a in partners if all(a != d.carrier for d in backward)]

    def _copy_counts(self, axis: str) -> list[int]:
        """Lists the counts of copies along a partner for which no smaller count needs as few tiles."""
        size = self._nest.sizes[axis]
        return [
            copies
            for copies in range(2, min(size, self._nest.max_copies) + 1)
            if ceil_div(size, ceil_div(size, copies)) == copies
            and (copies <= _MOST_UNEVEN_COPIES or size % copies == 0)
        ]

    def _costs(
        self, vector: str, lanes: int, vectors: int, partner: str, counts: list[int]
    ) -> Iterator[tuple[int, float]]:
        """Gives each count of copies along the partner, with that tile's cost for one element."""
        nest, reduces = self._nest, bool(self._nest.group.stage.reducer)
        shared_loads = own_loads = 0
        for read in self._reads:
            shared, own = _memory_cost(read, vector, lanes, vectors, partner)
            shared_loads, own_loads = shared_loads + shared, own_loads + own
        shared_stores, own_stores = _memory_cost(self._write, vector, lanes, vectors, partner)
        operations, shared_operations = max(1, len(self._term_steps) - len(self._reads)), 0.0
        if nest.group.stage.fields:  # rows share the unpacking of their weights
            operations, shared_operations = 1, _UNPACKING_COST * vectors
        temporaries = 1 + spare_registers(nest.group.stage, nest.target)
        least_step = _BUSY_ACCUMULATORS if reduces else 0
        trips = {**nest.sizes, vector: ceil_div(nest.sizes[vector], lanes * vectors), partner: 1}
        # A strip is the tiles along the whole partner.
        strips_per_element = math.prod([trips[a] for a in nest.spatial]) / math.prod(
            nest.sizes.values()
        )
        steps, partner_size = (
            math.prod([trips[a] for a in nest.reduced]),
            nest.sizes.get(partner, 1),
        )
        for copies in counts:
            loads, accumulators = shared_loads + own_loads * copies, vectors * copies
            step = (
                max(accumulators * operations + shared_operations, loads, least_step)
                + _LOAD_OVERHEAD * loads
                + _LOOP_OVERHEAD
            )
            # One operand stays in registers through a step, and the other passes through one more.
            if (
                reduces
                and accumulators + min(vectors, copies) + temporaries > nest.target.vector_registers
            ):
                step *= _SPILL_SLOWDOWN
            ending = _STORE_COST * (shared_stores + own_stores * copies)
            if vector in nest.reduced:
                ending += _LANE_SUM_COST * copies + _VECTOR_SUM_COST * accumulators
            bulk = 1 if reduces else 1 + _CODE_SIZE_COST * accumulators
            tiles = ceil_div(partner_size, copies)
            yield copies, bulk * strips_per_element * tiles * (steps * step + ending)


def _memory_cost(
    access: _Access, vector: str, lanes: int, vectors: int, partner: str
) -> tuple[int, int]:
    """Prices an access in two parts: what all copies along the partner share, and what each one adds."""
    slopes = access.slopes
    count, slope = vectors if vector in slopes else 1, slopes.get(vector, 0)
    if slope not in (0, 1) and not access.is_packable:
        if slope is not None and is_shuffled_slope(slope):
            count *= _SHUFFLE_COST * abs(slope) * (1 + access.is_masked)
        elif access.is_masked or slope is None:
            count *= _GATHER_COST * lanes
        elif slopes.get(partner) == 1:  # it is transposed in registers
            return count * _SHUFFLE_COST * lanes, count * _TRANSPOSE_COST
        else:
            count *= _GATHER_COST * lanes
    return (0, count) if partner in slopes else (count, 0)
