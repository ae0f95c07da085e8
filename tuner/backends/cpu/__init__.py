"""The backend for x86-64 and Arm processors. LLVM compiles its kernels in this process."""

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from codegen.binary import build, llvm_text
from codegen.lowering.nests import lower
from codegen.pseudocode import format_module
from cost_model.conditions import Conditions
from cost_model.estimate import estimate
from cost_model.features import Features, extract, named_features
from measure.measurer import Measurer
from search_space.cpu.rules import CpuRules
from search_space.space import ScheduleSpace
from tensor_ir.errors import TargetError
from tensor_ir.plan.nest import Plan
from tensor_ir.program import Program
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import Target
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.kinds import CPU, require_runnable
from tensor_ir.trial import Roofline
from tilewright_runtime.cpu.binary import Binary
from tilewright_runtime.cpu.machine_code import compile_assembly
from tilewright_runtime.model.cpu_linker import CpuLinker
from tilewright_runtime.model.manifest import Processor
from tuner.answer import Answer
from tuner.backends.cpu import exemplars, reports
from tuner.backends.cpu.sized_kernel import cpu_kernel
from tuner.backends.protocol import Backend
from tuner.exemplars import Winner
from tuner.kernels import Kernel

if TYPE_CHECKING:
    from measure.fleet.joining import Cluster

# One vector keeps a depthwise window's rows in cache, and four are as wide as a product's register tile.
_VECTORS_PER_BLOCK = (1, 4)


class CpuBackend(Backend[Target, Plan]):
    """Joins the CPU's planner, rules, cost model, code generator and measurer."""

    kind = CPU
    rules = CpuRules
    lookup_effort = 100
    races_numpy = True
    searches_in_models = True

    def channel_blocks(self, target: Target) -> list[int]:
        return [vectors * target.lanes("float32") for vectors in _VECTORS_PER_BLOCK]

    def exemplars(
        self, program: Program, space: ScheduleSpace, conditions: Conditions
    ) -> list[Schedule]:
        return exemplars.exemplars(space, conditions)

    def exemplars_file(self, winners: Iterable[Winner]) -> bytes:
        return exemplars.exemplars_file(winners)

    def features(self, plan: Plan, conditions: Conditions) -> Features:
        return extract(plan, conditions)

    def feature_names(self, plan: Plan) -> list[str]:
        return list(named_features(plan, estimate(plan)))

    def estimate_report(self, plan: Plan) -> dict[str, Any]:
        return reports.estimate_report(plan)

    def roofline_report(
        self, plan: Plan, latency_s: float | None, roofline: Roofline
    ) -> dict[str, Any]:
        return reports.roofline_report(plan, latency_s, roofline)

    def passes(self, plan: Plan) -> dict[str, Callable[[], str]]:
        return {
            "ir": lambda: format_module(lower(plan)),
            "llvm": lambda: llvm_text(plan),
            "assembly": lambda: compile_assembly(llvm_text(plan), plan.target.architecture),
        }

    def kernel(self, answer: Answer) -> Kernel:
        if answer.schedule.loops:
            from tuner.loops.kernel import LoopKernel  # only loops need isl

            return LoopKernel(answer)
        return cpu_kernel(answer)

    def binary(self, plan: Plan) -> Binary:
        return build(plan)

    def linker(self, target: Target) -> CpuLinker:
        require_runnable(target, host_target(), "compile a model")
        return CpuLinker(
            Processor(
                target.name, sys.platform, target.architecture, target.features, target.threads
            )
        )

    def measurer(self, program: Program, target: Target) -> Measurer:
        return Measurer(program, target)

    def tuning_hardware(self) -> Target:
        return host_target()

    def require_tunable(self, target: Target) -> None:
        machine = self.tuning_hardware()
        require_runnable(target, machine, "tune")
        if target.threads > machine.cores:
            raise TargetError(
                f"cannot tune for {target.threads} threads: this process may use {machine.cores} "
                f"core(s); set threads to at most {machine.cores}"
            )

    def run_workers(self, cluster: "Cluster") -> None:
        from measure.fleet.station import Station  # here, since Dask is optional
        from measure.fleet.worker import run_worker

        run_worker(cluster, Station(self.tuning_hardware(), self.measurer))
