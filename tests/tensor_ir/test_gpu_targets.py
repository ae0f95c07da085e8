"""GPU targets as a user with no GPU meets them."""

import json
import subprocess
import sys

import pytest

import tilewright as tw
from codegen.cuda.compiler import compile_cubin
from tensor_ir.targets.gpu import GPU_PRESETS
from tensor_ir.targets.kinds import resolve_target
from tensor_ir.task import Task
from tests.building import matmul

H100 = GPU_PRESETS["cuda:h100"]


def run(*words, db_path):
    environment = {"CUDA_VISIBLE_DEVICES": "", "TILEWRIGHT_DB": str(db_path)}
    command = [sys.executable, "-m", "tilewright", *words]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.mark.slow
def test_lookup_prints_cuda_that_compiles_with_its_launch_sizes(db_path):
    words = ["softmax", "m=512", "n=256", "--target", "cuda:h100"]
    done = run("lookup", *words, "--format", "cuda", db_path=db_path)
    assert done.stderr.startswith("predicted") and "//   tw_softmax_run_0<<<" in done.stdout
    assert "tw_softmax_run_0" in compile_cubin(done.stdout, "sm_90")[1]
    assert done.stdout == tw.lookup({"op": "softmax", "m": 512, "n": 256}, target=H100).export(
        "cuda"
    )
    explained = run("explain", *words, db_path=db_path).stdout
    assert "# kernel: " in explained and "occupancy" in explained


@pytest.mark.slow
def test_tuning_without_a_gpu_says_what_is_missing_and_what_to_do(db_path):
    done = run("tune", "matmul", "m=8", "n=8", "k=8", "--target", "cuda", db_path=db_path)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "no usable NVIDIA GPU" in done.stderr and "cuda:h100" in done.stderr
    assert not db_path.exists()


def test_without_cupy_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(
        tw.TargetError, match=r"CuPy is not installed; pip install 'tilewright\[cuda13\]'"
    ):
        resolve_target("cuda")


@pytest.mark.parametrize("target", GPU_PRESETS.values(), ids=GPU_PRESETS)
def test_a_preset_survives_json_and_bounds_its_schedules(target):
    assert resolve_target(json.dumps(target.to_json())) == target
    kernel = tw.lookup(matmul(2048, 2048, 2048, dtype="float16"), target=target.name)
    plan = Task(kernel.workload, target).plan(kernel.schedule)
    assert 0 < max(g.shared_bytes for g in plan.geometries.values()) <= target.shared_bytes


@pytest.mark.parametrize(
    ("target", "threads", "message"),
    [
        ("cuda:h10", None, "did you mean cuda:h100"),
        ("cuda:h100", 4, "threads is for CPU targets"),
        (H100.to_json() | {"capability": 52}, None, "capability must be from 75"),
        (H100.to_json() | {"kind": "tpu"}, None, "unknown target kind"),
    ],
)
def test_a_bad_target_is_named(target, threads, message):
    with pytest.raises(tw.TargetError, match=message):
        resolve_target(target, threads)


def test_formats_go_with_their_hardware_and_tf32_is_part_of_the_key():
    with pytest.raises(tw.InputError, match="the llvm format is for CPU targets"):
        tw.lookup(matmul(1, 1, 1), target=H100).export("llvm")
    with pytest.raises(
        tw.InputError, match="the cuda format is for NVIDIA GPU targets, such as cuda:a100"
    ):
        tw.lookup(matmul(1, 1, 1)).export("cuda")
    keys = {Task.parse(matmul(8, 8, 8, numerics={"tf32": on}), H100).key for on in (False, True)}
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "blocks"),
    [(256, 32, 0, 8), (256, 128, 0, 2), (256, 129, 0, 1), (32, 16, 0, 32), (128, 32, 100_000, 2)],
)
def test_occupancy(threads, registers, shared_bytes, blocks):
    assert H100.resident_blocks(threads, registers, shared_bytes) == blocks
