"""Runs compiled CPU code in this process. Measuring and `Kernel` both call kernels through it.

loader        loads a `Binary`, binds its constants and calls it; start here
binary        a compiled kernel as plain data
native        links object code into the process, and loads the `.ll` files
call.ll       the built-in function that checks a call's arrays without Python
parallel.ll   the function that runs a kernel's parallel loops on OpenMP's threads
sequence      runs a model's kernels in one native call, which is in sequence.ll
openmp        finds an OpenMP library
machine_code  compiles LLVM text to an object file
residency     gives back the memory that starting LLVM takes
"""
