"""Compares `torch.compile` with eager, and with `compile_model`, ONNX Runtime and OpenVINO on its export.

pip install --no-deps openvino
python -m benchmarks.models [MODEL ...] [--batch 8] [--seconds 120]

The models are those of `benchmarks.onnx_models`. Each contender has a process of its own, and they
take turns. Both of ours start from an empty database, and the backend from an empty cache. It is timed
in its second process, whose first call is compared with that of PyTorch's backend that compiles nothing.
"""

import argparse
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import onnx_models
from benchmarks.arena import ContenderService, speedup
from benchmarks.model_runtimes import LOADERS, Feed, peak_bytes
from measure.child import Child
from measure.lock import machine_lock
from tensor_ir.targets.host_cpu import host_target

_ROUNDS, _TIMEOUT_S = 12, 1800
_PEERS = ("onnxruntime", "openvino")
_COLUMNS = (
    "model", "regions", "eager", "torch.compile", "compile_model", "ONNX Runtime", "OpenVINO",
    "over compile_model", "over the faster runtime", "error", "first call", "in a second process",
    "of which ours", "weights", "memory over eager",
)  # fmt: skip


class Setup(NamedTuple):
    """What every contender is told."""

    model: str
    batch: int
    threads: int
    folder: Path


class Loaded(NamedTuple):
    """What a contender has found out by its first calls."""

    result: Any
    first_call_s: float
    backend_s: float  # the part of that which is not PyTorch's tracing
    regions: int
    weights_bytes: int
    peak_bytes: int


class ModelService(ContenderService):
    """What each child runs: it holds a model in one of the ways to run it, and times that."""

    def export(self, setup: Setup) -> Path:
        return onnx_models.export(setup.model, setup.folder, "torchscript")

    def load_module(self, setup: Setup, backend: str, seconds: float | None) -> Loaded:
        """Makes the first calls of a module under `torch.compile`, with "eager" or "tilewright"."""
        import torch

        model, inputs = _module(setup)
        spent_s: list[float] = []

        def timed(call: Callable[..., Any], *arguments: Any) -> Any:
            started = time.monotonic()
            result = call(*arguments)
            spent_s.append(time.monotonic() - started)
            return result

        def compiled(graph: Any, examples: Any) -> Any:
            if backend == "eager":
                return graph.forward
            options = {"db": setup.folder / "backend.db", "seconds": seconds}
            return importlib.import_module("tilewright.pytorch.backend").backend(
                graph, examples, options
            )

        def timed_backend(graph: Any, examples: Any) -> Callable[..., Any]:
            call = timed(compiled, graph, examples)
            return lambda *arguments: call(*arguments) if is_warm else timed(call, *arguments)

        fast, is_warm = torch.compile(model, backend=timed_backend), False
        timed(fast, *inputs)
        (*backend_s, first_call_s), is_warm = spent_s, True
        self._call = lambda: fast(*inputs)
        reports = importlib.import_module("tilewright").torch_reports()
        regions = sum(not row.reason for report in reports for row in report.rows)
        result, weights_bytes = self._call()[0].numpy(), sum(w.nbytes for w in model.parameters())
        return Loaded(result, first_call_s, sum(backend_s), regions, weights_bytes, peak_bytes())

    def feed(self, setup: Setup) -> Feed:
        names = onnx_models.RECIPES[setup.model].inputs
        return {name: x.numpy() for name, x in zip(names, _inputs(setup), strict=True)}

    def load_file(self, setup: Setup, path: Path, feed: Feed, seconds: float | None) -> None:
        """Compiles the same model from its ONNX file."""
        import tilewright as tw

        dims, db = {"batch": setup.batch}, setup.folder / "file.db"
        model = tw.compile_model(path, dims=dims, seconds=seconds, threads=setup.threads, db=db)
        self._call = lambda: model.run(feed)

    def load_peer(self, setup: Setup, path: Path, feed: Feed, runtime: str) -> None:
        self._call = LOADERS[runtime](str(path), feed, setup.threads, {"batch": setup.batch})


def _module(setup: Setup) -> tuple[Any, tuple[Any, ...]]:
    import torch

    torch.set_num_threads(setup.threads)
    torch.set_grad_enabled(False)
    return onnx_models.random_model(onnx_models.RECIPES[setup.model]), _inputs(setup)


def _inputs(setup: Setup) -> tuple[Any, ...]:
    import torch

    torch.manual_seed(1)
    return onnx_models.example_inputs(onnx_models.RECIPES[setup.model], setup.batch)


def compare(setup: Setup, seconds: float | None) -> list[str]:
    """Gives a model's row of the table."""
    environment = {"TILEWRIGHT_CACHE": str(setup.folder / "cache")}
    contenders = ("eager", "backend", "file", *_PEERS)
    children = {
        name: Child("benchmarks.models:ModelService", environment)
        for name in ("first process", *contenders)
    }

    def ask(name: str, *request: Any) -> Any:
        return children[name].request(*request, timeout_s=_TIMEOUT_S + (seconds or 0))

    with ExitStack() as stack:
        for child in children.values():
            stack.callback(child.stop)
        cold = ask("first process", "load_module", setup, "tilewright", seconds)
        path, feed = ask("first process", "export", setup), ask("first process", "feed", setup)
        children["first process"].stop()
        ask("file", "load_file", setup, path, feed, seconds)
        for peer in _PEERS:
            ask(peer, "load_peer", setup, path, feed, peer)
        with machine_lock():
            plain = ask("eager", "load_module", setup, "eager", None)
            warm = ask("backend", "load_module", setup, "tilewright", None)
            rounds = [[ask(name, "turn") for name in contenders] for _ in range(_ROUNDS)]
    latencies = dict(zip(contenders, zip(*rounds, strict=True), strict=True))
    speedups = {name: speedup(latencies["backend"], own) for name, own in latencies.items()}
    return [
        setup.model,
        str(warm.regions),
        *(f"{1e3 * statistics.median(own):.2f} ms" for own in latencies.values()),
        f"{speedups['file']:.2f}",
        f"{min(speedups[peer] for peer in _PEERS):.2f}",
        f"{np.abs(warm.result - plain.result).max() / np.abs(plain.result).max():.0e}",
        f"{cold.first_call_s:.1f} s",
        f"{warm.first_call_s:.1f} s",
        f"{warm.backend_s - plain.backend_s:.2f} s",
        f"{warm.weights_bytes / 1e6:.0f} MB",
        f"{(warm.peak_bytes - plain.peak_bytes) / 1e6:.0f} MB",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", help=f"some of {', '.join(onnx_models.RECIPES)}; else all"
    )
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--seconds", type=float, help="of tuning for each of ours; none by default")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.models) - set(onnx_models.RECIPES):
        parser.error(f"no model is named {min(unknown)}")
    if not importlib.util.find_spec("openvino"):
        parser.error("OpenVINO is missing: pip install --no-deps openvino")
    tuning = f"{options.seconds:g} s of tuning" if options.seconds else "no tuning"
    print(f"{host_target().name}, {options.threads} threads, batch {options.batch}, {tuning}\n")
    print(f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|")
    for model in options.models or onnx_models.RECIPES:
        with tempfile.TemporaryDirectory() as folder:
            cells = compare(
                Setup(model, options.batch, options.threads, Path(folder)), options.seconds
            )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    # Under its own name, so that the children can unpickle its classes.
    importlib.import_module("benchmarks.models").main()
