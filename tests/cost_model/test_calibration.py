"""What a calibration changes, and where it is kept."""

import sqlite3
from contextlib import closing

import pytest

import tilewright as tw
from cost_model.conditions import Conditions
from cost_model.machine import rates_of
from tensor_ir.errors import TargetError
from tensor_ir.targets.calibration import Calibration
from tensor_ir.task import Task
from tensor_ir.trial import Roofline
from tuner.spaces import features_of, space_for
from tuner.training.refreshing import prior_for

CALIBRATION = Calibration(2, 3e9, 2, 64, 32, 16, 6, 6, 3000)
STREAM = {"program": "Y[i] = 2 * X[i]", "inputs": {"X": [2**26]}}
ROW = {"op": "dense", "m": 1, "n": 256, "k": 256}


def estimate_s(work, conditions):
    task = Task.parse(work, "cpu:neon", 2)
    space = space_for(task.workload.program, task.target)
    return features_of(space.plan(space.seeds()[0]), conditions).estimate_s


def test_slower_memory_slows_only_what_comes_from_memory():
    slow = CALIBRATION._replace(memory_bytes=3, streamed_bytes=3)

    def slowdown(work, is_cold=False):
        before, after = (estimate_s(work, Conditions(own, is_cold)) for own in (CALIBRATION, slow))
        return after / before

    assert slowdown(ROW) == 1
    assert slowdown(STREAM) > 1.5 and slowdown(ROW, is_cold=True) > 1.3


def test_an_absurd_figure_counts_only_up_to_a_limit():
    target = Task.parse(ROW, "cpu:neon").target
    absurd, slow = (CALIBRATION._replace(memory_bytes=rate) for rate in (1e-9, 1))
    assert rates_of(target, absurd).bytes_per_cycle == rates_of(target, slow).bytes_per_cycle


@pytest.mark.parametrize(
    ("multiply_adds", "l1_bytes", "cycles"),
    [(2, 64, 0.5), (1.41, 34.4, 0.5), (1.1, 30, 1), (0.7, 20, 1), (1e9, 1e9, 0.25)],
)
def test_a_busy_sibling_thread_does_not_halve_the_ports(multiply_adds, l1_bytes, cycles):
    measured = CALIBRATION._replace(multiply_adds=multiply_adds, l1_bytes=l1_bytes)
    rates = rates_of(Task.parse(ROW, "cpu:avx2").target, measured)
    assert (rates.operation_cycles, rates.load_cycles) == (cycles, cycles)


def test_it_is_stored_with_its_target_and_changes_no_key(results, db_path):
    task = Task.parse(ROW, "cpu:neon", 2)
    results.register(task)
    assert prior_for(results, task.target).conditions.calibration is None
    results.set_roofline(task.target, Roofline(1e11, 2e10, CALIBRATION))
    assert prior_for(results, task.target).conditions.calibration == CALIBRATION
    assert tw.lookup(ROW, target="cpu:neon", threads=2).target.key == task.target.key

    with closing(sqlite3.connect(db_path)) as connection, connection:
        connection.execute("""UPDATE rooflines SET calibration = '{"threads": "two"}'""")
    assert tw.lookup(ROW, target="cpu:neon", threads=2).match == "predicted"
    assert results.roofline(task.target) is None  # so the next run measures it again


@pytest.mark.parametrize("figure", [0, -1, "3", None, float("nan"), True])
def test_a_figure_that_is_no_speed_is_named(figure):
    with pytest.raises(TargetError, match="l2_bytes"):
        Calibration.from_json(CALIBRATION.to_json() | {"l2_bytes": figure})
