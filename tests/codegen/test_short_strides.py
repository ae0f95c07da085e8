"""Lanes that lie a few elements apart, forwards or backwards, are loaded whole and shuffled."""

import re

import numpy as np
import pytest

from codegen.binary import llvm_text
from tensor_ir.schedule import INLINE, Schedule
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.task import Task
from tests.building import kernel_for, program, stage
from tuner.answer import Answer
from tuner.backends.cpu.sized_kernel import cpu_kernel

VECTORS = stage("s0", "a0:8 a0:1v")


def strided(stride, count, dtype):
    span = abs(stride) * (count - 1) + 1
    first = 0 if stride > 0 else span - 1
    return program(f"Y[i:{count}] = X[{first} + {stride}*i]", X={"shape": [span], "dtype": dtype})


@pytest.mark.parametrize("count", [16, 17, 19, 23])
@pytest.mark.parametrize("stride", [-1, -3, 2, 4])
def test_each_lane_gets_its_element(stride, count):
    workload = strided(stride, count, "float32")
    values = np.arange(workload.inputs[0].shape[0], dtype=np.float32)
    assert kernel_for(workload, VECTORS)(values).tolist() == values[::stride].tolist()


@pytest.mark.parametrize(("stride", "first"), [(-1, 25), (-2, 33), (3, -10)])
def test_lanes_in_the_padding_get_its_value(stride, first):
    workload = program(f"Y[i:29] = pad(X[{first} + {stride}*i], -1)", X=[21])
    kernel = cpu_kernel(Answer(Task.parse(workload), Schedule((), (VECTORS,), 1), "predicted"))
    places = first + stride * np.arange(29)
    expected = np.where((places >= 0) & (places < 21), places, -1)
    assert kernel(np.arange(21, dtype=np.float32)).tolist() == expected.tolist()


@pytest.mark.parametrize(("stride", "dtype"), [(-1, "float32"), (2, "uint8"), (3, "float32")])
def test_whole_vectors_need_no_mask_and_no_gather(stride, dtype):
    task = Task(strided(stride, 64, dtype), PRESETS["cpu:avx2"])
    widening = [stage("s0.wide", place=INLINE)] if dtype == "uint8" else []
    text = llvm_text(task.plan(Schedule((), (*widening, VECTORS), 1)))
    assert "shufflevector" in text
    assert not re.search(r"llvm\.masked", text)
