"""Loads and calls compiled code.

This package imports no other Tilewright package, and must stay that way. Several of the others have
common names, such as `db`, `server` and `codegen`, so an application's own `db.py` can hide ours. A
kernel that is already compiled needs only this package, and so still runs beside such a file.

    cpu/        puts machine code into this process, and calls it on NumPy arrays
    gpu/        loads a cubin through CuPy, and launches it on CuPy or PyTorch arrays
    model/      runs, profiles, saves and loads a compiled model
    tensors     dtypes, and the description of a kernel's inputs and outputs
    arguments   checks a caller's arrays, and copies those that are not contiguous
    machine     the architecture, cores and memory that this process has
    affinity    the processors that it may use, even after OpenMP has pinned its threads
    forks       makes a fork wait while another thread compiles
    errors      the base of all errors, and the pieces of their messages
    integers    the check of a whole number that a caller gives
    caching     a `cached_property` that takes no lock
"""
