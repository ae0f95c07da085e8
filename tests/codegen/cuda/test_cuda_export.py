"""The `cuda` export under the compilers that its users have: nvcc and NVRTC, with their default flags."""

import re
import sys
from pathlib import Path

import pytest

from codegen.exports import export, export_files
from codegen.exports.subject import Subject
from tensor_ir.schedule import INLINE
from tensor_ir.workload import Workload
from tests.building import matmul, program, require_program, stage
from tests.codegen.consumers import check_call
from tests.codegen.cuda.test_generated_code import STAGED, disassembly, planned, predicted
from tests.codegen.test_indexing import typed
from tuner.exporting import write_files

PRODUCT = matmul(32, 32, 64, outputs={"C": "float32"})  # so that it is one stage at any dtype


def on_tensor_cores(depth):
    """Gives a schedule with matrix loops, whose panels are fetched ahead."""
    return stage("s0", f"| r0:{depth} a0:16w a1:8w a0:1m a1:1m r0:1m", [(0, 1, 2), (1, 1, 2)])


def nvcc():
    """Gives the one in NVIDIA's wheel, or else the one on the path."""
    in_wheels = (path for root in sys.path for path in Path(root).glob("nvidia/*/bin/nvcc"))
    return next(in_wheels, None) or require_program("nvcc")


def check_built(source, plan):
    built = source.with_suffix(".o")
    check_call(nvcc(), "-std=c++17", f"-arch={plan.target.architecture}", "-c", source, "-o", built)
    symbols = check_call("nm", built)
    assert " T layer_pack\n" in symbols and " T layer_run\n" in symbols


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "schedule", "target", "instruction"),
    [
        ({"dtype": "float16"}, on_tensor_cores(16), "cuda:h100", "tw::mma_float16("),
        ({"numerics": {"tf32": True}}, on_tensor_cores(8), "cuda:h100", "tw::mma_float32("),
        ({}, STAGED, "cuda:h100", "fmaf("),
        ({"dtype": "int8", "outputs": {"C": "int32"}}, STAGED, "cuda:l4", "signed char"),
        ({"dtype": "float64", "outputs": ["C"]}, STAGED, "cuda:l4", "fma("),
    ],
    ids=["float16", "tf32", "float32", "int8", "float64"],
)
def test_nvcc_builds_the_kernels_and_the_launcher(more, schedule, target, instruction, tmp_path):
    work = Workload.parse(PRODUCT | more)
    plan = planned(work, schedule, target=target)
    text = export(Subject(work, plan, chosen_prefix="layer"), "cuda")
    assert instruction in text.partition('extern "C"')[2]
    (tmp_path / "layer.cu").write_text(text)
    check_built(tmp_path / "layer.cu", plan)


@pytest.mark.slow
def test_nvcc_builds_a_bfloat16_kernel_from_a_header_and_a_source(tmp_path):
    work = Workload.parse(PRODUCT | {"dtype": "bfloat16"})
    plan = planned(work, on_tensor_cores(16), target="cuda:a100")
    files = export_files(Subject(work, plan, chosen_prefix="layer"), "cuda")
    assert "tw::mma_bfloat16(" in files["layer.cu"]
    write_files(files, tmp_path)
    check_built(tmp_path / "layer.cu", plan)


INDEXING = {
    "program": [
        "R[i,j] = where(M[j] != 0, E[ids[i], j] * U[j], -inf)",
        "Best[i] = argmax[j](R[i,j])",
        "Sure[i] = relu(max[j](erf(R[i,j]) + sigmoid(R[i,j])))",
    ],
    "inputs": {
        "ids": typed("int64", 9),
        "E": [50, 24],
        "M": typed("bool", 24),
        "U": typed("uint8", 24),
    },
    "outputs": {"Best": "int64", "Sure": "bool", "R": "int16"},
}


def test_the_heading_names_the_functions_and_the_flag_that_the_export_has():
    plan = predicted(INDEXING)
    text = export(Subject(Workload.parse(INDEXING), plan, chosen_prefix="layer"), "cuda")
    heading, _, code = text.partition("#pragma")
    assert f"int32 at byte {plan.fault_offset} to 1" in heading
    named = set(re.findall(r"\b(?:tw|layer)_\w+", heading))
    assert {"layer_pack", "layer_run"} < named <= set(re.findall(r"(\w+)\(", code))


@pytest.mark.slow
def test_nvcc_builds_gathers_argmax_and_tensors_of_integers_and_booleans(tmp_path):
    plan = predicted(INDEXING)
    subject = Subject(Workload.parse(INDEXING), plan, chosen_prefix="layer")
    write_files(export_files(subject, "cuda"), tmp_path)
    check_built(tmp_path / "layer.cu", plan)


def test_a_product_that_a_maximum_also_takes_is_not_fused(tmp_path):
    """`x * s - max(x * s)` must be exactly 0 at the maximum, or a masked softmax gives NaN."""
    work = program(
        "S[i,j] = X[i,j] * 0.3", "M[i] = max[j](S[i,j])", "Y[i,j] = S[i,j] - M[i]", X=[32, 32]
    )
    stages = stage("s0", place=INLINE), stage("s1", "| r0:1 a0:1t"), stage("s2", "a0:1b a1:1t")
    code = disassembly(planned(work, *stages), tmp_path)
    assert "FMUL" in code and "FFMA" not in code
