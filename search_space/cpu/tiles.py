"""Which register tiles suit a nest, judged by what they load, reuse and waste."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from search_space.cpu.draft import Tile
from tensor_ir.expression import Read
from tensor_ir.graph import Graph
from tensor_ir.plan.formula import Formula
from tensor_ir.plan.fusion import Group, stage_formula
from tensor_ir.plan.nest import MAX_SHUFFLED_STRIDE
from tensor_ir.rounding import ceil_div
from tensor_ir.targets.cpu import Target
from tilewright_runtime.caching import cached_property
from tilewright_runtime.tensors import DTYPE_BYTES

_VECTOR_COPIES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
_KEPT_TILES = 24  # for each vector axis
_BUSY_ACCUMULATORS = 8  # two FMA units, four cycles deep
_PACK_REUSE = 8  # an operand that is used this often repays a copy
_UNROLLED_STEPS = 1200  # of a formula; more only lengthens the compile


@dataclass(frozen=True, eq=False)
class NestContext:
    """What the rules know about one nest. `sizes` is what it covers, where it is placed."""

    graph: Graph
    group: Group
    sizes: Mapping[str, int]
    target: Target

    @cached_property
    def spatial(self) -> list[str]:
        """Without the axes of its cases, which every tile has whole."""
        stage = self.group.stage
        return [a.name for a in stage.axes if self.sizes[a.name] > 1 and a.name not in stage.cases]

    @cached_property
    def reduced(self) -> list[str]:
        return [axis.name for axis in self.group.stage.reduced]

    @cached_property
    def _formula(self) -> Formula:
        """Constants that are inlined are there to be computed into a panel, so they count as reads."""
        computed = {read.tensor for read in self.group.stage.reads} - {
            r.tensor for r in self.group.reads
        }
        if computed and computed <= self.graph.constants:
            return stage_formula(self.graph, self.group.stage.name, frozenset())
        return self.group.formula

    @cached_property
    def max_copies(self) -> int:
        formula, epilogue = self._formula, self.group.epilogue
        steps = len(formula.steps) + (len(epilogue.steps) if epilogue else 0)
        steps *= math.prod(self.group.stage.cases.values())
        return max(1, min(self.target.vector_registers - 2, _UNROLLED_STEPS // steps))

    def unit(self, axis: str, tile: Tile) -> int:
        """What the steps of all loops but an axis's innermost are multiples of."""
        return math.lcm(tile.size(axis), self.group.grains.get(axis, 1))

    def repays_packing(self, read: Read) -> bool:
        if not self.reduced:
            return False
        used = read.variables() if read.tensor != self.group.stage.name else []
        reuse = math.prod(size for axis, size in self.sizes.items() if axis not in used)
        return not set(used).isdisjoint(self.reduced) and (
            read.tensor in self.graph.constants or reuse >= _PACK_REUSE
        )

    def is_staged(self, read: Read, tile: Tile) -> bool:
        """Whether a pack would transpose the read, so that both sides can move in long runs."""
        is_own = read.tensor == self.group.stage.name
        return (
            bool(tile.vector)
            and not is_own
            and self.graph.slope(read, tile.vector or "") not in (0, 1)
        )

    @cached_property
    def is_partly_covered(self) -> bool:
        return self.sizes != self.group.stage.extents

    @cached_property
    def may_roll(self) -> bool:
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
        """Only a result too large to stay in the cores' own caches is worth sending past them."""
        is_large = (
            self.graph.size_bytes(self.group.write.tensor)
            > self.target.l2_bytes * self.target.threads
        )
        return is_large and not self.group.stage.dependences

    @cached_property
    def prefetch_choices(self) -> list[int]:
        """A little ahead, or a row or two of a tensor that comes from beyond L2."""
        tensors = {access.tensor for access in (*self.group.reads, self.group.write)}
        far = [name for name in tensors if self.graph.size_bytes(name) > self.target.l2_bytes]
        rows = {self.graph.shapes[name][-1] * DTYPE_BYTES[self.graph.dtypes[name]] for name in far}
        ahead = {512, 2048} | {
            n * row for row in rows for n in (1, 2, 4) if 512 <= n * row <= 1 << 16
        }
        return sorted(ahead) if far else []

    def lanes_for(self, axis: str) -> list[int]:
        """The full width; and half of it, where that wastes fewer lanes."""
        size = self.sizes[axis]
        lanes = min(self.target.lanes(self.graph.dtype), 1 << (size - 1).bit_length())
        return [lanes, lanes // 2] if lanes > 4 and 0 < size % lanes <= lanes // 2 else [lanes]

    @cached_property
    def ranked_tiles(self) -> list[list[tuple[float, Tile]]]:
        """For each vector axis, tiles by their cost for one element. The best axis comes first."""
        axes = [axis for axis in self.spatial + self.reduced if self.sizes[axis] > 1]
        carriers = [dependence.carrier for dependence in self.group.stage.dependences]
        rankings = [self._tiles_along(axis) for axis in axes if axis not in carriers]
        if (
            carriers
        ):  # scalar steps, unrolled so that each takes the last one's result from a register
            steps = (n for n in (8, 4, 1) if n <= self.max_copies)
            rankings.append(
                [(6.0, Tile().with_copies(self.group.stage.axes[-1].name, n)) for n in steps]
            )
        rankings = sorted(rankings, key=lambda ranking: ranking[0][0]) or [[(1.0, Tile())]]
        for axis, count in self.group.stage.cases.items():
            rankings = [[(c, tile.with_copies(axis, count)) for c, tile in r] for r in rankings]
        return rankings

    def sample_tile(self, rng: random.Random, temperature: float) -> Tile:
        """With `temperature` 0 the best tile by these rules; larger values reach further down."""
        rankings = self.ranked_tiles
        if not temperature:
            return rankings[0][0][1]
        weights = [(rankings[0][0][0] / ranking[0][0]) ** (3 / temperature) for ranking in rankings]
        (ranking,) = rng.choices(rankings, weights)
        return ranking[int(rng.expovariate(1 / (7 * temperature))) % len(ranking)][1]

    def _tiles_along(self, vector: str) -> list[tuple[float, Tile]]:
        partners = sorted((a for a in self.spatial if a != vector), key=lambda a: -self.sizes[a])[
            :4
        ]
        partners += [axis for axis in self.spatial[-1:] if axis not in (vector, *partners)]
        if not self.reduced:  # a partner then only helps to transpose, or to share a stencil's rows
            partners = [
                a
                for a in partners
                if a in self.spatial[-2:] or any(s.get(a) == 1 for s, *_ in self._slopes)
            ]
        # A tile runs inside all other loops, which a carrier of a backward dependence must enclose.
        backward = [d for d in self.group.stage.dependences if min(d.distances.values())[0] < 0]
        partners = [a for a in partners if all(a != d.carrier for d in backward)]
        tidy = {
            axis: [n for n in range(2, min(self.sizes[axis], self.max_copies) + 1) if self._is_tidy(axis, n)]
            for axis in partners
        }  # fmt: skip
        found: list[tuple[float, int, int, str, int]] = []
        for lanes in self.lanes_for(vector):
            for vectors in _VECTOR_COPIES if self.reduced else (1, 2, 4):
                if (most := self.max_copies // vectors) and (vectors - 1) * lanes < self.sizes[
                    vector
                ]:
                    for partner, counts in {"": [1], **tidy}.items():
                        counts = [n for n in counts if n <= most]
                        costs = self._costs(vector, lanes, vectors, partner, counts)
                        found += [(cost, lanes, vectors, partner, n) for n, cost in costs]
        return [
            (
                cost,
                Tile(vector, lanes, ((vector, vectors),) * (vectors > 1)).with_copies(
                    partner, copies
                ),
            )
            for cost, lanes, vectors, partner, copies in sorted(found)[:_KEPT_TILES]
        ]

    def _is_tidy(self, axis: str, copies: int) -> bool:
        """Whether no smaller count covers the axis in as few tiles, or the count is a usual one."""
        tiles = ceil_div(self.sizes[axis], copies)
        return ceil_div(self.sizes[axis], tiles) == copies and (
            copies <= 16 or self.sizes[axis] % copies == 0
        )

    @cached_property
    def _slopes(self) -> list[tuple[dict[str, int | None], bool, bool]]:
        """For each access, with whether it could be packed, and whether it is masked."""
        accesses = (*self._formula.reads, self.group.write)
        return [
            (
                {a: self.graph.slope(r, a) for a in r.variables()},
                self.repays_packing(r),
                bool(r.border),
            )
            for r in accesses
        ]

    def _costs(
        self, vector: str, lanes: int, vectors: int, partner: str, counts: list[int]
    ) -> Iterator[tuple[int, float]]:
        """Each count of copies along the partner, with its half-cycles for one element.

        That is on a core that starts two operations and two loads a cycle.
        """
        if not counts:
            return
        reducer = bool(self.group.stage.reducer)

        def moves(
            slopes: dict[str, int | None], packable: bool, is_masked: bool
        ) -> tuple[float, float]:
            """Those that all copies share, and those of each."""
            count, slope = vectors if vector in slopes else 1, slopes.get(vector, 0)
            if slope not in (0, 1) and not packable:
                if is_masked or slope is None:
                    count *= 3 * lanes
                elif 0 < slope <= MAX_SHUFFLED_STRIDE:
                    count *= 2 * slope
                elif slopes.get(partner) == 1:  # a transposition
                    return count * 2 * lanes, count * 4
                else:
                    count *= 3 * lanes
            return (0, count) if partner in slopes else (count, 0)

        *reads, (written, *_) = self._slopes
        shared_loads, own_loads = map(
            sum, zip((0, 0), *(moves(*read) for read in reads), strict=True)
        )
        shared_stores, own_stores = moves(written, False, False)
        operations = max(1, len(self._formula.steps) - len(reads))
        tiles = {**self.sizes, vector: ceil_div(self.sizes[vector], lanes * vectors), partner: 1}
        columns = math.prod([tiles[axis] for axis in self.spatial]) / math.prod(self.sizes.values())
        depth, rows = math.prod([tiles[axis] for axis in self.reduced]), self.sizes.get(partner, 1)
        for copies in counts:
            loads, points = shared_loads + own_loads * copies, vectors * copies
            step = max(points * operations, loads, _BUSY_ACCUMULATORS * reducer) + 0.25 * loads + 1
            if reducer and points + min(vectors, copies) + 1 > self.target.vector_registers:
                step *= 2
            stores = 2 * (shared_stores + own_stores * copies)
            stores += 4 * copies + 2 * points if vector in self.reduced else 0
            # Without a reduction there is nothing to reuse, and a larger tile only means more code.
            bulk = 1 if reducer else 1 + 0.01 * points
            yield copies, bulk * columns * ceil_div(rows, copies) * (depth * step + stores)
