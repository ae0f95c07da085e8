"""Whole models at batch 1 with real weights: eager, our backend, PyTorch's default one, and ONNX Runtime.

python -m benchmarks.models

Each contender has a process of its own, and they take turns. Ours starts from an empty database.
"""

import argparse
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.arena import ContenderService, speedup
from measure.child import Child
from measure.lock import machine_lock

MODELS = {"resnet": "microsoft/resnet-50", "minilm": "sentence-transformers/all-MiniLM-L6-v2"}
_ROUNDS, _TOKENS = 12, 128


class ModelService(ContenderService):
    def load(
        self, model_name: str, contender: str, threads: int, seconds: float, folder: str
    ) -> tuple[Any, ...]:
        """Gives the result, the seconds of the first call, the peak bytes and the count of threads."""
        import psutil
        import torch
        import transformers

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        torch.manual_seed(0)
        is_image = model_name == "resnet"
        kind = transformers.AutoModelForImageClassification if is_image else transformers.AutoModel
        inner = kind.from_pretrained(MODELS[model_name]).eval()
        given = (
            torch.randn(1, 3, 224, 224) if is_image else torch.randint(1000, 20000, (1, _TOKENS))
        )

        class Whole(torch.nn.Module):  # type: ignore[misc]
            def __init__(self) -> None:
                super().__init__()
                self.inner = inner

            def forward(self, x: Any) -> Any:
                return self.inner(x)[0]

        call = _wrapped(Whole().eval(), given, contender, threads, seconds, folder)
        started = time.monotonic()
        call()
        first_s, self._call = time.monotonic() - started, call
        result = np.array([call() for _ in range(3)][-1])
        peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return result, first_s, peak_bytes, psutil.Process().num_threads()

    def report(self) -> str:
        import tilewright as tw

        return "\n".join(map(str, tw.torch_reports()))


def _wrapped(
    model: Any, given: Any, contender: str, threads: int, seconds: float, folder: str
) -> Callable[[], Any]:
    import torch

    if contender == "onnxruntime":
        import onnxruntime

        torch.onnx.export(model, (given,), f"{folder}/model.onnx", input_names=["x"], dynamo=False)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", settings)
        return lambda: session.run(None, {"x": given.numpy()})[0]
    if contender == "inductor":
        model = torch.compile(model)
    elif contender != "eager":
        budget = {"seconds": seconds} if contender == "tuned" else {}
        model = torch.compile(
            model, backend="tilewright", options={"db": f"{folder}/{contender}.db", **budget}
        )
    return lambda: model(given).numpy()


def compare(model: str, options: argparse.Namespace) -> None:
    children = {
        name: Child("benchmarks.models:ModelService", {}) for name in ("eager", *options.contenders)
    }
    try:
        with tempfile.TemporaryDirectory() as folder:
            loaded = {
                name: child.request(
                    "load", model, name, options.threads, options.seconds, folder, timeout_s=1800
                )
                for name, child in children.items()
            }
        with machine_lock():
            rounds = [
                [child.request("turn", timeout_s=60) for child in children.values()]
                for _ in range(_ROUNDS)
            ]
        latencies = dict(zip(children, zip(*rounds, strict=True), strict=True))
        expected = loaded["eager"][0]
        for name, (result, first_s, peak_bytes, threads) in loaded.items():
            error = np.abs(result - expected).max() / np.abs(expected).max()
            figures = (
                f"{1e3 * statistics.median(latencies[name]):.1f} ms | "
                f"{speedup(latencies[name], latencies['eager']):.2f}"
            )
            print(
                (
                    f"| {model} | {name} | {figures} | {first_s:.1f} s | "
                    f"{peak_bytes / 1e6:.0f} MB | {threads} | {error:.0e} |"
                ),
                flush=True,
            )
            if options.reports and name in ("untuned", "tuned"):
                (options.reports / f"{model}-{name}.txt").write_text(
                    children[name].request("report", timeout_s=60)
                )
    finally:
        for child in children.values():
            child.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument(
        "--contenders", nargs="+", default=["untuned", "tuned", "inductor", "onnxruntime"]
    )
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--reports", type=Path, help="a folder for the backend's own reports")
    options = parser.parse_args()
    print(
        "| model | run by | latency | over eager | first call | peak memory | threads | error |\n"
        + "|---" * 8
        + "|"
    )
    for model in options.models:
        compare(model, options)


if __name__ == "__main__":
    main()
