"""Prints the shipped model's scores for some schedules, so that two environments can be compared."""

import json

from cost_model.boosting import matrix_of
from cost_model.prior import shipped_prior
from tensor_ir.task import Task
from tuner.spaces import features_of, space_for

_WORKLOADS = [{"op": "dense", "m": 128, "n": 768, "k": 768}, {"op": "softmax", "m": 64, "n": 512}]


def shipped_scores():
    features = []
    for work in _WORKLOADS:
        task = Task.parse(work, "cpu:avx2")
        seeds = space_for(task.workload.program, task.target).seeds()
        features += [features_of(task.plan(seed)) for seed in seeds]
    return shipped_prior("cpu").errors(matrix_of(features)).tolist()


if __name__ == "__main__":
    print(json.dumps(shipped_scores()))
