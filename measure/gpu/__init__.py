"""Measures on a GPU, with the same children, cases and statuses as on a CPU.

`measurer` adapts the CPU's measurer. Its children run the `building` and `running` services, and
`timing` times a call with CUDA events.
"""
