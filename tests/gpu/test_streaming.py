"""The GPU's measurer on the stand-in: what stays outstanding, and when its runner is replaced."""

import math
from dataclasses import replace

import pytest

from measure.gpu.measurer import GpuMeasurer
from tensor_ir.targets.host_gpu import host_gpu
from tensor_ir.trial import Status
from tensor_ir.workload import Workload
from tests.building import matmul
from tests.gpu.fixtures import TextBuildService
from tuner.spaces import space_for

pytestmark = [pytest.mark.slow, pytest.mark.emulated, pytest.mark.usefixtures("stand_in")]
PROGRAM = Workload.parse(matmul(24, 40, 16)).program


class IdleBuildService(TextBuildService):
    """Its first kernel is never launched, so it leaves the output unwritten."""

    has_built = False

    def build(self, *arguments):
        built, is_first, self.has_built = super().build(*arguments), not self.has_built, True
        return built._replace(binary=replace(built.binary, run=())) if is_first else built


def test_a_batch_leaves_work_to_the_builders_and_an_empty_one_finishes_it():
    schedules = space_for(PROGRAM, host_gpu()).seeds()[:3]
    with GpuMeasurer(PROGRAM, host_gpu()) as measurer:
        measurer.begin(schedules[:1])
        trials = [t for group in measurer.timing_batches(schedules, math.inf) for t in group]
        assert (len(trials), measurer.outstanding) == (1, 2)
        trials += [t for group in measurer.timing_batches([], math.inf) for t in group]
        assert {trial.schedule for trial in trials} == set(schedules) and len(trials) == 3
        assert list(measurer.measure(schedules, math.inf, enough=0)) == []
        assert measurer.outstanding == 0


def test_a_wrong_output_is_a_failed_trial_that_keeps_the_runner(monkeypatch):
    monkeypatch.setattr(GpuMeasurer, "build_service", f"{__name__}:IdleBuildService")
    seeds = space_for(PROGRAM, host_gpu()).seeds()
    with GpuMeasurer(PROGRAM, host_gpu()) as measurer:
        (wrong,) = measurer.measure(seeds[:1], math.inf)
        assert wrong.status is Status.WRONG and "unwritten" in wrong.detail
        assert measurer._runner.is_running
        assert [trial.status for trial in measurer.measure(seeds[-1:], math.inf)] == [Status.OK]
