"""The planner for CPUs: from a program and a schedule to a `Plan`, or a refusal with the reason."""

import functools
import math

from tensor_ir.errors import ScheduleError
from tensor_ir.graph import Graph, build_graph
from tensor_ir.plan.assembly import Assembler
from tensor_ir.plan.fusion import Group
from tensor_ir.plan.in_place import check_in_place
from tensor_ir.plan.loops import CPU_RULES
from tensor_ir.plan.masked_blocks import skipping_masked_blocks
from tensor_ir.plan.memory import lay_out
from tensor_ir.plan.nest import Buffer, Loops, Nest, Plan
from tensor_ir.plan.packs import copy_formula, plan_pack
from tensor_ir.plan.pieces import plan_with_pieces
from tensor_ir.plan.triangles import ending_at_diagonals
from tensor_ir.program import Program
from tensor_ir.rewrites import apply_rewrites
from tensor_ir.schedule import Pack, Schedule
from tensor_ir.softmax import SOFTMAX_REDUCERS
from tensor_ir.targets.cpu import Target

MAX_EMITTED_STEPS = 40_000  # in one nest; more would take seconds to compile


@functools.lru_cache(maxsize=64)
def graph_for(program: Program, rewrites: tuple[str, ...]) -> Graph:
    """Gives the program's graph after these rewrites. Recent results are kept, and shared by callers."""
    return apply_rewrites(build_graph(program), rewrites)


def plan(program: Program, schedule: Schedule, target: Target) -> Plan:
    """Gives the plan of a schedule. Raises ScheduleError if it is illegal for the program or target."""
    return plan_with_pieces(
        program,
        schedule,
        lambda own, piece: plan_graph(graph_for(own, piece.rewrites), piece, target),
    )


def plan_graph(graph: Graph, schedule: Schedule, target: Target) -> Plan:
    """Gives the plan of a schedule, for a graph to which its rewrites have already been applied."""
    if schedule.threads > target.threads:
        raise ScheduleError(
            f"the schedule uses {schedule.threads} threads, but the target has {target.threads}"
        )
    return _Planner(graph, schedule, target).plan()


class _Planner(Assembler):
    """The assembler for a CPU, which checks register tiles and plans packs for its vectors."""

    def __init__(self, graph: Graph, schedule: Schedule, target: Target) -> None:
        super().__init__(graph, schedule, CPU_RULES)
        self._target = target

    def plan(self) -> Plan:
        bind, run = self._launches()
        check_in_place(self._graph, run, self._buffers)
        memory = lay_out(bind + run, self._buffers, kept=self._graph.fault)
        return Plan(self._graph, self._schedule, self._buffers, bind, run, memory, self._target)

    def _finish_loops(self) -> None:
        shortened = ending_at_diagonals(self._graph, self._schedule, self._placed)
        shortened |= skipping_masked_blocks(self._graph, self._schedule, self._placed)
        for name, space in shortened.items():
            self._placed[name] = self._placed[name]._replace(space=space)

    def _check_tile(self, group: Group, space: Loops) -> None:
        name, lanes = group.stage.name, self._target.lanes(self._graph.lane_dtype)
        if group.stage.reducer in SOFTMAX_REDUCERS:
            raise ScheduleError(f"{name}: only a GPU has running_softmax; use online_softmax")
        if space.lanes > lanes:
            raise ScheduleError(
                f"{name}: the vector loop covers {space.loops[-1].trips} elements, but the target "
                f"has {lanes} lanes; put a loop with step {lanes} around it"
            )
        copies = space.tile_variants * math.prod(loop.trips for loop in space.unrolled)
        steps = len(group.formula.steps) + (len(group.epilogue.steps) if group.epilogue else 0)
        if copies * steps > MAX_EMITTED_STEPS:
            raise ScheduleError(
                f"{name}: the register tile unrolls to {copies} copies; unroll less"
            )
        if self._stage_schedules[name].memory.stream and (
            space.passes > 1 or group.stage.dependences
        ):
            raise ScheduleError(f"{name}: it reads back what it writes, so it cannot stream")
        if space.passes > 1 and self._graph.dtypes[group.write.tensor] != self._graph.dtypes[name]:
            raise ScheduleError(
                f"{name}: partial sums cannot be kept in {group.write.tensor}, which has another "
                f"dtype; move the reducing loops inside the accumulators, or use no epilogue"
            )

    def _plan_pack(self, stage: str, pack: Pack, inlined: frozenset[str]) -> tuple[Nest, Buffer]:
        if pack != Pack(pack.read, pack.depth):
            raise ScheduleError(f"{stage}: on a CPU a pack has only a read and a depth")
        if pack.depth:
            what = f"{stage}: a pack at a depth other than 0"
            self._placement.check_depth(what, stage, pack.depth)
        copied = copy_formula(self._graph, stage, pack.read, inlined).reads
        return plan_pack(
            self._graph, stage, pack.read, pack.depth, self._placed[stage].space, inlined,
            tuple(self._buffers[read.tensor] for read in copied),
            self._target.lanes(self._graph.lane_dtype), self._schedule.threads,
            self._stage_schedules[stage].memory.narrow_panels,
        )  # fmt: skip
