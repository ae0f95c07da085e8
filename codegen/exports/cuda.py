"""Exports CUDA kernels with a launcher for the host. NVRTC sees only the kernels, and nvcc sees both."""

import re
from collections.abc import Sequence

from codegen.cuda.compiler import cuda_source
from codegen.exports import interface
from codegen.exports.plain import table_text
from codegen.exports.subject import Subject
from tensor_ir.plan.gpu.plan import GpuPlan
from tilewright_runtime.gpu.binary import Launch

_USAGE = """
  nvcc -std=c++17 -arch={architecture} -c {prefix}.cu

{calls}
Both queue their kernels on the stream, a cudaStream_t, and return a cudaError_t. Every pointer is to
device memory, aligned to 16 bytes. Tensors are row-major, and no output may overlap another tensor.

To start the kernels yourself, as with NVRTC, use the sizes below, in order on one stream. Above 48 KiB of
shared memory, first raise cudaFuncAttributeMaxDynamicSharedMemorySize. Offsets are in bytes.

"""
_QUIET = "#pragma nv_diag_suppress 177  // some index arithmetic is never used\n\n"
_START = """
static cudaError_t start(const void *kernel, unsigned blocks, unsigned threads, int shared_bytes,
                         char **pointers, int count, void *stream) {
  void *arguments[MOST_ARGUMENTS];
  for (int n = 0; n < count; n++) arguments[n] = &pointers[n];
  if (shared_bytes > 48 * 1024) {
    cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (status != cudaSuccess) return status;
  }
  return cudaLaunchKernel(kernel, blocks, threads, arguments, shared_bytes, (cudaStream_t)stream);
}
"""


def as_one_file(subject: Subject[GpuPlan]) -> str:
    heading, header, kernels, launcher = _parts(subject)
    return (
        f"{heading}\n{kernels}\n#if defined(__CUDACC__) && "
        f"!defined(__CUDACC_RTC__)\n{header}{launcher}#endif\n"
    )


def as_header_and_source(subject: Subject[GpuPlan]) -> tuple[str, str]:
    heading, header, kernels, launcher = _parts(subject)
    return f"{heading}\n{header}", f'#include "{subject.prefix}.h"\n\n{kernels}{launcher}'


def _parts(subject: Subject[GpuPlan]) -> tuple[str, str, str, str]:
    """Gives the heading, the declarations, the kernels and the launcher."""
    plan = subject.ordered_plan
    text, bind, run, _ = cuda_source(plan)
    launches = {
        function: [
            launch._replace(name=subject.prefix + launch.name.removeprefix("tw"))
            for launch in entry
        ]
        for function, entry in (("pack", bind), ("run", run))
    }
    usage = _USAGE.format(
        architecture=plan.target.architecture,
        prefix=subject.prefix,
        calls=interface.calls(subject, ["stream"]),
    ) + table_text(subject, f"{subject.prefix}_pack", f"{subject.prefix}_run")
    for launch in launches["pack"] + launches["run"]:
        usage += (
            f"  {launch.name}<<<{launch.blocks}, {launch.threads}, "
            f"{launch.shared_bytes}>>>({_pointers(launch)})\n"
        )
    signatures = {
        name: interface.signature(subject, name, "int", ["void *stream"]) for name in launches
    }
    header = interface.header(
        subject, plan.memory.packed_bytes, plan.scratch_bytes, list(signatures.values())
    )
    most = max(len(launch.arguments) for own in launches.values() for launch in own)
    launcher = _START.replace("MOST_ARGUMENTS", str(most)) + "".join(
        _function(
            signatures[name],
            interface.table(subject, name, "(char *)packed", "(char *)scratch"),
            own,
        )
        for name, own in launches.items()
    )
    kernels = re.sub(r"\btw(_(bind|run)_\d+)\b", lambda found: subject.prefix + found[1], text)
    return subject.heading("//", usage), header, _QUIET + kernels, launcher


def _pointers(launch: Launch) -> str:
    return ", ".join(
        f"table[{slot}] + {offset_bytes}" if offset_bytes else f"table[{slot}]"
        for slot, offset_bytes in launch.arguments
    )


def _function(signature: str, table: str, launches: Sequence[Launch]) -> str:
    """Writes a host function that starts the launches in order, and stops at the first error."""
    lines = [f"\n{signature} {{", f"  [[maybe_unused]] {table}"]
    for number, launch in enumerate(launches):
        sizes = f"{launch.blocks}, {launch.threads}, {launch.shared_bytes}"
        lines += [
            f"  char *pointers{number}[] = {{{_pointers(launch)}}};",
            f"  if (int status = start((const void *){launch.name}, {sizes}, pointers{number}, "
            f"{len(launch.arguments)}, stream)) return status;",
        ]
    return "\n".join([*lines, "  return cudaSuccess;", "}\n"])
