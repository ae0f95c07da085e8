"""The rules for a GPU: how each axis is cut among blocks, warps and threads, and what shares a kernel.

`rules.GpuRules` is the entry. `mutators` has the tables of what the search may change.
"""
