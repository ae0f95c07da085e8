"""Named ops: what a workload such as `{"op": "matmul", "m": 64, "n": 64, "k": 64}` stands for.

A named op is a function whose signature is the op's list of parameters. It checks them, declares its
inputs, and calls the operators' definitions to fill a `ProgramBuilder`. The names of its parameters,
tensors and axes are public.

| module | holds |
|---|---|
| `builder` | `ProgramBuilder`. |
| `products` | `matmul`, `dense`, `einsum` and `transpose`. |
| `images` | Convolutions and pooling. |
| `quantized` | Dense layers and convolutions with quantized weights. |
| `rows` | `softmax`, the norms and `attention`. |
"""

import inspect
import re
from collections.abc import Callable, Mapping

from tensor_ir.fields import choice, record
from tensor_ir.language.dims import Dims, parse_size
from tensor_ir.ops.named import images, products, quantized, rows
from tensor_ir.ops.named.builder import ProgramBuilder

_FUNCTIONS: tuple[Callable[..., ProgramBuilder], ...] = (
    products.matmul, products.dense, products.einsum, products.transpose,
    images.conv1d, images.conv2d, images.conv3d, images.depthwise_conv2d,
    images.conv_transpose2d, images.max_pool2d, images.avg_pool2d,
    rows.softmax, rows.layer_norm, rows.rms_norm, rows.attention,
    quantized.quantized_dense, quantized.quantized_conv2d,
)  # fmt: skip
OPS = {op.__name__: op for op in _FUNCTIONS}
_WORDS = (
    "equation",
    "activation",
    "layout",
    "scales",
    "x_dtype",
    "w_dtype",
    "y_dtype",
)  # the parameters whose text is no size
_SIGNATURES = {op: inspect.signature(op).parameters.values() for op in _FUNCTIONS}


def build_op(name: object, parameters: Mapping[str, object], dims: Dims) -> ProgramBuilder:
    """Builds the inputs and stages of a named op. Raises WorkloadError for a wrong parameter."""
    op = OPS[choice("op", name, OPS)]
    signature = _SIGNATURES[op]
    required = [p.name for p in signature if p.default is p.empty]
    optional = [p.name for p in signature if p.default is not p.empty]
    given = record(op.__name__, parameters, required, optional)
    return op(**{k: v if k in _WORDS else _with_sizes(k, v, dims) for k, v in given.items()})


def _with_sizes(name: str, value: object, dims: Dims, depth: int = 1) -> object:
    """Turns each formula of the dims in a parameter, such as "p + t", into the size that it is."""
    if isinstance(value, str) and dims and re.search(r"[^\W\d]", value):
        return parse_size(name, value, dims)
    if depth and isinstance(value, Mapping):
        return {key: _with_sizes(name, item, dims, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_with_sizes(name, item, dims, depth - 1) for item in value]
    return value
