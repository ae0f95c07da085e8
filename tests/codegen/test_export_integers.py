"""Gathers, argmax and integer arithmetic in the exports for TVM and Halide."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from codegen.exports import export
from codegen.exports.subject import Subject
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tests.codegen.consumers import CONSUMERS
from tests.codegen.test_exports import check
from tests.codegen.test_indexing import CASES, EMBEDDING, case, drawn, typed
from tests.random_programs import schedule_from_space
from tuner.spaces import space_for

pytestmark = [
    pytest.mark.filterwarnings("ignore:TVM refused"),
    pytest.mark.parametrize("format", ["tvm", "halide"]),
]

REFUSED = {"merged rows": "float16 values", "automaton": "its own earlier elements"}
EXPRESSED = {name: found for name, found in CASES.items() if name not in REFUSED} | {
    "merged dimensions": case(
        "Y[i,j,k] = E[ids[i], j, k] + F[0, ids[i]]", lambda ids, e, f: e[ids] + f[0, ids, None, None],
        ids=typed("uint8", 7), E=[30, 3, 6], F=[1, 30],
    ),
    "integer product": case(
        "Y[i,j] = sum[k](A[i,k] * B[k,j])", lambda a, b: a.astype(int) @ b, ["B"], "int32",
        A=typed("int8", 9, 21), B=typed("uint8", 21, 34),
    ),
    "constant terms": case(
        "Y[i] = sum[k:5](X[i])", lambda x: 5 * x.astype(int), (), "int32", X=typed("bool", 9)
    ),
    "saturation": case(
        "Y[i] = X[i] * 40000000", lambda x: np.clip(x * 40000000, -(2**31), 2**31 - 1), (), "int32",
        X=typed("int64", 40),
    ),
    "large constants": case(
        "Y[i:9] = relu(pad(X[i-1], 7)) * i - 12345678901",
        lambda x: np.maximum([7, *x[:-1]], 0) * np.arange(9) - 12345678901, (), "int64", X=typed("int64", 9),
    ),
}  # fmt: skip


def exported_call(work, format, tmp_path):
    workload = Workload.parse(work)
    text = tw.lookup(workload, format=format).export(format)
    return CONSUMERS[format](SimpleNamespace(workload=workload), text, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPRESSED)
def test_an_export_agrees_with_numpy(name, format, tmp_path):
    work, in_numpy = EXPRESSED[name]
    _, inputs = drawn(Workload.parse(work))
    (found,) = exported_call(work, format, tmp_path)(*inputs)
    assert found.dtype == work["outputs"]["Y"]
    tolerance = 1e-4 if found.dtype.kind == "f" else 0
    np.testing.assert_allclose(found, in_numpy(*inputs), tolerance, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["two indices", "product", "padded", "nearest", "integer product"])
def test_a_schedule_of_the_space_agrees_with_the_reference(name, format, tmp_path):
    task = Task.parse(EXPRESSED[name][0])
    space = space_for(task.workload.program, task.target)
    subject = Subject(task.workload, space.plan(schedule_from_space(space, random.Random(name))))
    check(subject, CONSUMERS[format](subject, export(subject, format), tmp_path))


@pytest.mark.slow
def test_a_bad_index_is_an_error(format, tmp_path):
    call = exported_call(EMBEDDING, format, tmp_path)
    _, (ids, table) = drawn(Workload.parse(EMBEDDING))
    for bad in (50, -51, 2**32):
        with pytest.raises(ValueError, match="an index is out of range"):
            call(np.append(ids[1:], bad), table)
    with pytest.raises(ValueError, match="in_ids has values that int64 cannot hold"):
        call(ids + 0.5, table)


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        *((CASES[name][0], cause) for name, cause in REFUSED.items()),
        (case("Y[i] = X[i]", None, (), "int32", X=[9])[0], "converts float32 values to int32"),
        (case("Y[i] = cast(X[i], int8)", None, X=typed("int32", 9))[0], "int32 values to int8"),
        (case("Y[i] = X[i] ** 5", None, X=typed("int32", 9))[0], "an integer to a power"),
    ],
)
def test_a_refusal_gives_its_cause(work, cause, format):
    with pytest.raises(tw.InputError, match=cause):
        tw.lookup(work, format=format).export(format)
