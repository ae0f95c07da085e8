"""Code for NVIDIA GPUs. A plan is lowered to the loop IR of one thread, printed as CUDA and compiled.

- `lowering` emits each launch's grid, and `loops` its serial loops. What a thread does inside them is in
  `tiles`, or in `reductions` and `softmax` if the nest reduces.
- `memory` emits a thread's loads and stores, `gathers` its loads at indices from data, `formulas` its
  arithmetic, and `functions` its math functions.
- `matrices` emits a product on tensor cores, from the `fragments` of panels or of handed-over `operands`.
- `barriers` is a pass that then synchronises the threads of a block where they need it.
- `printer` and `expressions` write CUDA C++ after `prelude.cuh`, and `compiler` hands that to NVRTC.

The *digits* of a tile come from `tensor_ir.plan.gpu.tile`. A *held* digit counts the elements that one
thread holds, and a *spread* digit is a part of the thread's number.
"""
