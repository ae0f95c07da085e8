"""Checks the shape of a schedule's tree, apart from dependences, and gives the tree of the source itself."""

import itertools
from collections import Counter
from collections.abc import Sequence

from tensor_ir.errors import ScheduleError, shown
from tensor_ir.loops.statements import Body, Statement
from tensor_ir.loops.tree import (
    Kind,
    Loop,
    LoopSchedule,
    Node,
    Product,
    Row,
    band_of,
    names_in,
    sorted_rows,
)
from tensor_ir.targets.cpu import Target
from tilewright_runtime.tensors import DTYPE_BYTES

MOST_COPIES = 32  # of a statement, from all the unrolled loops around it
_MOST_JAMMED_LOOPS = 2  # each one repeats all the code inside it, for the trips at its edges
_NARROWEST_LANE_BYTES = 4  # narrower numbers are computed in wider ones anyway


def source_order(statements: Sequence[Statement], depth: int = 0) -> tuple[Node, ...]:
    """Gives the tree that runs the statements just as they are written."""
    nodes: list[Node] = []
    for loop, run in itertools.groupby(statements, lambda s: s.loops[depth : depth + 1]):
        own = list(run)
        if loop:
            rows = sorted_rows({s.name: Row.unit(depth, s.depth) for s in own})
            nodes.append(Loop(rows, source_order(own, depth + 1)))
        else:
            nodes += [statement.name for statement in own]
    return tuple(nodes)


def widths_of(loop: Loop, body: Body, target: Target) -> tuple[int, ...]:
    """Gives the lanes of a loop's main vectors, and of those for what they leave. A scalar loop has none."""
    if loop.kind is not Kind.VECTOR:
        return ()
    sizes = (DTYPE_BYTES[body.named[name].target.dtype] for name in loop.row_of)
    lanes = target.vector_bytes // max(_NARROWEST_LANE_BYTES, *sizes)
    return tuple(dict.fromkeys([lanes * loop.unroll, lanes]))


def require_well_formed(body: Body, schedule: LoopSchedule) -> None:
    """Raises ScheduleError unless the tree has every statement once, and its loops can be generated."""
    _require_body(body, schedule, schedule.nests, set(body.named), copies=[], is_threaded=False)


def _require_body(
    body: Body,
    schedule: LoopSchedule,
    nodes: Sequence[Node],
    names: set[str],
    copies: list[int],
    is_threaded: bool,
) -> None:
    held = Counter(
        name for node in nodes if not isinstance(node, Product) for name in names_in(node)
    )
    if wrong := [name for name in sorted(names | set(held)) if held[name] != (name in names)]:
        raise ScheduleError(
            f"a body must hold each of {', '.join(sorted(names))} once and no other, and it holds "
            f"{shown(wrong[0])} {held[wrong[0]]} time(s)"
        )
    for place, node in enumerate(nodes):
        if isinstance(node, Product):
            later = [
                name
                for other in nodes[place + 1 :]
                if isinstance(other, Loop)
                for name in other.row_of
            ]
            if node.statement not in later or nodes.count(node) > 1 or schedule.is_exact:
                raise ScheduleError(
                    "a product stands once before a loop that holds its statement, and is never exact"
                )
        elif isinstance(node, Loop):
            band, forks = band_of(node), node.kind in (Kind.PARALLEL, Kind.WAVEFRONT)
            if forks and (is_threaded or copies):
                raise ScheduleError(
                    "threads cannot start inside a parallel loop or an unrolled one"
                )
            inner = [*copies, node.unroll] if node.is_jammed else copies
            for loop in band:
                _require_loop(body, loop, set(node.row_of), inner)
            _require_body(
                body, schedule, band[-1].body, set(node.row_of), inner, is_threaded or forks
            )


def _require_loop(body: Body, loop: Loop, names: set[str], copies: list[int]) -> None:
    if set(loop.row_of) != names:
        raise ScheduleError(f"a loop needs a row for each of {', '.join(sorted(names))}")
    for name, row in loop.rows:
        if len(row.coefficients) != body.named[name].depth:
            raise ScheduleError(
                f"a row of {body.named[name]} has a number for each of its {body.named[name].depth} "
                f"counter(s), and then a shift"
            )
    if loop.step > 1 and (loop.unroll > 1 or loop.kind is Kind.VECTOR):
        raise ScheduleError("a loop over tiles can be neither unrolled nor a vector loop")
    if loop.unroll > 1 and loop.kind in (Kind.PARALLEL, Kind.WAVEFRONT):
        raise ScheduleError(
            "a parallel loop cannot be unrolled; tile it, and unroll the loop inside"
        )
    if loop.kind is Kind.VECTOR and loop.unroll & (loop.unroll - 1):
        raise ScheduleError("a vector loop's unroll must be a power of two")
    if len(copies) > _MOST_JAMMED_LOOPS or (
        len(copies) == 2 and copies[0] * copies[1] > MOST_COPIES
    ):
        raise ScheduleError(
            f"at most {_MOST_JAMMED_LOOPS} loops around a statement may be unrolled, to {MOST_COPIES} copies"
        )
