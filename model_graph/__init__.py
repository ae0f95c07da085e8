"""A model as a graph of operators, whichever framework it came from, and its fused workloads.

    ONNX or PyTorch --reader--> Network --passes--> groups --write_group--> workloads

| module | holds |
|---|---|
| `nodes` | Values, nodes and their kinds. |
| `primitives` | The operators that are one node each: their shapes, dtypes and work. |
| `movement` | The operators that pick, join or accumulate elements along one dimension. |
| `slices` | The places that a slice takes, also where its ends are run-time sizes. |
| `ranking` | The places of a row's largest elements. |
| `arithmetic` | Casts, and element-wise work on integers and booleans. |
| `builder` | `Network`, which adds the layers that take several nodes. |
| `definitions` | Which operator a node is, for the passes. |
| `passes` | The list of rules that simplify a network. Start there. |
| `derivations` | The constants that NumPy works out from a model's own, such as scaled filters. |
| `grouping` | Which nodes share a kernel. |
| `changes` | What tuning may do to the groups: `joins` of two, and `blocking` their images' channels. |
| `origins` | The operators of a model file that nodes come from, and a kernel's name. |
| `model` | `ModelGraph`, a whole model as a reader hands it to the compiler. |
| `writing` | A group as a workload. |
| `layouts` | Whether an image has its channels first or last. |
| `image_layout` | Where the elements of an image lie, if its channels are last or in blocks. |
| `memory` | Where each tensor lies in a compiled model's arena. |
| `onnx` | The ONNX reader. PyTorch's is `tilewright.pytorch`. |

What an operator computes is defined in `tensor_ir.ops`. This package may import only `tensor_ir` and
`tilewright_runtime`.
"""
