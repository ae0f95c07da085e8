"""The spaces of schedules: which legal schedules are worth trying, and how one leads to the next.

A space is derived by rules from a program's structure and the hardware. It never sees an op's name.

- `space` and `graph_space` own what all hardware shares: the choice of rewrites, of `fusion`, and the
  `filters` that reject candidates.
- `rules` says what a backend supplies: an editable form of a nest, a way to draw one, and its tables of
  `mutators` and moves. `cpu` and `gpu` each supply that.

This package may import `model_graph`, `tensor_ir` and `tilewright_runtime`.
"""
