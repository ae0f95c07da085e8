"""`tilewright.jit`: tunes a Python function of plain loops when it is first called.

`decorator` sends each call to a version for its `arguments`, and `versions` has the kinds of those. `capture`
gets the function's source, and `compiling` turns it into code by way of the cache, the database and the
tuner. `splitting` cuts a function that is not affine into parts that may be. `numba_files` runs Numba's own
kernel where that won.
"""
