"""Where each nest runs, what it covers there, and the buffer that it fills."""

from dataclasses import replace
from typing import NamedTuple, TypeAlias

from tensor_ir.errors import ScheduleError
from tensor_ir.graph import FlatStage, Graph
from tensor_ir.index import Index
from tensor_ir.plan.bounds import (
    Reader,
    cut_at_start,
    guest_boxes,
    host_boxes,
    needed_range,
    rolled,
)
from tensor_ir.plan.fusion import Group
from tensor_ir.plan.loops import Rules, count_loops
from tensor_ir.plan.nest import Buffer, Loops, Range, Storage
from tensor_ir.rounding import ceil_div
from tensor_ir.schedule import LoopKind, PlaceKind, StageSchedule
from tilewright_runtime.tensors import DTYPE_BYTES

# The loops around a nest, outermost first, as `(stage, depth)`.
Site: TypeAlias = tuple[tuple[str, int], ...]


class Placed(NamedTuple):
    group: Group
    site: Site
    windows: dict[str, Range]  # what its buffer holds after a run
    space: Loops  # what a run computes, which is less at the padding, or if the buffer rolls
    fresh_share: float
    buffer: Buffer


class Placement:
    """Give it the groups last first, since bounds flow from consumers to producers."""

    def __init__(self, graph: Graph, rules: Rules) -> None:
        self._graph, self._rules = graph, rules
        self._trips: dict[str, int] = {}
        self.placed: dict[str, Placed] = {}

    def place(self, group: Group, schedule: StageSchedule) -> Placed:
        stage, (kind, host, depth) = group.stage, schedule.place
        written = group.written_axes
        windows = {axis: Range(Index(), (extent,)) for axis, extent in stage.extents.items()}
        held, site = [windows[axis] for axis in written], Site(())
        if kind is not PlaceKind.ROOT:
            site = self._site(stage.name, host, depth)
            covered = (
                self._needed(group, site) if kind is PlaceKind.AT else self._shared(group, site)
            )
            windows |= zip(written, covered, strict=True)
            held = covered if kind is PlaceKind.AT else held
        buffer, ranges, fresh_share = self._buffer(group, schedule, held), windows, 1.0
        if schedule.memory.rolling and (rolling := self._rolling(stage.name, schedule, held)):
            ring, fresh, fresh_share = rolling
            buffer, ranges = replace(buffer, ring=ring), windows | {written[ring]: fresh}
        elif kind is PlaceKind.AT and stage.dependences:
            buffer = self._folded(stage, schedule, buffer)
        if kind is PlaceKind.AT:
            ranges = {a: cut_at_start(ranges[a], windows[a], self._trips) for a in ranges}
        reduced = {axis.name for axis in stage.reduced}
        space = count_loops(stage.name, ranges, schedule.loops, reduced, schedule.accumulate_at)
        self._trips |= {loop.counter: loop.trips for loop in space.loops}
        self.placed[stage.name] = Placed(group, site, windows, space, fresh_share, buffer)
        return self.placed[stage.name]

    def check_depth(self, what: str, host: str, depth: int) -> None:
        space = self.placed[host].space
        deepest = len(space.walking) if self._rules.hosts_inside_accumulators else space.tile_depth
        if not len(space.parallel) <= depth <= deepest:
            raise ScheduleError(
                f"{what} must lie inside the parallel loops of {host} and outside its register "
                f"tile: a depth from {len(space.parallel)} to {deepest}, not {depth}"
            )

    def _site(self, name: str, host: str, depth: int) -> Site:
        if host not in self.placed:
            raise ScheduleError(f"{name}: {host} is not a later stage with loops of its own")
        if self.placed[host].fresh_share < 1:
            raise ScheduleError(f"{name}: {host} has a rolling buffer; place it beside {host}")
        self.check_depth(f"{name}: its place", host, depth)
        return (*self.placed[host].site, (host, depth))

    def _readers(self, tensor: str, site: Site) -> tuple[list[Reader], list[str]]:
        """Those inside the site's last loop with what they cover, and the names of the others."""
        host, depth = site[-1]
        loops = (loop for owner, level in site for loop in self.placed[owner].space.loops[:level])
        outer = frozenset(loop.counter for loop in loops)
        inside, outside = [], []
        for name, other in self.placed.items():
            reads, extents = other.group.extremes.get(tensor), other.group.stage.extents
            if reads and name == host:
                inside.append(Reader(host_boxes(other.space, depth), reads, extents))
            elif reads and dict(other.site).get(host, -1) >= depth:
                boxes = guest_boxes(other.windows, outer, self._trips)
                inside.append(Reader(boxes, reads, extents))
            elif reads:
                outside.append(name)
        return inside, outside

    def _needed(self, group: Group, site: Site) -> list[Range]:
        name, result, (host, depth) = group.stage.name, group.write.tensor, site[-1]
        if result in self._graph.output_names:
            raise ScheduleError(f"{name}: an output is computed whole; use root or with")
        inside, outside = self._readers(result, site)
        if outside:
            raise ScheduleError(
                f"{name}: {outside[0]} reads it outside loop {depth} of {host}; place it further out"
            )
        return self._read_ranges(group, inside)

    def _read_ranges(self, group: Group, readers: list[Reader]) -> list[Range]:
        shape, carried = self._graph.shapes[group.write.tensor], group.stage.carried_axes
        return [  # a recurrence needs all that comes before, so it is not cut along those axes
            Range(Index(), (extent,))
            if axis in carried
            else needed_range(d, extent, readers, self._trips, self._rules.skips_empty_nests)
            for d, (axis, extent) in enumerate(zip(group.written_axes, shape, strict=True))
        ]

    def _shared(self, group: Group, site: Site) -> list[Range]:
        """A sibling's tile: the one that its host is writing."""
        name, result, (host, depth) = group.stage.name, group.write.tensor, site[-1]
        owner, graph = self.placed[host], self._graph
        other = owner.group.write.tensor
        if (
            owner.site
            or graph.shapes[other] != graph.shapes[result]
            or any(loop.reduces for loop in owner.space.loops[:depth])
            or (other in graph.constants) != (result in graph.constants)
            or group.stage.carried_axes
        ):
            raise ScheduleError(
                f"{name}: a sibling has the shape of a stage at the root, lies outside that one's "
                f"reducing loops, and is no recurrence; it cannot be with {host}"
            )
        tile = [owner.space.covered(axis, depth) for axis in owner.group.written_axes]
        inside, outside = self._readers(result, site)
        later = list(self.placed)[: list(self.placed).index(host)]
        early = [
            reader
            for reader in outside
            if next(iter(dict(self.placed[reader].site)), reader) not in later
        ]
        wanted = self._read_ranges(group, inside) if inside else tile
        if early or any(
            w.origin != t.origin or w.size > t.size for w, t in zip(wanted, tile, strict=True)
        ):
            raise ScheduleError(
                f"{name}: with {host}, some of it is read before it is computed; use root"
            )
        return tile

    def _buffer(self, group: Group, schedule: StageSchedule, held: list[Range]) -> Buffer:
        graph, tensor = self._graph, group.write.tensor
        storage = Storage.PACKED if tensor in graph.constants else Storage.SHARED
        if tensor in graph.output_names:
            storage = Storage.ARGUMENT
        elif schedule.place.kind is PlaceKind.AT:
            storage = Storage.LOCAL
        shape = [covered.size for covered in held]
        if schedule.memory.pad_rows and storage is Storage.ARGUMENT:
            raise ScheduleError(f"{schedule.stage}: an output is row-major; leave out pad_rows")
        # Threads write partial results side by side, so those always get lines of their own.
        if shape and (schedule.memory.pad_rows or graph.stage[tensor].is_partial):
            per_line = self._rules.row_bytes // DTYPE_BYTES[graph.dtypes[tensor]]
            shape[-1] = (ceil_div(shape[-1], per_line) | 1) * per_line
        origin = tuple(covered.origin for covered in held)
        return Buffer.box(tensor, storage, graph.dtypes[tensor], origin, tuple(shape))

    def _folded(self, stage: FlatStage, schedule: StageSchedule, buffer: Buffer) -> Buffer:
        """A recurrence that is only read at its end keeps no more steps than it looks back."""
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
        """The dimension that rolls, its fresh part, and that part's share; None if none overlaps."""
        kind, host, depth = schedule.place
        if kind is not PlaceKind.AT:
            raise ScheduleError(f"{name}: only a stage placed at a loop can have a rolling buffer")
        loop = self.placed[host].space.loops[depth - 1] if depth else None
        if loop is None or loop.kind is not LoopKind.SERIAL:
            return None
        moved = [d for d, covered in enumerate(held) if covered.origin.slope(loop.counter) != 0]
        # The last dimension does not roll, since a vector could then straddle the seam.
        if len(moved) != 1 or moved[0] == len(held) - 1:
            return None
        window = held[moved[0]]
        if fresh := rolled(window, loop.counter):
            advance = window.origin.slope(loop.counter) or 0
            return (
                moved[0],
                fresh,
                (window.size + advance * (loop.trips - 1)) / (window.size * loop.trips),
            )
        return None
