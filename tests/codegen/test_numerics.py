"""Rounding: a stage has the same bits wherever it is computed, and division stays division."""

import random

import numpy as np
import pytest

from codegen.binary import llvm_text
from codegen.lowering.division import reciprocal_parts
from tensor_ir.graph import build_graph
from tensor_ir.rewrites import rewrite_choices
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tests.building import kernel_for, program, random_inputs
from tests.random_programs import wild_schedule
from tuner.answer import Answer
from tuner.backends.cpu.kernel import CpuKernel
from tuner.spaces import space_for

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def kernels(workload, count=4):
    """With the space's first choice, and then with arbitrary inlining, placing and packing."""
    task, rng = Task.parse(workload, threads=2), random.Random(0)
    space = space_for(task.workload.program, task.target)
    schedules = [space.seeds()[0], *(wild_schedule(space, rng) for _ in range(count))]
    return [CpuKernel(Answer(task, schedule, "given")) for schedule in schedules]


def code_for(workload):
    space = space_for(Workload.parse(workload).program, PRESETS["cpu:avx2"])
    return llvm_text(space.plan(space.seeds()[0]))


def assert_same_bits(found, expected):
    np.testing.assert_array_equal(found, expected)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found)[is_number], np.signbit(expected)[is_number])


@pytest.mark.parametrize(
    "lines",
    [
        ["S[i,j] = X[i,j] * 0.3", "top[i] = max[j](S[i,j])", "Y[i,j] = S[i,j] - top[i]"],
        ["Y[i,j] = X[i,j] * 0.3 - max[k](0.3 * X[i,k])"],
    ],
)
def test_a_scaled_row_less_its_maximum_is_zero_there(lines):
    workload = program(*lines, X=[5, 37])
    (x,) = random_inputs(workload)
    x[2] = np.finfo(np.float32).min
    scaled = x * np.float32(0.3)
    for kernel in kernels(workload):
        assert_same_bits(kernel(x), scaled - scaled.max(1, keepdims=True))


def test_element_wise_arithmetic_has_the_bits_of_numpy_under_any_schedule():
    workload = program(
        "T[i,j] = A[i,j] * B[i,j]",
        "U[i,j] = T[i,j] + A[i,j] * 0.7 - B[i,j] / 7",
        "Y[i,j] = sqrt(abs(U[i,j] * U[i,j] - T[i,j])) / c[i] + T[i,j]",
        A=[9, 35], B=[9, 35], c=[9],
    )  # fmt: skip
    a, b, c = random_inputs(workload)
    u = a * b + a * np.float32(0.7) - b / np.float32(7)
    for kernel in kernels(workload):
        assert_same_bits(kernel(a, b, c), np.sqrt(abs(u * u - a * b)) / c[:, None] + a * b)


def test_a_sum_takes_a_product_rounded_if_another_stage_reads_it_too():
    workload = program(
        "S[i,j] = X[i,j] * 0.3",
        "total[i] = sum[j](S[i,j])",
        "Y[i,j] = S[i,j] * total[i]",
        X=[40, 2],
    )
    x = random_inputs(workload)[0][:, :1] * np.float32([1, -1])
    for kernel in kernels(workload):
        assert not kernel(x).any()


def test_products_that_nothing_else_can_use_are_still_fused():
    decay = program("S[i,t] = 0.9 * pad(S[i,t-1], 0) + X[i,t]", X=[16, 50])
    dot = program("P[i] = X[i] * Z[i]", "total = sum[i](P[i])", X=[512], Z=[512])
    for workload in (decay, dot):
        assert "fmuladd" in code_for(workload) and "= fmul" not in code_for(workload)


@pytest.mark.parametrize("divisor", [3, -41, 1000, 0.229, 2**0.5, 128**0.5, 16777213, 1e-20])
def test_division_by_a_constant_rounds_correctly_for_every_significand(divisor):
    significands = np.arange(2**23, 2**24, dtype=np.float32)
    special = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 3.4e38, -3.4e38, 1e-25])
    x = np.concatenate([special, significands])
    kernel = kernel_for(program(f"Y[i] = X[i] / {divisor}", X=[len(x)]))
    found, expected = kernel(x), x / np.float32(divisor)
    assert_same_bits(found[: len(special)], expected[: len(special)])
    assert np.array_equal(found[len(special) :], expected[len(special) :])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_multiples_of_a_constant_divide_to_whole_numbers(dtype):
    whole = np.arange(100_000, dtype=dtype)
    kernel = kernel_for(
        {"program": "Y[i] = X[i] / 49", "inputs": {"X": whole.shape}, "dtype": dtype}
    )
    assert np.array_equal(kernel(whole * 49), whole)


def test_constants_are_refused_exactly_where_two_multiplications_could_go_wrong():
    """With 11 bits every pair can be tried, and float64 holds all the products exactly."""
    x, accepted = np.arange(2**10, 2**11, dtype=np.float64), 0

    def rounded(value):
        mantissa, exponent = np.frexp(value)
        return np.ldexp(np.rint(mantissa * 2**11), exponent - 11)

    for divisor in range(2**10 + 1, 2**11):
        if parts := reciprocal_parts(float(divisor), 11):
            accepted += 1
            assert np.array_equal(
                rounded(x * parts[0] + rounded(x * parts[1])), rounded(x / divisor)
            )
    assert 900 < accepted < 1023


def test_the_divider_is_spared_for_constants_and_for_a_softmax():
    assert "fdiv" not in code_for(program("Y[i] = X[i] / 3", X=[64]))
    assert "fdiv <" not in code_for({"op": "softmax", "m": 4, "n": 512})
    strict = {"program": "Y[i] = X[i] / 3", "inputs": {"X": [64]}, "numerics": {"rewrites": False}}
    assert "fdiv" in code_for(strict)


@pytest.mark.parametrize("scale", [1e-41, 1, 49, 8e37])
def test_a_row_divides_by_its_sum_at_any_scale(scale):
    workload = program("Y[i,j] = X[i,j] / sum[k](X[i,k])", X=[3, 4])
    x = np.float32([[1, 2, 0, 1], [0, 1, 0, 0], [1, 1, 1, 0]]) * np.float32(scale)
    assert_same_bits(kernel_for(workload)(x), x / x.sum(1, keepdims=True))


def test_schedules_list_the_same_rewrites_whether_or_not_a_division_changes():
    workload = program("Y[i,j] = X[i,j] / t[i]", X=[3, 4], t=[3])
    assert rewrite_choices(build_graph(workload.program)) == [("reciprocals",)]


@pytest.mark.parametrize("length", [49, 1000])
def test_a_constant_row_has_its_value_as_its_mean(length):
    kernel = kernel_for({"op": "layer_norm", "m": 50, "n": length, "eps": 1e-12})
    x = np.repeat(np.arange(50, dtype=np.float32)[:, None], length, 1)
    assert not kernel(x, np.ones(length, np.float32), np.zeros(length, np.float32)).any()


@pytest.mark.parametrize("exponent", [1.3, -1.3, 1.5, 2.5, -2.5, 3, -3])
def test_powers_of_zeros_and_infinities_follow_c(exponent):
    x = np.float32([-np.inf, -1, -0.0, 0, 1, np.inf, np.nan])
    kernel = kernel_for(program(f"Y[i] = X[i] ** {exponent}", X=[len(x)]))
    assert_same_bits(kernel(x), np.power(x, np.float32(exponent)))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(("window", "stride"), [(3, 2), (4, 2), (2, 2), (2, 3), (3, 1)])
def test_a_transposed_convolution_keeps_an_infinity_to_its_own_outputs(window, stride, layout):
    x, w = np.ones((1, 2, 4, 4), np.float32), np.ones((2, 3, window, window), np.float32)
    x[0, 1, 1, 2] = w[0, 2, 0, -1] = np.inf
    expected = np.zeros((1, 3, *[3 * stride + window] * 2), np.float32)
    for c, i, j in np.ndindex(2, 4, 4):
        expected[0, :, i * stride :, j * stride :][:, :window, :window] += x[0, c, i, j] * w[c]
    sizes = {"c": 2, "h": 4, "w": 4, "k": 3, "r": window, "s": window, "stride": stride}
    kernel = kernel_for({"op": "conv_transpose2d", "layout": layout, **sizes})
    order = (0, 1, 2, 3) if layout == "nchw" else (0, 2, 3, 1)
    np.testing.assert_array_equal(kernel(x.transpose(order), w), expected.transpose(order))


@pytest.mark.skipif(host_target().architecture != "x86_64", reason="F16C is an x86 feature")
@pytest.mark.parametrize("features", [["sse2"], ["sse2", "sse4.2", "avx"]])
def test_float16_and_division_are_exact_without_f16c_or_fma(features):
    target = host_target().to_json() | {"features": features}
    halves = np.arange(2**16 - 3, dtype=np.uint16).view(np.float16)
    exact = halves.astype(np.float32)
    midpoints = exact + np.spacing(halves).astype(np.float32) / 2
    floats = np.concatenate([midpoints, np.nextafter(midpoints, 0), exact * 1.0001, [65520, 1e30]])

    def apply(body, x, dtype):
        inputs = {"X": {"shape": x.shape, "dtype": x.dtype.name}}
        task = Task.parse({"program": body, "inputs": inputs, "outputs": {"Y": dtype}}, target)
        schedule = space_for(task.workload.program, task.target).seeds()[0]
        return CpuKernel(Answer(task, schedule, "given"))(x)

    floats = floats.astype(np.float32)
    assert_same_bits(apply("Y[i] = X[i]", halves, "float32"), exact)
    assert_same_bits(apply("Y[i] = X[i]", floats, "float16"), floats.astype(np.float16))
    assert_same_bits(apply("Y[i] = X[i] / 41", halves, "float16"), (exact / 41).astype(np.float16))
