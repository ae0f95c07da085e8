"""int64, int16, the unsigned integers and booleans on a CPU."""

import os
import random

import numpy as np
import pytest

import tilewright as tw
from codegen.exports import export
from codegen.exports.subject import Subject
from measure.reference.functions import cast
from tests.building import kernel_for
from tests.codegen.consumers import CONSUMERS
from tests.codegen.test_any_schedule import RUNNABLE, check_schedules
from tests.codegen.test_dtypes import EDGES, apply
from tests.codegen.test_exports import check
from tests.random_programs import random_workload, wild_schedule
from tuner.spaces import space_for

DTYPES = ("int64", "int16", "uint8", "uint16", "bool")
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:10").split(":")))
LARGE = np.array(
    [2**62 + 1, -(2**53) - 1, 2**31, -(2**31) - 1, 2**32, 7, -1, 0, 255, 256], np.int64
)
INT64_CASES = [
    ("X[i] * 3 - i", lambda x: x * 3 - np.arange(len(x))),
    ("where(X[i] == 2**32, -1, X[i] + 2**40)", lambda x: np.where(x == 2**32, -1, x + 2**40)),
    ("minimum(X[i], 9223372036854775807) + cast(X[i], int8)", lambda x: x + x.clip(-128, 127)),
    ("X[i] - min[k](abs(X[k]) + 2**33) + sum[k](X[k])", lambda x: x - 2**33 + x.sum()),
    ("pad(Y[i - 1], 0) + X[i]", np.cumsum),
    ("pad(X[i + 1], 9223372036854775807) - 0 * X[i]", lambda x: np.append(x[1:], 2**63 - 1)),
    ("max[k](X[k] * 2) + where(X[i] * 2 < 0, X[i], 0)", lambda x: (x * 2).max() + x * (x * 2 < 0)),
]  # fmt: skip


@pytest.mark.parametrize("dtype", DTYPES[:-1])
def test_floats_round_and_saturate(dtype):
    x = np.concatenate([EDGES, np.float32([255.5, 200, 40_000, 1e19, -1e19, 2**63, 2**40])])
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    expected = [min(max(round(float(value)), least), most) for value in np.nan_to_num(x)]
    assert apply("X[i]", x, dtype).tolist() == cast(x, dtype).tolist() == expected
    assert apply(f"cast(X[i], {dtype})", x, "int64").tolist() == expected


@pytest.mark.parametrize("dtype", DTYPES[1:-1])
def test_narrow_integers_are_read_with_their_own_sign_and_saturate(dtype):
    limits = np.iinfo(dtype)
    x = np.linspace(limits.min, limits.max, 19).astype(dtype)
    found = apply(f"X[i] * 3 - cast({limits.max - 1}, {dtype})", x, "int32")
    np.testing.assert_array_equal(found, x.astype(int) * 3 - (limits.max - 1))
    np.testing.assert_array_equal(apply("X[i]", LARGE, dtype), LARGE.clip(limits.min, limits.max))


def test_all_but_zero_is_true():
    for x in (np.float32([0, -0.0, 0.25, -1e-30, np.nan, np.inf, 256]), LARGE):
        assert apply("X[i]", x, "bool").view(np.uint8).tolist() == (x != 0).tolist()
        assert apply("cast(X[i], bool) + 1", x, "int8").tolist() == ((x != 0) + 1).tolist()
    odd_bytes = np.uint8([0, 1, 2, 128, 255]).view(bool)
    assert apply("X[i]", odd_bytes, "float32").tolist() == [0, 1, 1, 1, 1]


@pytest.mark.parametrize(("body", "in_numpy"), INT64_CASES)
def test_int64_is_exact_over_its_whole_range(body, in_numpy):
    np.testing.assert_array_equal(apply(body, LARGE, "int64"), in_numpy(LARGE))


def test_scalars_may_be_plain_values():
    inputs = {"n": {"shape": [], "dtype": "int64"}, "b": {"shape": [], "dtype": "bool"}}
    kernel = kernel_for({"program": "Y = n + b", "inputs": inputs, "dtype": "int64"})
    assert kernel(2**60, True) == 2**60 + 1
    assert kernel(np.int64(5), np.False_) == 5
    with pytest.raises(tw.ArgumentError, match="input n"):
        kernel(2**63, True)
    with pytest.raises(tw.ArgumentError, match="input b"):
        kernel(1, 2)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_schedule_changes_the_answer(seed):
    check_schedules(random_workload(seed, DTYPES * 8), seed, 2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_the_exports_that_have_them_are_right(seed, tmp_path):
    rng, workload = random.Random(seed), random_workload(seed, DTYPES * 8)
    space = space_for(workload.program, rng.choice(RUNNABLE).with_threads(2))
    subject = Subject(workload, space.plan(wild_schedule(space, rng)))
    name = "c" if seed % 10 else "numba"
    check(subject, CONSUMERS[name](subject, export(subject, name), tmp_path))
