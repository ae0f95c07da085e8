"""In these tests timing decides nothing: every right region is used, with the space's first schedule."""

import logging

import pytest

from tests.building import require_module
from tuner.answer import Answer
from tuner.models import building
from tuner.spaces import space_for


class Counts:
    """How often regions have run, their weights have been packed, and kernels have been looked up."""

    runs = packings = lookups = 0


@pytest.fixture
def counts():
    return Counts()


@pytest.fixture
def torch(monkeypatch, counts):
    require_module("torch")
    import torch

    from tilewright.pytorch import judging, report
    from tilewright.pytorch.steps import RegionStep

    run, packed = RegionStep.compiled_results, RegionStep._packed

    def counted_run(step, tensors):
        results = run(step, tensors)
        counts.runs += results is not None
        return results

    def counted_packing(step, weights):
        counts.packings += 1
        return packed(step, weights)

    def first_schedule(task, _results, **_):
        counts.lookups += 1
        return Answer(task, space_for(task.workload.program, task.target).seeds()[0], "predicted")

    def equal_latencies_s(calls):
        for call in calls:
            call()
        return [1.0] * len(calls)

    monkeypatch.setattr(RegionStep, "compiled_results", counted_run)
    monkeypatch.setattr(RegionStep, "_packed", counted_packing)
    monkeypatch.setattr(building, "lookup", first_schedule)
    monkeypatch.setattr(building, "usable_cores", lambda: 1)  # a child would do a real lookup
    monkeypatch.setattr(judging, "latencies_s", equal_latencies_s)
    # pytest adds its handlers to loggers that do not propagate. With any on this one, Dynamo
    # writes out every graph and guard, which takes longer than compiling.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
    torch.default_generator.manual_seed(0)
    torch.compiler.reset()
    report.latest.clear()
    with torch.no_grad():
        yield torch
    report.torch_reports()  # which waits for the background
