"""Tunes each kernel, checks it against plain Numba, and races it against its peers in alternating rounds."""

import argparse
import inspect
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from scipy.linalg import blas, lapack

import tilewright as tw
from benchmarks.polybench import in_c
from benchmarks.polybench.cases import CASES, Case, copied
from tensor_ir.targets.host_cpu import host_target
from tensor_ir.task import Task
from tuner.loops.choosing import Chooser

Kernel = Callable[..., Any]

_ROUNDS, _RACING_S = 5, 4.0  # a contender leaves the race once its calls have taken so long
_SETTLING_S = 0.15  # for the threads of the one before to stop spinning
# The routines work in place on the transpose, which is what Fortran sees.
_LIBRARY: dict[str, Kernel] = {
    "gemm": lambda alpha, beta, C, A, B: blas.dgemm(alpha, B.T, A.T, beta, C.T, overwrite_c=True),
    "syrk": lambda alpha, beta, C, A: blas.dsyrk(alpha, A.T, beta, C.T, trans=1, overwrite_c=True),
    "cholesky": lambda A: lapack.dpotrf(A.T, clean=False, overwrite_a=True),
    "lu": lambda A: lapack.dgetrf(A.T, overwrite_a=True),
}


def _seconds(kernel: Kernel, arguments: list[Any], working: list[Any]) -> float:
    for original, own in zip(arguments, working, strict=True):
        if isinstance(own, np.ndarray):
            own[...] = original
    time.sleep(_SETTLING_S)
    start = time.perf_counter()
    kernel(*working)
    return time.perf_counter() - start


def _race(contenders: dict[str, Kernel], arguments: list[Any]) -> dict[str, float]:
    """Gives each contender's median. A peer that does not agree with us is reported and left out.

    Tuning has checked ours against Numba. The library's routines pivot, so they are not compared.
    """
    working, ours = copied(arguments), copied(arguments)
    contenders["ours"](*ours)
    samples: dict[str, list[float]] = {}
    for name, kernel in contenders.items():
        samples[name] = [_seconds(kernel, arguments, working)]
        pairs = zip(ours, working, strict=True)
        if name != "library" and not all(np.allclose(a, b, rtol=1e-7, atol=1e-9) for a, b in pairs):
            print(f"{name} gives another result for the next kernel, and is left out")
            del samples[name]
    for _ in range(1, _ROUNDS):
        for name, own in samples.items():
            if sum(own) < _RACING_S:
                own.append(_seconds(contenders[name], arguments, working))
    return {name: statistics.median_low(own) for name, own in samples.items()}


def _untiled(case: Case, arguments: list[Any]) -> Kernel:
    """Gives our own best kernel by the estimate that runs one step of time after another."""
    shapes = (list(x.shape) if isinstance(x, np.ndarray) else x for x in arguments)
    inputs = dict(zip(inspect.signature(case.function).parameters, shapes, strict=True))
    task = Task.parse(
        {"loops": inspect.getsource(case.function), "inputs": inputs, "dtype": "float64"}
    )
    chooser = Chooser(task, None)
    seeds = sorted(chooser.space.seeds(), key=chooser.estimate_s)
    plain = next(s for s in seeds if s.loops and getattr(s.loops.nests[0], "step", 1) == 1)
    return tw.compile(task.workload, plain)


def _contenders(
    name: str, case: Case, arguments: list[Any], peers: list[str], folder: Path
) -> dict[str, Kernel]:
    found = {
        peer: in_c.compiled(case.function, arguments, peer, folder)
        for peer in peers
        if peer in in_c.COMPILERS
    }
    if "numba" in peers:
        found["numba"] = numba.njit(case.function, parallel=True, fastmath=True)
        found["numba"].compile(tuple(map(numba.typeof, arguments)))  # type: ignore[attr-defined]
    if name == "jacobi_2d":
        found["our untiled"] = _untiled(case, arguments)
    return found | ({"library": _LIBRARY[name]} if name in _LIBRARY else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--seconds", type=float, default=10, help="0 takes the predicted schedule")
    parser.add_argument("--peers", default="numba,gcc,polly")
    parser.add_argument("--db", help="a database to keep the results in; by default an empty one")
    parser.add_argument("--show", action="store_true", help="print each transformed nest")
    options = parser.parse_args()
    warnings.simplefilter(
        "ignore", numba.NumbaPerformanceWarning
    )  # some kernels have no parallel loop
    print(f"{host_target()}; ours in ms, and how many times as long each peer takes")
    ratios: dict[str, list[float]] = {"numba": [], "best C": []}
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names:
            case, start = CASES[name], time.perf_counter()
            arguments = case.arguments(case.size)
            ours = tw.jit(
                case.function, options.seconds or None, db=options.db or Path(folder, "loops.db")
            )
            ours(*copied(arguments))
            first_s = time.perf_counter() - start
            peers = _contenders(name, case, arguments, options.peers.split(","), Path(folder))
            times = _race({"ours": ours, **peers}, arguments)
            own = {peer: times[peer] / times["ours"] for peer in peers if peer in times}
            listed = "  ".join(f"{peer} {ratio:.2f}" for peer, ratio in own.items())
            print(
                f"{name:<15}{1e3 * times['ours']:9.1f}  {listed}  (first call {first_s:.0f} s)",
                flush=True,
            )
            ratios["numba"] += [own["numba"]] if "numba" in own else []
            ratios["best C"] += sorted(own[peer] for peer in in_c.COMPILERS if peer in own)[:1]
            if options.show:
                print(ours.report())
    for peer, found in ratios.items():
        if found:
            print(
                f"{peer}: geometric mean {statistics.geometric_mean(found):.2f}, least {min(found):.2f}"
            )


if __name__ == "__main__":
    main()
