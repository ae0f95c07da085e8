"""Rewrites, which turn a graph into an equivalent one before it is planned.

A schedule lists the rewrites that its stage and axis ids assume. Each is a record of a name, an
optional stage and parameters, held as text such as `winograd_6@s1`. Any list applies in order.

- `table` defines every rewrite: its function, its parameters, and when the tuner uses it.
- `record` has the `Rewrite` record and its spelling.
- `lists` applies a list of records, and chooses the lists that the search tries.
- Each other module is one rewrite, except `phases` and `toom_cook`, which are parts of `winograd`,
  `integer_tiles`, which is a part of `integer_winograd`,
  `linear_steps`, which is a part of `parallel_scan`, `weighted_sums`, which both rewrites of
  softmax use, and `words` and `offsets`, which serve `dot_products`. That is one rewrite for each of
  a CPU's instructions.
"""

from tensor_ir.rewrites.lists import (
    CPU_SEARCHED,
    GPU_SEARCHED,
    MAX_REWRITES,
    REWRITES,
    WINOGRAD,
    apply_rewrites,
    cpu_rewrite_choices,
    rewrite_choices,
)
from tensor_ir.rewrites.record import Rewrite, canonical_spelling

__all__ = [
    "CPU_SEARCHED", "GPU_SEARCHED", "MAX_REWRITES", "REWRITES", "WINOGRAD", "Rewrite",
    "apply_rewrites", "canonical_spelling", "cpu_rewrite_choices", "rewrite_choices",
]  # fmt: skip
