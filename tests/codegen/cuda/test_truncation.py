"""Tensor cores truncate as they accumulate. The emulator does too, and the reference allows just that."""

import pytest

from measure.cases import WrongAnswerError, draw_cases
from measure.gpu.running import GpuRunService
from search_space.gpu.rules import may_use_tensor_cores
from tensor_ir.targets.gpu import GPU_PRESETS
from tensor_ir.workload import Workload
from tests.building import matmul, stage
from tests.codegen.cuda.test_generated_code import planned
from tests.gpu.emulation import check_emulated, gpu_cases

IN_FLOAT32 = {
    "dtype": "float16",
    "outputs": {"C": "float32"},
}  # so that no rounding hides the sum's error
ONE_WARP = stage("s0", "| r0:16 a0:16w a1:8w a0:1m a1:1m r0:1m", [(0, 1), (1, 1)])


def product(depth):
    return matmul(16, 8, depth, **IN_FLOAT32)


def gram(depth):
    """Gives X times its transpose. On its diagonal all terms are positive, so their errors add up."""
    return {
        "program": "C[i,j] = sum[k](X[i,k] * X[j,k])",
        "inputs": {"X": [16, depth]},
    } | IN_FLOAT32


@pytest.mark.parametrize("target", ["cuda:h100", pytest.param("cuda:a100", marks=pytest.mark.slow)])
def test_a_long_sum_passes_only_with_the_bound_for_tensor_cores(target):
    work = gram(8192)
    program, plan = Workload.parse(work).program, planned(work, ONE_WARP, target=target)
    check_emulated(plan, gpu_cases(program, plan.target))
    with pytest.raises(WrongAnswerError):
        check_emulated(plan, draw_cases(program))


@pytest.mark.slow
def test_a_product_as_deep_as_a_large_language_models_passes():
    work = Workload.parse(product(28672))
    plan = planned(work, ONE_WARP)
    check_emulated(plan, gpu_cases(work.program, plan.target))


@pytest.mark.parametrize(
    "work", [product(4096), gram(8192), product(28672)], ids=["4096", "gram", "28672"]
)
def test_one_term_dropped_from_any_one_result_is_still_caught(work):
    caught = False
    for case in gpu_cases(Workload.parse(work).program, GPU_PRESETS["cuda:h100"]):
        first, *other = (array.astype(float) for array in case.inputs.values())
        second = other[0] if other else first.T
        result = first @ second
        assert case.mismatch([result.astype("float32")]) is None
        result[3, 3] -= first[3, 77] * second[77, 3]
        caught |= case.mismatch([result.astype("float32")]) is not None
    assert caught


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (product(64), True),
        (matmul(16, 16, 64, numerics={"tf32": True}), True),
        (
            {
                "program": ["H[i,k] = cast(X[i,k], float16)", "C[i,j] = sum[k](H[i,k] * W[k,j])"],
                "inputs": {"X": [16, 64], "W": {"shape": [64, 16], "dtype": "float16"}},
            },
            True,
        ),
        (matmul(16, 16, 64), False),
        (
            {"program": "C = sum[k](X[k] * W[k])", "inputs": {"X": [64], "W": [64]}} | IN_FLOAT32,
            False,
        ),
        ({"op": "layer_norm", "m": 16, "n": 64, "dtype": "float16"}, False),
    ],
    ids=["float16", "tf32", "cast", "float32", "dot", "layer_norm"],
)
def test_only_programs_with_a_product_for_tensor_cores_get_their_bound(work, expected):
    assert may_use_tensor_cores(Workload.parse(work).program, GPU_PRESETS["cuda:h100"]) is expected


def test_the_worker_checks_with_that_bound(stand_in, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "measure.gpu.running.draw_cases",
        lambda _, offset, tensor_cores: asked.append(tensor_cores) or [],
    )
    for work in (product(64), matmul(16, 16, 64)):
        GpuRunService().prepare(Workload.parse(work).program)
    assert asked == [True, False]
