"""Checks the candidates of a loop nest against the untransformed function under Numba.

`samples` has the arguments that they run on, `agreement` compares the results, and `testbench` does both for
the measurer's runner.
"""
