"""Runs NEON kernels under QEMU. A few lines of assembly stand in for a C library."""

import platform
import random
import subprocess

import numpy as np
import pytest

from codegen.binary import llvm_text
from measure.reference.evaluate import evaluate
from measure.reference.expectation import Expectation
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.workload import Workload
from tests.building import program, require_program
from tests.codegen.test_any_schedule import LAYERS
from tests.random_programs import schedule_from_space, wild_schedule
from tilewright_runtime.cpu.machine_code import compile_object
from tuner.spaces import space_for

_START = """
    .macro transfer call, file      // all of the memory, by Linux's read (63) or write (64)
    mov x8, \\call
    mov x0, \\file
    ldr x1, =memory
    ldr x2, ={size}
    svc 0
    .endm
    .macro enter function
    ldr x0, =table
    ldr x1, =in_turn
    bl \\function
    .endm

    .global _start
_start:
    transfer 63, 0
    enter tw_bind
    enter tw_run
    transfer 64, 1
    mov x8, 93                      // exit
    mov x0, 0
    svc 0

in_turn:                            // body(table, 0, 0, count)
    mov x4, x0
    mov x0, x1
    mov x3, x2
    mov x1, 0
    mov x2, 0
    br x4

    .data
table: .quad {pointers}
    .bss
    .balign 64
memory: .skip {size}
"""

WORKLOADS = [
    *LAYERS,
    program(
        "top[i] = max[j](X[i,j])",
        "E[i,j] = exp(X[i,j] - top[i])",
        "Y[i,j] = log(E[i,j] / sum[k](E[i,k]))",
        X=[7, 37],
    ),
]


def run_emulated(plan, inputs, folder):
    linker, emulator = require_program("aarch64-linux-gnu-ld"), require_program("qemu-aarch64")
    tensors = plan.graph.inputs + plan.graph.outputs
    sizes = [
        *(tensor.size_bytes for tensor in tensors),
        plan.memory.packed_bytes,
        plan.scratch_bytes,
    ]
    starts = np.cumsum([0, *(size + -size % 64 for size in sizes)])
    start = _START.format(
        size=starts[-1], pointers=", ".join(f"memory + {at}" for at in starts[:-1])
    )
    subprocess.run(
        [require_program("aarch64-linux-gnu-as"), "-o", "start.o"],
        input=start.encode(),
        cwd=folder,
        check=True,
    )
    (folder / "kernel.o").write_bytes(compile_object(llvm_text(plan), "aarch64"))
    subprocess.run([linker, "start.o", "kernel.o", "-o", "kernel"], cwd=folder, check=True)
    memory = np.full(starts[-1], 0xFF, np.uint8)
    for array, at in zip(inputs.values(), starts, strict=False):
        memory[at : at + array.nbytes] = array.ravel().view(np.uint8)
    memory.tofile(folder / "before")
    with (folder / "before").open("rb") as before, (folder / "after").open("wb") as after:
        subprocess.run([emulator, "./kernel"], cwd=folder, stdin=before, stdout=after, check=True)
    after = np.fromfile(folder / "after", np.uint8)
    return [
        after[at : at + output.size_bytes].view(output.dtype).reshape(output.shape)
        for output, at in zip(plan.graph.outputs, starts[len(inputs) :], strict=False)
    ]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm every other test runs NEON code")
@pytest.mark.parametrize("seed", range(len(WORKLOADS)))
def test_neon_kernel_equals_the_reference(seed, tmp_path):
    code = Workload.parse(WORKLOADS[seed]).program
    values = np.random.default_rng(seed)
    inputs = {t.name: values.standard_normal(t.shape).astype(t.dtype) for t in code.inputs}
    reference = evaluate(code, inputs)
    space, rng = space_for(code, PRESETS["cpu:neon"]), random.Random(seed)
    for schedule in (space.seeds()[0], schedule_from_space(space, rng), wild_schedule(space, rng)):
        found = run_emulated(space.plan(schedule), inputs, tmp_path)
        for tensor, output in zip(code.outputs, found, strict=True):
            assert Expectation(tensor, reference[tensor.name]).mismatch(output) is None
