"""Reads an ONNX model into an operator graph, and from that into fused workloads.

There are two entry points. `importing.Import` lists a model's workloads. It reads only the file's own
bytes, and never opens a path inside it. `reading.read_model` gives a whole model to compile, with its
weights. ONNX is an optional dependency, so importing this package without it raises InputError.

Both take these steps:

    loading     parses the file and sorts its nodes
    inlining    expands the model's own functions, within the `limits`
    shapes      works out what is known of each tensor (`tensors`), a node at a time, with
    inference     for types and shapes,
    folding       for the elements of small constants,
    ranged        for shapes where a size is a range,
    size_folding  for the small tensors that hold such sizes, and
    branches      for an If whose condition is one of those
    translation turns the nodes into the operator graph, a node at a time, with
    operators     the table of them, whose functions are in `elementwise`, `moves`, `layers`,
                  `resizing`, `grid_sampling` and `recurrent`, and use `calls`, `attributes`,
                  `windows` and `equations`

For a whole model, `weights` reads the stored tensors, and `constants` computes what follows from them.

`graphs` walks over nodes and subgraphs, and `failures` has the errors. `parts` joins the workloads
into pieces that can be compared with another runtime. In all of them, `what` is the file's name,
for messages.
"""

import importlib.util

from tensor_ir.errors import InputError

if not importlib.util.find_spec("onnx"):
    raise InputError("reading a model needs ONNX: pip install 'tilewright[onnx]'")
