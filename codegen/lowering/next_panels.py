"""Works out the prefetches with which a reduction brings in its next panel of constants.

    for j by 32:               for j by 32:
      for i by 8:                for i by 8:
        for k:                     for k:
          acc += A * W[j,k]          acc += A * W[j,k];  prefetch a little more of W[j + 32]

In a model, weights come from memory. Without this, the first tile that uses a panel waits for all of
it, and memory idles while the other tiles reuse it. With it, the loads are spread over all those tiles.
4-bit weights get that even if they are read once, since unpacking them keeps the core from looking ahead.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from codegen.ir import BufferRef
from codegen.lowering.formulas import Operands
from tensor_ir.index import Index
from tensor_ir.plan.nest import WALKING, Loops, Nest, Plan, PlannedLoop, Storage
from tensor_ir.rounding import ceil_div
from tensor_ir.targets.cpu import CACHE_LINE_BYTES
from tilewright_runtime.tensors import DTYPE_BYTES

_LEAST_BYTES = 2**17  # smaller constants arrive too soon for this to pay
_LEAST_BYTES_TO_UNPACK = 2**14  # which takes in the scales of 4-bit weights
_MOST_L2_SHARE = 0.4  # for one panel, since two must fit beside the other operand
_MOST_PER_STEP = 4


def next_panel_prefetches(
    plan: Plan, nest: Nest, operands: Operands
) -> Iterator[tuple[BufferRef, Index]]:
    """Yields what each step of a nest's reduction prefetches, as elements in the walking loops' counters."""
    stage = plan.graph.stage.get(nest.name)
    unpacks = bool(stage and stage.fields)
    least_bytes = _LEAST_BYTES_TO_UNPACK if unpacks else _LEAST_BYTES
    for read in nest.formula.reads if nest.reducer else ():
        buffer, access = plan.buffers[read.tensor], operands.accesses[read]
        is_large = buffer.storage is Storage.PACKED and buffer.size_bytes >= least_bytes
        if is_large and access.address.is_affine:
            element_bytes = DTYPE_BYTES[buffer.dtype]
            most_elements = _MOST_L2_SHARE * plan.target.l2_bytes / element_bytes
            line = CACHE_LINE_BYTES // element_bytes
            if walk := _walk(nest.space, access.address, may_be_read_once=unpacks):
                places = _places(nest.space, access.address, walk, most_elements, line)
                yield from ((access.buffer, place) for place in places)


class _Walk(NamedTuple):
    """A walk has the loop that moves from panel to panel, and those inside it that reuse a panel."""

    mover: PlannedLoop
    reusing: list[PlannedLoop]


def _walk(space: Loops, address: Index, may_be_read_once: bool) -> _Walk | None:
    slopes = dict(address.terms)
    outer = [loop for loop in space.loops[: space.tile_depth] if loop.trips > 1]
    runs = [list(run) for _, run in itertools.groupby(outer, lambda loop: loop.counter in slopes)]
    last = runs.pop() if runs and runs[-1][0].counter in slopes else []  # these walk within a panel
    if len(runs) >= 2:
        return _Walk(runs[-2][-1], runs[-1])
    movers = [loop for loop in last if not loop.reduces]
    return _Walk(movers[-1], []) if may_be_read_once and movers else None


def _places(
    space: Loops, address: Index, walk: _Walk, most_elements: float, line: int
) -> list[Index]:
    """Gives the elements to prefetch in a step, or none if the panel is too large."""
    slopes, (mover, reusing) = dict(address.terms), walk
    loops = [loop for loop in space.loops if loop.trips > 1]
    within = [loop for loop in loops[loops.index(mover) + 1 :] if loop.counter in slopes]
    if math.prod(loop.trips for loop in within) > most_elements:
        return []

    # A panel lies in one or more pieces, each of which is walked from its start to its end.
    piece, inside = 1, set()
    for loop in sorted(within, key=lambda loop: slopes[loop.counter]):
        if 0 < slopes[loop.counter] <= piece:
            piece = slopes[loop.counter] * loop.trips
            inside.add(loop)
    steps, step = 1, Index()
    for loop in reversed([*reusing, *(o for o in within if o in inside and o.kind in WALKING)]):
        steps, step = steps * loop.trips, step + Index.of(loop.counter, steps)
    stride = ceil_div(piece, steps)
    start = address - Index.total((loop.counter, slopes[loop.counter]) for loop in inside)
    places = [start + slopes[mover.counter] + step * stride + n for n in range(0, stride, line)]
    for loop in (loop for loop in within if loop not in inside and loop.kind not in WALKING):
        each = ({loop.counter: Index((), n)} for n in range(loop.trips))
        places = [place.substitute(at) for at in each for place in places]
    return places if steps <= piece and len(places) <= _MOST_PER_STEP else []
