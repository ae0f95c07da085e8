"""Generates text from a saved model, which takes a prompt of any length and a growing cache.

    python examples/generate_text.py build distilbert/distilgpt2 gpt2.tw --seconds 60
    python examples/generate_text.py say distilbert/distilgpt2 gpt2.tw "The tide came in, and"

`build` needs PyTorch, `transformers` and `onnxscript`. `say` needs only `tokenizers` beside the runtime.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw

MOST_TOKENS = 512  # of one prompt, and of the cache


def export(decoder: Any, path: Path) -> None:
    """Writes a language model of `transformers` as an ONNX file that takes its past keys and values.

    The file gives the scores of the next token, and the keys and values with the new tokens' added.
    """
    import torch
    from transformers import DynamicCache

    class Step(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.decoder = decoder

        def forward(self, input_ids: Any, past: Sequence[Any]) -> tuple[Any, ...]:
            cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
            scores = self.decoder(input_ids, past_key_values=cache, logits_to_keep=1).logits
            return scores, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    with torch.no_grad():
        layers = decoder(torch.tensor([[1, 2, 3, 4, 5]])).past_key_values.layers
    past = [part for layer in layers for part in (layer.keys, layer.values)]
    names = [f"{number}.{part}" for number in range(len(layers)) for part in ("key", "value")]
    torch.onnx.export(
        Step().eval(),
        (torch.tensor([[6, 7, 8]]), past),
        path,
        input_names=["input_ids", *(f"past.{name}" for name in names)],
        output_names=["scores", *(f"present.{name}" for name in names)],
        dynamic_shapes=({1: "tokens"}, [{2: "past"}] * len(past)),
        verbose=False,
    )


def build(decoder: Any, seconds: float | None, **options: Any) -> tw.Model:
    """Compiles a language model. Most calls have one token, so most of the tuning goes to those."""
    with tempfile.TemporaryDirectory() as folder:
        export(decoder, path := Path(folder, "decoder.onnx"))
        return tw.compile_model(
            path,
            dims={"tokens": (1, MOST_TOKENS), "past": (0, MOST_TOKENS)},
            expected={"tokens": [1] * 15 + [24], "past": [48]},
            seconds=seconds,
            **options,
        )


def generate(model: tw.Model, prompt: Sequence[int]) -> Iterator[int]:
    """Gives the likeliest next token, again and again. A full cache raises `tw.ArgumentError`."""
    names = [tensor.name for tensor in model.inputs]
    past = [np.empty(tensor.resized({"past": 0}).shape, np.float32) for tensor in model.inputs[1:]]
    tokens = np.array([prompt], np.int64)
    while True:
        scores, *past = model.run(dict(zip(names, [tokens, *past], strict=True)))
        tokens = scores.argmax(axis=-1)
        yield tokens.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["build", "say"])
    parser.add_argument("name", help="a language model's name on the Hugging Face Hub")
    parser.add_argument("file", type=Path, help="the saved model")
    parser.add_argument("prompt", nargs="?", default="The tide came in, and")
    parser.add_argument("--seconds", type=float, help="how long `build` tunes")
    parser.add_argument("--tokens", type=int, default=40, help="how many `say` adds")
    options = parser.parse_args()
    if options.command == "build":
        from transformers import AutoModelForCausalLM

        decoder = AutoModelForCausalLM.from_pretrained(options.name, dtype="float32")
        build(decoder, options.seconds, progress=True).save(options.file)
    else:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_pretrained(options.name)
        prompt = tokenizer.encode(options.prompt).ids
        added = islice(generate(tw.load(options.file), prompt), options.tokens)
        print(tokenizer.decode([*prompt, *added]))


if __name__ == "__main__":
    main()
