"""Measures on a GPU, with the same children, cases and statuses as on a CPU.

`measurer` adapts the CPU's measurer. Its children run the `building` and `running` services.
`inspection` checks a candidate's tensors on the device, and `timing` times a call with CUDA events.
"""
