"""Quality against tuning time, beside TVM MetaSchedule.

python -m benchmarks.metaschedule --plot docs/metaschedule.png

TVM's kernels are kept in --keep, and a later run takes them from there.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import tilewright as tw
from benchmarks.arena import Arena, speedup
from benchmarks.cases import Case, select_cases
from measure.child import Child
from measure.lock import machine_lock
from tilewright.cli.model_plots import import_figure
from tuner.units import format_seconds

_WORKLOADS = ("gemm_1024", "gemm_prime", "conv_3x3", "softmax")
_OUR_SECONDS = (0, 2, 5, 10)  # 0 is a lookup
_HEADLINE_SECONDS, _ROUNDS = 5, 8


class Point(NamedTuple):
    seconds: float
    latencies_s: list[float]  # one for each round


def tvm_curve(case: Case, seconds: float, threads: int, keep: Path) -> list[dict[str, Any]]:
    """After each of its batches: the seconds and trials so far, and the path of the best library."""
    folder = keep.absolute() / f"{case.name}-{seconds:g}s-{threads}"
    if not (folder / "curve.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        child = Child("benchmarks.tvm_tuning:TuningService", {"TVM_NUM_THREADS": str(threads)})
        try:
            with machine_lock():
                child.request("tune", case, seconds, threads, folder, timeout_s=10 * seconds + 600)
        finally:
            child.stop()
    curve = json.loads((folder / "curve.json").read_text())
    return [entry | {"library": str(folder / entry["library"])} for entry in curve]


def compare(
    case: Case, curve: list[dict[str, Any]], threads: int
) -> tuple[list[Point], list[Point]]:
    """Our kernels and theirs. Each of ours is a run of its own from an empty database."""
    with tempfile.TemporaryDirectory() as folder:
        ours = {f"tilewright@{seconds}": f"{folder}/{seconds}.db" for seconds in _OUR_SECONDS}
        for seconds, db in zip(_OUR_SECONDS, ours.values(), strict=True):
            if seconds:
                tw.tune(case.workload, seconds, threads=threads, db=db)
        sources = ours | {f"tvm@{entry['library']}": entry["library"] for entry in curve}
        with Arena(list(sources), threads) as arena:
            rounds = arena.contest(case, sources, _ROUNDS)
    return (
        [Point(seconds, rounds[f"tilewright@{seconds}"]) for seconds in _OUR_SECONDS],
        [Point(entry["seconds"], rounds[f"tvm@{entry['library']}"]) for entry in curve],
    )


def plot(curves: dict[str, tuple[list[Point], list[Point]]], path: Path) -> None:
    figure = import_figure()(figsize=(3 * len(curves), 3), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    for panel, (name, (ours, theirs)) in zip(panels, curves.items(), strict=True):
        for label, points in (("Tilewright", ours), ("TVM MetaSchedule", theirs)):
            speeds = [speedup(point.latencies_s, theirs[-1].latencies_s) for point in points]
            panel.plot([point.seconds for point in points], speeds, "o-", label=label, markersize=4)
        panel.set_xscale("symlog", linthresh=2)
        panel.set_xticks([0, 2, 5, 10, 60, 180], ["0", "2", "5", "10", "60", "180"])
        panel.set(title=name, xlabel="seconds of tuning", xlim=(-0.3, None))
        panel.grid(alpha=0.3)
    panels[0].set(ylabel="speed over that of TVM's last kernel", ylim=(0, None))
    panels[0].legend()
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=_WORKLOADS)
    parser.add_argument("--seconds", type=float, default=180, help="of TVM's tuning")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--keep", type=Path, default=Path("build/metaschedule"))
    parser.add_argument("--plot", type=Path, default=Path("build/metaschedule.png"))
    options = parser.parse_args()
    print(f"| workload | TVM's tuning | its kernel | ours after {_HEADLINE_SECONDS} s | ratio |")
    print("|---|---|---|---|---|")
    curves = {}
    for case in select_cases(options.cases):
        curve = tvm_curve(case, options.seconds, options.threads, options.keep)
        ours, theirs = curves[case.name] = compare(case, curve, options.threads)
        pair = theirs[-1].latencies_s, ours[_OUR_SECONDS.index(_HEADLINE_SECONDS)].latencies_s
        cells = [case.name, "{seconds:.0f} s, {trials} trials".format(**curve[-1])]
        cells += [format_seconds(statistics.median(latencies)) for latencies in pair]
        print("| " + " | ".join(cells) + f" | {speedup(pair[1], pair[0]):.2f} |", flush=True)
    plot(curves, options.plot)


if __name__ == "__main__":
    main()
