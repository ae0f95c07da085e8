"""Cuts a long linear recurrence into chunks, which threads can scan side by side.

With chunks of 32, where `c` is the chunk and `u` the place in it,

    S[t:1024] = A[t] * pad(S[t-1], 5) + B[t]

becomes

    S.local0[c,u] = A[32*c+u] * pad(S.local0[c,u-1], 0) + B[32*c+u]    each chunk, started from 0
    S.gain0[c,u] = A[32*c+u] * pad(S.gain0[c,u-1], 1)                  what it does to another start
    S.carry0[c] = S.gain0[c,31] * pad(S.carry0[c-1], 5) + S.local0[c,31]
    S[t] = S.gain0[t//32,t%32] * pad(S.carry0[t//32-1], 5) + S.local0[t//32,t%32]

A carry that is still long is cut in the same way, into `S.local1` and so on. A running sum, maximum or
minimum needs no gain.
"""

from collections.abc import Set
from dataclasses import replace
from typing import NamedTuple

from tensor_ir.expression import (
    Axis,
    Call,
    Const,
    Expr,
    Read,
    map_reads,
    read_at,
    substitute,
    variables,
)
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph, unused_id
from tensor_ir.index import Index
from tensor_ir.rewrites.linear_steps import Linear, linear_form
from tensor_ir.rounding import ceil_div
from tilewright_runtime.tensors import INTEGERS

_LEAST_CHUNKS = 4  # with fewer, the added stages take as many steps as they save
_MAX_COLUMNS = 1 << 16  # more independent recurrences than this fill a GPU as they are
_STATE = Read("", ())  # stands in a step for the result of the step before


class _Step(NamedTuple):
    """One step of a recurrence in terms of `_STATE`: its value, and `Linear.scaled`."""

    value: Expr
    scaled: Expr | None

    def moved(self, axis: Axis, place: Index, reach: int) -> "_Step":
        """Gives the step at `place`, which is below `reach`. Past the axis, the last step repeats."""
        at = {axis.name: place if reach == axis.extent else place.clamped(axis.extent)}
        return _Step(substitute(self.value, at), self.scaled and substitute(self.scaled, at))


def parallel_scan(graph: Graph, chosen: Set[str], chunk: int) -> Graph:
    """Scans the chosen recurrences in chunks of so many steps, if they are long and have few columns."""
    return graph.with_replaced_stages(chosen, lambda stage: _in_chunks(graph, stage, chunk))


def _in_chunks(graph: Graph, stage: FlatStage, chunk: int) -> list[FlatStage] | None:
    """Gives the stages that scan a recurrence, or None if it does not suit."""
    if len(stage.dependences) != 1 or not stage.dependences[0].is_uniform:
        return None
    earlier, distances = stage.dependences[0]
    along, *others = (axis for axis in stage.axes if distances[axis.name][0])
    distance = distances[along.name][0]
    steps = replace(along, extent=ceil_div(along.extent, distance))
    if others or steps.extent < _LEAST_CHUNKS * chunk or stage.points > _MAX_COLUMNS * steps.extent:
        return None
    form = linear_form(stage.body, earlier, graph.dtypes[stage.name])
    if form is None or not (form.is_exact or graph.may_round):
        return None
    value = _replaced(stage.body, earlier, _STATE)
    step = _Step(value, form.scaled and _replaced(form.scaled, earlier, _STATE))
    axes, back = stage.axes, {}
    if distance > 1:  # then there are so many recurrences, which take turns
        phase = Axis(unused_id(f"{along.name}.phase", stage.extents), distance)
        at = Index.of(along.name)
        step = step.moved(along, at * distance + Index.of(phase.name), steps.extent * distance)
        axes = _with_axes(axes, along, steps, phase)
        back = {along.name: at // distance, phase.name: at % distance}
    scanner = _Scanner(graph, stage, along.name, chunk, form)
    body = substitute(scanner.scan(axes, steps, step, level=0), back)
    return [*scanner.stages, replace(stage, body=body).simplified()]


class _Scanner:
    """Collects the stages that come before one recurrence's own, a level of chunks at a time."""

    def __init__(self, graph: Graph, stage: FlatStage, axis: str, chunk: int, form: Linear) -> None:
        self._graph, self._stage, self._axis = graph, stage, axis
        self._chunk, self._form = chunk, form
        self._fill = stage.dependences[0].read.fill  # the state before the very first step
        self.stages: list[FlatStage] = []

    def scan(self, axes: tuple[Axis, ...], along: Axis, step: _Step, level: int) -> Expr:
        """Adds the stages that take the steps along an axis in chunks, and gives the state after each."""
        size, at, combine = self._chunk, Index.of(along.name), self._form.combine
        name = unused_id(f"{self._axis}.chunk{level}", self._stage.extents)
        chunks, within = Axis(name, ceil_div(along.extent, size)), replace(along, extent=size)
        cut = _with_axes(axes, along, chunks, within)
        step = step.moved(along, Index.of(chunks.name, size) + at, chunks.extent * size)
        local = self._add_recurrence(f"local{level}", cut, within, step.value, self._form.start)
        gain: Expr = Const(1.0)
        if step.scaled:  # it may be the same in every column, or in every chunk
            used = tuple(a for a in cut if a == within or a.name in variables(step.scaled))
            gain = self._add_recurrence(f"gain{level}", used, within, step.scaled, 1.0)
        whole = _Step(combine(_STATE, gain, local), step.scaled and gain * _STATE)
        whole = whole.moved(within, Index((), size - 1), size)
        carry = self._add_carry(_with_axes(axes, along, chunks), chunks, whole, level)
        state = combine(_before(carry, chunks, self._fill), gain, local)
        return substitute(state, {chunks.name: at // size, along.name: at % size})

    def _add_carry(self, axes: tuple[Axis, ...], chunks: Axis, step: _Step, level: int) -> Read:
        """Adds the state at the end of each chunk, given the step that a whole chunk takes."""
        role = f"carry{level}"
        if chunks.extent < _LEAST_CHUNKS * self._chunk:
            return self._add_recurrence(role, axes, chunks, step.value, self._fill)
        return self._add(FlatStage(self._id(role), axes, self.scan(axes, chunks, step, level + 1)))

    def _add_recurrence(
        self, role: str, axes: tuple[Axis, ...], along: Axis, step: Expr, start: float
    ) -> Read:
        """Adds a stage that takes the steps along an axis one by one, and gives its element."""
        name, dtype = self._id(role), self._graph.dtypes[self._stage.name]
        body = _replaced(step, _STATE, _before(read_at(name, axes), along, start))
        if dtype in INTEGERS:  # so that its dtype shows without knowing that of its reads
            body = Call(dtype, (body,))
        return self._add(FlatStage(name, axes, body))

    def _add(self, stage: FlatStage) -> Read:
        self.stages.append(stage.simplified())
        return stage.write

    def _id(self, role: str) -> str:
        return unused_id(f"{self._stage.name}.{role}", self._graph.stage)


def _before(element: Read, along: Axis, start: float) -> Read:
    """Gives the element one step earlier along an axis, which is `start` before the first."""
    back = {along.name: Index.of(along.name) - 1}
    return Read(element.tensor, tuple(i.substitute(back) for i in element.indices), "pad", start)


def _replaced(expr: Expr, old: Read, new: Read) -> Expr:
    return map_reads(expr, lambda read: new if read == old else read)


def _with_axes(axes: tuple[Axis, ...], old: Axis, *new: Axis) -> tuple[Axis, ...]:
    return tuple(each for axis in axes for each in (new if axis == old else (axis,)))
