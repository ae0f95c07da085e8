"""The GPU's corpus, its collection on the stand-in, and a layer trained on simulated timings."""

import itertools
import json
import math
import random
from pathlib import Path

import pytest

from cost_model.prior import ANALYTICAL, layer_from, shipped_prior
from tensor_ir.targets.gpu import GPU_PRESETS
from tensor_ir.targets.host_gpu import host_gpu
from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tensor_ir.workload import Workload
from tests.building import matmul
from tests.gpu.fixtures import nvrtc, stand_in  # noqa: F401
from tuner.spaces import feature_names, features_of, space_for
from tuner.training import gpu_collecting, gpu_pretraining
from tuner.training.archive import Measured, merged, read_archive, write_archive
from tuner.training.gpu_corpus import gpu_corpus

ROOT = Path(__file__).parents[2]


def simulated(size, error):
    """Gives trials whose latency is the estimate times `error` of their plan."""
    task, rng = Task.parse(matmul(size, 768, 512), "cuda:h100"), random.Random(size)
    space = space_for(task.workload.program, task.target)
    schedules = dict.fromkeys(filter(None, (space.sample(rng) for _ in range(60))))
    plans = {schedule: space.plan(schedule) for schedule in schedules}
    latencies_s = {s: features_of(plan).estimate_s * error(plan) for s, plan in plans.items()}
    return Measured(task, [Trial(s, Status.OK, latency_s) for s, latency_s in latencies_s.items()])


def pretrain(monkeypatch, *paths):
    monkeypatch.setattr("sys.argv", ["gpu_pretraining", *map(str, paths)])
    gpu_pretraining.main()


def test_the_corpus_is_always_the_same_and_soon_has_every_kind_in_both_precisions():
    first, again = (list(itertools.islice(gpu_corpus(), 20)) for _ in range(2))
    assert [w.key for w in first] == [w.key for w in again] and len({w.key for w in first}) == 20
    found = {(w.name.rpartition("_")[0], w.inputs[0].dtype) for w in first}
    kinds = ["product", "convolution", "attention", "rows", "elementwise"]
    assert found >= set(itertools.product(kinds, ["float32", "float16"]))


@pytest.mark.slow
def test_every_workload_of_a_long_collection_has_a_schedule():
    for workload in itertools.islice(gpu_corpus(), 120):
        assert space_for(workload.program, GPU_PRESETS["cuda:h100"]).seeds()


def test_a_later_trial_of_a_schedule_replaces_the_earlier():
    task, (first, second, *_), _ = simulated(256, lambda _: 1)
    again = Trial(first.schedule, Status.OK, 9.0)
    assert merged([Measured(task, [first, second]), Measured(task, [again])]) == [
        Measured(task, [again, second])
    ]


@pytest.mark.slow
def test_a_layer_is_shipped_only_if_it_beats_the_estimate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (shipped := Path("cost_model/pretrained")).mkdir(parents=True)
    sizes, added = range(256, 2048, 256), Path("run.jsonl.xz")
    write_archive(
        added, [simulated(n, lambda p: p.geometries[p.run[0].name].threads ** 2) for n in sizes]
    )
    pretrain(monkeypatch, added)
    assert "| trained on the other folds |" in capsys.readouterr().out
    assert sorted(path.name for path in shipped.iterdir()) == [
        "cuda-exemplars.json.xz", "cuda.json", "cuda.ubj",
    ]  # fmt: skip
    description = json.loads((shipped / "cuda.json").read_text())
    layer = layer_from("pretrained", (shipped / "cuda.ubj").read_bytes(), description)
    assert layer.booster.num_features() == len(feature_names("cuda"))
    assert layer.trials == sum(len(t) for _, t, _ in read_archive(gpu_pretraining.ARCHIVE))

    write_archive(added, [simulated(n, lambda _: 1) for n in sizes])  # the estimate is now perfect
    pretrain(monkeypatch, added)
    assert "none is shipped" in capsys.readouterr().out and not any(shipped.iterdir())


@pytest.mark.parametrize(("paths", "cause"), [(["absent.xz"], "is no archive"), ([], "at least 2")])
def test_training_without_trials_says_why(paths, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        pretrain(monkeypatch, *paths)
    assert cause in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.usefixtures("stand_in")
def test_collecting_goes_on_after_a_workload_that_fails(monkeypatch, capsys):
    monkeypatch.setattr(gpu_collecting, "_SLOW_S_PER_TRIAL", math.inf)
    monkeypatch.setattr(gpu_collecting, "_LAST_WAIT_S", math.inf)
    too_large = {"program": "Y[i] = X[i]", "inputs": {"X": [2**25]}}
    works = [matmul(24, 40, 16), too_large, {"op": "softmax", "m": 8, "n": 96}]
    tasks = [Task(Workload.parse(work), host_gpu()) for work in works]
    collected = list(gpu_collecting.collect(tasks, 6, math.inf))
    assert [(task, len(trials)) for task, trials, _ in collected] == [(tasks[0], 6), (tasks[2], 6)]
    assert all(any(trial.latency_s for trial in trials) for _, trials, _ in collected)
    assert "bytes of GPU memory" in capsys.readouterr().err
    assert list(gpu_collecting.collect(tasks, 6, deadline=0)) == []


def test_a_shipped_gpu_layer_is_current():
    """If this fails after a change to the features, run `python -m tuner.training.gpu_pretraining`."""
    is_shipped = (ROOT / "cost_model/pretrained/cuda.json").exists()
    assert (shipped_prior("cuda") is not ANALYTICAL) == is_shipped
    for layer in shipped_prior("cuda").layers:
        assert layer.booster.num_features() == len(feature_names("cuda"))
        assert (ROOT / gpu_pretraining.ARCHIVE).exists()
