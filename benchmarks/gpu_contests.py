"""The workloads on which GPU kernels are compared with libraries, and how PyTorch computes each."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

_LEVEL = 0.97  # of a library's speed; the rest is within the noise of a comparison
_SQUARE = {"op": "matmul", "m": 4096, "n": 4096, "k": 4096}
_SKINNY = {"op": "matmul", "m": 128, "n": 11008, "k": 4096, "trans_b": True}
_AWKWARD = {"op": "matmul", "m": 1000, "n": 3000, "k": 1500}
_ROWS = {"m": 8192, "n": 4096}  # 128 MiB in and 128 MiB out: five times an H100's L2
_HALF = {"dtype": "float16"}
_CONVOLUTION = {"op": "conv2d", "n": 32, "c": 128, "h": 28, "w": 28, "k": 128, "r": 3, "s": 3}


class Contest(NamedTuple):
    """A contest is a workload and the library that it is timed beside."""

    name: str
    work: dict[str, Any]
    library: str
    peer: Callable[..., Any]  # takes the module `torch`, and then the inputs
    goal: float | None = None  # as a share of the library's speed
    budget_share: float = 1.0  # of the time for tuning
    is_memory_bound: bool = False  # then it is also timed beside a plain copy

    @property
    def is_compiled(self) -> bool:
        return self.library == "torch.compile"


def _product(name: str, work: dict[str, Any], budget_share: float = 1.0) -> Contest:
    def multiply(_: Any, a: Any, b: Any) -> Any:
        return a @ (b.T if work.get("trans_b") else b)

    return Contest(name, work, "cuBLAS", multiply, 0.9, budget_share)


def _attention(width: int, is_causal: bool) -> Contest:
    def attend(torch: Any, *inputs: Any) -> Any:
        backends = importlib.import_module("torch.nn.attention")
        with backends.sdpa_kernel(backends.SDPBackend.FLASH_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                *(tensor[None] for tensor in inputs), is_causal=is_causal
            )[0]

    work = {"op": "attention", "heads": 4096 // width, "m": 4096, "d": width, "causal": is_causal}
    name = f"attention d={width} {'causal' if is_causal else 'full'}"
    return Contest(name, work | _HALF, "FlashAttention-2", attend, _LEVEL)


def _rows(op: str, peer: Callable[..., Any]) -> Contest:
    return Contest(op, {"op": op, **_ROWS}, "torch.compile", peer, _LEVEL, 0.4, True)


def _layer_norm(torch: Any, x: Any, gamma: Any, beta: Any) -> Any:
    return torch.nn.functional.layer_norm(x, gamma.shape, gamma, beta)


def _convolve_channels_last(torch: Any, x: Any, filters: Any) -> Any:
    """Views the image in PyTorch's order of dimensions. Its channels stay last in memory."""
    return torch.nn.functional.conv2d(x.permute(0, 3, 1, 2), filters, padding=1).permute(0, 2, 3, 1)


CONTESTS = [  # the most telling first
    _product("float16 4096^3", _SQUARE | _HALF),
    _product("float32 4096^3", _SQUARE),
    _attention(64, is_causal=False),
    _attention(128, is_causal=True),
    _rows("softmax", lambda torch, x: torch.softmax(x, 1)),
    _rows("layer_norm", _layer_norm),
    _attention(64, is_causal=True),
    _attention(128, is_causal=False),
    _product("float16 skinny", _SKINNY | _HALF, 0.5),
    _product("float32 awkward", _AWKWARD, 0.5),
    Contest(
        "float16 conv 3x3",
        _CONVOLUTION | _HALF | {"pad": 1, "layout": "nhwc"},
        "cuDNN",
        _convolve_channels_last,
        budget_share=0.5,
    ),
    Contest(
        "int8 4096^3",
        _SQUARE | {"dtype": "int8", "trans_b": True, "outputs": {"C": "int32"}},
        "cuBLAS",
        lambda torch, a, b: torch._int_mm(a, b.T),
        budget_share=0.5,
    ),
]


def contest_named(name: str) -> Contest:
    """Finds a contest. Steps name theirs, since its functions cannot be pickled."""
    (found,) = (contest for contest in CONTESTS if contest.name == name)
    return found
