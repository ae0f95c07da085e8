"""The rules for a CPU: register tiles, the loops and packs around them, and where producers run.

`rules.CpuRules` is the entry. `mutators` has the tables of what the search may change.
"""
