"""How much of a tuned kernel's speed its exports keep.

python -m benchmarks.exports c      exported C, over our own kernel
python -m benchmarks.exports tvm    TVM running our schedule, over TVM's own three-minute tune

It shares its 20 s tunes with `benchmarks.prediction`, and TVM's with `benchmarks.metaschedule`.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import tilewright as tw
from benchmarks.arena import Arena, speedup
from benchmarks.cases import select_cases
from benchmarks.metaschedule import tvm_curve
from benchmarks.schedules import kept_tune
from db.connection import Database
from db.results import Best, Results
from tensor_ir.task import Task

_TVM_WORKLOADS, _ROUNDS = ["gemm_1024", "gemm_prime", "conv_3x3"], 6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("format", choices=["c", "tvm"])
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--seconds", type=float, default=20, help="of our tune")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--keep", type=Path, default=Path("build/prediction"))
    parser.add_argument("--keep-tvm", type=Path, default=Path("build/metaschedule"))
    options = parser.parse_args()
    is_c = options.format == "c"
    base, *others = names = (
        ["tilewright", "c@gcc", "c@clang"] if is_c else ["tvm", "tvm_export", "tilewright"]
    )
    print(f"| workload | {' | '.join(others)} |\n|---|---|---|")
    rows = []
    with tempfile.TemporaryDirectory() as folder, Arena(names, options.threads) as arena:
        for case in select_cases(options.cases or _TVM_WORKLOADS * (not is_c)):
            task, db = Task.parse(case.workload, threads=options.threads), f"{folder}/tuned.db"
            with Database(db) as database:
                Results(database).register(task)
                Results(database).publish(
                    task, Best(kept_tune(task, options.seconds, options.keep), 1), None
                )
            kernel = tw.lookup(case.workload, threads=options.threads, db=db)
            path = Path(folder, f"{case.name}.{'c' if is_c else 'py'}")
            path.write_text(kernel.export(options.format, prefix="kernel"))
            sources = {
                "tilewright": db,
                "c@gcc": f"gcc:{path}",
                "c@clang": f"clang:{path}",
                "tvm_export": str(path),
            }
            if not is_c:
                sources["tvm"] = tvm_curve(case, 180, options.threads, options.keep_tvm)[-1][
                    "library"
                ]
            rounds = arena.contest(case, sources, _ROUNDS)
            rows.append([speedup(rounds[name], rounds[base]) for name in others])
            print(
                f"| {case.name} | " + " | ".join(f"{ratio:.2f}" for ratio in rows[-1]) + " |",
                flush=True,
            )
    for name, summary in (("geometric mean", statistics.geometric_mean), ("lowest", min)):
        print(
            f"| {name} | "
            + " | ".join(f"{summary(column):.2f}" for column in zip(*rows, strict=True))
            + " |"
        )


if __name__ == "__main__":
    main()
