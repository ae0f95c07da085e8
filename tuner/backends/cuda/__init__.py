"""The backend for NVIDIA GPUs. NVRTC compiles its kernels, and CuPy launches them."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from codegen.cuda.compiler import build_gpu, cuda_source, import_nvrtc
from codegen.cuda.lowering import lower_gpu
from codegen.pseudocode import format_module
from cost_model.conditions import Conditions
from cost_model.features import Features
from cost_model.gpu.estimate import estimate_gpu
from cost_model.gpu.features import extract_gpu, named_features
from measure.gpu.measurer import GpuMeasurer
from search_space.gpu.rules import GpuRules
from tensor_ir.errors import TargetError
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.program import Program
from tensor_ir.targets.gpu import GpuTarget
from tensor_ir.targets.host_gpu import host_gpu
from tensor_ir.targets.kinds import CUDA, require_runnable
from tensor_ir.trial import Roofline
from tilewright_runtime.gpu.binary import GpuBinary
from tilewright_runtime.gpu.device import import_cupy
from tilewright_runtime.model.gpu_linker import GpuLinker
from tilewright_runtime.model.manifest import Processor
from tuner.answer import Answer
from tuner.backends.cuda.kernel import GpuKernel
from tuner.backends.cuda.sized_kernel import gpu_kernel
from tuner.backends.protocol import Backend

if TYPE_CHECKING:
    from measure.fleet.joining import Cluster


class CudaBackend(Backend[GpuTarget, GpuPlan]):
    """Joins the GPU's planner, rules, cost model, code generator and measurer."""

    kind = CUDA
    rules = GpuRules
    lookup_effort = 500
    races_numpy = False
    searches_in_models = False

    def channel_blocks(self, target: GpuTarget) -> list[int]:
        return []

    def features(self, plan: GpuPlan, conditions: Conditions) -> Features:
        return extract_gpu(plan)

    def feature_names(self, plan: GpuPlan) -> list[str]:
        return list(named_features(plan, estimate_gpu(plan)))

    def estimate_report(self, plan: GpuPlan) -> dict[str, Any]:
        costs = estimate_gpu(plan)
        kernels = costs.kernels
        busy_s = {unit: sum(k.busy_s[unit] for k in kernels) for unit in kernels[0].busy_s}
        return {
            "latency_s": costs.latency_s,
            "bytes_into": {
                "multiprocessors": round(sum(kernel.l2_bytes for kernel in kernels)),
                "L2": round(sum(kernel.memory_bytes for kernel in kernels)),
            },
            "limits": dict(sorted(busy_s.items(), key=lambda item: -item[1])),
            "kernels": [
                {"registers": k.registers, "resident_blocks": k.resident_blocks, "waves": k.waves}
                for k in kernels
            ],
        }

    def roofline_report(self, plan: GpuPlan, latency_s: float | None, roofline: Roofline) -> None:
        """Gives None: a GPU has a peak for each kind of unit, so no one roofline stands for it."""

    def passes(self, plan: GpuPlan) -> dict[str, Callable[[], str]]:
        return {
            "ir": lambda: format_module(lower_gpu(plan)),
            "cuda": lambda: cuda_source(plan).text,
        }

    def kernel(self, answer: Answer) -> GpuKernel:
        return gpu_kernel(answer)

    def binary(self, plan: GpuPlan) -> GpuBinary:
        return build_gpu(plan)

    def linker(self, target: GpuTarget) -> GpuLinker:
        host_gpu()  # if there is no GPU at all, this says why
        current = host_gpu(import_cupy().cuda.runtime.getDevice())
        require_runnable(target, current, "compile a model")
        return GpuLinker(Processor(target.name, sys.platform, target.architecture, (), 1))

    def measurer(self, program: Program, target: GpuTarget) -> GpuMeasurer:
        return GpuMeasurer(program, target)

    def tuning_hardware(self) -> GpuTarget:
        device = host_gpu()
        import_nvrtc()
        return device

    def require_tunable(self, target: GpuTarget) -> None:
        device = self.tuning_hardware()
        require_runnable(target, device, "tune")
        if target != device:  # the times would be stored under the wrong name
            raise TargetError(
                f"cannot tune for {target.name} on {device.name}; use the target cuda"
            )

    def run_workers(self, cluster: "Cluster") -> None:
        from tuner.backends.cuda.workers import run_gpu_workers  # here, since Dask is optional

        self.tuning_hardware()
        run_gpu_workers(cluster)
