"""The tables of mutators and moves, on both backends."""

import random
from collections import Counter

import pytest

from search_space.cpu import mutators as cpu
from search_space.mutators import Parent, in_weighted_order
from tensor_ir.task import Task
from tests.building import matmul, program
from tuner.spaces import space_for

# Two products of one shape, with an activation between them and a large result.
LAYERS = program(
    "H[i,j] = relu(sum[k,r](X[i,k,r] * V[k,r,j]))",
    "Y[i,j] = sum[k,r](H[i,k] * W[k,r,j] * X[i,k,r])",
    X=[512, 512, 3], V=[512, 3, 512], W=[512, 3, 512],
)  # fmt: skip


def space_of(work, target="cpu:avx2"):
    task = Task.parse(work, target)
    return space_for(task.workload.program, task.target).usual


def parents(space, count=30):
    rng = random.Random(0)
    for schedule in filter(None, (space.sample(rng) for _ in range(count))):
        sketch, contexts = space.rules.opened(space.plan(schedule))
        yield from (Parent(sketch, stage, context) for stage, context in contexts.items())


def test_a_table_is_drawn_by_its_weights_and_without_repeats():
    rng, weights = random.Random(0), {"often": 8, "seldom": 2}
    orders = Counter(tuple(in_weighted_order(weights, rng)) for _ in range(1000))
    assert orders.keys() == {("often", "seldom"), ("seldom", "often")}
    assert 750 < orders["often", "seldom"] < 850


@pytest.mark.parametrize("target", ["cpu:avx2", "cuda:h100"])
def test_every_mutator_and_every_move_changes_something(target):
    space, rng = space_of(LAYERS, target), random.Random(0)
    drawn = list(parents(space))
    for mutator in space.rules.mutators:
        assert any(mutator(p, rng) not in (None, p.sketch) for p in drawn), mutator.__name__
    for move in space.rules.moves:
        # The order of a GPU draft's factors matters, which `repr` shows and `==` does not.
        drafts = ((p.sketch.drafts[p.stage], p.context) for p in drawn)
        assert any(
            repr(new) != repr(old) for old, context in drafts for new in move(old, context)
        ), move.__name__


def test_a_mutator_that_does_not_apply_gives_way(monkeypatch):
    space = space_of(matmul(64, 64, 64))  # one stage, which has nowhere to move
    monkeypatch.setattr(space.rules, "mutators", {cpu.move_stage: 1000, cpu.change_threads: 1})
    seed = space.seeds()[0]
    assert seed.threads == 4
    assert {space.mutate(seed, random.Random(n)).threads for n in range(20)} == {1, 2}


def test_a_nest_may_take_the_tile_of_its_twin():
    twin_of, copied = {"s0.sum0": "s1", "s1": "s0.sum0"}, 0
    for parent in parents(space_of(LAYERS)):
        changed = cpu.copy_twin(parent, random.Random(0))
        if changed and parent.stage in twin_of:
            before, after = parent.sketch.drafts, changed.drafts
            assert (
                after[parent.stage].tile
                == before[twin_of[parent.stage]].tile
                != before[parent.stage].tile
            )
            assert after[parent.stage].outer == before[parent.stage].outer
            copied += 1
    assert copied > 10
    assert not any(
        cpu.copy_twin(p, random.Random(0)) for p in parents(space_of(matmul(64, 64, 64)))
    )
