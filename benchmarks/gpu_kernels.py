"""Shows what the assembler makes of the kernels that are predicted for a GPU. It needs no GPU.

python -m benchmarks.gpu_kernels
python -m benchmarks.gpu_kernels attention softmax --target cuda:a100
"""

import argparse
from typing import cast

from benchmarks.disassembly import AssembledKernel, Code, disassemble
from benchmarks.gpu_contests import CONTESTS
from tensor_ir.plan.gpu.plan import GpuPlan
from tensor_ir.targets.gpu import GPU_PRESETS
from tensor_ir.task import Task
from tuner.lookup import lookup

_SHOWN_OPCODES = 8
_HEADER = "| workload | blocks x threads | registers | spilled bytes | shared bytes | inner loop |"


def row(name: str, kernel: AssembledKernel) -> str:
    launch, loop = kernel.launch, kernel.inner_loop
    cells = [
        name,
        f"{launch.blocks:,} x {launch.threads}",
        str(kernel.registers),
        str(kernel.spilled_bytes),
        f"{launch.shared_bytes:,}",
        _mix(loop) if loop.opcodes else f"no loop; {_mix(kernel.code)}",
    ]
    return f"| {' | '.join(cells)} |"


def _mix(code: Code) -> str:
    common = (f"{count} {name}" for name, count in code.mix.most_common(_SHOWN_OPCODES))
    return f"{len(code.opcodes)} instructions: {', '.join(common)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=[""], help="workloads whose names contain one")
    parser.add_argument("--target", default="cuda:h100", choices=GPU_PRESETS)
    options = parser.parse_args()
    chosen = [c for c in CONTESTS if any(text in c.name for text in options.only)]
    if not chosen:
        parser.error(f"the workloads are {', '.join(contest.name for contest in CONTESTS)}")
    print(_HEADER, "|---" * (_HEADER.count("|") - 1) + "|", sep="\n")
    for contest in chosen:
        plan = lookup(Task.parse(contest.work, options.target), None).plan
        for kernel in disassemble(cast(GpuPlan, plan)):
            print(row(contest.name, kernel), flush=True)


if __name__ == "__main__":
    main()
