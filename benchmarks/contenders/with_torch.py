"""PyTorch in eager mode: MKL and oneDNN, also with weights packed for oneDNN beforehand."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from benchmarks.cases import Case, conv_geometry
from benchmarks.contenders import Variants

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "none": lambda x: x,
    "relu": torch.relu_,
    "gelu": torch.ops.aten.gelu_,
    "silu": torch.ops.aten.silu_,
}


def variants(case: Case, threads: int, source: str) -> Variants:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    if form := _FORMS.get(case.peer["form"]):
        yield from form(
            case.peer,
            torch.from_numpy(case.new_output()),
            *map(torch.from_numpy, case.inputs().values()),
        )


def _fused(peer: Any) -> tuple[str, list[float], str]:
    """The activation as oneDNN's post-operation."""
    name = peer.get("activation") or "none"
    return "swish" if name == "silu" else name, [], "none" if name == "gelu" else ""


def _matmul(peer: Any, out: Any, a: Any, b: Any) -> Variants:
    a, b = a.mT if peer.get("trans_a") else a, b.mT if peer.get("trans_b") else b
    multiply = torch.mm if a.dim() == 2 else torch.bmm
    yield lambda: multiply(a, b, out=out)


def _dense(peer: Any, out: Any, x: Any, w: Any, bias: Any) -> Variants:
    activate, fused = _ACTIVATIONS[peer.get("activation") or "none"], _fused(peer)
    yield lambda: activate(torch.addmm(bias, x, w, out=out))
    if x.dtype == torch.float32:
        packed = torch.ops.mkldnn._reorder_linear_weight(w.T.contiguous(), len(x))
        yield lambda: torch.ops.mkldnn._linear_pointwise(x, packed, bias, *fused)


def _conv2d(peer: Any, out: Any, x: Any, w: Any, bias: Any = None) -> Variants:
    stride, dilation, pad = conv_geometry(peer)
    groups, is_nhwc = peer.get("groups", 1), peer.get("layout") == "nhwc"
    activate, fused = _ACTIVATIONS[peer.get("activation") or "none"], _fused(peer)
    x = x.permute(0, 3, 1, 2) if is_nhwc else x
    even = pad[:2] if pad[:2] == pad[2:] else [0, 0]

    def image() -> Any:
        return x if pad[:2] == pad[2:] else functional.pad(x, [pad[1], pad[3], pad[0], pad[2]])

    def finished(y: Any) -> Any:
        return (y.permute(0, 2, 3, 1) if is_nhwc else y).contiguous()

    yield lambda: finished(
        activate(functional.conv2d(image(), w, bias, stride, even, dilation, groups))
    )
    if x.dtype == torch.float32:
        geometry = even, stride, dilation, groups
        packed = torch.ops.mkldnn._reorder_convolution_weight(w, *geometry, list(image().shape))
        yield lambda: finished(
            torch.ops.mkldnn._convolution_pointwise(image(), packed, bias, *geometry, *fused)
        )
        blocked = torch._C._nn.mkldnn_reorder_conv2d_weight(
            w.to_mkldnn(), *geometry, list(image().shape)
        )
        shift = None if bias is None else bias.to_mkldnn()
        yield lambda: finished(
            activate(
                torch.mkldnn_convolution(image().to_mkldnn(), blocked, shift, *geometry).to_dense()
            )
        )


def _only(form: Callable[..., Any]) -> Callable[..., Variants]:
    return lambda peer, out, *inputs: iter([lambda: form(peer, out, *inputs)])


_FORMS: dict[str, Callable[..., Variants]] = {
    "matmul": _matmul,
    "dense": _dense,
    "conv2d": _conv2d,
    "einsum": _only(
        lambda peer, out, *inputs: torch.einsum(peer["equation"], *inputs).contiguous()
    ),
    "softmax": _only(lambda peer, out, x: torch.softmax(x, -1, out=out)),
    "layer_norm": _only(
        lambda peer, out, x, *affine: functional.layer_norm(x, x.shape[-1:], *affine)
    ),
    "attention": _only(
        lambda peer, out, *qkv: functional.scaled_dot_product_attention(*(t[None] for t in qkv))[0]
    ),
    "sum_squares": _only(lambda peer, out, x: torch.dot(x, x)),
    "add_scale": _only(lambda peer, out, a, b: torch.add(a, b, out=out).mul_(0.5)),
    "transpose": _only(lambda peer, out, a: out.copy_(a.T)),
}
