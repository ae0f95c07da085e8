"""Shows how compile time and memory grow with a model's layers.

python -m benchmarks.depth [--blocks 30 300 3000]

Each model is a stack of equal blocks with weights of their own, so the number of distinct kernels is
the same at every depth. Growth is in proportion if the cost of each added block stays level. Each
model is compiled and checked in a new process. It needs Linux.
"""

import argparse
import itertools
import multiprocessing
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from benchmarks.model_runtimes import peak_bytes

_TOKENS, _WIDTH = 16, 64
_WEIGHTS = {"scale": (_WIDTH,), "query": (_WIDTH, _WIDTH), "up": (_WIDTH, _WIDTH)}
_BLOCK = """
    normed{n} = LayerNormalization(x{n}, scale{n})
    queries{n} = MatMul(normed{n}, query{n})
    keys{n} = Transpose(normed{n})
    scores{n} = MatMul(queries{n}, keys{n})
    shares{n} = Softmax(scores{n})
    mixed{n} = MatMul(shares{n}, normed{n})
    raised{n} = MatMul(mixed{n}, up{n})
    active{n} = Relu(raised{n})
    x{next} = Add(x{n}, active{n})
"""


class Cost(NamedTuple):
    """What compiling one model took."""

    layers: int
    processor_s: float  # of the compiling process, without the children that look kernels up
    peak_bytes: int


def stack(blocks: int) -> onnx.ModelProto:
    """Builds a transformer of so many small blocks."""
    tensor, rng = f"float[{_TOKENS},{_WIDTH}]", np.random.default_rng(0)
    body = "".join(_BLOCK.format(n=n, next=n + 1) for n in range(blocks))
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 17]> stack ({tensor} x0) => ({tensor} x{blocks}) '
        f"{{{body}}}"
    )
    for n, (name, shape) in itertools.product(range(blocks), _WEIGHTS.items()):
        weight = rng.standard_normal(shape, np.float32) / _WIDTH
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"{name}{n}"))
    return model


def _compile(path: Path) -> Cost:
    from tilewright import compile_model

    started_s = time.process_time()
    model = compile_model(path, threads=1, db=path.with_suffix(".db"))
    return Cost(len(model.manifest.steps), time.process_time() - started_s, peak_bytes())


def measure(blocks: int) -> Cost:
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1) as process,
    ):
        onnx.save(stack(blocks), path := Path(folder, "stack.onnx"))
        return process.apply(_compile, [path])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", nargs="+", type=int, default=[30, 300, 3000])
    print("| blocks | layers | processor time | peak memory | for each added block |")
    print("|---" * 5 + "|")
    last: tuple[int, Cost] | None = None
    for blocks in sorted(set(parser.parse_args().blocks)):
        cost, added = measure(blocks), ""
        if last:
            more = blocks - last[0]
            added = (
                f"{1e3 * (cost.processor_s - last[1].processor_s) / more:.1f} ms, "
                f"{(cost.peak_bytes - last[1].peak_bytes) / 1e3 / more:.0f} kB"
            )
        figures = f"{cost.processor_s:.1f} s | {cost.peak_bytes / 1e6:.0f} MB"
        print(f"| {blocks} | {cost.layers} | {figures} | {added} |", flush=True)
        last = blocks, cost


if __name__ == "__main__":
    main()
