"""`tune_parameters` on made-up spaces with simulated timings, where the optimum is known."""

import math

import numpy as np
import pytest

import tilewright as tw
from cost_model.ranking import _labels
from tuner.parameters.constraints import parse_constraint

SIZES = {
    "x": [2**n for n in range(9)],
    "y": [2**n for n in range(9)],
    "mode": ["plain", "fast", "odd"],
}
FITS = ["x * y <= 1024"]


def latency(config):
    if config["mode"] == "odd":
        return None
    off = abs(math.log2(config["x"] / 64)) + abs(math.log2(config["y"] / 4))
    return (1 + off) * (1 if config["mode"] == "fast" else 1.7)


class Recorder(list):
    def __call__(self, config):
        self.append(config)
        return latency(config)


def test_it_finds_the_optimum_within_the_constraints_without_repeats():
    seen, again = Recorder(), Recorder()
    best = tw.tune_parameters(SIZES, seen, trials=45, seed=3, constraints=FITS)
    assert (best.config, best.latency_s) == ({"x": 64, "y": 4, "mode": "fast"}, 1)
    assert len({tuple(config.values()) for config in seen}) == len(seen) == 45
    assert all(config["x"] * config["y"] <= 1024 for config in seen)
    tw.tune_parameters(SIZES, again, trials=45, seed=3, constraints=FITS)
    assert again == seen


def test_labels_keep_the_order_and_tell_a_gain_from_a_plateaus_noise():
    noise, gain = (_labels(np.array([first, 1.01, 1.02, 3, 9, math.inf])) for first in (1, 0.3))
    assert (np.diff(noise) > 0).all()
    assert gain[1] - gain[0] > noise[1] - noise[0]
    assert np.isfinite(_labels(np.full(8, math.inf))).all()


@pytest.mark.parametrize("count", [1, 2, 14])
def test_a_list_smaller_than_the_budget_is_tried_whole(count):
    configs, seen = [{"x": 2**n, "y": n + 1, "mode": "fast"} for n in range(count)], Recorder()
    best = tw.tune_parameters(configs + configs[:1], seen)
    assert sorted(seen, key=lambda config: config["x"]) == configs
    assert best.config == min(configs, key=latency)


@pytest.mark.slow
def test_a_space_of_a_billion_points_under_tight_constraints():
    space = {name: range(1, 1001) for name in "abc"}
    constraints = ["a % 50 == 0", "b % a == 0", "c < b // 10"]

    def measure(config):
        assert (
            config["a"] % 50 == config["b"] % config["a"] == 0 and config["c"] < config["b"] // 10
        )
        return 1 + abs(config["a"] - 200) + abs(config["c"] - 30)

    assert tw.tune_parameters(space, measure, trials=50, constraints=constraints).latency_s < 10


def test_stored_trials_are_not_repeated_and_another_devices_best_is_only_a_start(db_path):
    def study(device, measure, trials):
        return tw.tune_parameters(SIZES, measure, trials, constraints=FITS, key="k", device=device)

    first, second, elsewhere = Recorder(), Recorder(), []
    best = study("A", first, 40)
    assert study("A", second, 5).latency_s <= best.latency_s
    assert not [config for config in second if config in first]
    assert study("B", lambda config: elsewhere.append(config) or 20.0, 1).latency_s == 20
    assert latency(elsewhere[0]) == min(filter(None, map(latency, first + second)))


def test_nothing_is_stored_without_a_key_and_an_exception_keeps_what_was(db_path):
    tw.tune_parameters(SIZES, latency, trials=8)
    assert not db_path.exists()
    results = iter([1.0, 2.0])
    with pytest.raises(StopIteration):
        tw.tune_parameters(SIZES, lambda _: next(results), key="k", device="d")
    with tw.Study(SIZES, key="k", device="d") as study:
        assert (study.trials, study.best.latency_s) == (2, 1.0)


def test_ask_and_tell_with_several_outstanding():
    with tw.Study({"n": np.arange(6), "tile": [(4, 4), (8, 2)], "flag": [False, True]}) as study:
        asked = study.ask(20) + study.ask(20)
        assert len({tuple(config.values()) for config in asked}) == len(asked) == 24
        assert study.best is None and type(asked[0]["n"]) is int
        for number, config in enumerate(reversed(asked)):
            study.tell(config, [math.inf, np.float32(0.5), None][number] if number < 3 else 1)
        assert study.best == (asked[-2], 0.5)
        with pytest.raises(tw.InputError, match="is not a configuration of this space"):
            study.tell(asked[0] | {"n": 7}, 1.0)


@pytest.mark.parametrize(
    ("configs", "more", "message"),
    [
        ([], {}, "configs is a list of dicts"),
        ([{"x": 1}, {"y": 1}], {}, r"configs\[1\] must be a dict with the keys of the first"),
        ({"x": []}, {}, "x needs a list of 1 to"),
        ({"x": "abc"}, {}, "x needs a list"),
        ({"x": [object()]}, {}, "x cannot be"),
        (SIZES, {"constraints": ["x > 1000"]}, "no configuration was found"),
        (SIZES, {"constraints": ["z > 1"]}, "z is no parameter"),
        (SIZES, {"constraints": ["x >"]}, "cannot be read"),
        (SIZES, {"constraints": ["mode * 2 > 1"]}, "'.*' is not a number"),
        (SIZES, {"constraints": ["9 ** 9 ** 9 > x"]}, "the power is too large"),
        (SIZES, {"constraints": ["open('f')"]}, "is not allowed"),
        (SIZES, {"constraints": ["x.real"]}, "is not allowed"),
        (SIZES, {"constraints": [lambda config: True]}, "a constraint is text"),
        (SIZES, {"key": "k"}, "needs both key and device"),
        (SIZES, {"trials": 0}, "trials must be from 1"),
    ],
)
def test_bad_input_is_named(configs, more, message):
    with pytest.raises(tw.InputError, match=message):
        tw.tune_parameters(configs, latency, **more)


def test_a_bad_latency_and_all_failures_are_named():
    with pytest.raises(
        tw.InputError, match="must be seconds above 0, or None for a failure, not -1"
    ):
        tw.tune_parameters(SIZES, lambda _: -1)
    with pytest.raises(tw.TuningError, match="all 15 configurations that were tried failed"):
        tw.tune_parameters(SIZES, lambda _: None, trials=15)


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("32 <= x * y < 64", True),
        ("x % (y - 4) == 0", False),
        ("mode in ('fast', 'odd') and not x > 8", True),
        ("(x if mode == 'plain' else -y) == -min(x, abs(y))", True),
        ("x // 3 + x / 16 == 2.5 or mode > 1", True),
    ],
)
def test_constraints_mean_what_they_do_in_python(text, holds):
    assert parse_constraint(text, SIZES).holds({"x": 8, "y": 4, "mode": "fast"}) is holds
