"""Conversions and math functions on a GPU: their instructions, and their accuracy in the emulator."""

import re

import numpy as np
import pytest

from measure.reference.functions import FUNCTIONS, cast
from tensor_ir.plan.planner import graph_for
from tensor_ir.schedule import INLINE
from tensor_ir.workload import Workload
from tests.building import stage
from tests.codegen.cuda.test_generated_code import check, disassembly, kernels, planned, predicted
from tests.codegen.cuda.test_indexing import results
from tests.codegen.test_dtypes import EDGES


def elementwise(body, size, dtype="float32", target="cuda:h100", **more):
    """Plans `Y[i] = body` with two elements in each thread."""
    work = {"program": f"Y[i] = {body}", "inputs": {"X": [size]}, "outputs": {"Y": dtype}} | more
    *wide, last = graph_for(Workload.parse(work).program, ()).stage
    stages = *(stage(name, place=INLINE) for name in wide), stage(last, "a0:512b a0:2t a0:1u")
    return planned(work, *stages, target=target)


@pytest.mark.parametrize(("dtype", "name"), [("float16", "F16"), ("bfloat16", "BF16")])
def test_one_instruction_rounds_two_values_to_16_bits(dtype, name, tmp_path):
    code = disassembly(elementwise("X[i]", 512, dtype), tmp_path)
    assert code.count(f"F2FP.{name}.F32.PACK_AB") == 1 and "SETP" not in code


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 90])
def test_bfloat16_is_rounded_to_nearest_even_with_and_without_the_instruction(capability):
    ties = np.uint32([0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0x00008000, 0x7F800001])
    x = np.concatenate([EDGES, ties.view(np.float32)]).astype(np.float32)
    target = elementwise("X[i]", 2, target="cuda:l4").target.to_json() | {"capability": capability}
    for (found,) in results(elementwise("cast(X[i], bfloat16)", len(x), target=target), x):
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(found, np.float32(cast(x, "bfloat16")))


@pytest.mark.parametrize(
    ("body", "dtype", "most"),
    [
        ("exp(X[i] - 1)", "float32", 3),
        ("sigmoid(X[i])", "float32", 10),
        ("erf(X[i])", "float32", 16),
        ("relu(X[i])", "float32", 1),
        ("X[i]", "int32", 1),
    ],
)
def test_a_function_takes_few_float_instructions_and_no_call(body, dtype, most, tmp_path):
    code = disassembly(elementwise(body, 512, dtype), tmp_path)
    assert 0 < len(re.findall(r" (?:F[A-Z2]+|MUFU)[. ]", code)) <= 2 * most and "CALL." not in code


def test_exp_is_quick_only_where_all_are_of_differences_and_rounding_is_allowed():
    def is_quick(body, **more):
        return "quick_exp2" in kernels(elementwise(body, 512, **more))

    assert is_quick("exp(X[i] - X[0])")
    assert not is_quick("exp(X[i] - X[0]) + exp(X[i])")
    assert not is_quick("exp(X[i] - X[0])", numerics={"rewrites": False})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "function", "ulps"),
    [
        # The emulator's units are exact. What the hardware's may add is taken off the bounds here.
        ("erf(X[i])", "erf", lambda x: 3),
        ("sigmoid(X[i])", "sigmoid", lambda x: 2.5),
        ("exp(X[i] - X[0])", "exp", lambda x: 0.6 + 1.25 * np.abs(x)),
        ("relu(X[i])", "relu", lambda x: 0),
    ],
    ids=["erf", "sigmoid", "exp", "relu"],
)
def test_a_function_is_within_its_bound_at_any_size(body, function, ulps):
    sizes = np.concatenate([np.linspace(0, 6, 20_000), np.geomspace(1e-37, 3e38, 20_000)])
    x = np.float32([*sizes, *-sizes, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        wanted = FUNCTIONS[function](np.float64(x))
        rounded = np.float32(wanted)
        allowed = ulps(np.float64(x)) * np.spacing(np.abs(rounded)) + np.finfo(np.float32).tiny
        for (found,) in results(elementwise(body, len(x)), x):
            is_same = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
            assert list(x[~(is_same | (np.abs(found - wanted) <= allowed))][:5]) == []


@pytest.mark.slow
def test_the_reference_allows_for_a_quick_exp_of_whole_numbers():
    work = {"program": "Y[i] = exp(where(X[i] < 0, 0, i) - 80)", "inputs": {"X": [160]}}
    plan = predicted(work)
    assert "quick_exp2" in kernels(plan)
    check(work, plan)
