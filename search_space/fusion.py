"""The fusion choices that all hardware has: inlining, epilogues, and running inside a consumer's nest."""

import functools
import math
import random
from collections.abc import Iterator, Mapping, Sequence

from search_space.growth import InliningGrowth
from search_space.sketch import Epilogues
from tensor_ir.constants import Divisor
from tensor_ir.errors import ScheduleError
from tensor_ir.expression import Call, walk
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.instructions.table import WORD_BYTES
from tensor_ir.plan.fusion import Group, can_inline, fuse
from tensor_ir.plan.triangles import diagonals
from tensor_ir.schedule import PlaceKind
from tilewright_runtime.tensors import DTYPE_BYTES

# The cost of recomputing a stage is counted in steps. A cheap function or a plain load is one.
_CHEAP_FUNCTIONS = ("add", "sub", "mul", "neg", "abs", "relu", "maximum", "minimum")
_OTHER_FUNCTION_STEPS = 8
_MASK_STEPS = 4  # added to a read that may lie outside its tensor
_GATHER_STEPS = 8  # added to a read that is not contiguous along the stage's last axis
_STORING_STEPS = 6  # recomputing this much costs no more than storing the element and loading it
_MOST_INLINED_CASE_NODES = 18
_FLIP_CHANCE = (
    0.3  # of going against the rule for inlining, at temperature 1 in a graph of one stage
)


def sample_inlined(graph: Graph, rng: random.Random, temperature: float) -> frozenset[str]:
    """Draws the stages to inline: those where that adds little work, with exceptions if it is warm.

    A stage stays stored where inlining would make its readers' bodies or indices too large.
    """
    uses: dict[str, float] = {}  # evaluations of each tensor's elements, if it were inlined
    inlined, growth = set(), InliningGrowth()
    flip_chance = _FLIP_CHANCE * temperature / math.sqrt(len(graph.stages))
    for stage in reversed(graph.stages):
        evaluations = stage.points / math.prod(stage.cases.values())
        if can_inline(graph, stage):
            is_constant = stage.name in graph.constants
            if stage.makes_words:  # one of a constant is computed into its reader's panel
                is_inlined = is_constant or (
                    _lies_in_words(graph, stage) != (rng.random() < flip_chance)
                )
            elif has_long_cases(stage):
                is_inlined = is_constant  # it is then computed into its reader's panel, once
            else:
                added_steps = (uses[stage.name] / stage.points - 1) * _steps(graph, stage)
                is_inlined = added_steps <= _STORING_STEPS and not is_constant
                if rng.random() < flip_chance:
                    is_inlined = not is_inlined
            if is_inlined and growth.allows(stage):
                inlined.add(stage.name)
                evaluations = uses[stage.name]
        growth.add(stage, stage.name in inlined)
        for read in stage.reads:
            uses[read.tensor] = uses.get(read.tensor, 0) + evaluations
    return frozenset(inlined)


def _lies_in_words(graph: Graph, stage: FlatStage) -> bool:
    """Says whether a stage's words are already there in memory, so that reading one is a plain load."""
    first = stage.reads[0]
    is_plain = isinstance(stage.body, Call) and list(stage.body.arguments) == stage.reads
    is_narrow = len(stage.reads) * DTYPE_BYTES[graph.dtypes[first.tensor]] == WORD_BYTES
    return (
        is_plain
        and is_narrow
        and not first.border
        and first.indices[:-1] == stage.reads[-1].indices[:-1]
    )


def has_long_cases(stage: FlatStage) -> bool:
    """Says whether a stage chooses between long expressions. Inlined, it would work all of them out."""
    return bool(stage.cases) and len(stage.nodes) > _MOST_INLINED_CASE_NODES


def padded_copies(graph: Graph) -> set[str]:
    """Gives the stages that only copy a tensor and add a border to it."""
    copies = (stage for stage in graph.stages if stage.reads == [stage.body] and not stage.reducer)
    return {
        stage.name
        for stage in copies
        if stage.reads[0].border and not stage.dependences and stage.name not in graph.output_names
    }


def _steps(graph: Graph, stage: FlatStage) -> int:
    """Counts how many more steps computing one element takes than loading it."""
    steps = 0
    for call in (node for node in walk(stage.body) if isinstance(node, Call)):
        is_cheap = call.function in _CHEAP_FUNCTIONS or isinstance(call.arguments[-1], Divisor)
        steps += 1 if is_cheap else _OTHER_FUNCTION_STEPS
    for read in stage.reads:
        steps += 1
        if read.border:
            steps += _MASK_STEPS
        if stage.axes and graph.slope(read, stage.axes[-1].name) not in (0, 1):
            steps += _GATHER_STEPS
    return steps - 1


@functools.lru_cache(maxsize=256)
def possible_epilogues(graph: Graph, inlined: frozenset[str]) -> Epilogues:
    """Pairs each stage that could be an epilogue with the largest reduction that could take it."""
    pairs = set()
    for group in fuse(graph, inlined, frozenset()):
        if group.stage.reducer:
            continue
        producers = (graph.stage.get(read.tensor) for read in group.reads)
        reductions = [stage for stage in producers if stage and stage.reducer]
        for reduction in sorted(reductions, key=lambda stage: -stage.points):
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


def reader_chains(
    producer: Group, later: Sequence[Group], consumer_of: Mapping[str, str]
) -> list[list[str]]:
    """Lists, for each reader of a producer, that reader and then the nests around it, outwards.

    `later` are the nests that run after the producer. `consumer_of` says which of them run inside another.
    """
    result = producer.write.tensor
    chains = [[g.stage.name] for g in later if any(read.tensor == result for read in g.reads)]
    for chain in chains:
        while chain[-1] in consumer_of:
            chain.append(consumer_of[chain[-1]])
    return chains


def possible_consumers(
    graph: Graph, producer: Group, later: Sequence[Group], consumer_of: Mapping[str, str]
) -> Iterator[tuple[str, PlaceKind]]:
    """Gives the nests that a producer could run inside, the most promising first.

    If one nest encloses all its readers, it may run `at` that nest, or at a recurrence in between,
    whose steps then drive it. Otherwise it may run `with` a related nest of the same shape.
    """
    result = producer.write.tensor
    if result in graph.constants or result in diagonals(graph):  # its reader needs it whole
        return
    chains = reader_chains(producer, later, consumer_of)
    if result not in graph.output_names and len({chain[-1] for chain in chains}) == 1:
        for name in chains[0]:
            can_enclose = name not in consumer_of or graph.stage[name].dependences
            if can_enclose and all(name in chain for chain in chains):
                yield name, PlaceKind.AT
        return
    sources = {read.tensor for read in producer.reads} | {result}
    for other in later:
        is_related = any(read.tensor in sources for read in other.reads)
        is_alike = graph.shapes[other.write.tensor] == graph.shapes[result]
        if is_related and is_alike and other.stage.name not in consumer_of:
            yield other.stage.name, PlaceKind.WITH
