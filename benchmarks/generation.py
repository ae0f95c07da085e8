"""Generates text with eager PyTorch, through `torch.compile` and from a saved model.

    python -m benchmarks.generation distilbert/distilgpt2 HuggingFaceTB/SmolLM2-135M-Instruct

Each way adds 64 tokens to a prompt of 12, greedily, and must give eager's tokens. A rate includes the
prompt's time. Each token reads every weight once, except the tables that it only picks a row of, so a
rate is also given as a share of the memory bandwidth, which is measured in the same rounds.
"""

import argparse
import copy
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw
from benchmarks.arena import alternate, speedup
from examples import generate_text
from measure.roofline import measure_roofline
from tensor_ir.targets.host_cpu import host_target

_PROMPT = "The tide came in, and the boats that had lain on the sand all day"
_PROMPT_TOKENS, _NEW_TOKENS, _ROUNDS = 12, 64, 7
_CACHES = ("dynamic", "static")


def _generated(model: Any, prompt: list[int], cache: str) -> list[int]:
    ids = torch.tensor([prompt])
    tokens = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=_NEW_TOKENS, do_sample=False,
        cache_implementation=cache, eos_token_id=None,
    )  # fmt: skip
    return list(tokens[0, len(prompt) :].tolist())


def _streamed_bytes(model: Any) -> int:
    layers = (layer for layer in model.modules() if not isinstance(layer, torch.nn.Embedding))
    return sum(weight.nbytes for layer in layers for weight in layer.parameters(recurse=False))


def compare(name: str, seconds: float | None, folder: Path) -> None:
    # An export lends the weights to NumPy, after which `torch.compile` must read them to see a change.
    exported, model = (AutoModelForCausalLM.from_pretrained(name, dtype="float32") for _ in "12")
    prompt = AutoTokenizer.from_pretrained(name).encode(_PROMPT)[:_PROMPT_TOKENS]
    generate_text.build(exported, seconds, db=folder / "saved.db").save(folder / "model.tw")
    saved, fast = tw.load(folder / "model.tw"), copy.copy(model)
    fast.forward = torch.compile(model.forward, backend="tilewright")
    ways: dict[str, Callable[[], list[int]]] = {
        **{f"eager, {cache}": partial(_generated, model, prompt, cache) for cache in _CACHES},
        **{f"compiled, {cache}": partial(_generated, fast, prompt, cache) for cache in _CACHES},
        "saved, dynamic": lambda: list(islice(generate_text.generate(saved, prompt), _NEW_TOKENS)),
    }
    expected = ways["eager, dynamic"]()
    for way, generate in [*ways.items()] * 3:  # the background may be full in the first rounds
        assert generate() == expected, f"{way} gives other tokens"
        tw.torch_reports()
    bandwidths: list[float] = []

    def probe() -> None:
        bandwidths.append(measure_roofline(host_target()).memory_bytes_per_s)

    rounds = alternate({**ways, "probe": probe}, _ROUNDS)
    bandwidth = statistics.median(bandwidths)
    print(f"{name}: {_streamed_bytes(model) / 1e6:.0f} MB a token, {bandwidth / 1e9:.1f} GB/s")
    for way in ways:
        rate = _NEW_TOKENS / statistics.median(rounds[way])
        over_eager = speedup(rounds[way], rounds[f"eager, {way.split()[-1]}"])
        share = rate * _streamed_bytes(model) / bandwidth
        print(f"  {way:18} {rate:5.1f} tokens/s {over_eager:5.2f} times {share:5.2f} of bandwidth")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help="of language models on the Hugging Face Hub")
    parser.add_argument("--seconds", type=float, help="to tune each saved model for")
    options = parser.parse_args()
    print(host_target())
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(TILEWRIGHT_CACHE=folder, TILEWRIGHT_DB=f"{folder}/empty.db")
            torch.compiler.reset()
            compare(name, options.seconds, Path(folder))


if __name__ == "__main__":
    main()
