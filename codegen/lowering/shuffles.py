"""Moves values between lanes, for transposes in registers, strided loads and reductions of a vector."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from codegen.builder import Builder
from codegen.ir import Value

_BLOCK_LANES = {"float32": 4, "int32": 4, "float64": 2, "int64": 2}  # in a block of 128 bits


def power_of_two_above(count: int) -> int:
    """Gives the least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


class _Zip(NamedTuple):
    """A zip replaces two vectors by two others that hold the same lanes in another order."""

    first: int
    second: int
    picks: tuple[int, ...]


@functools.cache
def _network(width: int, lanes: int, scalar: str) -> tuple[list[_Zip], list[tuple[int, int]]]:
    """Gives the zips that turn `width` columns into rows, and the vector and lane where each row starts.

    The first rounds stay within 128-bit blocks and the later ones move whole blocks, so that each
    shuffle is one instruction on every target.
    """
    block = min(lanes, _BLOCK_LANES[scalar])
    group = min(width, block)
    # A round zips the vectors `distance` apart, `unit` lanes at a time, within each `span` of lanes.
    rounds = [(group >> n, 1, block) for n in range(1, group.bit_length())]
    rounds += [(width >> n, block, lanes) for n in range(1, (width // group).bit_length())]
    # These follow each element through the zips, to find where it ends up.
    labels = [[(row, column) for row in range(lanes)] for column in range(width)]
    zips = []
    for distance, unit, span in rounds:
        picks = tuple(
            start + half + at + source + within
            for half in (0, span // 2)
            for start in range(0, lanes, span)
            for at in range(0, span // 2, unit)
            for source in (0, lanes)
            for within in range(unit)
        )
        for first in (number for number in range(width) if not number & distance):
            zips.append(_Zip(first, first + distance, picks))
            both = labels[first] + labels[first + distance]
            moved = [both[pick] for pick in picks]
            labels[first], labels[first + distance] = moved[:lanes], moved[lanes:]
    starts = {label: (n, lane) for n, held in enumerate(labels) for lane, label in enumerate(held)}
    return zips, [starts[row, 0] for row in range(lanes)]


def _emit_zip(b: Builder, vectors: list[Value], step: _Zip) -> None:
    pair, lanes = (vectors[step.first], vectors[step.second]), len(step.picks) // 2
    vectors[step.first] = b.op("opaque", b.shuffle(pair, step.picks[:lanes]))
    vectors[step.second] = b.op("opaque", b.shuffle(pair, step.picks[lanes:]))


def rows_from_columns(b: Builder, columns: Sequence[Value], rows: int) -> list[Value]:
    """Transposes vectors, so that row `r` holds lane `r` of each column.

        [a0 a1 a2 a3] [b0 b1 b2 b3]   becomes   [a0 b0] [a1 b1] [a2 b2] [a3 b3]

    There must be no more columns than lanes. The rows are padded to a power of two.
    """
    (scalar, lanes), width = columns[0].type, power_of_two_above(len(columns))
    vectors = [*columns, *[columns[-1]] * (width - len(columns))]
    zips, starts = _network(width, lanes, scalar)
    for step in zips:
        _emit_zip(b, vectors, step)
    return [
        vectors[number]
        if width == lanes
        else b.shuffle([vectors[number]], range(lane, lane + width))
        for number, lane in starts[:rows]
    ]


def columns_from_rows(b: Builder, rows: Sequence[Value], lanes: int) -> list[Value]:
    """Transposes rows into columns of so many lanes, by running `rows_from_columns` backwards."""
    scalar, width = rows[0].type
    zips, starts = _network(width, lanes, scalar)
    vectors = [
        rows[min(row, len(rows) - 1)] for row in sorted(range(lanes), key=starts.__getitem__)
    ]
    while len(vectors) > width:
        joined = range(2 * vectors[0].type.lanes)
        vectors = [b.shuffle(vectors[n : n + 2], joined) for n in range(0, len(vectors), 2)]
    for step in reversed(zips):
        inverse = tuple(sorted(range(2 * lanes), key=step.picks.__getitem__))
        _emit_zip(b, vectors, step._replace(picks=inverse))
    return vectors


def picked(b: Builder, vectors: Sequence[Value], places: Sequence[tuple[int, int]]) -> Value:
    """Gives a vector whose first lanes come from `places`, each the number of a vector and of its lane."""
    lanes = vectors[0].type.lanes
    places = [*places, *[(0, -1)] * (lanes - len(places))]
    result = b.shuffle(vectors[:1], [at if source == 0 else -1 for source, at in places])
    for number, vector in enumerate(vectors[1:], start=1):
        picks = [
            lanes + at if source == number else lane for lane, (source, at) in enumerate(places)
        ]
        result = b.shuffle([result, vector], picks)
    return result


def across_lanes(b: Builder, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduces a vector to a scalar, by combining its two halves until one lane is left."""
    while (half := vector.type.lanes // 2) >= 1:
        low, high = (b.shuffle([vector], range(start, start + half)) for start in (0, half))
        vector = combine(low, high)
    return vector
