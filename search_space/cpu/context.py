"""What the CPU's rules know about one nest, and which choices that leaves open."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass

from search_space.cpu.draft import Tile
from search_space.cpu.tiles import Ranking, TileRanker
from tensor_ir.expression import Call, Read
from tensor_ir.graph import Graph
from tensor_ir.plan.formula import Formula
from tensor_ir.plan.fusion import Group, stage_formula
from tensor_ir.targets.cpu import Target
from tilewright_runtime.caching import cached_property
from tilewright_runtime.tensors import DTYPE_BYTES

_PACK_REUSE = 8  # an operand that is used this often repays a copy
_UNROLLED_STEPS = 1200  # of a formula; more only lengthens the compile
_OPERAND_REGISTERS = 2  # that the accumulators must leave free
_SHORT_PREFETCHES_BYTES = (512, 2048)
_PREFETCHED_ROWS = (1, 2, 4)
_LONGEST_PREFETCH_BYTES = 1 << 16
# At temperature 1, a vector axis is drawn by this power of its relative speed, and the rank of the
# tile along it has this mean.
_AXIS_PREFERENCE, _MEAN_TILE_RANK = 3, 7


@dataclass(frozen=True, eq=False)
class NestContext:
    """Facts about one nest that follow from its structure. `sizes` is what it covers where it is placed."""

    graph: Graph
    group: Group
    sizes: Mapping[str, int]
    target: Target

    @cached_property
    def spatial(self) -> list[str]:
        """The axes of its result that need loops. Every tile has the axes of its cases whole."""
        stage = self.group.stage
        return [a.name for a in stage.axes if self.sizes[a.name] > 1 and a.name not in stage.cases]

    @cached_property
    def reduced(self) -> list[str]:
        return [axis.name for axis in self.group.stage.reduced]

    @cached_property
    def unrollable(self) -> list[str]:
        """The reduced axes that a tile may unroll: those of its inner sum, or else all."""
        return list(self.group.stage.inner_axes) or self.reduced

    @cached_property
    def formula(self) -> Formula:
        """What a register tile computes. A word is a read, and so is a constant that goes into a panel."""
        computed = {read.tensor for read in self.group.stage.reads} - {
            r.tensor for r in self.group.reads
        }
        words = {name for name in computed if self.graph.stage[name].makes_words}
        if computed and computed <= self.graph.constants | words:
            return stage_formula(self.graph, self.group.stage.name, frozenset())
        return self.group.formula

    @cached_property
    def max_copies(self) -> int:
        """The most copies of the formula that a tile may have, by registers and by the size of the code."""
        formula, epilogue = self.formula, self.group.epilogue
        steps = len(formula.steps) + (len(epilogue.steps) if epilogue else 0)
        steps *= math.prod(self.group.stage.cases.values())
        return max(
            1, min(self.target.vector_registers - _OPERAND_REGISTERS, _UNROLLED_STEPS // steps)
        )

    def unit(self, axis: str, tile: Tile) -> int:
        """Gives the number that the steps of all loops but an axis's innermost are multiples of."""
        return math.lcm(tile.size(axis), self.group.grains.get(axis, 1))

    def repays_packing(self, read: Read) -> bool:
        """Says whether a read is an operand of the reduction that is constant, or reused often."""
        is_in_bind = (
            self.group.stage.name in self.graph.constants
        )  # where a panel would stay for good
        if not self.reduced or read in self.group.stage.tables or is_in_bind:
            return False
        used = read.variables() if read.tensor != self.group.stage.name else []
        reuse = math.prod(size for axis, size in self.sizes.items() if axis not in used)
        return not set(used).isdisjoint(self.reduced) and (
            read.tensor in self.graph.constants or reuse >= _PACK_REUSE
        )

    def slope(self, access: Read, axis: str) -> int | None:
        """Gives how far an access moves along an axis. A word's neighbouring parts count as one element."""
        slope, body = self.graph.slope(access, axis), self.group.stage.body
        is_part = self.group.stage.makes_words and access != self.group.write
        return 1 if is_part and isinstance(body, Call) and slope == len(body.arguments) else slope

    def is_read_across(self, read: Read, tile: Tile) -> bool:
        """Says whether the vector loop would gather a read, which a pack would transpose in long runs."""
        name = self.group.stage.name
        if tile.vector is None or read.tensor == name or name in self.graph.constants:
            return False
        is_strided = self.slope(read, tile.vector) not in (0, 1)
        return is_strided and read not in self.group.stage.tables

    @cached_property
    def is_partly_covered(self) -> bool:
        """Whether it is placed in a consumer, and computes only a part of its result each time."""
        return self.sizes != self.group.stage.extents

    @cached_property
    def may_roll(self) -> bool:
        """Whether it is placed and some read slides over rows, so that a rolling buffer might save work."""
        indices = (
            i for stage in self.graph.stages for read in stage.reads for i in read.indices[:-1]
        )
        return self.is_partly_covered and any(
            index.terms and not index.variable for index in indices
        )

    @cached_property
    def is_read_flat(self) -> bool:
        """Whether a reader runs on from one row of its result into the next."""
        name = self.group.write.tensor
        reads = (r for stage in self.graph.stages for r in stage.reads if r.tensor == name)
        return any(not index.is_affine for read in reads for index in read.indices[-1:])

    @cached_property
    def may_stream(self) -> bool:
        """Whether its result is too large for the cores' own caches, and so worth sending past them."""
        is_large = (
            self.graph.size_bytes(self.group.write.tensor)
            > self.target.l2_bytes * self.target.threads
        )
        return is_large and not self.group.stage.dependences

    @cached_property
    def prefetch_choices(self) -> list[int]:
        """The distances worth prefetching: a little ahead, or a few rows of a tensor that outgrows L2."""
        tensors = {access.tensor for access in (*self.group.reads, self.group.write)}
        far = [name for name in tensors if self.graph.size_bytes(name) > self.target.l2_bytes]
        if not far:
            return []
        rows = {self.graph.shapes[name][-1] * DTYPE_BYTES[self.graph.dtypes[name]] for name in far}
        ahead = {count * row_bytes for row_bytes in rows for count in _PREFETCHED_ROWS}
        useful = (n for n in ahead if _SHORT_PREFETCHES_BYTES[0] <= n <= _LONGEST_PREFETCH_BYTES)
        return sorted({*_SHORT_PREFETCHES_BYTES, *useful})

    @cached_property
    def ranked_tiles(self) -> list[Ranking]:
        """For each vector axis, the best register tiles along it. The best axis comes first."""
        return TileRanker(self).rankings()

    def sample_tile(self, rng: random.Random, temperature: float) -> Tile:
        """Draws a register tile. At temperature 0 it is the best one; higher ones reach further down."""
        rankings = self.ranked_tiles
        best = rankings[0][0]
        if not temperature:
            return best.tile
        weights = [
            (best.cost / ranking[0].cost) ** (_AXIS_PREFERENCE / temperature)
            for ranking in rankings
        ]
        (ranking,) = rng.choices(rankings, weights)
        rank = int(rng.expovariate(1 / (_MEAN_TILE_RANK * temperature)))
        return ranking[rank % len(ranking)].tile
