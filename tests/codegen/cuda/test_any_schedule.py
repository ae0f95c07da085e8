"""No GPU schedule changes the answer: its CUDA compiles with NVRTC, and is right in the emulator."""

import os
import random

import pytest

from codegen.cuda.compiler import compile_cubin, cuda_source
from measure.cases import WrongAnswerError
from tensor_ir.targets.gpu import GPU_PRESETS
from tensor_ir.workload import Workload
from tests.codegen.cuda.random_schedules import wild_gpu_schedule
from tests.codegen.test_any_schedule import LAYERS
from tests.codegen.test_integer_dtypes import DTYPES as RARER_INTEGERS
from tests.gpu.emulation import EmulatorFault, check_emulated, gpu_cases
from tests.random_programs import COMMON_DTYPES, random_workload, schedule_from_space
from tuner.spaces import space_for

pytestmark = pytest.mark.slow

# For a longer hunt: SEEDS=1000:2000 pytest tests/codegen/cuda/test_any_schedule.py
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:14").split(":")))

_MATMUL = {"op": "matmul", "dtype": "float16"}
GPU_LAYERS = [
    _MATMUL | {"m": 72, "n": 40, "k": 104},
    _MATMUL | {"m": 37, "n": 21, "k": 45, "trans_a": True, "trans_b": True, "batch": 2},
    _MATMUL | {"m": 48, "n": 64, "k": 96, "trans_a": True, "dtype": "bfloat16"},
    _MATMUL | {"m": 36, "n": 52, "k": 44, "dtype": "float32", "numerics": {"tf32": True}},
    _MATMUL | {"m": 20, "n": 24, "k": 64, "dtype": "int8", "outputs": {"C": "int32"}},
    {"op": "conv2d", "c": 16, "h": 9, "w": 18, "k": 24, "r": 3, "s": 3, "pad": 1, "layout": "nhwc"}
    | {"dtype": "float16", "bias": True, "activation": "relu"},
    {"op": "attention", "heads": 2, "kv_heads": 1, "m": 19, "n": 66, "d": 12, "causal": True},
    {"op": "layer_norm", "m": 11, "n": 520},
    {"op": "transpose", "shape": [68, 100]},
    {"program": "Y[i,j:72] = X[i,j//2] + pad(Z[j//3-1], 0)", "inputs": {"X": [9, 36], "Z": [24]}},
]


def check_schedules(workload, seed, count):
    space = space_for(workload.program, GPU_PRESETS["cuda:a100"])
    rng, cases = random.Random(seed), gpu_cases(workload.program, space.target, seed)
    for number in range(seed, seed + count):
        schedule = (wild_gpu_schedule if number % 2 else schedule_from_space)(space, rng)
        plan = space.plan(schedule)
        for architecture in ("sm_80", "sm_90"):
            _, usage = compile_cubin(cuda_source(plan).text, architecture)
            assert len(usage) == len(plan.geometries)
        try:
            check_emulated(plan, cases)
        except (WrongAnswerError, EmulatorFault) as error:
            pytest.fail(f"{error}\n{workload.to_json()}\n{schedule.to_json()}")


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    """Every second program has gathers and argmax, and every third one the rarer integers."""
    dtypes = COMMON_DTYPES if seed % 3 else RARER_INTEGERS * 8
    check_schedules(random_workload(seed, dtypes, indexing=bool(seed % 2)), seed, 2)


@pytest.mark.parametrize("number", range(len(LAYERS + GPU_LAYERS)))
def test_layer(number):
    workload = Workload.parse((GPU_LAYERS + LAYERS)[number])
    check_schedules(workload, 2 * (number + SEEDS.start), 3 if number < len(GPU_LAYERS) else 1)
