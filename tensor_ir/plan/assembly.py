"""The part of planning that is the same on all hardware: fusing, placing and nesting the stages."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from tensor_ir.errors import ScheduleError
from tensor_ir.graph import Graph
from tensor_ir.plan.fusion import Group, fuse, inlined_into
from tensor_ir.plan.loops import Rules, check_loops
from tensor_ir.plan.nest import Buffer, Loops, Nest, Storage
from tensor_ir.plan.packs import packed_formula
from tensor_ir.plan.placement import Placement
from tensor_ir.schedule import Pack, PlaceKind, Schedule, StageSchedule


class Assembler(ABC):
    """Turns a graph and a schedule into nests and buffers. One instance makes one plan.

    A subclass for each kind of hardware checks its tiles, plans its packs, and calls `_launches`.
    """

    def __init__(self, graph: Graph, schedule: Schedule, rules: Rules) -> None:
        if [stage.stage for stage in schedule.stages] != list(graph.stage):
            raise ScheduleError(
                f"the schedule must list these stages in order: {', '.join(graph.stage)}"
            )
        self._graph, self._schedule, self._rules = graph, schedule, rules
        self._stage_schedules = {stage.stage: stage for stage in schedule.stages}
        self._inlined = frozenset(
            s.stage for s in schedule.stages if s.place.kind is PlaceKind.INLINE
        )
        self._placement = Placement(graph, rules)
        self._placed = self._placement.placed
        self._buffers = {t.name: Buffer.argument(t.name, t.dtype, t.shape) for t in graph.inputs}

    @abstractmethod
    def _check_tile(self, group: Group, space: Loops) -> None:
        """Raises ScheduleError if the hardware cannot run these loops."""

    @abstractmethod
    def _plan_pack(self, stage: str, pack: Pack, inlined: frozenset[str]) -> tuple[Nest, Buffer]:
        """Gives the nest that copies a packed read, and the panel that it fills."""

    def _finish_loops(self) -> None:  # noqa: B027 (most hardware has nothing to do here)
        """May change the placed nests' loops, once all are known and before any pack is planned."""

    def _launches(self) -> tuple[tuple[Nest, ...], tuple[Nest, ...]]:
        """Plans every stage, and gives the launches that run in bind and those that run on each call."""
        epilogues = [s for s in self._schedule.stages if s.place.kind is PlaceKind.EPILOGUE]
        for stage in (*epilogues, *(self._stage_schedules[name] for name in self._inlined)):
            if stage != StageSchedule(stage.stage, stage.place):
                raise ScheduleError(
                    f"{stage.stage}: an {stage.place.kind} stage has no loops or packs"
                )
        pairs = frozenset((stage.place.stage, stage.stage) for stage in epilogues)
        groups = fuse(self._graph, self._inlined, pairs)
        for group in reversed(groups):  # bounds flow from consumers to producers
            schedule = self._stage_schedules[group.stage.name]
            check_loops(group.stage, schedule, self._rules)
            placed = self._placement.place(group, schedule)
            self._check_tile(group, placed.space)
            self._buffers[placed.buffer.name] = placed.buffer
        self._finish_loops()
        launches = self._assemble(groups)
        storage = {nest: self._buffers[nest.write.tensor].storage for nest in launches}
        bind = tuple(nest for nest in launches if storage[nest] is Storage.PACKED)
        run = tuple(nest for nest in launches if storage[nest] is not Storage.PACKED)
        return bind, run

    def _assemble(self, groups: tuple[Group, ...]) -> list[Nest]:
        """Builds the nests, producers first, and gives the launches, which hold all the others."""
        launches: list[Nest] = []
        # For each stage, the nests that are placed in its own, each with its depth.
        producers: dict[str, list[tuple[int, Nest]]] = {group.stage.name: [] for group in groups}
        for group in groups:
            stage, placed = group.stage, self._placed[group.stage.name]
            site, space = placed.site, placed.space
            formula, children = group.formula, producers[stage.name]
            if packs := self._stage_schedules[stage.name].packs:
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
                stage.name, space, stage.lengths, formula, group.write,
                stage.reducer, group.epilogue, tuple(children),
                memory=self._stage_schedules[stage.name].memory, fresh_share=placed.fresh_share,
            )  # fmt: skip
            if site:
                consumer, depth = site[-1]
                producers[consumer].append((depth, nest))
            else:
                launches.append(nest)
        return launches

    def _pack(
        self, stage: str, pack: Pack, inlined: frozenset[str], children: list[tuple[int, Nest]]
    ) -> Nest:
        """Plans a pack, checks that all it copies is computed by then, and gives its nest.

        `children` are the nests that already lie in that of `stage`, each with its depth.
        """
        number, depth = pack.read, pack.depth
        copy, panel = self._plan_pack(stage, pack, inlined)
        if panel.name in self._buffers:
            raise ScheduleError(f"{stage}: read {number} is packed twice; keep one pack")
        sources = {read.tensor for read in copy.reads}
        if stage in sources:
            raise ScheduleError(f"{stage}: read {number} is the recurrence itself; do not pack it")
        is_launch = panel.storage is not Storage.LOCAL
        if is_launch and not sources.isdisjoint(self._computed_in_launch_around(stage)):
            raise ScheduleError(f"{stage}: read {number} is not ready at the root; pack it deeper")
        for child_depth, child in children:
            if (child_depth > depth or is_launch) and child.write.tensor in sources:
                raise ScheduleError(
                    f"{stage}: read {number} is packed before {child.name} is computed; "
                    f"pack it at depth {child_depth} or deeper"
                )
        self._buffers[panel.name] = panel
        return copy

    def _computed_in_launch_around(self, stage: str) -> Iterator[str]:
        """Gives the tensors that are computed inside the launch that encloses `stage`, if one does."""
        enclosing = dict(self._placed[stage].site)
        for placed in self._placed.values():
            if placed.site and placed.site[0][0] in enclosing:
                yield placed.buffer.name
