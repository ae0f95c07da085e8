"""No GPU schedule changes the answer at any size in a range, and none touches memory past that size."""

import os
import random
from dataclasses import replace

import pytest

from codegen.cuda.compiler import build_gpu, cuda_source
from measure.cases import WrongAnswerError, draw_cases
from measure.gpu.building import planned
from measure.points import edge_points
from search_space.gpu.rules import may_use_tensor_cores
from tensor_ir.plan.pieces import piece_program
from tensor_ir.schedule import LoopKind, Piece
from tensor_ir.targets.gpu import GPU_PRESETS
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tests.codegen.cuda.random_schedules import wild_gpu_schedule
from tests.codegen.test_any_size import LAYERS
from tests.gpu.emulation import EmulatorFault, check_cases, emulated
from tests.random_programs import random_ranged_workload, schedule_from_space
from tuner.lookup import lookup
from tuner.spaces import space_for

# For a longer hunt: SEEDS=1000:2000 pytest tests/codegen/cuda/test_any_size.py
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:3").split(":")))

A100 = GPU_PRESETS["cuda:a100"]
DECODING = {
    "op": "attention",
    "heads": 2,
    "kv_heads": 1,
    "d": 16,
    "causal": True,
    "dtype": "float16",
}
DECODING |= {"m": "t", "n": "p + t", "capacity": 150, "dims": {"t": "1..70", "p": "0..149"}}
HALF_PRODUCT = {"op": "matmul", "m": "1..70", "n": 40, "k": "1..100", "dtype": "float16"}


def check_sizes(workload, schedule, rng):
    program = workload.program
    plan, tensor_cores = planned(program, schedule, A100), may_use_tensor_cores(program, A100)
    binary, points = build_gpu(plan), edge_points(program, plan)
    assert len(binary.usage) == len(binary.launches)
    anywhere = ({n: rng.randint(a, b) for n, a, b in program.sizing.dims} for _ in range(2))
    with emulated(plan) as run:
        for point in [*rng.sample(points, min(len(points), 3)), *program.sizing.valid(anywhere)]:
            try:
                check_cases(run, draw_cases(program.at(point), tensor_cores=tensor_cores), **point)
            except (WrongAnswerError, EmulatorFault) as error:
                pytest.fail(f"at {point}: {error}\n{workload.to_json()}\n{schedule.to_json()}")


def drawn(program, rng):
    """Draws a schedule from the space or from anywhere, and now and then gives it a piece."""

    def one(own):
        return rng.choice([wild_gpu_schedule, schedule_from_space])(space_for(own, A100), rng)

    if not program.sizing or rng.random() < 0.7:
        return one(program)
    name, least, most = rng.choice(program.sizing.dims)
    up_to = ((name, rng.choice([max(least, 1), (least + most + 1) // 2])),)
    return replace(one(program), pieces=(Piece(up_to, one(piece_program(program, up_to))),))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    workload, rng = random_ranged_workload(seed), random.Random(seed)
    check_sizes(workload, drawn(workload.program, rng), rng)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(LAYERS)))
def test_layer(number):
    workload, rng = Workload.parse(LAYERS[number]), random.Random(number + SEEDS.start)
    check_sizes(workload, drawn(workload.program, rng), rng)


@pytest.mark.slow
@pytest.mark.parametrize(("work", "products"), [(HALF_PRODUCT, 1), (DECODING, 2)])
def test_tensor_cores_take_sizes_too(work, products):
    workload, rng = Workload.parse(work), random.Random(SEEDS.start)
    space = space_for(workload.program, A100)
    for schedule in filter(None, (space.sample(rng) for _ in range(500))):
        kinds = [loop.kind for stage in schedule.stages for loop in stage.loops]
        is_fused = len(space.plan(schedule).run) == 1
        if kinds.count(LoopKind.MATRIX) == 3 * products and is_fused:
            return check_sizes(workload, schedule, rng)
    pytest.fail("the space has no such schedule")


def test_a_call_starts_only_the_blocks_that_its_size_needs():
    work = {
        "program": "Y[i,j] = 2 * X[i,j]",
        "inputs": {"X": ["m", 1024]},
        "dims": {"m": [0, 65536]},
    }
    source = cuda_source(lookup(Task.parse(work, A100), None).plan)

    def blocks(rows):
        return sum(launch.blocks for launch in source.sizing.at({"n0": rows}, source.run))

    assert blocks(0) <= blocks(1) <= 32
    assert blocks(65536) == source.run[0].blocks == 2 * blocks(32768)
