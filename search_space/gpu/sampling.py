"""Draws one nest's draft, by which reads are contiguous and which are reused."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from search_space.gpu.draft import WHOLE, Draft, Factors
from tensor_ir.expression import Read
from tensor_ir.graph import Graph
from tensor_ir.plan.fusion import Group, inlined_into
from tensor_ir.plan.gpu.matrices import matrix_dtype
from tensor_ir.plan.gpu.packs import source_order
from tensor_ir.plan.gpu.tile import MATRIX_COLUMNS, MATRIX_DEPTHS, MATRIX_ROWS
from tensor_ir.plan.packs import copy_formula
from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import Pack
from tensor_ir.targets.gpu import ACCESS_BYTES, WARP_THREADS, GpuTarget
from tilewright_runtime.caching import cached_property
from tilewright_runtime.tensors import DTYPE_BYTES

_WINDOW = 7  # a reducing axis this short may be unrolled whole
_UNROLLED_STEPS = 600  # of a formula without reuse; more only costs registers


@dataclass(frozen=True, eq=False)
class NestContext:
    """What the rules know about one nest. `sizes` is what it covers, where it is placed."""

    graph: Graph
    group: Group
    inlined: frozenset[str]
    sizes: Mapping[str, int]
    target: GpuTarget

    @cached_property
    def spatial(self) -> list[str]:
        """Those whose elements may be computed side by side."""
        carriers = {dependence.carrier for dependence in self.group.stage.dependences}
        axes = (axis.name for axis in self.group.stage.axes)
        return [axis for axis in axes if self.sizes[axis] > 1 and axis not in carriers]

    @property
    def is_placed(self) -> bool:
        return self.sizes != self.group.stage.extents

    @cached_property
    def reduced(self) -> list[str]:
        return [axis.name for axis in self.group.stage.reduced]

    @cached_property
    def sides(self) -> dict[int, list[str]]:
        """Two reads that each reuse the other, with the axes of each alone: rows, then columns."""
        reads = self.group.stage.reads
        operands = [n for n, read in enumerate(reads) if set(read.variables()) & set(self.reduced)]
        for first in operands:
            for second in operands:
                ours, theirs = reads[first].variables(), reads[second].variables()
                rows = [a for a in self.spatial if a in ours and a not in theirs]
                columns = [a for a in self.spatial if a in theirs and a not in ours]
                if (
                    rows
                    and columns
                    and self.spatial.index(rows[-1]) < self.spatial.index(columns[-1])
                ):
                    return {first: rows, second: columns}
        return {}

    @cached_property
    def matrix_dtype(self) -> str | None:
        is_possible = self.sides and self.target.has_tensor_cores
        return matrix_dtype(self.graph, self.group.stage, self.inlined) if is_possible else None

    def contiguous(self, number: int) -> str:
        """The axis along which the source of the stage's `number`-th read is most compact."""
        stage = self.group.stage
        reaching = inlined_into(self.graph, stage.name, self.inlined)
        formula = copy_formula(self.graph, stage.name, number, reaching)
        axes = [a for a in stage.reads[number].variables() if self.sizes[a] > 1]
        return source_order(self.graph, formula, axes)[-1] if axes else ""

    @cached_property
    def traffic(self) -> dict[str, float]:
        """For each axis, the bytes that coalesce if neighbouring threads lie along it."""
        moved = dict.fromkeys(self.spatial + self.reduced, 1.0)
        for access in (*self.group.reads, self.group.write):
            for axis in moved:
                if self.graph.slope(access, axis) in (1, -1, 2):
                    moved[axis] += self._bytes(access) * min(1, self.sizes[axis] / 8) ** 2
        return moved

    def widest(self, axis: str) -> int:
        """The most neighbouring elements that a thread can move at once."""
        accesses = (*self.group.reads, self.group.write)
        along = [access for access in accesses if self.graph.slope(access, axis) == 1]
        if not along:
            return 1
        dtype = self.graph.dtypes[max(along, key=self._bytes).tensor]
        return math.gcd(ACCESS_BYTES // DTYPE_BYTES[dtype], self.sizes[axis])

    def _bytes(self, access: Read) -> int:
        elements = math.prod(self.sizes[axis] for axis in access.variables())
        return elements * DTYPE_BYTES[self.graph.dtypes[access.tensor]]


class _Cutter:
    """Hands out factors to axes, and keeps count of how much of each is left."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.left = dict(sizes)
        self.factors = dict.fromkeys(sizes, Factors())

    def give(self, role: str, total: int, axes: Sequence[str], exactly: bool = False) -> int:
        """Spreads `total` over `axes`, the last first, and gives what is left of it."""
        for axis in reversed(axes):
            left = self.left[axis]
            needed = 1 << (left - 1).bit_length() if role in ("threads", "warps") else left
            share = total if exactly else min(total, needed)
            own = self.factors[axis]
            self.factors[axis] = own._replace(**{role: getattr(own, role) * share})
            self.left[axis], total = ceil_div(left, share), total // share
        return total

    def ordered(self, last: Sequence[str]) -> dict[str, Factors]:
        return {a: f for a, f in self.factors.items() if a not in last} | {
            axis: self.factors[axis] for axis in last
        }


def sample_draft(context: NestContext, threads: int, whole: set[str], rng: random.Random) -> Draft:
    """Aims at `threads` in a block. One block covers all of each axis in `whole`."""
    if context.matrix_dtype and rng.random() < 0.9:
        draft = _on_tensor_cores(context, threads, rng)
    elif context.sides and rng.random() < 0.9:
        draft = _register_tiled(context, threads, rng)
    else:
        draft = _streaming(context, threads, whole, rng)
    for axis in whole:
        draft = draft.with_factors(axis, rounds=WHOLE)
    if context.sides and rng.random() < 0.6:
        rows, _ = context.sides.values()
        draft = draft.with_factors(rows[-1], group=rng.choice([4, 8, 16]))
    return draft


def _share_warps(cutter: _Cutter, threads: int, sides: list[list[str]], rng: random.Random) -> None:
    warps = max(1, threads // WARP_THREADS)
    across = 1 << rng.choice([(warps.bit_length() - 1) // 2, warps.bit_length() // 2])
    rest = warps // across * cutter.give("warps", across, sides[1])
    cutter.give("warps", rest, sides[1] + sides[0])


def _register_tiled(context: NestContext, threads: int, rng: random.Random) -> Draft:
    """Each thread holds a few rows by a few columns, and both operands pass through shared memory."""
    cutter, (rows, columns) = _Cutter(context.sizes), context.sides.values()
    size = rng.choice([2, 4, 4, 8, 8, 8])
    points = [size, min(8, size * rng.choice([1, 1, 2]))]
    rng.shuffle(points)
    results = math.prod(context.sizes[axis] for axis in rows + columns)
    while context.is_placed and math.prod(points) * threads > max(results, threads):
        points[points.index(max(points))] //= 2  # so that no thread of its kernel is left idle
    across = rng.choice([4, 8, 8, 16])
    spare = 1
    for side, count, lanes in zip(
        (columns, rows), points, (across, WARP_THREADS // across), strict=True
    ):
        width = math.gcd(4, count, context.sizes[side[-1]] if rng.random() < 0.3 else 4)
        cutter.give("width", width, side[-1:])
        spare = cutter.give("threads", lanes * spare, side)
        cutter.give("repeats", count // width, side)
    cutter.give("threads", spare, context.spatial)
    _share_warps(cutter, threads, [rows, columns], rng)
    chunk = rng.choice([8, 16, 16, 32]) * (3 if len(context.reduced) > 1 else 1)
    chunk //= (unrolled := rng.choice([4, 8]))
    cutter.give(
        "rounds", chunk * cutter.give("width", unrolled, context.reduced[-1:]), context.reduced
    )
    buffers, packs = rng.choice([1, 2, 2, 3]), []
    for number, side in sorted(context.sides.items()):
        source = context.contiguous(number)
        along = source if source in context.reduced and rng.random() < 0.4 else side[-1]
        pad = 0 if along == source == side[-1] else ACCESS_BYTES // DTYPE_BYTES[context.graph.dtype]
        if rng.random() < 0.9:
            packs.append(Pack(number, 0, buffers, along, pad))
    return Draft(cutter.ordered(rows + columns), tuple(packs))


def _on_tensor_cores(context: NestContext, threads: int, rng: random.Random) -> Draft:
    cutter, (rows, columns) = _Cutter(context.sizes), context.sides.values()
    depth = MATRIX_DEPTHS[str(context.matrix_dtype)]
    row, column, inner = (
        max(reversed(axes), key=lambda axis: min(context.sizes[axis], size))
        for axes, size in ((rows, MATRIX_ROWS), (columns, MATRIX_COLUMNS), (context.reduced, depth))
    )
    for axis, size in ((row, MATRIX_ROWS), (column, MATRIX_COLUMNS), (inner, depth)):
        cutter.give("width", size, [axis], exactly=True)
    copies = rng.choice([1, 2, 2, 4, 4])
    cutter.give("repeats", copies, rows)
    cutter.give("repeats", min(8, copies * rng.choice([1, 2, 2, 4])), columns)
    _share_warps(cutter, threads, [rows, columns], rng)
    cutter.give("repeats", rng.choice([1, 2, 2, 4]), [inner])
    buffers, packs = rng.choice([1, 2, 3, 3, 4]), []
    for number, own in zip(context.sides, (row, column), strict=True):
        along = own if context.contiguous(number) == own else inner
        length = cutter.factors[along].tile
        swizzle = (
            length <= context.sizes[along] and not length & (length - 1) and rng.random() < 0.5
        )
        pad = 0 if swizzle else 8 if depth == 16 or along == own else 4
        packs.append(Pack(number, 0, buffers, along, pad, swizzle))
    return Draft(cutter.ordered(rows + columns), tuple(sorted(packs)), (row, column, inner))


def _streaming(context: NestContext, threads: int, whole: set[str], rng: random.Random) -> Draft:
    """Neighbouring threads lie along the axis on which the most bytes coalesce."""
    cutter, spatial, reduced = _Cutter(context.sizes), context.spatial, context.reduced
    if not context.traffic:
        return Draft(cutter.factors)
    weights = [(moved / max(context.traffic.values())) ** 3 for moved in context.traffic.values()]
    (lane,) = rng.choices(list(context.traffic), weights)
    if not reduced and (transposing := _transposing(context, threads, rng)):
        return transposing
    others = [axis for axis in spatial if axis != lane]
    room = max(1, _UNROLLED_STEPS // len(context.group.formula.steps))
    width = context.widest(lane) if rng.random() < 0.85 else 1
    cutter.give("width", width, [lane])
    lanes = max(
        threads // (1 << (math.prod(context.sizes[axis] for axis in others) - 1).bit_length()),
        min(threads, rng.choice([8, 16, 32, 32, 64, 128, 256, 1024])),
    )
    rest = threads // lanes * cutter.give("threads", lanes, [lane])
    sharing = [axis for axis in reduced if axis != lane and context.sizes[axis] > _WINDOW]
    rest = cutter.give(
        "threads", rest, others + sharing if rng.random() < 0.4 else sharing + others
    )
    for axis in reversed(reduced):
        if axis != lane and context.sizes[axis] <= min(_WINDOW, room):
            cutter.give("width", context.sizes[axis], [axis])
            room //= context.sizes[axis]
    repeats = min(rng.choice([1, 2, 4, 4, 8]), max(1, room // width))
    along = [*sharing, lane] if lane in reduced or lane in whole else sharing or [lane]
    is_stencil = len(context.group.formula.reads) > 2 or (bool(reduced) and not sharing)
    if others and is_stencil and lane not in reduced and rng.random() < 0.6:
        cutter.give("width", repeats, others[-1:])  # neighbouring rows share their reads
    else:
        cutter.give("repeats", repeats, along)
    return Draft(cutter.ordered([lane]))


def _transposing(context: NestContext, threads: int, rng: random.Random) -> Draft | None:
    """Reads that lie across the result pass through shared memory, so that both sides coalesce."""
    stage, spatial = context.group.stage, context.spatial
    crossing = {
        number: axis
        for number, read in enumerate(stage.reads)
        if spatial[-1] in read.variables()
        and (axis := context.contiguous(number)) in spatial[:-1]
        and read.tensor != stage.name
    }
    if not crossing or rng.random() < 0.15:
        return None
    cutter, lane, across = _Cutter(context.sizes), spatial[-1], next(iter(crossing.values()))
    width, lanes = context.widest(lane), rng.choice([8, 16, 32])
    cutter.give("width", width, [lane])
    rest = threads // lanes * cutter.give("threads", lanes, [lane])
    cutter.give("threads", max(rest, 1), [*(a for a in spatial[:-1] if a != across), across])
    role = rng.choice(["repeats", "width"])
    cutter.give(role, max(1, rng.choice([32, 64]) // cutter.factors[across].threads), [across])
    length = cutter.factors[across].tile
    swizzle = (
        16 <= length <= context.sizes[across] and not length & (length - 1) and rng.random() < 0.3
    )
    pad = 0 if swizzle else rng.choice([1, 1, 4])
    packs = tuple(Pack(number, 0, 1, "", pad, swizzle) for number in crossing)
    return Draft(cutter.ordered([across, lane]), packs)
