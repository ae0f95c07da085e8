"""Compiles a whole model into one native program.

- `compiling` is the list of passes; start there. `onnx_files` reads a file before them, and checks after.
- `layering` cuts the graph into layers, and `regrouping` measures which of them are faster as one
  or with their channels in blocks.
- `building` looks up and compiles the kernels, on all cores.
- `searching` tunes a model on this machine's processor. It times candidates in `contests` inside the
  model, keeps each workload's `standings`, and ends by `storing` the leaders.
- `choosing` is for kernels that were tuned alone, on a GPU or a server. It keeps those that are faster
  inside the whole model.
- `linking` joins the `layers` into a `Model`, with the `work` that its profile shows. A `blueprint` is
  that without the weights.
- `checking` compares that with an `evaluation` of the file by `numpy_operators`, on `samples`.
- `exporting` writes a checked model as a C library.
"""
