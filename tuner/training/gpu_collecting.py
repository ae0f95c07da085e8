"""Measures the GPU corpus on this machine's GPU, for a given time.

python -m tuner.training.gpu_collecting --seconds 180 --output build/gpu-corpus.jsonl.xz

Workloads that the shipped archive or the output already has for this GPU are passed over.
"""

import argparse
import math
import time
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from cost_model.prior import shipped_prior
from measure.gpu.measurer import GpuMeasurer
from tensor_ir.errors import TargetError
from tensor_ir.rounding import ceil_div
from tensor_ir.targets.host_gpu import host_gpu
from tensor_ir.task import Task
from tensor_ir.trial import Status, Trial
from tuner.spaces import exemplars, schedule_search, space_for
from tuner.training.archive import Measured, read_archive, write_archive
from tuner.training.gpu_corpus import gpu_corpus
from tuner.training.gpu_pretraining import ARCHIVE

_TRIALS = 96  # for each workload
_BATCHES = 3  # for each workload; the later ones learn from the earlier
_EFFORT_PER_TRIAL = 5  # less than in tuning, since poor candidates teach as much as good ones
_SLOW_S_PER_TRIAL = 0.25  # for one worker; a workload that takes longer than this is cut short
_LAST_WAIT_S = 1.5  # for the last candidates of a workload, while the other builders are idle
_MOST_FAILED = 5  # workloads in a row, after which the machine is taken to be of no use


def collect(tasks: Iterable[Task], trials: int, deadline: float) -> Iterator[Measured]:
    """Measures one task after another until the deadline. One that fails is reported and left out."""
    measurer, failed = None, 0
    try:
        for task in tasks:
            if time.monotonic() >= deadline or failed == _MOST_FAILED:
                return
            try:
                measurer = measurer or GpuMeasurer(task.workload.program, task.target)
                measured = _search(task, measurer, trials, deadline)
            except Exception:  # time on a GPU is too dear to end the others' turns
                traceback.print_exc()
                failed += 1
            else:
                failed = 0
                yield Measured(task, measured)
    finally:
        if measurer:
            measurer.stop()


def _search(task: Task, measurer: GpuMeasurer, wanted: int, deadline: float) -> list[Trial]:
    """Searches one task in a few batches, with no finals."""
    program, trials = task.workload.program, []
    measurer.load(program)
    with measurer.turn():
        measurer.start()
        space = space_for(program, task.target)
        starts = exemplars(program, space)
        search = schedule_search(space, shipped_prior(task.target.kind), 0, starts)
        enough = time.monotonic() + _SLOW_S_PER_TRIAL * wanted / measurer.width
        size = ceil_div(wanted, _BATCHES)
        effort = math.ceil(_EFFORT_PER_TRIAL * size / space.effort)
        for count in [size] * _BATCHES + [0]:
            batch = search.ask(count, effort) if count and time.monotonic() < enough else []
            if not batch:  # then the outstanding ones are finished
                enough = min(enough, time.monotonic() + _LAST_WAIT_S)
            for group in measurer.timing_batches(batch, deadline, enough):
                trials += group
                for trial in group:
                    if trial.status is not Status.DUPLICATE:
                        search.tell(trial.schedule, trial.latency_s)
    return trials


def _summary(trials: list[Trial]) -> str:
    counts = Counter(trial.status for trial in trials).most_common()
    text = ", ".join(f"{count} {status}" for status, count in counts)
    if best_s := min(filter(None, (trial.latency_s for trial in trials)), default=0):
        text += f"; the best takes {best_s:.3g} s"
    bugs = (t for t in trials if t.status in (Status.WRONG, Status.CRASHED, Status.BUILD_FAILED))
    return text + next((f"; {trial.status}: {trial.detail}" for trial in bugs), "")


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, required=True, help="for measuring")
    parser.add_argument("--output", type=Path, default=Path("build/gpu-corpus.jsonl.xz"))
    parser.add_argument("--trials", type=int, default=_TRIALS, help="for each workload")
    options = parser.parse_args()
    try:
        target = host_gpu()
    except TargetError as error:
        parser.exit(2, f"error: {error}\n")
    measured = read_archive(options.output)
    write_archive(options.output, measured)  # a path that cannot be written should fail now
    done = {task.key for task, *_ in measured + read_archive(ARCHIVE)}
    tasks = (Task(workload, target) for workload in gpu_corpus())
    missing = (task for task in tasks if task.key not in done)
    try:
        for task, trials, _ in collect(missing, options.trials, started + options.seconds):
            done.add(task.key)  # the corpus may draw a workload twice
            if trials:
                measured.append(Measured(task, trials))
                elapsed_s = time.monotonic() - started
                print(f"{elapsed_s:4.0f} s {task.workload.name}: {_summary(trials)}", flush=True)
    finally:
        write_archive(options.output, measured)
    print(
        f"{options.output} has {sum(len(m.trials) for m in measured):,} trials of {len(measured)} tasks"
    )


if __name__ == "__main__":
    main()
