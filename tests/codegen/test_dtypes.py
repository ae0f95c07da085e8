import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from codegen.binary import build
from measure.cases import WrongAnswerError
from measure.testbench import Testbench
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.workload import Workload
from tests.building import kernel_for, matmul, random_inputs
from tuner.spaces import space_for

EDGES = np.array(
    [
        0.5,
        1.5,
        2.5,
        -0.5,
        -2.5,
        127.4,
        127.5,
        -128.6,
        3e9,
        -3e9,
        65519,
        65520,
        1.00390625,
        1.01171875,
        1e-7,
        np.inf,
        -np.inf,
        np.nan,
    ],
    np.float32,
)


def apply(body, x, output):
    inputs = {"X": {"shape": x.shape, "dtype": x.dtype}}
    return kernel_for({"program": f"Y[i] = {body}", "inputs": inputs, "outputs": {"Y": output}})(x)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_round_as_numpy_does(dtype):
    x = np.concatenate([EDGES, random_inputs(matmul(1, 1, 999))[0][0]])
    with np.errstate(all="ignore"):
        expected = x.astype(dtype)
    name = np.dtype(dtype).name
    for found in (
        apply("X[i]", x, name),
        apply(f"cast(X[i], {name})", x, "float32"),
        apply("X[i]", expected, "float64"),
    ):
        np.testing.assert_array_equal(found.astype(float), expected.astype(float))


def test_a_cast_to_integers_rounds_to_nearest_and_saturates():
    small = [0, 2, 2, 0, -2, 127, 127, -128, 127, -128, 127, 127, 1, 1, 0, 127, -128, 0]
    assert (
        apply("X[i]", EDGES, "int8").tolist()
        == apply("cast(X[i], int8)", EDGES, "float32").tolist()
        == small
    )
    assert apply("X[i]", EDGES, "int32")[[6, 8, 9, 15, 17]].tolist() == [
        128,
        2**31 - 1,
        -(2**31),
        2**31 - 1,
        0,
    ]


def test_integer_stages_are_exact_and_mixed_ones_are_float():
    x = np.array([2**24 + 1, -7, 30_001], np.int32)
    assert apply("abs(X[i] + 2) - i + minimum(X[i], 0) ** 2", x, "int32").tolist() == [
        2**24 + 3,
        53,
        30_001,
    ]
    assert apply("X[i] / 2", x, "float32").tolist() == [2**23, -3.5, 15_000.5]
    assert apply("maximum(pad(X[i - 1], -inf), X[i] * 0.5)", x, "float32").tolist() == [
        2**23,
        2**24,
        15_000.5,
    ]


def test_int8_products_accumulate_in_int32():
    a, b = (
        np.random.default_rng(n).integers(100, 128, shape, np.int8)
        for n, shape in enumerate([(5, 3000), (3000, 33)])
    )
    found = kernel_for(matmul(5, 33, 3000, dtype="int8", outputs={"C": "int32"}))(a, b)
    assert found.min() > 2**24
    np.testing.assert_array_equal(found, a.astype(np.int32) @ b.astype(np.int32))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_long_half_precision_sum_split_across_threads_is_accepted(dtype):
    workload = Workload.parse(
        {
            "program": "Y = sum[k](A[k] * B[k])",
            "inputs": {"A": [32_768], "B": [32_768]},
            "dtype": dtype,
        }
    )
    space, bench = (
        space_for(workload.program, host_target().with_threads(2)),
        Testbench(workload.program),
    )
    assert any("split_reductions" in seed.rewrites and seed.threads == 2 for seed in space.seeds())
    for seed in space.seeds():
        bench.check(build(space.plan(seed)))


def test_a_saturated_output_does_not_hide_a_wrong_kernel():
    def product(terms):
        text = f"C[i,j] = sum[k:{terms}](A[i,k] * B[k,j])"
        return Workload.parse(
            {"program": text, "inputs": {"A": [9, 200], "B": [200, 9]}, "dtype": "int8"}
        ).program

    space = space_for(product(199), host_target())
    with pytest.raises(WrongAnswerError):
        Testbench(product(200)).check(build(space.plan(space.seeds()[0])))


def test_an_integer_scalar_must_fit():
    kernel = kernel_for({"program": "Y = 2 * x", "inputs": {"x": []}, "dtype": "int8"})
    assert kernel(100) == 127
    with pytest.raises(tw.ArgumentError, match="must be from -128 to 127"):
        kernel(300)
