"""What can be shown about GPU kernels with no GPU: their structure, their machine code, their results."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright as tw
from benchmarks.cases import select_cases
from codegen.cuda.compiler import build_gpu, cuda_source
from measure.cases import WrongAnswerError
from tensor_ir.schedule import LoopKind, Schedule
from tensor_ir.task import Task
from tests.building import at, matmul, program, stage
from tests.codegen.cuda.shrinking import shrunk
from tests.gpu.emulation import EmulatorFault, check_emulated, gpu_cases
from tuner.lookup import lookup
from tuner.spaces import space_for

STAGED = stage(
    "s0", "a0:32b a1:32b | r0:8 r0:1 a0:4t a1:4t a0:1u a1:1u", [(0, 3, 1, "a0", 4), (1, 3)]
)


def planned(work, *stages, rewrites=(), target="cuda:h100"):
    return Task.parse(work, target).plan(Schedule(rewrites, stages, 1))


def predicted(work):
    return lookup(Task.parse(work, "cuda:h100"), None).plan


def kernels(plan):
    text = cuda_source(plan).text
    return text[text.index('extern "C"') :]


def disassembly(plan, tmp_path):
    (tool,) = (path for root in sys.path for path in Path(root).glob("nvidia/*/bin/nvdisasm"))
    (cubin := tmp_path / "kernel.cubin").write_bytes(build_gpu(plan).code)
    return subprocess.run([tool, cubin], capture_output=True, text=True, check=True).stdout


def check(work, plan, edit=str):
    check_emulated(plan, gpu_cases(Task.parse(work).workload.program, plan.target), edit)


@pytest.mark.slow
@pytest.mark.parametrize("case", select_cases([]), ids=lambda case: case.name)
def test_the_suite_is_predicted_for_an_h100_without_spills_and_is_right_at_a_smaller_size(case):
    plan = predicted(case.workload)
    assert [usage.spilled_bytes for usage in build_gpu(plan).usage.values()] == [0] * len(
        plan.geometries
    )
    smaller = shrunk(case)
    check(smaller, Task.parse(smaller, "cuda:h100").plan(plan.schedule))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "wanted", "unwanted"),
    [
        ({}, [r"LDG\S*\.128", r"LDS\S*\.128", "FFMA"], "HMMA"),
        ({"dtype": "float16"}, [r"HMMA\.16816\.F32 ", "LDSM", r"LDGSTS\S*\.128"], "FFMA"),
        ({"dtype": "bfloat16"}, [r"HMMA\.16816\.F32\.BF16"], "FFMA"),
        ({"numerics": {"tf32": True}}, [r"HMMA\.1688\.F32\.TF32"], "FFMA"),
    ],
    ids=["float32", "float16", "bfloat16", "tf32"],
)
def test_the_machine_code_of_a_large_product(more, wanted, unwanted, tmp_path):
    code = disassembly(predicted(matmul(4096, 4096, 4096, **more)), tmp_path)
    assert [pattern for pattern in wanted if not re.search(pattern, code)] == []
    assert unwanted not in code


@pytest.mark.parametrize("number", [0, 1], ids=["before refilling", "before reading"])
def test_the_emulator_catches_a_missing_barrier(number):
    def without_barrier(text):
        parts = text.split("tw::barrier();")
        return "tw::barrier();".join(
            [*parts[:number], parts[number] + parts[number + 1], *parts[number + 2 :]]
        )

    plan = planned(work := matmul(32, 32, 32), STAGED)
    assert kernels(plan).count("tw::barrier();") == 2
    with pytest.raises(WrongAnswerError):
        check(work, plan, without_barrier)


@pytest.mark.parametrize("buffer", ["in1", "s0_pack1", "s0"])
def test_the_emulator_catches_an_access_out_of_bounds(buffer):
    plan = planned(work := matmul(32, 32, 32), STAGED)
    with pytest.raises(EmulatorFault, match="heap-buffer-overflow"):
        check(work, plan, lambda text: text.replace(f"({buffer} + (", f"({buffer} + (4 + "))


def test_the_emulator_catches_a_divergent_barrier_and_a_copy_not_waited_for():
    work = matmul(32, 32, 32)
    with pytest.raises(EmulatorFault, match="divergent"):
        check(
            work,
            planned(work, STAGED),
            lambda t: t.replace("tw::barrier", "if (threadIdx.x < 32) tw::barrier"),
        )
    ahead = planned(
        work, stage("s0", "| r0:8 r0:1 a0:4t a1:4t a0:1u a1:1u", [(0, 1, 3), (1, 1, 3)])
    )
    check(work, ahead)
    with pytest.raises(WrongAnswerError):
        check(
            work,
            ahead,
            lambda text: text.replace("tw::wait_for_copies<1>", "tw::wait_for_copies<2>"),
        )


def test_barriers_stand_only_where_threads_depend_on_each_other():
    def barriers(*arguments):
        return kernels(planned(*arguments)).count("tw::barrier();")

    rows = program("Y[i] = sum[j](X[i,j])", X=[8, 256])
    assert barriers(rows, stage("s0", "| r0:32 a0:1t r0:1t")) == 0  # one warp a row: shuffles only
    assert barriers(rows, stage("s0", "a0:1b | r0:1t")) == 1
    assert (
        barriers(matmul(32, 32, 32), stage("s0", "| r0:8 r0:1 a0:1t a1:1t", [(0, 1, 2), (1, 1, 2)]))
        == 1
    )
    own = program("S[t,i] = pad(S[t-1,i], 0) + X[t,i]", X=[9, 64])
    neighbours = program("S[t,i] = pad(S[t-1,i+1], 0) + X[t,i]", X=[9, 64])
    assert [barriers(work, stage("s0", "a0:1 a1:1t")) for work in (own, neighbours)] == [0, 1]


@pytest.mark.parametrize(
    "work",
    [
        {"op": "softmax", "m": 8192, "n": 4096},
        {"op": "layer_norm", "m": 8192, "n": 4096},
        {"op": "attention", "heads": 8, "m": 8192, "d": 64},
    ],
    ids=lambda work: work["op"],
)
def test_large_rows_are_predicted_as_one_kernel_with_no_scratch(work):
    plan = predicted(work)
    assert (len(plan.run), plan.scratch_bytes) == (1, 0)


def test_fused_attention_in_both_forms():
    task = Task.parse(
        {"op": "attention", "heads": 2, "m": 24, "n": 96, "d": 16, "causal": True}, "cuda:h100"
    )
    space = space_for(task.workload.program, task.target)
    fused = {s.rewrites[-1]: s for s in space.seeds() if len(space.plan(s).run) == 1}
    assert {"reciprocals", "online_softmax_64"} <= fused.keys()
    for name in ("reciprocals", "online_softmax_64"):
        check(task.workload, space.plan(fused[name]))


def test_few_results_of_a_long_sum_are_split_across_blocks():
    plan = predicted(matmul(64, 64, 2**16))
    assert plan.schedule.rewrites[-1].startswith("split_in_")
    assert plan.geometries[plan.run[0].name].blocks >= 64


def test_indices_are_wide_only_where_they_must_be():
    for size, kind in ((2**20, "int"), (2**32, "long long")):
        plan = planned(program("Y[i] = 2 * X[i]", X=[size]), stage("s0", "a0:1024b a0:4t a0:1u"))
        assert f"using index = {kind};" in kernels(plan)
        assert build_gpu(plan).code


def test_a_turing_gpu_gets_no_tensor_cores_and_its_kernels_compile():
    turing = tw.lookup(matmul(1, 1, 1), target="cuda:l4").target.to_json() | {"capability": 75}
    plan = lookup(Task.parse(matmul(512, 512, 512, dtype="float16"), turing), None).plan
    assert all(loop.kind is not LoopKind.MATRIX for s in plan.schedule.stages for loop in s.loops)
    assert build_gpu(plan).code


_MATRIX = "| r0:16 a0:16w a1:8w a0:1m a1:1m r0:1m"


@pytest.mark.parametrize(
    ("work", "stages", "message"),
    [
        (matmul(64, 64, 8), [stage("s0", "| r0:1 a0:1t a1:1t")], "need 4,096 threads in a block"),
        (
            matmul(512, 512, 8),
            [stage("s0", "| r0:1 a0:16t a1:16t a0:1u a1:1u")],
            "take 256 registers",
        ),
        (
            matmul(8, 8, 2**14),
            [stage("s0", "| r0:1 a0:1t a1:1t", [(0, 0)])],
            "bytes of shared memory",
        ),
        (matmul(8, 8, 8), [stage("s0", "a0:1p | r0:1 a1:1t")], "a GPU has no parallel loops"),
        (
            matmul(8, 8, 8),
            [stage("s0", "r0:1b | a0:1t a1:1t")],
            "r0 is reduced, so it cannot be block",
        ),
        (matmul(8, 8, 8), [stage("s0", "r0:4 | r0:1 a0:1t a1:1t")], "use a split_in rewrite"),
        (matmul(8, 64, 8), [stage("s0", "| r0:1 a0:1w a1:1t")], "need 64 threads; a warp has 32"),
        (matmul(32, 16, 32), [stage("s0", _MATRIX, [(0, 1), (1, 1)])], "with numerics.tf32"),
        (
            matmul(8, 8, 8),
            [stage("s0", "| r0:1 a0:1t a1:1t", [(0, 0, 2)])],
            "directly inside a serial",
        ),
        (
            matmul(8, 8, 9),
            [stage("s0", "| r0:1 a0:1t a1:1t", [(0, 0, 1, "", 0, True)])],
            "use pad instead",
        ),
        (
            program("S[t] = pad(S[t-1], 0) + X[t]", X=[64]),
            [stage("s0", "a0:1t")],
            "breaks the dependence",
        ),
        (
            program("P[i] = exp(X[i])", "Y[i] = P[i] + P[63-i]", X=[64]),
            [stage("s0", "a0:1t", place=at("s1", 2)), stage("s1", "a0:32b a0:1t")],
            "a depth from 1 to 1, not 2",
        ),
    ],
)
def test_what_the_device_cannot_run_is_refused_before_compiling(work, stages, message):
    with pytest.raises(tw.ScheduleError, match=re.escape(message)):
        planned(work, *stages)


def test_a_gpu_schedule_is_refused_on_a_cpu_and_survives_json():
    schedule = Schedule((), (STAGED,), 1)
    assert Schedule.from_json(schedule.to_json()) == schedule
    assert schedule.to_json()["stages"][0]["packs"][1] == {"read": 1, "depth": 3}
    with pytest.raises(tw.ScheduleError, match="a CPU has no block loops"):
        tw.compile(matmul(32, 32, 32), schedule)
