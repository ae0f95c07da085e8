"""Runs text encoders on sentences of mixed lengths, beside ONNX Runtime, OpenVINO and eager PyTorch.

    python -m benchmarks.sentences onnx minilm bert-base --seconds 120
    python -m benchmarks.sentences torch minilm [--dynamic]
    python -m benchmarks.sentences memory minilm

A pass is thirty sentences of 5 to 90 tokens, one at a time. The models have random weights. `onnx`
compiles one model for 1 to 512 tokens, and is told what lengths to expect by another sample of the
same distribution. `torch` starts with an empty cache and database. `memory` uses 1,000 shapes.
"""

import argparse
import os
import random
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import tilewright as tw
from benchmarks.arena import alternate, speedup
from benchmarks.model_runtimes import SESSIONS, Run
from benchmarks.onnx_models import RECIPES, example_inputs, random_model
from measure.timing import seconds_for
from tensor_ir.targets.host_cpu import host_target

_SENTENCES, _MOST_TOKENS = 30, 512
_MEDIAN_TOKENS, _SPREAD = 24, 0.7  # of a log-normal distribution
_ROUNDS = 15


def lengths(seed: int, count: int = _SENTENCES) -> list[int]:
    drawn = np.random.default_rng(seed).lognormal(np.log(_MEDIAN_TOKENS), _SPREAD, count)
    return [int(length) for length in drawn.clip(5, 90)]


def _inputs(name: str, tokens: int, batch: int = 1) -> tuple[Any, ...]:
    recipe = RECIPES[name]
    return example_inputs(recipe._replace(inputs=dict.fromkeys(recipe.inputs, (tokens,))), batch)


def _pass(run: Callable[..., Any], sentences: Sequence[Sequence[Any]]) -> list[Any]:
    return [np.array(run(*sentence)[0]) for sentence in sentences]


def _contest(passes: Mapping[str, Callable[[], list[Any]]]) -> str:
    """Checks and times passes in turns, and says how the first compares with the fastest other."""
    ours, *others = passes
    found, expected = (np.hstack(passes[name]()) for name in (ours, others[0]))
    np.testing.assert_allclose(found, expected, atol=1e-3)
    rounds = alternate(passes, _ROUNDS)
    times = ", ".join(f"{n} {statistics.median(own) * 1e3:.0f} ms" for n, own in rounds.items())
    return f"{times}: {min(speedup(rounds[ours], rounds[name]) for name in others):.2f} times"


def beside_runtimes(name: str, options: argparse.Namespace, folder: Path) -> None:
    recipe, path = RECIPES[name], folder / f"{name}.onnx"
    torch.onnx.export(
        random_model(recipe), _inputs(name, _MEDIAN_TOKENS), path, input_names=list(recipe.inputs),
        dynamic_axes={key: {1: "tokens"} for key in recipe.inputs}, dynamo=False,
    )  # fmt: skip
    model = tw.compile_model(
        path, dims={"tokens": (1, _MOST_TOKENS)}, expected={"tokens": lengths(seed=1, count=200)},
        seconds=options.seconds,
    )  # fmt: skip
    feeds = [
        [{key: x.numpy() for key, x in zip(recipe.inputs, _inputs(name, n), strict=True)}]
        for n in lengths(seed=0)
    ]
    runs: dict[str, Run] = {"tilewright": model.run}
    runs |= {peer: load(str(path), model.threads) for peer, load in SESSIONS.items()}
    print(name, _contest({peer: partial(_pass, run, feeds) for peer, run in runs.items()}))


def through_torch(name: str, options: argparse.Namespace, folder: Path) -> None:
    model, sentences = random_model(RECIPES[name]), [_inputs(name, n) for n in lengths(seed=0)]
    fast = torch.compile(model, backend=options.backend, dynamic=options.dynamic or None)
    eager, ours = partial(_pass, model, sentences), partial(_pass, fast, sentences)
    eager()
    first_s, second_s, eager_s = (seconds_for(call) for call in (ours, ours, eager))
    waited_s = seconds_for(tw.torch_reports)
    print(f"{name}: first pass {first_s:.1f} s, second {second_s:.2f} s, eager {eager_s:.2f} s")
    print(f"{waited_s:.1f} s later:", _contest({"torch.compile": ours, "eager": eager}))


def memory(name: str, options: argparse.Namespace, folder: Path) -> None:
    fast = torch.compile(random_model(RECIPES[name]), backend=options.backend)
    shapes = [(tokens, batch) for tokens in range(4, 129) for batch in range(1, 9)]
    random.Random(0).shuffle(shapes)
    for count, shape in enumerate(shapes, 1):
        fast(*_inputs(name, *shape))
        tw.torch_reports()  # which waits, so that the figure is for kernels and not for eager
        if count in (100, len(shapes)):
            print(f"{name}: {psutil.Process().memory_info().rss / 1e6:.0f} MB after {count} shapes")


def main() -> None:
    parts = {"onnx": beside_runtimes, "torch": through_torch, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="+", choices=["minilm", "bert-base"])
    parser.add_argument("--seconds", type=float, help="to tune each ONNX model for")
    parser.add_argument("--dynamic", action="store_true", help="for torch.compile")
    parser.add_argument("--backend", default="tilewright", help="`eager` shows Dynamo's own time")
    options = parser.parse_args()
    print(host_target())
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            os.environ.update(TILEWRIGHT_CACHE=folder, TILEWRIGHT_DB=f"{folder}/empty.db")
            parts[options.part](name, options, Path(folder))


if __name__ == "__main__":
    main()
