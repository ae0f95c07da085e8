"""Fusion choices: what is inlined, what becomes an epilogue, and what runs at a consumer's loop."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace

from search_space.cpu.draft import GuestMark, Sketch
from search_space.growth import InliningGrowth
from tensor_ir.constants import Divisor
from tensor_ir.errors import ScheduleError
from tensor_ir.expression import Call, walk
from tensor_ir.graph import FlatStage, Graph
from tensor_ir.plan.fusion import Group, can_inline, fuse
from tensor_ir.schedule import PlaceKind

_CHEAP_FUNCTIONS = ("add", "sub", "mul", "neg", "abs", "relu", "maximum", "minimum")
_CHEAP_STEPS = 6  # recomputing this much costs no more than storing and loading it


def sample_inlined(graph: Graph, rng: random.Random, daring: float) -> frozenset[str]:
    """Inlines a stage where that adds little work, and with `daring` sometimes against that rule.

    A stage stays stored where inlining would make its readers' bodies or indices too large.
    """
    uses: dict[str, float] = {}  # evaluations of each tensor's elements, if it were inlined
    inlined, growth = set(), InliningGrowth()
    flip = 0.3 * daring / math.sqrt(len(graph.stages))
    for stage in reversed(graph.stages):
        evaluations = stage.points / math.prod(stage.cases.values())
        if can_inline(graph, stage):
            is_constant = stage.name in graph.constants
            if _stays_put(stage):  # a constant one is computed into its reader's panel
                is_inlined = is_constant
            else:
                added = (uses[stage.name] / stage.points - 1) * _steps(graph, stage)
                is_inlined = (added <= _CHEAP_STEPS and not is_constant) != (rng.random() < flip)
            if is_inlined and growth.allows(stage):
                inlined.add(stage.name)
                evaluations = uses[stage.name]
        growth.add(stage, stage.name in inlined)
        for read in stage.reads:
            uses[read.tensor] = uses.get(read.tensor, 0) + evaluations
    return frozenset(inlined)


def _stays_put(stage: FlatStage) -> bool:
    """Inlined, a stage with cases would work all of them out for each element."""
    return bool(stage.cases) and len(stage.nodes) > 3 * _CHEAP_STEPS


def _is_cheap(call: Call) -> bool:
    return call.function in _CHEAP_FUNCTIONS or isinstance(call.arguments[-1], Divisor)


def _steps(graph: Graph, stage: FlatStage) -> int:
    calls = (node for node in walk(stage.body) if isinstance(node, Call))
    steps = sum(1 if _is_cheap(call) else 8 for call in calls)
    for read in stage.reads:
        is_across = bool(stage.axes) and graph.slope(read, stage.axes[-1].name) not in (0, 1)
        steps += 1 + 4 * bool(read.border) + 8 * is_across
    return steps - 1


def possible_epilogues(graph: Graph, inlined: frozenset[str]) -> frozenset[tuple[str, str]]:
    """For each stage that could be one, the largest reduction whose epilogue it could be."""
    pairs = set()
    for group in fuse(graph, inlined, frozenset()):
        producers = (graph.stage.get(read.tensor) for read in group.reads)
        reductions = [stage for stage in producers if stage and stage.reducer]
        for reduction in (
            sorted(reductions, key=lambda stage: -stage.points) if not group.stage.reducer else ()
        ):
            pair = reduction.name, group.stage.name
            if (reduction.name in graph.constants) != (group.stage.name in graph.constants):
                continue
            try:
                fuse(graph, inlined, frozenset([pair]))
            except ScheduleError:
                continue
            pairs.add(pair)
            break
    return frozenset(pairs)


def hosting(
    sketch: Sketch, graph: Graph, groups: tuple[Group, ...], guest: Group
) -> Iterator[tuple[str, int, GuestMark]]:
    """Nests that `guest` could run in, each with the deepest position that encloses its readers.

    First those that hold all of its readers: a recurrence, whose steps then drive the guest, or a
    nest at the root. Failing that, siblings of the same shape.
    """
    name, result, hosts = guest.stage.name, guest.write.tensor, sketch.hosts
    if result in graph.constants:
        return
    later = groups[groups.index(guest) + 1 :]
    chains = [[g.stage.name] for g in later if any(read.tensor == result for read in g.reads)]
    for chain in chains:  # each reader, and the nests around it
        while chain[-1] in hosts:
            chain.append(hosts[chain[-1]])

    def deepest(host: str) -> int:
        outer = sketch.drafts[host].outer
        inner = (chain[chain.index(host) - 1] for chain in chains if host in chain[1:])
        return min([len(outer), *(outer.index(GuestMark(stage)) for stage in inner)])

    if result not in graph.output_names and len({chain[-1] for chain in chains}) == 1:
        for host in chains[0]:
            can_host = host not in hosts or graph.stage[host].dependences
            if can_host and all(host in chain for chain in chains):
                yield host, deepest(host), GuestMark(name)
        return
    sources = {read.tensor for read in guest.reads} | {result}
    for other in later:
        host, is_related = other.stage.name, any(read.tensor in sources for read in other.reads)
        if (
            is_related
            and host not in hosts
            and graph.shapes[other.write.tensor] == graph.shapes[result]
        ):
            yield host, deepest(host), GuestMark(name, PlaceKind.WITH)


def placement_changes(sketch: Sketch, graph: Graph) -> Iterator[Sketch]:
    """Sketches that differ in one stage's place. A nest whose draft is missing needs a new one."""
    groups = fuse(graph, sketch.inlined, sketch.epilogues)
    hosts = sketch.hosts
    for stage in graph.stages:
        if can_inline(graph, stage) and not _stays_put(stage):
            toggled = replace(sketch, inlined=sketch.inlined ^ {stage.name})
            yield toggled
            for host, draft in sketch.drafts.items() if stage.name in sketch.inlined else ():
                if draft.guests:  # its readers may be among them, so it joins them
                    position = draft.outer.index(draft.guests[0])
                    yield toggled.with_draft(host, draft.inserted(position, GuestMark(stage.name)))
    for pair in sorted(possible_epilogues(graph, sketch.inlined)):
        yield replace(sketch, epilogues=sketch.epilogues ^ {pair})
    for group in groups:
        name = group.stage.name
        if name in hosts:
            lifted = sketch.with_draft(
                hosts[name], sketch.drafts[hosts[name]].without(GuestMark(name))
            )
            yield replace(lifted, drafts={k: v for k, v in lifted.drafts.items() if k != name})
            continue
        for host, deepest, mark in hosting(sketch, graph, groups, group):
            marks = [mark] if group.stage.dependences else [*sketch.drafts[name].guests, mark]
            emptied = sketch.with_draft(name, sketch.drafts[name].without(*marks))
            for position in range(sketch.drafts[host].parallel_count, deepest + 1):
                yield emptied.with_draft(host, sketch.drafts[host].inserted(position, *marks))
