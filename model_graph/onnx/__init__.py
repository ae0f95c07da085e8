"""Reads an ONNX model into an operator graph, and from that into fused workloads.

Only the file's own bytes are read: no path inside it is ever opened. ONNX is an optional
dependency, so importing this package without it raises InputError.

`importing.Import` is the entry point. It takes these steps:

    loading     parses the file and sorts its nodes
    inlining    expands the model's own functions, within the `limits`
    shapes      works out what is known of each tensor (`tensors`), a node at a time, with
    inference     for types and shapes, and
    folding       for the elements of small constants
    operators   translates each node into the operator graph, with `calls`, `layers`, `windows`,
                `equations` and `attributes`

`graphs` walks over nodes and subgraphs, and `failures` has the errors. `parts` joins the workloads
into pieces that can be compared with another runtime. In all of them, `what` is the file's name,
for messages.
"""

import importlib.util

from tensor_ir.errors import InputError

if not importlib.util.find_spec("onnx"):
    raise InputError("reading a model needs ONNX: pip install 'tilewright[onnx]'")
