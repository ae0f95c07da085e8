"""Placement, which decides where each nest runs, what it covers there, and the buffer that it fills.

A producer that is placed at a loop of its consumer computes only what one trip of that loop needs.
For `V[y] = H[y] + H[y+2]`, with H at a loop over y by 4:

    H[0..19] = ...                    for t in 0..4:
    for t in 0..4:         becomes      H[4t..4t+5] = ...     into a buffer of 6
      V[4t..4t+3] = ...                 V[4t..4t+3] = ...
"""

import functools
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from tensor_ir.errors import ScheduleError
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.index import Index
from tensor_ir.plan.bounds import (
    Reader,
    consumer_boxes,
    cut_at_start,
    needed_range,
    producer_boxes,
    rolled,
)
from tensor_ir.plan.fusion import Group
from tensor_ir.plan.loops import Rules, count_loops
from tensor_ir.plan.nest import SHARED_PARTS, Buffer, Loops, Range, Storage
from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import LoopKind, PlaceKind, StageSchedule
from tilewright_runtime.caching import Memo
from tilewright_runtime.sizes import is_ranged, most
from tilewright_runtime.tensors import DTYPE_BYTES

# The loops around a nest, outermost first, as `(stage, depth)`.
Site: TypeAlias = tuple[tuple[str, int], ...]


class Placed(NamedTuple):
    """A group, with where it runs and what it covers there."""

    group: Group
    site: Site
    windows: dict[str, Range]  # what its buffer holds after a run
    space: Loops  # what a run computes, which is less at the padding, or if the buffer rolls
    fresh_share: float  # see `Nest.fresh_share`
    buffer: Buffer


_recent = Memo[Placed](SHARED_PARTS)


class Placement:
    """Places the groups of one plan, and keeps the results in `placed` by the name of their stage.

    Give it the groups last first, since bounds flow from consumers to producers.
    """

    def __init__(self, graph: Graph, rules: Rules) -> None:
        self._graph, self._rules = graph, rules
        self._trips: dict[str, int] = {}  # of every loop so far, by its counter
        self.placed: dict[str, Placed] = {}

    def place(self, group: Group, schedule: StageSchedule) -> Placed:
        """Works out a group's ranges, loops and buffer. Raises ScheduleError if its place is illegal."""
        work = functools.partial(self._placed_anew, group, schedule)
        if schedule.place.kind is PlaceKind.WITH:  # that depends on the order of all the others
            placed = work()
        else:
            key = (self._graph, self._rules.hardware, group, schedule)
            placed = _recent.get((key, *self._surroundings(group, schedule)), work)
        self._trips |= {loop.counter: loop.trips for loop in placed.space.loops}
        self.placed[group.stage.name] = placed
        return placed

    def _surroundings(self, group: Group, schedule: StageSchedule) -> Iterator[Hashable]:
        """Yields all of the earlier groups that bears on this one: its readers, and the loops around."""
        consumer = self.placed.get(schedule.place.stage)
        if schedule.place.kind is PlaceKind.ROOT or consumer is None:
            return
        yield consumer.space, consumer.site, consumer.fresh_share
        sites = list(consumer.site)
        for other in self.placed.values():
            if group.write.tensor in other.group.extremes:
                yield other.group, other.site, *other.windows.values()
                sites += other.site
        yield from (self.placed[owner].space for owner, _ in sites)

    def _placed_anew(self, group: Group, schedule: StageSchedule) -> Placed:
        stage, (kind, consumer, depth) = group.stage, schedule.place
        written = group.written_axes
        windows = {axis: Range(Index(), (extent,)) for axis, extent in stage.extents.items()}
        held, site = [windows[axis] for axis in written], Site(())
        if kind is not PlaceKind.ROOT:
            site = self._site(stage.name, consumer, depth)
            if kind is PlaceKind.AT:
                held = covered = self._needed(group, site)
            else:
                covered = self._sibling_tile(group, site)
            windows |= zip(written, covered, strict=True)
        else:
            windows |= _region_ranges(stage)
        buffer, ranges, fresh_share = self._buffer(group, schedule, held), windows, 1.0
        if schedule.memory.rolling and (rolling := self._rolling(stage.name, schedule, held)):
            ring, fresh, fresh_share = rolling
            buffer, ranges = replace(buffer, ring=ring), windows | {written[ring]: fresh}
        elif kind is PlaceKind.AT and stage.dependences:
            buffer = self._folded(stage, schedule, buffer)
        if kind is PlaceKind.AT:
            ranges = {a: cut_at_start(ranges[a], windows[a], self._trips) for a in ranges}
        for axis, length in stage.lengths.items():
            if is_ranged([length]):
                ranges = ranges | {axis: ranges[axis].up_to(Index.of_size(length))}
        reduced = {axis.name for axis in stage.reduced}
        space = count_loops(stage.name, ranges, schedule.loops, reduced, schedule.accumulate_at)
        return Placed(group, site, windows, space, fresh_share, buffer)

    def launch_of(self, stage: str) -> str:
        """Gives the stage at the root in whose nest `stage` runs, which may be itself."""
        site = self.placed[stage].site
        return site[0][0] if site else stage

    def check_depth(self, what: str, consumer: str, depth: int) -> None:
        """Raises ScheduleError unless a producer or a pack can lie at this depth of `consumer`."""
        space = self.placed[consumer].space
        deepest = len(space.walking) if self._rules.places_inside_accumulators else space.tile_depth
        if not len(space.parallel) <= depth <= deepest:
            raise ScheduleError(
                f"{what} must lie inside the parallel loops of {consumer} and outside its register "
                f"tile: a depth from {len(space.parallel)} to {deepest}, not {depth}"
            )

    def _site(self, name: str, consumer: str, depth: int) -> Site:
        """Gives the loops around the stage `name` if it is placed at this depth of `consumer`."""
        if consumer not in self.placed:
            raise ScheduleError(f"{name}: {consumer} is not a later stage with loops of its own")
        if self.placed[consumer].fresh_share < 1:
            raise ScheduleError(
                f"{name}: {consumer} has a rolling buffer; place it beside {consumer}"
            )
        self.check_depth(f"{name}: its place", consumer, depth)
        return (*self.placed[consumer].site, (consumer, depth))

    def _readers(self, tensor: str, site: Site) -> tuple[list[Reader], list[str]]:
        """Gives a tensor's readers inside the site's last loop, and the names of those outside it."""
        consumer, depth = site[-1]
        loops = (loop for owner, level in site for loop in self.placed[owner].space.loops[:level])
        outer = frozenset(loop.counter for loop in loops)
        inside, outside = [], []
        for name, other in self.placed.items():
            reads, extents = other.group.extremes.get(tensor), other.group.stage.extents
            if reads and name == consumer:
                inside.append(Reader(consumer_boxes(other.space, depth), reads, extents))
            elif reads and dict(other.site).get(consumer, -1) >= depth:
                boxes = producer_boxes(other.windows, outer, self._trips)
                inside.append(Reader(boxes, reads, extents))
            elif reads:
                outside.append(name)
        return inside, outside

    def _needed(self, group: Group, site: Site) -> list[Range]:
        """Gives the ranges of a producer placed `at` a loop: what its readers need in one trip."""
        name, result, (consumer, depth) = group.stage.name, group.write.tensor, site[-1]
        if result in self._graph.output_names:
            raise ScheduleError(f"{name}: an output is computed whole; use root or with")
        inside, outside = self._readers(result, site)
        if outside:
            raise ScheduleError(
                f"{name}: {outside[0]} reads it outside loop {depth} of {consumer}; place it further out"
            )
        return self._read_ranges(group, inside)

    def _read_ranges(self, group: Group, readers: list[Reader]) -> list[Range]:
        """Gives the range that the readers need of each dimension of the group's result."""
        shape, carried = self._graph.shapes[group.write.tensor], group.stage.carried_axes
        return [  # a recurrence needs all that comes before, so it is not cut along those axes
            Range(Index(), (extent,))
            if axis in carried
            else needed_range(d, extent, readers, self._trips, self._rules.skips_empty_nests)
            for d, (axis, extent) in enumerate(zip(group.written_axes, shape, strict=True))
        ]

    def _sibling_tile(self, group: Group, site: Site) -> list[Range]:
        """Gives the ranges of a stage placed `with` a sibling: the tile that the sibling is writing."""
        name, result, (sibling, depth) = group.stage.name, group.write.tensor, site[-1]
        owner, graph = self.placed[sibling], self._graph
        other = owner.group.write.tensor
        if (
            owner.site
            or graph.sized_shapes[other] != graph.sized_shapes[result]
            or owner.group.stage.region
            or any(loop.reduces for loop in owner.space.loops[:depth])
            or (other in graph.constants) != (result in graph.constants)
            or group.stage.carried_axes
        ):
            raise ScheduleError(
                f"{name}: a sibling has the shape of a stage at the root, lies outside that one's "
                f"reducing loops, and is no recurrence; it cannot be with {sibling}"
            )
        tile = [owner.space.covered(axis, depth) for axis in owner.group.written_axes]
        inside, outside = self._readers(result, site)
        # Stages are placed last first, so these run after the sibling.
        later = list(self.placed)[: list(self.placed).index(sibling)]
        is_read_early = any(self.launch_of(reader) not in later for reader in outside)
        wanted = self._read_ranges(group, inside) if inside else tile
        if is_read_early or any(
            w.origin != t.origin or w.size > t.size for w, t in zip(wanted, tile, strict=True)
        ):
            raise ScheduleError(
                f"{name}: with {sibling}, some of it is read before it is computed; use root"
            )
        return tile

    def _buffer(self, group: Group, schedule: StageSchedule, held: list[Range]) -> Buffer:
        """Gives the buffer that holds these ranges of the group's result."""
        graph, tensor = self._graph, group.write.tensor
        storage = Storage.PACKED if tensor in graph.constants else Storage.SHARED
        if tensor in graph.output_names:
            storage = Storage.SHARED if tensor == graph.fault else Storage.ARGUMENT
        elif schedule.place.kind is PlaceKind.AT:
            storage = Storage.LOCAL
        shape = [covered.size for covered in held]
        if schedule.memory.pad_rows and storage is Storage.ARGUMENT:
            raise ScheduleError(f"{schedule.stage}: an output is row-major; leave out pad_rows")
        if storage is Storage.ARGUMENT and graph.dims:
            return Buffer.argument(tensor, graph.dtypes[tensor], graph.sized_shapes[tensor])
        # Threads write partial results side by side, so those always get lines of their own.
        if shape and (schedule.memory.pad_rows or graph.stage[tensor].is_partial):
            per_line = self._rules.row_bytes // DTYPE_BYTES[graph.dtypes[tensor]]
            odd_lines = ceil_div(shape[-1], per_line) | 1
            shape[-1] = odd_lines * per_line
        origin = tuple(covered.origin for covered in held)
        return Buffer.box(tensor, storage, graph.dtypes[tensor], origin, tuple(shape))

    def _folded(self, stage: FlatStage, schedule: StageSchedule, buffer: Buffer) -> Buffer:
        """Gives a recurrence's buffer as a ring, if only its last steps are read; else as it is.

        The ring keeps no more steps than the recurrence looks back, and the current one.
        """
        axes, carried = [axis.name for axis in stage.axes], stage.carried_axes
        first = next((loop for loop in schedule.loops if loop.axis in carried), None)
        if first is None or first[1:] != (1, LoopKind.SERIAL) or first.axis == axes[-1]:
            return buffer
        dimension, extent = axes.index(first.axis), stage.extents[first.axis]
        gaps = [dependence.distances[first.axis] for dependence in stage.dependences]
        kept = 1 + max(most for _, most in gaps)
        others = (other.group for name, other in self.placed.items() if name != stage.name)
        reads = (read for group in others for read in group.reads if read.tensor == stage.name)
        wanted = [read.indices[dimension] for read in reads]
        if kept >= extent or any(at.terms or at.offset < extent - kept for at in wanted):
            return buffer
        levels = list(buffer.levels)
        levels[dimension] = levels[dimension]._replace(tiles=kept)
        return replace(buffer, levels=tuple(levels), ring=dimension)

    def _rolling(
        self, name: str, schedule: StageSchedule, held: list[Range]
    ) -> tuple[int, Range, float] | None:
        """Gives the dimension that rolls, the part of it that is new in a trip, and that part's share.

        It gives None unless a serial loop slides an overlapping window along just one dimension.
        """
        kind, consumer, depth = schedule.place
        if kind is not PlaceKind.AT:
            raise ScheduleError(f"{name}: only a stage placed at a loop can have a rolling buffer")
        loop = self.placed[consumer].space.loops[depth - 1] if depth else None
        if loop is None or loop.kind is not LoopKind.SERIAL:
            return None
        moved = [d for d, covered in enumerate(held) if covered.origin.slope(loop.counter) != 0]
        # The last dimension does not roll, since a vector could then straddle the seam.
        if len(moved) != 1 or moved[0] == len(held) - 1:
            return None
        dimension, window = moved[0], held[moved[0]]
        fresh = rolled(window, loop.counter)
        if not fresh:
            return None
        advance = window.origin.slope(loop.counter) or 0
        computed = window.size + advance * (loop.trips - 1)  # the whole window, then only its front
        return dimension, fresh, computed / (window.size * loop.trips)


def _region_ranges(stage: FlatStage) -> dict[str, Range]:
    """Gives the ranges of an update's region, kept inside its tensor wherever the region lies."""
    ranges = {}
    for axis, start, stop in stage.region:
        extent = stage.extents[axis]
        origin = Index.of_size(start).clamped(extent)
        if origin.terms or is_ranged([stop]):
            size = min(max(most(stop - start), 1), extent)
            ranges[axis] = (
                Range(origin, (size,)).up_to(Index.of_size(stop)).up_to(Index((), extent))
            )
        else:
            ranges[axis] = Range(origin, (max(min(stop, extent) - origin.offset, 1),))
    return ranges
