"""Lowering turns a plan into loop IR. The loops, buffers and their layouts are all given by the plan.

A *point* is one copy of the unrolled body of a register tile, and a *counter* counts one loop's trips.

Only a CPU uses these:

- `nests` emits the loops and the register tile. Its `lower` gives a plan as one function, and `routines`
  cuts one into several.
- `formulas` finds the value of each read, `access` loads and stores it, and `shuffles` moves its lanes.
- `next_panels` says which constants to prefetch.

The GPU's lowering, in `codegen.cuda`, shares the rest:

- `buffers` says where each buffer lies, `sizes` loads the run-time sizes, and `integers` computes indices.
- `evaluator` computes a formula, with the help of `functions`, `division` and `multiply_adds`.
- `conversions` and `float16` convert between dtypes.
"""
