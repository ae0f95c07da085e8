"""Rewrites as records: their spelling, their refusals, and that any list of them is right."""

import json
import os
import pickle
import random
from collections import Counter
from dataclasses import replace

import pytest

from codegen.binary import build
from measure.cases import WrongAnswerError
from measure.testbench import Testbench
from search_space.cpu.rules import CpuRules
from search_space.graph_space import GraphSpace
from tensor_ir.errors import ScheduleError
from tensor_ir.graph import build_graph
from tensor_ir.plan.planner import graph_for, plan
from tensor_ir.plan.printer import format_graph
from tensor_ir.rewrites import (
    CPU_SEARCHED,
    GPU_SEARCHED,
    REWRITES,
    Rewrite,
    apply_rewrites,
    lists,
    rewrite_choices,
)
from tensor_ir.rewrites.table import DEFINITIONS, Definition
from tensor_ir.schedule import Schedule
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.workload import Workload
from tests.building import program
from tests.marks import slow_after
from tests.random_programs import random_workload, schedule_from_space, wild_schedule

# For a longer hunt: SEEDS=1000:2000 pytest tests/tensor_ir/test_rewrites.py
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:24").split(":")))

TWO_CONVOLUTIONS = program(
    "H[f,t:22] = sum[c,r](pad(X[c,t+r-1], 0) * U[f,c,r])",
    "Y[f,t:20] = sum[c,r](H[c,t+r] * V[f,c,r])",
    constants=["U", "V"], X=[8, 22], U=[9, 8, 3], V=[10, 9, 3],
)  # fmt: skip
TWO_ATTENTIONS = program(
    "A[i,j] = exp(X[i,j] - max[k](X[i,k]))",
    "B[i,j] = exp(Z[i,j] - max[k](Z[i,k]))",
    "Y[i,d] = sum[j](A[i,j] * V[j,d]) / sum[j](A[i,j]) + sum[j](B[i,j] * V[j,d])",
    X=[5, 192], Z=[5, 192], V=[192, 35],
)  # fmt: skip
LONG_SUM = program("t = sum[i](X[i] / 3)", X=[70_001])


def convolution(**sizes):
    return Workload.parse({"op": "conv2d", "r": 3, "s": 3, "pad": 1} | sizes)


# Random programs are too small for most rewrites, so these give each one something to work on.
REWRITABLE = [
    TWO_CONVOLUTIONS,
    TWO_ATTENTIONS,
    LONG_SUM,
    convolution(c=66, h=5, w=5, k=9, bias=True),
    convolution(c=16, h=7, w=7, k=16, groups=2, dtype="float16"),
    convolution(c=3, h=15, w=13, k=8, r=5, s=5, stride=2),
    convolution(c=70, h=5, w=9, k=12, r=1, s=1, pad=0, dtype="int8"),
    Workload.parse(
        {"op": "conv3d", "c": 8, "d": 7, "h": 6, "w": 6, "k": 8, "t": 3, "r": 3, "s": 3, "pad": 1}
    ),
    program(
        "Y[b,c] = max[y,x:4100](clamp(X[b,c,y,x//4-1])) - max[y,x:4100](clamp(X[b,c,y,x//4-1]))/5",
        X=[2, 3, 2, 1025],
    ),
    program(
        "S[b,h,i,j] = sum[e](Q[b,h,i,e] * K[b,h,j,e]) / 3",
        "E[b,h,i,j] = exp(S[b,h,i,j] - max[k](S[b,h,i,k]))",
        "O[b,h,i,d] = sum[j](E[b,h,i,j] / sum[k](E[b,h,i,k]) * V[b,h,j,d])",
        Q=[2, 2, 3, 5], K=[2, 2, 512, 5], V=[2, 2, 512, 7],
    ),
    program(
        "S[b,h,t] = A[b,h,t] * pad(S[b,h,t-1], 1) + pad(X[b,h,t-2], 0) / 3",
        "Y[t] = maximum(pad(Y[t-1], -inf), sum[b,h](S[b,h,t]))",
        A=[2, 3, 433], X=[2, 3, 433],
    ),
]  # fmt: skip


def stages_after(workload, *rewrites):
    return graph_for(workload.program, rewrites).stage


def test_the_search_uses_the_released_names():
    assert CPU_SEARCHED == (
        "split_reductions", "online_softmax", "flatten_pixels", "winograd_4", "winograd_6",
        "share_windows", "deinterleave", "narrow_lanes",
    )  # fmt: skip
    assert GPU_SEARCHED == (
        "split_in_4", "split_in_16", "split_in_64", "split_in_512",
        "online_softmax_64", "online_softmax_128",
        "parallel_scan_8", "parallel_scan_32", "parallel_scan_128",
        "transpose_operands", "running_softmax",
    )  # fmt: skip
    assert all(str(record) == spelling for spelling, record in REWRITES.items())


@pytest.mark.parametrize(
    ("spelling", "record"),
    [
        ("pad_stages", Rewrite("pad_stages")),
        ("split_in_8", Rewrite("split_in", parameters={"parts": 8})),
        ("winograd_6@s1.sum0", Rewrite("winograd", "s1.sum0", {"size": 6})),
        ("online_softmax@s0", Rewrite("online_softmax", "s0", {"largest_block": 512})),
    ],
)
def test_a_record_has_one_spelling(spelling, record):
    assert str(record) == spelling
    assert {Rewrite.parse(spelling), pickle.loads(pickle.dumps(record))} == {record}


def test_a_schedule_holds_canonical_text_however_it_was_written():
    plain = Schedule(("pad_stages", "online_softmax", "winograd_6@s1"), (), 1)
    others = ("pad_stages", "online_softmax_512", "winograd_06@s1")
    for same in (
        Schedule(others, (), 1),
        Schedule(tuple(map(Rewrite.parse, others)), (), 1),
        Schedule.from_json(plain.to_json() | {"rewrites": list(others)}),
        pickle.loads(pickle.dumps(plain)),
    ):
        assert (same, same.key, hash(same)) == (plain, plain.key, hash(plain))
        assert json.dumps(same.rewrites) == '["pad_stages", "online_softmax", "winograd_6@s1"]'


def test_a_rewrite_from_a_later_release_is_read_and_refused_only_when_planned():
    stored = {"version": 1, "rewrites": ["strassen_2"], "threads": 1, "stages": []}
    schedule = Schedule.from_json(stored)
    assert schedule.to_json() == stored
    with pytest.raises(ScheduleError, match="unknown rewrite 'strassen_2'"):
        plan(LONG_SUM.program, schedule, host_target())


@pytest.mark.parametrize(
    ("rewrites", "cause"),
    [
        (["winogard_6"], "unknown rewrite 'winogard_6'; did you mean winograd"),
        (["winograd"], r"needs its size \(4 or 6\), as in winograd_4"),
        (["winograd_5"], "size of the rewrite winograd must be 4 or 6, not 5"),
        (["split_in_0"], "must be from 2 to 4,096, not 0"),
        (["pad_stages_2"], "too many parameters; pad_stages takes none"),
        (["winograd_6@"], "write one like pad_stages"),
        (["split_in_" + "9" * 10_000], "at most 500 characters"),
        ([6], "unknown rewrite 6"),
        (["winograd_6@s1.tiles"], "no stage s1.tiles at this point.*known: s0, s1"),
        (["winograd_6@s0"], "winograd does not apply to s0"),  # its padding is not yet a stage
        (["share_stages"] * 33, "33 rewrites; the limit is 32"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_list_is_refused_with_the_way_out(rewrites, cause):
    with pytest.raises(ScheduleError, match=cause):
        stages_after(TWO_CONVOLUTIONS, *rewrites)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (("winograd_6",), "unknown rewrite 'winograd_6'; did you mean winograd"),
        (("winograd", None, {"tile": 6}), "has no parameter 'tile'.*known: size"),
        (("winograd", None, {"size": "6"}), "must be 4 or 6, not '6'"),
        (("pad_stages", "s0@s1"), "a stage is given by its id"),
    ],
)
def test_a_bad_record_cannot_be_made(fields, cause):
    with pytest.raises(ScheduleError, match=cause):
        Rewrite(*fields)


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("MAX_REPEATED_OPERATIONS", "more than the limit of 3 operations; list fewer"),
        ("MAX_STAGES_AFTER_REPEAT", "leaves 4 stages, and the limit is 3; list fewer"),
    ],
)
def test_only_repeats_count_against_the_limits(monkeypatch, limit, cause):
    monkeypatch.setattr(lists, limit, 3)
    graph = build_graph(TWO_CONVOLUTIONS.program)
    assert len(apply_rewrites(graph, rewrite_choices(graph)[-1]).stages) > 3
    with pytest.raises(ScheduleError, match=cause):
        apply_rewrites(graph, ["pad_stages"] * 2)


@pytest.mark.parametrize(
    ("replacement", "cause"),
    [
        (lambda stage: [stage, replace(stage)], "one id to two stages s0"),
        (lambda stage: [replace(stage, axes=stage.reduced)], "one id to two axes of s0"),
    ],
)
def test_a_rewrite_that_reuses_an_id_is_refused(monkeypatch, replacement, cause):
    careless = Definition(lambda graph, chosen: graph.with_replaced_stages(chosen, replacement))
    monkeypatch.setitem(DEFINITIONS, "careless", careless)
    with pytest.raises(ScheduleError, match=cause):
        apply_rewrites(build_graph(LONG_SUM.program), ["careless"])


def test_two_convolutions_can_have_different_tiles_or_only_one_any():
    both = stages_after(TWO_CONVOLUTIONS, "pad_stages", "winograd_4@s0", "winograd_6@s1")
    assert (both["s0.tiles"].shape[0], both["s1.tiles"].shape[0]) == (4, 6)
    one = stages_after(TWO_CONVOLUTIONS, "pad_stages", "winograd_6@s1")
    assert "s1.tiles" in one and one["s0"].reducer == "sum"


@pytest.mark.parametrize(
    ("spelling", "line", "shape"),
    [
        ("reciprocals", "@[i] = #[i] / 4", [9]),
        ("pad_stages", "@[i:9] = pad(#[i-1], 0)", [9]),
        ("split_axes", "@[i:8] = #[i//4]", [2]),
        ("merge_axes", "@[i,j] = #[i,j] + 1", [3, 4]),
        ("split_reductions", "@ = sum[i](#[i])", [40_000]),
        ("split_in_3", "@ = sum[i](#[i])", [40_000]),
        ("flatten_pixels", "@[y:7,x:7] = sum[r:3,s:3](#[y+r,x+s])", [9, 9]),
        ("parallel_scan_4", "@[t] = pad(@[t-1], 0) + #[t]", [16]),
    ],
)
def test_a_stage_restricts_a_rewrite_to_itself(spelling, line, shape):
    lines = [line.replace("@", name).replace("#", source) for name, source in ("AX", "BZ")]
    inputs = {"X": shape, "Z": shape}
    twins = Workload.parse({"program": lines, "inputs": inputs, "outputs": ["A", "B"]})
    before, everywhere = stages_after(twins), stages_after(twins, spelling)
    restricted = stages_after(twins, f"{spelling}@s1")
    assert restricted["s0"] == before["s0"] != everywhere["s0"]
    assert restricted["s1"] == everywhere["s1"] != before["s1"]


def test_sharing_drops_the_stage_that_is_named():
    thrice = program("Y[i] = X[i] * sum[j](X[j]) + sum[j](X[j]) / sum[j](X[j])", X=[9])
    assert list(stages_after(thrice, "share_stages@s0.sum2")) == ["s0.sum0", "s0.sum1", "s0"]


def test_online_softmax_is_restricted_by_its_maximum():
    stages = stages_after(TWO_ATTENTIONS, "online_softmax_48@s1.max0")
    assert stages["s1.max0.local"].shape == (5, 4) and stages["s0.max0"].reducer == "max"


def test_a_repeated_rewrite_takes_fresh_ids():
    stages = stages_after(LONG_SUM, "split_in_4", "split_in_2@s0.parts")
    assert [axis.name for axis in stages["s0.parts.parts"].axes] == ["r0.part_2", "r0.part", "row"]
    wide = program("Y[j] = sum[i](X[i,j])", X=[8192, 64])
    rewrites = ("split_in_512", "split_in_4@s0")
    assert list(stages_after(wide, *rewrites)) == ["s0.parts", "s0.parts_2", "s0"]
    check_rewrites(wide, rewrites, random.Random(0))


def random_record(graph, rng):
    name = rng.choice(
        [name for name in DEFINITIONS if name != "running_softmax"]
    )  # only GPUs run it
    # Small values are preferred, since they apply to small programs.
    parameters = {
        one.name: rng.choice(one.values[: rng.choice([4, 100])])
        for one in DEFINITIONS[name].parameters
    }
    return Rewrite(name, rng.choice([None, rng.choice(graph.stages).name]), parameters)


def random_rewrites(workload, rng):
    """Gives up to six records, each of which changes what the earlier ones left."""
    graph, rewrites, wanted = build_graph(workload.program), [], rng.randint(2, 6)
    for _ in range(60):
        record = random_record(graph, rng)
        if (
            rewrites
            and DEFINITIONS[record.name].phase < DEFINITIONS[Rewrite.parse(rewrites[-1]).name].phase
        ):
            continue
        rewritten = record.apply(graph)
        if rewritten.stages != graph.stages:
            graph = rewritten
            rewrites.append(str(record))
        if len(rewrites) == wanted:
            break
    return tuple(rewrites)


def check_rewrites(workload, rewrites, rng):
    space = GraphSpace(
        CpuRules(workload.program, rewrites, host_target().with_threads(2)), Counter()
    )
    schedule = rng.choice([schedule_from_space, wild_schedule])(space, rng)
    stored = Schedule.from_json(json.loads(json.dumps(schedule.to_json())))
    assert stored.rewrites == rewrites
    try:
        Testbench(workload.program).check(build(plan(workload.program, stored, space.target)))
    except WrongAnswerError as error:
        pytest.fail(
            f"{error}\n{workload.to_json()}\n{rewrites}\n{format_graph(space.graph)[:5000]}"
        )


@pytest.mark.parametrize("seed", slow_after(8, SEEDS))
def test_any_list_of_rewrites_is_right(seed):
    rng = random.Random(seed)
    for workload in (REWRITABLE[seed % len(REWRITABLE)], random_workload(seed)):
        check_rewrites(workload, random_rewrites(workload, rng), rng)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_transposed_operands_stay_narrow_and_are_right_on_a_cpu_too(dtype):
    work, rewrites = (
        convolution(c=16, h=5, w=6, k=3, dtype=dtype),
        ("pad_stages", "transpose_operands"),
    )
    graph = graph_for(work.program, rewrites)
    copies = [stage.name for stage in graph.stages if "transposed" in stage.name]
    assert [(graph.shapes[name][-1], graph.dtypes[name]) for name in copies] == [(16, dtype)] * 2
    check_rewrites(work, rewrites, random.Random(0))


def test_different_tiles_in_one_program_are_right():
    rewrites = ("pad_stages", "winograd_4@s0", "winograd_6@s1")
    check_rewrites(TWO_CONVOLUTIONS, rewrites, random.Random(0))
