"""The backend for `torch.compile(model, backend="tilewright")`, for inference.

    graph --capture--> ATen nodes --divide--> regions --translate--> networks --compile_layers--> models

| module | holds |
|---|---|
| `backend`, `requests` | The entry point, and the first call of a graph. |
| `background` | Compiling while eager serves. |
| `options` | The options. |
| `capture`, `recording` | One eager run, written down as a graph of ATen operators. |
| `templates`, `ranges`, `floats` | The same for symbolic shapes, and what stands for the symbols. |
| `aliasing` | Where it matters that tensors share memory. |
| `constants` | What follows from weights and shapes alone, which PyTorch computes in advance. |
| `regions`, `translation`, `aten` | The parts of that graph that have programs, each as a network. |
| `compiling`, `judging` | Each region as a model, checked and timed beside eager. |
| `cache` | Those models on disk, without their weights. |
| `program`, `steps`, `eager` | What later calls run. |
| `weights`, `mapped_files` | Packed weights, and how a change to a weight is noticed. |
| `tensors`, `devices` | A tensor's layout and memory, and the hardware that it is on. |
| `report` | What was replaced, and what was left. |
"""
