"""Code for NVIDIA GPUs. A plan is lowered to the loop IR of one thread, printed as CUDA and compiled.

- `lowering` emits each launch's grid and serial loops, and `tiles` what a thread does inside them.
- `memory` emits a thread's loads and stores, `formulas` its arithmetic, and `matrices` its part of a
  product on tensor cores.
- `barriers` is a pass that then synchronises the threads of a block where they need it.
- `printer` writes CUDA C++ that starts with `prelude.cuh`, and `compiler` hands that to NVRTC.

The *digits* of a tile come from `tensor_ir.plan.gpu.tile`. A *held* digit counts the elements that one
thread holds, and a *spread* digit is a part of the thread's number.
"""
