"""The schedules of one graph, that is, of a workload under one list of rewrites."""

import functools
import math
import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from search_space.cpu.adapting import adapted_sketches
from search_space.cpu.draft import Draft, GuestMark, Sketch, from_schedule, to_schedule
from search_space.cpu.moves import MOVES
from search_space.cpu.placing import (
    hosting,
    placement_changes,
    possible_epilogues,
    sample_inlined,
)
from search_space.cpu.sampling import MAX_CHAIN, sample_draft, step_choices, with_sampled_packs
from search_space.cpu.tiles import Setting
from tensor_ir.errors import ScheduleError
from tensor_ir.graph import Graph
from tensor_ir.plan.fusion import Group, fuse
from tensor_ir.plan.nest import Nest, Plan, Storage
from tensor_ir.plan.planner import graph_for, plan_graph
from tensor_ir.program import Program
from tensor_ir.schedule import Loop, LoopKind, Schedule
from tensor_ir.targets.cpu import MIB, Target

_SMALL_FLOPS = 2e7
_PACKED_GROWTH = 5  # packing constants is free at run time, so only this limit holds it back
# A recurrence that is placed in another nest costs one more plan of the whole graph, and may hold
# the next one in turn. So a draw places only this many, and leaves the others at the root.
_MOST_PLACED_RECURRENCES = 8


def _new_setting(
    graph: Graph, target: Target, group: Group, sizes: tuple[tuple[str, int], ...]
) -> Setting:
    return Setting(graph, group, dict(sizes), target)


class GraphSpace:
    def __init__(self, program: Program, rewrites: tuple[str, ...], target: Target) -> None:
        self.target, self.rewrites, self.graph = target, rewrites, graph_for(program, rewrites)
        # These caches do not refer to the space, so that it is freed without the cycle collector.
        self.plan = functools.lru_cache(maxsize=512)(
            functools.partial(plan_graph, self.graph, target=target)
        )
        self._setting = functools.lru_cache(maxsize=1024)(
            functools.partial(_new_setting, self.graph, target)
        )
        self._epilogues = functools.lru_cache(maxsize=256)(
            functools.partial(possible_epilogues, self.graph)
        )
        halvings = {target.threads >> n for n in range(target.threads.bit_length())}
        self._thread_counts = sorted(halvings, reverse=True)

    def forget(self) -> None:
        self.plan.cache_clear()
        self._setting.cache_clear()

    @property
    def effort(self) -> float:
        """How much work a candidate is to plan, relative to a single nest."""
        return max(1.0, len(self.graph.stages) / 2)

    def seeds(self) -> list[Schedule]:
        """What the rules alone would choose: fused and not, on all threads and, if small, on one."""
        counts = dict.fromkeys([self.target.threads, *[1] * (self.graph.flops < _SMALL_FLOPS)])
        choices = [(threads, fused) for threads in counts for fused in (1, 0)]
        drawn = [self._sample(random.Random(0), 0, threads, fused) for threads, fused in choices]
        if not any(drawn):  # plain loops are always legal
            drafts = {name: Draft() for name in self.graph.stage}
            return [
                to_schedule(Sketch(frozenset(), frozenset(), drafts, 1), self.graph, self.rewrites)
            ]
        return list(dict.fromkeys(schedule for schedule in drawn if schedule))

    def sample(self, rng: random.Random) -> Schedule | None:
        threads = self.target.threads if rng.random() < 0.8 else rng.choice(self._thread_counts)
        daring = 1 / math.sqrt(self.effort) if rng.random() < 0.5 else 1
        return self._sample(rng, daring, threads, rng.choice([0, 0.7, 1, 1]))

    def unfused(self, rng: random.Random, daring: float) -> Schedule | None:
        """Every stage in a nest of its own."""
        return self._completed(
            Sketch(frozenset(), frozenset(), {}, self.target.threads), rng, daring
        )

    def mutate(self, schedule: Schedule, rng: random.Random) -> Schedule | None:
        sketch, settings = self._opened(schedule)
        weights = [math.sqrt(setting.group.stage.points) for setting in settings.values()]
        (name,) = rng.choices(list(settings), weights)
        draft, setting, luck = sketch.drafts[name], settings[name], rng.random()
        if luck < 0.12 and len(self.graph.stages) > 1:
            changes = list(placement_changes(sketch, self.graph))
            return self._completed(rng.choice(changes), rng, 0.5) if changes else None
        if luck < 0.15:
            return self._legal(replace(sketch, threads=rng.choice(self._thread_counts)))
        if luck < 0.2:
            retiled = replace(draft, tile=setting.sample_tile(rng, 1))
            return self._legal(
                sketch.with_draft(name, with_sampled_packs(retiled, setting, rng, 1))
            )
        if luck < 0.27:
            fresh = sample_draft(setting, 1 if name in sketch.hosts else sketch.threads, rng, 1)
            fresh = fresh.inserted(fresh.parallel_count, *draft.guests)
            return self._legal(sketch.with_draft(name, fresh))
        for _ in range(1 + (rng.random() < 0.35)):
            for move in rng.sample(MOVES, len(MOVES)):
                if variants := list(move(draft, setting)):
                    draft = rng.choice(variants)
                    break
        return self._legal(sketch.with_draft(name, draft))

    def neighbours(self, schedule: Schedule, rng: random.Random) -> Iterator[Schedule]:
        """Every schedule that is one move away, in random order."""
        sketch, settings = self._opened(schedule)
        changes = [replace(sketch, threads=threads) for threads in self._thread_counts]
        changes += placement_changes(sketch, self.graph)
        for name, setting in settings.items():
            drafts = (draft for move in MOVES for draft in move(sketch.drafts[name], setting))
            changes += [sketch.with_draft(name, draft) for draft in drafts]
        rng.shuffle(changes)
        for change in changes:
            neighbour = self._completed(change, random.Random(0), 0)
            if neighbour and neighbour != schedule:
                yield neighbour

    def adapted(self, source: Plan) -> Iterator[Schedule]:
        """What another shape's or processor's schedule becomes here."""
        for sketch in adapted_sketches(source, self.graph, self.target):
            if schedule := self._completed(sketch, random.Random(0), 0):
                yield schedule

    def _opened(self, schedule: Schedule) -> tuple[Sketch, dict[str, Setting]]:
        sketch, plan = from_schedule(schedule, self.graph), self.plan(schedule)
        nests = {nest.name: nest for launch in plan.bind + plan.run for nest in launch.walk()}
        settings = {
            group.stage.name: self._setting(
                group, tuple(nests[group.stage.name].space.spans[0].items())
            )
            for group in fuse(self.graph, sketch.inlined, sketch.epilogues)
        }
        return sketch, settings

    def _sample(
        self, rng: random.Random, daring: float, threads: int, fusing: float
    ) -> Schedule | None:
        graph = self.graph
        try:
            inlined = sample_inlined(graph, rng, daring)
            pairs = sorted(self._epilogues(inlined))
        except ScheduleError:  # too much was inlined
            inlined, pairs = frozenset(), sorted(self._epilogues(frozenset()))
        epilogues = frozenset(pair for pair in pairs if rng.random() >= 0.05 * daring)
        sketch = Sketch(inlined, epilogues, {}, threads)
        try:
            groups = fuse(graph, inlined, epilogues)
        except ScheduleError:
            return None
        recurrences_left = _MOST_PLACED_RECURRENCES
        for group in reversed(groups):
            may_join = rng.random() < fusing and (recurrences_left or not group.stage.dependences)
            found = next(hosting(sketch, graph, groups, group), None) if may_join else None
            draft = Draft()  # a guest's loops are drawn once its size is known
            if found:
                name, deepest, mark = found
                host = sketch.drafts[name]
                position = min(host.parallel_count, deepest)
                if host.guests:
                    position = min(deepest, host.outer.index(host.guests[0]))
                elif name in sketch.hosts:  # a recurrence: inside its first step
                    position = min(1, deepest)
                elif rng.random() < 0.6 * daring:
                    position = rng.randint(position, deepest)
                sketch = sketch.with_draft(name, host.inserted(position, mark))
                if group.stage.dependences:  # it may get guests, so it needs its loops now
                    recurrences_left -= 1
                    plain = {g.stage.name: Draft() for g in groups} | dict(sketch.drafts)
                    drawn = self._with_drawn_loops(
                        replace(sketch, drafts=plain), [mark.stage], rng, daring
                    )
                    draft = from_schedule(drawn, graph).drafts[mark.stage] if drawn else draft
            else:
                setting = self._setting(group, tuple(group.stage.extents.items()))
                draft = sample_draft(setting, threads, rng, daring)
            sketch = sketch.with_draft(group.stage.name, draft)
        for root in dict.fromkeys(n for n in sketch.hosts.values() if n not in sketch.hosts):
            room_bytes = self.target.l2_bytes * 2 ** (daring * rng.uniform(-3, 1.5) - 1)
            sketch = self._blocked(sketch, root, room_bytes)
        return self._with_drawn_loops(
            sketch, [n for n in sketch.hosts if not graph.stage[n].dependences], rng, daring
        )

    def _blocked(self, sketch: Sketch, host: str, room_bytes: float) -> Sketch:
        """Adds loops around a host's guests, outer axes first, until their buffers fit the room."""

        def held(candidate: Sketch) -> tuple[int, Mapping[str, int]]:
            plan = self.plan(to_schedule(candidate, self.graph, self.rewrites))
            (nest,) = (launch for launch in plan.bind + plan.run if launch.name == host)
            guests = [(depth, child) for depth, child in nest.children if not child.is_pack]
            buffers = (
                plan.buffers[inner.write.tensor] for _, child in guests for inner in child.walk()
            )
            size = sum(buffer.size_bytes for buffer in buffers if buffer.storage is Storage.LOCAL)
            return size, nest.space.spans[guests[0][0]]

        with suppress(ScheduleError):
            size, spans = held(sketch)
            (group,) = (
                g
                for g in fuse(self.graph, sketch.inlined, sketch.epilogues)
                if g.stage.name == host
            )
            axes = [axis.name for axis in group.stage.axes]
            for axis in [a for a in axes if a in group.grains] or axes:
                draft = sketch.drafts[host]
                unit = math.lcm(draft.tile.size(axis), group.grains.get(axis, 1))
                steps = step_choices(spans[axis], unit)
                if size <= room_bytes or not steps:
                    continue
                step = max(
                    [steps[0], *(step for step in steps if step <= spans[axis] * room_bytes / size)]
                )
                blocked = sketch.with_draft(
                    host, draft.inserted(draft.outer.index(draft.guests[0]), Loop(axis, step))
                )
                if (smaller := held(blocked))[0] < 0.7 * size:
                    sketch, (size, spans) = blocked, smaller
        return sketch

    def _completed(self, sketch: Sketch, rng: random.Random, daring: float) -> Schedule | None:
        """After a change of places: drops what no longer applies, and draws what is missing."""
        try:
            possible = self._epilogues(sketch.inlined)
        except ScheduleError:
            return None
        epilogues = sketch.epilogues & possible
        names = [
            s
            for s in self.graph.stage
            if s not in sketch.inlined and s not in dict(epilogues).values()
        ]
        gone = [GuestMark(name) for name in sketch.drafts if name not in names]
        drafts = {name: sketch.drafts.get(name, Draft()).without(*gone) for name in names}
        missing = [name for name in names if name not in sketch.drafts]
        completed = replace(sketch, epilogues=epilogues, drafts=drafts)
        return self._with_drawn_loops(completed, missing, rng, daring)

    def _with_drawn_loops(
        self, sketch: Sketch, names: list[str], rng: random.Random, daring: float
    ) -> Schedule | None:
        if names:
            try:
                _, settings = self._opened(to_schedule(sketch, self.graph, self.rewrites))
            except ScheduleError:
                return None
            for name in names:
                threads = 1 if name in sketch.hosts else sketch.threads
                sketch = sketch.with_draft(name, sample_draft(settings[name], threads, rng, daring))
        return self._legal(sketch)

    def _legal(self, sketch: Sketch) -> Schedule | None:
        schedule = to_schedule(self._with_panel_widths(sketch), self.graph, self.rewrites)
        try:
            plan = self.plan(schedule)
        except ScheduleError:
            return None
        constant_bytes = sum(t.size_bytes for t in self.graph.inputs if t.constant)
        packs = (plan.buffers[nest.name].size_bytes for nest in plan.bind if nest.is_pack)
        if sum(packs) > _PACKED_GROWTH * constant_bytes + MIB:
            return None
        nests = [nest for launch in plan.bind + plan.run for nest in launch.walk()]
        if not all(map(self._sums_accurately, nests)):
            return None
        idle = {nest.name for nest in nests if nest.memory.rolling and nest.fresh_share == 1}
        stages = (
            replace(s, memory=s.memory._replace(rolling=False)) if s.stage in idle else s
            for s in schedule.stages
        )
        return replace(schedule, stages=tuple(stages)) if idle else schedule

    def _with_panel_widths(self, sketch: Sketch) -> Sketch:
        """Narrow panels are as fast as wide ones or faster, once they come from beyond L2."""
        graph, room_bytes = self.graph, self.target.l2_bytes * sketch.threads
        for name, draft in sketch.drafts.items():
            packed = (graph.stage[name].reads[number].tensor for number in draft.root_packs)
            is_far = any(t in graph.constants and graph.size_bytes(t) > room_bytes for t in packed)
            if is_far != draft.memory.narrow_panels:
                memory = draft.memory._replace(narrow_panels=is_far)
                sketch = sketch.with_draft(name, replace(draft, memory=memory))
        return sketch

    def _sums_accurately(self, nest: Nest) -> bool:
        if nest.reducer != "sum":
            return True
        space = nest.space
        lane_axis = space.vector.axis if space.vector else None
        inner = (
            loop.trips
            for loop in space.loops[space.tile_depth :]
            if loop.reduces and (loop.kind is LoopKind.SERIAL or loop.axis != lane_axis)
        )
        passes = space.passes
        chain = math.prod(inner)
        return max(chain, passes) <= max(MAX_CHAIN, 8 * math.sqrt(chain * passes))
