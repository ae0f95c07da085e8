"""Compiles CUDA text with NVRTC, which needs neither a GPU nor a driver."""

import importlib
import re
from typing import Any

from codegen.cuda.lowering import lower_gpu
from codegen.cuda.printer import Source, print_cuda
from tensor_ir.errors import TargetError, TuningError
from tensor_ir.plan.gpu.plan import GpuPlan
from tilewright_runtime.gpu.binary import GpuBinary, Usage
from tilewright_runtime.gpu.device import INSTALL_HINT

# ptxas reports each kernel's spills and registers in its log.
_USAGE = re.compile(
    r"Function properties for (tw_\w+).*?(\d+) bytes spill stores.*?Used (\d+) registers", re.DOTALL
)


def cuda_source(plan: GpuPlan) -> Source:
    """Lowers the plan and prints it as CUDA."""
    return print_cuda(lower_gpu(plan), [piece.up_to for piece in plan.pieces])


def build_gpu(plan: GpuPlan, source: Source | None = None) -> GpuBinary:
    """Compiles the plan. A caller that already has its `cuda_source` can pass that as `source`."""
    text, bind, run, sizing = source or cuda_source(plan)
    code, usage = compile_cubin(text, plan.target.architecture)
    sizes = plan.memory.packed_bytes, plan.scratch_bytes
    return GpuBinary(code, bind, run, usage, *sizes, plan.bind_inputs, plan.fault_offset, sizing)


def import_nvrtc() -> Any:
    """Gives NVRTC's bindings, or raises a TargetError that says how to install them."""
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # this loads the library
    except (ImportError, RuntimeError) as error:
        raise TargetError(f"compiling for a GPU needs NVRTC; {INSTALL_HINT}") from error
    return nvrtc


def compile_cubin(text: str, architecture: str) -> tuple[bytes, dict[str, Usage]]:
    """Gives the machine code of CUDA text, and each kernel's registers and spills by its name."""
    nvrtc = import_nvrtc()

    def checked(status: Any, *results: Any) -> Any:
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise TuningError(f"NVRTC failed with {status.name}")
        return results[0] if results else None

    options = [f"--gpu-architecture={architecture}", "--std=c++17", "--ptxas-options=-v"]
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):  # a build from its cache would report no usage
        options.append("--no-cache")
    program = checked(*nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        raw_log = bytearray(checked(*nvrtc.nvrtcGetProgramLogSize(program)))
        checked(*nvrtc.nvrtcGetProgramLog(program, raw_log))
        log = raw_log.decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            errors = [line for line in log.splitlines() if "error" in line]
            raise TuningError(
                f"NVRTC cannot compile for {architecture}: {(errors or [status.name])[0]}"
            )
        code = bytearray(checked(*nvrtc.nvrtcGetCUBINSize(program)))
        checked(*nvrtc.nvrtcGetCUBIN(program, code))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    found = _USAGE.findall(log)
    return bytes(code), {name: Usage(int(used), int(spilled)) for name, spilled, used in found}
