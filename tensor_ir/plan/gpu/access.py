"""Where a thread's reads and writes land, and how many elements move in one instruction."""

import math
from typing import NamedTuple

from tensor_ir.expression import IndexTest, Read
from tensor_ir.index import Index, Wrapped
from tensor_ir.plan.formula import border_tests
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.plan.gpu.tile import MATRIX_COLUMNS, Tile
from tensor_ir.plan.nest import Buffer, Nest
from tensor_ir.targets.gpu import ACCESS_BYTES
from tilewright_runtime.sizes import is_ranged
from tilewright_runtime.tensors import DTYPE_BYTES

_LEAST_ASYNCHRONOUS_BYTES = 4  # `cp.async` moves 4, 8 or 16
_TRADING_LANES = (4, 2)  # the four lanes that share a row of a result, or pairs of them


class Access(NamedTuple):
    """The way in which a thread loads or stores the elements of one read or write."""

    buffer: Buffer
    address: Index  # in counters, before any swizzle
    guarded: tuple[str, ...]  # the axes along which it must stay inside the nest's range
    counter: str = ""  # of the unrolled loop along which `width` elements move at once
    width: int = 1
    repeats: int = 1  # trips of that loop that share an element, as two 4-bit weights share a byte

    @property
    def span(self) -> int:
        """The trips of the counter that one instruction serves."""
        return self.width * self.repeats


def turn_counter(panel: str) -> str:
    """Gives the name of the counter that says which copy of a panel is in use."""
    return f"{panel}:turn"


def is_panel(plan: GpuPlan, tensor: str) -> bool:
    """Tells whether a buffer is the panel of a pack, and not a tensor of the graph.

    A panel holds all that its tile reaches, with zeros past the edges, so it needs no guards.
    """
    return tensor not in plan.graph.shapes


def address_of(buffer: Buffer, read: Read, positions: dict[str, Index]) -> Index:
    """Gives a read's element offset in the current copy of its buffer, with its axes at `positions`."""
    address = buffer.address(tuple(index.substitute(positions) for index in read.indices))
    turn = Index.of(turn_counter(buffer.name), buffer.copy_elements)
    return address + turn if buffer.copies > 1 else address


def borders_of(plan: GpuPlan, nest: Nest, read: Read) -> list[IndexTest]:
    """Gives the tests that a read's element lies inside its tensor, if it may not."""
    shapes = plan.graph.sized_shapes
    return border_tests(read, shapes[read.tensor], nest.lengths) if read.border else []


def plan_access(plan: GpuPlan, nest: Nest, read: Read, tile: Tile | None = None) -> Access:
    """Gives the widest access that is aligned, and wholly inside or outside, at every position.

    The elements are those of the nest's own tile, unless another `tile` is given.
    """
    tile, buffer = tile or plan.tiles[nest.name], plan.buffers[read.tensor]
    address = address_of(buffer, read, tile.positions)
    guarded = () if is_panel(plan, read.tensor) else tuple(read.variables())
    single = Access(buffer, address, guarded)
    if read.tensor == nest.name and not nest.is_pack and plan.graph.stage[nest.name].dependences:
        return single
    bordered = {axis for test in borders_of(plan, nest, read) for axis in test.index.variables()}
    for digit in tile.held:
        repeats, rest = _unit_steps(address, digit.counter)
        if digit.step > 1 or digit.axis in bordered or not repeats:
            continue
        points = [digit.trips]
        if guarded:
            covered = nest.space.ranges[digit.axis]
            points += [*covered.lengths, *map(_divisor, covered.limits)]
            points.append(_divisor(tile.offsets[digit.axis] - Index.of(digit.counter)))
        if math.gcd(*points) % repeats:
            continue
        widest = ACCESS_BYTES // DTYPE_BYTES[buffer.dtype]
        if (width := math.gcd(widest, _divisor(rest), math.gcd(*points) // repeats)) > 1:
            return single._replace(counter=digit.counter, width=width, repeats=repeats)
    return single


def _unit_steps(address: Index, counter: str) -> tuple[int, Index]:
    """Gives after how many trips of a counter an address moves on by one, and the rest of the address.

    That is 1 for `X[k]`, 2 for `X[k // 2]`, and 0 if it moves in any other way.
    """
    own = [term for term in address.terms if counter in Index((term,)).variables()]
    rest = address - Index(tuple(own))
    match own:
        case [(str(), 1)]:
            return 1, rest
        case [(Wrapped("div", inner, by), 1)] if inner.variable and not is_ranged([by]):
            return by, rest
    return 0, rest


def _divisor(index: Index) -> int:
    """Gives a number that divides every value of an index."""
    return math.gcd(index.offset, *(scale for _, scale in index.terms))


def common_width(source: Access, panel: Access) -> int:
    """Gives the elements that a copy can move from one access to the other in one piece."""
    is_alike = (source.counter, source.repeats) == (panel.counter, panel.repeats)
    return min(source.width, panel.width) if is_alike else 1


def trading_lanes(plan: GpuPlan, nest: Nest) -> int:
    """Gives how many lanes trade the results of tensor cores, so that each stores up to 16 bytes at once.

    It is 1 where that would not widen the stores.
    """
    tile, buffer = plan.tiles[nest.name], plan.buffers[nest.write.tensor]
    if not tile.matrix or not tile.instructions or not buffer.storage.is_global:
        return 1
    columns = tile.instructions[-1]
    if (columns.axis, columns.step) != (tile.matrix.column, MATRIX_COLUMNS):
        return 1
    for lanes in _TRADING_LANES:
        if columns.trips % lanes == 0:
            stored = plan_access(plan, nest, nest.write, tile.as_stored(lanes))
            if (stored.counter, stored.width) == (tile.matrix.pair.counter, 2 * lanes):
                return lanes
    return 1


def is_plain_copy(plan: GpuPlan, nest: Nest) -> bool:
    """Tells whether a nest moves bits unchanged, with zeros for all that lies outside its source."""
    (step, *others), written = nest.formula.steps, plan.buffers[nest.write.tensor]
    if others or nest.reducer or not isinstance(step, Read):
        return False
    return plan.buffers[step.tensor].dtype == written.dtype and repr(step.fill) == "0.0"


def asynchronous_width(plan: GpuPlan, nest: Nest, source: Access, panel: Access) -> int:
    """Gives the elements in each copy that bypasses the registers; 0 if the pack cannot copy so."""
    is_global = source.buffer.storage.is_global
    if not (plan.is_prefetched(nest) and is_global and is_plain_copy(plan, nest)):
        return 0
    width = common_width(source, panel)
    return width if width * DTYPE_BYTES[panel.buffer.dtype] >= _LEAST_ASYNCHRONOUS_BYTES else 0
