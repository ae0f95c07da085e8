"""The rewrites that save work by algebra or by layout: each is found, saves what it says, and is right."""

import random

import pytest

from codegen.binary import build, llvm_text
from measure.testbench import Testbench
from tensor_ir.plan.planner import graph_for
from tensor_ir.schedule import Schedule
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tests.building import stage
from tests.marks import slow_after
from tuner.spaces import space_for


def program(*lines, dtype="float32", numerics=None, **inputs):
    work = {"program": list(lines), "inputs": inputs, "dtype": dtype}
    return Workload.parse(work | ({"numerics": numerics} if numerics else {})).program


def choices(code):
    return space_for(code, PRESETS["cpu:avx2"]).rewrite_choices


def list_with(code, rewrite):
    (found,) = (rewrites for rewrites in choices(code) if rewrite in rewrites)
    return found


GRAM = "C[i,j] = sum[k](X[i,k] * X[j,k])"
CHAIN = "Y[i,l] = sum[j,k](A[i,j] * B[j,k] * C[k,l])"
CHAIN_INPUTS = {"A": [37, 41], "B": [41, 29], "C": [29, 5]}
COVARIANCE = ("m[i] = mean[k](X[k,i])", "C[i,j] = sum[k]((X[k,i] - m[i]) * (X[k,j] - m[j])) / 40")
COMPLEX = (
    "re[t:301] = sum[k](X[t+k,0] * H[k,0] - X[t+k,1] * H[k,1])",
    "im[t:301] = sum[k](X[t+k,0] * H[k,1] + X[t+k,1] * H[k,0])",
    "Y[t,c:2] = where(c == 0, re[t], im[t])",
)
STRIDED = "Y[c,y:9,x:19] = sum[r,s](pad(X[c,2*y+r-2,2*x+s-2], 0) * W[c,r,s])"
CASES = [
    ("mirror", program(GRAM, X=[131, 37])),
    ("deinterleave", program(STRIDED, X=[3, 17, 37], W=[3, 5, 5])),
    ("share_windows", program("Y[y:41,x:53] = max[r:7,s:6](X[y+r,x+s])", X=[47, 58])),
    ("factor_sums", program(CHAIN, **CHAIN_INPUTS)),
    ("hoist_operands", program(*COVARIANCE, X=[41, 101], dtype="float64")),
    ("mirror", program("D[b,i,j] = min[k](abs(P[b,i,k] - P[b,j,k]))", P=[2, 97, 33])),
    ("mirror", program(GRAM, "N[i,j] = C[i,j] + Z[i,j]", "M[i,j] = Z[i,j] * X[i,0]", X=[99, 32], Z=[99, 99])),
    ("deinterleave", program(*COMPLEX, X=[311, 2], H=[11, 2])),
    ("deinterleave", program("Y[x:50] = max[s:13](X[3*x+s+1] * W[s])", X=[161], W=[13])),
    ("share_windows", program("Y[i,t:301] = mean[k:101](X[i,t+k] ** 2)", X=[3, 401])),
    ("share_windows", program("Y[y:40,x:30] = sum[r:9,s:49](clamp(X[2*y+r-4,x+s-9]))", X=[75, 60])),
    ("share_windows", program("Y[t:900] = min[k:64](X[2*t+k])", X={"shape": [1862], "dtype": "int8"})),
    ("factor_sums", program("Y[i] = sum[j,k](U[i,j] * W[j,k] * V[i,k])", U=[30, 9], W=[9, 21], V=[30, 21])),
    ("factor_sums", program("Y = sum[i,j,k](A[i,j] * 0.5 * exp(B[j,k]) * v[k])", A=[9, 8], B=[8, 7], v=[7])),
]  # fmt: skip


@pytest.mark.parametrize("number", slow_after(5, range(len(CASES))))
def test_no_schedule_under_the_rewrite_changes_the_answer(number):
    rewrite, code = CASES[number]
    part = space_for(code, host_target()).parts[list_with(code, rewrite)]
    rng, bench = random.Random(number), Testbench(code)
    schedules = [part.seeds()[0], *filter(None, (part.sample(rng) for _ in range(3)))]
    assert len(schedules) > 1
    for schedule in schedules:
        bench.check(build(part.plan(schedule)))


@pytest.mark.parametrize(
    ("number", "most_share"), [(2, 0.4), (3, 0.05), (9, 0.3), (10, 0.15), (12, 0.7)]
)
def test_the_rewrite_saves_operations(number, most_share):
    rewrite, code = CASES[number]
    assert graph_for(code, list_with(code, rewrite)).flops < most_share * graph_for(code, ()).flops


def test_a_chain_of_products_starts_at_its_narrow_end():
    graph = graph_for(program(CHAIN, **CHAIN_INPUTS), ("factor_sums",))
    assert [stage.shape for stage in graph.stages] == [(41, 5), (37, 5)]


def test_a_sum_is_not_factored_if_rewrites_may_not_round():
    code = program(CHAIN, **CHAIN_INPUTS, numerics={"rewrites": False})
    assert not any("factor_sums" in rewrites for rewrites in choices(code))


@pytest.mark.parametrize(
    "body",
    ["X[i,k] * Z[j,k]", "X[i,k] - X[j,k]", "X[i,k] * X[j,k] * X[j,0]", "(X[i,k] - X[j,k]) ** 3"],
)
def test_a_result_that_is_not_symmetric_is_not_mirrored(body):
    code = program(f"C[i,j] = sum[k]({body} + 0 * Z[0,0])", X=[128, 64], Z=[128, 64])
    assert not any("mirror" in rewrites for rewrites in choices(code))


def test_the_loops_of_a_mirrored_product_end_at_the_diagonal():
    code = program(GRAM, X=[512, 64])
    part = space_for(code, PRESETS["cpu:avx2"]).parts["mirror",]
    nests = (nest for launch in part.plan(part.seeds()[0]).run for nest in launch.walk())
    (lower,) = (nest for nest in nests if nest.reducer)
    assert 0.5 < lower.space.triangle_share < 0.6


def test_both_factors_of_a_covariance_are_one_stage():
    code = program(*COVARIANCE, X=[41, 101])
    stages = graph_for(code, list_with(code, "hoist_operands")).stages
    assert sum("operand" in stage.name for stage in stages) == 1


def test_windows_with_weights_are_not_shared_and_many_filters_need_no_planes():
    conv = {"op": "conv2d", "c": 8, "h": 64, "w": 64, "k": 16, "r": 7, "s": 7, "stride": 2}
    used = {name for rewrites in choices(Workload.parse(conv).program) for name in rewrites}
    assert not used & {"share_windows", "deinterleave"}


@pytest.mark.parametrize("lanes", [4, 8])
def test_a_padded_read_with_a_stride_is_shuffled_and_not_gathered(lanes):
    work = Workload.parse(
        {"program": "Y[y:5,x:21] = pad(X[y-1,3*x-4], 7)", "inputs": {"X": [3, 53]}}
    )
    schedule = Schedule((), (stage("s0", f"a0:1 a1:{lanes} a1:1v"),), 1)
    assert "gather" not in llvm_text(Task(work, PRESETS["cpu:avx2"]).plan(schedule))
    if lanes <= host_target().lanes("float32"):
        Testbench(work.program).check(build(Task(work, host_target()).plan(schedule)))
