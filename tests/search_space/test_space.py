import itertools
import random

import pytest

from search_space.cpu.draft import from_schedule, to_schedule
from tensor_ir.schedule import LoopKind, PlaceKind
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.workload import Workload
from tests.building import matmul, program
from tuner.spaces import space_for

CONV = {
    "op": "conv2d",
    "c": 32,
    "h": 28,
    "w": 28,
    "k": 64,
    "r": 3,
    "s": 3,
    "pad": 1,
    "activation": "relu",
}


def space_of(description, preset="cpu:avx2"):
    return space_for(Workload.parse(description).program, PRESETS[preset])


def samples(space, count=150):
    rng = random.Random(0)
    return [schedule for _ in range(count) if (schedule := space.sample(rng))]


def test_the_space_holds_each_kind_of_choice():
    drawn = samples(space_of(CONV | {"numerics": {"rewrites": False}}))
    pads, sums, activations = zip(*(schedule.stages for schedule in drawn), strict=True)
    assert {s.place.kind for s in pads} == {PlaceKind.ROOT, PlaceKind.INLINE, PlaceKind.AT}
    assert {s.place.kind for s in activations} == {PlaceKind.ROOT, PlaceKind.EPILOGUE}
    assert {s.loops[-1].axis for s in sums} >= {"a1", "a3"}
    assert {sum(loop.kind is LoopKind.PARALLEL for loop in s.loops) for s in sums} >= {0, 1, 2}
    assert {pack.depth > 0 for s in sums for pack in s.packs} == {False, True}
    assert {schedule.threads for schedule in drawn} == {1, 2, 4}


@pytest.mark.parametrize("preset", PRESETS)
def test_the_first_seed_fills_the_registers_and_prepacks_constants(preset):
    space = space_of({"op": "dense", "m": 229, "n": 509, "k": 197}, preset)
    plan = space.plan(space.seeds()[0])
    (nest,) = plan.run
    accumulators = nest.space.unrolled[0].trips * nest.space.unrolled[1].trips
    assert space.target.vector_registers / 2 <= accumulators < space.target.vector_registers
    assert nest.space.lanes == space.target.lanes("float32")
    assert nest.epilogue and plan.bind


def test_a_draft_gives_back_the_schedule_that_it_came_from():
    space = space_of(CONV)
    for schedule in samples(space):
        graph = space.parts[schedule.rewrites].graph
        sketch = from_schedule(schedule, graph.stage)
        assert to_schedule(sketch, graph, schedule.rewrites) == schedule


def test_neighbours_are_legal_and_different():
    space = space_of(CONV)
    seed = space.seeds()[0]
    neighbours = list(itertools.islice(space.neighbours(seed, random.Random(0)), 60))
    assert len(set(neighbours)) > 30 and seed not in neighbours
    assert all(map(space.holds, neighbours))


def test_the_space_does_not_depend_on_names():
    spelled = program("out_[p,q] = sum[z](L[p,z] * R[z,q])", L=[70, 90], R=[90, 80])
    assert samples(space_of(spelled), 20) == samples(space_of(matmul(70, 80, 90)), 20)


def test_a_long_sum_is_never_one_chain():
    space = space_of(program("total = sum[i](X[i])", X=[2**24]))
    for schedule in space.seeds() + samples(space, 30):
        nests = (nest for launch in space.plan(schedule).run for nest in launch.walk())
        assert all(loop.trips <= 2**15 for nest in nests for loop in nest.space.loops)
