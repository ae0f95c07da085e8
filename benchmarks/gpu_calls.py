"""Times what a call of a GPU kernel costs the host.

python -m benchmarks.gpu_calls              on a GPU, beside PyTorch's and CuPy's own operators
python -m benchmarks.gpu_calls --stand-in   with no GPU: only our Python, since nothing is launched

The tensors are tiny, so the device keeps up and the host never waits for it.
"""

import argparse
import contextlib
import importlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import tilewright as tw
from tensor_ir.task import Task
from tilewright_runtime.gpu.device import import_cupy
from tuner.spaces import space_for

_ROUNDS, _CALLS = 41, 200
_SHAPE = [8, 32]
_ADD = {"program": "C[i,j] = A[i,j] + B[i,j]", "inputs": {"A": _SHAPE, "B": _SHAPE}}
_WITH_SCRATCH = {
    "program": ["total[j] = sum[k](B[k,j])", "C[i,j] = A[i,j] + total[j]"],
    "inputs": _ADD["inputs"],
}

Calls = dict[str, Callable[[], object]]


def _kernel(work: dict[str, Any]) -> tw.Kernel:
    """Compiles the plainest schedule, in which each stage is a launch."""
    task = Task.parse(work, "cuda")
    return tw.compile(
        work, space_for(task.workload.program, task.target).usual.plain(), target="cuda"
    )


def _our_calls(library: str, a: Any, b: Any, c: Any) -> Calls:
    add, with_scratch = _kernel(_ADD), _kernel(_WITH_SCRATCH)
    return {
        f"{library}: kernel(a, b, out=c)": partial(add, a, b, out=c),
        f"{library}: kernel(a, b)": partial(add, a, b),
        f"{library}: two launches with scratch, out=c": partial(with_scratch, a, b, out=c),
    }


def _calls(is_real: bool) -> Calls:
    cupy, torch = import_cupy(), importlib.import_module("torch")
    a, b, c = (cupy.asarray(np.ones(_SHAPE, np.float32)) for _ in range(3))
    x, y, z = (torch.ones(_SHAPE, device="cuda" if is_real else "cpu") for _ in range(3))
    calls = _our_calls("CuPy", a, b, c) | _our_calls("PyTorch", x, y, z)
    if is_real:
        calls["PyTorch's own add(a, b, out=c)"] = partial(torch.add, x, y, out=z)
        calls["PyTorch's own add(a, b)"] = partial(torch.add, x, y)
        calls["CuPy's own add(a, b)"] = partial(cupy.add, a, b)
    return calls


@contextlib.contextmanager
def _idle_stand_in() -> Iterator[None]:
    """Puts the tests' stand-in in CuPy's place, with launches and allocations that do nothing."""
    cupy = importlib.import_module("tests.gpu.fixtures").load_stand_in()
    torch = importlib.import_module("torch")
    cupy.cuda.driver.launchKernel = lambda *_: None
    cupy.cuda.function.Module = mock.Mock
    allocated = cupy.empty(_SHAPE, np.float32)
    cupy.empty = lambda *_: allocated
    with (
        mock.patch.dict(sys.modules, cupy=cupy),
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, create=True),
    ):
        yield


def host_times_s(calls: Calls) -> dict[str, float]:
    """Gives the median time that each call takes to return, from alternating rounds."""
    device = import_cupy().cuda.Device()

    def one_round_s(call: Callable[[], object]) -> float:
        call()
        device.synchronize()
        started = time.perf_counter()
        for _ in range(_CALLS):
            call()
        return (time.perf_counter() - started) / _CALLS

    rounds = [[one_round_s(call) for call in calls.values()] for _ in range(_ROUNDS)]
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="launch nothing; needs no GPU")
    is_real = not parser.parse_args().stand_in
    with contextlib.nullcontext() if is_real else _idle_stand_in():
        try:
            name = Task.parse(_ADD, "cuda").target.name
        except tw.InputError as error:
            parser.exit(2, f"error: {error}\n")
        times_s = host_times_s(_calls(is_real))
    print(f"Host time of one call on {name}" + ("" if is_real else ", with nothing launched"))
    for what, seconds in times_s.items():
        print(f"{what:<48}{seconds * 1e6:6.1f} us")


if __name__ == "__main__":
    main()
