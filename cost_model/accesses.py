"""Describes to the trees how a CPU nest walks through memory: its main reads and its write."""

import math
from collections.abc import Mapping

from tensor_ir.expression import Read
from tensor_ir.plan.nest import SHARED_PARTS, Buffer, Loops, Nest, Plan, PlannedLoop, Storage
from tensor_ir.targets.cpu import CACHE_LINE_BYTES
from tilewright_runtime.caching import Memo
from tilewright_runtime.tensors import DTYPE_BYTES

_ROLES = ("first", "second", "written")  # two reads are described, and the write
_PAGE_BYTES = 4096
_LONGEST_LANE_JUMP = 8  # elements; longer ones all look alike
_STORAGES = list(Storage)
_OF_ONE_ACCESS = (
    "storage", "size", "lane_jump", "inner_jump", "tile_jump", "task_jump", "row_jump",
    "inner_aliasing", "row_aliasing", "run", "rows", "prefetch_over_run",
)  # fmt: skip
_NAMES = [[f"{role}_{name}" for name in _OF_ONE_ACCESS] for role in _ROLES]

_recent = Memo[Mapping[str, float]](SHARED_PARTS)


def access_features(plan: Plan, nest: Nest) -> Mapping[str, float]:
    """Gives the features of a nest's accesses by name, with NaN where one does not apply."""
    key = plan.target, nest.memory.prefetch_bytes, nest.own_parts(plan.buffers)
    return _recent.get(key, lambda: _features(plan, nest))


def _features(plan: Plan, nest: Nest) -> dict[str, float]:
    space, reads = nest.space, nest.formula.reads
    vector = space.vector.axis if space.vector else ""
    walking = [loop for loop in space.walking if loop.trips > 1]
    rows = [loop for loop in space.unrolled if loop.axis != vector and not loop.reduces]
    outer = [loop for loop in space.loops[: space.tile_depth] if loop.trips > 1]
    features = {
        "reads": len(reads),
        "bordered_reads": sum(bool(read.border) for read in reads),
        "inner_trips": math.log2(walking[-1].trips) if walking else 0,
        **_store_features(plan.buffers[nest.write.tensor], nest, vector),
    }
    # The reads that move along the vector axis come first.
    first, second, *_ = *sorted(reads, key=lambda read: vector not in read.slopes), None, None
    # These loops decide an access's locality, through how far it jumps from one trip to the next.
    deciding = [loops[-1] if loops else None for loops in (walking, outer, space.parallel, rows)]
    for names, access in zip(_NAMES, (first, second, nest.write), strict=True):
        values = [math.nan] * len(names)
        if access:
            buffer, ahead = plan.buffers[access.tensor], nest.memory.prefetch_bytes
            run_bytes, streams = _runs(buffer, access, space)
            values = [
                _STORAGES.index(buffer.storage),
                math.log2(buffer.size_bytes / plan.target.l2_bytes),
                *_jumps(buffer, access, vector, deciding),
                math.log2(run_bytes),
                streams,
                math.log2(ahead / run_bytes) if ahead else math.nan,
            ]
        features.update(zip(names, values, strict=True))
    return features


def _runs(buffer: Buffer, access: Read, space: Loops) -> tuple[int, int]:
    """Gives how many bytes an access walks through before it jumps, and how many such runs a tile has.

    A processor's own prefetching follows a few long runs well, and short or many runs badly.
    """
    item_bytes = DTYPE_BYTES[buffer.dtype]
    moving = [
        (abs(slope) * loop.step * item_bytes, loop.trips, number >= len(space.walking))
        for number, loop in enumerate(space.loops)
        if loop.trips > 1 and (slope := buffer.slope(access, loop.axis))
    ]
    run_bytes, streams = item_bytes, 1
    for jump, trips, _ in sorted(loop for loop in moving if loop[2]):
        if jump < run_bytes + CACHE_LINE_BYTES:
            run_bytes += jump * (trips - 1)
        else:
            streams *= trips
    for jump, trips, _ in (loop for loop in reversed(moving) if not loop[2]):
        if jump >= run_bytes + CACHE_LINE_BYTES:
            break
        run_bytes += jump * (trips - 1)
    return run_bytes, streams


def _store_features(buffer: Buffer, nest: Nest, vector: str) -> dict[str, float]:
    """Describes the shape of what one register tile stores.

    A tile that writes parts of lines, in many distant rows, fetches each line several times.
    """
    run, rows = 1, 1
    for axis, (length, *_) in nest.space.tile_lengths.items():
        slope = buffer.slope(nest.write, axis)
        if slope == 1:
            run *= length
        elif slope:
            rows *= length
    lane_bytes = (buffer.slope(nest.write, vector) or 0) * DTYPE_BYTES[buffer.dtype]
    return {
        "stored_lines": run * DTYPE_BYTES[buffer.dtype] / CACHE_LINE_BYTES,
        "stored_rows": rows,
        "stored_lane_distance": math.log2(1 + abs(lane_bytes)),
        "stored_lane_aliasing": math.log2(math.gcd(lane_bytes, _PAGE_BYTES)),
    }


def _jumps(
    buffer: Buffer, access: Read, vector: str, deciding: list[PlannedLoop | None]
) -> list[float]:
    """Gives how far an access moves from lane to lane and in one trip of each loop, and its aliasing.

    Aliasing is the largest power of two in a jump, up to a page: rows that are a multiple of a page
    apart compete for one cache set.
    """
    item_bytes, lane_slope = DTYPE_BYTES[buffer.dtype], buffer.slope(access, vector)
    values = [math.nan if lane_slope is None else min(abs(lane_slope), _LONGEST_LANE_JUMP)]
    jumps = []
    for loop in deciding:
        slope = buffer.slope(access, loop.axis) if loop else None
        jumps.append(abs(slope) * loop.step * item_bytes if loop and slope else 0)
        values.append(math.nan if slope is None else math.log2(1 + jumps[-1]))
    for jump in (jumps[0], jumps[-1]):
        values.append(math.log2(math.gcd(jump, _PAGE_BYTES)) if jump else math.nan)
    return values
