"""The rules for a CPU: register tiles, the loops and packs around them, and where producers run.

`rules.CpuRules` is the entry. `mutators` has the tables of what the search may change. `adapting` and
`grafting` carry a schedule over from another shape and from another program.
"""
