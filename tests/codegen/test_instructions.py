"""Each instruction for dot products, or its twin, under random schedules of programs that suit it."""

import platform
import random
from dataclasses import replace

import numpy as np
import pytest

from codegen.binary import llvm_text
from codegen.exports import export
from measure.numpy_form import run_in_numpy
from measure.reference.evaluate import evaluate
from measure.reference.expectation import Expectation
from search_space.cpu.rules import CpuRules
from search_space.space import ScheduleSpace
from tensor_ir.instructions.table import CPU_INSTRUCTIONS
from tensor_ir.rewrites import cpu_rewrite_choices
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tests.building import matmul, require_program
from tests.codegen.consumers import STRICT, check_call, in_c
from tests.codegen.test_arm import run_emulated
from tests.marks import slow_after
from tests.random_programs import schedule_from_space, wild_schedule
from tilewright_runtime.cpu.machine_code import compile_assembly
from tilewright_runtime.tensors import INTEGER_RANGES
from tuner.answer import Answer
from tuner.backends.cpu.sized_kernel import cpu_kernel
from tuner.spaces import space_for


def typed(*lines, outputs="int32", constants=(), **inputs):
    declared = {name: {"shape": shape, "dtype": dtype} for name, (dtype, *shape) in inputs.items()}
    described = {"program": lines, "inputs": declared, "constants": constants}
    return described | {"outputs": {"Y": outputs}}


def dense(m, n, k, **more):
    return {"op": "quantized_dense", "m": m, "n": n, "k": k, **more}


def conv(c, k, r, **more):
    return {"op": "quantized_conv2d", "c": c, "h": 7, "w": 10, "k": k, "r": r, "s": r, **more}


WHOLE_SUM = {"outputs": {"C": "int32"}}
INTEGER_PROGRAMS = [
    matmul(9, 21, 37, dtype="int8", **WHOLE_SUM),
    conv(8, 9, 3, pad=1, layout="nhwc"),
    dense(3, 19, 96, x_dtype="int8", w_dtype="int4", scales=32),
    matmul(7, 18, 40, dtype="uint8", trans_b=True, batch=2, **WHOLE_SUM),
    matmul(5, 17, 9, dtype="int16", **WHOLE_SUM),
    dense(11, 20, 30, w_dtype="uint8", zero_points=True, y_dtype="uint8", activation="relu"),
    dense(1, 35, 64, w_dtype="int4", scales=16, zero_points=True),
    dense(4, 10, 128, w_dtype="int8", scales=32, zero_points=True),
    dense(1, 20, 128, x_dtype="float32", w_dtype="int4", scales=32),
    dense(7, 9, 48, x_dtype="float32", w_dtype="int4", scales=8, zero_points=True),
    conv(3, 10, 7, stride=2, pad=3, zero_points=True),
    conv(12, 12, 3, groups=12, pad=1, layout="nhwc", x_dtype="int8"),
    conv(16, 6, 2, groups=2, dilation=2, pad=[1, 0], w_dtype="uint8", scales="tensor"),
    conv(16, 17, 3, pad=1, layout="nhwc", w_dtype="uint8", zero_points=True),
    conv(17, 16, 3) | {"op": "conv2d", "dtype": "int8", "outputs": {"Y": "int32"}},
    dense(2, 20, 64, x_dtype="int16", w_dtype="int4", scales=32),
    typed("Y[y,x:37] = (X[y,x] + 2 * X[y,x+1] + X[y,x+2]) / 4", X=("uint8", 5, 39), outputs="uint8"),
    typed("Y[y:6,x:40] = mean[r:3,s:3](clamp(X[y+r-1,x+s-1]))", X=("uint8", 6, 40), outputs="uint8"),
    typed(
        "H[y,x:33] = X[y,x] + 4 * X[y,x+1] + 6 * X[y,x+2] + 4 * X[y,x+3] + X[y,x+4]",
        "Y[y:3,x] = floor((H[y,x] + 4 * H[y+1,x] + 6 * H[y+2,x] + 4 * H[y+3,x] + H[y+4,x] + 128) / 256)",
        X=("uint8", 7, 37), outputs="uint8",
    ),
    typed(
        "G[y,x:35] = pad(X[y,x+1], 0) - pad(X[y,x-1], 7)",
        "Y[y,x] = where(G[y,x] > 9, abs(G[y,x]) * 3, max[r:2](pad(X[y+r,x], 0))) / 6",
        X=("int8", 4, 35), outputs="int16",
    ),
    typed("Y[i] = sum[k](A[i,k] * B[k])", A=("uint8", 3, 150), B=("int8", 150)),
    typed(
        "T[x,c] = X[x,c] - z[x]",
        "Y[x:12,f] = sum[r,c](pad(T[2*x-r,c], 0) * (3 - W[f,r,c]))",
        X=("uint8", 20, 6), z=("int8", 20), W=("int8", 9, 4, 6), constants=["W"],
    ),
    typed(
        "Y[i,j] = sum[k](cast(X[i,k] * 50, int8) * minimum(maximum(W[k,j], -64), 63))",
        X=("float32", 6, 44), W=("int8", 44, 17), constants=["W"],
    ),
    typed(
        "D[j,k:128] = (nibble(W[j,k//2], k%2) - 8) * S[j,k//32]",
        "Y[i,j] = sum[k](X[i,k] * D[j,k])",
        X=("float32", 2, 128), W=("uint8", 18, 64), S=("float16", 18, 4),
        constants=["W", "S"], outputs="float32",
    ),
]  # fmt: skip
BFLOAT16_PROGRAMS = [
    matmul(7, 19, 33, dtype="bfloat16"),
    {"op": "conv2d", "c": 5, "h": 6, "w": 9, "k": 9, "r": 3, "s": 3, "pad": 1, "dtype": "bfloat16"},
    typed(
        "Y[i,j] = sum[k](cast(X[i,k], bfloat16) * W[j,k])",
        X=("float32", 5, 48), W=("bfloat16", 20, 48), constants=["W"], outputs="float32",
    ),
]  # fmt: skip
PROGRAMS = [*BFLOAT16_PROGRAMS[:1], *INTEGER_PROGRAMS, *BFLOAT16_PROGRAMS[1:]]


class WithEveryInstruction(CpuRules):
    @classmethod
    def rewrite_choices(cls, graph, target):
        return cpu_rewrite_choices(graph, CPU_INSTRUCTIONS)


def extreme_inputs(program, seed):
    """Half of all integers lie at an end of their dtype, where an instruction would saturate."""
    rng, inputs = np.random.default_rng(seed), {}
    for tensor in program.inputs:
        values = rng.uniform(0.25, 1, tensor.shape) * rng.choice([-1, 1], tensor.shape)
        if ends := INTEGER_RANGES.get(tensor.dtype):
            values = rng.integers(*ends, tensor.shape, endpoint=True)
            values = np.where(
                rng.random(tensor.shape) < 0.5, rng.choice(ends, tensor.shape), values
            )
        inputs[tensor.name] = np.asarray(values).astype(tensor.array_dtype)
    return inputs


def check(program, inputs, found):
    """Integers of 32 bits must be exact, after wrapping around. The rest must be within rounding."""
    (tensor,), (output,) = program.outputs, found
    if tensor.dtype != "int32":
        assert Expectation(tensor, evaluate(program, inputs)[tensor.name]).mismatch(output) is None
        return
    wide = replace(program, outputs=(replace(tensor, dtype="int64"),))
    wide.__dict__["dtype"] = (
        "float64" if "float32" not in {t.dtype for t in program.inputs} else "float32"
    )
    np.testing.assert_array_equal(output, run_in_numpy(wide, inputs)[0].astype(np.int32))


def schedules_of(part, rng, count):
    yield part.seeds()[0]
    for _ in range(count):
        yield schedule_from_space(part, rng)
        yield wild_schedule(part, rng)


def run_here(task, schedule, inputs):
    labels = task.workload.labels
    named = {labels.tensor(name): array for name, array in inputs.items()}
    return [
        cpu_kernel(Answer(task, schedule, "given"))(*(named[t.name] for t in task.workload.inputs))
    ]


@pytest.mark.parametrize("seed", slow_after(2, range(len(PROGRAMS))))
def test_every_instruction_gives_the_exact_result_on_this_machine(seed):
    task = Task.parse(PROGRAMS[seed % len(PROGRAMS)], host_target().with_threads(2))
    program, rng = task.workload.program, random.Random(seed)
    space, inputs = (
        ScheduleSpace(program, task.target, WithEveryInstruction),
        extreme_inputs(program, seed),
    )
    rewritten = [part for part in space.parts.values() if part.graph.is_for_cpus]
    assert rewritten
    for part in rewritten:
        for schedule in schedules_of(part, rng, count=1):
            check(program, inputs, run_here(task, schedule, inputs))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm the test above runs them")
@pytest.mark.parametrize("seed", slow_after(2, [0, 1, 2, 3, 4, 8, 11, 18]))
def test_arms_instructions_give_the_exact_result_under_qemu(seed, tmp_path):
    program, rng = Workload.parse(PROGRAMS[seed % len(PROGRAMS)]).program, random.Random(seed)
    space, inputs = space_for(program, PRESETS["cpu:i8mm"]), extreme_inputs(program, seed)
    for part in (part for part in space.parts.values() if part.graph.is_for_cpus):
        for schedule in schedules_of(part, rng, count=1):
            check(program, inputs, run_emulated(part.plan(schedule), inputs, tmp_path))


def first_choice(work, target, instruction):
    task = Task.parse(work, target, threads=1)
    parts = space_for(task.workload.program, task.target).parts
    (part,) = (part for rewrites, part in parts.items() if instruction in rewrites)
    return Answer(task, part.seeds()[0], "given")


BYTES, NIBBLES = dense(24, 64, 64), dense(1, 64, 256, x_dtype="int8", w_dtype="int4", scales=32)
BFLOAT16 = {"op": "dense", "m": 24, "n": 64, "k": 64, "dtype": "bfloat16"}
NATIVE = [
    ("cpu:avx2", "vpmaddwd", BYTES),
    ("cpu:avx2", "vpmaddubsw", NIBBLES),
    ("cpu:avx512", "vpmaddwd", BYTES),
    ("cpu:avx512", "vpmaddubsw", NIBBLES),
    ("cpu:avxvnni", "vpdpbusd", BYTES),
    ("cpu:avx512vnni", "vpdpbusd", BYTES),
    ("cpu:avx512vnni", "vpdpbusd", NIBBLES),
    ("cpu:avx512bf16", "vdpbf16ps", BFLOAT16),
    ("cpu:dotprod", "sdot", BYTES),
    ("cpu:i8mm", "smmla", BYTES),
    ("cpu:i8mm", "bfdot", BFLOAT16),
]


@pytest.mark.parametrize(("target", "instruction", "work"), NATIVE)
def test_a_target_that_has_an_instruction_gets_it_in_its_assembly(target, instruction, work):
    plan = first_choice(work, target, instruction).plan
    assembly = compile_assembly(llvm_text(plan), plan.target.architecture)
    assert f"\t{instruction}\t" in assembly
    assert ("%zmm" in assembly) == ("512" in target)


@pytest.mark.parametrize("case", slow_after(1, NATIVE))
def test_the_c_export_builds_natively_and_is_right_in_its_portable_form(case, tmp_path):
    target, instruction, work = case
    answer = first_choice(work, target, instruction)
    subject, program = answer.subject(), answer.task.workload.program
    text, inputs = export(subject, "c"), extreme_inputs(program, 0)
    call = in_c(subject, text, tmp_path, flags=["-DTW_PORTABLE"])
    check(program, inputs, call(*(inputs[subject.parameters[n].name] for n in subject.names("in"))))
    if answer.task.target.architecture == platform.machine() == "x86_64":
        for compiler in map(require_program, ("gcc", "clang")):
            check_call(compiler, *STRICT, "-S", tmp_path / "kernel.c", "-o", tmp_path / "kernel.s")
            assert instruction in (tmp_path / "kernel.s").read_text()


def test_an_instruction_that_saturates_is_offered_only_where_it_cannot():
    def offered(weight):
        work = typed(f"Y[i,j] = sum[k](X[i,k] * {weight})", X=("uint8", 8, 32), W=("int8", 32, 8))
        choices = space_for(Workload.parse(work).program, PRESETS["cpu:avx2"]).rewrite_choices
        return any("vpmaddubsw" in choice for choice in choices)

    assert offered("minimum(maximum(W[k,j], -64), 64)")
    assert not offered("minimum(maximum(W[k,j], -65), 64)")
    assert not offered("W[k,j]")


def test_bfloat16_instructions_flush_subnormals_so_numerics_can_forbid_them():
    def choices(rewrites):
        program = Workload.parse(BFLOAT16 | {"numerics": {"rewrites": rewrites}}).program
        return space_for(program, PRESETS["cpu:avx512bf16"]).rewrite_choices

    assert choices(True) == [(), ("vdpbf16ps",)]
    assert choices(False) == [()]


@pytest.mark.parametrize("x_dtype", ["float32", "int8"])
def test_4_bit_weights_stay_packed_under_every_choice(x_dtype):
    task = Task.parse(dense(1, 256, 512, x_dtype=x_dtype, w_dtype="int4", scales=32), "cpu:avx2")
    space, given = space_for(task.workload.program, task.target), 256 * (512 // 2 + 4 * 512 // 32)
    assert all(space.plan(seed).memory.packed_bytes < 1.05 * given for seed in space.seeds())
