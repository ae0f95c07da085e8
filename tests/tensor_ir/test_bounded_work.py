"""Whatever expands is counted: it is refused by name past a limit, and stays small below it."""

import numpy as np
import pytest

from benchmarks.worst_workloads import WORST, balanced_sum, chain, nested
from tensor_ir import limits
from tensor_ir.canonical import describe
from tensor_ir.errors import ScheduleError, WorkloadError
from tensor_ir.graph import build_graph
from tensor_ir.language import parser
from tensor_ir.plan.formula import MAX_STEPS
from tensor_ir.plan.fusion import fuse
from tensor_ir.schedule import PlaceKind, Schedule
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.workload import Workload
from tests.building import kernel_for, program
from tuner.spaces import space_for

RANGE_TEST = "where(0 < @ < 2, 1, 0)"
SHUFFLE = "@[(i % 3) * 20 + i // 3] + 1"
X = np.linspace(-1, 3, 60, dtype=np.float32)
POSITIONS = np.arange(60)


def recurrence(term, stages=1):
    lines = [f"H{n}[t:4,i:1024] = sum[j:1024]({term.replace('@', f'H{n}')})" for n in range(stages)]
    return {"program": lines, "inputs": {"W": [1024, 1024]}}


def one_line(line, length=60):
    return {"program": line, "inputs": {"X": [length]}}


@pytest.mark.parametrize(
    ("description", "limit"),
    [
        (nested(RANGE_TEST, 28), "limit of 4,096 operations; give x a stage of its own"),
        (nested("where(3 > 2 >= @ != 1, 1, 0)", 20), "limit of 4,096 operations"),
        (recurrence("pad(@[t-1,j], 0) * W[j,i]" + " + W[j,i]" * 40), "limit of 100,000 operations"),
        (recurrence("pad(@[t-1,j], 0) * W[j,i]", 50), "limit of 100,000 operations"),
        (recurrence("pad(@[t-1,j], 0) * max[k](W[j,k])"), "reductions; the limit is 256"),
        (one_line(f"Y[i:60] = X[{'(' * 40}i{' * 7 % 60)' * 40}]"), "nested 32 deep"),
        (
            one_line(f"Y[i:60] = clamp(X[{balanced_sum([f'i // {n}' for n in range(2, 200)])}])"),
            "the limit for one index is 256 terms",
        ),
        (one_line(f"Y[i:{'-' * 2000}60] = X[i]"), "nested more than 128 deep"),
        (one_line(f"Y[i] = X[i] + 0x{'f' * 60_000}"), "this number is too large"),
    ],
    ids=range(9),
)
def test_a_program_that_expands_past_a_limit_is_refused_by_name(description, limit, monkeypatch):
    parsed, value = [], parser._Scope.value
    monkeypatch.setattr(parser._Scope, "value", lambda *given: parsed.append(1) or value(*given))
    with pytest.raises(WorkloadError, match=limit):
        Workload.parse(description)
    assert len(parsed) <= len(str(description["program"]))


def test_listing_an_index_to_find_its_range_has_a_limit_for_the_whole_program(monkeypatch):
    monkeypatch.setattr(limits, "LISTED_INDEX_VALUES", 3000)
    read = "X[i - i // 2 * 2]"
    assert Workload.parse(one_line(f"Y[i:1000] = {read}", 2)).outputs[0].shape == (1000,)
    with pytest.raises(WorkloadError, match="limit of 3,000 steps; use clamp"):
        Workload.parse(one_line(f"Y[i:1000] = {read} + {read}", 2))


def test_a_chained_comparison_keeps_the_key_and_the_value_of_its_written_out_form():
    chained = program("Y[i] = where(0 < X[i] + 1 <= i < 40, 1, 0)", X=[60])
    spelt = program("Y[i] = where(0 < X[i] + 1 and X[i] + 1 <= i and i < 40, 1, 0)", X=[60])
    assert chained.key == spelt.key
    np.testing.assert_array_equal(kernel_for(nested(RANGE_TEST, 5))(X), (X > 0) & (X < 2))


@pytest.mark.slow
def test_a_stored_program_reads_back_even_if_its_canonical_text_is_past_the_limits():
    long = Workload.parse(one_line("Y[i]=" + balanced_sum(["X[i]*pi"] * 2100)))
    deep = Workload.parse(one_line("Y[i] = X[i] * (1 - 2)" + " + 1" * (limits.NESTING - 3)))
    assert len(describe(long.program)["program"][0]) > limits.PROGRAM_CHARACTERS
    for workload in (long, deep):
        assert Workload.from_definition("stored", describe(workload.program)).key == workload.key


def halving_tree(levels):
    names = ["X", *(f"S{n}" for n in range(levels))]
    lines = [
        f"{names[n + 1]}[i:{2 ** (levels - n)}] = {names[n]}[2*i] + {names[n]}[2*i+1]"
        for n in range(levels)
    ]
    return {"program": lines, "inputs": {"X": [2 ** (levels + 1)]}}


@pytest.mark.parametrize(
    ("description", "limit"),
    [
        (chain(SHUFFLE, 24), r"an index too large \(the limit is 2,048 terms"),
        (chain("@[(7 * i + 1) % 60]", 70), "an index too large .* nested 64 deep"),
        (chain("clamp(@[i + 1])", 70), "an index too large"),
        (chain("pad(@[1000 * i], 1)", 8), r"an index too large .* 2\*\*48"),
        (chain("@[i] + 1", 120), "the body too large .* 300 deep"),
        pytest.param(
            halving_tree(20), "the body too large .* 20,000 steps", marks=pytest.mark.slow
        ),
    ],
    ids=range(6),
)
def test_the_planner_refuses_to_inline_past_a_limit(description, limit):
    graph = build_graph(Workload.parse(description).program)
    with pytest.raises(ScheduleError, match=limit):
        fuse(graph, frozenset(graph.stage) - graph.output_names, frozenset())


def test_inlining_has_a_limit_for_all_nests_together(monkeypatch):
    monkeypatch.setattr("tensor_ir.plan.fusion.MAX_WORK", 100)
    readers = [f"Y{n}[i] = S[i] * {n + 2}" for n in range(10)]
    graph = build_graph(program("S[i] = X[i]" + " + 1" * 10, *readers, X=[4]).program)
    with pytest.raises(ScheduleError, match="inlining copies more than the limit of 100 terms"):
        fuse(graph, frozenset(["s0"]), frozenset())


def test_a_body_with_nothing_inlined_is_never_too_large(monkeypatch):
    monkeypatch.setattr("tensor_ir.plan.formula.MAX_STEPS", 10)
    graph = build_graph(program("Y[i] = X[i]" + " * 3 + 2" * 10, X=[5]).program)
    (group,) = fuse(graph, frozenset(), frozenset())
    assert len(group.formula.steps) > 10


def repeated(step, times):
    values = X
    for _ in range(times):
        values = step(values)
    return values


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        (chain(SHUFFLE, 24), repeated(lambda v: v[POSITIONS % 3 * 20 + POSITIONS // 3] + 1, 24)),
        (chain("@[(7 * i + 1) % 60]", 70), repeated(lambda v: v[(7 * POSITIONS + 1) % 60], 70)),
        (chain("@[i] + 1", 120), repeated(lambda v: v + 1, 120)),
        pytest.param(halving_tree(14), [2**14, 2**14], marks=pytest.mark.slow),
    ],
    ids=["shuffles", "rotations", "sums", "tree"],
)
def test_the_space_cuts_a_long_chain_into_inlined_runs(description, expected):
    workload = Workload.parse(description)
    space = space_for(workload.program, PRESETS["cpu:avx2"])
    seed = space.seeds()[0]
    inlined = frozenset(s.stage for s in seed.stages if s.place.kind is PlaceKind.INLINE)
    assert len(seed.stages) / 2 < len(inlined) < len(seed.stages) - 1
    for group in fuse(space.graph, inlined, frozenset()):
        assert len(group.formula.steps) < MAX_STEPS / 4
        assert max(index.size for read in group.reads for index in read.indices) < 200
    (shape,) = (tensor.shape for tensor in workload.inputs)
    given = X if shape == X.shape else np.ones(shape, np.float32)
    np.testing.assert_allclose(kernel_for(workload)(given), expected, rtol=1e-5)


def test_padded_reads_whose_inlined_index_would_overflow_give_the_right_answer():
    expected = np.where(POSITIONS == 0, X, 1)
    np.testing.assert_array_equal(kernel_for(chain("pad(@[65536 * i], 1)", 6))(X), expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rewrites": ["pad_stages"] * 33}, "33 rewrites; the limit is 32"),
        ({"stages": [{"stage": "s0", "loops": [["a0", 1, "serial"]] * 257}]}, "the limit is 256"),
        ({"stages": [{"stage": 10**5000}]}, "a stage is given by its name"),
    ],
    ids=range(3),
)
def test_a_schedule_has_limits(change, cause):
    with pytest.raises(ScheduleError, match=cause):
        Schedule.from_json({"version": 1, "threads": 1, "stages": []} | change)


@pytest.mark.slow
@pytest.mark.parametrize("name", WORST)
def test_the_worst_workloads_are_within_the_limits_and_have_a_plan(name):
    space = space_for(Workload.parse(WORST[name]).program, PRESETS["cpu:avx2"].with_threads(1))
    assert space.plan(space.seeds()[0]).run
