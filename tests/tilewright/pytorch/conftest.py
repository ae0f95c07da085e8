"""In these tests timing decides nothing: every right kernel is used, with the space's first schedule."""

import logging

import pytest

from tensor_ir.task import Task
from tests.building import require_module
from tuner.answer import Answer
from tuner.backends.cpu.kernel import CpuKernel
from tuner.spaces import space_for


class Counts:
    """How often kernels have run, and how often weights have been packed for them."""

    runs = packings = 0


@pytest.fixture
def counts():
    return Counts()


@pytest.fixture
def torch(monkeypatch, counts):
    require_module("torch")
    import torch

    from tilewright.pytorch import layouts, options, program, report

    class CountedKernel(CpuKernel):
        def borrow(self, /, **inputs):
            bound = super().borrow(**inputs)
            counts.packings += 1

            def call(*arguments, out):
                counts.runs += 1
                bound(*arguments, out=out)

            return call

    def look_up(_, workloads, target):
        schedules = (space_for(w.program, target).seeds()[0] for w in workloads)
        pairs = zip(workloads, schedules, strict=True)
        return [CountedKernel(Answer(Task(w, target), s, "predicted")) for w, s in pairs]

    def equal_latencies_s(calls):
        for call in calls:
            call()
        return [1.0] * len(calls)

    monkeypatch.setattr(options.Options, "look_up", look_up)
    monkeypatch.setattr(program, "latencies_s", equal_latencies_s)
    monkeypatch.setattr(layouts, "latencies_s", lambda calls: [1.0, 2.0])
    # pytest adds its handlers to loggers that do not propagate. With any on this one, Dynamo
    # writes out every graph and guard, which takes longer than compiling.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
    torch.default_generator.manual_seed(0)
    torch.compiler.reset()
    report.latest.clear()
    with torch.no_grad():
        yield torch
