"""Named ops: what a workload such as `{"op": "matmul", "m": 64, "n": 64, "k": 64}` stands for.

A named op is a function whose signature is the op's list of parameters. It checks them, declares its
inputs, and calls the operators' definitions to fill a `ProgramBuilder`. The names of its parameters,
tensors and axes are public.

| module | holds |
|---|---|
| `builder` | `ProgramBuilder`. |
| `products` | `matmul`, `dense`, `einsum` and `transpose`. |
| `images` | Convolutions and pooling. |
| `rows` | `softmax`, the norms and `attention`. |
"""

import inspect
from collections.abc import Callable, Mapping

from tensor_ir.fields import choice, record
from tensor_ir.ops.named import images, products, rows
from tensor_ir.ops.named.builder import ProgramBuilder

_FUNCTIONS: tuple[Callable[..., ProgramBuilder], ...] = (
    products.matmul, products.dense, products.einsum, products.transpose,
    images.conv1d, images.conv2d, images.conv3d, images.depthwise_conv2d,
    images.conv_transpose2d, images.max_pool2d, images.avg_pool2d,
    rows.softmax, rows.layer_norm, rows.rms_norm, rows.attention,
)  # fmt: skip
OPS = {op.__name__: op for op in _FUNCTIONS}
_SIGNATURES = {op: inspect.signature(op).parameters.values() for op in _FUNCTIONS}


def build_op(name: object, parameters: Mapping[str, object]) -> ProgramBuilder:
    """Builds the inputs and stages of a named op. Raises WorkloadError for a wrong parameter."""
    op = OPS[choice("op", name, OPS)]
    signature = _SIGNATURES[op]
    required = [p.name for p in signature if p.default is p.empty]
    optional = [p.name for p in signature if p.default is not p.empty]
    return op(**record(op.__name__, parameters, required, optional))
