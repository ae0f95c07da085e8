"""Named ops. Each only writes a program; nothing downstream sees its name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from tensor_ir.fields import choice, record
from tensor_ir.ops import contractions, rows, windows

_FUNCTIONS: tuple[Callable[..., dict[str, Any]], ...] = (
    contractions.matmul, contractions.dense, contractions.einsum, contractions.transpose,
    windows.conv1d, windows.conv2d, windows.conv3d, windows.depthwise_conv2d,
    windows.conv_transpose2d, windows.max_pool2d, windows.avg_pool2d,
    rows.softmax, rows.layer_norm, rows.rms_norm, rows.attention,
)  # fmt: skip
OPS = {op.__name__: op for op in _FUNCTIONS}
_SIGNATURES = {op: inspect.signature(op).parameters.values() for op in _FUNCTIONS}


def expand_op(name: object, parameters: Mapping[str, object]) -> dict[str, Any]:
    """The `program`, `inputs` and `constants` that a named op stands for."""
    op = OPS[choice("op", name, OPS)]
    signature = _SIGNATURES[op]
    required = [p.name for p in signature if p.default is p.empty]
    optional = [p.name for p in signature if p.default is not p.empty]
    return op(**record(op.__name__, parameters, required, optional))
