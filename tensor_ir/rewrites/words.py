"""Builds the stages that hold neighbours along a reduction together, in 32-bit words.

    X[y+r, c]   becomes   X.words[d0, d1] = word(X[d0, 2*d1], X[d0, 2*d1+1]),   read at [y+r, c]

A stage of words has one axis for each *window* of the expression that it holds. That is a sum of axes,
like `y+r`, that appear in no other way, or else a single axis. So nothing is stored twice.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice
from typing import NamedTuple

from tensor_ir.dtypes import computed_dtype
from tensor_ir.expression import (
    DISPLACED,
    NIBBLE,
    WORD,
    Axis,
    Call,
    Const,
    Expr,
    IndexTest,
    IndexValue,
    Read,
    indices_of,
    map_reads,
    reads,
    substitute,
    variables,
    walk,
)
from tensor_ir.flat_stage import FlatStage
from tensor_ir.graph import Graph
from tensor_ir.index import Index
from tensor_ir.rounding import ceil_div
from tilewright_runtime.sizes import most
from tilewright_runtime.tensors import INTEGERS

_MOST_OPENED_NODES = 64  # of an expression that producers have been written into
_MOST_CONSTANT_NODES = 2048  # of one that is worked out only once, in bind
_MOST_OPENED_STAGES = 8  # inside one another


class Grouping(NamedTuple):
    """A grouping cuts a reduced `axis` into groups of `size`. The axis then counts the groups."""

    axis: Axis
    size: int

    @property
    def groups(self) -> Axis:
        return Axis(self.axis.name, ceil_div(self.axis.extent, self.size))

    @property
    def overhangs(self) -> bool:
        """Whether the last group reaches past the end of the axis."""
        return self.axis.extent % self.size != 0


def whole(value: float | Index) -> Expr:
    """Gives a whole number or an index as an int32."""
    return Call("int32", (IndexValue(value) if isinstance(value, Index) else Const(float(value)),))


def has_call(expr: Expr, function: str) -> bool:
    return any(isinstance(node, Call) and node.function == function for node in walk(expr))


def is_constant(graph: Graph, expr: Expr) -> bool:
    """Says whether an expression depends on nothing that a call can change."""
    is_sized = any(index.sizes() for node in walk(expr) for index in indices_of(node))
    return not is_sized and all(read.tensor in graph.constants for read in reads(expr))


def is_packed_constant(graph: Graph, expr: Expr) -> bool:
    """Says whether an expression unpacks 4-bit numbers from constants."""
    return is_constant(graph, expr) and has_call(expr, NIBBLE)


def opened(graph: Graph, expr: Expr, is_wanted: Callable[[FlatStage], bool]) -> Expr:
    """Writes the wanted element-wise producers into an expression, for as long as it stays short."""
    most_nodes = _MOST_CONSTANT_NODES if is_constant(graph, expr) else _MOST_OPENED_NODES

    def body_at(read: Read) -> Expr:
        stage = graph.stage.get(read.tensor)
        if stage is None or stage.reducer or stage.dependences or read.border == "clamp":
            return read
        is_plain = stage.name not in graph.output_names and not has_call(stage.body, DISPLACED)
        if not (
            is_plain and not stage.stored_as and len(stage.nodes) <= most_nodes and is_wanted(stage)
        ):
            return read
        places = {axis.name: index for axis, index in zip(stage.axes, read.indices, strict=True)}
        body = substitute(stage.body, places)
        if not (read.border and stage.axes):
            return body
        tests = [
            test
            for index, axis in zip(read.indices, stage.axes, strict=True)
            for test in (IndexTest("le", index * -1), IndexTest("lt", index - axis.extent))
        ]
        return _guarded(graph, tests, body, read.fill)

    for _ in range(_MOST_OPENED_STAGES):
        longer = map_reads(expr, body_at)
        if longer == expr or any(islice(walk(longer), most_nodes, None)):
            break
        expr = longer
    return expr


def _guarded(graph: Graph, tests: Sequence[Expr], value: Expr, fill: float) -> Expr:
    """Gives `value` where all tests hold and else `fill`. Its reads may then leave their tensors."""
    is_integer = computed_dtype(value, graph.dtypes, graph.dtype) in INTEGERS
    safe = map_reads(value, lambda r: r if r.border or not r.indices else replace(r, border="pad"))
    inside = reduce(lambda left, right: Call("and", (left, right)), tests)
    return Call("where", (inside, safe, whole(fill) if is_integer else Const(fill)))


class Words:
    """Words holds one expression of a stage with its reduced axis grouped, and builds stages from it.

    If the last group overhangs, what lies past the axis is zero. With `may_slide` it may instead be
    the next elements of a window, which saves a copy for each tap.
    """

    def __init__(
        self,
        graph: Graph,
        stage: FlatStage,
        expr: Expr,
        grouping: Grouping,
        may_slide: bool = False,
    ) -> None:
        self._graph, self._expr, self._grouping = graph, expr, grouping
        self._lengths = stage.lengths
        apart = grouping.axis.name if grouping.overhangs and not may_slide else None
        self._windows = _windows(expr, stage.lengths, apart)

    def stage(
        self, name: str, members: Sequence[int], per_group: int = 1
    ) -> tuple[FlatStage, Read]:
        """Gives the stage whose words hold these members of each group, and the read of one word.

        With several words `per_group`, the members are those of the first, and the others follow.
        """
        along, size = self._grouping.axis.name, self._grouping.size // per_group
        counts = self._lengths | {along: self._grouping.groups.extent * per_group}
        axes, indices, places = list[Axis](), list[Index](), dict[str, Index]()
        moved, slope, last = "", 0, 0
        for window in self._windows:
            starts = window.substitute({along: Index.of(along, size)})
            unit = math.gcd(*(coefficient for _, coefficient in starts.terms))
            low, high = starts.reach(counts)
            axis, pivot = Axis(f"d{len(axes)}", (high - low) // unit + 1), _pivot(window)
            places |= dict.fromkeys(window.variables(), Index())
            places[pivot] = Index.of_size(low)
            if axis.extent != 1:
                places[pivot] += Index.of(axis.name, unit)
                axes.append(axis)
                indices.append((starts - low) // unit)
            if along in window.variables():
                moved, slope, last = pivot, window.slope(along) or 0, window.reach(self._lengths)[1]
        parts = []
        for member in members:
            place = places[moved] + slope * member
            part = substitute(self._expr, places | {moved: place})
            if most(place.reach({axis.name: axis.extent for axis in axes})[1] - last) > 0:
                part = _guarded(self._graph, [IndexTest("le", place - last)], part, 0.0)
            parts.append(part)
        words = FlatStage(name, tuple(axes), Call(WORD, tuple(parts))).simplified()
        return words, Read(name, tuple(indices))

    @property
    def slides(self) -> bool:
        """Whether the grouped axis shares a window with others."""
        along = self._grouping.axis.name
        return any(along in w.variables() and len(w.terms) > 1 for w in self._windows)


def window_stage(stage: FlatStage, expr: Expr, name: str) -> tuple[FlatStage, Read]:
    """Gives a stage that holds one expression of another, with an axis for each window, and its read."""
    axes, places, windows = list[Axis](), dict[str, Index](), _windows(expr, stage.lengths, None)
    for window in windows:
        axes.append(Axis(f"d{len(axes)}", window.reach(stage.lengths)[1] + 1))
        places |= dict.fromkeys(window.variables(), Index()) | {
            _pivot(window): Index.of(axes[-1].name)
        }
    return FlatStage(name, tuple(axes), substitute(expr, places)), Read(name, tuple(windows))


def _windows(expr: Expr, lengths: Mapping[str, int], apart: str | None) -> list[Index]:
    """Gives the windows of an expression, in the order of the dimensions of its largest read."""
    indices = [index for node in walk(expr) for index in indices_of(node)]
    largest = max(reads(expr), key=lambda read: len(read.variables()), default=expr)
    windows: dict[Index, None] = {}
    for name in dict.fromkeys([*variables(largest), *variables(expr)]):
        sums = {_as_window(index) for index in indices if name in index.variables()}
        window = sums.pop() if len(sums) == 1 else None
        if window is None or apart in window.variables() or not _is_dense(window, indices, lengths):
            window = Index.of(name)
        windows[window] = None
    return list(windows)


def _as_window(index: Index) -> Index | None:
    """Gives the axes of an affine index without their common factor, if one then has the coefficient 1."""
    terms = [(atom, scale) for atom, scale in index.terms if isinstance(atom, str)]
    unit = min((scale for _, scale in terms), key=abs, default=0)
    if not index.is_affine or any(scale % unit or scale // unit < 0 for _, scale in terms):
        return None
    return Index.total((atom, scale // unit) for atom, scale in terms)


def _is_dense(window: Index, indices: Sequence[Index], lengths: Mapping[str, int]) -> bool:
    """Says whether a window's axes appear in no other way, and it has no more places than they have."""
    names = set(window.variables())
    users = (index for index in indices if not names.isdisjoint(index.variables()))
    places = most(window.reach(lengths)[1]) + 1
    is_only_use = all(_as_window(index) == window for index in users)
    return is_only_use and places <= math.prod(most(lengths[name]) for name in names)


def _pivot(window: Index) -> str:
    """Gives an axis that moves a window by one place at a time."""
    return next(str(atom) for atom, scale in window.terms if scale == 1)
