"""The stored model, on simulated timings: a machine on which every pack triples the latency."""

import json
import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib import resources
from pathlib import Path

import pytest

import tilewright as tw
from benchmarks.cases import select_cases
from benchmarks.layers import main_shape
from cost_model.features import FEATURE_LAYOUT
from cost_model.prior import ANALYTICAL, shipped_prior
from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tests.building import matmul
from tests.cost_model.test_calibration import CALIBRATION
from tuner.spaces import feature_names, features_of, space_for
from tuner.training import pretraining
from tuner.training.archive import Measured, append_to_archive, read_archive
from tuner.training.collecting import collect
from tuner.training.corpus import Entry, corpus, family_of
from tuner.training.refreshing import current_prior, load_examples, refresh, refresh_if_due

ROOT = Path(__file__).parents[2]


def simulate(results, sizes, pack_cost=3.0):
    for size in sizes:
        task, rng = Task.parse(matmul(size, 128, 96), "cpu:neon"), random.Random(size)
        space = space_for(task.workload.program, task.target)
        schedules = dict.fromkeys(filter(None, (space.sample(rng) for _ in range(70))))
        trials = [
            Trial(
                s,
                Status.OK,
                features_of(space.plan(s)).estimate_s * (pack_cost if s.stages[0].packs else 1),
            )
            for s in schedules
        ]
        results.register(task)
        results.add_trials(task, trials)


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


@pytest.fixture
def trained(results):
    simulate(results, range(100, 190, 10))
    attempt = refresh(results.learning, "cpu")
    assert attempt.is_accepted and attempt.new.rank_correlation > attempt.old.rank_correlation
    return results


def test_a_lookup_uses_what_the_database_has_taught_and_says_so(db_path, results):
    before = tw.lookup(matmul(400, 128, 96), target="cpu:neon").origin
    assert (before["model"], before["has_trials_from_hardware"]) == ("pretrained", False)
    simulate(results, range(100, 190, 10))
    refresh_if_due(results.learning, "cpu")
    after = tw.lookup(matmul(400, 128, 96), target="cpu:neon").origin
    assert (after["model"], after["has_trials_from_hardware"]) == ("local", True)
    assert tw.lookup(matmul(8, 8, 8), target="cuda:l4").origin["model"] == "pretrained"


def test_a_model_that_ranks_worse_does_not_replace_the_old_one(trained, db_path):
    old = current_prior(trained.learning, "cpu")
    run_sql(
        db_path, "UPDATE trials SET latency_s = 1 / latency_s"
    )  # all it could learn is now wrong
    simulate(trained, [300])
    attempt = refresh(trained.learning, "cpu")
    assert (attempt.held_out, attempt.is_accepted) == (1, False)
    assert current_prior(trained.learning, "cpu") is old


@pytest.mark.slow
def test_a_refresh_waits_for_enough_new_trials_and_for_time(trained):
    tried_to = trained.learning.model("cpu").tried_to
    simulate(trained, [300])
    refresh_if_due(trained.learning, "cpu")
    simulate(trained, range(310, 380, 10))
    refresh_if_due(trained.learning, "cpu", seconds=0.01)
    assert trained.learning.model("cpu").tried_to == tried_to
    refresh_if_due(trained.learning, "cpu")
    assert trained.learning.model("cpu").tried_to > tried_to


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE models SET ubjson = substr(ubjson, 1, 999)",
        "UPDATE models SET ubjson = NULL",
        "UPDATE models SET description = json_set(description, '$.footing', 'features 0')",
    ],
)
def test_a_damaged_or_outdated_model_is_passed_over_and_rebuilt(
    trained, db_path, damage, monkeypatch
):
    monkeypatch.setattr("tuner.training.refreshing._loaded", {})
    run_sql(db_path, damage)
    assert current_prior(trained.learning, "cpu") is shipped_prior("cpu")
    refresh_if_due(trained.learning, "cpu")
    assert current_prior(trained.learning, "cpu").name == "local"


def test_failures_are_learned_from_and_old_features_are_worked_out_again(trained, db_path):
    run_sql(db_path, "UPDATE trials SET status = 'crashed', latency_s = NULL WHERE id % 5 = 0")
    run_sql(db_path, "UPDATE trials SET features = x'00', feature_layout = 0 WHERE id % 2 = 0")
    sample = load_examples(trained.learning, "cpu")[0].sample
    assert sample.values.shape[1] == len(feature_names("cpu"))
    assert sample.costs_s.max() == 2 * max(t for t in sample.latencies_s if t == t)
    assert trained.learning.count_without_features("cpu", FEATURE_LAYOUT) == 0


@pytest.mark.slow
def test_the_model_commands(results, tmp_path):
    def run(*words):
        command = [sys.executable, "-m", "tilewright", "model", *words]
        return subprocess.run(command, capture_output=True, text=True)

    assert (empty := run("train")).returncode == 2 and "no cpu trials" in empty.stderr
    simulate(results, range(100, 160, 10))
    report = json.loads(
        run("eval", "--folds", "3", "--plots", str(tmp_path / "p"), "--json").stdout
    )
    scores = report["models"]
    assert list(scores) == ["analytical", "pretrained", "trained on the other folds"]
    assert (
        scores["trained on the other folds"]["rank_correlation"]
        > scores["pretrained"]["rank_correlation"]
    )
    assert set(report["importance"]) <= set(feature_names("cpu"))
    assert [Path(path).read_bytes()[1:4] for path in report["plots"]] == [b"PNG"] * 3
    assert "and stored" in run("train").stdout


@pytest.mark.slow
def test_collected_trials_come_back_from_a_journal_with_their_conditions(tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.training.collecting.calibration_of", lambda task: CALIBRATION)
    monkeypatch.setattr("tuner.training.collecting.is_disturbed", lambda latency_s: False)
    work = tw.Workload.parse({"op": "dense", "m": 24, "n": 40, "k": 16})
    for measured in collect([Entry(work, 1), Entry(work, 1, has_cold_weights=True)], 4):
        append_to_archive(tmp_path / "journal.xz", measured)
    warm, cold = read_archive(tmp_path / "journal.xz")
    assert (warm.conditions, cold.conditions) == ((CALIBRATION, False), (CALIBRATION, True))
    assert cold.trials and {trial.status for trial in warm.trials + cold.trials} == {Status.OK}


def test_an_archived_task_with_no_trials_is_left_out(tmp_path):
    empty, timed = (Task.parse(matmul(size, 128, 96), "cpu:neon") for size in (32, 64))
    schedule = space_for(timed.workload.program, timed.target).sample(random.Random(0))
    append_to_archive(tmp_path / "journal.xz", Measured(empty, []))
    append_to_archive(tmp_path / "journal.xz", Measured(timed, [Trial(schedule, Status.OK, 1e-5)]))
    assert [one.task.key for one in read_archive(tmp_path / "journal.xz")] == [timed.key]


@pytest.mark.slow
def test_the_shipped_model_is_current_small_and_trained_on_the_corpus_alone():
    """If this fails after a change to the features or the generator, run `make model`."""
    assert shipped_prior("cpu") is not ANALYTICAL
    (layer,) = shipped_prior("cpu").layers
    assert layer.booster.num_features() == len(feature_names("cpu"))
    shipped = resources.files("cost_model").joinpath("pretrained").iterdir()
    assert sum(len(file.read_bytes()) for file in shipped) < 8e6
    archived = read_archive(ROOT / pretraining.ARCHIVE)
    assert layer.trials == sum(len(one.trials) for one in archived) >= 30_000
    workloads = {one.task.workload.key: one.task.workload for one in archived}
    assert workloads.keys() == {entry.workload.key for entry in corpus()}
    assert len(set(map(family_of, workloads.values()))) > 1
    shapes, cases = list(map(main_shape, workloads.values())), select_cases([])
    assert [case.name for case in cases if main_shape(case.workload) in shapes] == []
    assert workloads.keys().isdisjoint(case.workload.key for case in select_cases(["programs"]))
