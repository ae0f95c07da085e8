"""A schedule carries over to a program with other stages, and the shipped winners give every kind a start."""

import pytest

from cost_model.conditions import USUAL_CONDITIONS
from search_space.cpu.grafting import Donor, outlines_of
from tensor_ir.schedule import LoopKind, PlaceKind
from tensor_ir.task import Task
from tuner.backends.cpu.exemplars import exemplars
from tuner.spaces import space_for

PRODUCT = {"program": "C[i,j] = sum[k](A[i,k] * B[k,j])", "inputs": {"A": [96, 64], "B": [64, 96]}}
CONVOLUTION = {"op": "conv2d", "c": 32, "h": 30, "w": 30, "k": 40, "r": 3, "s": 3}
GATED = {
    "program": ["S[i,j] = min[k](abs(A[i,k] - B[k,j]))", "Y[i,j] = S[i,j] * sigmoid(S[i,j])"],
    "inputs": {"A": [192, 80], "B": [80, 192]},
}


def space_of(work):
    task = Task.parse(work, "cpu:avx2", 2)
    return space_for(task.workload.program, task.target)


def register_tile(space, schedule):
    (nest,) = (n for launch in space.plan(schedule).run for n in launch.walk() if n.reducer)
    inner = (LoopKind.UNROLL, LoopKind.VECTOR)
    return sorted((loop.kind, loop.trips) for loop in nest.space.loops if loop.kind in inner)


def test_a_products_tile_goes_to_another_reduction_of_its_form():
    source, space = space_of(PRODUCT), space_of(GATED)
    schedule = source.seeds()[0]
    donor = Donor(*outlines_of(source.graph), "float32", schedule, source.target)
    grafted = next(space.grafted(space.rewrite_choices[0], donor))
    assert register_tile(space, grafted) == register_tile(source, schedule)
    assert grafted.stages[-1].place.kind is PlaceKind.EPILOGUE


@pytest.mark.parametrize("work", [GATED, CONVOLUTION, {"op": "softmax", "m": 300, "n": 500}])
def test_the_shipped_winners_give_legal_starts(work):
    space = space_of(work)
    found = exemplars(space, USUAL_CONDITIONS)
    assert len(found) > 1 and all(map(space.holds, found))
