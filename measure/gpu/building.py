"""The service that compiles GPU candidates. Several children run it side by side, with no GPU."""

from codegen.cuda.compiler import build_gpu, cuda_source
from measure.building import Built, code_key_of
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.plan.gpu.planner import plan_gpu
from tensor_ir.plan.pieces import plan_with_pieces
from tensor_ir.plan.planner import graph_for
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.gpu import GpuTarget


def planned(program: Program, schedule: Schedule, target: GpuTarget) -> GpuPlan:
    """Plans a schedule with its pieces."""
    return plan_with_pieces(
        program,
        schedule,
        lambda own, piece: plan_gpu(graph_for(own, piece.rewrites), piece, target),
    )


class GpuBuildService:
    def build(
        self, program: Program, schedule: Schedule, target: GpuTarget, known: set[str]
    ) -> Built:
        """Compiles a schedule for the GPU, unless the key of its code is among the `known`."""
        plan = planned(program, schedule, target)
        source = cuda_source(plan)
        code_key = code_key_of(repr(source))
        return Built(code_key, None if code_key in known else build_gpu(plan, source))
