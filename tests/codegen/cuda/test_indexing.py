"""Gathers, argmax and the rarer integers on a GPU: against NumPy, in the emulator."""

import random
import re

import numpy as np
import pytest

from codegen.cuda.compiler import build_gpu
from measure.reference.functions import cast
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tests.building import stage
from tests.codegen.cuda.random_schedules import wild_gpu_schedule
from tests.codegen.cuda.test_any_schedule import check_schedules
from tests.codegen.cuda.test_generated_code import disassembly, kernels, planned, predicted
from tests.codegen.test_dtypes import EDGES
from tests.codegen.test_indexing import CASES, drawn, expected, typed
from tests.codegen.test_integer_dtypes import DTYPES, INT64_CASES, LARGE
from tests.gpu.emulation import emulated
from tuner.spaces import space_for


def results(plan, *inputs):
    """Gives the outputs in each order of threads, once NVRTC has taken the code too."""
    build_gpu(plan)
    with emulated(plan) as run:
        return [done.outputs for done in run(*inputs)]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_any_schedule_agrees_with_the_reference(name):
    check_schedules(Workload.parse(CASES[name][0]), list(CASES).index(name), 1)


@pytest.mark.parametrize(
    ("name", "size"), [("embedding", 50), pytest.param("product", 29, marks=pytest.mark.slow)]
)
def test_an_index_out_of_range_is_flagged_and_reads_nothing_outside(name, size):
    task = Task.parse(CASES[name][0], "cuda:h100")
    test_case, (ids, *others) = drawn(task.workload)  # the case shares its arrays with these
    space = space_for(task.workload.program, task.target)
    plan = space.plan(wild_gpu_schedule(space, random.Random(0)))
    assert build_gpu(plan).fault_offset == plan.fault_offset
    with emulated(plan) as run:
        for place, bad in [(0, size), (-1, -size - 1), (5, 2**32), (9, 2**63 - 1), (2, -(2**63))]:
            ids[place] = bad
            assert all(done.has_faulted for done in run(*test_case.inputs.values()))
            ids[place] = size - 1 if bad > 0 else -size
        for (found,), has_faulted in run(*test_case.inputs.values()):
            assert not has_faulted
            np.testing.assert_allclose(found, expected(name, [ids, *others]), 1e-4, 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_embedding_moves_its_rows_in_the_widest_accesses(dtype, tmp_path):
    inputs = {"ids": typed("int64", 4096), "E": [30522, 768]}
    work = {"program": "Y[i,j] = E[ids[i], j]", "inputs": inputs, "dtype": dtype}
    plan = predicted(work)
    assert plan.tiles["s0"].spread[-1].axis == "a1"  # neighbouring threads lie along a row
    rows = stage("s0", "a0:1b a1:8t a1:1u")
    stages = (rows if own.stage == "s0" else own for own in plan.schedule.stages)
    code = disassembly(planned(work, *stages, rewrites=plan.schedule.rewrites), tmp_path)
    assert re.search(r"LDG\S*\.128", code) and re.search(r"STG\S*\.128", code)


@pytest.mark.slow
@pytest.mark.parametrize(("row", "width"), [(8, 4), (10, 2), (9, 1)])
def test_an_access_is_only_as_wide_as_every_row_is_aligned(row, width):
    inputs = {"ids": typed("int32", 3), "E": [5, row]}
    work = {"program": "Y[i,j:8] = E[ids[i], j]", "inputs": inputs}
    plan = planned(work, stage("s0", "a0:1b a1:4t a1:1u"), stage("s0.fault0", "| a0:1"))
    assert re.findall(r"tw::load<(\d)>", kernels(plan)) == [str(width)] * (width > 1) * (4 // width)
    named = {"ids": np.int32([3, 1, -1]), "E": np.arange(5 * row, dtype=np.float32).reshape(5, row)}
    labels = Workload.parse(work).labels
    for (found,) in results(plan, *(named[labels.tensor(t.name)] for t in plan.graph.inputs)):
        np.testing.assert_array_equal(found, named["E"][named["ids"], :8])


def outputs_of(bodies, x):
    """Computes an output of `X` for each pair of a body and a dtype, in each order of threads."""
    lines = [
        f"Y{n}[i:{len(x)}] = {body.replace('Y[', f'Y{n}[')}" for n, (body, _) in enumerate(bodies)
    ]
    outputs = {f"Y{n}": dtype for n, (_, dtype) in enumerate(bodies)}
    work = {"program": lines, "inputs": {"X": typed(str(x.dtype), len(x))}, "outputs": outputs}
    plan, labels = predicted(work), Workload.parse(work).labels
    names = [labels.tensor(tensor.name) for tensor in plan.graph.outputs]
    return [[found[names.index(name)] for name in outputs] for found in results(plan, x)]


def test_int64_data_keeps_all_of_its_bits():
    for outputs in outputs_of([(body, "int64") for body, _ in INT64_CASES], LARGE):
        for found, (body, in_numpy) in zip(outputs, INT64_CASES, strict=True):
            np.testing.assert_array_equal(found, in_numpy(LARGE), body)


@pytest.mark.slow
def test_floats_round_and_saturate_to_each_integer():
    x = np.concatenate([EDGES, np.float32([255.5, 200, 40_000, 1e19, -1e19, 2**63, 2**40])])
    for outputs in outputs_of([("X[i]", dtype) for dtype in DTYPES], x):
        for found, dtype in zip(outputs, DTYPES, strict=True):
            np.testing.assert_array_equal(found, cast(x, dtype), dtype)


def test_only_a_kernel_with_int64_data_has_wide_indices():
    work = {
        "program": "Y[i] = argmax[k](X[i,k])",
        "inputs": {"X": [64, 64]},
        "outputs": {"Y": "int64"},
    }
    task = Task.parse(work, "cuda:h100")
    space = space_for(task.workload.program, task.target).usual
    text = kernels(space.plan(space.rules.to_schedule(space.rules.plain())))
    assert re.findall(r"using index = (.*);", text) == ["int", "int", "long long"]
