"""Turns archived trials into training data, with today's features."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

from cost_model.boosting import Sample
from tensor_ir.errors import ScheduleError
from tilewright_runtime.machine import usable_cores
from tuner.collector import collector_paused
from tuner.spaces import features_of
from tuner.training.archive import Measured
from tuner.training.refreshing import Examples

_TRIALS_PER_PROCESS = 5000  # fewer are done before another process has started


def examples_of(measured: Sequence[Measured]) -> list[Examples]:
    """Gives the examples of each task with a trial that ran, without schedules that are no longer legal."""
    processes = min(usable_cores(), sum(len(one.trials) for one in measured) // _TRIALS_PER_PROCESS)
    if processes > 1:
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
            samples = list(pool.map(_sample, measured))
    else:
        samples = list(map(_sample, measured))
    return [
        Examples(m.task, sample, 0, 0)
        for m, sample in zip(measured, samples, strict=True)
        if sample
    ]


@collector_paused()
def _sample(measured: Measured) -> Sample | None:
    features, latencies_s = [], []
    for trial in measured.trials:
        with suppress(ScheduleError):
            features.append(features_of(measured.task.plan(trial.schedule), measured.conditions))
            latencies_s.append(trial.latency_s)
    return Sample.of(features, latencies_s) if any(latencies_s) else None
