import numpy as np
import pytest
from scipy.signal import lfilter

import tilewright as tw
from codegen.binary import build, llvm_text
from measure.cases import WrongAnswerError
from measure.reference.evaluate import evaluate
from measure.reference.sampling import choose_grids
from measure.testbench import Testbench
from tensor_ir.schedule import INLINE
from tests.building import kernel_for, planned, program, random_inputs, schedule, stage

SCAN = program("S[i,t] = pad(S[i,t-1], 0) + X[i,t]", X=[19, 70])
SKEWED = program("S[i,t] = 0.5 * pad(S[i-1,t+1], 0) + X[i,t]", X=[19, 70])


def recurrent_layer(x, w):
    states = [np.zeros(len(w))]
    for step in x:
        states.append(np.tanh(states[-1] @ w / 8 + step))
    return states[1:]


@pytest.mark.parametrize(
    ("workload", "expected"),
    [
        (SCAN, lambda x: x.cumsum(1)),
        (program("M[t] = maximum(pad(M[t-1], -inf), X[t])", X=[99]), np.maximum.accumulate),
        (
            program(
                "Y[t,c] = X[t,c] + 0.9 * pad(Y[t-1,c], 0) - 0.2 * pad(Y[t-2,c], 0)", X=[50, 21]
            ),
            lambda x: lfilter([1], [1, -0.9, 0.2], x, axis=0),
        ),
        (
            program(
                "T[y,x] = X[y,x] + pad(T[y-1,x], 0) + pad(T[y,x-1], 0) - pad(T[y-1,x-1], 0)",
                X=[9, 11],
            ),
            lambda x: x.cumsum(0).cumsum(1),
        ),
        (
            program(
                "H[t,i] = tanh(mean[j](pad(H[t-1,j], 0) * W[j,i]) + X[t,i])", X=[12, 8], W=[8, 8]
            ),
            recurrent_layer,
        ),
    ],
)
def test_kernel_and_reference_agree_with_numpy(workload, expected):
    inputs = random_inputs(workload)
    np.testing.assert_allclose(kernel_for(workload)(*inputs), expected(*inputs), atol=2e-5)
    by_label = dict(zip((tensor.name for tensor in workload.inputs), inputs, strict=True))
    (held,) = evaluate(
        workload.program,
        {t.name: by_label[workload.labels.tensor(t.name)] for t in workload.program.inputs},
    ).values()
    np.testing.assert_allclose(held.values.value, expected(*inputs), atol=2e-5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("S[t] = pad(S[t+1], 0) + X[t]", r"only read its own earlier elements.*distance \(-1\)"),
        ("S[t] = S[t] + X[t]", r"distance \(0\)"),
        ("S[t] = S[t-1] + X[t]", "use pad"),
        ("S[t] = clamp(S[t-1]) + X[t]", "would read the element itself"),
        ("S[t] = sum[r:2000](pad(S[t-1-r], 0)) + X[t]", "the limit is 1024"),
    ],
)
def test_only_earlier_elements_may_be_read(text, cause):
    with pytest.raises(tw.WorkloadError, match=cause):
        program(text, X=[9])


@pytest.mark.parametrize(
    ("workload", "loops", "cause"),
    [
        (
            SCAN,
            "a1:10p a0:1 a1:1",
            r"the parallel loop on a1 breaks the dependence on pad\(s0\[a0,a1-1\], 0\), at distance \(0, 1\)",
        ),
        (SCAN, "a0:1 a1:4 a1:1v", "the vector loop on a1 breaks"),
        (SKEWED, "a1:1 a0:1", r"the serial loop on a1 breaks .* \(1, -1\)"),
        (SKEWED, "a0:4 a1:8 a0:1 a1:1", "put it inside a serial loop with step 1 on a0"),
    ],
)
def test_an_illegal_schedule_is_refused_with_the_dependence(workload, loops, cause):
    with pytest.raises(tw.ScheduleError, match=cause):
        tw.compile(workload, schedule(workload, stage("s0", loops)), threads=2)


def test_legal_orders():
    for workload, loops in [
        (SCAN, "a1:1 a0:1"),
        (SCAN, "a0:4p a1:4 a1:1u a0:1v"),
        (SKEWED, "a0:1 a1:4 a1:1v"),
    ]:
        Testbench(workload.program).check(build(planned(workload, stage("s0", loops))))


def test_unrolled_steps_take_their_predecessor_from_a_register():
    workload = program("S[t] = pad(S[t-1], 0) + X[t]", X=[64])
    assert llvm_text(planned(workload, stage("s0", "a0:8 a0:1u"))).count("load float") == 8 + 1


def test_a_recurrence_is_not_inlined():
    workload = program("S[t] = pad(S[t-1], 0) + X[t]", "Y[t] = 2 * S[t]", X=[9])
    with pytest.raises(tw.ScheduleError, match="cannot be inlined"):
        planned(workload, stage("s0", place=INLINE), stage("s1", "a0:1"))


def test_a_long_prefix_sum_is_checked_to_its_end():
    def scan(term):
        return program(f"S[t] = pad(S[t-1], 0) + {term}", X=[1_000_000])

    bench = Testbench(scan("X[t]").program)
    with pytest.raises(WrongAnswerError, match=r"\[999990\]"):
        bench.check(build(planned(scan("where(t == 999990, 0, X[t])"), stage("s0", "a0:1"))))


def test_a_long_recurrence_that_is_not_linear_is_checked_from_its_start():
    code = program("S[t] = tanh(pad(S[t-1], 0) + X[t])", X=[1_000_000]).program
    (checked,) = choose_grids(code, np.random.default_rng(0))["s0"].values()
    assert checked[0] == 0 and 1000 < len(checked) < 10_000
