"""Frees the schedule from the reuse of temporaries, and drops statements that nothing needs.

A temporary is a scalar or a small array. Its writes and reads fall into webs, which are joined by the
values that flow between them. If all values of a web live within one trip of a loop, each trip gets a
copy of its own (the web is expanded), and the trips no longer depend on each other through it:

    for i in range(n):                for i in range(n):
        s = 0.0                           s[i] = 0.0
        for k in range(m):                for k in range(m):
            s += A[i, k]                      s[i] += A[i, k]

`storage` shrinks such an array again, as far as a schedule allows.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensor_ir import limits
from tensor_ir.loops.affine import Affine, constant
from tensor_ir.loops.graphs import components
from tensor_ir.loops.polyhedra import Map, Set, pieces
from tensor_ir.loops.statements import Array, Body, NotAffineError, Statement
from tensor_ir.loops.values import Element, Index, Value, with_leaves

_MOST_TEMPORARY_ELEMENTS = 8192
_MOST_TEMPORARY_ACCESSES = 48  # finding the flow between more would take long


class _Read(NamedTuple):
    statement: Statement
    element: Element


class _Flow(NamedTuple):
    """A flow takes each instance of a read to the instance of `source` whose value it gets."""

    source: Statement
    read: _Read
    instances: Map


class _Web(NamedTuple):
    writers: list[Statement]
    reads: list[_Read]
    # The outer loops within one trip of which all its values stay. It is None if no value flows, or if one
    # comes from before the function.
    private_depth: int | None


def tidied(body: Body) -> Body:
    """Gives the body with its temporaries expanded, without what is unused, and with names for all."""
    body = _needed(body)
    if len(body.statements) > limits.LOOP_STATEMENTS:
        raise NotAffineError(
            f"the function has {len(body.statements)} statements, counting each case of one; "
            f"the limit is {limits.LOOP_STATEMENTS}"
        )
    for array in list(body.arrays.values()):
        if array.name in body.written and array.size <= _MOST_TEMPORARY_ELEMENTS:
            body = _with_webs_expanded(body, array)
    body = _needed(body)
    named = tuple(replace(s, name=f"s{number}") for number, s in enumerate(body.statements))
    return replace(body, statements=named)


def _needed(body: Body) -> Body:
    """Drops the statements and the local arrays that no argument or result depends on."""
    needed = {name for name, array in body.arrays.items() if not array.is_local}
    while (
        more := {e.array for s in body.statements if s.target.array in needed for e in s.reads}
        - needed
    ):
        needed |= more
    arrays = {name: array for name, array in body.arrays.items() if name in needed}
    kept = (s for s in body.statements if s.target.array in needed and s.value != s.target)
    return replace(body, arrays=arrays, statements=tuple(kept))


def _with_webs_expanded(body: Body, array: Array) -> Body:
    writers = [s for s in body.statements if s.target.array == array.name]
    reads = [_Read(s, e) for s in body.statements for e in s.reads if e.array == array.name]
    is_reused = any(_reusing_loops([s], s.depth) for s in writers)
    if len(writers) + len(reads) > _MOST_TEMPORARY_ACCESSES or (array.shape and not is_reused):
        return body
    final_writes = {} if array.is_local else _final_writes(writers)
    arrays, changed = dict(body.arrays), {s: [s] for s in body.statements}
    for web in _webs(writers, reads):
        if not web.reads and final_writes.keys().isdisjoint(web.writers):
            changed |= {writer: [] for writer in web.writers}
        if web.private_depth is None:
            continue
        counters = _reusing_loops(web.writers, web.private_depth)
        if not counters and (array.shape or not array.is_local):
            continue
        users = [*web.writers, *(read.statement for read in web.reads)]
        copy, prefix = _expanded(array, f"{array.name}/{len(arrays)}", counters, users)
        arrays[copy.name] = copy
        for statement, element in web.reads:
            changed[statement][:1] = [
                _reading(s, element, copy, prefix) for s in changed[statement][:1]
            ]
        for writer in web.writers:  # an argument must still get the values that are written last
            target = _moved(writer.target, copy, prefix)
            last = pieces(final_writes[writer]) if writer in final_writes else []
            copying_out = (replace(writer, domain=domain, value=target) for domain in last)
            changed[writer] = [replace(changed[writer][0], target=target), *copying_out]
    statements = tuple(statement for own in changed.values() for statement in own)
    return replace(body, arrays=arrays, statements=statements)


def _webs(writers: Sequence[Statement], reads: Sequence[_Read]) -> Iterator[_Web]:
    flows, unfed = list[_Flow](), set[_Read]()
    links: dict[object, list[object]] = defaultdict(list)
    for read in reads:
        own, outside = _flows_into(read, writers)
        flows += own
        unfed.update([] if outside.is_empty() else [read])
        for flow in own:
            links[flow.source].append(read)
            links[read].append(flow.source)
    for members in components([*writers, *reads], links):
        web = _Web([s for s in writers if s in members], [r for r in reads if r in members], None)
        if web.writers and web.reads and unfed.isdisjoint(web.reads):
            depths = [_private_depth(flow) for flow in flows if flow.source in members]
            depths += [writer.shared_depth(web.writers[0]) for writer in web.writers]
            web = web._replace(private_depth=min(depths))
        yield web


def _reusing_loops(writers: Sequence[Statement], depth: int) -> list[int]:
    """Gives the counters, of the first so many, that some write's subscripts do not depend on."""
    used = [frozenset().union(*(x.counters for x in s.target.subscripts)) for s in writers]
    return [counter for counter in range(depth) if any(counter not in own for own in used)]


def _expanded(
    array: Array, name: str, counters: Sequence[int], users: Sequence[Statement]
) -> tuple[Array, tuple[Affine, ...]]:
    """Gives an array with a copy for each value of the counters, and the subscripts that select one."""
    least = [min(s.ranges[counter][0] for s in users) for counter in counters]
    sizes = (
        max(s.ranges[c][1] for s in users) - first + 1
        for c, first in zip(counters, least, strict=True)
    )
    prefix = tuple(Affine.of(c) - first for c, first in zip(counters, least, strict=True))
    return replace(
        array, name=name, shape=(*sizes, *array.shape), is_local=True, is_expanded=True
    ), prefix


def _moved(element: Element, array: Array, prefix: tuple[Affine, ...]) -> Element:
    return Element(array.name, (*prefix, *element.subscripts), element.dtype)


def _reading(
    statement: Statement, old: Element, array: Array, prefix: tuple[Affine, ...]
) -> Statement:
    """Gives the statement with one of its reads moved to an expanded array."""

    def change(leaf: Index | Element) -> Value:
        return _moved(old, array, prefix) if leaf == old else leaf

    return replace(statement, value=with_leaves(statement.value, change))


def _times(statement: Statement, ranks: Sequence[Statement] = ()) -> Map:
    """Takes a statement's instances to vectors whose lexicographic order is that of the source."""
    time = [
        x for c, loop in enumerate(statement.loops) for x in (constant(loop.position), Affine.of(c))
    ]
    time.append(constant(statement.position))
    time += [constant(0)] * (2 * max(s.depth for s in (statement, *ranks)) + 1 - len(time))
    return statement.solver.map(statement.depth, time, statement.domain)


def _latest(
    candidates: Sequence[tuple[Statement, Map]], peers: Sequence[Statement]
) -> Iterator[tuple[Statement, Map]]:
    """Of maps from one space to the instances of several statements, keeps only the latest instances."""
    times = {writer: _times(writer, peers) for writer, _ in candidates}
    timed = [instances.apply_range(times[writer]) for writer, instances in candidates]
    for other in timed[1:]:
        timed[0] = timed[0].union(other)
    latest = timed[0].lexmax() if timed else None
    for writer, _ in candidates:
        if (
            latest is not None
            and not (own := latest.apply_range(times[writer].reverse())).is_empty()
        ):
            yield writer, own


def _flows_into(read: _Read, writers: Sequence[Statement]) -> tuple[list[_Flow], Set]:
    """Gives the flows into a read, and its instances that get a value from before the function."""
    peers, candidates = [read.statement, *writers], []
    touched, when = read.statement.touches[read.element], _times(read.statement, peers)
    for writer in writers:
        same = touched.apply_range(writer.touches[writer.target].reverse())
        candidates.append((writer, same.intersect(when.lex_gt_map(_times(writer, peers)))))
    flows = [_Flow(writer, read, instances) for writer, instances in _latest(candidates, peers)]
    unfed = read.statement.points
    for flow in flows:
        unfed = unfed.subtract(flow.instances.domain())
    return flows, unfed


def _final_writes(writers: Sequence[Statement]) -> dict[Statement, Set]:
    """Gives the instances of each writer whose values are still there when the function ends."""
    candidates = [(writer, writer.touches[writer.target].reverse()) for writer in writers]
    return {writer: instances.range() for writer, instances in _latest(candidates, writers)}


def _private_depth(flow: _Flow) -> int:
    """Gives the number of outer loops within one trip of which every value of the flow stays."""
    reader, pairs = flow.read.statement, flow.instances.wrap().flatten()
    shared = reader.shared_depth(flow.source)
    for counter in range(shared):
        if reader.solver.range(pairs, Affine.of(counter) - Affine.of(reader.depth + counter)) != (
            0,
            0,
        ):
            return counter
    return shared
