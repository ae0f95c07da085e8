"""Tensors as indices, argmax and argmin: against NumPy, under any schedule, and in the exports."""

import ctypes
import os
import random
import subprocess

import numpy as np
import pytest

import tilewright as tw
from codegen.binary import llvm_text
from codegen.exports import export
from codegen.exports.subject import Subject
from measure.cases import draw_cases
from measure.numpy_form import run_in_numpy
from tensor_ir.canonical import describe
from tensor_ir.errors import ScheduleError
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tests.building import kernel_for, planned, require_program, stage
from tests.codegen.consumers import CONSUMERS, STRICT, check_call
from tests.codegen.test_any_schedule import RUNNABLE, check_schedules
from tests.random_programs import random_workload, schedule_from_space, wild_schedule
from tuner.answer import Answer
from tuner.backends.cpu.kernel import CpuKernel
from tuner.spaces import space_for

# For a longer hunt: SCHEDULES=200 SEEDS=0:1000 pytest tests/codegen/test_indexing.py
SCHEDULES = int(os.environ.get("SCHEDULES", "2"))
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:12").split(":")))


def typed(dtype, *shape):
    return {"shape": shape, "dtype": dtype}


def case(lines, in_numpy, constants=(), output="float32", **inputs):
    work = {"program": lines, "inputs": inputs, "constants": constants, "outputs": {"Y": output}}
    return work, in_numpy


def attention(ids, q, k, v):
    scores = q @ k[ids].T
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True) @ v[ids]


def walk(steps, moves):
    states = [0]
    for step in steps:
        states.append(moves[states[-1], step])
    return states[1:]


CASES = {
    "embedding": case(
        "Y[i,j] = E[ids[i], j]", lambda ids, e: e[ids], ["E"], ids=typed("int64", 13), E=[50, 37]
    ),
    "columns": case(
        "Y[b,i,j] = E[b, ids[i,j]]", lambda ids, e: e[:, ids], ids=typed("int32", 3, 19), E=[5, 41]
    ),
    "merged rows": case(
        "Y[b,i,j,k] = E[ids[b,i], 0, j, k] + E[0,0,j,k]", lambda ids, e: e[ids, 0] + e[0, 0],
        ids=typed("uint8", 2, 7), E=typed("float16", 300, 1, 3, 6),
    ),
    "two indices": case(
        "Y[i,j] = E[a[i], j, b[i]] + T[n, j]", lambda a, b, n, e, t: e[a, :, b] + t[n], ["a", "E"],
        a=typed("int16", 21), b=typed("int64", 21), n=typed("int8"), E=[6, 9, 5], T=[1, 9],
    ),
    "nested": case(
        "Y[i] = W[M[ids[i]]]", lambda ids, m, w: w[m[ids]], ["ids", "M", "W"], "int64",
        ids=typed("int64", 33), M=typed("int32", 9), W=typed("int64", 70),
    ),
    "product": case(
        ["T[i,k] = E[ids[i], k] + P[i,k]", "Y[i,j] = sum[k](T[i,k] * W[k,j]) + sum[k](E[ids[i],k] * W[k,j])"],
        lambda ids, e, p, w: (2 * e[ids] + p) @ w, ["E", "P", "W"],
        ids=typed("int64", 17), E=[29, 23], P=[17, 23], W=[23, 35],
    ),
    "padded": case(
        ["T[i,j:9] = E[abs(ids[i]) - 20, 2*j]", "Y[i:11,j:9] = sum[r:3](pad(T[i+r-1,j-r], 1)) + T[10-i,j]"],
        lambda ids, e: (t := e[abs(ids) - 20, ::2])[::-1]
        + sum(np.pad(t, [(1, 1), (2, 0)], constant_values=1)[r : r + 11, 2 - r : 11 - r] for r in range(3)),
        ids=typed("int64", 11), E=[20, 18],
    ),
    "bag": case(
        "Y[j] = mean[i](E[ids[i], j])", lambda ids, e: e[ids].mean(0), ["E"],
        ids=typed("int32", 33_000), E=[99, 3],
    ),
    "attention": case(
        ["S[i,j] = sum[d](Q[i,d] * K[ids[j],d])", "P[i,j] = exp(S[i,j] - max[k](S[i,k]))",
         "Y[i,d] = sum[j](P[i,j] * V[ids[j],d]) / sum[j](P[i,j])"],
        attention, ids=typed("int64", 128), Q=[9, 8], K=[40, 8], V=[40, 8],
    ),
    "automaton": case(
        "Y[t] = M[pad(Y[t-1], 0), X[t]]", walk, (), "int32", X=typed("int8", 25), M=typed("int32", 7, 4)
    ),
    "argmax": case("Y[i] = argmax[k](X[i,k])", lambda x: x.argmax(1), (), "int64", X=[13, 67]),
    "argmin of ties": case(
        "Y[j] = argmin[k](X[k,j])", lambda x: x.argmin(0), (), "int32", X=typed("bool", 29, 21)
    ),
    "long argmax": case(
        "Y = argmax[k](X[k] * 2)", lambda x: x.argmax(), (), "int64", X=typed("int8", 40_003)
    ),
    "nearest": case(
        "Y[i,d] = C[argmin[c](sum[k]((X[i,k] - C[c,k]) ** 2)), d]",
        lambda x, c: c[((x[:, None] - c) ** 2).sum(2).argmin(1)], ["C"], X=[11, 19], C=[23, 19],
    ),
}  # fmt: skip
EMBEDDING = CASES["embedding"][0]


def drawn(workload):
    """A test case of the tuner's, and its inputs in the caller's order."""
    test_case = draw_cases(workload.program)[-1]
    named = {workload.labels.tensor(name): array for name, array in test_case.inputs.items()}
    return test_case, [named[tensor.name] for tensor in workload.inputs]


def expected(name, inputs):
    wide = [a.astype(float) if a.dtype.kind == "f" else a for a in inputs]
    return CASES[name][1](*wide)


def random_answers(workload, count):
    rng = random.Random(workload.key)
    for number in range(count):
        task = Task(workload, rng.choice(RUNNABLE).with_threads(2))
        space = space_for(workload.program, task.target)
        chosen = (wild_schedule if number % 2 else schedule_from_space)(space, rng)
        yield Answer(task, chosen, "given")


@pytest.mark.parametrize("name", CASES)
def test_any_schedule_agrees_with_numpy_and_the_reference(name):
    workload = Workload.parse(CASES[name][0])
    test_case, inputs = drawn(workload)
    wanted = expected(name, inputs)
    assert test_case.telling_share > 0.5
    for answer in random_answers(workload, SCHEDULES):
        found = CpuKernel(answer)(*inputs)
        np.testing.assert_allclose(found, wanted, 1e-4, 1e-4, err_msg=answer.loop_nest)
        assert test_case.mismatch([found]) is None
    assert test_case.mismatch([found + 1]) is not None
    if name != "automaton":
        (found,) = run_in_numpy(workload.program, test_case.inputs)
        np.testing.assert_allclose(found, wanted, 1e-3, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_no_schedule_changes_the_answer_of_a_random_program(seed):
    workload = random_workload(seed, indexing=True)
    assert Workload.from_definition("again", describe(workload.program)).key == workload.key
    check_schedules(workload, seed, 4)


@pytest.mark.parametrize("name", CASES)
def test_text_and_keys_round_trip(name):
    workload = Workload.parse(CASES[name][0])
    assert Workload.from_definition("again", describe(workload.program)).key == workload.key
    assert Workload.parse(workload.to_json()).key == workload.key


@pytest.mark.parametrize(("name", "size"), [("embedding", 50), ("product", 29), ("nested", 9)])
def test_an_index_out_of_range_is_an_error_under_any_schedule(name, size):
    workload = Workload.parse(CASES[name][0])
    _, (ids, *others) = drawn(workload)
    for answer in random_answers(workload, SCHEDULES):
        kernel, changed = CpuKernel(answer), ids.copy()
        for place, bad in [(0, size), (-1, -size - 1), (5, 2**32), (9, 2**63 - 1), (2, -(2**63))]:
            changed[place] = bad
            with pytest.raises(tw.ArgumentError, match=r"an index into .* is out of range"):
                kernel(changed, *others)
            changed[place] = size - 1 if bad > 0 else -size
            wanted = expected(name, [changed, *others])
            np.testing.assert_allclose(kernel(changed, *others), wanted, 1e-4, 1e-4)


def test_a_bound_or_converted_index_is_checked_too():
    kernel, table = kernel_for(EMBEDDING), np.ones((50, 37), np.float32)
    with pytest.raises(tw.ArgumentError, match="an index into E is out of range"):
        kernel.bind(ids=np.full(13, 50))(table)
    with pytest.raises(tw.ArgumentError, match="an index into E is out of range"):
        kernel(np.full(26, 50)[::2], table)


def test_an_embedding_loads_whole_vectors():
    work = EMBEDDING | {"inputs": {"ids": typed("int64", 128), "E": [30522, 384]}}
    text = llvm_text(tw.lookup(work, target="cpu:avx2")._answer.plan)
    assert "load <8 x float>" in text and "gather" not in text


def test_a_table_cannot_be_packed():
    stages = stage("s0", "a0:1 a1:1", packs=[(0, 0)]), stage("s0.fault0", "| a0:1")
    with pytest.raises(ScheduleError, match="read 0 takes an index from data"):
        planned(EMBEDDING, *stages)


@pytest.mark.parametrize("kind", ["argmax", "argmin"])
def test_ties_infinities_and_nan_are_as_in_numpy(kind):
    rng = np.random.default_rng(0)
    x = rng.integers(-2, 3, (12, 45)).astype(np.float32)
    x[0], x[1], x[2], x[3] = np.inf, -np.inf, np.nan, [0.0, -0.0, -0.0] * 15
    x[4, [7, 30]], x[5, 44], x[6, [3, 9]], x[6, 20] = np.nan, np.nan, [np.inf, -np.inf], np.nan
    work = {"program": f"Y[i] = {kind}[k](X[i,k])", "inputs": {"X": x.shape}}
    for answer in random_answers(Workload.parse(work | {"outputs": {"Y": "int64"}}), SCHEDULES):
        np.testing.assert_array_equal(CpuKernel(answer)(x), getattr(x, kind)(1))


def test_an_argmax_is_exact_on_one_element_and_past_what_float32_can_count():
    for size in (1, 2**24 + 2):
        x = np.zeros(size, np.int8)
        x[-1] = 1
        work = {"program": "Y = argmax[k](X[k])", "inputs": {"X": typed("int8", size)}}
        assert kernel_for(work | {"outputs": {"Y": "int64"}})(x) == size - 1


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("Y[i] = E[E[i,0] + ids[i], 0]", "an index of E is a float"),
        ("Y[i] = E[ids[i] / 2, 0]", "an index of E is a float"),
        (["T[i] = E[i,0]", "Y[i] = T[ids[i]]"], "T is a stage, and only an input"),
        ("Y[i] = pad(E[ids[i], 0], 0)", "under pad or clamp"),
        ("Y[i] = Y[ids[i]] + E[i,0]", "read of itself"),
        ("Y = argmax[i,j](E[i,j] + ids[i])", "argmax takes one axis"),
        ("Y[i] = argmin[j](pad(Y[i-1], 0) * E[i,j] + ids[i])", "cannot read its own stage"),
        (f"Y[i] = E[{'ids[' * 30}i{']' * 30}, 0]", "limit"),
    ],
)
def test_a_refusal_gives_its_cause(lines, cause):
    with pytest.raises(tw.WorkloadError, match=cause):
        Workload.parse({"program": lines, "inputs": {"ids": typed("int32", 4), "E": [4, 3]}})


@pytest.mark.parametrize("name", ["columns", "argmax"])
def test_mlir_refuses(name):
    work = CASES[name][0] | {"outputs": {"Y": "float32"}}
    with pytest.raises(tw.InputError, match=r"a tensor as an index|has int32 values"):
        tw.lookup(work, format="mlir").export("mlir")


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_c_export_agrees_with_numpy_and_with_its_own_main(name, tmp_path):
    workload = Workload.parse(CASES[name][0])
    _, inputs = drawn(workload)
    for answer in random_answers(workload, 2):
        subject = Subject(workload, answer.plan)
        (found,) = CONSUMERS["c"](subject, export(subject, "c"), tmp_path)(*inputs)
        np.testing.assert_allclose(found, expected(name, inputs), 1e-4, 1e-4)
    source, main = tmp_path / "kernel.c", tmp_path / "main"
    check_call(require_program("gcc"), *STRICT, "-DTW_MAIN", source, "-lm", "-o", main)
    assert "values are right" in subprocess.run([main], capture_output=True, text=True).stdout


@pytest.mark.slow
def test_the_c_and_numba_exports_report_an_index_out_of_range(tmp_path):
    workload = Workload.parse(EMBEDDING | {"constants": []})
    (answer,) = random_answers(workload, 1)
    subject, (_, (ids, table)) = Subject(workload, answer.plan, None, "own"), drawn(workload)
    in_numba = CONSUMERS["numba"](subject, export(subject, "numba"), tmp_path)
    np.testing.assert_array_equal(in_numba(ids, table)[0], table[ids])
    with pytest.raises(ValueError, match="an index is out of range"):
        in_numba(ids + 100, table)

    source, built = tmp_path / "own.c", tmp_path / "own.so"
    source.write_text(export(subject, "c"))
    check_call(require_program("gcc"), *STRICT, "-shared", "-fPIC", source, "-o", built, "-lm")
    library, out = ctypes.CDLL(str(built)), np.empty((13, 37), np.float32)
    scratch = np.full(answer.plan.scratch_bytes + 64, 255, np.uint8)
    for given, has_faulted in [(ids, 0), (ids + 100, 1), (ids, 0)]:
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in (given, table, out, scratch)]
        library.own_run(*pointers[:3], None, pointers[3])
        assert library.own_faulted(pointers[3]) == has_faulted
