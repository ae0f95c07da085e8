"""Compiles a whole model into one native program.

- `compiling` is the list of passes; start there.
- `building` looks up and compiles the kernels, on all cores.
- `choosing` keeps those tuned kernels that are faster inside the whole model.
- `linking` joins the `layers` into a `Model`, with the `work` that its profile shows.
- `checking` compares that with an `evaluation` of the file by `numpy_operators`, on `samples`.
"""
