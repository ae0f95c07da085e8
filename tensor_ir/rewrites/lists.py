"""Lists of rewrites: applying one to a graph, and choosing those that the search tries."""

import itertools
from collections.abc import Iterable, Iterator

from tensor_ir import limits
from tensor_ir.errors import ScheduleError
from tensor_ir.expression import walk
from tensor_ir.graph import Graph
from tensor_ir.instructions.table import CPU_INSTRUCTIONS
from tensor_ir.rewrites.record import Rewrite
from tensor_ir.rewrites.table import DEFINITIONS

MAX_REWRITES = 32  # in one list; each one passes over the whole graph
# A list that names each rewrite once enlarges the graph by a bounded factor, but repeats can
# multiply it. So these two limits hold only for repeats, which the tuner's own lists never have.
MAX_REPEATED_OPERATIONS = 1_000_000  # in the graphs that all repeats pass over
MAX_STAGES_AFTER_REPEAT = 4 * limits.STAGES

ALWAYS_PAYING = tuple(name for name, definition in DEFINITIONS.items() if definition.always_pays)
CPU_SEARCHED = tuple(
    str(Rewrite(name, parameters=parameters))
    for name, definition in DEFINITIONS.items()
    for parameters in definition.searched_on_cpu
)
GPU_SEARCHED = tuple(
    str(Rewrite(name, parameters=parameters))
    for name, definition in DEFINITIONS.items()
    for parameters in definition.searched_on_gpu
)
_OF_BLOCKS = ("pack_nibbles", "nest_sums")  # these end each list for quantized weights on a CPU
_IN_TILES = ("integer_winograd", "vpmaddwd")  # the first gives the second its 16-bit factors
_OF_PRODUCTS = ("factor_sums", "mirror", "hoist_operands")  # each leaves work for the next
# Every record that the tuner uses, by its spelling. A schedule may also hold others.
REWRITES = {
    text: Rewrite.parse(text)
    for text in (
        *ALWAYS_PAYING,
        *CPU_SEARCHED,
        *GPU_SEARCHED,
        *CPU_INSTRUCTIONS,
        *_OF_BLOCKS,
        *_IN_TILES,
        *_OF_PRODUCTS,
    )
}
WINOGRAD = tuple(text for text, rewrite in REWRITES.items() if rewrite.name == "winograd")


def apply_rewrites(graph: Graph, rewrites: Iterable[str | Rewrite]) -> Graph:
    """Applies records, or their spellings, in order. Raises ScheduleError if the list is bad.

    A record without a stage may change nothing. One that names a stage must change the graph, so
    that naming the wrong stage does not pass unnoticed.
    """
    listed = list(rewrites)
    if len(listed) > MAX_REWRITES:
        raise ScheduleError(
            f"the schedule lists {len(listed):,} rewrites; the limit is {MAX_REWRITES}"
        )
    records = [Rewrite.parse(rewrite) for rewrite in listed]
    for earlier, later in itertools.pairwise(records):
        if DEFINITIONS[earlier.name].phase > DEFINITIONS[later.name].phase:
            raise ScheduleError(f"{later}: it cannot follow {earlier}; list it before that")
    applied: set[str] = set()
    repeated_operations = 0
    for rewrite in records:
        rewritten = rewrite.apply(graph)
        if rewrite.name in applied:
            repeated_operations += sum(1 for stage in graph.stages for _ in walk(stage.body))
            _check_repeat(rewrite, repeated_operations, len(rewritten.stages))
        if rewrite.stage and rewritten.stages == graph.stages:
            raise ScheduleError(
                f"{rewrite}: {rewrite.name} does not apply to {rewrite.stage}; "
                f"name another stage, or leave the rewrite out"
            )
        _check_ids(rewrite, rewritten)
        applied.add(rewrite.name)
        graph = rewritten
    return graph


def _check_repeat(rewrite: Rewrite, operations: int, stages: int) -> None:
    if operations > MAX_REPEATED_OPERATIONS:
        raise ScheduleError(
            f"{rewrite}: up to here, repeated rewrites pass over more than the limit of "
            f"{MAX_REPEATED_OPERATIONS:,} operations; list fewer"
        )
    if stages > MAX_STAGES_AFTER_REPEAT:
        raise ScheduleError(
            f"{rewrite}: a repeated rewrite leaves {stages:,} stages, and the limit is "
            f"{MAX_STAGES_AFTER_REPEAT:,}; list fewer"
        )


def _check_ids(rewrite: Rewrite, graph: Graph) -> None:
    """Refuses a graph in which a rewrite has reused an id that an earlier one had taken."""
    for stage in graph.stages:
        has_twin = graph.stage[stage.name] is not stage
        if has_twin or len(stage.extents) < len(stage.axes) + len(stage.reduced):
            what = "two stages" if has_twin else "two axes of"
            raise ScheduleError(
                f"{rewrite}: after the earlier rewrites it would give one id to {what} "
                f"{stage.name}; restrict it to another stage, or leave it out"
            )


def rewrite_choices(graph: Graph, searched: Iterable[str] = CPU_SEARCHED) -> list[tuple[str, ...]]:
    """Gives the lists of rewrites that are worth searching over.

    The first has the rewrites that always pay. Each other one adds to it one of `searched`.
    Rewrites that would change nothing are left out.
    """
    usual: tuple[str, ...] = ()
    for name in ALWAYS_PAYING:
        rewritten = REWRITES[name].apply(graph)
        also_listed_if = DEFINITIONS[name].also_listed_if
        if (also_listed_if and also_listed_if(graph)) or rewritten.stages != graph.stages:
            usual, graph = (*usual, name), rewritten
    choices = [usual]
    for rewrite in map(Rewrite.parse, searched):
        if rewrite.apply(graph).stages != graph.stages:
            choices.append((*usual, str(rewrite)))
    return choices


def cpu_rewrite_choices(graph: Graph, instructions: Iterable[str]) -> list[tuple[str, ...]]:
    """Gives the lists for a CPU: those of `rewrite_choices`, and one for each instruction that applies.

    One more has all that saves work in sums of products. Packed 4-bit weights stay packed in all of them.
    """
    choices = rewrite_choices(graph)
    usual, graph = choices[0], apply_rewrites(graph, choices[0])
    if REWRITES["pack_nibbles"].apply(graph).stages != graph.stages:
        choices = [(*usual, *_changing(graph, _OF_BLOCKS))]
    elif of_products := tuple(_changing(graph, _OF_PRODUCTS)):
        choices.append((*usual, *of_products))
    for name in instructions:
        if (rewritten := REWRITES[name].apply(graph)).stages != graph.stages:
            choices.append((*usual, name, *_changing(rewritten, _OF_BLOCKS)))
            if name == _IN_TILES[-1] and tuple(_changing(graph, _IN_TILES)) == _IN_TILES:
                choices.append((*usual, *_IN_TILES))
    return choices


def _changing(graph: Graph, names: Iterable[str]) -> Iterator[str]:
    """Applies rewrites in turn, and yields the names of those that change the graph."""
    for name in names:
        graph, before = REWRITES[name].apply(graph), graph
        if graph.stages != before.stages:
            yield name
