"""Hand-over: one product's results become the next one's row operand without leaving their registers.

A lane holds the same elements of a tensor core's result as it must supply of a row operand. So if
two products share their rows alike among the warps, and the second does not pack the first's result:

    for j by 64:                             pack Q
      S = sum over d of Q * K    becomes     for j by 64:
      O += f(S) * V                            pack K, pack V
                                               S = sum over d of Q * K      in registers
                                               O += f(S) * V

Packs that no loop of the first product repeats move into the loops of the second, as far out as they can.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from tensor_ir.errors import ScheduleError
from tensor_ir.expression import Read
from tensor_ir.plan.gpu.tile import Tile
from tensor_ir.plan.nest import Buffer, Nest, Storage


def handed_read(nest: Nest, buffers: Mapping[str, Buffer]) -> Read | None:
    """Gives the read that a nest of a finished plan takes from its producer's registers, if any."""
    reads = nest.formula.reads
    return next((read for read in reads if buffers[read.tensor].storage is Storage.REGISTERS), None)


def producer_axes(write: Read, read: Read) -> dict[str, str]:
    """Gives the axis of the nest that writes a tensor, for each axis with which another reads it."""
    return {
        str(ours): str(theirs) for ours, theirs in zip(read.indices, write.indices, strict=True)
    }


def with_handover(nest: Nest, unpacked: Read, tiles: Mapping[str, Tile]) -> Nest:
    """Checks that a nest can take `unpacked` from registers, and gives it with the packs moved."""
    innermost = len(nest.space.walking)
    found = [
        c for depth, c in nest.children if (depth, c.write.tensor) == (innermost, unpacked.tensor)
    ]
    axes = [index.variable or "" for index in unpacked.indices]
    uses = [read for inner in nest.walk() for read in inner.reads if read.tensor == unpacked.tensor]
    if not (found and tiles[found[0].name].matrix and uses == [unpacked] and all(axes)):
        raise ScheduleError(
            f"{nest.name}: with matrix loops, pack both reads, unless only this one reads the rows "
            f"and a product on tensor cores at depth {innermost} gives them"
        )
    (producer,) = found
    if len(set(axes)) < len(axes) or not _holds_alike(producer, nest, axes, tiles):
        raise ScheduleError(
            f"{nest.name}: to take over the registers of {producer.name}, each thread must hold the "
            f"same elements in both; give them the same warp and unrolled loops on the rows alone"
        )
    written = {child.write.tensor for _, child in producer.children}
    moving = [
        child
        for depth, child in producer.children
        if child.is_pack
        and all(loop.trips == 1 for loop in producer.space.loops[:depth])
        and all(read.tensor not in written for read in child.reads)
    ]
    kept = tuple(entry for entry in producer.children if entry[1] not in moving)
    children = list(nest.children)
    place = children.index((innermost, producer))
    moved = [(_outermost_depth(nest, pack), pack) for pack in moving]
    children[place : place + 1] = [*moved, (innermost, replace(producer, children=kept))]
    return replace(nest, children=tuple(children))


def _holds_alike(producer: Nest, nest: Nest, axes: list[str], tiles: Mapping[str, Tile]) -> bool:
    """Tells whether each thread ends the producer with the elements that it supplies to the nest."""
    giving, taking = tiles[producer.name], tiles[nest.name].as_row_operand(axes)
    own = [str(index) for index in producer.write.indices]
    renamed, depth = dict(zip(own, axes, strict=True)), len(nest.space.walking)
    digits = [
        digit._replace(counter="", axis=renamed.get(digit.axis, "")) for digit in giving.spread
    ]
    if (
        giving.reducing_bits
        or digits != [digit._replace(counter="") for digit in taking.spread]
        or any(loop.trips > 1 and not loop.reduces for loop in producer.space.walking)
        or any(
            producer.space.ranges[a].origin != nest.space.position(renamed[a], depth) for a in own
        )
    ):
        return False
    sizes = [producer.space.ranges[axis].size for axis in own]
    missing = _held(taking, axes) - _held(giving, own)
    return all(any(at >= size for at, size in zip(key, sizes, strict=True)) for key in missing)


def _held(tile: Tile, axes: list[str]) -> set[tuple[int, ...]]:
    """Gives the offsets along `axes` of all the elements that a thread holds."""
    along = (
        {sum(moves) for moves in itertools.product(*steps)}
        for steps in (
            [range(0, d.step * d.trips, d.step) for d in tile.held if d.axis == axis]
            for axis in axes
        )
    )
    return set(itertools.product(*along))


def _outermost_depth(nest: Nest, pack: Nest) -> int:
    """Gives the least depth in a nest from which on no loop changes what the pack copies."""
    indices = (at for r in pack.space.ranges.values() for at in (r.origin, *r.ends, *r.limits))
    counters = {counter for index in indices for counter in index.variables()}
    sources = {read.tensor for read in pack.reads}
    depths = [n + 1 for n, loop in enumerate(nest.space.walking) if loop.counter in counters]
    depths += [depth for depth, child in nest.children if child.write.tensor in sources]
    return max([len(nest.space.parallel), *depths])
