"""From a graph and a schedule to nests and buffers: the part that is the same on all hardware."""

from abc import ABC, abstractmethod

from tensor_ir.errors import ScheduleError
from tensor_ir.graph import Graph
from tensor_ir.index import Index
from tensor_ir.plan.fusion import Group, fuse, inlined_into
from tensor_ir.plan.loops import Rules, check_loops
from tensor_ir.plan.nest import Buffer, Loops, Nest, Storage
from tensor_ir.plan.packs import packed_formula
from tensor_ir.plan.placement import Placement
from tensor_ir.schedule import Pack, PlaceKind, Schedule, StageSchedule


class Assembler(ABC):
    def __init__(self, graph: Graph, schedule: Schedule, rules: Rules) -> None:
        if [stage.stage for stage in schedule.stages] != list(graph.stage):
            raise ScheduleError(
                f"the schedule must list these stages in order: {', '.join(graph.stage)}"
            )
        self._graph, self._schedule, self._rules = graph, schedule, rules
        self._of = {stage.stage: stage for stage in schedule.stages}
        self._inlined = frozenset(
            s.stage for s in schedule.stages if s.place.kind is PlaceKind.INLINE
        )
        self._placement = Placement(graph, rules)
        self._placed = self._placement.placed
        self._buffers = {
            t.name: Buffer.box(
                t.name, Storage.ARGUMENT, t.dtype, (Index(),) * len(t.shape), t.shape
            )
            for t in graph.inputs
        }

    @abstractmethod
    def _check_tile(self, group: Group, space: Loops) -> None:
        """Raises ScheduleError if the hardware cannot run these loops."""

    @abstractmethod
    def _plan_pack(self, stage: str, pack: Pack, inlined: frozenset[str]) -> tuple[Nest, Buffer]:
        """The copying nest and its panel."""

    def _launches(self) -> tuple[tuple[Nest, ...], tuple[Nest, ...]]:
        """Those of bind, and those of each call."""
        epilogues = [s for s in self._schedule.stages if s.place.kind is PlaceKind.EPILOGUE]
        for stage in (*epilogues, *(self._of[name] for name in self._inlined)):
            if stage != StageSchedule(stage.stage, stage.place):
                raise ScheduleError(
                    f"{stage.stage}: an {stage.place.kind} stage has no loops or packs"
                )
        pairs = frozenset((stage.place.stage, stage.stage) for stage in epilogues)
        groups = fuse(self._graph, self._inlined, pairs)
        for group in reversed(groups):
            schedule = self._of[group.stage.name]
            check_loops(group.stage, schedule, self._rules)
            placed = self._placement.place(group, schedule)
            self._check_tile(group, placed.space)
            self._buffers[placed.buffer.name] = placed.buffer
        launches = self._assemble(groups)
        storage = {nest: self._buffers[nest.write.tensor].storage for nest in launches}
        bind = tuple(nest for nest in launches if storage[nest] is Storage.PACKED)
        run = tuple(nest for nest in launches if storage[nest] is not Storage.PACKED)
        return bind, run

    def _assemble(self, groups: tuple[Group, ...]) -> list[Nest]:
        """Builds the nests, producers first, and hangs each on its host or lists it as a launch."""
        launches: list[Nest] = []
        guests: dict[str, list[tuple[int, Nest]]] = {group.stage.name: [] for group in groups}
        for group in groups:
            stage, placed = group.stage, self._placed[group.stage.name]
            site, space = placed.site, placed.space
            formula, children = group.formula, guests[stage.name]
            if packs := self._of[stage.name].packs:
                inlined = inlined_into(self._graph, stage.name, self._inlined)
                for pack in packs:
                    copy = self._pack(stage.name, pack, inlined, children)
                    if self._buffers[copy.name].storage is Storage.LOCAL:
                        children.append((pack.depth, copy))
                    else:
                        launches.append(copy)
                formula = packed_formula(
                    self._graph, stage.name, tuple(p.read for p in packs), inlined
                )
            nest = Nest(
                stage.name, space, stage.extents, formula, group.write,
                stage.reducer, group.epilogue, tuple(children),
                memory=self._of[stage.name].memory, fresh_share=placed.fresh_share,
            )  # fmt: skip
            if site:
                guests[site[-1][0]].append((site[-1][1], nest))
            else:
                launches.append(nest)
        return launches

    def _pack(
        self, stage: str, pack: Pack, inlined: frozenset[str], guests: list[tuple[int, Nest]]
    ) -> Nest:
        number, depth = pack.read, pack.depth
        copy, panel = self._plan_pack(stage, pack, inlined)
        if panel.name in self._buffers:
            raise ScheduleError(f"{stage}: read {number} is packed twice; keep one pack")
        sources = {read.tensor for read in copy.reads}
        if stage in sources:
            raise ScheduleError(f"{stage}: read {number} is the recurrence itself; do not pack it")
        unready = (
            p
            for p in self._placed.values()
            if p.site and p.site[0][0] in dict(self._placed[stage].site)
        )
        if panel.storage is not Storage.LOCAL and any(p.buffer.name in sources for p in unready):
            raise ScheduleError(f"{stage}: read {number} is not ready at the root; pack it deeper")
        for guest_depth, guest in guests:
            is_hoisted = panel.storage is not Storage.LOCAL
            if (guest_depth > depth or is_hoisted) and guest.write.tensor in sources:
                raise ScheduleError(
                    f"{stage}: read {number} is packed before {guest.name} is computed; "
                    f"pack it at depth {guest_depth} or deeper"
                )
        self._buffers[panel.name] = panel
        return copy
