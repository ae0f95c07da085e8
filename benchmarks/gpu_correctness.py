"""The steps of the GPU check that ask whether kernels are right.

`check_schedules` needs neither a database nor the cost model, so it tells something even on a machine
where those do not load. That is why the other steps import Tilewright's API only when they run.
"""

import importlib
import json
import math
import random
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import tilewright as tw
from benchmarks.steps import SkippedError
from codegen.cuda.compiler import import_nvrtc
from measure.cases import WrongAnswerError
from measure.gpu.building import GpuBuildService
from measure.gpu.running import GpuRunService
from search_space.gpu.rules import GpuRules
from search_space.space import ScheduleSpace
from tensor_ir.schedule import LoopKind, Schedule
from tensor_ir.targets.host_gpu import host_gpu
from tensor_ir.workload import Workload
from tilewright_runtime.gpu.device import import_cupy

Work = dict[str, Any]

_PRODUCT: Work = {"op": "matmul", "m": 200, "n": 136, "k": 168}  # sizes with edges on every axis
_HALF_PRODUCT = _PRODUCT | {"dtype": "float16"}
_ATTENTION: Work = {"op": "attention", "heads": 2, "m": 72, "n": 192, "d": 40, "causal": True}
_UNROUNDED: Work = {"dtype": "float16", "outputs": {"C": "float32"}}
_CONVOLUTION: Work = {"op": "conv2d", "c": 16, "h": 19, "w": 18, "k": 24, "r": 3, "s": 3, "pad": 1}

# Each group adds a part of the hardware that the emulator cannot vouch for.
CHECKED: dict[str, list[Work]] = {
    "loads and stores": [
        {"program": "Y[i] = 2 * X[i] + 1", "inputs": {"X": [10007]}},
        {"op": "transpose", "shape": [68, 100]},
    ],
    "shared memory and cp.async": [_PRODUCT, _CONVOLUTION],
    "float16 tensor cores": [_HALF_PRODUCT, _HALF_PRODUCT | {"trans_a": True, "trans_b": True}],
    "narrow convolutions": [_CONVOLUTION | {"dtype": dtype} for dtype in ("float16", "int8")],
    "shuffles and functions": [{"op": "layer_norm", "m": 11, "n": 520}, _ATTENTION],
    "bfloat16 and TF32 tensor cores": [
        _PRODUCT | {"dtype": "bfloat16"},
        _PRODUCT | {"numerics": {"tf32": True}},
    ],
    "attention on tensor cores": [
        _ATTENTION | {"dtype": "float16"},
        _ATTENTION | {"dtype": "bfloat16", "n": 211},
        _ATTENTION | {"numerics": {"tf32": True}},
    ],
    "long sums on tensor cores": [
        {"op": "matmul", "m": 64, "n": 64, "k": 28672} | _UNROUNDED,
        {"program": "C[i,j] = sum[k](X[i,k] * X[j,k])", "inputs": {"X": [64, 8192]}} | _UNROUNDED,
    ],
    "ranges, updates and 4-bit weights": [
        _HALF_PRODUCT | {"m": "1..200"},
        _ATTENTION
        | {"m": "t", "n": "p + t", "capacity": 192, "dims": {"t": "1..72", "p": "0..191"}},
        {
            "program": "Y[i] = C[i] + X[i]",
            "inputs": {"C": [999], "X": [999]},
            "updates": {"Y": "C"},
        },
        {"op": "quantized_dense", "m": 2, "n": 72, "k": 256, "w_dtype": "int4", "scales": 32},
    ],
    "other dtypes, and a recurrence": [
        _PRODUCT | {"dtype": "int8", "outputs": {"C": "int32"}},
        {"op": "softmax", "m": 33, "n": 211, "dtype": "float64"},
        {"program": "S[t,i] = 0.5 * pad(S[t-1,i+1], 0) + X[t,i]", "inputs": {"X": [9, 64]}},
    ],
}
_SANITIZED = [_PRODUCT, _HALF_PRODUCT, _ATTENTION]
_SUBTRACTION: Work = {
    "program": ["total[j] = sum[k](W[k,j])", "Y[i,j] = X[i,j] - total[j]"],
    "inputs": {"X": [8, 8], "W": [5, 8]},
    "constants": ["W"],
}


def describe_device() -> str:
    target, (_, major, minor) = host_gpu(), import_nvrtc().nvrtcVersion()
    print(json.dumps(target.to_json()))
    return f"{target}, {target.architecture}; NVRTC {major}.{minor}"


def check_schedules(works: list[Work], count: int) -> str:
    """Checks up to `count` of the rules' own schedules for each workload, as the tuner would."""
    target, builder, runner = host_gpu(), GpuBuildService(), GpuRunService()
    problems, checked = [], 0
    for work in works:
        program = Workload.parse(work).program
        seeds = ScheduleSpace(program, target, GpuRules).seeds()
        seeds = [seed for seed in seeds if _uses_tensor_cores(seed)] or seeds
        runner.prepare(program)
        others = random.Random(0).sample(seeds[1:], min(count, len(seeds)) - 1)
        for schedule in (seeds[0], *others):
            # The schedule is logged first, since a fault or a hang ends the process.
            print(json.dumps({"workload": work, "schedule": schedule.to_json()}))
            binary: Any = builder.build(program, schedule, target, set()).binary
            checked += 1
            try:
                print(f"right, in {runner.trial(binary, math.inf):.3g} s")
            except WrongAnswerError as error:
                print(f"WRONG: {error}")
                problems.append(str(error))
    if problems:
        raise WrongAnswerError(f"{len(problems)} of {checked} kernels are wrong: {problems[0]}")
    return f"{checked} kernel(s) agree with the reference"


def _uses_tensor_cores(schedule: Schedule) -> bool:
    """Tells whether every reduction of a schedule runs on tensor cores."""
    reductions = [stage for stage in schedule.stages if stage.accumulate_at or stage.packs]
    return all(stage.loops[-1].kind is LoopKind.MATRIX for stage in reductions)


def check_cupy_calls() -> str:
    cupy, (kernel, x, w) = import_cupy(), _subtraction()
    bound, both = kernel.bind(W=w), cupy.asarray(x)
    results = [
        kernel(cupy.asarray(x), cupy.asarray(w)),
        bound(cupy.asarray(np.repeat(x, 2, 1))[:, ::2]),
        bound(both, out=both),
    ]
    for result in results:
        np.testing.assert_array_equal(result.get(), x - w.sum(0))
    return "plain, bound, strided and overlapping arrays give the right result"


def check_torch_calls() -> str:
    torch, (kernel, x, w) = torch_on_gpu(), _subtraction()
    with torch.cuda.stream(torch.cuda.Stream()):
        on_gpu, bound = (
            torch.tensor(x, device="cuda"),
            kernel.bind(W=torch.tensor(w, device="cuda")),
        )
        np.testing.assert_array_equal(bound(on_gpu).cpu().numpy(), x - w.sum(0))
        np.testing.assert_array_equal(bound(on_gpu.T).cpu().numpy(), x.T - w.sum(0))
    return "plain and transposed tensors on a side stream give the right result"


def torch_on_gpu() -> Any:
    """Imports PyTorch. Tuning does not need it, so without it a step is only skipped."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise SkippedError("PyTorch is not installed") from None
    if not torch.cuda.is_available():
        raise SkippedError("this PyTorch has no CUDA")
    return torch


def sanitize(check: str, limit_s: float) -> str:
    """Runs `call_kernels` under one of compute-sanitizer's tools, whose findings go to the log."""
    tool = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if tool is None:
        raise SkippedError("compute-sanitizer is not installed")
    script = f"from {__name__} import call_kernels; call_kernels()"
    command = [tool, "--tool", check, "--error-exitcode", "1", sys.executable, "-c", script]
    process = subprocess.Popen(command, cwd=Path(__file__).parents[1], stdin=subprocess.DEVNULL)
    try:
        status = process.wait(limit_s)
    finally:  # a kernel that hangs under the tool must not keep the GPU from the later steps
        for descendant in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
    if status:
        raise AssertionError(f"it exited with status {status}; the log has its report")
    return f"no findings in {len(_SANITIZED)} kernels"


def call_kernels() -> None:
    cupy = import_cupy()
    cupy.cuda.set_allocator(None)  # with a pool, a stray access could land in a neighbour unseen
    for work in _SANITIZED:
        kernel = _first_kernel(work)
        kernel(*(cupy.asarray(np.ones(t.shape, t.array_dtype)) for t in kernel.workload.inputs))
    cupy.cuda.Device().synchronize()


def _first_kernel(work: Work) -> Any:
    schedule = ScheduleSpace(Workload.parse(work).program, host_gpu(), GpuRules).seeds()[0]
    return tw.compile(work, schedule, target="cuda")


def _subtraction() -> tuple[Any, Any, Any]:
    """Gives a kernel with a constant, and inputs on which its arithmetic is exact."""
    x, w = (np.arange(rows * 8, dtype=np.float32).reshape(rows, 8) for rows in (8, 5))
    return _first_kernel(_SUBTRACTION), x, w
