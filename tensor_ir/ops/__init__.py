"""Operators. Each is defined here once, as a function that builds the expression of one element.

Named ops, ONNX and PyTorch all call these definitions. Nothing downstream sees an operator's name.

| module | holds |
|---|---|
| `operands` | What a definition is given: operands to read, and a scope for new axes. |
| `formulas` | The language's functions, and arithmetic that works element by element. |
| `integers` | Formulas that give integers or booleans: truncating, wrapping around and dividing. |
| `activations` | The one table of activations. |
| `contractions` | Einsum, which includes matrix products, reductions and prefix sums. |
| `windows` | Convolutions and pooling, and the geometry of their windows. |
| `views` | Operators that only move elements. |
| `indexing` | Gathers, argmax and argmin. |
| `sampling` | The variants of a gather, and interpolation. |
| `rows` | Softmax, the norms and attention, which take several steps. |
| `named` | The ops that a workload can name, such as `conv2d`, with their parameters. |
"""

from tensor_ir.ops.named import OPS, build_op

__all__ = ["OPS", "build_op"]
