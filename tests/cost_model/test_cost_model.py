import math
import random

import numpy as np
from scipy.stats import spearmanr

from cost_model.estimate import estimate
from cost_model.features import extract, named_features
from cost_model.model import CostModel
from tensor_ir.targets.cpu import PRESETS
from tensor_ir.workload import Workload
from tests.building import matmul, planned, stage
from tests.random_programs import random_workload
from tuner.spaces import space_for

AVX2 = PRESETS["cpu:avx2"]
TILE = "| r0:1 a0:1u a1:8u a1:1v"


def costs(loops, packs=(), size=1024):
    return estimate(planned(matmul(size, size, size), stage("s0", loops, packs), target=AVX2))


def test_each_classic_step_lowers_the_estimate():
    ladder = [
        costs("a0:1 a1:1 | r0:1"),
        costs("a0:1 a1:8 | r0:1 a1:1v"),
        costs(f"a0:6 a1:16 {TILE}"),
        costs(f"a1:256 r0:256 a0:6 a1:16 {TILE}", [(1, 2)]),
        costs(f"a1:256p r0:256 a0:6 a1:16 {TILE}", [(1, 2)]),
    ]
    latencies = [step.latency_s for step in ladder]
    assert latencies == sorted(set(latencies), reverse=True)


def test_spills_uneven_tasks_and_needless_threads_cost():
    assert (
        costs(f"a0:6 a1:16 {TILE}", size=48).latency_s
        < costs(f"a0:12 a1:16 {TILE}", size=48).latency_s
    )
    assert costs(f"a0:342p a0:6 a1:16 {TILE}").launches[0].speedup < 1.6
    assert costs(f"a0:4 {TILE}", size=16).latency_s < costs(f"a0:4p {TILE}", size=16).latency_s


def test_every_plan_has_the_same_features_and_a_finite_estimate():
    layouts = set()
    for seed in range(25):
        space = space_for(random_workload(seed).program, AVX2)
        for plan in map(space.plan, space.seeds()):
            assert 0 < estimate(plan).latency_s < math.inf
            layouts.add(tuple(named_features(plan, estimate(plan))))
    assert len(layouts) == 1


def test_the_model_learns_what_the_estimate_misses_and_what_fails():
    """On simulated timings: a machine that dislikes packs, and crashes on one thread."""
    space, rng = (
        space_for(Workload.parse(matmul(256, 256, 256)).program, AVX2),
        random.Random(0),
    )
    schedules = [schedule for _ in range(260) if (schedule := space.sample(rng))]
    features = [extract(space.plan(schedule)) for schedule in schedules]
    truth = [
        None if s.threads == 1 else f.estimate_s * (3 if s.stages[0].packs else 1)
        for s, f in zip(schedules, features, strict=True)
    ]
    model = CostModel()
    untrained = np.array(model.predict_s(features[160:]))
    model.train(features[:160], truth[:160])
    trained, held_out = np.array(model.predict_s(features[160:])), np.array(truth[160:], float)
    ran = ~np.isnan(held_out)
    assert spearmanr(trained[ran], held_out[ran])[0] > max(
        0.85, spearmanr(untrained[ran], held_out[ran])[0]
    )
    assert trained[~ran].min() > np.sort(trained[ran])[20]
