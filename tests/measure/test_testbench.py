"""Each kind of wrong kernel is caught. They are made by compiling a slightly different program."""

import re
from dataclasses import replace

import pytest

from codegen.binary import build, llvm_text
from measure.cases import WrongAnswerError
from measure.testbench import Testbench
from tensor_ir.targets.host_cpu import host_target
from tests.building import planned, program, stage
from tuner.spaces import space_for


def first_plan(workload):
    space = space_for(workload.program, host_target())
    return space.plan(space.seeds()[0])


@pytest.mark.parametrize("terms", [7, 4096, 32_768, 3_000_001])
def test_a_long_sum_passes_and_one_dropped_term_fails(terms):
    def dot(count):
        return program(f"Y = sum[k:{count}](A[k] * A[k])", A=[terms])

    bench = Testbench(dot(terms).program)
    bench.check(build(first_plan(dot(terms))))
    with pytest.raises(WrongAnswerError, match="1 of 1 checked elements are wrong"):
        bench.check(build(first_plan(dot(terms - 1))))


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ("Y[i:36] = X[i] * 2", "unwritten"),
        ("Y[i:38] = clamp(X[i]) * 2", "wrote outside its buffers"),
        ("Y[i] = X[i] * 2.0001", "37 of 37 checked elements are wrong"),
        ("Y[i] = where(i == 20, 0, X[i] * 2)", r"\[20\] is 0.0, not between"),
    ],
)
def test_wrong_kernels(wrong, cause):
    bench = Testbench(program("Y[i] = X[i] * 2", X=[37]).program)
    with pytest.raises(WrongAnswerError, match=cause):
        bench.check(build(first_plan(program(wrong, X=[37]))))


def test_a_read_past_the_input_is_caught():
    bench = Testbench(program("Y = sum[i](X[i])", X=[37]).program)
    with pytest.raises(WrongAnswerError, match="memory that is not its own"):
        bench.check(build(first_plan(program("Y = sum[i](X[i])", X=[38]))))


def test_a_changed_input_is_caught():
    workload = program("Y[i] = X[i] * 2", X=[37])
    plan = planned(workload, stage("s0", "a0:1"))
    in_place = re.sub(r"(ptr %table, i64) 1\b", r"\1 0", llvm_text(plan))
    with pytest.raises(WrongAnswerError, match="changed an input"):
        Testbench(workload.program).check(build(plan, in_place))


def test_an_overrun_of_scratch_is_caught():
    workload = program("P[i] = X[i] * 2", "Y[i] = P[i] + 1", X=[37])
    binary = build(planned(workload, stage("s0", "a0:1"), stage("s1", "a0:1")))
    with pytest.raises(WrongAnswerError, match="wrote outside its buffers"):
        Testbench(workload.program).check(replace(binary, scratch_bytes=100))


def test_inputs_are_redrawn_until_the_output_says_something():
    bench = Testbench(program("Y[i] = sum[k](log(X[i,k]))", X=[5, 40]).program)
    assert (bench.inputs["in0"] > 0).all()
    with pytest.raises(WrongAnswerError):
        bench.check(build(first_plan(program("Y[i] = sum[k:39](log(X[i,k]))", X=[5, 40]))))
