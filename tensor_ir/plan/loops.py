"""The rules for one stage's loops, and their trip counts and edge tiles."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tensor_ir.dependence import Dependence
from tensor_ir.errors import ScheduleError
from tensor_ir.expression import text
from tensor_ir.flat_stage import FlatStage
from tensor_ir.plan.nest import CONCURRENT, SHARED_PARTS, WALKING, Loops, PlannedLoop, Range
from tensor_ir.rounding import ceil_div, round_up
from tensor_ir.schedule import Loop, LoopKind, PlaceKind, StageSchedule
from tensor_ir.targets.cpu import CACHE_LINE_BYTES

# An axis has at most one loop of each of these kinds.
_ONCE_AN_AXIS = (LoopKind.PARALLEL, LoopKind.VECTOR, LoopKind.MATRIX)


class Rules(NamedTuple):
    """The rules for loops and their buffers that differ between kinds of hardware."""

    hardware: str  # its name in messages
    ranks: Mapping[LoopKind, int]  # a loop lies inside those of lower rank
    order: str  # the ranks in words, for messages
    row_bytes: int  # a padded row is an odd multiple of this
    places_inside_accumulators: bool  # whether producers and packs may lie inside them
    skips_empty_nests: bool = False  # whether a placed stage may have nothing to compute in a tile


CPU_RULES = Rules(
    "CPU",
    {LoopKind.PARALLEL: 0, LoopKind.SERIAL: 1, LoopKind.UNROLL: 2, LoopKind.VECTOR: 3},
    "parallel, serial, unroll, then at most one vector loop",
    CACHE_LINE_BYTES,
    places_inside_accumulators=False,
    skips_empty_nests=True,
)


def check_loops(stage: FlatStage, schedule: StageSchedule, rules: Rules) -> None:
    """Raises ScheduleError unless the stage's loops cover it, in an order that is legal."""
    reduced = {axis.name for axis in stage.reduced}
    _check_order(stage.name, schedule.loops, rules)
    _check_axes(stage, schedule, reduced, rules)
    _check_accumulate(stage, schedule, reduced)
    if stage.inner_axes:
        _check_inner_sum(stage, schedule, reduced)
    for dependence in stage.dependences:
        _check_dependence(stage, schedule.loops, dependence)


def _check_order(name: str, loops: Sequence[Loop], rules: Rules) -> None:
    """Checks that the hardware has these kinds of loop, and that they nest in its order."""
    if foreign := [loop.kind for loop in loops if loop.kind not in rules.ranks]:
        raise ScheduleError(
            f"{name}: a {rules.hardware} has no {foreign[0]} loops; its order is {rules.order}"
        )
    for outer, inner in itertools.pairwise(loops):
        if rules.ranks[outer.kind] > rules.ranks[inner.kind] or outer.kind is LoopKind.VECTOR:
            raise ScheduleError(
                f"{name}: a {inner.kind} loop cannot lie inside a {outer.kind} loop; "
                f"the order is {rules.order}"
            )


def _check_axes(stage: FlatStage, schedule: StageSchedule, reduced: set[str], rules: Rules) -> None:
    """Checks that the loops on each axis may have their kinds, and step down evenly to 1."""
    name = stage.name
    previous: dict[str, Loop] = {}
    for loop in schedule.loops:
        if loop.axis not in stage.extents:
            raise ScheduleError(f"{name}: no axis {loop.axis}; it has {', '.join(stage.extents)}")
        if loop.kind in CONCURRENT:
            if loop.axis in reduced:
                raise ScheduleError(f"{name}: {loop.axis} is reduced, so it cannot be {loop.kind}")
            if schedule.place.kind is not PlaceKind.ROOT:
                raise ScheduleError(f"{name}: only a stage at the root can have {loop.kind} loops")
        if before := previous.get(loop.axis):
            if before.step % loop.step:
                fixed = round_up(before.step, loop.step)
                raise ScheduleError(
                    f"{name}: step {before.step} on {loop.axis} is not a multiple of the inner "
                    f"step {loop.step}; try {fixed}"
                )
            is_single = loop.kind in _ONCE_AN_AXIS or (
                loop.kind is LoopKind.UNROLL and rules is CPU_RULES
            )
            if before.kind is loop.kind and is_single:
                raise ScheduleError(f"{name}: {loop.axis} has two {loop.kind} loops; keep one")
        previous[loop.axis] = loop
    for axis, extent in stage.extents.items():
        if extent > 1 and (axis not in previous or previous[axis].step != 1):
            raise ScheduleError(f"{name}: the last loop on {axis} must have step 1; add one")


def _check_dependence(stage: FlatStage, loops: Sequence[Loop], dependence: Dependence) -> None:
    """Checks that the loops compute the element that a recurrence reads before the one that reads it.

    From the outside in, no loop may run against the dependence or run both its ends at once, until
    some loop surely puts the two ends in different trips.
    """
    spans = dict(stage.extents)
    if any(least >= spans[axis] for axis, (least, _) in dependence.distances.items()):
        return  # it only ever reads the padding
    # Threads meet between serial steps, but not within an unrolled tile.
    ordered = [LoopKind.SERIAL]
    if not crosses_threads(loops, dependence):
        ordered.append(LoopKind.UNROLL)
    for axis, step, kind in loops:
        if spans[axis] <= step:  # it has one trip
            continue
        spans[axis] = step
        least, most = dependence.distances[axis]
        is_ordered = kind in ordered
        if least < 0 or (most > 0 and not is_ordered):
            raise ScheduleError(
                f"{stage.name}: the {kind} loop on {axis} breaks the dependence on "
                f"{text(dependence.read)}, at distance {dependence} along "
                f"({', '.join(dependence.distances)}); put it inside a serial loop with step 1 on "
                f"{dependence.carrier}" + ("" if is_ordered else ", or make it serial")
            )
        if least >= step:
            return


def crosses_threads(loops: Sequence[Loop | PlannedLoop], dependence: Dependence) -> bool:
    """Tells whether an element may need one that another thread of its GPU block wrote."""
    spread = (loop.axis for loop in loops if loop.kind in (LoopKind.WARP, LoopKind.THREAD))
    return any(dependence.distances[axis] != (0, 0) for axis in spread)


def _check_accumulate(stage: FlatStage, schedule: StageSchedule, reduced: set[str]) -> None:
    """Checks that the accumulators lie inside every loop that walks from one result to another."""
    walking = [loop for loop in schedule.loops if loop.kind in WALKING]
    least = max((n + 1 for n, loop in enumerate(walking) if loop.axis not in reduced), default=0)
    if not stage.reducer and schedule.accumulate_at:
        raise ScheduleError(f"{stage.name}: only a reduction has accumulate_at; leave it out")
    if stage.reducer and not least <= schedule.accumulate_at <= len(walking):
        raise ScheduleError(
            f"{stage.name}: only reducing, unrolled and vector loops can lie inside the "
            f"accumulators; accumulate_at must be from {least} to {len(walking)}"
        )


def _check_inner_sum(stage: FlatStage, schedule: StageSchedule, reduced: set[str]) -> None:
    """Checks that a tile finishes each inner sum before it moves on along another reduced axis."""
    reducing = [(n, loop) for n, loop in enumerate(schedule.loops) if loop.axis in reduced]
    is_inner = [loop.axis in stage.inner_axes for _, loop in reducing]
    kinds = {False: (LoopKind.SERIAL,), True: (LoopKind.SERIAL, LoopKind.UNROLL)}
    if is_inner != sorted(is_inner) or any(
        loop.kind not in kinds[inner] or (inner and depth < schedule.accumulate_at)
        for (depth, loop), inner in zip(reducing, is_inner, strict=True)
    ):
        raise ScheduleError(
            f"{stage.name}: the loops on {', '.join(stage.inner_axes)} lie inside the accumulators and "
            f"are no vectors, and those on other reduced axes are serial and lie around them"
        )


def count_loops(
    name: str,
    ranges: Mapping[str, Range],
    loops: Sequence[Loop],
    reduced: Collection[str] = (),
    accumulate_at: int = 0,
) -> Loops:
    """Works out what each loop may have to cover: whole tiles, or what is left at an edge.

    Over 20 elements, a loop with step 6 has 4 trips, and leaves the next one the lengths (6, 2).
    """
    return _counted(name, tuple(ranges.items()), tuple(loops), frozenset(reduced), accumulate_at)


@functools.lru_cache(maxsize=SHARED_PARTS)
def _counted(
    name: str,
    ranges: tuple[tuple[str, Range], ...],
    loops: tuple[Loop, ...],
    reduced: frozenset[str],
    accumulate_at: int,
) -> Loops:
    lengths = {axis: covered.lengths for axis, covered in ranges}
    planned = []
    for number, (axis, step, kind) in enumerate(loops):
        covered = lengths[axis]
        trips = ceil_div(covered[0], step)
        planned.append(
            PlannedLoop(f"{name}:{number}", axis, step, kind, covered, trips, axis in reduced)
        )
        inner = {length % step or step for length in covered} | {min(step, covered[0])}
        lengths[axis] = tuple(sorted(inner, reverse=True))
    walking = sum(loop.kind in WALKING for loop in loops)
    return Loops(dict(ranges), tuple(planned), accumulate_at if reduced else walking)
