"""Estimates the bytes of whole cache lines that the statements of a tile touch."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from tensor_ir.loops.affine import Affine, Quotient
from tensor_ir.loops.sites import Tile
from tensor_ir.loops.statements import Array, Body, Statement
from tensor_ir.targets.cpu import CACHE_LINE_BYTES
from tilewright_runtime.tensors import DTYPE_BYTES

_WIDEST_HALO = (
    16  # accesses that lie further apart, as across a periodic edge, are separate streams
)
_PAGE_BYTES = 4096  # addresses so far apart compete for the same set of a cache
_MOST_CONFLICT = 8  # times its size that such a footprint seems to have


class Stream(NamedTuple):
    """A stream is the accesses of one statement to one array that differ only by constants."""

    key: tuple[str, int]  # the array, and which of its streams in the statement this is
    element_bytes: int
    strides: tuple[tuple[float, int], ...]  # in elements, for each counter that moves it; ascending
    halo: tuple[
        tuple[int, int], ...
    ]  # the stride of each axis on which the constants differ, and by how much
    is_written: bool


class Footprint(NamedTuple):
    """A footprint is what a tile touches."""

    size_bytes: float = 0
    occupied_bytes: float = 0  # of a cache, counting conflicts
    written_bytes: float = 0
    runs: float = 0  # of consecutive addresses; each starts before a prefetcher has noticed it


@functools.lru_cache(maxsize=1024)
def streams_of(statement: Statement, body: Body) -> list[Stream]:
    alike: list[tuple[str, tuple[Affine, ...], list[tuple[int, ...]]]] = []
    for element in statement.accesses:
        varying = tuple(Affine(subscript.terms) for subscript in element.subscripts)
        own = tuple(subscript.constant for subscript in element.subscripts)
        for name, terms, constants in alike:
            if (name, terms) == (element.array, varying) and math.dist(
                own, constants[0]
            ) <= _WIDEST_HALO:
                constants.append(own)
                break
        else:
            alike.append((element.array, varying, [own]))
    streams: list[Stream] = []
    for name, varying, constants in alike:
        array = body.arrays[name]
        halo = tuple(
            (_axis_stride(array, axis), max(own) - min(own))
            for axis, own in enumerate(zip(*constants, strict=True))
            if max(own) > min(own)
        )
        offset = array.offset(varying)
        strides = sorted((abs(_mean_slope(offset, c)), c) for c in offset.counters)
        key = name, sum(stream.key[0] == name for stream in streams)
        streams.append(
            Stream(key, DTYPE_BYTES[array.dtype], tuple(strides), halo, is_written=not streams)
        )
    return streams


def _axis_stride(array: Array, axis: int) -> int:
    return array.offset(
        tuple(Affine((), int(own == axis)) for own in range(len(array.shape)))
    ).constant


def _mean_slope(value: Affine, counter: int) -> float:
    return sum(
        coefficient
        * (
            _mean_slope(atom.dividend, counter) / atom.divisor
            if isinstance(atom, Quotient)
            else atom == counter
        )
        for atom, coefficient in value.terms
    )


def footprint(body: Body, tiles: Mapping[str, Tile], stored_bytes: Mapping[str, int]) -> Footprint:
    """Gives what the tiles touch together. Statements are taken to use the same part of an array."""
    largest: dict[tuple[str, int], Footprint] = {}
    written = set()
    for name, tile in tiles.items():
        statement = body.named[name]
        spans = tuple(map(min, tile.spans, statement.extents))
        for stream in streams_of(statement, body):
            own = _touched(stream, spans, stored_bytes[stream.key[0]])
            largest[stream.key] = max(own, largest.get(stream.key, own))
            written |= {stream.key} if stream.is_written else set()
    size = occupied = runs = 0.0
    left = dict[str, float](stored_bytes)  # several streams cannot touch more than their array has
    for (array, _), own in largest.items():
        share = min(1, max(left[array], 0) / own.size_bytes)
        left[array] -= own.size_bytes
        size, occupied, runs = (
            size + share * own.size_bytes,
            occupied + share * own.occupied_bytes,
            runs + share * own.runs,
        )
    return Footprint(size, occupied, sum(largest[key].size_bytes for key in written), runs)


@functools.lru_cache(maxsize=2**14)
def _touched(stream: Stream, spans: tuple[int, ...], stored_bytes: int) -> Footprint:
    moves: dict[float, int] = {}
    for stride, more in (*((stride, spans[c] - 1) for stride, c in stream.strides), *stream.halo):
        moves[stride] = moves.get(stride, 0) + more
    run, runs, is_conflicting = float(stream.element_bytes), 1, False
    for stride, more in sorted(moves.items()):
        stride_bytes = stride * stream.element_bytes
        if runs == 1 and stride_bytes <= run + CACHE_LINE_BYTES:
            run += stride_bytes * more
        elif more:
            is_conflicting |= runs == 1 and stride_bytes % _PAGE_BYTES == 0
            runs *= more + 1
    size = runs * (run + CACHE_LINE_BYTES - stream.element_bytes)
    if size >= stored_bytes:
        return Footprint(stored_bytes, stored_bytes, 0, 1)
    conflict = min(_MOST_CONFLICT, max(1, _PAGE_BYTES / run)) if is_conflicting else 1
    return Footprint(size, size * conflict, 0, runs)
