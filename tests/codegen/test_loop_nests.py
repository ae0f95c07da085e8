"""Schedules of loop nests: the legal ones compute what Python does, and the others are refused."""

import contextlib
import ctypes
import mmap
import random
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from benchmarks.polybench.cases import CASES
from cost_model.loops.estimate import Estimator
from tensor_ir.loops.printer import format_loops
from tensor_ir.loops.tree import Kind, Loop, Product, walk
from tests.loop_nests import (
    TARGET,
    as_python,
    assert_same,
    compiled,
    description_of,
    nest_of,
    outcome,
    small_tiles,  # noqa: F401
    space_of,
)
from tests.marks import slow_after
from tests.random_loops import random_arguments, random_function, with_random_change

_FIRST = ["jacobi_2d", "atax", "cholesky"]


def small_case(name):
    case = CASES[name]
    return case.function, case.arguments(13 if name in ("heat_3d", "doitgen") else 29)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("seed", slow_after(4, range(24)))
def test_random_nests_under_random_legal_schedules(seed):
    """Every fourth is exact. The last schedule is whatever the planner lets through of blind changes."""
    rng, is_exact = random.Random(seed), seed % 4 == 0
    source, arguments = random_function(rng), random_arguments(seed)
    space, expected = (
        space_of(nest_of(source, arguments), is_exact),
        outcome(as_python(source), arguments),
    )
    schedules = [space.sample(rng) or space.as_written() for _ in range(2)]
    plans = [*map(space.plan, schedules)]
    for _ in range(12):
        loops = plans[-1].schedule.loops
        changed = replace(
            schedules[0], loops=loops._replace(nests=with_random_change(loops.nests, rng))
        )
        with contextlib.suppress(tw.ScheduleError):
            plans[2:] = [space.plan(changed)]
    for plan in plans:
        assert tw.Schedule.from_json(plan.schedule.to_json()) == plan.schedule
        got = outcome(compiled(plan), arguments)
        assert_same(got, expected, 0 if is_exact else 1e-9, f"{source}\n{format_loops(plan)}")


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("name", slow_after(len(_FIRST), dict.fromkeys([*_FIRST, *CASES])))
def test_polybench_is_right_when_tiled(name):
    function, arguments = small_case(name)
    space = space_of(nest_of(function, arguments))
    schedule = max(space.seeds(), key=lambda seed: len(list(walk(seed.loops.nests))))
    assert_same(
        outcome(compiled(space.plan(schedule)), arguments), outcome(function, arguments), 1e-9
    )


def best_seed(name):
    """Gives the nodes of the seed that the estimate prefers, at the benchmark's size."""
    case = CASES[name]
    small = case.arguments(8)
    arguments = [
        np.broadcast_to(0.0, [case.size] * x.ndim)
        if isinstance(x, np.ndarray)
        else 50
        if isinstance(x, int)
        else x
        for x in small
    ]
    nest = nest_of(case.function, arguments)
    estimator = Estimator(nest, tw.Target.from_json(TARGET.to_json() | {"l3_bytes": 2**24}))
    return list(
        walk(min((seed.loops for seed in space_of(nest).seeds()), key=estimator.seconds).nests)
    )


def test_a_large_stencil_is_tiled_in_time_with_a_skewed_wavefront():
    loops = [node for node in best_seed("jacobi_2d") if isinstance(node, Loop)]
    assert loops[0].kind is Kind.WAVEFRONT
    assert [loop.row_of["s1"] for loop in loops[:3]] == [
        ((1, 0, 0), 0),
        ((2, 1, 0), 1),
        ((2, 0, 1), 1),
    ]


@pytest.mark.parametrize("name", ["syrk", "lu", "cholesky", "trmm"])
def test_triangular_products_reach_the_tensor_generator(name):
    assert any(isinstance(node, Product) for node in best_seed(name))


def between_forbidden_pages(array):
    """Gives a copy of an array of whole pages, such that touching anything beside it is a fault."""
    page, size = mmap.PAGESIZE, array.nbytes
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    copy = memory[page:-page].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.usefixtures("small_tiles")
def test_a_kernel_reads_nothing_beyond_its_tiles():
    function, rng = CASES["syrk"].function, np.random.default_rng(0)
    arguments = [1.5, 1.2, rng.random((64, 64)), rng.random((64, mmap.PAGESIZE // 64))]
    space = space_of(nest_of(function, arguments))
    guarded = [*arguments[:2], *map(between_forbidden_pages, arguments[2:])]
    compiled(space.plan(space.seeds()[0]))(*guarded)
    np.testing.assert_allclose(
        guarded[2],
        1.2 * np.tril(arguments[2])
        + np.triu(arguments[2], 1)
        + 1.5 * np.tril(arguments[3] @ arguments[3].T),
    )


SWEEP = {
    "loops": "def f(A):\n for i in range(1, 9):\n  for j in range(1, 8):\n"
    "   A[i, j] = A[i - 1, j + 1] + A[i, j - 1]",
    "inputs": {"A": [9, 9]},
}
_I, _J = {"rows": {"s0": [1, 0, 0]}}, {"rows": {"s0": [0, 1, 0]}}


def nested(outer, inner, body="s0"):
    return {
        "version": 1,
        "threads": 1,
        "stages": [],
        "loops": {"nests": [outer | {"body": [inner | {"body": [body]}]}]},
    }


ILLEGAL = {
    r"s0 \(line 4\) writes an element of A that a later instance of it reads afterwards": (
        nested(_J, _I)
    ),
    "a parallel loop would run them at the same time": nested(_I | {"kind": "parallel"}, _J),
    "a vector loop would run them at the same time": nested(_I, _J | {"kind": "vector"}),
    "would run the second before the first": nested(_I | {"unroll": 2}, _J),
    "do not fix its 2 counter": nested(_I, _J | {"step": 2}),
    "must hold each of s0 once": nested(_I, _J, "s1"),
    "a number for each of its 2 counter": nested(_I, {"rows": {"s0": [1, 0]}}),
    "has the field loops, and no stages": {"version": 1, "threads": 1, "stages": []},
}  # fmt: skip


@pytest.mark.parametrize("message", ILLEGAL)
def test_an_illegal_schedule_is_refused_with_its_reason(message):
    with pytest.raises(tw.ScheduleError, match=message):
        tw.compile(SWEEP, ILLEGAL[message])


def test_skewing_makes_a_wavefront_legal():
    skewed = nested(_I | {"kind": "wavefront"}, {"rows": {"s0": [1, 1, 0]}})
    kernel, arguments = tw.compile(SWEEP, skewed), [np.arange(81, dtype=np.float32).reshape(9, 9)]
    assert_same(outcome(kernel, arguments), outcome(as_python(SWEEP["loops"]), arguments), 0)
    with pytest.raises(tw.ArgumentError, match=r"A must be float32\[9, 9\], not float64\[9, 9\]"):
        kernel(np.zeros((9, 9)))


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    "case", slow_after(1, ["atax gcc", "syrk gcc", "deriche clang", "lu clang"])
)
def test_the_c_export_computes_the_same(case, tmp_path):
    name, compiler = case.split()
    function, arguments = small_case(name)
    schedule = space_of(nest_of(function, arguments)).seeds()[0]
    source = tw.compile(description_of(function, arguments), schedule, threads=2).export("c", "k")
    (tmp_path / "k.c").write_text(source)
    flags = [
        "-O1",
        "-Wall",
        "-Werror",
        "-shared",
        "-fPIC",
        *(["-fopenmp"] if compiler == "gcc" else []),
    ]
    subprocess.run([compiler, *flags, "k.c", "-o", "k.so", "-lm"], cwd=tmp_path, check=True)
    scratch = ctypes.create_string_buffer(
        int(source.partition("K_SCRATCH_BYTES ")[2].partition("ull")[0])
    )

    def call(*given):
        passed = (
            ctypes.c_double(x) if isinstance(x, float) else ctypes.c_void_p(x.ctypes.data)
            for x in given
        )
        ctypes.CDLL(str(tmp_path / "k.so")).k_run(*passed, scratch)

    assert_same(outcome(call, arguments), outcome(function, arguments), 1e-9)
