"""Lowers the plan of a loop nest to loop IR, which the same printers turn into LLVM and C.

`scans` emits the loops, `innermost` their vectors and accumulators, `values` the arithmetic and the memory
accesses, and `coordinates` the affine expressions. `binary` is the entry point.
"""
