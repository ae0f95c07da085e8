"""PolyBench's 30 kernels as plain Python loops, against Numba, C compilers, the BLAS and LAPACK.

    python -m benchmarks.polybench [NAME ...] [--seconds 10] [--peers numba,gcc,polly]

PolyBench is by Louis-Noel Pouchet and Tomofumi Yuki. The kernels here are written anew from its mathematics,
with `prange` wherever the nest as it stands allows it. `algebra`, `solvers` and `stencils` hold them, `cases`
their sizes and data, and `in_c` turns each into the same nest in C.
"""
