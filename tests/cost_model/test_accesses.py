"""What the estimate, the features and the rules make of the way that a nest walks through memory."""

import math

import pytest

from cost_model.accesses import access_features
from cost_model.estimate import estimate
from tensor_ir.targets.cpu import PRESETS
from tests.building import matmul, planned, program, stage
from tuner.spaces import space_for

AVX2 = PRESETS["cpu:avx2"]
DOUBLING = program("Y[i,j] = X[i,j] * 2 + b[j]", X=[600, 1000], b=[1000])


@pytest.mark.parametrize(
    ("loops", "run_bytes", "rows"),
    [
        ("a0:1 a1:8 a1:1v", 600 * 4000, 1),
        ("a1:200 a0:1 a1:8 a1:1v", 800, 1),
        ("a1:16 a0:4 a0:1u a1:8u a1:1v", 64, 4),
    ],
)
def test_a_run_ends_where_the_address_jumps(loops, run_bytes, rows):
    plan = planned(DOUBLING, stage("s0", loops), target=AVX2)
    features = access_features(plan, plan.run[0])
    assert features["written_run"] == pytest.approx(math.log2(run_bytes))
    assert features["written_rows"] == rows


def test_a_reload_costs_less_than_a_first_load():
    def cycles_per_byte(workload, loops):
        (launch,) = estimate(planned(workload, stage("s0", loops), target=AVX2)).launches
        return launch.memory_cycles[0] / launch.traffic_bytes[0]

    reloading = cycles_per_byte(matmul(600, 1000, 900), "a0:6 a1:16 | r0:1 a0:1u a1:8u a1:1v")
    assert reloading < cycles_per_byte(DOUBLING, "a0:1 a1:8 a1:1v") / 2


@pytest.mark.parametrize(("is_transposed", "packed"), [(False, [1]), (True, [0, 1])])
def test_the_rules_pack_a_broadcast_operand_only_if_it_is_scattered(is_transposed, packed):
    left, shape = ("A[k,i]", [900, 50]) if is_transposed else ("A[i,k]", [50, 900])
    workload = program(f"C[i,j] = sum[k]({left} * B[k,j])", A=shape, B=[900, 960])
    (product,) = space_for(workload.program, AVX2).seeds()[0].stages
    assert [pack.read for pack in product.packs] == packed
