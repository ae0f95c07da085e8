"""The structure of generated code, on every instruction set."""

import re

import pytest

from codegen.binary import llvm_text
from codegen.lowering.buffers import buffer_references
from codegen.lowering.formulas import Operands
from codegen.lowering.nests import lower
from codegen.lowering.next_panels import next_panel_prefetches
from codegen.pseudocode import format_module
from tensor_ir.index import Index
from tensor_ir.schedule import MemoryChoices, Schedule
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.task import Task
from tests.building import matmul, planned, program, stage
from tilewright_runtime.cpu.machine_code import compile_assembly
from tuner.spaces import space_for


def assembly(plan):
    return compile_assembly(llvm_text(plan), plan.target.architecture)


def innermost_loops(text):
    """The instructions of each basic block that jumps back to its own start."""
    return [
        body for _, body in re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\t\1$", text, re.M | re.S)
    ]


@pytest.mark.parametrize(
    ("preset", "lanes", "fma"),
    [
        ("cpu:avx2", 8, r"vfmadd\w+\s.*ymm"),
        ("cpu:avx512", 16, r"vfmadd\w+\s.*zmm"),
        ("cpu:neon", 4, r"fmla\s.*\.4s"),
    ],
)
def test_a_product_has_twelve_fmas_and_no_spill_in_its_inner_loop(preset, lanes, fma):
    loops = f"a1:64p a0:6 a1:{2 * lanes} | r0:1 a0:1u a1:{lanes}u a1:1v"
    plan = planned(matmul(96, 128, 200), stage("s0", loops, [(1, 1)]), target=PRESETS[preset])
    (loop,) = [loop for loop in innermost_loops(assembly(plan)) if re.search(fma, loop)]
    assert len(re.findall(fma, loop)) == 12
    assert not re.search(r"\(%rsp\)|\[sp", loop)


@pytest.mark.parametrize("preset", PRESETS)
def test_math_functions_call_no_library(preset):
    workload = program("Y[i] = exp(X[i]) + log(X[i]) * erf(X[i]) - tanh(X[i]) ** 2.3", X=[999])
    space = space_for(workload.program, PRESETS[preset].with_threads(1))
    called = re.findall(r"^\s+(?:callq?|bl)\s+(\S+)", assembly(space.plan(space.seeds()[0])), re.M)
    assert all("tasks" in name or "tw0." in name for name in called)


def test_only_a_tiles_outermost_points_test_for_padding():
    workload = program("Y[i:64,c] = pad(X[i-1,c], 0) * pad(X[i+1,c], 0)", X=[64, 16])
    schedule = Schedule((), (stage("s0", "a0:8 a0:1u a1:1v"),), 1)
    plan = Task(workload, PRESETS["cpu:avx512"]).plan(schedule)
    loads = [line for line in format_module(lower(plan)).splitlines() if "= in0[" in line]
    assert (len(loads), sum(" where " in line for line in loads)) == (10, 2)


@pytest.mark.parametrize(
    ("loops", "narrow", "next_panel"),
    [
        ("a1:32p a0:8 | r0:1", False, {32 * 512 + 16 * n for n in range(1024)}),
        (
            "a1:32p r0:128 a0:8 | r0:1",
            True,
            {v + 16 * n for v in (2048, 10240) for n in range(128)},
        ),
        ("a0:8p a1:32 | r0:1", False, set()),
    ],
    ids=["whole", "in two streams", "not reused"],
)
def test_the_tiles_that_reuse_a_panel_prefetch_the_next(loops, narrow, next_panel):
    work = program("Y[i,j] = sum[k](X[i,k] * W[k,j])", constants=["W"], X=[64, 512], W=[512, 256])
    memory = MemoryChoices(narrow_panels=narrow)
    own = stage("s0", f"{loops} a0:1u a1:16u a1:1v", [(1, 0)], memory=memory)
    plan = planned(work, own, target=PRESETS["cpu:avx512"])
    (nest,) = plan.run
    operands = Operands(plan, nest, buffer_references(plan, plan.buffers))
    *outer, rows, steps = nest.space.walking
    first = {loop.counter: Index() for loop in outer}
    lines = {
        place.substitute(first | {rows.counter: Index((), i), steps.counter: Index((), k)}).offset
        // 16
        * 16
        for _, place in next_panel_prefetches(plan, nest, operands)
        for i in range(rows.trips)
        for k in range(steps.trips)
    }
    assert lines == next_panel
    assert ("prefetcht1" in assembly(plan)) == bool(next_panel)


def test_only_the_register_tile_is_repeated_for_edges():
    plan = planned(
        matmul(13, 21, 9), stage("s0", "a0:4 a1:8 | r0:1 a0:1u a1:1v"), target=PRESETS["cpu:avx512"]
    )
    text = format_module(lower(plan))
    assert text.count("in range(9)") == 4  # whole or partial, along each of two axes
    assert text.count("in range(4)") == text.count("in range(3)") == 1
    assert "where [1, 1, 1, 1, 1, 0, 0, 0]" in text


def test_a_transposed_store_shuffles_and_does_not_scatter():
    workload = program("T[i,j] = A[j,i]", A=[64, 64])
    text = llvm_text(
        planned(workload, stage("s0", "a0:8 a1:8 a1:1u a0:1v"), target=PRESETS["cpu:avx2"])
    )
    assert "scatter" not in text and "gather" not in text
    assert text.count("shufflevector") == 24


def test_pseudocode_of_a_small_kernel():
    plan = planned(program("Y[i] = 2 * X[i]", X=[8]), stage("s0", "a0:4 a0:1v"))
    assert format_module(lower(plan)).splitlines() == [
        "run:",
        "  for v0 in range(2):",
        "    v1: int64 = mul(v0, 4)",
        "    v2: float32x4 = in0[v1]",
        "    v3: float32x4 = mul(2.0, v2)",
        "    s0[v1] = v3",
    ]


def test_addresses_past_two_to_the_31_use_64_bits():
    workload = program("Y[i:4,j:8] = X[i * 1000000000 + j] + X[j * 400000000]", X=[3_000_000_008])
    text = llvm_text(planned(workload, stage("s0", "a0:1 a1:1v"), target=PRESETS["cpu:avx2"]))
    assert re.search(r"mul i64 %\w+, 1000000000", text)
    assert "i64 2800000000" in text
