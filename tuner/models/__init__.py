"""Compiles a whole model into one native program.

- `compiling` is the list of passes; start there.
- `layouts` chooses where images have their channels, and `building` looks up and compiles kernels.
- `choosing` keeps those tuned kernels that are faster inside the whole model.
- `linking` joins the `layers` into a `Model`, with the `work` that its profile shows.
- `checking` compares that with an `evaluation` of the file by `numpy_operators`, on `samples`.
"""
