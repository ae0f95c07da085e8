"""Compares one kernel for a range of lengths with a kernel that was tuned for each length.

    python -m benchmarks.ranges [dense layer_norm attention] [--seconds 60] [--each-seconds 10]

The fixed kernels are tuned in a database of their own, so neither side learns from the other. Both are
called from Python with `out=`, in alternating rounds.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.arena import speedup
from measure.lock import machine_lock
from measure.timing import race
from tensor_ir.targets.host_cpu import host_target

WORKLOADS: Mapping[str, Mapping[str, Any]] = {
    "dense": {"op": "dense", "n": 3072, "k": 768},
    "layer_norm": {"op": "layer_norm", "n": 768},
    "attention": {"op": "attention", "heads": 12, "d": 64},
}
LENGTHS = (1, 2, 3, 7, 13, 24, 45, 64, 100, 173, 300, 512)
_RACE_S = 1.0


def _call(kernel: tw.Kernel, inputs: Mapping[str, Any]) -> Callable[[], Any]:
    constants = {t.name: inputs[t.name] for t in kernel.workload.inputs if t.constant}
    bound, free = kernel.bind(**constants), [x for n, x in inputs.items() if n not in constants]
    return partial(bound, *free, out=bound(*free))


def compare(ranged: tw.Kernel, fixed: tw.Kernel) -> tuple[float, float]:
    """Gives the fixed kernel's seconds, and the range kernel's share of its speed at its shapes."""
    rng = np.random.default_rng(0)
    inputs = {t.name: rng.standard_normal(t.shape, np.float32) for t in fixed.workload.inputs}
    ours, theirs = _call(ranged, inputs), _call(fixed, inputs)
    np.testing.assert_allclose(ours(), theirs(), rtol=1e-3, atol=1e-3)
    with machine_lock():
        ours_s, theirs_s = race([ours, theirs], _RACE_S)
    return statistics.median(theirs_s), speedup(ours_s, theirs_s)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=60, help="to tune each range for")
    parser.add_argument("--each-seconds", type=float, default=10, help="to tune each length for")
    parser.add_argument("--folder", type=Path, help="keeps the databases; fixed kernels are reused")
    options = parser.parse_args(arguments)
    print(host_target())
    with tempfile.TemporaryDirectory() as temporary:
        ranges_db, fixed_db = (
            Path(temporary, "ranges.db"),
            Path(options.folder or temporary, "fixed.db"),
        )
        for name in options.names:
            workload, shares = WORKLOADS[name], []
            ranged = tw.tune({**workload, "m": [1, max(LENGTHS)]}, options.seconds, db=ranges_db)
            print(name, "has pieces up to", [piece.up_to[0][1] for piece in ranged.schedule.pieces])
            for length in LENGTHS:
                fixed = tw.lookup({**workload, "m": length}, db=fixed_db)
                if fixed.match != "exact":
                    fixed = tw.tune({**workload, "m": length}, options.each_seconds, db=fixed_db)
                fixed_s, share = compare(ranged, fixed)
                shares.append(share)
                print(f"  {length:4} {fixed_s * 1e6:10.1f} us {share:6.2f}", flush=True)
            print(
                f"  geometric mean {statistics.geometric_mean(shares):.2f}, least {min(shares):.2f}"
            )


if __name__ == "__main__":
    main()
