"""Times quantized ONNX files in Tilewright, ONNX Runtime and OpenVINO, and compares their errors.

python -m benchmarks.quantized_models FOLDER [minilm] [resnet50] --seconds 120

MiniLM is the published `Xenova/all-MiniLM-L6-v2`, which was quantized dynamically. ResNet-50 has random
weights, and ONNX Runtime's quantizer gives it the QDQ format. An error is the distance from the float32
file's output, as a share of that output's length.
"""

import argparse
import functools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from benchmarks import onnx_models
from benchmarks.arena import alternate_in_bursts, speedup
from benchmarks.model_runtimes import LOADERS, Feed
from tensor_ir.targets.host_cpu import host_target

_TOKENS, _CALIBRATION_IMAGES, _SAMPLES = 128, 8, 8
_WORD_IDS = (1000, 20000)
_PEERS = ("onnxruntime", "openvino")


class Pair(NamedTuple):
    """A pair is a model's float32 file and its quantized one, with some inputs for them."""

    exact: Path
    quantized: Path
    dims: dict[str, int]
    feeds: list[Feed]


def minilm(_: Path) -> Pair:
    from huggingface_hub import hf_hub_download

    names = ("onnx/model.onnx", "onnx/model_quantized.onnx")
    exact, quantized = (Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name)) for name in names)
    rng, ones = np.random.default_rng(0), np.ones((1, _TOKENS), np.int64)
    feeds: list[Feed] = [
        {
            "input_ids": rng.integers(*_WORD_IDS, ones.shape),
            "attention_mask": ones,
            "token_type_ids": 0 * ones,
        }
        for _ in range(_SAMPLES)
    ]
    return Pair(exact, quantized, {"batch_size": 1, "sequence_length": _TOKENS}, feeds)


def resnet50(folder: Path) -> Pair:
    from onnxruntime import quantization

    def images(seed: int, count: int) -> Iterator[Feed]:
        rng = np.random.default_rng(seed)
        return (
            {"pixel_values": rng.standard_normal((1, 3, 224, 224), np.float32)}
            for _ in range(count)
        )

    exact, quantized = folder / "resnet50.onnx", folder / "resnet50.qdq.onnx"
    if not quantized.exists():
        onnx_models.export("resnet50", folder, "torchscript")
        calibration = {
            "get_next": staticmethod(functools.partial(next, images(1, _CALIBRATION_IMAGES), None))
        }
        quantization.quantize_static(
            exact, quantized, type("Images", (), calibration)(), per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )  # fmt: skip
    return Pair(exact, quantized, {"batch": 1}, list(images(0, _SAMPLES)))


def _error(found: list[Any], exact: list[Any]) -> float:
    return float(np.linalg.norm(np.subtract(found, exact)) / np.linalg.norm(exact))


def compare(name: str, pair: Pair, folder: Path, seconds: float | None, threads: int) -> None:
    saved = folder / f"{name}.tw"
    options: dict[str, Any] = {"dims": pair.dims, "threads": threads, "db": folder / "tuned.db"}
    tw.compile_model(pair.quantized, seconds=seconds, **options).save(saved)
    paths = {"tilewright": saved} | dict.fromkeys(_PEERS, pair.quantized)
    feed = dict(pair.feeds[0])  # each call reads this one dict
    calls = {own: LOADERS[own](str(path), feed, threads, pair.dims) for own, path in paths.items()}
    outputs: dict[str, list[Any]] = {own: [] for own in (*calls, "exact")}
    exact = LOADERS["onnxruntime"](str(pair.exact), feed, threads, pair.dims)
    for sample in pair.feeds:
        feed.update(sample)
        for own, call in (calls | {"exact": exact}).items():
            outputs[own].append(np.array(call()[0]))
    times = alternate_in_bursts(calls, rounds=15)
    for own in calls:
        ratio = speedup(times["tilewright"], times[own])
        latency_ms, error = (
            1e3 * statistics.median(times[own]),
            _error(outputs[own], outputs["exact"]),
        )
        print(f"{name:10} {own:12} {latency_ms:7.2f} ms  {ratio:.2f} times ours  error {error:.4f}")


def main() -> None:
    models = {"minilm": minilm, "resnet50": resnet50}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the files and the database")
    parser.add_argument("models", nargs="*", default=list(models))
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    print(host_target().with_threads(options.threads))
    for name in options.models:
        compare(
            name, models[name](options.folder), options.folder, options.seconds, options.threads
        )


if __name__ == "__main__":
    main()
