"""How close a kernel comes to a full tune with no measuring, and with 16 trials.

python -m benchmarks.prediction LAYERS_FOLDER

The workloads are a seeded sample of real networks' layers, and the programs that no rule was written
for. The shipped model was trained on none of them, and each one starts from an empty database.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import tilewright as tw
from benchmarks.cases import PROGRAMS, read_cases
from benchmarks.layers import unseen_layers
from benchmarks.schedules import kept_tune, relative_speeds
from benchmarks.tables import print_header, print_row
from tensor_ir.task import Task
from tensor_ir.workload import Workload


def speeds(
    workload: Workload, seconds: float, threads: int, keep: Path, trials: int
) -> list[float]:
    """Gives the speeds of the predicted kernel and of a brief tune's, over that of the full tune's."""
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
    parser.add_argument("--programs", type=int, help="only the first so many")
    parser.add_argument("--seconds", type=float, default=20, help="of the full tune")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0, help="of the sample of layers")
    parser.add_argument("--trials", type=int, default=16, help="of the brief tune; 0 leaves it out")
    parser.add_argument(
        "--keep", type=Path, default=Path("build/prediction"),
        help="where the full tunes' winners go; a later run takes them from there",
    )  # fmt: skip
    options = parser.parse_args()
    groups = {
        "layers": unseen_layers(options.folder, options.layers, options.seed),
        "programs": [case.workload for case in read_cases(PROGRAMS)[: options.programs]],
    }
    print_header("workload", "predicted", f"after {options.trials} trials")
    for group, workloads in groups.items():
        rows = []
        for workload in workloads:
            rows.append(
                speeds(workload, options.seconds, options.threads, options.keep, options.trials)
            )
            print_row(workload.name, *rows[-1])
        for name, summary in (("geometric mean", statistics.geometric_mean), ("lowest", min)):
            print_row(f"**{group}, {name}**", *map(summary, zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
