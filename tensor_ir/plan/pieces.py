"""Plans the pieces of a schedule, each of which serves the smaller sizes of a range.

A piece is planned like any schedule, for its own smaller capacity. The pieces then share one block of
packed constants, in which a buffer that several of them fill alike lies only once.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TypeVar

from tensor_ir.errors import ScheduleError, alternatives
from tensor_ir.plan.memory import with_slack
from tensor_ir.plan.nest import BasePlan, Nest, PlannedPiece, Storage
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule, UpTo
from tensor_ir.targets.cpu import CACHE_LINE_BYTES

_PlanT = TypeVar("_PlanT", bound=BasePlan)
SMALL_CONSTANT_BYTES = 2**16  # a second copy of a constant up to this size does not matter


def plan_with_pieces(
    program: Program, schedule: Schedule, plan_one: Callable[[Program, Schedule], _PlanT]
) -> _PlanT:
    """Plans a schedule and each of its pieces with `plan_one`, and joins their memory."""
    whole = plan_one(program, schedule)
    if not schedule.pieces:
        return whole
    plans = [plan_one(piece_program(program, p.up_to), p.schedule) for p in schedule.pieces]
    whole, *plans = _with_one_fault_flag(_with_shared_constants([whole, *plans]))
    pieces = (PlannedPiece(p.up_to, plan) for p, plan in zip(schedule.pieces, plans, strict=True))
    return replace(whole, pieces=tuple(pieces))


@functools.lru_cache(maxsize=128)
def piece_program(program: Program, up_to: UpTo) -> Program:
    """Gives the program for the sizes up to a piece's limits."""
    dims = {dim.name: dim for dim in program.sizing.dims}
    for name, limit in up_to:
        if name not in dims:
            raise ScheduleError(
                f"a piece limits {name}, which is no range; {alternatives(name, dims)}"
            )
        if not dims[name].least <= limit <= dims[name].most:
            raise ScheduleError(f"a piece ends at {name}={limit}, outside the range {dims[name]}")
    narrowed = program.narrowed(dims[name]._replace(most=limit) for name, limit in up_to)
    if any(not tensor.size_bytes for tensor in narrowed.inputs + narrowed.outputs):
        raise ScheduleError("a piece has only empty tensors; let it go up to a larger size")
    return narrowed


def weights_form(plan: BasePlan) -> frozenset[Hashable]:
    """Says in which forms a plan reads its large constants. Plans that agree need only one copy."""
    nests = (nest for launch in plan.run for nest in launch.walk())
    read = {read.tensor for nest in nests for read in nest.reads}
    packed = {launch.write.tensor: _contents(plan, launch) for launch in plan.bind}
    return frozenset(
        packed.get(name, name)
        for name in read & (packed.keys() | plan.graph.constants)
        if name in plan.buffers and plan.buffers[name].size_bytes > SMALL_CONSTANT_BYTES
    )


def _contents(plan: BasePlan, launch: Nest) -> Hashable:
    """Gives a value that is equal for launches of bind that fill their buffers with the same bytes."""
    graph, buffer = plan.graph, plan.buffers[launch.write.tensor]
    if (
        len(
            [
                nest
                for nest in launch.walk()
                if plan.buffers[nest.write.tensor].storage is Storage.PACKED
            ]
        )
        > 1
    ):
        return launch  # it fills several, and shares none
    stages = tuple(stage for stage in graph.stages if stage.name in graph.constants)
    shapes = tuple(tensor.shape for tensor in graph.inputs if tensor.constant)
    extents = tuple(launch.extents[axis] for axis in launch.write.variables())
    copied = launch.formula.steps if launch.is_pack else None
    return launch.write, buffer.dtype, buffer.levels, extents, copied, stages, shapes


def _with_shared_constants(plans: Sequence[_PlanT]) -> list[_PlanT]:
    """Gives each distinct packed buffer one place, and leaves filling it to the first plan that has it."""
    places: dict[tuple[Hashable, str], int] = {}
    end, shared = 0, []
    for plan in plans:
        offsets, own = dict(plan.memory.offsets), []
        for launch in plan.bind:
            contents, start = _contents(plan, launch), end
            for buffer in (plan.buffers[nest.write.tensor] for nest in launch.walk()):
                if buffer.storage is Storage.PACKED:
                    if (key := (contents, buffer.name)) not in places:
                        places[key], end = end, end + with_slack(buffer)
                    offsets[buffer.name] = places[key]
            own += [launch] if end > start else []
        shared.append(replace(plan, bind=tuple(own), memory=plan.memory._replace(offsets=offsets)))
    return [replace(plan, memory=plan.memory._replace(packed_bytes=end)) for plan in shared]


def _with_one_fault_flag(plans: list[_PlanT]) -> list[_PlanT]:
    """Moves each plan's fault flag to the same place, behind the shared scratch of them all."""
    if not plans[0].graph.fault:
        return plans
    start = max(plan.memory.shared_bytes for plan in plans)
    moved = []
    for plan in plans:
        offsets = {**plan.memory.offsets, str(plan.graph.fault): start}
        memory = plan.memory._replace(offsets=offsets, shared_bytes=start + 2 * CACHE_LINE_BYTES)
        moved.append(replace(plan, memory=memory))
    return moved
