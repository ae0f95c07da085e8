"""Times 4-bit weights where memory is the limit: one row, and a language model's tokens.

python -m benchmarks.four_bits row FOLDER --seconds 10
python -m benchmarks.four_bits tokens FOLDER --seconds 120

`row` runs one `MatMulNBits` file in Tilewright and ONNX Runtime at two of its accuracy levels.
`tokens` adds 64 tokens to an empty cache of a Llama-style model, beside llama.cpp with the same weights
all in Q4_0. It needs `llama-quantize` and `llama-bench` on the PATH. Build those for this processor, since
conda-forge's have no AVX2. Our time includes picking each token.
"""

import argparse
import json
import statistics
import subprocess
import time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from benchmarks.arena import alternate, alternate_in_bursts, speedup
from benchmarks.model_runtimes import LOADERS, Call
from examples import generate_text
from measure.roofline import measure_roofline
from tensor_ir.targets.host_cpu import host_target

_OUTPUTS, _DEPTH, _BLOCK = 65536, 4096, 32
_ACCURACY_LEVELS = {4: "int8 activations", 0: "float32 activations"}
_TOKENS, _ROUNDS, _THREADS = 64, 7, 2


def _write_row(path: Path, level: int) -> int:
    """Writes the file, and gives the bytes of its weights and scales."""
    rng, blocks = np.random.default_rng(0), _DEPTH // _BLOCK
    constants = {
        "w": rng.integers(0, 256, (_OUTPUTS, blocks, _BLOCK // 2), np.uint8),
        "scales": rng.standard_normal((_OUTPUTS, blocks), np.float32),
    }
    node = helper.make_node(
        "MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft",
        K=_DEPTH, N=_OUTPUTS, bits=4, block_size=_BLOCK, accuracy_level=level,
    )  # fmt: skip
    x, y = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, size])]
        for name, size in (("x", _DEPTH), ("y", _OUTPUTS))
    )
    stored = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "row", x, y, stored)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return sum(array.nbytes for array in constants.values())


def row(folder: Path, seconds: float | None) -> None:
    feed = {"x": np.random.default_rng(1).standard_normal((1, _DEPTH), np.float32)}
    for level, meaning in _ACCURACY_LEVELS.items():
        size = _write_row(path := folder / "row.onnx", level)
        model = tw.compile_model(path, seconds=seconds, threads=_THREADS, db=folder / "tuned.db")
        calls: dict[str, Call] = {
            "ours": partial(model.run, feed),
            "theirs": LOADERS["onnxruntime"](str(path), feed, _THREADS, {}),
        }
        shares, leads, latencies = [], [], []
        for _ in range(_ROUNDS):
            bandwidth = measure_roofline(host_target().with_threads(_THREADS)).memory_bytes_per_s
            times = alternate_in_bursts(calls, rounds=1)
            latencies += times["ours"]
            shares.append(size / latencies[-1] / bandwidth)
            leads.append(speedup(times["ours"], times["theirs"]))
        latency, share, lead = map(statistics.median, (latencies, shares, leads))
        print(
            f"{meaning}: {size / 1e6:.0f} MB in {1e3 * latency:.2f} ms, {share:.2f} of the bandwidth, "
            f"{lead:.2f} times ONNX Runtime"
        )


def _write_gguf(decoder: Any, path: Path) -> None:
    """Writes the weights in Q4_0, for timing only: it has no vocabulary, nor llama.cpp's rotary order."""
    import gguf

    config, writer = decoder.config, gguf.GGUFWriter(exact := path.with_suffix(".exact"), "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(generate_text.MOST_TOKENS)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in decoder.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    subprocess.run(
        ["llama-quantize", "--pure", exact, path, "Q4_0"], check=True, capture_output=True
    )


def tokens(folder: Path, seconds: float | None, name: str) -> None:
    from transformers import AutoModelForCausalLM

    decoder = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    _write_gguf(decoder, theirs := folder / "decoder.gguf")
    options = {"precision": "int4", "threads": _THREADS, "db": folder / "tuned.db"}
    generate_text.build(decoder, seconds, **options).save(folder / "decoder.tw")
    model, rates = tw.load(folder / "decoder.tw"), dict[str, list[float]](ours=[], theirs=[])

    def run_ours() -> None:
        added = generate_text.generate(model, [1])
        next(added)  # llama-bench also warms up with one token
        started = time.perf_counter()
        list(islice(added, _TOKENS))
        rates["ours"].append(_TOKENS / (time.perf_counter() - started))

    def run_theirs() -> None:
        words = ["-m", theirs, "-p", 0, "-n", _TOKENS, "-r", 1, "-t", _THREADS, "-o", "json"]
        output = subprocess.run(
            ["llama-bench", *map(str, words)], check=True, capture_output=True
        ).stdout
        rates["theirs"].append(json.loads(output)[0]["avg_ts"])

    alternate({"ours": run_ours, "theirs": run_theirs}, _ROUNDS)
    own, other = map(statistics.median, rates.values())
    lead = speedup(rates["theirs"], rates["ours"])
    print(f"{name}: {own:.0f} tokens/s, llama.cpp {other:.0f}; {lead:.2f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contest", choices=["row", "tokens"])
    parser.add_argument("folder", type=Path, help="for the files and the database")
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--name", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    print(host_target().with_threads(_THREADS))
    if options.contest == "row":
        row(options.folder, options.seconds)
    else:
        tokens(options.folder, options.seconds, options.name)


if __name__ == "__main__":
    main()
