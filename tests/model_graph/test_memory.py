"""The arena never lets two live buffers meet, and reuses what is warm."""

import itertools
import random

import pytest

from model_graph.memory import Lifetime, plan_arena


@pytest.mark.parametrize("most_bytes", [50_000, 50_000_000])
@pytest.mark.parametrize("seed", range(10))
def test_buffers_that_live_together_are_aligned_and_apart(seed, most_bytes):
    rng = random.Random(seed)
    lifetimes = []
    for _ in range(150):
        first, size = rng.randrange(60), rng.choice([0, 1, 64, 100, rng.randrange(most_bytes)])
        lifetimes.append(Lifetime(size, first, first + rng.choice([0, 1, 1, 2, 30])))
    offsets, arena_bytes = plan_arena(lifetimes)
    placed = [(start, life) for start, life in zip(offsets, lifetimes, strict=True) if life[0]]
    for start, life in placed:
        assert start % 64 == 0 and 0 <= start <= arena_bytes - life.size_bytes
    for (start, life), (later_start, other) in itertools.combinations(sorted(placed), 2):
        if life.first <= other.last and other.first <= life.last:
            assert start + life.size_bytes <= later_start
    peak = max(sum(size for size, a, b in lifetimes if a <= n <= b) for n in range(60))
    assert arena_bytes < 2 * peak


@pytest.mark.parametrize(("unit_bytes", "units"), [(64, 6), (2**23, 5)])
def test_warm_places_give_way_where_they_would_waste_megabytes(unit_bytes, units):
    chain = [Lifetime(size * unit_bytes, n, n + 1) for n, size in enumerate([1, 2, 3])]
    assert plan_arena(chain).size_bytes == units * unit_bytes


def test_a_chain_takes_turns_between_two_places():
    arena = plan_arena([Lifetime(1024, n, n + 1) for n in range(1000)])
    assert arena == ([0, 1024] * 500, 2048)


def test_the_gap_that_was_freed_last_is_taken_first():
    cold, between, warm = Lifetime(128, 0, 0), Lifetime(128, 0, 9), Lifetime(128, 0, 1)
    offsets, _ = plan_arena([cold, between, warm, Lifetime(128, 2, 2)])
    assert offsets == [0, 128, 256, 256]


def test_gaps_that_touch_are_joined_and_their_warm_end_is_used():
    cold, warm = Lifetime(128, 0, 0), Lifetime(128, 0, 1)
    assert plan_arena([cold, warm, Lifetime(256, 2, 2)]) == ([0, 128, 0], 256)
    assert plan_arena([cold, warm, Lifetime(64, 2, 2)]) == ([0, 128, 192], 256)


def test_an_old_gap_is_found_before_the_arena_grows():
    small = [Lifetime(64, 0, 1 if n % 2 else 9) for n in range(200)]
    arena = plan_arena([Lifetime(640, 0, 0), *small, Lifetime(640, 2, 2)])
    assert arena.offsets[-1] == 0 and arena.size_bytes == 640 + 200 * 64
