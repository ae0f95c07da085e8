"""Targets, which describe the hardware that a schedule is for.

`base` says what every target offers, and `cpu` and `gpu` are the two built-in kinds. `host_cpu` and
`host_gpu` describe this machine's own. `kinds` is the table that turns a name or a stored description
into a target, and `matching` says which worker can measure for which target.
"""
