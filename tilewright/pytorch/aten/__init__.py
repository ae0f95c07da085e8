"""Translates single ATen operators into nodes of a network, as `model_graph.onnx` does for ONNX's.

| module | holds |
|---|---|
| `operators` | The table of all that have a program. |
| `calls` | What a translation is given. |
| `elementwise` | Arithmetic, comparisons and casts. |
| `layers` | Those that sum: products, windows, reductions, norms and attention. |
| `encoders` | PyTorch's fused encoder layer. |
| `moves` | Those that only move elements. |
"""
