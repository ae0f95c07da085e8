"""The values that a plan is made of. Lowering and the cost model both read these.

A plan is a list of `Nest`s and the `Buffer`s that they fill. A nest has `Loops`, a formula that it
evaluates inside them, and child nests: the producers and packs that run between its loops.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from tensor_ir.expression import Read
from tensor_ir.graph import Graph
from tensor_ir.index import Index
from tensor_ir.instructions import costs
from tensor_ir.plan.formula import Formula
from tensor_ir.rounding import ceil_div, round_up
from tensor_ir.schedule import PLAIN_MEMORY, LoopKind, MemoryChoices, Schedule, UpTo
from tensor_ir.targets.base import BaseTarget
from tensor_ir.targets.cpu import Target
from tilewright_runtime.caching import cached_property
from tilewright_runtime.sizes import capacities, is_ranged, most
from tilewright_runtime.tensors import DTYPE_BYTES

# The candidates of a search differ in few nests, so so many recent parts of each kind are shared
# between plans. What is worked out for a part can then be kept under its identity.
SHARED_PARTS = 2048
MAX_SHUFFLED_STRIDE = 4  # up to here a strided vector is loaded whole and shuffled, not gathered
CONCURRENT = (LoopKind.PARALLEL, LoopKind.BLOCK)  # loops whose trips may run in any order
WALKING = (*CONCURRENT, LoopKind.SERIAL)  # loops that walk from tile to tile; the others form one
_COPY_UNIT = 16  # elements: each copy of a panel is a multiple of this, so all are aligned alike


def is_shuffled_slope(slope: int) -> bool:
    """Says whether a CPU loads lanes that lie so far apart, in either direction, by shuffling vectors."""
    return slope not in (0, 1) and abs(slope) <= MAX_SHUFFLED_STRIDE


class Storage(StrEnum):
    """The kinds of memory in which a buffer can lie."""

    ARGUMENT = "argument"  # an input or output of the caller
    PACKED = "packed"  # written once, in bind
    SHARED = "shared"  # scratch, seen by all threads
    LOCAL = "local"  # refilled inside a loop: scratch of a CPU thread, shared memory of a GPU block
    REGISTERS = "registers"  # of GPU threads: a product's result that the next one takes over

    @property
    def is_global(self) -> bool:
        """Whether all threads see one and the same buffer, which outlives the loops that fill it."""
        return self not in (Storage.LOCAL, Storage.REGISTERS)


class Level(NamedTuple):
    """One level of a buffer's layout: so many `tiles` of `step` elements along a dimension.

    A plain dimension of n elements is one level, with step 1 and n tiles. A panel may have several.
    """

    dimension: int
    step: int
    tiles: int


@dataclass(frozen=True, eq=False)
class Buffer:
    """The memory that holds a box of a tensor. The box starts at `origin`, row-major over `levels`."""

    name: str
    storage: Storage
    dtype: str
    origin: tuple[Index, ...]  # in the counters of the loops around it
    levels: tuple[Level, ...]
    ring: int | None = None  # a dimension that wraps around, so that its window can roll
    streams: int = 1  # how many places of a narrow panel a register tile reads side by side
    copies: int = 1  # of a GPU panel; one is in use while the others are fetched
    swizzle: int = 0  # elements: the n-th run of this many has its 16-byte pieces XORed with n % 8
    sized_shape: tuple[int, ...] = ()  # of a caller's tensor whose strides depend on run-time sizes

    @staticmethod
    @functools.lru_cache(maxsize=SHARED_PARTS)
    def box(
        name: str, storage: Storage, dtype: str, origin: tuple[Index, ...], shape: tuple[int, ...]
    ) -> Buffer:
        """Gives a plain row-major buffer, with one level for each dimension."""
        levels = tuple(Level(dimension, 1, size) for dimension, size in enumerate(shape))
        return Buffer(name, storage, dtype, origin, levels)

    @staticmethod
    def argument(name: str, dtype: str, shape: tuple[int, ...]) -> Buffer:
        """Gives the buffer of a caller's tensor, which has no gaps at any of its sizes."""
        box = Buffer.box(name, Storage.ARGUMENT, dtype, (Index(),) * len(shape), capacities(shape))
        return replace(box, sized_shape=shape) if is_ranged(shape[1:]) else box

    @cached_property
    def size_bytes(self) -> int:
        return self.copies * self.copy_elements * DTYPE_BYTES[self.dtype]

    @cached_property
    def copy_elements(self) -> int:
        """The number of elements in one copy, rounded up so that copies and swizzled runs stay aligned."""
        unit = self.swizzle or (_COPY_UNIT if self.copies > 1 else 1)
        return round_up(math.prod(level.tiles for level in self.levels), unit)

    @cached_property
    def strides(self) -> tuple[tuple[tuple[int, int], ...], ...]:
        """The `(step, stride in elements)` of each dimension's levels, finest first."""
        strides: list[list[tuple[int, int]]] = [[] for _ in self.origin]
        stride = 1
        for dimension, step, count in reversed(self.levels):
            strides[dimension].append((step, stride))
            stride *= count
        return tuple(map(tuple, strides))

    def slope(self, read: Read, axis: str) -> int | None:
        """Gives how many elements the address moves for one step of `axis`; None if that varies."""
        if self.ring is not None and read.slopes.get(axis, ()) is None:
            return None
        return read.flat_slope(self._finest_strides, axis)

    @cached_property
    def _finest_strides(self) -> tuple[int, ...]:
        return tuple(strides[0][1] if strides else 0 for strides in self.strides)

    def address(self, indices: tuple[Index, ...]) -> Index:
        """Gives the element offset of `indices`, which are given in loop counters.

        A dimension with several levels is only ever walked by loops whose tiles nest in those
        levels, so each counter moves within one level and no division is needed.
        """
        address = Index()
        if self.sized_shape:
            for index, size in zip(indices, self.sized_shape, strict=True):
                address = address * size + index
            return address.rejoined()
        for dimension, (index, strides) in enumerate(zip(indices, self.strides, strict=True)):
            local = index - self.origin[dimension]
            if dimension == self.ring:
                local = index % self.levels[dimension].tiles
            if len(strides) == 1:
                address += local * strides[0][1]
                continue
            for counter, moved in local.terms if strides else ():
                step, stride = max(level for level in strides if level[0] <= moved)
                address += Index.of(counter, moved // step * stride)
        return address.rejoined()


class Range(NamedTuple):
    """The part of an axis that a nest covers: `min(size, *ends, *limits)` elements from `origin`.

    The origin and the ends are in the counters of the loops around the nest. An end is how many
    elements are left before some edge. A limit is the same for an edge that may lie anywhere, as a
    run-time size does. The `lengths` leave limits out, so they describe a call at full capacity.
    """

    origin: Index
    lengths: tuple[int, ...]  # every value that the length can take, largest first
    ends: tuple[Index, ...] = ()
    limits: tuple[Index, ...] = ()

    def up_to(self, stop: Index) -> Range:
        """Gives the range without the elements from the place `stop` on."""
        limit = stop - self.origin
        return self if limit in self.limits else self._replace(limits=(*self.limits, limit))

    @property
    def size(self) -> int:
        return self.lengths[0]


class PlannedLoop(NamedTuple):
    """A loop of a schedule, with what it has to cover worked out."""

    counter: str  # the name of its variable, which counts tiles from 0
    axis: str
    step: int
    kind: LoopKind
    lengths: tuple[int, ...]  # every number of elements that it may have to cover, largest first
    trips: int  # at most
    reduces: bool


@dataclass(frozen=True, eq=False)
class Loops:
    """The iteration space of one nest: the range of each axis, and the loops that walk them.

    A depth is a number of loops, so depth 0 lies outside them all.
    """

    ranges: Mapping[str, Range]
    loops: tuple[PlannedLoop, ...]
    tile_depth: int  # loops outside the register tile
    # An axis that a mask or a diagonal cuts short, and where that ends at each depth before its first loop.
    horizon: tuple[str, tuple[Index, ...]] | None = None

    @cached_property
    def ranged(self) -> frozenset[str]:
        """The axes along which a tile may have any length."""
        limited = [axis for axis, covered in self.ranges.items() if covered.limits]
        return frozenset([*limited, *(self.horizon[:1] if self.horizon else ())])

    @cached_property
    def spans(self) -> tuple[dict[str, int], ...]:
        """The most elements of each axis that the loops from a depth on cover, for each depth."""
        current = {axis: covered.size for axis, covered in self.ranges.items()}
        spans = [current]
        for loop in self.loops:
            current = current | {loop.axis: min(loop.step, current[loop.axis])}
            spans.append(current)
        return tuple(spans)

    def offset(self, axis: str, depth: int) -> Index:
        """Gives how far the first `depth` loops have moved along `axis`, in their counters."""
        moving = (loop for loop in self.loops[:depth] if loop.axis == axis and loop.trips > 1)
        return Index.total((loop.counter, loop.step) for loop in moving)

    def position(self, axis: str, depth: int) -> Index:
        """Gives the index along `axis` at which the loops from `depth` on start."""
        return self.ranges[axis].origin + self.offset(axis, depth)

    def covered(self, axis: str, depth: int) -> Range:
        """Gives the part of an axis that one pass through the loops from `depth` on covers."""
        lengths = next((loop.lengths for loop in self.loops[depth:] if loop.axis == axis), (1,))
        whole, offset = self.ranges[axis], self.offset(axis, depth)
        if self.horizon and self.horizon[0] == axis:
            whole = functools.reduce(Range.up_to, self.horizon[1][: depth + 1], whole)
        ends = (Index((), whole.size), *whole.ends) if len(lengths) > 1 else ()
        left = (tuple(end - offset for end in own) for own in (ends, whole.limits))
        return Range(whole.origin + offset, lengths, *left)

    @cached_property
    def triangle_share(self) -> float:
        """The share of its elements that the nest computes, which is under 1 if it ends at a diagonal."""
        if not self.horizon or any(o.reduces for o in self.loops if o.axis == self.horizon[0]):
            return 1
        blocks = math.prod(
            o.trips for o in self.loops if o.counter in self.horizon[1][-1].variables()
        )
        return (1 + 1 / blocks) / 2

    @cached_property
    def passes(self) -> int:
        """The number of passes into which the loops outside the accumulators split a reduction."""
        return math.prod(loop.trips for loop in self.loops[: self.tile_depth] if loop.reduces)

    @cached_property
    def parallel(self) -> tuple[PlannedLoop, ...]:
        return tuple(loop for loop in self.loops if loop.kind in CONCURRENT)

    @cached_property
    def walking(self) -> tuple[PlannedLoop, ...]:
        return tuple(loop for loop in self.loops if loop.kind in WALKING)

    @cached_property
    def unrolled(self) -> tuple[PlannedLoop, ...]:
        return tuple(loop for loop in self.loops if loop.kind is LoopKind.UNROLL)

    @cached_property
    def vector(self) -> PlannedLoop | None:
        """The vector loop, if there is one with more than one trip."""
        last = self.loops[-1] if self.loops else None
        return last if last and last.kind is LoopKind.VECTOR and last.trips > 1 else None

    @cached_property
    def lanes(self) -> int:
        """The width of the vectors: the vector loop's trips, rounded up to a power of two."""
        return 1 << (self.vector.trips - 1).bit_length() if self.vector else 1

    @cached_property
    def tile_lengths(self) -> dict[str, tuple[int, ...]]:
        """The sizes for which code is emitted, for each axis of the register tile."""
        lengths: dict[str, tuple[int, ...]] = {}
        for loop in self.loops:
            if loop.kind in (LoopKind.UNROLL, LoopKind.VECTOR):
                lengths.setdefault(loop.axis, loop.lengths)
        return lengths

    @cached_property
    def tile_variants(self) -> int:
        """How many times the register tile is emitted: once for each size that it has at an edge.

        Along a ranged axis that is every size, but a mask stands for all lengths of the last vector.
        """
        count = 1
        for axis, lengths in self.tile_lengths.items():
            if axis not in self.ranged:
                count *= len(lengths)
            elif self.vector and self.vector.axis == axis:
                count *= 1 + ceil_div(lengths[0], self.vector.trips)
            else:
                count *= lengths[0]
        return count


@dataclass(frozen=True, eq=False)
class Nest:
    """A loop nest that computes `write = epilogue(reducer over the reducing loops of formula)`."""

    name: str  # of the stage that owns the loops, or of the pack
    space: Loops
    lengths: Mapping[str, int]  # of the whole axes, of which `space` may cover a part
    formula: Formula
    write: Read
    reducer: str | None = None
    epilogue: Formula | None = None  # in which a read of `name` is the finished reduction
    children: tuple[tuple[int, Nest], ...] = ()  # each runs inside the first so many loops
    is_pack: bool = False
    memory: MemoryChoices = PLAIN_MEMORY
    fresh_share: float = 1.0  # of `space` that an average run covers; under 1 if its buffer rolls

    @cached_property
    def extents(self) -> Mapping[str, int]:
        """The capacities of the whole axes."""
        return {axis: most(length) for axis, length in self.lengths.items()}

    @cached_property
    def reads(self) -> tuple[Read, ...]:
        """The reads that the nest itself loads from buffers, without those of its children."""
        late = self.epilogue.reads if self.epilogue else ()
        return self.formula.reads + tuple(read for read in late if read.tensor != self.name)

    def own_parts(self, buffers: Mapping[str, Buffer]) -> Hashable:
        """Gives a key for what the nest does without its children, in a plan with these buffers."""
        touched = [buffers[name] for name in self._tensors]
        return self.space, self.formula, self.epilogue, *touched

    @cached_property
    def _tensors(self) -> Iterable[str]:
        return dict.fromkeys(access.tensor for access in (*self.reads, self.write))

    def walk(self) -> Iterator[Nest]:
        """Gives all the nests inside this one, each after its own children, and then this one."""
        for _, child in self.children:
            yield from child.walk()
        yield self


class Memory(NamedTuple):
    """The offset in bytes of each buffer within its arena, and the sizes of the arenas.

    In the scratch of a call, a thread's local buffers start at
    `shared_bytes + thread * local_bytes`.
    """

    offsets: Mapping[str, int]
    packed_bytes: int
    shared_bytes: int
    local_bytes: int


class PlannedPiece(NamedTuple):
    """The plan for a schedule's `Piece`. Its `bind` has only what no earlier plan fills."""

    up_to: UpTo
    plan: BasePlan


@dataclass(frozen=True, eq=False)
class BasePlan:
    """A legal schedule worked out in full: its nests in the order in which they run, and its buffers."""

    graph: Graph
    schedule: Schedule
    buffers: Mapping[str, Buffer]
    bind: tuple[Nest, ...]  # launches that depend only on constants
    run: tuple[Nest, ...]
    memory: Memory
    target: BaseTarget
    pieces: tuple[PlannedPiece, ...] = field(default=(), kw_only=True)

    @property
    def with_pieces(self) -> list[BasePlan]:
        """This plan, and then those of its pieces."""
        return [self, *(piece.plan for piece in self.pieces)]

    @property
    def instructions(self) -> list[str]:
        """The instructions for dot products that its rewrites use, in words."""
        return []

    @property
    def peak_gain(self) -> float:
        """How many times as many operations a second those allow as the graph's floats would."""
        return 1

    def launch_note(self, launch: Nest) -> str | None:
        """Says how a launch is started, for the printed loop nest, if its loops do not show that."""
        return None

    def accumulator_note(self, nest: Nest, written: str) -> str:
        """Says how a reduction's accumulators are held. `written` is the element that they become."""
        space = nest.space
        tile = " x ".join(str(loop.trips) for loop in space.unrolled if not loop.reduces) or "1"
        unit = f"vectors of {space.lanes}" if space.lanes > 1 else "scalars"
        return f"{tile} {unit} in registers" + (
            f", continuing {written}" if space.passes > 1 else ""
        )

    @property
    def scratch_bytes(self) -> int:
        own = self.memory.shared_bytes + self.schedule.threads * self.memory.local_bytes
        return max([own, *(piece.plan.scratch_bytes for piece in self.pieces)])

    @property
    def fault_offset(self) -> int | None:
        """Where in the scratch each run leaves an int32 that is 1 if an index was out of range, or else 0.

        It is None if no index comes from data.
        """
        return self.memory.offsets[self.graph.fault] if self.graph.fault else None

    @property
    def bind_inputs(self) -> frozenset[str]:
        """The inputs that the bind launches read."""
        nests = (
            nest for plan in self.with_pieces for launch in plan.bind for nest in launch.walk()
        )
        read = {read.tensor for nest in nests for read in nest.reads}
        return frozenset(tensor.name for tensor in self.graph.inputs if tensor.name in read)


@dataclass(frozen=True, eq=False)
class Plan(BasePlan):
    """A plan for a CPU. Each launch is a nest, which its parallel loops share among the threads."""

    target: Target

    @property
    def instructions(self) -> list[str]:
        stages = (stage for plan in self.with_pieces for stage in plan.graph.stages)
        return list(dict.fromkeys(costs.described(s, self.target) for s in stages if s.instruction))

    @property
    def peak_gain(self) -> float:
        return costs.peak_gain(self.graph, self.target)
