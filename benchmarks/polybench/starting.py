"""Times the first call of a tuned function in a second process, and the overhead of each call.

    python -m benchmarks.polybench.starting

The first call's time is what it takes beyond a later call, and includes loading `tilewright.jit` itself.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numba

import tilewright as tw
from benchmarks.polybench.cases import CASES
from tensor_ir.targets.host_cpu import host_target

_STARTED = {"syrk": 400, "jacobi_2d": 400, "deriche": 400}  # the last has the most statements
_CALLED = ("jacobi_2d", "gemm", "gemver")  # with 3, 5 and 11 arguments
_RUNS, _CALLS = 5, 20_000
_PROCESS = """
import sys, time
import tilewright as tw
from benchmarks.polybench.cases import CASES
case = CASES[sys.argv[1]]
arguments = case.arguments(int(sys.argv[2]))
start = time.perf_counter()
function = tw.jit(case.function, seconds=3)
function(*arguments)
middle = time.perf_counter()
function(*arguments)
print((middle - start) - (time.perf_counter() - middle))
"""


def main() -> None:
    print(host_target())
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"TILEWRIGHT_DB": str(Path(folder, "loops.db")), "TILEWRIGHT_CACHE": folder}
        commands = {
            name: [sys.executable, "-c", _PROCESS, name, str(n)] for name, n in _STARTED.items()
        }
        for command in commands.values():
            subprocess.run(command, check=True, capture_output=True)
        for name, command in commands.items():
            seconds = statistics.median(
                float(subprocess.check_output(command)) for _ in range(_RUNS)
            )
            print(
                f"{name}: a later process's first call takes {seconds:.2f} s more than its second"
            )
        for name in _CALLED:
            case = CASES[name]
            arguments = [0.0 * x if hasattr(x, "shape") else x for x in case.arguments(4)]
            timed = []
            for function in (tw.jit(case.function), numba.njit(case.function)):
                function(*arguments)
                timer = timeit.Timer("function(*arguments)", globals=locals())
                timed.append(1e6 * min(timer.repeat(_RUNS, _CALLS)) / _CALLS)
            print(
                f"{name} at size 4: a whole call takes {timed[0]:.2f} us, and under Numba {timed[1]:.2f}"
            )


if __name__ == "__main__":
    main()
