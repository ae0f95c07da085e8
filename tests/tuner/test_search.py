"""The search on a made-up space with simulated timings, where the optimum is known."""

import itertools

from cost_model.features import Features
from tuner import finals
from tuner.search import Search


class Cube:
    def __init__(self, side):
        self.side = side

    def seeds(self):
        return [(0, 0, 0)]

    def sample(self, rng):
        return tuple(rng.randrange(self.side) for _ in range(3))

    def neighbours(self, point, rng):
        for axis, step in itertools.product(range(3), (-1, 1)):
            if 0 <= point[axis] + step < self.side:
                yield (*point[:axis], point[axis] + step, *point[axis + 1 :])

    def mutate(self, point, rng):
        return rng.choice([*self.neighbours(point, rng), None])

    def structure(self, point):
        return point[2] // 4


def true_latency(point):
    x, y, z = point
    return None if x == 9 else 1 + ((x - 7) ** 2 + (y - 20) ** 2 + (z - 13) ** 2) / 40


def describe(point):
    """The estimate knows about the first coordinate only."""
    return Features(1 + (point[0] - 7) ** 2 / 40, point)


def run(search, batches):
    asked, phases = [], []
    for _ in range(batches):
        batch = search.ask(10, 150)
        for point in batch:
            search.tell(point, true_latency(point))
        asked += batch
        phases.append(search.phase)
        if search.has_plateaued:
            break
    return asked, list(dict.fromkeys(phases))


def test_it_finds_the_optimum_without_repeats_and_then_stops():
    search = Search(Cube(30), describe)
    asked, phases = run(search, 100)
    assert search.fastest(1) == [(7, 20, 13)]
    assert len(set(asked)) == len(asked) < 450
    assert search.has_plateaued and phases[:2] == ["ranking", "evolution"]


def test_at_the_end_it_descends_from_the_best():
    search = Search(Cube(30), describe)
    search.tell((7, 5, 5), 2.0)
    assert set(search.ask(10, 50, finishing=True)) == set(Cube(30).neighbours((7, 5, 5), None))
    assert search.phase == "descent"


def test_a_seed_fixes_the_candidates():
    first, again, other = (run(Search(Cube(30), describe, seed), 4)[0] for seed in (1, 1, 2))
    assert first == again != other


def test_outstanding_batches_do_not_overlap_and_a_small_space_runs_out():
    search = Search(Cube(2), describe)
    batches = [search.ask(5, 100) for _ in range(3)]
    assert [len(batch) for batch in batches] == [5, 3, 0]
    assert len({point for batch in batches for point in batch}) == 8


def test_finalists_are_compared_within_rounds():
    drifting = {"steady": [1.0, 2.0, 1.5, 1.2], "lucky once": [0.7, 2.2, 1.6, 1.3]}
    assert finals.winner(drifting, None) == "steady"


def test_the_incumbent_stays_unless_it_is_clearly_beaten():
    old = [1.0, 1.4, 1.2, 1.1]
    for factor, expected in ((1.1, "old"), (0.99, "old"), (0.9, "new")):
        assert (
            finals.winner({"old": old, "new": [factor * latency for latency in old]}, "old")
            == expected
        )
