"""How close a kernel comes to a full tune with no measuring, and with 32 trials.

python -m benchmarks.prediction LAYERS_FOLDER

The workloads are the suite and a seeded sample of real networks' layers. The shipped model was
trained on none of them, and each one starts from an empty database.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import tilewright as tw
from benchmarks.cases import select_cases
from benchmarks.layers import unseen_layers
from benchmarks.schedules import kept_tune, relative_speeds
from tensor_ir.task import Task
from tensor_ir.workload import Workload


def speeds(
    workload: Workload, seconds: float, threads: int, keep: Path, trials: int
) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        kernels = [tw.lookup(workload, threads=threads, db=Path(folder) / "none.db")]
        if trials:
            db = Path(folder) / "brief.db"
            kernels.append(tw.tune(workload, trials=trials, threads=threads, seed=1, db=db))
    task = Task(workload, kernels[0].target)
    schedules = [kept_tune(task, seconds, keep), *(kernel.schedule for kernel in kernels)]
    return relative_speeds(workload, task.target, schedules, 0.3)[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with benchdnn_conv.csv and benchdnn_matmul.csv")
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--seconds", type=float, default=20, help="of the full tune")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0, help="of the sample of layers")
    parser.add_argument("--trials", type=int, default=32, help="of the brief tune; 0 leaves it out")
    parser.add_argument(
        "--keep", type=Path, default=Path("build/prediction"),
        help="where the full tunes' winners go; a later run takes them from there",
    )  # fmt: skip
    options = parser.parse_args()
    workloads = [case.workload for case in select_cases([])]
    workloads += unseen_layers(options.folder, options.layers, options.seed)
    print(f"| workload | predicted | after {options.trials} trials |\n|---|---|---|")
    rows = []
    for workload in workloads:
        rows.append(
            speeds(workload, options.seconds, options.threads, options.keep, options.trials)
        )
        print(f"| {workload.name} | " + " | ".join(f"{s:.2f}" for s in rows[-1]) + " |", flush=True)
    for name, summary in (("geometric mean", statistics.geometric_mean), ("lowest", min)):
        print(
            f"| {name} | " + " | ".join(f"{summary(c):.2f}" for c in zip(*rows, strict=True)) + " |"
        )


if __name__ == "__main__":
    main()
