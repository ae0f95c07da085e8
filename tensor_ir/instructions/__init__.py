"""The instructions that multiply narrow numbers and add up their products, on CPUs and on GPUs.

- `table` describes each instruction.
- `values` proves which numbers an expression can hold.
- `matching` says whether an instruction can compute a sum, whatever op that came from.
- `costs` says what one takes on a given CPU.

A GPU's schedule uses one through `matrix` loops. A CPU's lists the rewrite of its name, which is in
`tensor_ir.rewrites.dot_products`.
"""
