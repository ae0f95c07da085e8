"""Workloads with their keys, and schedules that between them use every part of the record."""

import itertools
import random

from codegen.binary import build
from measure.cases import draw_cases
from measure.testbench import Testbench
from tensor_ir.ops import OPS
from tensor_ir.rewrites import REWRITES
from tensor_ir.schedule import LoopKind, MemoryChoices, Pack, PlaceKind
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.targets.gpu import GPU_PRESETS
from tensor_ir.task import Task
from tests.gpu.emulation import check_emulated
from tests.random_programs import random_workload, wild_schedule
from tests.release.retargeting import for_this_machine
from tuner.spaces import space_for

_IMAGE = {"c": 8, "h": 10, "w": 10, "r": 3, "s": 3}
CONVOLUTION = {"op": "conv2d", **_IMAGE, "k": 8, "pad": 1, "bias": True, "activation": "relu"}
ATTENTION = {
    "op": "attention",
    "heads": 2,
    "kv_heads": 1,
    "m": 6,
    "n": 1024,
    "d": 8,
    "causal": True,
}
HALF_MATMUL = {"op": "matmul", "m": 64, "n": 32, "k": 64, "dtype": "float16"}
_LONG_SUM = {"program": "Y[j] = sum[i](X[i,j] * w[i])", "inputs": {"X": [32768, 2], "w": [32768]}}
_LONG_SCAN = {"program": "S[t] = A[t] * pad(S[t-1], 0) + X[t]", "inputs": {"A": [520], "X": [520]}}

_CPU_WORKLOADS = [
    {"op": "matmul", "m": 29, "n": 35, "k": 17, "batch": 2, "trans_b": True, "dtype": "float64"},
    {"op": "matmul", "m": 9, "n": 20, "k": 32, "dtype": "int8", "outputs": {"C": "int32"}},
    {"op": "matmul", "m": 9, "n": 20, "k": 12, "dtype": "bfloat16"},
    {"op": "dense", "m": 13, "n": 49, "k": 21, "activation": "gelu"},
    {"op": "einsum", "equation": "abc,cd->dab", "sizes": {"a": 3, "b": 7, "c": 9, "d": 10}},
    {"op": "transpose", "shape": [5, 17, 9], "perm": [2, 0, 1], "dtype": "float16"},
    {"op": "softmax", "m": 7, "n": 45},
    {"op": "softmax", "m": 7, "n": 45, "numerics": {"rewrites": False}},
    {"op": "layer_norm", "m": 6, "n": 37},
    {"op": "rms_norm", "m": 6, "n": 37},
    ATTENTION,
    {"op": "conv1d", "c": 4, "w": 31, "k": 6, "s": 3, "dilation": 2, "activation": "silu"},
    CONVOLUTION,
    {"op": "conv2d", "c": 3, "h": 13, "w": 11, "k": 3, "r": 3, "s": 3},
    {"op": "conv2d", **_IMAGE, "k": 8, "r": 5, "s": 5, "stride": 2, "pad": 2},
    {"op": "conv2d", **_IMAGE, "k": 12, "groups": 2, "layout": "nhwc"},
    {"op": "conv2d", **_IMAGE, "k": 9, "r": 1, "s": 1},
    {"op": "conv3d", "c": 2, "d": 4, "h": 5, "w": 9, "k": 3, "t": 2, "r": 2, "s": 3},
    {"op": "depthwise_conv2d", **_IMAGE, "multiplier": 2, "pad": 1},
    {"op": "conv_transpose2d", **_IMAGE, "c": 3, "k": 4, "stride": 2, "pad": 1, "output_pad": 1},
    {"op": "max_pool2d", **_IMAGE, "stride": 2, "pad": 1},
    {"op": "avg_pool2d", **_IMAGE, "pad": 1},
    _LONG_SUM,
    {
        "program": "S[i,t] = pad(S[i,t-1], 0) * decay + X[i,t]",
        "inputs": {"X": [9, 20], "decay": []},
    },
    {
        "program": [
            "H[y,x] = (clamp(I[y,x-1]) + I[y,x] + clamp(I[y,x+1])) / 3",
            "V[y:22,x] = H[y,x] * H[y+2,x]",
        ],
        "inputs": {"I": [24, 37]},
    },
    {
        "program": [
            "A[i,j] = X[i,j] - mean[k](X[i,k])",
            "B[i,j] = X[i,j] * mean[k](X[i,k]) / min[k](abs(X[i,k]))",
        ],
        "inputs": {"X": [11, 19]},
    },
    {
        "program": [
            "A[i] = log(abs(X[i])) + sqrt(relu(X[i])) + rsqrt(exp(X[i])) + tanh(X[i]) + erf(X[i])",
            "B[i] = sigmoid(X[i]) + floor(X[i] / 3) + sin(X[i]) * cos(pi * X[i]) + X[i] ** 2",
            "Y[i] = where(i % 2 == 0 or not X[i] < 0, maximum(A[i], -inf), minimum(B[i], cast(X[i], int8)))",
        ],
        "inputs": {"X": [50]},
    },
]
_BYTES = {"op": "quantized_dense", "m": 9, "n": 20, "k": 64}
_NIBBLES = _BYTES | {"x_dtype": "int8", "w_dtype": "int4", "scales": 32}
_BFLOAT16 = {"op": "dense", "m": 9, "n": 20, "k": 12, "dtype": "bfloat16"}
_BYTE_BLUR = {
    "program": "Y[x:37] = (X[x] + 2 * X[x+1] + X[x+2]) / 4",
    "inputs": {"X": [39]},
    "dtype": "uint8",
}
# Each of these needs a target that has some instruction.
NARROW_WORKLOADS = [
    ({"op": "quantized_conv2d", **_IMAGE, "c": 16, "k": 16, "layout": "nhwc"}, "cpu:avx2"),
    (_NIBBLES, "cpu:avx2"),
    (_BYTE_BLUR, "cpu:avx2"),
    (_BYTES | {"zero_points": True, "y_dtype": "uint8"}, "cpu:avx512vnni"),
    (_BFLOAT16, "cpu:avx512bf16"),
    (_BYTES, "cpu:i8mm"),
    (_BFLOAT16, "cpu:i8mm"),
]
_RANDOM_PROGRAMS = 12
_GPU_WORKLOADS = [
    HALF_MATMUL,
    _LONG_SUM,
    ATTENTION | {"heads": 1, "m": 4, "n": 256},
    _LONG_SCAN,
    CONVOLUTION | {"dtype": "float16"},
]
_GPU_TARGETS = ("cuda:h100", "cuda:a100")
_DRAWS = 20  # from each space, enough to meet even the rare fields


def recorded_schedules():
    """Each schedule is checked against the reference here, so a later failure is a later change."""
    workloads = _CPU_WORKLOADS + [random_workload(n).to_json() for n in range(_RANDOM_PROGRAMS)]
    pairs = [*zip(workloads, itertools.cycle(PRESETS)), *NARROW_WORKLOADS]
    ops = {work["op"] for work, _ in pairs if "op" in work}
    assert ops == set(OPS), f"add a workload for {set(OPS) - ops}"
    rng, unused, records = random.Random(0), _all_traits(), []
    for work, target in pairs:
        task = Task.parse(work, target, 2)
        space = space_for(task.workload.program, task.target)
        chosen = [*_first_of_each_rewrite(space), wild_schedule(space, rng)]
        unused -= {trait for schedule in chosen for trait in _traits(schedule)}
        chosen += _covering([*space.seeds(), *_samples(space, rng)], unused)
        _check_on_cpu(task, chosen)
        records.append(described(work, task, dict.fromkeys(chosen)))
    for number, work in enumerate(_GPU_WORKLOADS):
        task = Task.parse(work, _GPU_TARGETS[number % len(_GPU_TARGETS)])
        space = space_for(task.workload.program, task.target)
        chosen = _covering([*space.seeds(), *_samples(space, rng)], unused)
        for schedule in chosen:
            check_emulated(task.plan(schedule), draw_cases(task.workload.program, 0))
        records.append(described(work, task, chosen))
    assert not unused, f"add a workload whose schedules use {unused}"
    targets = {name: target.key for name, target in (PRESETS | GPU_PRESETS).items()}
    return {"preset_keys": targets, "tasks": records}


def described(work, task, schedules):
    """A task as a caller gives it, with its keys, the order of its tensors and some schedules."""
    workload = task.workload
    return {
        "workload": work,
        "as_program": workload.to_json(),
        "target": task.target.to_json(),
        "keys": {"workload": workload.key, "family": workload.family_key, "task": task.key},
        "tensors": [[t.name, list(t.shape), t.dtype] for t in workload.inputs + workload.outputs],
        "schedules": {schedule.key: schedule.to_json() for schedule in schedules},
    }


def _check_on_cpu(task, schedules):
    bench = Testbench(task.workload.program)
    for schedule in schedules:
        bench.check(build(for_this_machine(task.plan(schedule))))


def _samples(space, rng):
    return filter(None, (space.sample(rng) for _ in range(_DRAWS)))


def _first_of_each_rewrite(space):
    return {seed.rewrites: seed for seed in reversed(space.seeds())}.values()


def _all_traits():
    return {*REWRITES, *LoopKind, *PlaceKind, *MemoryChoices._fields, *Pack._fields}


def _traits(schedule):
    """The rewrites, kinds of loop and place, and optional fields that a schedule uses."""
    found = set(schedule.rewrites)
    for stage in schedule.stages:
        found |= {stage.place.kind, *(loop.kind for loop in stage.loops), *stage.to_json()}
        found |= {field for pack in stage.packs for field in pack.to_json()}
    return found


def _covering(candidates, unused):
    """A few candidates that use as many of the `unused` traits as all do. Removes those traits."""
    chosen = []
    while _traits(best := max(candidates, key=lambda one: len(_traits(one) & unused))) & unused:
        chosen.append(best)
        unused -= _traits(best)
    return chosen
