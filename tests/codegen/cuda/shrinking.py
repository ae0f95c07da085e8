"""The suite's programs at sizes that the emulator gets through, and that full-size schedules fit."""

import json
import re

from tensor_ir.workload import Workload

# Sizes keep their remainders, so aligned accesses stay wide and odd ones stay odd.
_SMALLER = {
    "gemm_1024": {1024: 136},
    "gemm_prime": {509: 69, 757: 101, 1021: 77},
    "gemv_4096": {4096: 1024},
    "dense_gelu": {128: 40, 768: 136, 3072: 72},
    "bmm_heads": {12: 3, 128: 72},
    "conv_stem": {224: 24, 112: 12, 64: 24},
    "conv_3x3": {56: 20, 64: 24},
    "conv_deep": {512: 256},
    "conv_1x1": {56: 12, 256: 136, 64: 40},
    "depthwise": {144: 5},
    "softmax": {4096: 20},
    "layer_norm": {4096: 20},
    "attention": {12: 2, 512: 72},
    "blur_edge": {2160: 40, 2158: 38, 2156: 36, 3840: 136, 3838: 134, 3836: 132},
    "sum_squares": {2**24: 2**17},
    "add_scale": {2**24: 10_000},
    "transpose": {4096: 136},
}


def shrunk(case):
    sizes, description = _SMALLER.get(case.name, {}), case.workload.to_json()

    def smaller(text):
        return re.sub(r"(?<![\w.])\d+\b", lambda n: str(sizes.get(int(n[0]), n[0])), text)

    changed = {
        key: json.loads(smaller(json.dumps(description[key]))) for key in ("program", "inputs")
    }
    return Workload.parse(description | changed)
