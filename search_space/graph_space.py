"""The schedules of one graph, that is, of a program under one list of rewrites."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from search_space.filters import FILTERS, ILLEGAL, first_rejecting
from search_space.fusion import padded_copies, possible_epilogues, sample_inlined
from search_space.mutators import Parent, in_weighted_order
from search_space.rules import AnyRules, Draw
from search_space.sketch import Epilogues, Sketch
from tensor_ir.errors import ScheduleError
from tensor_ir.plan.nest import BasePlan
from tensor_ir.schedule import Schedule

_MUTATION_TEMPERATURE = 0.5  # for the drafts that a mutator leaves to be drawn
_UNFUSED_TEMPERATURE = 0.7


class GraphSpace:
    """Draws fusion choices, has a backend's rules draw the nests, and lets through what is worth trying.

    A method that gives one schedule gives None if its candidate was rejected. The reason is counted in
    `rejections`.
    """

    def __init__(self, rules: AnyRules, rejections: Counter[str]) -> None:
        self.rules, self.rejections = rules, rejections
        self.graph, self.target = rules.graph, rules.target
        self.plan: Callable[[Schedule], BasePlan] = rules.plan
        self._filters = {n: f for n, f in FILTERS.items() if n not in rules.waived_filters}
        # How much work a candidate is to plan, relative to a single nest.
        self.effort = max(1.0, len(self.graph.stages) / rules.stages_per_effort)

    def seeds(self) -> list[Schedule]:
        """Gives what the rules alone would choose, or plain loops if all of that is rejected."""
        drawn = [self._sample(draw, random.Random(draw.number)) for draw in self.rules.seed_draws()]
        if self.rules.seeds_plain_loops:
            drawn.append(self._admitted(self.rules.plain))
        return list(dict.fromkeys(filter(None, drawn))) or [self.plain()]

    def plain(self) -> Schedule:
        """Gives the simplest legal schedule, whatever the filters say of it."""
        return self.rules.to_schedule(self.rules.plain())

    def sample(self, rng: random.Random) -> Schedule | None:
        """Draws a schedule at random."""
        return self._sample(self.rules.random_draw(rng, self.effort), rng)

    def unfused(self, rng: random.Random, count: int) -> Iterator[Schedule]:
        """Draws schedules with a nest for every stage: the rules' choice, and then `count` more."""
        bare = self.rules.plain().without_drafts(*self.graph.stage)
        for temperature in [0, *[_UNFUSED_TEMPERATURE] * count]:
            if schedule := self._finished(bare, rng, temperature):
                yield schedule

    def mutate(self, schedule: Schedule, rng: random.Random) -> Schedule | None:
        """Applies a mutator from the backend's table. Larger nests are likelier to be changed."""
        sketch, contexts = self.rules.opened(self.plan(schedule))
        weights = [math.sqrt(self.graph.stage[name].points) for name in contexts]
        (stage,) = rng.choices(list(contexts), weights)
        parent = Parent(sketch, stage, contexts[stage])
        for mutator in in_weighted_order(self.rules.mutators, rng):
            if changed := mutator(parent, rng):
                return self._finished(changed, rng, _MUTATION_TEMPERATURE)
        return None

    def neighbours(self, schedule: Schedule, rng: random.Random) -> Iterator[Schedule]:
        """Gives every schedule that is one move away, in random order."""
        sketch, contexts = self.rules.opened(self.plan(schedule))
        changes = list(self.rules.graph_moves(sketch))
        for stage, context in contexts.items():
            for move in self.rules.moves:
                changes += [
                    sketch.with_draft(stage, d) for d in move(sketch.drafts[stage], context)
                ]
        rng.shuffle(changes)
        for change in changes:
            neighbour = self._finished(change, random.Random(0), temperature=0)
            if neighbour and neighbour != schedule:
                yield neighbour

    def adapted(self, source: BasePlan) -> Iterator[Schedule]:
        """Gives what another shape's or another machine's schedule becomes here."""
        if source.graph.stage.keys() == self.graph.stage.keys():
            for sketch in self.rules.adapted(source):
                if schedule := self._finished(sketch, random.Random(0), temperature=0):
                    yield schedule

    def grafted(self, donor: object) -> Iterator[Schedule]:
        """Gives what the schedule of another program becomes here."""
        sketches = self.rules.grafted(donor)
        return filter(None, (self._finished(s, random.Random(0), temperature=0) for s in sketches))

    def _sample(self, draw: Draw, rng: random.Random) -> Schedule | None:
        inlined, epilogues = self._sample_fusion(draw.temperature, rng)
        return self._admitted(lambda: self.rules.sample(inlined, epilogues, draw, rng))

    def _sample_fusion(
        self, temperature: float, rng: random.Random
    ) -> tuple[frozenset[str], Epilogues]:
        """Draws which stages are inlined, and which become epilogues."""
        graph, rules = self.graph, self.rules
        inlined = sample_inlined(graph, rng, temperature)
        if rules.inline_padding_chance and rng.random() < rules.inline_padding_chance:
            inlined |= padded_copies(graph)
        try:
            possible = possible_epilogues(graph, inlined)
        except ScheduleError:  # too much was inlined
            inlined, possible = frozenset(), possible_epilogues(graph, frozenset())
        dropping = rules.drop_epilogue_chance * temperature
        return inlined, frozenset(pair for pair in sorted(possible) if rng.random() >= dropping)

    def _finished(
        self, sketch: Sketch[Any], rng: random.Random, temperature: float
    ) -> Schedule | None:
        return self._admitted(lambda: self._completed(sketch, rng, temperature))

    def _completed(
        self, sketch: Sketch[Any], rng: random.Random, temperature: float
    ) -> Sketch[Any]:
        """Drops the epilogues that a change has ruled out, and has the missing drafts drawn."""
        possible = possible_epilogues(self.graph, sketch.inlined)
        if not sketch.epilogues <= possible:
            sketch = replace(sketch, epilogues=sketch.epilogues & possible)
        if sketch.drafts.keys() != set(sketch.nests(self.graph)):
            sketch = self.rules.completed(sketch, rng, temperature)
        return sketch

    def _admitted(self, make_sketch: Callable[[], Sketch[Any]]) -> Schedule | None:
        """Gives a sketch's schedule, unless drawing it, planning it or a filter finds fault."""
        try:
            schedule = self.rules.to_schedule(make_sketch())
            rejecting = first_rejecting(self._filters, self.plan(schedule))
        except ScheduleError:
            rejecting = ILLEGAL
        if rejecting:
            self.rejections[rejecting] += 1
            return None
        return schedule
