"""Each export is built and run by its real consumer, and compared with the reference."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright as tw
from codegen.exports import FORMATS, export, formats_for, obstacle
from codegen.exports.subject import Subject
from db.results import Best
from measure.cases import draw_cases
from tensor_ir.canonical import describe
from tensor_ir.schedule import MemoryChoices, Pack
from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tensor_ir.workload import Workload
from tests.building import matmul, planned, program, require_module, require_program, stage
from tests.codegen.consumers import CONSUMERS, STRICT, check_call, in_c
from tests.codegen.test_algebra import CASES as ALGEBRA
from tests.codegen.test_algebra import list_with
from tests.codegen.test_any_schedule import LAYERS, RUNNABLE
from tests.processes import run
from tests.random_programs import random_workload, schedule_from_space, wild_schedule
from tuner.exporting import lookup_for
from tuner.spaces import space_for

ROOT = Path(__file__).parents[2]
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:9").split(":")))
CONV = {"op": "conv2d", "c": 7, "h": 19, "w": 19, "k": 24, "r": 3, "s": 3, "pad": 1}
PROGRAMS = {
    "product": matmul(67, 101, 53),
    "convolution": CONV | {"bias": True, "activation": "relu"},
    "softmax": {"op": "softmax", "m": 300, "n": 211},
    "stencils": {
        "program": [
            "H[y,x:198] = (I[y,x] + I[y,x+1] + I[y,x+2]) / 3",
            "B[y:148,x] = H[y,x] + 2 * H[y+1,x] + H[y+2,x]",
            "E[y:147,x:197] = sqrt((B[y,x+1] - B[y,x]) ** 2 + (B[y+1,x] - B[y,x]) ** 2)",
        ],
        "inputs": {"I": [150, 200]},
    },
}
HOSTILE = {
    "name": '*/ "; ??/ \\',
    "program": "größe[i] = int[i] + é[i]",
    "inputs": {"é": [5], "int": [5]},
}


def check(subject, call):
    program = subject.workload.program
    for case in draw_cases(program):
        outputs = call(
            *(case.inputs[subject.parameters[name].name] for name in subject.names("in"))
        )
        assert case.mismatch(outputs) is None, (
            subject.workload.to_json(),
            subject.plan.schedule.to_json(),
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PROGRAMS, "hostile"])
@pytest.mark.parametrize("format", CONSUMERS)
def test_a_lookup_runs_in_its_consumer(format, name, tmp_path):
    subject = lookup_for(format, Task.parse(PROGRAMS.get(name, HOSTILE)), None).subject()
    check(subject, CONSUMERS[format](subject, export(subject, format), tmp_path))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:TVM refused")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("format", ["tvm", "halide", "mlir"])
def test_any_schedule_of_the_space_runs_in_a_scheduling_language(format, seed, tmp_path):
    works = [
        *PROGRAMS.values(),
        *LAYERS,
        {"op": "attention", "heads": 2, "m": 24, "d": 8, "causal": True},
    ]
    task, rng = Task.parse(works[seed * 7 % len(works)]), random.Random(seed)
    space = space_for(task.workload.program, task.target)
    subject = Subject(task.workload, space.plan(schedule_from_space(space, rng)))
    check(subject, CONSUMERS[format](subject, export(subject, format), tmp_path))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:TVM refused")
@pytest.mark.parametrize("format", ["tvm", "halide", "mlir"])
def test_a_reduction_shorter_than_its_one_vector_keeps_its_panel_whole(format, tmp_path):
    dense = program("Y[i,j] = sum[k](X[i,k] * W[k,j])", constants=["W"], X=[5, 3], W=[3, 6])
    subject = Subject(dense, planned(dense, stage("s0", "a0:1 a1:1 | r0:1v", [Pack(1, 0)])))
    check(subject, CONSUMERS[format](subject, export(subject, format), tmp_path))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:TVM refused")
@pytest.mark.parametrize("change", [{"c": 8}, {"k": 3}], ids=["winograd", "flatten_pixels"])
@pytest.mark.parametrize("format", CONSUMERS)
def test_a_searched_rewrite_runs_in_every_consumer(format, change, tmp_path):
    task = Task.parse(CONV | change)
    space = space_for(task.workload.program, task.target)
    part = space.parts[space.rewrite_choices[1]]
    subject = Subject(task.workload, part.plan(part.seeds()[0]))
    check(subject, CONSUMERS[format](subject, export(subject, format), tmp_path))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:TVM refused")
@pytest.mark.parametrize(
    ("number", "format"), [*((n, "c") for n in range(4)), *((4, format) for format in CONSUMERS)]
)
def test_a_rewrite_by_algebra_is_exported(number, format, tmp_path):
    rewrite, code = ALGEBRA[number]
    task = Task.parse(Workload.from_definition(rewrite, describe(code)))
    part = space_for(code, task.target).parts[list_with(code, rewrite)]
    subject = Subject(task.workload, part.plan(part.seeds()[0]))
    check(subject, CONSUMERS[format](subject, export(subject, format), tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2 * SEEDS.start, 2 * SEEDS.stop))
def test_any_schedule_of_any_program_is_right_in_c(seed, tmp_path):
    rng = random.Random(seed)
    workload = random_workload(seed) if seed % 3 else Workload.parse(rng.choice(LAYERS))
    space = space_for(workload.program, rng.choice(RUNNABLE).with_threads(2))
    subject = Subject(
        workload, space.plan(rng.choice([wild_schedule, schedule_from_space])(space, rng))
    )
    compiler, flags = (
        rng.choice(["gcc", "clang"]),
        rng.choice([["-fopenmp"], ["-std=c11"], ["-DTW_PORTABLE"]]),
    )
    flags = (
        [] if (compiler, flags) == ("clang", ["-fopenmp"]) else flags
    )  # two runtimes in one process clash
    check(subject, in_c(subject, export(subject, "c"), tmp_path, compiler, flags))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "work", "target"),
    [
        ("gcc", PROGRAMS["convolution"], "cpu"),
        ("clang", PROGRAMS["softmax"] | {"dtype": "float16"}, "cpu"),
        ("clang", matmul(9, 33, 20, dtype="int8"), "cpu"),
        ("gcc", matmul(9, 33, 20, dtype="uint8", outputs={"C": "int64"}), "cpu"),
        ("gcc", matmul(9, 33, 3, dtype="bool"), "cpu"),
        (
            "gcc",
            {
                "program": "S[t] = pad(S[t-1], 0) + log(X[t])",
                "inputs": {"X": [99]},
                "dtype": "bfloat16",
            },
            "cpu:neon",
        ),
    ],
)
def test_the_main_of_a_c_export_checks_it(compiler, work, target, tmp_path):
    def outcome(text):
        (source := tmp_path / "kernel.c").write_text(text)
        check_call(
            require_program(compiler),
            *STRICT,
            "-fopenmp",
            "-DTW_MAIN",
            source,
            "-lm",
            "-o",
            tmp_path / "main",
        )
        return subprocess.run([tmp_path / "main"], capture_output=True, text=True)

    text = tw.lookup(work, target=target).export("c", prefix="own")
    assert "values are right" in outcome(text).stdout
    idle = outcome(text.replace("    own_run(", "    if (0) own_run(", 1))
    assert idle.returncode == 1 and idle.stdout.startswith("WRONG")


@pytest.mark.slow
def test_a_batch_becomes_one_library_that_is_safe_inside_a_parallel_region(tmp_path):
    (table := tmp_path / "layers.csv").write_text(
        "name,op,m,n,k,count\nlayer,matmul,200,300,64,2\nlayer,matmul,8,8,8,1"
    )
    assert (
        run(
            "batch", table, "--dry-run", "--format", "c", "--output", tmp_path / "library"
        ).returncode
        == 0
    )
    kernels = json.loads((tmp_path / "library/manifest.json").read_text())["kernels"]
    assert [kernel["count"] for kernel in kernels] == [2, 1] and kernels[0]["prefix"] == "tw_layer"
    (tmp_path / "main.c").write_text("""
        #include <stdlib.h>
        #include "library/kernels.h"
        static float a[4][200 * 64], b[64 * 300], c[4][200 * 300];
        int main(void) {
          int wrong = 0;
          for (int n = 0; n < 64 * 300; n++) b[n] = 1;
          #pragma omp parallel for num_threads(4) reduction(+ : wrong)
          for (int t = 0; t < 4; t++) {
            for (int n = 0; n < 200 * 64; n++) a[t][n] = t;
            tw_layer_run(a[t], b, c[t], 0, malloc(TW_LAYER_SCRATCH_BYTES));
            for (int n = 0; n < 200 * 300; n++) wrong += c[t][n] != 64 * t;
          }
          return wrong != 0;
        }""")
    sources = [tmp_path / "main.c", *(tmp_path / "library").glob("*.c")]
    check_call(require_program("gcc"), *STRICT, "-fopenmp", *sources, "-o", tmp_path / "main")
    assert len(sources) == 3 and check_call(tmp_path / "main") == ""


@pytest.mark.slow
def test_exports_are_the_same_bytes_in_every_process_and_need_no_hardware():
    script = (
        "import hashlib, tilewright as tw\n"
        "for target, formats in "
        f"{[(t, formats_for(t.partition(':')[0])) for t in ('cpu:neon', 'cuda:l4')]}:\n"
        f"    kernel = tw.lookup({PROGRAMS['convolution']}, target=target)\n"
        "    for format in formats: print(hashlib.sha256(kernel.export(format).encode()).hexdigest())"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second and len(set(first.split())) == len(FORMATS) + 1


def test_a_lookup_with_a_format_gives_the_best_that_it_can_express(results):
    task = Task.parse({"op": "attention", "heads": 1, "m": 8, "n": 1024, "d": 8}, "cpu:avx2")
    plain, *_, online = (
        part.seeds()[0] for part in space_for(task.workload.program, task.target).parts.values()
    )
    results.register(task)
    results.publish(task, Best(online, 1e-3), None)
    assert lookup_for("tvm", task, results).match == "predicted"
    results.add_trials(task, [Trial(online, Status.OK, 1e-3), Trial(plain, Status.OK, 2e-3)])
    assert lookup_for("c", task, results).schedule == online
    answer = lookup_for("halide", task, results)
    assert (answer.schedule, answer.origin) == (
        plain,
        {"passed_over": "a stage reads its own earlier elements"},
    )
    text = " ".join(answer.export("halide").replace("#", "").split())
    assert (
        "2 ms, was measured with Tilewright's own code generator" in text
        and "Not expressed:" in text
    )
    assert obstacle("mlir", task.plan(online))


@pytest.mark.parametrize(
    ("work", "target", "format", "cause"),
    [
        (
            {"program": "S[t] = pad(S[t-1], 0) + X[t]", "inputs": {"X": [9]}},
            "cpu",
            "tvm",
            "its own earlier elements",
        ),
        (matmul(4, 4, 4, dtype="int8"), "cpu", "mlir", "it has int32 values"),
        (PROGRAMS["softmax"], "cuda:l4", "triton", "no product of two matrices"),
        (matmul(4, 4, 4), "cuda:l4", "c", "such as cpu:avx2; for this one use json, cuda, triton"),
    ],
)
def test_a_refusal_gives_its_reason(work, target, format, cause):
    with pytest.raises(tw.InputError, match=cause):
        tw.lookup(work, target=target, format=format).export(format)


@pytest.mark.parametrize("target", ["cuda:h100", "cuda:l4"])
def test_triton_hints_are_legal(target):
    kernel, configs = tw.lookup(matmul(4096, 4096, 4096, dtype="float16"), target=target), []
    text = kernel.export("triton")
    for line in (line.strip(" ,") for line in text.splitlines() if "triton.Config(" in line):
        sizes, _, options = line.removeprefix("triton.Config(").partition("}, ")
        configs.append(
            json.loads(sizes + "}")
            | {o.split("=")[0]: int(o.split("=")[1]) for o in options[:-1].split(", ")}
        )
    assert "HINTS" in text and 3 <= len(configs) <= 5
    for c in configs:
        assert all(c[key].bit_count() == 1 for key in c if key != "num_stages")
        assert (
            2 * c["num_stages"] * c["BLOCK_K"] * (c["BLOCK_M"] + c["BLOCK_N"])
            <= kernel.target.shared_bytes
        )


@pytest.mark.slow
def test_the_published_schema_holds_every_schedule():
    import jsonschema

    schema = json.loads((ROOT / "docs/schedule-1.schema.json").read_text())
    validator = jsonschema.Draft202012Validator(schema)
    records = [tw.lookup(PROGRAMS["convolution"], target="cuda:h100").schedule.to_json()]
    for seed in range(20):
        space = space_for(random_workload(seed).program, RUNNABLE[0])
        records.append(wild_schedule(space, random.Random(seed)).to_json())
    assert all(map(validator.is_valid, records)) and not validator.is_valid(
        records[0] | {"version": 2}
    )
    assert set(schema["$defs"]["pack"]["properties"]) == set(Pack._fields)
    assert set(schema["$defs"]["stage"]["properties"]) >= set(MemoryChoices._fields)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "needs"),
    [
        ("c.sh", "tilewright"),
        ("numba.py", "numba"),
        ("tvm.py", "tvm"),
        ("halide.py", "halide"),
        ("mlir.py", "iree"),
    ],
)
def test_an_example(name, needs, monkeypatch):
    require_module(needs)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    command = ["sh" if name.endswith(".sh") else sys.executable, ROOT / "examples" / f"with_{name}"]
    assert subprocess.check_output(command, text=True).split()[-1] == (
        "53.0" if needs == "iree" else "54.0"
    )
