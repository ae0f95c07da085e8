"""A measurer that compiles nothing, for tests of what is built on top of measuring."""

import math

from measure.measuring import Measuring
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.trial import Status, Trial


class PretendMeasurer(Measuring):
    """A latency follows from the output's size and the schedule's key. Outputs of 13 rows crash."""

    head_start = 0

    def __init__(self, on_timing_batch):
        self._on_timing_batch = on_timing_batch

    def load(self, program):
        self._shape = program.outputs[0].shape

    def remember(self, trials): ...
    def start(self): ...
    def begin(self, schedules): ...
    def stop(self): ...
    def roofline(self, deadline): ...

    def _latency_s(self, schedule):
        return 1e-8 * math.prod(self._shape) * (1 + int(schedule.key[:4], 16) / 2**20)

    def timing_batches(self, schedules, deadline, enough=math.inf):
        if self._shape[0] == 13:
            yield [Trial(schedule, Status.CRASHED, detail="bad luck") for schedule in schedules]
        else:
            yield [Trial(s, Status.OK, self._latency_s(s), s.key[:16]) for s in schedules]
        self._on_timing_batch()

    def sweep(self, stops, seconds, deadline):
        return [{s: self._latency_s(s) for s in schedules} for _, schedules in stops]

    def race(self, schedules, seconds, deadline):
        return {schedule: [self._latency_s(schedule)] * 3 for schedule in schedules}


class PretendSite:
    is_one_machine = True

    def __init__(self):
        self.on_timing_batch = lambda: None

    def workers(self):
        return {"here": host_target()}

    def measurer(self, task, hardware):
        return PretendMeasurer(lambda: self.on_timing_batch())
