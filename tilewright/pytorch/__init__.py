"""The backend for `torch.compile(model, backend="tilewright")`, for inference.

    graph --capture--> ATen nodes --translate--> network --group--> workloads --look up--> steps

| module | holds |
|---|---|
| `backend` | The entry point, and the first call of a graph, which runs the passes above. |
| `options` | The options, and where kernels come from. |
| `capture`, `recording` | One eager run, written down as a graph of ATen operators. |
| `aliasing` | Where it matters that tensors share memory. |
| `operators`, `translation` | That graph as networks, and their groups as regions of it. |
| `layouts` | The choice between channels first and last. |
| `program`, `steps` | What later calls run. |
| `weights`, `mapped_files` | Packed weights, and how a change to a weight is noticed. |
| `tensors` | A tensor's layout and memory. |
| `timing`, `report` | Kernels timed beside eager, and the report of that. |
"""
