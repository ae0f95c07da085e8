"""Tunes your own Triton kernel through a server's /v1/studies: python with_triton.py http://127.0.0.1:8000

It measures here, and the server searches and remembers. Without a GPU, TRITON_INTERPRET=1 runs it in
Triton's interpreter, whose times mean nothing.
"""

import sys
import time
from typing import Any

import torch
import triton
import triton.language as tl

import tilewright as tw

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZE = 4096 if DEVICE == "cuda" else 128


@triton.jit
def product(
    a: Any,
    b: Any,
    c: Any,
    size: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, size, BLOCK_K):
        steps = start + tl.arange(0, BLOCK_K)
        total += tl.dot(
            tl.load(a + rows * size + steps[None, :]), tl.load(b + steps[:, None] * size + columns)
        )
    tl.store(c + rows * size + columns, total.to(tl.float16))


a, b, c = torch.randn(3, SIZE, SIZE, device=DEVICE).half()
expected = a.float() @ b.float()


def measure(config: dict[str, Any]) -> float | None:
    """Gives one configuration's seconds, or None if it does not fit or is wrong."""

    def call() -> None:
        product[SIZE // config["BLOCK_M"], SIZE // config["BLOCK_N"]](a, b, c, SIZE, **config)

    c.zero_()
    started = time.perf_counter()
    try:
        call()
    except triton.OutOfResources:
        return None
    if not torch.allclose(c.float(), expected, rtol=1e-2, atol=0.5):
        return None
    return (
        float(triton.testing.do_bench(call)) / 1e3
        if DEVICE == "cuda"
        else time.perf_counter() - started
    )


space = {
    "BLOCK_M": [32, 64, 128], "BLOCK_N": [32, 64, 128], "BLOCK_K": [32, 64, 128],
    "num_warps": [2, 4, 8], "num_stages": [2, 3, 4],
}  # fmt: skip
with tw.Client(sys.argv[1]) as client:
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "interpreter"
    print(client.tune_parameters(space, measure, 30, key=f"float16 product {SIZE}", device=device))
