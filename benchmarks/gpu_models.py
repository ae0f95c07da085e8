"""Compiles a whole model for this machine's GPU, and times it beside PyTorch.

python -m benchmarks.gpu_models [--model bert-base] [--seconds 30] [--precisions float32 tf32]

The model has random weights and a batch of 1. A child process exports and compiles it, while this one
runs `torch.compile(mode="reduce-overhead")`. A time is the host's, from a call on CUDA tensors until
the GPU has finished it. Under `tf32`, PyTorch may use TF32 too.
"""

import argparse
import importlib
import multiprocessing
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import tilewright as tw
from benchmarks.arena import speedup
from benchmarks.onnx_models import RECIPES, example_inputs, export, random_model
from tilewright_runtime.model import Profile
from tuner.units import format_seconds

_ROUNDS, _CALLS = 15, 10
_WARMING_CALLS = 4  # PyTorch compiles in the first, and records its CUDA graph in the next ones
_TOLERANCES = {"float32": 1e-4, "tf32": 1e-2}  # as shares of the largest output
_OURS = "Tilewright"

Calls = Mapping[str, Callable[[], Sequence[Any]]]


def _say(line: object) -> None:
    print(f"{time.strftime('%H:%M:%S')} {line}", flush=True)


def _compile(name: str, precision: str, seconds: float, folder: Path) -> Path:
    """Compiles the model and saves it. The first call for a folder exports it there."""
    source, saved = folder / f"{name}.onnx", folder / f"{name}.{precision}.tw"
    if not source.exists():
        _say(f"Exported {export(name, folder, 'torchscript').name}")
    tw.compile_model(
        source,
        dims={"batch": 1},
        seconds=seconds or None,
        precision=precision,
        target="cuda",
        db=folder / "trials.db",
        progress=_say,
    ).save(saved)
    return saved


def _allow(torch: Any, precision: str) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"


def _latency_s(torch: Any, call: Callable[[], object]) -> float:
    """Gives the median time of a few calls, each of which is waited for."""
    times_s = []
    for _ in range(_CALLS):
        started = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times_s.append(time.perf_counter() - started)
    return statistics.median(times_s)


def _race(torch: Any, calls: Calls, expected: Sequence[Any], precision: str) -> bool:
    """Prints each contender's time and error, and says whether our error is acceptable."""
    errors = {
        name: max(
            float((found - right).abs().max() / right.abs().max())
            for found, right in zip(call(), expected, strict=True)
        )
        for name, call in calls.items()
    }
    rounds = [[_latency_s(torch, call) for call in calls.values()] for _ in range(_ROUNDS)]
    times_s = dict(zip(calls, zip(*rounds, strict=True), strict=True))
    for name, own_s in times_s.items():
        ratio = "" if name == _OURS else f"; we are {speedup(times_s[_OURS], own_s):.2f}x as fast"
        latency = format_seconds(statistics.median(own_s))
        _say(f"{precision:<8}{name:<16}{latency:>10}, error {errors[name]:.1e}{ratio}")
    return errors[_OURS] <= _TOLERANCES[precision]


def _print_kernels(profile: Profile) -> None:
    """Prints a profile with one row for all the layers that share a kernel."""
    by_kernel = defaultdict(list)
    for layer in profile.layers:
        by_kernel[layer.step.kernel].append(layer)
    _say(f"The graph alone takes {format_seconds(profile.latency_s)} on {profile.hardware}.")
    print("layers      each   share  TFLOP/s  match      the first of them, each timed alone")
    for layers in by_kernel.values():
        step, each_s = layers[0].step, statistics.median(layer.latency_s for layer in layers)
        print(
            f"{len(layers):>6}{format_seconds(each_s):>10}{sum(x.share for x in layers):>8.1%}"
            f"{step.work.flops / each_s / 1e12:>9.2f}  {step.match:<11}{step.name}",
            flush=True,
        )


def compare(name: str, precisions: Sequence[str], seconds: float, folder: Path) -> bool:
    """Prints the results for each precision as they come, and says whether ours were all right."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        saved = child.submit(_compile, name, precisions[0], seconds, folder)

        torch, recipe = importlib.import_module("torch"), RECIPES[name]
        torch.set_grad_enabled(False)
        eager = random_model(recipe).cuda()
        inputs = [tensor.cuda() for tensor in example_inputs(recipe, 1)]
        feed = dict(zip(recipe.inputs, inputs, strict=True))
        _allow(torch, "float32")
        expected, compiled = eager(*inputs), torch.compile(eager, mode="reduce-overhead")
        for precision in precisions:
            _allow(torch, precision)
            for _ in range(_WARMING_CALLS):
                compiled(*inputs)
            _say(f"PyTorch {torch.__version__} has compiled {name} for {precision}")

        are_right = []
        for number, precision in enumerate(precisions):  # nothing is tuned during a race
            if number:
                saved = child.submit(_compile, name, precision, seconds, folder)
            ours = tw.load(saved.result())
            _allow(torch, precision)
            calls = {
                _OURS: partial(ours.run, feed),
                "reduce-overhead": partial(compiled, *inputs),
                "eager": partial(eager, *inputs),
            }
            are_right.append(_race(torch, calls, expected, precision))
            _print_kernels(ours.profile(feed))
    return all(are_right)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=RECIPES, default="bert-base")
    parser.add_argument("--seconds", type=float, default=30, help="for each precision; 0 for none")
    parser.add_argument("--precisions", nargs="+", choices=_TOLERANCES, default=list(_TOLERANCES))
    parser.add_argument("--folder", type=Path, help="keeps the files and trials for another run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        if not compare(options.model, options.precisions, options.seconds, folder):
            raise SystemExit("Tilewright's outputs differ from PyTorch's by more than rounding")


if __name__ == "__main__":
    main()
