"""Replicas share a study through the database alone."""

import itertools

import pytest

from db.studies import Result, Studies
from tuner.parameters import report
from tuner.parameters.shared import SharedStudy

DEFINITION = {
    "key": "k",
    "device": "d",
    "configs": {"x": [1, 2, 3, 4]},
    "constraints": [],
    "seed": 0,
}


def test_no_two_callers_hold_one_configuration_and_none_is_lost(database):
    first, second = (SharedStudy(Studies(database), DEFINITION) for _ in range(2))
    held, lapsed = first.ask(2, 600), first.ask(1, -1)
    assert second.ask(1, 600) == lapsed
    rest = second.ask(4, 600)
    assert sorted(config["x"] for config in held + lapsed + rest) == [1, 2, 3, 4]
    assert first.ask(4, 600) == [] and Studies(database).hold("k", "d", held, 600) == []
    second.tell([Result(held[0], 1.0)])
    first.release(held)
    assert second.ask(4, 600) == held[1:] and first.status()["trials"] == 1
    assert report.report(Studies(database), "k", "d")["awaited"] == 3


def test_an_effect_is_told_apart_from_the_values_that_came_with_it(database):
    """`idle` changes nothing, though it was mostly 1 where `x` was slow."""
    grid = itertools.product([1, 2, 4], [0, 1], range(20))
    configs = [{"x": x, "idle": i, "n": n} for x, i, n in grid if n < 2 or i == (x > 1)]
    results = [Result(config, 1e-3 * config["x"]) for config in configs]
    Studies(database).add_all("k", "d", [*results, Result(configs[0] | {"x": 8}, None, "=1\r+2")])
    reported = report.report(Studies(database), "k", "d")
    x, *others = reported["parameters"]
    assert (x["name"], x["importance"]) == ("x", pytest.approx(1, abs=0.01))
    assert [value["factor"] or 0 for value in x["values"]] == pytest.approx([1, 2, 4, 0], rel=0.02)
    assert sorted(len(other["values"]) for other in others) == [2, 12]
    assert (reported["records"], reported["failures"]) == ([(1, 1e-3)], 1)
    assert report.as_csv(Studies(database), "k", "d").endswith("67,8,0,0,,'=1 +2\n")
