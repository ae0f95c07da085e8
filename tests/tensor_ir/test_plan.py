"""Planning for a CPU: the nests and buffers that schedules give, and the refusals of illegal ones."""

import pytest

from tensor_ir.errors import ScheduleError
from tensor_ir.graph import build_graph
from tensor_ir.plan.planner import graph_for, plan
from tensor_ir.plan.printer import format_graph, format_plan
from tensor_ir.rewrites import rewrite_choices
from tensor_ir.schedule import INLINE, Schedule
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.workload import Workload
from tests.building import at, epilogue, matmul, planned, program, schedule, stage

AVX2 = PRESETS["cpu:avx2"]
DENSE = Workload.parse({"op": "dense", "m": 20, "n": 32, "k": 40, "activation": "relu"})
BLUR = program("H[y,x:30] = I[y,x] + I[y,x+2]", "V[y:18,x] = H[y,x] + H[y+2,x]", I=[20, 32])


def rewritten(description):
    code = Workload.parse(description).program
    return format_graph(graph_for(code, rewrite_choices(build_graph(code))[0]))


def test_a_1x1_convolution_becomes_a_matrix_product():
    graph = rewritten({"op": "conv2d", "c": 8, "h": 5, "w": 6, "k": 4, "r": 1, "s": 1})
    assert graph == "s0[a1:4,a2_a3:30] = sum[r0:8](in0[r0,a2_a3] * in1[a1,r0])"


def test_groups_become_affine():
    graph = rewritten({"op": "conv2d", "c": 8, "h": 5, "w": 6, "k": 4, "r": 3, "s": 3, "groups": 2})
    assert "a1.hi:2,a1.lo:2" in graph and "//" not in graph


def test_the_printed_nest():
    loops = "a1:16p r0:20 a0:6 | r0:1 a0:1u a1:8u a1:1v"
    result = planned(
        DENSE, stage("s0.sum0", loops, [(1, 0)]), epilogue("s0", "s0.sum0"), target=AVX2
    )
    assert format_plan(result, DENSE.labels).splitlines() == [
        "once, in bind:",
        "  Y.sum0.pack1 = pack W[k,j] as [j:2, k:40, j:16]  # 5 KiB",
        "on each call:",
        "  parallel(2) j over 32 by 16:",
        "    for k over 40 by 20:",
        "      for i over 20 by 6:",
        "        acc = 6 x 2 vectors of 8 in registers, continuing Y[i,j]",
        "        for k over 20:",
        "          unroll i over 6:  # 2 at the edge",
        "            unroll j over 16 by 8:",
        "              vector j over 8:",
        "                acc += X[i,k] * Y.sum0.pack1[j,k]",
        "        Y[i,j] = relu(acc + bias[j])",
    ]
    assert "s0.sum0" not in result.buffers
    assert (result.scratch_bytes, result.bind_inputs) == (0, {"in1"})


def test_a_placed_stage_holds_one_tile_with_its_halo():
    result = planned(
        BLUR, stage("s0", "a0:1 a1:1", place=at("s1", 1)), stage("s1", "a0:4p a0:1 a1:1")
    )
    assert [level.tiles for level in result.buffers["s0"].levels] == [6, 30]
    assert result.run[0].children[0][1].space.ranges["a0"].lengths == (6, 4)


def test_an_inlined_stage_has_no_buffer():
    assert "s0" not in planned(BLUR, stage("s0", place=INLINE), stage("s1", "a0:1 a1:1")).buffers


def test_scratch_is_reused_once_its_reader_is_done():
    chain = program(*(f"s{n + 1}[i] = s{n}[i] + 1" for n in range(8)), s0=[10_000])
    result = planned(chain, *(stage(f"s{n}", "a0:1") for n in range(8)))
    assert 80_000 <= result.scratch_bytes < 90_000


@pytest.mark.parametrize(
    ("loops", "packs", "cause"),
    [
        (
            "a0:10 a0:4 a0:1 a1:1 | r0:1",
            [],
            "step 10 on a0 is not a multiple of the inner step 4; try 12",
        ),
        ("a0:1 a1:2 | r0:1", [], "the last loop on a1 must have step 1"),
        ("a0:1 a1:1 | r0:1 z:1", [], "no axis z; it has a0, a1, r0"),
        ("r0:8p a0:1 a1:1 | r0:1", [], "r0 is reduced, so it cannot be parallel"),
        ("a0:1 a1:1p | r0:1", [], "a parallel loop cannot lie inside a serial loop"),
        ("a0:1 | a1:1 r0:1", [], "accumulate_at must be from 2 to 3"),
        ("a0:1 | r0:1 a1:1v", [], "the target has 8 lanes"),
        ("| r0:1u a0:1u a1:1u", [], "unroll less"),
        ("a0:1 a1:1 | r0:1", [(2, 0)], "no read 2 to pack"),
        ("a0:1 a1:1 | r0:1", [(0, 0), (0, 1)], "packed twice"),
        ("a0:1p a1:1p | r0:1", [(0, 1)], "a depth from 2 to 2, not 1"),
    ],
)
def test_illegal_loops_are_refused_with_the_way_out(loops, packs, cause):
    with pytest.raises(ScheduleError, match=cause):
        planned(matmul(40, 40, 40), stage("s0", loops, packs), target=AVX2)


def test_illegal_places_are_refused():
    fork = program("P[i] = X[i] + 1", "Q[i] = P[i] * 2", "Y[i] = P[i] + Q[i]", X=[9])
    with pytest.raises(ScheduleError, match="s1 reads it outside loop 1 of s2"):
        planned(
            fork, stage("s0", "a0:1", place=at("s2", 1)), stage("s1", "a0:1"), stage("s2", "a0:1")
        )
    with pytest.raises(ScheduleError, match="an output cannot be inlined"):
        planned(BLUR, stage("s0", "a0:1 a1:1"), stage("s1", place=INLINE))
    with pytest.raises(ScheduleError, match="an epilogue needs a reduction"):
        planned(BLUR, stage("s0", "a0:1 a1:1"), epilogue("s1", "s0"))
    with pytest.raises(ScheduleError, match="must list these stages in order: s0, s1"):
        planned(BLUR, stage("s1", "a0:1 a1:1"))
    with pytest.raises(ScheduleError, match="uses 8 threads, but the target has 4"):
        plan(BLUR.program, schedule(BLUR, threads=8), AVX2)


def test_a_schedule_survives_json_and_its_key_is_stable():
    original = schedule(
        DENSE, stage("s0.sum0", "a0:1p a1:8 | r0:1 a1:1v", [(1, 0)]), epilogue("s0", "s0.sum0")
    )
    assert Schedule.from_json(original.to_json()) == original
    assert original.key == "e924ca2521bcdc4d205fa3a30444cfbc"
    with pytest.raises(ScheduleError, match="upgrade Tilewright"):
        Schedule.from_json(original.to_json() | {"version": 2})
