"""A stage that is read past its borders, and placed at a tile, covers only that tile and its halo."""

import os
import random

import pytest

from codegen.binary import build
from measure.testbench import Testbench
from tensor_ir.plan.planner import plan
from tensor_ir.schedule import MemoryChoices, Schedule
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.targets.kinds import resolve_target
from tests.building import at, program, stage
from tests.codegen.test_any_schedule import check_schedules
from tests.marks import slow_after
from tuner.spaces import space_for

# For a longer hunt: SEEDS=100:1000 pytest tests/codegen/test_halos.py
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:8").split(":")))
TILES = "a0:8p a1:16 a0:1 a1:4 a1:1v"


def cross(read, size=100):
    taps = " + ".join(read.format(f"T[{at}]") for at in ("y-1,x", "y+1,x", "y,x-1", "y,x+1"))
    return program("T[y,x] = exp(X[y,x])", f"Y[y:{size},x:{size}] = {taps}", X=[size, size])


def tiled(workload, *stages):
    return plan(workload.program, Schedule((), stages, 2), host_target().with_threads(2))


@pytest.mark.parametrize("read", ["pad({}, 0)", "clamp({})"])
def test_a_tile_and_its_halo(read):
    workload, producer = cross(read), stage("s0", "a0:1 a1:4 a1:1v", place=at("s1", 2))
    planned = tiled(workload, producer, stage("s1", TILES))
    assert planned.buffers["s0"].size_bytes == (8 + 2) * (16 + 2) * 4
    Testbench(workload.program).check(build(planned))


def test_a_rolling_buffer_starts_in_the_padding():
    workload, rolling = cross("pad({}, 1)", 37), MemoryChoices(rolling=True)
    producer = stage("s0", "a0:1 a1:4 a1:1v", place=at("s1", 2), memory=rolling)
    planned = tiled(workload, producer, stage("s1", "a0:16p a0:1 a1:4 a1:1v"))
    assert (planned.buffers["s0"].ring, planned.buffers["s0"].size_bytes) == (0, 3 * 37 * 4)
    Testbench(workload.program).check(build(planned))


def test_tiles_that_lie_wholly_in_the_padding_compute_nothing():
    workload = program("T[y,x] = exp(X[y,x])", "Y[y:70,x:90] = pad(T[y-20,x-35], 3)", X=[30, 20])
    producer = stage("s0", "a0:1 a1:4 a1:1v", place=at("s1", 2))
    planned = tiled(workload, producer, stage("s1", TILES))
    assert planned.buffers["s0"].size_bytes == 8 * 16 * 4
    Testbench(workload.program).check(build(planned))


def test_the_halos_of_a_chain_add_up():
    lines = [
        f"S{n}[y:500,x:500] = sum[r:3,s:3](pad({f'S{n - 1}' if n else 'X'}[y+r-1,x+s-1], 0))"
        for n in range(3)
    ]
    workload = program(*lines, X=[500, 500])
    space = space_for(
        workload.program, resolve_target("cpu:avx2", 1)
    )  # whose L2 holds no whole image
    assert min(space.plan(seed).scratch_bytes for seed in space.seeds()) < 500 * 500 * 4 // 2


def random_chain(seed):
    """Stages that read earlier ones through pads and clamps, strided, mirrored and far outside."""
    rng = random.Random(seed)

    def index(axis):
        scale = rng.choice([1, 1, 1, 1, 2, -1])
        return f"{scale}*{axis} + {rng.choice([-9, -2, -1, -1, 0, 1, 1, 2, 7]) + 20 * (scale < 0)}"

    names, lines = ["X"], []
    for number in range(rng.randint(2, 4)):
        border = rng.choice(["pad({}, 0)", "pad({}, 2)", "clamp({})"])
        y, x = index("y"), index("x")
        terms = [
            border.format(f"{names[-1]}[{y} + {n}, {x} - {n}]") for n in range(rng.randint(1, 3))
        ]
        if rng.random() < 0.4:
            terms = [f"sum[r:3]({border.format(f'{names[-1]}[{y} + r, {x}]')})"]
        if rng.random() < 0.3:
            terms.append(f"pad({rng.choice(names)}[y, x], 0)")
        names.append(f"S{number}")
        lines.append(
            f"{names[-1]}[y:{rng.randint(15, 40)},x:{rng.randint(15, 60)}] = {' + '.join(terms)} + y"
        )
    return program(*lines, X=[29, 41])


@pytest.mark.parametrize("seed", slow_after(3, SEEDS))
def test_random_chain(seed):
    check_schedules(random_chain(seed), seed, 6)
